"""A backend whose one program takes virtual time. Like a real one, it outlives its agent's restarts."""

import asyncio
from collections.abc import Callable, Mapping

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Exit, Task, Workspace
from lidc_agent.host.clock import monotonic
from lidc_agent.protocol.resources import Resources

# The program logs its start and its end, and writes `text` and then its input files to out.txt.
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


class SimBackend:
    def __init__(self, nodes: tuple[Resources, ...]) -> None:
        self._nodes = nodes
        self._ends: dict[Workspace, asyncio.Future[Exit]] = {}
        # Every launch, counted from outside the agent: (time, task).
        self.launches: list[tuple[float, Task]] = []

    @property
    def running(self) -> list[Workspace]:
        return [workspace for workspace, end in self._ends.items() if not end.done()]

    def lose_all(self) -> None:
        for workspace in self.running:
            self._ends[workspace].set_result(Exit("lost", "its node went down"))

    def attributes(self) -> Mapping[str, str]:
        return {"Arch": "X86_64", "OpSys": "LINUX"}

    def nodes(self) -> tuple[Resources, ...]:
        return self._nodes

    def why_not(self, app: App) -> str | None:
        return None if app.command[0] == "work" else "the simulator has only the program `work`"

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def launch(self, task: Task) -> None:
        loop = asyncio.get_running_loop()
        self.launches.append((monotonic(), task))
        self._ends[task.workspace] = loop.create_future()
        task.workspace.log.write_text("started\n")
        loop.call_later(float(task.values.get("seconds", ("0",))[0]), self._finish, task)

    async def wait(self, workspace: Workspace, started: Callable[[], None]) -> Exit:
        if workspace not in self._ends:
            return Exit("lost", "it left no trace")
        started()
        return await asyncio.shield(self._ends[workspace])

    async def cancel(self, workspace: Workspace) -> None:
        if workspace in self.running:
            self._ends[workspace].set_result(Exit("cancelled", "cancelled"))

    def _finish(self, task: Task) -> None:
        space = task.workspace
        if space not in self.running:
            return
        files = sorted(path for path in space.inputs.rglob("*") if path.is_file())
        text = "".join(task.values.get("text", ())).encode()
        (space.work / "out.txt").write_bytes(text + b"".join(path.read_bytes() for path in files))
        space.log.write_text("started\nended\n")
        code = int(task.values.get("exit", ("0",))[0])
        self._ends[space].set_result(
            Exit("failed" if code else "succeeded", f"exited with status {code}", code)
        )
