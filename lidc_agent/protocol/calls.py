"""The parts of every call: a signed Interest with a sealed body, and a signed, sealed answer."""

from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta

from lidc_agent.net.name import OFFSET, Name, generic, numbered
from lidc_agent.protocol.codec import Count, Digest, Malformed, Model, Text
from lidc_agent.protocol.identity import Chain, Principal
from lidc_agent.protocol.versions import SIGNED_VERSION

Q = TypeVar("Q", bound=Model)
A = TypeVar("A", bound=Model)

# The longest that a callee holds an Interest. For slower work it answers "not yet", and the caller asks again.
HOLD_S = 0.8
SMALL_BYTES, MEDIUM_BYTES, LARGE_BYTES = 16 * 2**10, 2 * 2**20, 32 * 2**20
# How much of a sealed object one Interest may ask for: in a standard NDN packet, and on our own wide links.
NARROW_PIECE_BYTES, WIDE_PIECE_BYTES = 8000, 2**19

Nonce = Annotated[bytes, Meta(min_length=16, max_length=16)]


@dataclass(frozen=True)
class Call(Generic[Q, A]):
    """Defines a verb: who may call it, its request and reply, and the limits on their sizes."""

    verb: str
    # "agent" and "user" may be of any member org, and "own" ones of the callee's. "admin" has the callee's own key.
    caller: Literal["agent", "user", "own agent", "own user", "admin"]
    request: type[Q]
    reply: type[A]
    request_bytes: int = SMALL_BYTES
    reply_bytes: int = SMALL_BYTES
    # How replays are stopped. "window": the callee takes a call once, within minutes of its signing. "own": the
    # handler is safe to repeat, also after a restart and whatever the clocks say.
    replay: Literal["window", "own"] = "window"


class Nothing(Model, frozen=True):
    pass


class Ticket(Model, frozen=True):
    """The id and key with which a reader fetches and decrypts one sealed object from its holder."""

    id: Nonce
    key: Digest
    size_bytes: Count


def sealed_prefix(holder: Principal) -> Name:
    return holder.prefix + generic("sealed")


def piece_name(holder: Principal, ticket_id: bytes) -> Name:
    """The prefix of an object's pieces. A piece's name is this, followed by `piece_place`."""
    return sealed_prefix(holder) + generic(ticket_id.hex())


def piece_place(offset: int, size: int) -> Name:
    return numbered(OFFSET, offset) + generic(str(size))


class Envelope(Model, frozen=True):
    """The parameters of a call, or the content of its answer.

    A stock client's request has no `sealed`. Its own fields are in the same map as these.
    """

    v: Count = 0
    certs: Chain = ()
    salt: bytes = b""
    sealed: bytes | None = None
    error: Text = ""
    code: Text = ""
    # In an unsealed request, for signers that add no SignatureTime.
    expires_at: Count | None = None


class Payload(Model, frozen=True):
    """What an envelope seals. It is one of: a body, the ticket for a large body, an error, or another agent to ask."""

    body: bytes = b""
    ticket: Ticket | None = None
    digest: bytes = b""
    error: Text = ""
    code: Text = ""
    moved: Chain = ()


class Proof(Model, frozen=True):
    """A call exactly as it was signed, with the key and certificates that let a third party read and verify it."""

    interest: bytes
    certs: Chain
    key: bytes = b""
    large_body: bytes = b""


class SealedRequest(Model, frozen=True, array_like=True):
    """One request of a batch: an Interest that is signed by itself, and the key that opens its body."""

    interest: bytes
    key: Digest


class Signed(Model, frozen=True):
    """The content of a signed Data object that is passed on or stored."""

    v: Count
    body: bytes
    certs: Chain = ()

    def __post_init__(self) -> None:
        if self.v > SIGNED_VERSION:
            raise Malformed(
                f"a signed object has version {self.v}, from a newer lidc-agent; upgrade this one"
            )
