"""The agent's side of the Slurm backend. It finds a job by its name, so it keeps nothing across a restart."""

import asyncio
import logging
import math
import shutil
import time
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
    Located,
    Supply,
    Task,
    Wish,
    Workspace,
)
from lidc_agent.backends.isolation import Isolation
from lidc_agent.backends.options import KubernetesOptions, SlurmOptions
from lidc_agent.backends.slurm import batch, commands, jobs, pending
from lidc_agent.backends.slurm.commands import SlurmError
from lidc_agent.backends.slurm.jobs import Listed
from lidc_agent.backends.slurm.limits import SlurmLimits, Target
from lidc_agent.backends.slurm.poller import Poller
from lidc_agent.backends.slurm.unfit_nodes import UnfitNodes
from lidc_agent.backends.software import Software
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.host.batcher import Batcher
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.protocol.partitions import NO_BOOKING, Booking, Closure
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Unisolated
from lidc_agent.units import parse_duration

log = logging.getLogger(__name__)

FIRST_ANSWER_S = 5.0
# NFS can hide a file that another machine has written for a minute.
RECORD_PATIENCE_S = 120.0
SUBMITTED_AT_ONCE, ACCOUNTED_AT_ONCE = 4, 500
# After Slurm has turned a job away for a passing reason, we offer no room for this long.
REST_S = 10.0
_CONTROLLER_DOWN = Closure("out of reach, because its Slurm controller does not answer")
_NO_PARTITION = Exit(
    "withdrawn", "none of its partitions can run the job any more, or not before a reservation"
)


def _target_of(options: SlurmOptions) -> Target:
    partitions = tuple(dict.fromkeys((options.partition or "").replace(",", " ").split()))
    return Target(partitions, options.account or "", options.qos or "")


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
        self._target = _target_of(options)
        self._poller = Poller(self._target, parse_duration(options.poll))
        self._limits = SlurmLimits(self._poller.site, self._target, _CONTROLLER_DOWN)
        self._bookings: frozenset[Booking] = frozenset()
        self._submitting = asyncio.Semaphore(SUBMITTED_AT_ONCE)
        self._rests_until = -math.inf
        self._accounted = Batcher(_accounted, ACCOUNTED_AT_ONCE)
        self._tasks = Tasks()
        self._wishes: dict[Workspace, Wish] = {}
        self._refusals: dict[Workspace, Exit] = {}

    def reconfigure(self, most: Resources, slurm: SlurmOptions, kubernetes: KubernetesOptions) -> None:
        self._options, self._total, self._target = slurm, ComputeNode(most, most), _target_of(slurm)
        self._read_again()

    def attributes(self) -> Mapping[str, str]:
        return machine.attributes()

    def supply(self) -> Supply:
        poller, limits = self._poller, self._limits
        unfit = self._unfit.lacking(("bubblewrap",), monotonic())
        # A node without bubblewrap still counts if it can run some apps.
        useless = self._unfit.lacking(("bubblewrap", "landlock"), monotonic())
        if self._wrapping.isolation.setting == "bubblewrap":
            useless = unfit
        if self._wrapping.apptainer:
            useless = set()
        nodes = [
            limits.compute_node(name, node) for name, node in poller.site.nodes.items() if name not in useless
        ]
        # While the controller is down, the nodes keep their sizes, or jobs would be told that they are too large.
        is_resting = bool(poller.problem) or monotonic() < self._rests_until
        problems = [poller.problem] if poller.problem else limits.problems()
        if unfit:
            problems.append(
                f"jobs were handed back by {', '.join(sorted(unfit)[:10])}, where bubblewrap does not work"
            )
        return Supply(
            tuple(replace(n, free=Resources()) if is_resting else n for n in nodes),
            frozenset(name for name, job in poller.jobs.items() if job.state != "PENDING"),
            self._total,
            queue_places=0 if is_resting else self._options.queue,
            limits=limits,
            problem="; ".join(problems) or None,
            is_out_of_service=bool(poller.problem) or not limits.is_usable(),
            spans_nodes=True,
            runs_images=self._wrapping.apptainer,
        )

    def expect(self, bookings: frozenset[Booking]) -> None:
        if bookings - {NO_BOOKING} != self._bookings:
            self._bookings = bookings - {NO_BOOKING}
            self._read_again()

    def locate(self, workspace: Workspace) -> Located:
        job = self._poller.jobs.get(workspace.name)
        return Located(job.id if job else batch.job_id(workspace), batch.started_at(workspace))

    def why_not(self, app: App) -> str | None:
        if not shutil.which("sbatch"):
            return "sbatch is not on the agent's PATH; use a login node, or add to PATH in the systemd unit"
        if app.site.partition and app.site.partition not in self._target.partitions:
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
        return bool(unfit) and unfit.issuperset(self._poller.site.nodes)

    def protects_inputs(self, app: App) -> bool:
        return self._wrapping.has_own_mounts(app)

    async def open(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._tasks.start(self._poller.run(self._polled))
        await self._poller.first_answer(FIRST_ANSWER_S)

    async def close(self) -> None:
        await self._tasks.close()
        await self._accounted.close()

    async def examine(self) -> list[Finding]:
        if problem := self._poller.problem:
            return [Finding("backend", "problem", problem)]
        site = self._poller.site
        level: Literal["ok", "problem"] = "ok" if site.nodes else "problem"
        summary = f"Slurm, with {len(site.nodes)} usable nodes in {', '.join(site.named(self._target))}"
        return [
            Finding("backend", level, summary),
            *(Finding("backend", "problem", problem) for problem in self._limits.problems()),
        ]

    async def open_channel(self, workspace: Workspace) -> ExecutorChannel:
        return await FolderChannel.open(workspace.tmp)

    async def launch(self, task: Task) -> None:
        async with self._submitting:
            if refusal := await self._submit(task):
                self._refusals[task.workspace] = refusal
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

    def _read_again(self) -> None:
        targets = frozenset(map(self._target.under, (NO_BOOKING, *self._bookings)))
        self._poller.reconfigure(targets, parse_duration(self._options.poll))

    def _polled(self) -> None:
        limits = SlurmLimits(
            self._poller.site,
            self._target,
            _CONTROLLER_DOWN if self._poller.problem else None,
            self._bookings,
        )
        if limits != self._limits:  # Otherwise keep what has been worked out from them.
            self._limits = limits
        self._changed()

    async def _submit(self, task: Task) -> Exit | None:
        """The job's ending if it was refused. Slurm may have it all the same, as after a time-out."""
        if self._has_no_fit_node(task.app):
            return Exit("withdrawn", "none of its nodes can isolate the job")
        if refusal := self._wrapping.refusal(task):
            return refusal
        if self._poller.problem or monotonic() < self._rests_until:
            return Exit("withdrawn", "its Slurm controller takes no jobs now")
        target = self._limits.target_of(task.app, task.booking)
        route = self._limits.route(target, task.resources, task.nodes, task.runtime_s, time.time())
        if route is None:
            return _NO_PARTITION
        avoided = self._unfit_for(task.app)
        try:
            sbatch = await asyncio.to_thread(batch.prepare, task, target, route, self._wrapping, avoided)
            job_id = (await commands.run(*sbatch)).strip().partition(";")[0]
        except OSError as error:
            return endings.not_launched(error)
        except SlurmError as error:
            if not error.is_passing:
                self._poller.doubt()
                return endings.for_the_admin(f"the job could not be submitted ({error})")
            self._rests_until = monotonic() + REST_S
            self._changed()
            return Exit("withdrawn", f"Slurm takes no jobs from the agent now ({error})")
        await asyncio.to_thread(batch.note_job_id, task.workspace, job_id)
        return None

    async def _follow(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        poller, patience = self._poller, pending.Patience()
        asked = await asyncio.to_thread(batch.asked, workspace)
        seen_at = monotonic()
        has_started = False
        reason = "None"
        verdict: Exit | None = None
        ended_at: float | None = None
        while True:
            cannot_wait = workspace in self._refusals or poller.problem
            if cannot_wait and (left := await self._leave_unstarted(workspace, verdict)):
                return left
            await poller.next_round()
            listed_at, job = poller.jobs_at, poller.jobs.get(workspace.name)
            waiting = job is not None and job.state == "PENDING"
            # Its files tell of its start even while the controller is down.
            may_have_started = not has_started and (poller.problem or not waiting)
            if may_have_started and await asyncio.to_thread(batch.has_started, workspace):
                has_started = True
                started()
            if listed_at <= seen_at:
                continue
            seen_at = listed_at
            hopeless = patience.verdict(job, seen_at) if job else None
            if waiting:
                hopeless = self._outruled(asked) or hopeless
            if patience.hopeless_since:
                poller.doubt()
            verdict = verdict or await self._verdict(workspace, job, hopeless)
            if job is None or job.final:
                ended_at = ended_at or seen_at
                if ended := await self._ending(workspace, job, verdict):
                    return ended
                if seen_at - ended_at > RECORD_PATIENCE_S:
                    return Exit("lost", "its batch job ended and left no result, as when its node fails")
            elif verdict:
                poller.cancel(workspace.name)
            elif waiting and job.reason != reason:
                reason = job.reason
                queued(pending.in_words(reason))

    async def _leave_unstarted(self, workspace: Workspace, verdict: Exit | None) -> Exit | None:
        """End an unwanted job without waiting for the controller, if we can make sure that it never starts."""
        wish = self._wishes.get(workspace)
        if (wish is None and verdict is None) or not await asyncio.to_thread(batch.forestall, workspace):
            return None
        self._poller.cancel(workspace.name)
        return verdict or self._refusals.get(workspace, endings.WITHDRAWN)

    def _outruled(self, asked: batch.Asked | None) -> Exit | None:
        """A job may have waited until it can no longer end before maintenance, or its partition may have changed."""
        if asked is None or self._poller.problem:
            return None
        route = self._limits.route(asked.target, asked.size, asked.nodes, asked.runtime_s, time.time())
        return None if route else _NO_PARTITION

    async def _verdict(self, workspace: Workspace, job: Listed | None, hopeless: Exit | None) -> Exit | None:
        """The outcome if we must end the job ourselves, or else None."""
        wish = self._wishes.pop(workspace, None)
        if not (wish or hopeless):
            return None
        unstarted = await asyncio.to_thread(batch.forestall, workspace)
        if wish == "cancel" and not unstarted and job and not job.final:
            return endings.CANCELLED
        return hopeless or self._refusals.get(workspace, endings.WITHDRAWN) if unstarted else None

    async def _ending(self, workspace: Workspace, job: Listed | None, verdict: Exit | None) -> Exit | None:
        is_forgotten = job is None and self._poller.site.settings.has_accounting
        if is_forgotten and (job_id := await asyncio.to_thread(batch.job_id, workspace)):
            job = await self._accounted.submit(None, (workspace.name, job_id))
        ended = verdict or await asyncio.to_thread(batch.ending, workspace, job)
        if ended is None:
            return None
        if unfit := await asyncio.to_thread(batch.unfit, workspace):
            log.warning("a job was handed back: %s", ended.reason)
            self._unfit.failed(unfit.node, unfit.mechanisms, monotonic())
            self._changed()
        ended = await asyncio.to_thread(batch.timed, workspace, ended, job)
        return replace(ended, backend_id=job.id if job else await asyncio.to_thread(batch.job_id, workspace))


async def _accounted(_: None, wanted: list[tuple[str, str]]) -> list[Listed | None]:
    """Look up ended jobs by workspace name and id. Without the database, their files must do."""
    try:
        found = await jobs.accounted([job_id for _, job_id in wanted])
    except SlurmError as error:
        log.warning("%s", error)
        found = {}
    return [found[name] if name in found and found[name].final else None for name, _ in wanted]
