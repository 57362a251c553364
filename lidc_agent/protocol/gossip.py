"""The signed records that every member may see, and the calls that spread them."""

from typing import Annotated, Literal

from msgspec import Meta, field

from lidc_agent.protocol.calls import MEDIUM_BYTES, Call, Nothing
from lidc_agent.protocol.codec import Count, Model, OpenEnum, Scalar, Signable, Text, Word
from lidc_agent.protocol.identity import Fingerprint, Label, Org, Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.partitions import MAX_SHAPES, Closure
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.versions import Features, SoftwareVersion

MAX_RECORD_BYTES = 256 * 2**10
MAX_RATES = 64
MAX_EXTENSION_BYTES, MAX_EXTENSIONS_PER_CLUSTER = 16 * 2**10, 32
MAX_APPS, MAX_ADDRESSES = 256, 8
MAX_FREE_PER_SHAPE = 8

BUCKETS = 65

Tag = Annotated[str, Meta(max_length=16)]
Tags = Annotated[tuple[Tag, ...], Meta(max_length=8192)]
Milliseconds = Annotated[float, Meta(ge=0, le=60_000)]
Address = Annotated[str, Meta(max_length=260)]
Addresses = Annotated[tuple[Address, ...], Meta(max_length=MAX_ADDRESSES)]
Attributes = Annotated[
    dict[Word, Scalar | Annotated[tuple[Scalar, ...], Meta(max_length=256)]], Meta(max_length=128)
]
# (boot counter, sequence)
Version = tuple[Count, Count]


class Introduction(Signable, frozen=True):
    """Signed by an agent of a member. It makes `org` a member too."""

    KIND = "introduction"

    org: Org
    # The signer's certificate is checked as of this time, so an org stays a member after its introducer has gone.
    issued_at: Count
    # True when a newcomer introduces the org that invited it.
    in_return: bool = False


class Revocation(Signable, frozen=True):
    """Signed by an issuer of the org. It covers the certificates that began no later than `through`."""

    KIND = "revocation"

    # One of an unknown role is kept and passed on. No certificate here has that role, so it covers none.
    role: OpenEnum[Literal["agent", "user"]]
    name: Label
    through: Count


class Rotation(Signable, frozen=True):
    """Replaces an org's root key, and is signed by an issuer under the new root. Only the `kept` issuers stay valid."""

    KIND = "rotation"

    kept: Annotated[tuple[Fingerprint, ...], Meta(max_length=2048)]


class Succession(Signable, frozen=True):
    """From this epoch on, the signer's cluster grants the jobs of `home`.

    `home` is either a retired cluster, or the signer itself after a restore from a backup.
    """

    KIND = "succession"

    home: Label
    epoch: Count
    # The signer's certificate is checked as of this time.
    issued_at: Count


class Profile(Signable, frozen=True):
    """What a cluster announces to every member. It changes rarely."""

    KIND = "profile"

    addresses: Addresses = ()
    apps: Annotated[tuple[Offer, ...], Meta(max_length=MAX_APPS)] = ()
    attributes: Attributes = {}
    max_runtime_s: Count | None = None
    utc_offset_s: Annotated[int, Meta(ge=-86400, le=86400)] = 0
    left: bool = False
    # It is finishing its jobs, and takes no new ones.
    leaving: bool = False
    # The issuing key that it holds.
    issuer: Fingerprint | None = None
    # The version of its org's policy that it holds.
    org_policy_version: Count = field(name="charter", default=0)
    # The cluster of its org to which it replicates its jobs.
    standby: Label | None = None
    # The number of its latest withdrawal of a dataset.
    withdrawals: Count = 0
    # Profiles that were signed before these fields existed are still stored and passed on.
    protocol: Count = 1
    version: SoftwareVersion = ""
    features: Features = ()
    # The limit of a job that has none.
    default_runtime_s: Count | None = None
    # Its admin has paused it, or plans to.
    pause: Closure | None = None


class Shape(Model, frozen=True):
    """Nodes of one size, and what is free on the emptiest of them."""

    size: Resources
    nodes: Count
    free: Annotated[tuple[Resources, ...], Meta(max_length=MAX_FREE_PER_SHAPE)]


class Capacity(Signable, frozen=True):
    """A cluster's nodes and free room, as it announces them to its zone. It is only a hint for placement."""

    KIND = "capacity"

    shapes: Annotated[tuple[Shape, ...], Meta(max_length=MAX_SHAPES)] = ()
    # Rises whenever its terms for any org change, which tells homes to fetch them again.
    terms: Count = 0
    # Places left in the cluster's own queue, and how long our jobs have lately waited there.
    queue_places: Count = 0
    queue_wait_s: Count = 0

    @property
    def free_cpus(self) -> int:
        return sum(free.cpu for shape in self.shapes for free in shape.free)

    def could_fit(self, wanted: Resources) -> bool:
        return any(wanted.fits(shape.size) for shape in self.shapes)

    def fits_now(self, wanted: Resources) -> bool:
        return any(wanted.fits(free) for shape in self.shapes for free in shape.free)


class Position(Signable, frozen=True):
    """The round-trip times that a cluster has measured, by the other end's tag."""

    KIND = "position"

    landmarks: Annotated[dict[Tag, Milliseconds], Meta(max_length=16)] = {}
    others: Annotated[dict[Tag, Milliseconds], Meta(max_length=64)] = {}
    # How fast data has come from others.
    rates_mbps: Annotated[dict[Tag, Annotated[float, Meta(ge=0, le=1e9)]], Meta(max_length=MAX_RATES)] = {}
    # In seconds since 1970. An agent that is up renews it daily. A position that 0.1.0 stored has none.
    announced_at: Count = 0


class Absence(Signable, frozen=True):
    """Reports that neither the signer nor its helpers could reach an agent. Its next capacity record refutes that."""

    KIND = "absence"

    # The missing agent's last capacity record, as that agent signed it.
    capacity: bytes


class Extension(Signable, frozen=True):
    """A record of a kind that was added after protocol 2 began. The kind and the subject are in its name.

    Every agent stores it and passes it on, whether or not it can read the payload.
    """

    KIND = "record"

    payload: bytes


class Summary(Model, frozen=True):
    """A zone, as its super-peer sees it."""

    up: Tags = ()
    down: Tags = ()
    # By app, the largest rooms that are free.
    free: Annotated[
        dict[Text, Annotated[tuple[Resources, ...], Meta(max_length=8)]], Meta(max_length=4 * MAX_APPS)
    ] = {}


class Summaries(Model, frozen=True):
    zones: tuple[Summary, ...] = ()


class Checked(Model, frozen=True):
    reached: bool


class Probed(Model, frozen=True):
    # Digests of the records that go to everyone, and of those that stay in a zone. If one differs, the agents sync.
    everyone: int
    zone: int


class BucketDigests(Model, frozen=True):
    """Records are hashed into buckets by key. Two agents compare each bucket's digest, and sync those that differ."""

    digests: Annotated[tuple[int, ...], Meta(min_length=BUCKETS, max_length=BUCKETS)]


class Known(Model, frozen=True):
    versions: dict[bytes, Version] = {}
    # The buckets to sync. Empty means all.
    buckets: Annotated[tuple[int, ...], Meta(max_length=BUCKETS)] = field(name="shelves", default=())


class Records(Model, frozen=True):
    records: Annotated[tuple[Annotated[bytes, Meta(max_length=MAX_RECORD_BYTES)], ...], Meta(max_length=256)]
    more: bool = False


# These work whatever the clocks say. A replay is harmless: each answer is bound to its call, and records have versions.
PROBE = Call("probe", "agent", Nothing, Probed, replay="own")
CHECK = Call("check", "agent", Principal, Checked, replay="own")
COMPARE = Call("shelves", "agent", Nothing, BucketDigests, replay="own")
SUMMARY = Call("summary", "agent", Summary, Nothing, MEDIUM_BYTES, replay="own")
SUMMARIES = Call("summaries", "agent", Nothing, Summaries, reply_bytes=MEDIUM_BYTES, replay="own")
SYNC = Call("sync", "agent", Known, Records, MEDIUM_BYTES, MEDIUM_BYTES, replay="own")
PUSH = Call("push", "agent", Records, Nothing, MEDIUM_BYTES, replay="own")
