"""The agent's side of the Slurm backend. It finds a job by its name, so it keeps nothing across a restart."""

import asyncio
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from msgspec import structs

from lidc_agent.apps.definition import App
from lidc_agent.backends import endings, machine, probe
from lidc_agent.backends.executor_channel import FolderChannel
from lidc_agent.backends.interface import (
    ComputeNode,
    ExecutorChannel,
    Exit,
    Finding,
    Supply,
    Task,
    Wish,
    Workspace,
)
from lidc_agent.backends.isolation import Isolation
from lidc_agent.backends.options import SlurmOptions
from lidc_agent.backends.slurm import batch, commands
from lidc_agent.backends.slurm.commands import Listed
from lidc_agent.backends.slurm.poller import Poller
from lidc_agent.backends.slurm.unfit_nodes import UnfitNodes
from lidc_agent.backends.software import Software
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Unisolated
from lidc_agent.units import parse_duration

log = logging.getLogger(__name__)

FIRST_ANSWER_S = 5.0
# NFS can hide a file that another machine has written for a minute.
RECORD_PATIENCE_S = 120.0
_WAITS = {"Resources": "its nodes are busy", "Priority": "other jobs come first"}
# Reasons for waiting that no amount of time in the queue will remove.
_HOPELESS = (
    *("PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit", "BadConstraints"),
    *("InvalidAccount", "InvalidQOS", "launch failed requeued held"),
)


class SlurmBackend:
    def __init__(self, options: SlurmOptions, most: Resources, wrapping: Wrapping) -> None:
        self._options = options
        self._total = ComputeNode(most, most)
        self._wrapping = wrapping
        # The nodes may have the bubblewrap that this machine lacks. Apps are then checked here without it.
        lacks_bubblewrap = wrapping.isolation.setting == "bubblewrap" and wrapping.isolation.obstacle
        self._probing = replace(wrapping, isolation=Isolation()) if lacks_bubblewrap else wrapping
        self._unfit = UnfitNodes()
        self._changed: Callable[[], None] = lambda: None
        self._software = Software()
        self._partitions = tuple((options.partition or "").replace(",", " ").split())
        self._poller = Poller(self._partitions, parse_duration(options.poll))
        self._tasks = Tasks()
        self._wishes: dict[Workspace, Wish] = {}
        self._refusals: dict[Workspace, Exit] = {}

    def attributes(self) -> Mapping[str, str]:
        return machine.attributes()

    def supply(self) -> Supply:
        poller, found = self._poller, self._poller.partitions
        unfit = self._unfit.lacking(("bubblewrap",), monotonic())
        # A node without bubblewrap still counts if it can run some apps.
        useless = self._unfit.lacking(("bubblewrap", "landlock"), monotonic())
        if self._wrapping.isolation.setting == "bubblewrap":
            useless = unfit
        if self._wrapping.apptainer:
            useless = set()
        nodes = tuple(
            node for name, node in zip(found.node_names, found.nodes, strict=True) if name not in useless
        )
        advice = f"jobs were handed back by {', '.join(sorted(unfit)[:10])}, where bubblewrap does not work"
        return Supply(
            () if poller.problem else nodes,
            frozenset(name for name, job in poller.jobs.items() if job.state != "PENDING"),
            self._total,
            queue_places=self._options.queue,
            max_runtime_s=poller.partitions.max_runtime_s,
            problem=poller.problem or (advice if unfit else None),
        )

    def why_not(self, app: App) -> str | None:
        if not shutil.which("sbatch"):
            return "sbatch was not found on PATH; run the agent on a login node"
        if app.site.partition and app.site.partition not in self._partitions:
            return (
                f"add its partition {app.site.partition} to `partition` under [slurm], so that it is counted"
            )
        if self._probing is not self._wrapping:
            app = replace(app, offer=structs.replace(app.offer, user_code=False))
        return probe.why_not(app, self._probing)

    async def identify(self, app: App) -> str | None:
        return await asyncio.to_thread(probe.identify, app, self._probing, self._software)

    def has_run(self, workspace: Workspace, software: str) -> bool:
        return True

    def isolation(self) -> Finding:
        found = self._wrapping.isolation.describe()
        if self._wrapping.apptainer:
            return replace(found, text=f"apps that have an image run in Apptainer; other {found.text}")
        return found

    def unisolated(self, apps: Sequence[App]) -> Unisolated | None:
        names = tuple(app.offer.name for app in apps if self._has_no_fit_node(app))
        return Unisolated(names) if names else self._wrapping.unisolated(apps)

    def _unfit_for(self, app: App) -> set[str]:
        return self._unfit.lacking(batch.mechanisms(app, self._wrapping), monotonic())

    def _has_no_fit_node(self, app: App) -> bool:
        unfit = self._unfit_for(app)
        return bool(unfit) and unfit.issuperset(self._poller.partitions.node_names)

    def protects_inputs(self, app: App) -> bool:
        return self._wrapping.has_own_mounts(app)

    async def open(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._tasks.start(self._poller.run(changed))
        await self._poller.first_answer(FIRST_ANSWER_S)

    async def close(self) -> None:
        await self._tasks.close()

    async def examine(self) -> list[Finding]:
        if problem := self._poller.problem:
            return [Finding("backend", "problem", problem)]
        found = self._poller.partitions
        level: Literal["ok", "problem"] = "ok" if found.nodes else "problem"
        return [
            Finding(
                "backend", level, f"Slurm, with {len(found.nodes)} usable nodes in {', '.join(found.names)}"
            )
        ]

    async def open_channel(self, workspace: Workspace) -> ExecutorChannel:
        return await FolderChannel.open(workspace.tmp)

    async def launch(self, task: Task) -> None:
        partition = task.app.site.partition or ",".join(self._partitions)
        refusal = self._wrapping.refusal(task)
        if self._has_no_fit_node(task.app):
            refusal = Exit("withdrawn", "none of its nodes can isolate the job")
        if refusal:
            self._refusals[task.workspace] = refusal
            self._wishes.setdefault(task.workspace, "withdraw")
            return
        avoided = self._unfit_for(task.app)
        try:
            await commands.run(
                *await asyncio.to_thread(
                    batch.prepare, task, self._options, partition, self._wrapping, avoided
                )
            )
        except OSError as error:
            self._refusals[task.workspace] = endings.not_launched(error)
            self._wishes.setdefault(task.workspace, "withdraw")
        except LidcError as error:
            # Slurm may have taken the job anyway, as after a time-out. `wait` finds that out.
            passing = any(words in str(error) for words in ("SubmitJob", "MaxSubmit", "temporarily"))
            self._refusals[task.workspace] = (
                Exit("withdrawn", f"Slurm takes no more jobs from the agent's account now ({error})")
                if passing
                else endings.for_the_admin(f"the job could not be submitted ({error})")
            )
            self._wishes.setdefault(task.workspace, "withdraw")

    async def wait(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        self._poller.followers += 1
        self._poller.nudge()
        try:
            return await self._follow(workspace, started, queued)
        finally:
            self._poller.followers -= 1
            self._wishes.pop(workspace, None)
            self._refusals.pop(workspace, None)

    async def cancel(self, workspace: Workspace, unless_started: bool = False) -> None:
        if self._wishes.get(workspace) != "cancel":
            self._wishes[workspace] = "withdraw" if unless_started else "cancel"
            self._poller.nudge()

    async def forget(self, workspace: Workspace) -> None:
        self._wishes.pop(workspace, None)

    async def _follow(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        seen_at = monotonic()
        has_started = False
        reason = "None"
        verdict: Exit | None = None
        ended_at: float | None = None
        while True:
            await self._poller.next_after(seen_at)
            seen_at, job = self._poller.jobs_at, self._poller.jobs.get(workspace.name)
            waiting = job is not None and job.state == "PENDING"
            if not (has_started or waiting) and await asyncio.to_thread(batch.has_started, workspace):
                has_started = True
                started()
            verdict = verdict or await self._verdict(workspace, job)
            if job is None or job.final:
                ended_at = ended_at or seen_at
                if ended := verdict or await asyncio.to_thread(batch.ending, workspace, job):
                    if unfit := await asyncio.to_thread(batch.unfit, workspace):
                        log.warning("a job was handed back: %s", ended.reason)
                        self._unfit.failed(unfit.node, unfit.mechanisms, monotonic())
                        self._changed()
                    return replace(ended, ran_s=await asyncio.to_thread(batch.ran_s, workspace))
                if seen_at - ended_at > RECORD_PATIENCE_S:
                    return Exit("lost", "its batch job ended and left no result, as when its node fails")
            elif verdict:
                await self._scancel(job)
            elif waiting and job.reason != reason:
                reason = job.reason
                queued(f"{_WAITS.get(reason, 'Slurm keeps it waiting')} ({reason})")

    async def _verdict(self, workspace: Workspace, job: Listed | None) -> Exit | None:
        """The outcome if we must end the job ourselves, or else None."""
        wish = self._wishes.pop(workspace, None)
        hopeless = job and _is_hopeless(job)
        if not (wish or hopeless):
            return None
        unstarted = await asyncio.to_thread(batch.forestall, workspace)
        if wish == "cancel" and (unstarted or (job and not job.final)):
            return endings.CANCELLED
        if job and hopeless:
            return endings.for_the_admin(f"Slurm will never start the job as it was submitted ({job.reason})")
        return self._refusals.get(workspace, endings.WITHDRAWN) if unstarted else None

    async def _scancel(self, job: Listed) -> None:
        if job.state != "COMPLETING":
            try:
                await commands.run("scancel", job.id)
            except LidcError as error:
                log.warning("%s", error)  # The next poll tries again.
            else:
                self._poller.nudge()


def _is_hopeless(job: Listed) -> bool:
    # Slurm gives the reason of the last partition that it tried, and another may take the job.
    if "," in job.partition and job.reason.startswith("Partition"):
        return False
    return job.state == "PENDING" and (job.reason in _HOPELESS or "PerJob" in job.reason)
