"""The agent's side of the local backend. It keeps nothing that a restart would need: see `records`."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from lidc_agent.apps.command import program_name, render
from lidc_agent.apps.definition import App
from lidc_agent.backends import endings, environment, gpus, machine, probe
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.executor_channel import FolderChannel
from lidc_agent.backends.interface import (
    ComputeNode,
    ExecutorChannel,
    Exit,
    Finding,
    Located,
    Supply,
    Task,
    Workspace,
)
from lidc_agent.backends.local import leftovers, reasons, records, tree
from lidc_agent.backends.local.gpu_pool import GpuPool
from lidc_agent.backends.local.launcher import Launcher
from lidc_agent.backends.local.records import Ending, JobSpec, Leader
from lidc_agent.backends.options import KubernetesOptions, SlurmOptions
from lidc_agent.backends.software import Software
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.protocol.partitions import Booking
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Unisolated
from lidc_agent.units import MIB, format_size


def machine_size(work: Path) -> Resources:
    """The CPUs that this process may use, all the memory, and the free disk where `work` is or will be."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Resources(cpus, psutil.virtual_memory().total // MIB, machine.free_disk_mib(work))


class LocalBackend:
    def __init__(self, size: Resources, wrapping: Wrapping) -> None:
        self._resize(size)
        self._wrapping = wrapping
        self._software = Software()
        self._launcher = Launcher()
        # Why a launch failed. This is kept in memory, since a full or broken disk is the likeliest cause.
        self._refusals: dict[Workspace, Exit] = {}

    def reconfigure(self, most: Resources, slurm: SlurmOptions, kubernetes: KubernetesOptions) -> None:
        self._resize(most)

    def _resize(self, size: Resources) -> None:
        self._gpus = GpuPool(size.gpu)
        self._missing_gpus = size.gpu - len(self._gpus.names)
        size -= Resources(0, 0, 0, self._missing_gpus)
        self._node = ComputeNode(size, size)

    def attributes(self) -> Mapping[str, str]:
        return machine.attributes()

    def supply(self) -> Supply:
        return Supply((self._node,), total=self._node)

    def expect(self, bookings: frozenset[Booking]) -> None:
        pass

    def locate(self, workspace: Workspace) -> Located:
        return Located(started_at=endings.written_at(workspace.root / records.STARTED))

    def why_not(self, app: App) -> str | None:
        return probe.why_not(app, self._wrapping)

    async def identify(self, app: App) -> str | None:
        return await asyncio.to_thread(probe.identify, app, self._wrapping, self._software)

    def has_run(self, workspace: Workspace, software: str) -> bool:
        return True

    def isolation(self) -> Finding:
        return self._wrapping.isolation.describe()

    def unisolated(self, apps: Sequence[App]) -> Unisolated | None:
        return self._wrapping.unisolated(apps)

    def protects_inputs(self, app: App) -> bool:
        return self._wrapping.has_own_mounts(app)

    async def open(self, changed: Callable[[], None]) -> None:
        """Its supply changes only with the settings."""

    async def close(self) -> None:
        await self._launcher.stop()

    async def examine(self) -> list[Finding]:
        findings = [Finding("backend", "ok", f"local, offering {self._node.size}")]
        if self._node.size.memory_mib > (memory_mib := psutil.virtual_memory().total // MIB):
            text = (
                f"`mem` under [resources] is more than this machine's {format_size(memory_mib * MIB)}, "
                "so jobs that fit may be killed; lower it"
            )
            findings.append(Finding("memory", "warning", text))
        if self._missing_gpus:
            text = (
                f"`gpu` under [resources] is {self._missing_gpus} more than the agent can see; "
                "lower it, or check the driver and the agent's CUDA_VISIBLE_DEVICES"
            )
            findings.append(Finding("GPUs", "warning", text))
        return findings

    async def open_channel(self, workspace: Workspace) -> ExecutorChannel:
        return await FolderChannel.open(workspace.tmp)

    async def launch(self, task: Task) -> None:
        if refusal := self._wrapping.refusal(task):
            self._refusals[task.workspace] = refusal
            return
        root = task.workspace.root
        try:
            count = task.resources.gpu
            visible = self._gpus.assign(task.workspace, count) if count else gpus.NONE_VISIBLE
            if visible is None:
                self._refusals[task.workspace] = Exit("withdrawn", "it has too few free GPUs")
                return
            with ExitStack() as ours:

                def held(fd: int) -> int:
                    ours.callback(os.close, fd)
                    return fd

                # The files are made before the first await, so that `wait` and `cancel` always find them.
                events = held(records.make_fifo(f"{root}/{records.EVENTS}"))
                cancel = held(records.make_fifo(f"{root}/{records.CANCEL}"))
                records.reserve(str(root))
                records.write(f"{root}/{records.SPEC}", _spec(task, self._wrapping, visible))
                await self._launcher.hand_over([held(os.open(root, os.O_RDONLY)), events, cancel])
        except OSError as error:
            self._refusals[task.workspace] = endings.not_launched(error)

    async def wait(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        ended = await self._wait(workspace, started)
        self._gpus.release(workspace)
        return ended

    async def _wait(self, workspace: Workspace, started: Callable[[], None]) -> Exit:
        root = workspace.root
        has_started = False

        def look() -> None:
            nonlocal has_started
            if not has_started and os.path.exists(f"{root}/{records.STARTED}"):
                has_started = True
                started()

        await _follow(f"{root}/{records.EVENTS}", look)
        spec = records.read(f"{root}/{records.SPEC}", JobSpec)
        ending = records.read(f"{root}/{records.ENDING}", Ending)
        if spec and ending:
            ran_s = endings.between(root / records.STARTED, root / records.ENDING)
            return replace(
                reasons.explain(spec, ending), ran_s=ran_s, ended_at=endings.written_at(root / records.ENDING)
            )
        if refusal := self._refusals.pop(workspace, None):
            return refusal
        if spec:
            leader = records.read(f"{root}/{records.LEADER}", Leader)
            await asyncio.to_thread(tree.end, lambda: tree.marked(spec.tmp, leader))
            records.remove_alias(spec)
        if has_started:
            return Exit("lost", "the job's supervisor was killed, or its machine restarted, while it ran")
        return endings.NO_TRACE

    async def cancel(self, workspace: Workspace, unless_started: bool = False) -> None:
        if unless_started:
            return  # Nothing ever waits here.
        try:
            # Opened both ways, so that it is no error if the supervisor has gone.
            fd = os.open(workspace.root / records.CANCEL, os.O_RDWR | os.O_NONBLOCK)
        except FileNotFoundError:
            return
        with suppress(BlockingIOError):
            os.write(fd, b"c")
        os.close(fd)

    async def forget(self, workspace: Workspace) -> None:
        """Nothing is kept outside the workspace."""


def _spec(task: Task, wrapping: Wrapping, visible_gpus: Mapping[str, str]) -> JobSpec:
    app, space = task.app, task.workspace
    if not space.root.is_absolute():
        space = Workspace(space.root.absolute())
    has_gpus = task.resources.gpu > 0
    wrapped, has_own_mounts = has_gpus or wrapping.is_needed(app), wrapping.has_own_mounts(app)
    alias = None if has_own_mounts else environment.new_alias()
    tmp = Workspace(alias or space.root).tmp
    progress = space.root / records.SETUP
    if wrapped:
        argv = wrapping.command(task, progress, tmp)
    else:
        argv = render(app, task.values, inputs=space.inputs, tmp=tmp, resources=task.resources)
    env = environment.agents_path() | environment.variables(app.site, tmp, task.resources.cpu)
    return JobSpec(
        program=program_name(app),
        argv=wrapping.confined(argv, task, progress) if has_gpus else argv,
        env={name: value for name, value in env.items() if name not in gpus.VARIABLES} | dict(visible_gpus),
        work=str(space.work),
        tmp=str(tmp),
        log=str(space.log),
        stdout=str(space.work / app.stdout) if app.stdout else None,
        has_setup=wrapped,
        memory_mib=task.resources.memory_mib,
        runtime_s=task.runtime_s,
        alias=str(alias) if alias else None,
        work_inside=str(INSIDE.work) if has_own_mounts else None,
        patience=leftovers.PATIENCE,
        landlock=None if has_gpus else wrapping.landlock_rules(task, progress),
        sandboxed=wrapping.uses_sandbox(app),
        names_unseen_path=wrapping.uses_sandbox(app) and wrapping.view_of(app).names_unseen_path,
    )


async def _follow(events: str, look: Callable[[], None]) -> None:
    """Call `look` at every event, until no supervisor is left or still to come."""
    try:
        fd = os.open(events, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    try:
        loop.add_reader(fd, readable.set)
        while True:
            try:
                # Read to the end before waiting: if the last writer left before we opened, no event will come.
                while os.read(fd, 64):
                    pass
            except BlockingIOError:
                look()
                readable.clear()
                await readable.wait()
            else:
                look()
                return
    finally:
        loop.remove_reader(fd)
        os.close(fd)
