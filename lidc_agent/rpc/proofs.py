"""Makes and checks signed requests that a third party can verify, such as a user's submission or a home's grant."""

from lidc_agent.host.clock import Host
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Interest, parse_interest, signed_interest
from lidc_agent.protocol.calls import Envelope, Payload, Proof, SealedRequest
from lidc_agent.protocol.codec import M, Model, decode, encode
from lidc_agent.protocol.versions import PROTOCOL_VERSION
from lidc_agent.rpc import payloads
from lidc_agent.trust.chain import Credential, Identity
from lidc_agent.trust.keyring import Keyring
from lidc_agent.trust.keys import Untrusted, seal, unseal

EMPTY_MAP = b"\x80"


def sign_request(name: Name, body: Model, me: Credential, host: Host) -> bytes:
    """One request of a batch. It is signed by itself, so that it can later be shown without the others."""
    return signed_interest(name, encode(body), me, host.now(), host.secret(8)).wire


def seal_request(name: Name, body: Model, me: Credential, host: Host) -> SealedRequest:
    """Like `sign_request`, with the body sealed under a key of its own.

    Whoever is later shown the request could send it to the callee as a call. The callee cannot work this key out, so
    it refuses such a call.
    """
    key = host.secret(32)
    envelope = Envelope(PROTOCOL_VERSION, sealed=seal(key, encode(Payload(encode(body))), host))
    return SealedRequest(sign_request(name, envelope, me, host), key)


def read_request_body(wire: bytes, model: type[M]) -> M:
    """Read what `sign_request` made. Its signature is not checked, so the call that brought it must have been."""
    return decode(parse_interest(wire).parameters or EMPTY_MAP, model)


def open_proof(
    proof: Proof, model: type[M], scope: Name, keyring: Keyring, now: float
) -> tuple[Identity, Interest, M]:
    """Check a request that was made to someone else, and return its signer, its Interest and its body."""
    signer, interest, body = verify_proof(proof, scope, keyring, now)
    return signer, interest, decode(body, model)


def verify_proof(proof: Proof, scope: Name, keyring: Keyring, now: float) -> tuple[Identity, Interest, bytes]:
    """Like `open_proof`, but leaves the body encoded."""
    interest = parse_interest(proof.interest)
    signature = interest.signature
    if signature is None or interest.name[: len(scope)] != scope:
        raise Untrusted("the request is not a signed request of the right kind")
    signer = keyring.signer(scope, signature, proof.certs, now)
    body = interest.parameters or EMPTY_MAP
    if (sealed := decode(body, Envelope).sealed) is not None:
        payload = decode(unseal(proof.key, sealed), Payload)
        body = payloads.checked(payload, proof.large_body) if payload.ticket else payload.body
    return signer, interest, body
