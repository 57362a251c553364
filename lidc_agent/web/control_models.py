"""The JSON of the admin's routes. Times are seconds since 1970."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from lidc_agent.protocol.control import MAX_NAMED_JOBS, Reason
from lidc_agent.protocol.jobs import State
from lidc_agent.web.models import RequestModel as RequestModel
from lidc_agent.web.models import ResponseModel

# An empty one is refused, so that a script's unset variable cannot turn a filter into none.
_Name = Annotated[str, Meta(min_length=1, max_length=300)]
_Moment = Annotated[float, Meta(ge=0, le=2**37)]
_Cursor = Annotated[int, Meta(ge=0, le=2**53, description="The `next` of the page before.")]


class HereFilter(RequestModel, frozen=True):
    state: State | UnsetType = UNSET
    app: _Name = ""
    org: _Name = ""
    user: Annotated[_Name, Meta(description="`bob` of any org, or `bob@lab-b`.")] = ""
    backend_id: Annotated[_Name, Meta(description="A Slurm job's id, or the name of a pod or a Job.")] = ""
    since: _Moment = 0


class HerePage(HereFilter, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50
    before: _Cursor = 0


class CancelHere(HereFilter, frozen=True):
    """It ends the jobs that pass every part that is given. At least one must be."""

    ids: Annotated[
        list[Annotated[str, Meta(min_length=1, max_length=40)]], Meta(max_length=MAX_NAMED_JOBS)
    ] = []
    reason: Reason = ""


class Attempt(ResponseModel, frozen=True):
    """The size is for each of its nodes."""

    id: str
    attempt: int
    org: str
    user: str
    app: str
    state: State
    reason: str
    cpu: int
    memory_mib: int
    disk_mib: int
    gpu: int
    nodes: int
    runtime_s: int | None
    accepted_at: float | None
    started_at: float | None
    ended_at: float | None
    backend_id: str | None


class Attempts(ResponseModel, frozen=True):
    """The newest first."""

    jobs: list[Attempt]
    next: int | None


class NewPause(RequestModel, frozen=True):
    starts_at: _Moment | None = None
    ends_at: _Moment | None = None
    reason: Reason = ""


class PauseState(ResponseModel, frozen=True):
    """`starts_at` is null unless a pause has begun or is planned. `jobs` counts those that run or wait here."""

    paused: bool
    starts_at: int | None
    ends_at: int | None
    reason: str
    jobs: int


class Whom(RequestModel, frozen=True):
    name: Annotated[_Name, Meta(description="`bob@lab-b`, or to deny a whole org, `lab-b`.")]


class Done(ResponseModel, frozen=True):
    message: str


class UsagePage(RequestModel, frozen=True):
    since: _Moment = 0
    until: _Moment = 0
    after: _Cursor = 0


class AttemptUsage(ResponseModel, frozen=True):
    direction: Literal["given", "received"]
    job: str
    attempt: int
    org: str
    cluster: str
    user: str
    app: str
    backend_id: str | None
    ended_at: float
    cpu_hours: float
    memory_gib_hours: float
    gpu_hours: float


class AttemptUsages(ResponseModel, frozen=True):
    rows: list[AttemptUsage]
    next: int | None
