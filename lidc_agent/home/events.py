"""What can happen to a job at its home. `lifecycle` says what each does to its record."""

from dataclasses import dataclass, field

from lidc_agent.home.job import Attempt, AttemptLog, Bar, Estimate, JobRecord, Size
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Ending, Outcome, Slot


@dataclass(frozen=True)
class Granted:
    runner: Principal
    slot: Slot
    size: Size
    why: str
    estimate: Estimate


@dataclass(frozen=True)
class GangGranted:
    parts: tuple[str, ...]
    clusters: str


@dataclass(frozen=True)
class GangStarted:
    pass


@dataclass(frozen=True)
class GangEnded:
    """All of a gang's parts have completed, or one of them never will."""

    outcome: Outcome
    reason: str
    exit_code: int | None = None
    result: str | None = None
    outputs: tuple[str, ...] = ()
    failed_at: tuple[Principal, ...] = ()
    bars: tuple[Bar, ...] = ()
    out_of_memory: bool = False


@dataclass(frozen=True)
class InputsReady:
    inputs: dict[str, tuple[bytes, ...]]


@dataclass(frozen=True)
class InputsLost:
    reason: str


@dataclass(frozen=True)
class CacheHit:
    maker: Principal
    source: str
    # This job's own names for the earlier one's files.
    result: str | None
    earlier: JobRecord
    log: AttemptLog | None = None
    short_logs: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class AddedToBatch:
    """A later batch has the same row, and takes this job for it."""

    batch: str


@dataclass(frozen=True)
class Retried:
    """Its owner has submitted this job in its place."""

    job: str


@dataclass(frozen=True)
class Accepted:
    number: int


@dataclass(frozen=True)
class Declined:
    number: int
    reason: str


@dataclass(frozen=True)
class Queued:
    number: int
    reason: str


@dataclass(frozen=True)
class Started:
    number: int


@dataclass(frozen=True)
class Ended:
    number: int
    outcome: Outcome
    reason: str
    exit_code: int | None = None
    result: str | None = None
    outputs: tuple[str, ...] = ()
    log: AttemptLog | None = None
    # What the user should know about a success.
    note: str = ""
    app_version: str = ""
    app_digest: bytes = b""
    installation: bytes = b""
    peak_memory_bytes: int | None = None
    cpu_seconds: float | None = None
    partial: str | None = None
    partial_note: str = ""
    # By their paths in the lake.
    short_logs: dict[str, bytes] = field(default_factory=dict)
    # The runner's admin ended it, and the job must not go back there.
    bars_job: bool = False
    # By the runner's clock.
    ended_at: float | None = None
    ran_s: float = 0.0
    out_of_memory: bool = False


@dataclass(frozen=True)
class ShortLogDropped:
    """A short log in the record has expired, or has become a dataset in the lake."""

    path: str


@dataclass(frozen=True)
class LeaseExpired:
    """The runner has been out of touch for too long. The attempt may still be running."""

    number: int
    reason: str


@dataclass(frozen=True)
class NodeSilence:
    """The runner has lost touch with the attempt's node, or has regained it."""

    number: int
    silent: bool


@dataclass(frozen=True)
class SpareConfirmed:
    """The runner of a spare attempt says that it still has the attempt."""

    number: int
    started: bool


@dataclass(frozen=True)
class Recovered:
    """The record has come from a standby's copy or from a backup."""

    reason: str
    epoch: int


@dataclass(frozen=True)
class GrantFound:
    """A runner has shown a grant that the record lacks."""

    attempt: Attempt


@dataclass(frozen=True)
class SearchEnded:
    """No runner has the missing job. One may remember how an attempt ended, and that the lost home heard of it."""

    runner: Principal | None = None
    ending: Ending | None = None


@dataclass(frozen=True)
class Cancelled:
    reason: str = "cancelled by its owner"


@dataclass(frozen=True)
class Stopped:
    """The runner has acknowledged a stop."""

    number: int


_News = Accepted | Declined | Queued | Started | Ended | LeaseExpired | NodeSilence | SpareConfirmed
_OfGang = GangGranted | GangStarted | GangEnded
Event = (
    InputsReady
    | InputsLost
    | CacheHit
    | AddedToBatch
    | Retried
    | Granted
    | _News
    | _OfGang
    | Recovered
    | GrantFound
    | SearchEnded
    | Cancelled
    | Stopped
    | ShortLogDropped
)
