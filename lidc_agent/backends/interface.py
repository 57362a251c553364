"""What a runner needs from whatever starts programs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from lidc_agent.apps.definition import App
from lidc_agent.protocol.resources import Resources


@dataclass(frozen=True)
class Workspace:
    """One attempt's folder. A backend may keep files of its own directly under `root`."""

    root: Path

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


@dataclass(frozen=True)
class Exit:
    """How an attempt ended. Only `lost`, a failure of the cluster, is worth a retry elsewhere."""

    outcome: Literal["succeeded", "failed", "cancelled", "lost"]
    reason: str
    exit_code: int | None = None


class Backend(Protocol):
    def attributes(self) -> Mapping[str, str]:
        """`Arch` and `OpSys`, spelt as HTCondor does."""

    def nodes(self) -> tuple[Resources, ...]:
        """What each node offers to the overlay, before any of our jobs is counted."""

    def why_not(self, app: App) -> str | None:
        """Why this backend cannot run the app, or None if it can. May block."""

    async def open(self) -> None: ...

    async def close(self) -> None:
        """Let go of running attempts, and leave them running."""

    async def launch(self, task: Task) -> None:
        """Start an attempt. Called at most once for it; a failure to start is told by `wait`."""

    async def wait(self, workspace: Workspace, started: Callable[[], None]) -> Exit:
        """Follow an attempt to its end, also one launched before a restart of the agent.

        Calls `started` once the program is known to have started. When this returns, nothing of the
        attempt still runs, and nothing of it can start. One that left no trace is `lost`.
        """

    async def cancel(self, workspace: Workspace) -> None:
        """Have a launched attempt ended, with all its processes. Harmless if it has ended."""
