"""Signs and verifies objects that are stored or passed on: gossip records, demands, reservations and manifests."""

from typing import TypeVar

from lidc_agent.net.name import Name, generic
from lidc_agent.net.packet import make_data, parse_data
from lidc_agent.protocol.calls import Signed
from lidc_agent.protocol.codec import Model, Signable, decode, encode
from lidc_agent.protocol.data import DATA, Manifest
from lidc_agent.protocol.versions import SIGNED_VERSION
from lidc_agent.trust.chain import Credential, Identity
from lidc_agent.trust.keyring import Keyring
from lidc_agent.trust.keys import Untrusted

M = TypeVar("M", bound=Model)
S = TypeVar("S", bound=Signable)


def sign(by: Credential, message: Signable, suffix: Name, with_certs: bool = True) -> bytes:
    """Sign under `<agent>/<kind>/<suffix>`."""
    name = by.principal.prefix + generic(message.KIND) + suffix
    certs = by.identity.certs if with_certs else ()
    return make_data(name, encode(Signed(SIGNED_VERSION, encode(message), certs)), by).wire


def verify(wire: bytes, model: type[S], keyring: Keyring, now: float) -> tuple[Identity, S]:
    data = parse_data(wire)
    content = decode(data.content, Signed)
    signer = keyring.signer(data.name, data.signature, content.certs, now)
    if data.name[len(signer.principal.prefix) :][:1] != generic(model.KIND):
        raise Untrusted(f"the signed object is not a {model.KIND}")
    return signer, decode(content.body, model)


def unverified(wire: bytes, model: type[M]) -> M:
    return decode(decode(parse_data(wire).content, Signed).body, model)


def claimed_signer(wire: bytes) -> Identity:
    return Identity.claimed(decode(parse_data(wire).content, Signed).certs)


def sign_manifest(by: Credential, manifest: Manifest) -> bytes:
    return make_data(manifest.name.name, encode(Signed(SIGNED_VERSION, encode(manifest))), by).wire


def verify_manifest(wire: bytes, holder: Identity) -> Manifest:
    data = parse_data(wire)
    holder.verify(data.signature)
    manifest = unverified(wire, Manifest)
    if data.name != manifest.name.name or manifest.owner.org != holder.principal.org:
        raise Untrusted(f"{holder.principal} signed a manifest for a dataset that is not its org's")
    return manifest


def dataset_scope(wire: bytes) -> Name:
    """The part of a manifest's name that the schema covers."""
    return parse_data(wire).name[: len(DATA) + 1]
