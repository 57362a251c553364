"""A backend whose one program takes virtual time. Like a real one, it outlives its agent's restarts."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context, copy_context

from lidc_agent.apps.definition import App
from lidc_agent.backends import endings
from lidc_agent.backends.interface import (
    ComputeNode,
    ExecutorChannel,
    Exit,
    Finding,
    Located,
    Supply,
    Task,
    Used,
    Workspace,
)
from lidc_agent.backends.options import KubernetesOptions, SlurmOptions
from lidc_agent.host.clock import monotonic
from lidc_agent.protocol.partitions import Booking
from lidc_agent.protocol.resources import Resources
from simulator.durability import Durability
from simulator.executor import SimChannel

# The program logs its start and its end, and writes `text` and then the files of `input` to out.txt.
APP = """\
name = "work"
command = ["work", "{seconds}", "{exit}", ["{text}"], ["{input}"]]
outputs = ["out.txt"]

[params]
seconds = { type = "float", min = 0, default = 0 }
exit = { type = "int", default = 0 }
text = { type = "string", optional = true }
input = { type = "files", optional = true }
"""
# It runs until its framework lets go of it.
EXECUTOR_APP = """\
name = "python"
command = ["work", "{program}", "{seconds}"]
params = { program.type = "file", seconds = { type = "float", default = 1e8 } }
"""


def _print(workspace: Workspace, stream: str, text: str) -> None:
    for path in (workspace.log, workspace.streams / stream):
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.write(text)


class SimBackend:
    def __init__(self, nodes: tuple[Resources, ...]) -> None:
        self._nodes = nodes
        # How many of a job's `seconds` pass in one.
        self.speed = 1.0
        # A job that has less is killed at its end.
        self.needed_mib = 0
        # Stands for the installed program: changing it is an upgrade.
        self.software: str | None = "1"
        self.identifies_in_s = 0.0
        self._ends: dict[Workspace, asyncio.Future[Exit]] = {}
        # While `held`, the nodes are full of other people's work, and attempts wait in `queue`.
        self._held, self._queue_places = False, 0
        self._queue: dict[Workspace, tuple[Task, asyncio.Event]] = {}
        self.ever_queued: set[Workspace] = set()
        self._silent: frozenset[str] = frozenset()
        self._changed: Callable[[], None] = lambda: None
        # Every start of the program, counted from outside the agent: (time, task).
        self.launches: list[tuple[float, Task]] = []
        self.on_start: Callable[[Task], None] = lambda task: None
        self.files: Durability | None = None

    @property
    def running(self) -> list[Workspace]:
        return [
            workspace for workspace, end in self._ends.items() if not (end.done() or workspace in self._queue)
        ]

    def reconfigure(self, most: Resources, slurm: SlurmOptions, kubernetes: KubernetesOptions) -> None:
        """Its nodes are given by the scenario, and not by the settings."""

    def hold(self, queue_places: int) -> None:
        self._held, self._queue_places = True, queue_places
        self._changed()

    def let_go(self) -> None:
        """From now on, queued attempts start in their order, as its CPUs come free."""
        self._held = False
        self._start_queued()
        self._changed()

    def _start_queued(self) -> None:
        for task, left in list(self._queue.values()):
            if not self._can_start(task):
                break
            del self._queue[task.workspace]
            self._start(task)
            left.set()

    def _can_start(self, task: Task) -> bool:
        """Without a queue it starts whatever it is given, so that an agent which overfills it is found out."""
        if self._held or not self._queue_places:
            return not self._held
        running = set(self.running)
        used = sum(other.resources.cpu for _, other in self.launches if other.workspace in running)
        return used + task.resources.cpu <= sum(node.cpu for node in self._nodes)

    def silence(self, workspaces: Sequence[Workspace]) -> None:
        """From now on, the nodes of exactly these attempts are out of touch."""
        self._silent = frozenset(workspace.name for workspace in workspaces)
        self._changed()

    def lose_all(self, with_queue: bool = False) -> None:
        while with_queue and self._queue:
            self._queue.popitem()[1][1].set()
        for workspace in self.running:
            self._ends[workspace].set_result(Exit("lost", "its node went down"))

    def attributes(self) -> Mapping[str, str]:
        return {"Arch": "X86_64", "OpSys": "LINUX"}

    def supply(self) -> Supply:
        nodes = tuple(ComputeNode(size, Resources() if self._held else size) for size in self._nodes)
        return Supply(nodes, queue_places=self._queue_places, silent=self._silent)

    def expect(self, bookings: frozenset[Booking]) -> None:
        pass

    def locate(self, workspace: Workspace) -> Located:
        return Located()

    def why_not(self, app: App) -> str | None:
        return None if app.command[0] == "work" else "the simulator has only the program `work`"

    async def identify(self, app: App) -> str | None:
        software = self.software
        await asyncio.sleep(self.identifies_in_s)
        return software

    def has_run(self, workspace: Workspace, software: str) -> bool:
        return True

    def isolation(self) -> Finding:
        return Finding("isolation", "ok", "jobs are simulated")

    def unisolated(self, apps: Sequence[App]) -> None:
        return None

    def protects_inputs(self, app: App) -> bool:
        return True

    async def open(self, changed: Callable[[], None]) -> None:
        # Whoever changes the backend, what the agent then does belongs to the agent's process.
        agents = copy_context()
        self._changed = lambda: agents.copy().run(changed)

    async def close(self) -> None:
        pass

    async def examine(self) -> list[Finding]:
        return []

    async def open_channel(self, workspace: Workspace) -> ExecutorChannel:
        def exit() -> None:
            if workspace in self.running:
                self._ends[workspace].set_result(Exit("succeeded", "exited with status 0", 0))

        return SimChannel(exit)

    async def launch(self, task: Task) -> None:
        self._ends[task.workspace] = end = asyncio.get_running_loop().create_future()
        end.add_done_callback(lambda _: self._start_queued(), context=Context())
        if self._queue or not self._can_start(task):
            self._queue[task.workspace] = task, asyncio.Event()
            self.ever_queued.add(task.workspace)
        else:
            Context().run(self._start, task)  # The program is no part of the agent's process.

    async def wait(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        if workspace not in self._ends or not workspace.root.exists():
            return Exit("lost", "it left no trace")
        if workspace in self._queue:
            queued("its nodes are full")
            await self._queue[workspace][1].wait()
        end = self._ends[workspace]
        if workspace.log.exists():
            started()
        elif end.done() and end.result().exit_code is not None:
            # A power cut has brought back the folder of an earlier staging. Real backends keep the exit beside the log.
            return Exit("lost", "it left no trace")
        return await asyncio.shield(end)

    async def cancel(self, workspace: Workspace, unless_started: bool = False) -> None:
        if workspace in self._queue:
            self._queue.pop(workspace)[1].set()
            self._ends[workspace].set_result(Exit("withdrawn", "on request"))
        elif workspace in self.running and not unless_started:
            self._ends[workspace].set_result(Exit("cancelled", "cancelled"))

    async def forget(self, workspace: Workspace) -> None:
        pass

    def _start(self, task: Task) -> None:
        self.launches.append((monotonic(), task))
        self.on_start(task)
        task.workspace.create_streams()
        _print(task.workspace, "stdout", "started\n")
        takes_s = float(task.values.get("seconds", ("0",))[0]) / self.speed
        asyncio.get_running_loop().call_later(takes_s, self._finish, task, context=Context())

    def _finish(self, task: Task) -> None:
        space = task.workspace
        if space not in self.running:
            return
        files = sorted(path for path in (space.inputs / "input").rglob("*") if path.is_file())
        text = "".join(task.values.get("text", ())).encode()
        (space.work / "out.txt").write_bytes(text + b"".join(path.read_bytes() for path in files))
        if task.resources.memory_mib < self.needed_mib:
            self._ends[space].set_result(endings.out_of_memory(task.resources.memory_mib))
            return
        code = int(task.values.get("exit", ("0",))[0])
        _print(space, "stderr" if code else "stdout", "ended\n")
        if self.files:  # As the local backend's supervisor does, before it records the exit.
            if not code:
                self.files.flush_all(space.work)
            self.files.flush(space.root)
        self._ends[space].set_result(
            Exit("failed" if code else "succeeded", f"exited with status {code}", code, used=Used(2**20, 0.5))
        )
