"""Well-formed inputs for each target, from which damage starts. They are the same on every run."""

from functools import cache
from random import Random
from unittest.mock import patch

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from lidc_agent.net import name as names
from lidc_agent.net import packet, tlv
from lidc_agent.overlay import records as gossip
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import Entry, Listing, Manifest
from lidc_agent.protocol.gossip import Capacity, Position, Profile, Revocation, Rotation
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.request import COMPUTE, COMPUTE_URI
from lidc_agent.trust.certificate import issue
from lidc_agent.trust.chain import Credential, Identity
from lidc_agent.trust.invitations import InvitationToken
from lidc_agent.trust.keys import PrivateKey
from lidc_agent.trust.signed import sign_manifest
from tests.classad.grammar import generate
from tests.fuzz.models import LISTING, MODELS, example
from tests.orgs import NOW, StillHost

_REQUESTS = (
    "app=BLAST/cpu=6&mem=4",
    "mem=0.5&cpu=6&app=BLAST@2.12&disk=1.5GB&gpu=1&time=1d12h&retries=0",
    "app=x&query=%2Fndn%2Fk8s%2Fdata%2Fa%2Fx%2Fv%3D2&query=lake:a/refs/x",
)


class _RepeatableKey(PrivateKey):
    def sign(self, covered):
        return self.curve_key.sign(covered, ec.ECDSA(hashes.SHA256(), deterministic_signing=True))


@patch("ndn.app_support.security_v2.timestamp", lambda: NOW * 1000)  # A certificate's version.
def _issue(subject, key, by, issuer, mark=""):
    return issue(subject, key, by, issuer, NOW, mark=mark)


@cache
def credential(role):
    key = _RepeatableKey(PrivateKey.generate(StillHost(role)).curve_key)
    if role == "root":
        founder = Principal(Org("a", key.public.fingerprint), "root", "root")
        return Credential(Identity.claimed((_issue(founder, key.public, key, None),)), key)
    by = certifier(role)
    subject, mark = Principal(by.principal.org, role, "main"), "on=main" * (role == "user")
    wire = _issue(subject, key.public, by.key, by.identity.chain[0], mark)
    return Credential(Identity.claimed((wire, *by.identity.certs)), key)


def certifier(role):
    return credential("root" if role in ("root", "issuer") else "issuer")


def packets():
    name = COMPUTE + names.numbered(names.VERSION, 300)
    plain = packet.Interest(name, b"1234", 70_000, COMPUTE, 3, True, True)
    signed = packet.signed_interest(name, b"x" * 300, credential("user"), NOW, b"12345678")
    return [
        plain.wire,
        signed.wire,
        packet.wrap(signed, b"token"),
        packet.wrap(packet.Nack(plain, packet.Reason.CONGESTION), b"token"),
        packet.wrap(packet.make_data(name, b"content", credential("agent"), name[-1:]), b"token"),
        packet.sealed_data(name, b"nonce", b"sealed").wire,
        tlv.element(packet.LP_PACKET, b""),
    ]


def streams():
    return [b"".join(packets()), *(wire * 2 for wire in packets())]


def wire_names():
    numbers = names.numbered(names.SEGMENT, 2**40) + names.numbered(names.VERSION, 1)
    return [b"".join(numbers), *(b"".join(COMPUTE + names.generic(*rest.split("/"))) for rest in _REQUESTS)]


def typed_requests():
    return [(COMPUTE_URI + rest).encode() for rest in (*_REQUESTS, "app%3DBLAST/cpu%3D6%26mem%3D4")]


def data_names():
    texts = ("a/refs/é x@3", "lake:a/b/", "/ndn/k8s/data/a/%C3%A9%20x/v=3", "/ndn/k8s/data/a/x")
    return [text.encode() for text in texts]


def message(model, body):
    """Begins with the model's place in MODELS, as a TLV type, so that damage reaches the body."""
    return tlv.element(MODELS.index(model), body)


def messages():
    return [message(model, encode(example(model))) for model in MODELS]


def records():
    agent, issuer = credential("agent"), credential("issuer")
    retired = Principal(agent.principal.org, "agent", "retired")
    announced = [gossip.announce(agent, example(kind), (1, 2)) for kind in (Profile, Position, Capacity)]
    return [
        *announced,
        gossip.report_absence(agent, gossip.Record(announced[-1])),
        gossip.extend(agent, "weather", "today", b"sunny", (1, 2)),
        gossip.introduce(agent, example(Org), NOW),
        *(gossip.succeed(agent, home, 1, NOW) for home in (agent.principal, retired)),
        *(gossip.declare(issuer, example(kind)) for kind in (Revocation, Rotation)),
    ]


def certificates():
    return [credential(role).identity.certs[0] for role in ("root", "issuer", "agent", "user")]


def expressions():
    random = Random(1)
    return [generate(random, kind, 3).encode() for kind in ("any", "flat", "string", "list") * 50]


def manifests():
    manifest = replace(example(Manifest), owner=credential("user").principal)
    return [sign_manifest(credential("agent"), replace(manifest, path=path)) for path in ("x", "refs/é x")]


def listings():
    return [
        encode(listing) for listing in (LISTING, Listing(True), Listing(False, (Entry("", 1, bytes(32)),)))
    ]


def tokens():
    token = InvitationToken("org", bytes(32), ("hpc.example.org:6464", "[::1]:6464"), bytes(16))
    return [encode(token), encode(InvitationToken.of_socket("/run/lidc")), f"'{token.to_text()}'\n".encode()]
