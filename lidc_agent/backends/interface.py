"""The interface between the runner and a backend. A new backend implements `Backend`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

from lidc_agent.apps.definition import App
from lidc_agent.backends.options import KubernetesOptions, SlurmOptions
from lidc_agent.host.signal import Signal
from lidc_agent.protocol.jobs import STREAMS
from lidc_agent.protocol.partitions import NO_BOOKING, Booking, Partition
from lidc_agent.protocol.placement import Outcome
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.protocol.terms import Unisolated

# A request to `cancel` that a backend has noted, and not yet carried out.
Wish = Literal["cancel", "withdraw"]


@dataclass(frozen=True)
class Workspace:
    """One attempt's folder. A backend may keep files of its own directly under `root`."""

    root: Path

    @property
    def name(self) -> str:
        """Unique to the attempt. It has only lower-case letters, digits and '-'."""
        return self.root.name

    @cached_property
    def inputs(self) -> Path:
        """Staged files, in a folder per parameter."""
        return self.root / "inputs"

    @cached_property
    def work(self) -> Path:
        """The program's working folder, where its outputs are looked for."""
        return self.root / "work"

    @cached_property
    def tmp(self) -> Path:
        return self.root / "tmp"

    @cached_property
    def log(self) -> Path:
        """The program's stderr, and its stdout unless the app makes an output of that."""
        return self.root / "log"

    @cached_property
    def streams(self) -> Path:
        """Has the files `stdout` and `stderr`, which hold the same bytes as the log, but apart.

        If they are missing, or there is a file `merged` too, the backend could not tell the streams apart.
        """
        return self.root / "streams"

    @cached_property
    def mirror_mark(self) -> Path:
        """Exists if `work` mirrors the job's absolute paths, as it does for a job with steps."""
        return self.root / "mirror"

    def create_streams(self) -> None:
        self.streams.mkdir(exist_ok=True)
        for stream in STREAMS:
            (self.streams / stream).touch()


@dataclass(frozen=True)
class Task:
    """One attempt, ready to start: its workspace exists and its inputs are staged."""

    workspace: Workspace
    app: App
    # Each parameter's checked values. For a file parameter, these are names in its folder under `inputs`.
    values: Mapping[str, tuple[str, ...]]
    resources: Resources
    runtime_s: int | None
    # Such as ada@uni-a, for the cluster's own records.
    owner: str = ""
    # `resources` is for each of them.
    nodes: int = 1
    booking: Booking = NO_BOOKING


@dataclass(frozen=True)
class Used:
    """What an attempt's processes used together. None is for what the cluster cannot tell."""

    peak_memory_bytes: int | None = None
    cpu_seconds: float | None = None


@dataclass(frozen=True)
class Exit:
    """How an attempt ended.

    `lost` is a failure of the cluster, and worth a retry. `withdrawn` is a promise that the program never
    started, and costs no retry.
    """

    outcome: Outcome
    reason: str
    exit_code: int | None = None
    # How long the program ran, by the cluster's own records, which also cover a time when the agent was down.
    ran_s: float = field(default=0.0, compare=False)
    # What the user should know about a success.
    note: str = ""
    # The Unix time at which it ended, by the cluster's own records. None means just now.
    ended_at: float | None = field(default=None, compare=False)
    # `ran_s` is what the batch system's accounting says. It stands even beyond the limit, which an admin may raise.
    is_billed: bool = field(default=False, compare=False)
    # It was killed for using more memory than it had asked for.
    out_of_memory: bool = field(default=False, compare=False)
    # Not all that the program printed could be written down.
    is_log_cut: bool = field(default=False, compare=False)
    used: Used = field(default=Used(), compare=False)
    # Someone at the cluster ended it by hand, as with scancel. Its job then does not come back.
    by_admin: bool = False
    backend_id: str = field(default="", compare=False)


@dataclass(frozen=True)
class Located:
    """What the cluster's own records say of a launched attempt."""

    # The Slurm job's id, or the pod's name.
    backend_id: str = ""
    started_at: float | None = None


@dataclass(frozen=True)
class ComputeNode:
    """One machine that jobs can run on."""

    size: Resources
    free: Resources
    # By the names that `NodeLimits` gives them.
    partitions: frozenset[str] = frozenset()


class NodeLimits(Protocol):
    """Which nodes a job can get, and for how long. It is a value: an equal one gives the same answers."""

    def partitions(self, app: App, booking: Booking) -> Mapping[str, Partition]:
        """The partitions that a job of the app may go to, by name."""


def partitions_by_app(
    apps: Sequence[App], limits: NodeLimits | None, booking: Booking
) -> dict[str, Mapping[str, Partition]] | None:
    """By the app's name in lower case. Of an app with several versions, the first in `apps` counts."""
    if limits is None:
        return None
    return {app.offer.name.lower(): limits.partitions(app, booking) for app in reversed(apps)}


@dataclass(frozen=True)
class Supply:
    """The room that the cluster can offer the overlay now."""

    nodes: tuple[ComputeNode, ...] = ()
    # The workspace names of the attempts that are already subtracted from the nodes' `free`.
    placed: frozenset[str] = frozenset()
    # A limit on all our attempts together. None of them is subtracted from its `free`.
    total: ComputeNode | None = None
    most_attempts: int | None = None
    # How many attempts may wait in the cluster's own queue, when no node has room.
    queue_places: int = 0
    # None if every job can have any one node, for any time.
    limits: NodeLimits | None = None
    # For the admin: why there is less than there should be.
    problem: str | None = None
    # The workspace names of the attempts whose node is out of touch. They may still be running.
    silent: frozenset[str] = frozenset()
    # The most that one attempt may ask for, however large the nodes are.
    most_per_attempt: Resources = UNLIMITED
    # The problem keeps every job from running.
    is_out_of_service: bool = False
    # One job can run on several nodes.
    spans_nodes: bool = False
    runs_images: bool = False


@dataclass(frozen=True)
class Finding:
    """One line of `lidc doctor`. Unless it is `ok`, the text says what to do."""

    subject: str
    level: Literal["ok", "warning", "problem"]
    text: str


class ExecutorChannel(Protocol):
    """A stream of bytes to and from an executor. What is written before it has started waits for it."""

    # The executor's unread output, and whether that is the last of it. A change of either emits the signal.
    output: bytearray
    closed: bool
    output_changed: Signal[None]

    @property
    def is_clogged(self) -> bool:
        """Whether the executor has fallen far behind in reading."""

    def write(self, content: bytes, end: bool) -> None: ...

    def take(self, most_bytes: int) -> bytes: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def attributes(self) -> Mapping[str, str]:
        """`Arch` and `OpSys`, spelt as HTCondor does."""

    def supply(self) -> Supply: ...

    def reconfigure(self, most: Resources, slurm: SlurmOptions, kubernetes: KubernetesOptions) -> None:
        """Take up reloaded settings. They hold for new attempts, and those that were launched go on as they are."""

    def expect(self, bookings: frozenset[Booking]) -> None:
        """The policies have these bookings, so count their nodes in the supply too."""

    def locate(self, workspace: Workspace) -> Located:
        """May block."""

    def why_not(self, app: App) -> str | None:
        """Why this backend cannot run the app, or None if it can. May block, and needs no `open`."""

    async def identify(self, app: App) -> str | None:
        """A text that changes whenever the program or image that a job of the app would run does.

        None if that cannot be known, and then the app's results are not cached.
        """

    def has_run(self, workspace: Workspace, software: str) -> bool:
        """False if the cluster's own record shows that an ended attempt ran something other than `software`."""

    def isolation(self) -> Finding:
        """How jobs are isolated, in one line. Needs no `open`."""

    def unisolated(self, apps: Sequence[App]) -> Unisolated | None:
        """Which of these apps need isolation that this backend cannot give."""

    def protects_inputs(self, app: App) -> bool:
        """Whether the program cannot write to its inputs, which may then be links to the lake's own files."""

    async def open(self, changed: Callable[[], None]) -> None:
        """From now on, call `changed` when the supply changes. If the cluster is down, say so in `Supply.problem`."""

    async def close(self) -> None:
        """Stop following attempts. They go on running."""

    async def examine(self) -> list[Finding]:
        """Check the rights and settings that this backend needs."""

    async def open_channel(self, workspace: Workspace) -> ExecutorChannel:
        """Open the channel to an attempt that is an executor. Called before its launch."""

    async def launch(self, task: Task) -> None:
        """Start an attempt. Called at most once for each. If it cannot be started, `wait` says so."""

    async def wait(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        """Follow an attempt to its end, even one that was launched before a restart of the agent.

        Calls `queued` with each new reason for which the cluster keeps it waiting, and `started` once the
        program is known to have started. When this returns, nothing of the attempt still runs, and nothing
        of it can start. One that left no trace is `lost`.
        """

    async def cancel(self, workspace: Workspace, unless_started: bool = False) -> None:
        """Ask for a launched attempt to be ended. Its processes are all gone by the time that `wait` returns.

        With `unless_started`, it is either withdrawn or left alone. Harmless if it has ended.
        """

    async def forget(self, workspace: Workspace) -> None:
        """The attempt's result is safe, so remove what the cluster still keeps of it."""
