"""What a runner needs from whatever starts programs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from lidc_agent.apps.definition import App
from lidc_agent.host.signal import Signal
from lidc_agent.protocol.placement import Outcome
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Unisolated

# What `cancel` has asked for, until it can be done.
Wish = Literal["cancel", "withdraw"]


@dataclass(frozen=True)
class Workspace:
    """One attempt's folder. A backend may keep files of its own directly under `root`."""

    root: Path

    @property
    def name(self) -> str:
        """Unique to the attempt: lower-case letters, digits and '-'."""
        return self.root.name

    @property
    def inputs(self) -> Path:
        """Staged files, in a folder per parameter."""
        return self.root / "inputs"

    @property
    def work(self) -> Path:
        """The program's working folder, where its outputs are looked for."""
        return self.root / "work"

    @property
    def tmp(self) -> Path:
        return self.root / "tmp"

    @property
    def log(self) -> Path:
        """The program's stderr, and its stdout unless the app makes an output of that."""
        return self.root / "log"


@dataclass(frozen=True)
class Task:
    """One attempt, ready to start: its workspace exists and its inputs are staged."""

    workspace: Workspace
    app: App
    # Checked values by parameter; for a file parameter, base names in its folder under `inputs`.
    values: Mapping[str, tuple[str, ...]]
    resources: Resources
    runtime_s: int | None
    # Such as ada@uni-a, for the cluster's own records.
    owner: str = ""


@dataclass(frozen=True)
class Exit:
    """How an attempt ended.

    `lost` is a failure of the cluster, and worth a retry. `withdrawn` is a promise that the program never
    started, and costs none.
    """

    outcome: Outcome
    reason: str
    exit_code: int | None = None
    # How long the program ran, by the cluster's own records, which also cover a time when the agent was down.
    ran_s: float = field(default=0.0, compare=False)
    # What the user should know about a success.
    note: str = ""


@dataclass(frozen=True)
class ComputeNode:
    size: Resources
    free: Resources


@dataclass(frozen=True)
class Supply:
    """What the cluster has for the overlay now."""

    nodes: tuple[ComputeNode, ...] = ()
    # The attempts, by workspace name, that the nodes' `free` already leaves out.
    placed: frozenset[str] = frozenset()
    # Bounds on all our attempts together. Its `free` leaves none of them out.
    total: ComputeNode | None = None
    most_attempts: int | None = None
    # How many attempts may wait in the cluster's own queue, when no node has room.
    queue_places: int = 0
    max_runtime_s: int | None = None
    # For the admin: why there is less than there should be.
    problem: str | None = None


@dataclass(frozen=True)
class Finding:
    """One line of `lidc doctor`. Unless it is `ok`, the text says what to do."""

    subject: str
    level: Literal["ok", "warning", "problem"]
    text: str


class ExecutorChannel(Protocol):
    """A stream of bytes to and from an executor. What is written before it has started waits for it."""

    # What it has said and nobody has taken, and whether there will be no more. Each change emits the signal.
    output: bytearray
    closed: bool
    output_changed: Signal[None]

    @property
    def is_clogged(self) -> bool:
        """It is not reading."""

    def write(self, content: bytes, end: bool) -> None: ...

    def take(self, most_bytes: int) -> bytes: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def attributes(self) -> Mapping[str, str]:
        """`Arch` and `OpSys`, spelt as HTCondor does."""

    def supply(self) -> Supply: ...

    def why_not(self, app: App) -> str | None:
        """Why this backend cannot run the app, or None if it can. May block, and needs no `open`."""

    async def identify(self, app: App) -> str | None:
        """A text that changes whenever the program or image that a job of the app would run does.

        None if that cannot be known, and then the app's results are not cached.
        """

    def has_run(self, workspace: Workspace, software: str) -> bool:
        """False if the cluster's own record of an ended attempt does not bear out what `identify` says."""

    def isolation(self) -> Finding:
        """How jobs are isolated, in one line. Needs no `open`."""

    def unisolated(self, apps: Sequence[App]) -> Unisolated | None:
        """Those of the apps that it should isolate and cannot."""

    def protects_inputs(self, app: App) -> bool:
        """Whether the program cannot write to its inputs, which may then be links to the lake's own files."""

    async def open(self, changed: Callable[[], None]) -> None:
        """From now on, call `changed` when the supply has. A cluster that is down is a problem of the supply."""

    async def close(self) -> None:
        """Let go of running attempts, and leave them running."""

    async def examine(self) -> list[Finding]:
        """Check the rights and settings that this backend needs."""

    async def open_channel(self, workspace: Workspace) -> ExecutorChannel:
        """For an attempt that is an executor, before its launch."""

    async def launch(self, task: Task) -> None:
        """Start an attempt. Called at most once for it; a failure to start is told by `wait`."""

    async def wait(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        """Follow an attempt to its end, also one launched before a restart of the agent.

        Calls `queued` with each new reason for which the cluster keeps it waiting, and `started` once the
        program is known to have started. When this returns, nothing of the attempt still runs, and nothing
        of it can start. One that left no trace is `lost`.
        """

    async def cancel(self, workspace: Workspace, unless_started: bool = False) -> None:
        """Have a launched attempt ended, with all its processes, by the time that `wait` returns.

        With `unless_started`, it is either withdrawn or left alone. Harmless if it has ended.
        """

    async def forget(self, workspace: Workspace) -> None:
        """The attempt's result is safe, so remove what the cluster still keeps of it."""
