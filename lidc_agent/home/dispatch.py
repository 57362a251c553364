"""The home's dealings with a runner once a job is granted: the grant, the inputs, the news and the results."""

from collections.abc import Callable
from functools import partial

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home import events
from lidc_agent.home.collect import Collector
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.failover.takeover import Takeover
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.leases import Leases
from lidc_agent.home.lifecycle import Action, actions
from lidc_agent.home.scheduler.driver import Placer
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.scheduler.reserving import ASK_AGAIN_S
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.lake.access.permits import delegate, right_of
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import MAX_HOLDERS
from lidc_agent.protocol.placement import (
    AttemptId,
    Delegated,
    Ending,
    Grant,
    InputId,
    Refusal,
    Report,
    ReportAck,
)
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted
from lidc_agent.units import format_size

AFTER_FAILURE_S = 5.0


class Dispatcher:
    def __init__(
        self,
        node: Node,
        records: JobStore,
        authority: Epochs,
        placer: Placer,
        leases: Leases,
        recovery: Takeover,
        collector: Collector,
        estimator: Estimator,
        lake: Lake,
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._jobs = records
        self._epochs = authority
        self._placer = placer
        self._leases = leases
        self._recovery = recovery
        self._lake = lake
        self._collector = collector
        self._estimator = estimator
        self._policies = policies
        self._tasks = Tasks()
        self._current: dict[str, Attempt] = {}
        # By job: what holds up an attempt that has been granted, for its status.
        self.holdups: dict[str, str] = {}
        node.rpc.serve(placement.REPORT, self._reported)
        node.rpc.serve(placement.INPUT, self._input)

    async def close(self) -> None:
        await self._tasks.close()

    def follow(self, job: JobRecord) -> None:
        """Do what a job's record calls for."""
        self.holdups.pop(job.id, None)
        if job.attempt and not job.final:
            self._current[job.id] = job.attempt
        else:
            self._current.pop(job.id, None)
        live = () if job.final else job.unended
        self._lake.delegations.update(job.id, ((attempt.id.number, attempt.runner) for attempt in live))
        due = actions(job)
        if Action.SEND_GRANT in due and job.attempt:
            self._tasks.start(insist(partial(self._grant, job, job.attempt)), ("grant", job.attempt.id))
        for attempt in job.to_stop if Action.SEND_STOP in due else ():
            self._tasks.start(insist(partial(self._stop, attempt)), ("stop", attempt.id))

    def _hold_up(self, job_id: str, reason: str) -> None:
        if job_id in self._current:
            self.holdups[job_id] = reason[:2000]
            self._jobs.changes.notify(job_id)

    async def _grant(self, job: JobRecord, attempt: Attempt) -> None:
        """Anything but a signed decline means "may have started", so the same grant is sent until answered."""
        size, charge = attempt.size, self._epochs.charge(job.id)
        grant = Grant(
            attempt.id,
            attempt.reservation,
            job.proof,
            size.resources,
            size.runtime_s,
            job.inputs,
            self._policies().groups_of(job.owner.name),
            attempt.instance,
            charge.epoch,
            charge.wires,
            job.part,
            job.request.features,
        )
        pause = self._node.backoff(attempt.runner)
        while self._current.get(job.id) == attempt:
            try:
                decision = await self._node.rpc.call(attempt.runner, placement.GRANT, grant)
            except LidcError as error:
                self._hold_up(job.id, f"granted to {attempt.runner}, which has not confirmed it: {error}")
                await pause()
                continue
            if decision.refusal is None:
                self._jobs.apply(job.id, events.Accepted(attempt.id.number))
            else:
                self._jobs.apply(job.id, events.Declined(attempt.id.number, decision.refusal.reason))
                # A busy runner's call-back can overtake its decline, and find no job waiting. So we ask again soon.
                for_s = AFTER_FAILURE_S if decision.refusal.busy else ASK_AGAIN_S
                self._placer.avoid(job.id, attempt, decision.refusal, for_s)
            return

    async def _stop(self, attempt: Attempt) -> None:
        pause = self._node.backoff(attempt.runner)
        while attempt.runner in self._node.view.clusters and not self._node.view.has_gone(attempt.runner):
            try:
                await self._node.rpc.call(attempt.runner, placement.STOP, attempt.id)
                break
            except LidcError:
                await pause()
        self._jobs.apply(attempt.id.job, events.Stopped(attempt.id.number))

    async def _granted(self, key: AttemptId, runner: Principal) -> tuple[JobRecord, Attempt] | None:
        """The attempt, if it is that runner's and we still want news of it."""
        if loss := self._epochs.loss:
            raise Unreachable(loss)
        if not self._leases.is_out(key, runner):
            await self._recovery.claim(key, runner)
        job = self._jobs.get(key.job)
        attempt = job and job.attempt_at(key, runner)
        return (job, attempt) if job and attempt else None

    async def _input(self, asked: Asked[InputId]) -> Delegated:
        """A grant opens that job's inputs, to that runner, while the attempt lasts."""
        wanted, node = asked.body, self._node
        job, _ = await self._granted(wanted.attempt, asked.by) or (None, None)
        if job is None or job.final or wanted.index >= len(job.inputs.get(wanted.param, ())):
            raise Untrusted(f"{asked.by} holds no grant for that input")
        if not (wire := job.inputs[wanted.param][wanted.index]):
            raise LidcError("the input was another job's output, and was lost with their home")
        right = right_of(wire)
        read = delegate(right, asked.by, node.credential, node.host, job.id, wanted.attempt.number)
        ours = (node.me,) * (job.recovered and self._lake.copies.has(right))
        cluster = node.view.clusters[node.me]
        if job.recovered and cluster.profile.standby and right in job.uploads:
            ours += (Principal(node.me.org, "agent", cluster.profile.standby),)
        return Delegated(read.delegation, (*ours, *self._lake.holders.told(right))[:MAX_HOLDERS])

    async def _reported(self, asked: Asked[Report]) -> ReportAck:
        report, number = asked.body, asked.body.attempt.number
        if not (found := await self._granted(report.attempt, asked.by)):
            return ReportAck(done=True)
        job, attempt = found
        if attempt is not job.attempt:
            if report.ending is None:
                self._jobs.apply(job.id, events.SpareConfirmed(number, report.started))
        elif report.started:
            if attempt.phase != "started":
                self._lake.holders.note_all(job.rights, asked.by)
                self._estimator.moved(asked.by, report.moved, final=True)
            self._jobs.apply(job.id, events.Started(number))
        elif report.queued and report.ending is None:
            self._jobs.apply(job.id, events.Queued(number, report.queued[:1000]))
        elif report.staging and attempt.phase == "accepted":
            self._estimator.moved(asked.by, report.moved, final=False)
            self._hold_up(job.id, f"{asked.by} is fetching its inputs: {report.staging[:300]}")
        if report.ending is None:
            return ReportAck()
        key = "collect", report.attempt, asked.by
        self._tasks.start(self._collect(job, attempt, report.ending), key)
        await self._tasks.join(key, HOLD_S)
        job = self._jobs.get(job.id) or job
        return ReportAck(done=job.attempt_at(report.attempt, asked.by) is None)

    async def _collect(self, job: JobRecord, attempt: Attempt, ending: Ending) -> None:
        """A job is Completed only when its results are here. The runner reports again until they are."""
        runner, outputs, done, told_at = attempt.runner, ending.outputs, 0, monotonic()
        bringing = f"ended on {runner}; bringing its results home"
        total = outputs.size_bytes if outputs else 0

        def progress(size_bytes: int) -> None:
            nonlocal done, told_at
            done += size_bytes
            if monotonic() - told_at >= 1 and total:
                self._hold_up(job.id, f"{bringing}: {100 * done // total} % of {format_size(total)}")
                told_at = monotonic()

        if outputs and not self.holdups.get(job.id, "").startswith("ended"):
            self._hold_up(job.id, bringing)
        try:
            ended = await self._collector.collect(job, attempt, ending, progress)
        except LidcError as error:
            self._hold_up(job.id, f"ended on {runner}, but its results are not home yet: {error}")
            return
        subject = runner, job.owner, job.request.app.lower()
        if ended.outcome == "lost":
            self._placer.streaks.failed(subject, job.id, ended.reason, monotonic())
        elif ended.outcome in ("succeeded", "failed"):
            self._placer.streaks.ran(subject)
        refusal = Refusal(f"it has just given this job up: {ended.reason[:1000]}")
        self._placer.avoid(job.id, attempt, refusal, AFTER_FAILURE_S)
