"""The shape of every exchange: a signed Interest with a sealed body, and its signed, sealed answer."""

from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta

from lidc_agent.net.name import OFFSET, Name, generic, numbered
from lidc_agent.protocol.codec import Count, Digest, Malformed, Model, Text
from lidc_agent.protocol.identity import Chain, Principal
from lidc_agent.protocol.versions import SIGNED_VERSION

Q = TypeVar("Q", bound=Model)
A = TypeVar("A", bound=Model)

# An Interest that waits for news is answered by then, so that none waits for work.
HOLD_S = 0.8
SMALL_BYTES, MEDIUM_BYTES, LARGE_BYTES = 16 * 2**10, 2 * 2**20, 32 * 2**20
# The most that one Interest may ask for of a sealed object: in a standard packet, and on a wide face.
NARROW_PIECE_BYTES, WIDE_PIECE_BYTES = 8000, 2**19

Nonce = Annotated[bytes, Meta(min_length=16, max_length=16)]


@dataclass(frozen=True)
class Call(Generic[Q, A]):
    verb: str
    # An agent or user of any member or, with "own", of the callee's org. "admin" holds the callee's own key.
    caller: Literal["agent", "user", "own agent", "own user", "admin"]
    request: type[Q]
    reply: type[A]
    request_bytes: int = SMALL_BYTES
    reply_bytes: int = SMALL_BYTES
    # "window": signed within minutes, and seen once. "own": the handler has its own rule, which holds
    # across restarts and whatever the clocks say.
    replay: Literal["window", "own"] = "window"


class Nothing(Model, frozen=True):
    pass


class Ticket(Model, frozen=True):
    """Opens one sealed object at the party that issued it."""

    id: Nonce
    key: Digest
    size_bytes: Count


def sealed_prefix(holder: Principal) -> Name:
    return holder.prefix + generic("sealed")


def piece_name(holder: Principal, ticket_id: bytes) -> Name:
    """`piece_place` follows it."""
    return sealed_prefix(holder) + generic(ticket_id.hex())


def piece_place(offset: int, size: int) -> Name:
    return numbered(OFFSET, offset) + generic(str(size))


class Envelope(Model, frozen=True):
    """The parameters of a call, or the content of its answer. Without `sealed`, it is the body itself."""

    v: Count = 0
    certs: Chain = ()
    salt: bytes = b""
    sealed: bytes | None = None
    error: Text = ""
    code: Text = ""
    # In an unsealed request, for signers that add no SignatureTime.
    expires_at: Count | None = None


class Parcel(Model, frozen=True):
    """What an envelope seals: a body, the ticket for a large one, a refusal, or whom to ask instead."""

    body: bytes = b""
    ticket: Ticket | None = None
    digest: bytes = b""
    error: Text = ""
    code: Text = ""
    moved: Chain = ()


class Proof(Model, frozen=True):
    """A call as its signer sent it, with what a third party needs to open it and check it."""

    interest: bytes
    certs: Chain
    key: bytes = b""
    large_body: bytes = b""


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
