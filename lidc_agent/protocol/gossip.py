"""The signed records that every member may see, and the calls that spread them."""

from typing import Annotated, Literal

from msgspec import Meta

from lidc_agent.protocol.calls import MEDIUM_BYTES, Call, Nothing
from lidc_agent.protocol.codec import Count, Model, Scalar, Word
from lidc_agent.protocol.identity import Fingerprint, Label, Org
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.resources import Resources

MAX_RECORD_BYTES = 256 * 2**10
MAX_APPS = 256
MAX_SHAPES, MAX_FREE_PER_SHAPE = 32, 8

Address = Annotated[str, Meta(max_length=260)]
Addresses = Annotated[tuple[Address, ...], Meta(max_length=8)]
Attributes = Annotated[
    dict[Word, Scalar | Annotated[tuple[Scalar, ...], Meta(max_length=256)]], Meta(max_length=128)
]
# (boot counter, sequence)
Version = tuple[Count, Count]


class Introduction(Model, frozen=True):
    org: Org
    # The signer's certificate must have been valid then: a member stays one after its introducer has gone.
    issued_at: Count
    # Signed by a newcomer, of the org that invited it.
    in_return: bool = False


class Revocation(Model, frozen=True):
    """Signed by an issuer of the org. It covers the certificates that began no later than `through`."""

    role: Literal["agent", "user"]
    name: Label
    through: Count


class Rotation(Model, frozen=True):
    """Signed by an issuer under a new root. Of the earlier roots' issuers, only these keys stay good."""

    kept: Annotated[tuple[Fingerprint, ...], Meta(max_length=2048)]


class Profile(Model, frozen=True):
    addresses: Addresses = ()
    apps: Annotated[tuple[Offer, ...], Meta(max_length=MAX_APPS)] = ()
    attributes: Attributes = {}
    max_runtime_s: Count | None = None
    utc_offset_s: Annotated[int, Meta(ge=-86400, le=86400)] = 0
    left: bool = False
    # The issuing key that it holds.
    issuer: Fingerprint | None = None
    # The version of its org's charter that it holds.
    charter: Count = 0


class Shape(Model, frozen=True):
    """Nodes of one size, and what is free on the emptiest of them."""

    size: Resources
    nodes: Count
    free: Annotated[tuple[Resources, ...], Meta(max_length=MAX_FREE_PER_SHAPE)]


class Capacity(Model, frozen=True):
    shapes: Annotated[tuple[Shape, ...], Meta(max_length=MAX_SHAPES)] = ()
    # Counts changes to what it shows any org, so that homes know to ask for its terms again.
    terms: Count = 0
    # Places left in the cluster's own queue, and how long our jobs have lately waited there.
    queue_places: Count = 0
    queue_wait_s: Count = 0

    def could_fit(self, wanted: Resources) -> bool:
        return any(wanted.fits(shape.size) for shape in self.shapes)

    def fits_now(self, wanted: Resources) -> bool:
        return any(wanted.fits(free) for shape in self.shapes for free in shape.free)


class Probed(Model, frozen=True):
    # Equal on two agents that hold the same records.
    summary: Annotated[bytes, Meta(max_length=32)]


class Known(Model, frozen=True):
    versions: dict[bytes, Version] = {}


class Records(Model, frozen=True):
    records: Annotated[tuple[Annotated[bytes, Meta(max_length=MAX_RECORD_BYTES)], ...], Meta(max_length=256)]
    more: bool = False


# None of these depends on a clock: an answer is bound to its question, and records have versions.
PROBE = Call("probe", "agent", Nothing, Probed, replay="own")
SYNC = Call("sync", "agent", Known, Records, MEDIUM_BYTES, MEDIUM_BYTES, replay="own")
PUSH = Call("push", "agent", Records, Nothing, MEDIUM_BYTES, replay="own")
