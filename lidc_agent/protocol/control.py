"""Calls by which an admin sees and stops what runs on her cluster, and pauses it. Also those for a user's usage."""

from typing import Annotated, Literal

from msgspec import Meta, structs

from lidc_agent.protocol.calls import LARGE_BYTES, MEDIUM_BYTES, Call, Nothing
from lidc_agent.protocol.codec import Count, Model, Text
from lidc_agent.protocol.jobs import State
from lidc_agent.protocol.partitions import Moment
from lidc_agent.protocol.request import JobId
from lidc_agent.protocol.resources import Resources

MAX_REASON_CHARS = 200
MAX_NAMED_JOBS = 10_000
Reason = Annotated[str, Meta(max_length=MAX_REASON_CHARS)]


class HereFilter(Model, frozen=True):
    """An attempt must pass every part that is given. Names are compared without regard to case."""

    # Ids, or their beginnings.
    jobs: Annotated[tuple[Text, ...], Meta(max_length=MAX_NAMED_JOBS)] = ()
    states: tuple[State, ...] = ()
    app: Text = ""
    org: Text = ""
    # `bob` of any org, or `bob@lab-b`.
    user: Text = ""
    backend_id: Text = ""
    since: float | None = None


class HerePage(Model, frozen=True):
    """Asks for attempts, the newest first."""

    wanted: HereFilter = HereFilter()
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000
    # The `next` of the page before.
    before: Count | None = None


class AttemptHere(Model, frozen=True):
    """One attempt that this cluster has accepted."""

    id: JobId
    attempt: Count
    org: Text
    user: Text
    app: Text
    state: State
    reason: Text
    # For each of its nodes.
    resources: Resources
    nodes: Count = 1
    runtime_s: Count | None = None
    accepted_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    # The Slurm job's id, or the pod's name.
    backend_id: Text | None = None

    def flat(self) -> dict[str, object]:
        """With the keys that `--json` and HTTP give."""
        fields = structs.asdict(self)
        size = structs.asdict(fields.pop("resources"))
        return fields | size


class AttemptsHere(Model, frozen=True):
    attempts: tuple[AttemptHere, ...]
    next: Count | None = None


class CancelHere(Model, frozen=True):
    wanted: HereFilter
    reason: Reason = ""


class Pause(Model, frozen=True):
    # None means now.
    starts_at: Moment | None = None
    ends_at: Moment | None = None
    reason: Reason = ""


class PauseState(Model, frozen=True):
    pause: Pause | None = None
    has_begun: bool = False
    # The attempts that have not ended.
    attempts: Count = 0


class UsageQuery(Model, frozen=True):
    by: Annotated[tuple[Text, ...], Meta(max_length=8)] = ()
    since: float = 0.0
    until: float | None = None
    # For rows by attempt: the `next` of the page before.
    after: Count = 0


class UsageTotal(Model, frozen=True):
    """One row of a report. `group` has the value of each column that the report is grouped by."""

    direction: Literal["given", "received"]
    group: dict[Text, Text]
    jobs: Count
    cpu_hours: float
    memory_gib_hours: float
    gpu_hours: float


class UsageTotals(Model, frozen=True):
    rows: tuple[UsageTotal, ...]


class AttemptUsage(Model, frozen=True):
    direction: Literal["given", "received"]
    job: Text
    attempt: Count
    org: Text
    cluster: Text
    user: Text
    app: Text
    backend_id: Text | None
    ended_at: float
    cpu_hours: float
    memory_gib_hours: float
    gpu_hours: float


class AttemptUsages(Model, frozen=True):
    rows: tuple[AttemptUsage, ...]
    next: Count | None = None


HERE = Call("here", "admin", HerePage, AttemptsHere, MEDIUM_BYTES, LARGE_BYTES)
CANCEL_HERE = Call("cancel-here", "admin", CancelHere, AttemptsHere, MEDIUM_BYTES, LARGE_BYTES)
PAUSE = Call("pause", "admin", Pause, PauseState)
RESUME = Call("resume", "admin", Nothing, PauseState)
# The answer is held a moment for the cluster to empty.
WATCH_PAUSE = Call("watch-pause", "admin", Nothing, PauseState)
OWN_USAGE = Call("usage", "own user", UsageQuery, UsageTotals, reply_bytes=LARGE_BYTES)
OWN_ATTEMPTS = Call("usage-jobs", "own user", UsageQuery, AttemptUsages, reply_bytes=LARGE_BYTES)
