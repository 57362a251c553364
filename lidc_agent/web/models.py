"""The JSON of the API. Unlike the protocol's messages, an answer has every field, and a request no unknown one."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from lidc_agent.client.peers import Standing
from lidc_agent.home.pending_reasons import Cause
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES, State, Stream
from lidc_agent.protocol.lake import Readers
from lidc_agent.protocol.request import MAX_NAME_CHARS

Value = str | int | float | bool


class RequestModel(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of request bodies and queries."""


class ResponseModel(Struct, frozen=True):
    """The base of responses."""


class Problem(ResponseModel, frozen=True):
    """The cause, and what to do about it."""

    error: str


class Details(RequestModel, frozen=True):
    """What a request has besides its name. A file is `lake:ORG/PATH`, a full NDN name or `job:ID/FILE`."""

    params: dict[str, Value | list[Value]] = {}
    require: str = ""
    rank: str = ""
    attrs: dict[str, Value] = {}
    cache: bool = True
    retry_failed: bool = False
    nodes: Annotated[int, Meta(description="For MPI. The size in the name is for each node.")] = 1
    name: str = ""
    labels: dict[str, str] = {}
    max_mem: Annotated[str, Meta(description="Such as 64GiB. As `--max-mem`.")] | None = None


class Waiting(RequestModel, frozen=True):
    wait: Annotated[int, Meta(ge=0, le=60, description="Seconds to wait for the job to end.")] = 0


class LogPart(RequestModel, frozen=True):
    follow: Annotated[bool, Meta(description="Go on until the job ends.")] = False
    tail: Annotated[
        int, Meta(ge=0, le=LOG_PAGE_BYTES, description="Only this many bytes from the end; 0 means all.")
    ] = 0
    stream: (
        Annotated[
            Stream, Meta(description="Only this stream. If part of it was lost, the answer is cut off.")
        ]
        | UnsetType
    ) = UNSET
    attempt: Annotated[int, Meta(ge=0, le=2**31, description="Counted from 1; 0 means the latest.")] = 0


class JobFilters(RequestModel, frozen=True):
    """A job must pass all that are given."""

    state: Annotated[list[State], Meta(description="Any of these.")] = []
    app: str | UnsetType = UNSET
    name: Annotated[str, Meta(description="A glob.")] | UnsetType = UNSET
    label: Annotated[list[str], Meta(description="Each is KEY=VALUE, or KEY for any value.")] = []
    batch: str | UnsetType = UNSET
    since: Annotated[float, Meta(description="In seconds since 1970.")] | UnsetType = UNSET


class ChosenJobs(JobFilters, frozen=True):
    """Either `ids`, of jobs or batches, or filters."""

    ids: Annotated[list[str], Meta(max_length=1000)] = []


class Retry(ChosenJobs, frozen=True):
    """Either `ids` or filters, and the amounts that are to change. Sizes and times have units: 8GiB, 90m."""

    cpu: int | None = None
    mem: str | None = None
    max_mem: str | None = None
    disk: str | None = None
    gpu: int | None = None
    time: str | None = None
    nodes: int | None = None


class JobPage(JobFilters, frozen=True):
    search: Annotated[
        str, Meta(max_length=MAX_NAME_CHARS, description="Part of a job's id, name or sample, in any case.")
    ] = ""
    limit: Annotated[int, Meta(ge=1, le=200)] = 50
    before: Annotated[int, Meta(ge=0, le=2**53, description="The `next` of the page before.")] | UnsetType = (
        UNSET
    )


class Prefix(RequestModel, frozen=True):
    prefix: Annotated[
        str, Meta(max_length=1024, description="Only the paths that start so, as in refs/.")
    ] = ""


class Sharing(RequestModel, frozen=True):
    """Each is the option of `lidc data share` that has that name."""

    add: Readers = field(default=(), name="with")
    remove: Readers = field(default=(), name="without")
    public: bool = False
    private: bool = False
    require: Annotated[str, Meta(max_length=4096)] | None = None
    pinned: bool | None = None


class Since(RequestModel, frozen=True):
    after: Annotated[str, Meta(max_length=100, description="The `cursor` of the answer before.")] = ""
    wait: Annotated[int, Meta(ge=0, le=60, description="The most seconds to wait for a change.")] = 0


class Span(RequestModel, frozen=True):
    step: Annotated[Literal["minute", "hour", "day"], Meta(description="Days begin at midnight UTC.")] = "day"
    count: Annotated[int, Meta(ge=1, le=366, description="How many steps, up to the present one.")] = 30


class Job(ResponseModel, frozen=True):
    """Times are seconds since 1970. `result`, `outputs` and `partial` are paths on this server."""

    id: str
    app: str
    state: State
    reason: str
    cluster: str | None
    exit_code: int | None
    attempts: int
    cached: bool
    result: str | None
    outputs: tuple[str, ...]
    provisional: bool
    submitted_at: float
    expected_at: float | None
    estimate: str
    advice: str
    batch: str | None
    sample: str | None
    samples: Annotated[int, Meta(description="For a batch, how many samples it has.")]
    warning: str
    parts: tuple[str, ...]
    name: str | None
    labels: dict[str, str]
    params: dict[str, tuple[str, ...]]
    inputs: dict[str, tuple[str, ...]]
    command: str | None
    cpu: int | None
    memory_mib: int | None
    disk_mib: int | None
    gpu: int | None
    nodes: int | None
    runtime_s: int | None
    max_memory_mib: int | None
    started_at: float | None
    ended_at: float | None
    retry_of: str | None
    retried_as: str | None
    peak_memory_bytes: int | None
    cpu_seconds: float | None
    partial: Annotated[
        str | None, Meta(description="The folder of what it left, if it failed or was cancelled.")
    ]
    partial_note: str


class Jobs(ResponseModel, frozen=True):
    """The newest first, without their `outputs`. `counts` is of all your jobs.

    `matching` counts those that pass the filters, and `newer` those of them that come before this page.
    """

    jobs: list[Job]
    counts: dict[State, int]
    next: int | None
    matching: int
    newer: int


class CancelledJobs(ResponseModel, frozen=True):
    """By a filter, those that it cancelled. By ids, all of them, in the states that they ended in."""

    jobs: list[Job]


class RetriedJobs(ResponseModel, frozen=True):
    """The new jobs, and by id, why others were not retried."""

    jobs: list[Job]
    errors: dict[str, str]


class Event(ResponseModel, frozen=True):
    at: float
    text: str


class Verdict(ResponseModel, frozen=True):
    cluster: str
    reason: str
    size: str
    side: str
    rule: str
    clause: str
    when: str
    values: dict[str, str]
    message: str
    change: str
    estimate: str


class Why(ResponseModel, frozen=True):
    job: Job
    history: list[Event]
    clusters: list[Verdict]


class File(ResponseModel, frozen=True):
    path: str
    size_bytes: int


class Dataset(ResponseModel, frozen=True):
    """`name` has the version. `files` is empty unless it is a folder."""

    name: str
    size_bytes: int
    files: list[File]


class Amounts(ResponseModel, frozen=True):
    cpu: int
    memory_mib: int
    gpu: int


class PeerApp(ResponseModel, frozen=True):
    """Whether you could run it there now, in its default size. Null if we have not asked that cluster."""

    name: str
    version: str | None
    may_run: bool | None
    reason: str | None


class Peer(ResponseModel, frozen=True):
    """`size` is of its largest node and `free` of its emptiest, up to what our quotas there leave.

    Both are null for a cluster in another zone. The other fields but `nodes` are those of `lidc peers --json`.
    """

    cluster: str
    key: str
    state: Literal["alive", "suspect", "dead", "left"]
    rtt_ms: float | None
    group: str | None
    apps: list[str]
    send: bool
    accept: bool
    caution: str | None
    nodes: int | None
    size: Amounts | None
    free: Amounts | None
    paused: str | None
    version: str | None
    features: list[str]
    takes_our_jobs: bool
    standing: Standing
    sharing: str
    used_quota: str | None
    offers: list[PeerApp]


class Peers(ResponseModel, frozen=True):
    """`clusters` has this agent's own too."""

    agent: str
    clusters: list[Peer]


class Parameter(ResponseModel, frozen=True):
    type: str
    optional: bool
    default: str | None
    help: str
    choices: list[str]


class App(ResponseModel, frozen=True):
    name: str
    version: str | None
    description: str
    params: dict[str, Parameter]
    one_of: list[list[str]]
    clusters: list[str]


class Group(ResponseModel, frozen=True):
    """The distance between two groups' `x_ms` and `y_ms` is about their round-trip time."""

    name: str
    zone: str
    clusters: list[str]
    x_ms: float
    y_ms: float


class Groups(ResponseModel, frozen=True):
    groups: list[Group]
    super_peers: tuple[str, ...]
    unplaced: tuple[str, ...]


class Period(ResponseModel, frozen=True):
    """`org` is the other side: the job's if given, and the one that ran it if received."""

    start: float
    direction: Literal["given", "received"]
    org: str
    jobs: int
    cpu_hours: float
    memory_gib_hours: float
    gpu_hours: float


class Usage(ResponseModel, frozen=True):
    since: float
    step_s: int
    periods: list[Period]


class HoldupCause(ResponseModel, frozen=True):
    """`clusters` names the first few of `cluster_count`. `example` is what one of them says to a job of yours."""

    cause: Cause
    reason: str
    clusters: list[str]
    cluster_count: int
    example: str | None


class Holdup(ResponseModel, frozen=True):
    """Jobs of one app that wait for the same `causes`. If they are `stuck`, someone has to act.

    `cause`, `reason` and `clusters` repeat the first cause, which is the nearest to a yes. `job_ids` names a few of
    the jobs that are `yours`.
    """

    cause: Cause
    reason: str
    stuck: bool
    app: str
    jobs: int
    since: float
    clusters: list[str]
    causes: list[HoldupCause]
    yours: int
    job_ids: list[str]


class Load(ResponseModel, frozen=True):
    org: str
    jobs: int
    held: Amounts


class Activity(ResponseModel, frozen=True):
    """Of all this agent's users. `granted` counts their jobs by cluster, and `running_here` is by org."""

    pending: int
    running: int
    holdups: list[Holdup]
    granted: dict[str, int]
    running_here: list[Load]
    problems: tuple[str, ...]


class Cursor(ResponseModel, frozen=True):
    """It differs from `after` if a job has changed."""

    cursor: str


class Me(ResponseModel, frozen=True):
    user: str
    agent: str
    admin: bool
    expires_at: int


class Secret(RequestModel, frozen=True):
    token: Annotated[str, Meta(max_length=200)]
