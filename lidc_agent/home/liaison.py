"""The home's dealings with a runner once a job is granted: the grant, the inputs, the news and the results."""

import asyncio
from collections.abc import Callable

from lidc_agent.channel.callee import Asked
from lidc_agent.errors import LidcError
from lidc_agent.home import lifecycle
from lidc_agent.home.collecting import Collector
from lidc_agent.home.job import Attempt, Job
from lidc_agent.home.lifecycle import Action, actions
from lidc_agent.home.outlook import Outlook
from lidc_agent.home.placer import Placer
from lidc_agent.home.records import Records
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.permits import lend, right_of
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Loan
from lidc_agent.protocol.placement import (
    AttemptId,
    Grant,
    InputId,
    Lent,
    Noted,
    Refusal,
    Report,
)
from lidc_agent.trust.keys import Untrusted
from lidc_agent.units import format_duration, format_size

LOST_AFTER_S = 3600.0
AFTER_FAILURE_S = 5.0


class Liaison:
    def __init__(
        self,
        node: Node,
        records: Records,
        placer: Placer,
        collector: Collector,
        outlook: Outlook,
        lake: Lake,
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._records = records
        self._placer = placer
        self._lake = lake
        self._collector = collector
        self._outlook = outlook
        self._policies = policies
        self._tasks = Tasks()
        self._out: dict[str, Attempt] = {}
        # By job: what holds up an attempt that has been granted, for its status.
        self.holdups: dict[str, str] = {}
        lake.exchange.is_current = self._is_current
        node.callee.serve(placement.REPORT, self._reported)
        node.callee.serve(placement.INPUT, self._input)

    def start(self) -> None:
        self._tasks.start(self._give_up_on_the_silent())

    async def close(self) -> None:
        await self._tasks.close()

    def runners(self) -> set[Principal]:
        return {attempt.runner for attempt in self._out.values()}

    def follow(self, job: Job) -> None:
        """Do what a job's record calls for."""
        self.holdups.pop(job.id, None)
        if job.attempt and not job.final:
            self._out[job.id] = job.attempt
        else:
            self._out.pop(job.id, None)
        due = actions(job)
        if Action.SEND_GRANT in due and job.attempt:
            self._tasks.start(self._grant(job, job.attempt), ("grant", job.attempt.id))
        for attempt in job.to_stop if Action.SEND_STOP in due else ():
            self._tasks.start(self._stop(attempt), ("stop", attempt.id))

    def _hold_up(self, job_id: str, reason: str) -> None:
        if job_id in self._out:
            self.holdups[job_id] = reason[:2000]
            self._records.changes.notify(job_id)

    async def _grant(self, job: Job, attempt: Attempt) -> None:
        """Anything but a signed decline means "may have started", so the same grant is sent until answered."""
        size, groups = attempt.size, self._policies().groups_of(job.owner.name)
        grant = Grant(
            attempt.id, attempt.reservation, job.proof, size.resources, size.runtime_s, job.inputs, groups
        )
        pause = self._node.backoff(attempt.runner)
        while self._out.get(job.id) == attempt:
            try:
                decision = await self._node.call(attempt.runner, placement.GRANT, grant)
            except LidcError as error:
                self._hold_up(job.id, f"granted to {attempt.runner}, which has not confirmed it: {error}")
                await pause()
                continue
            if decision.refusal is None:
                self._records.apply(job.id, lifecycle.Accepted(attempt.id.number))
            else:
                self._records.apply(job.id, lifecycle.Declined(attempt.id.number, decision.refusal.reason))
                self._placer.avoid(job.id, attempt, decision.refusal)
            return

    async def _stop(self, attempt: Attempt) -> None:
        pause = self._node.backoff(attempt.runner)
        while attempt.runner in self._node.view.clusters and not self._node.view.has_gone(attempt.runner):
            try:
                await self._node.call(attempt.runner, placement.STOP, attempt.id)
                break
            except LidcError:
                await pause()
        self._records.apply(attempt.id.job, lifecycle.Stopped(attempt.id.number))

    def _current(self, attempt_id: AttemptId, runner: Principal) -> Job | None:
        job = self._records.get(attempt_id.job)
        attempt = job and job.attempt
        return (
            job
            if attempt and (attempt.id, attempt.runner) == (attempt_id, runner) and attempt.phase != "ended"
            else None
        )

    async def _input(self, asked: Asked[InputId]) -> Lent:
        """A grant opens that job's inputs, to that runner, while the attempt lasts."""
        wanted, node = asked.body, self._node
        job = self._current(wanted.attempt, asked.by)
        if job is None or job.final or wanted.index >= len(job.inputs.get(wanted.param, ())):
            raise Untrusted(f"{asked.by} holds no grant for that input")
        right = right_of(job.inputs[wanted.param][wanted.index])
        read = lend(right, asked.by, node.credential, node.host, job.id, wanted.attempt.number)
        return Lent(read.loan, self._lake.holders.told(right))

    def _is_current(self, loan: Loan) -> bool:
        attempt = self._out.get(loan.job or "")
        return attempt is not None and (attempt.id.number, attempt.runner) == (loan.attempt, loan.reader)

    async def _reported(self, asked: Asked[Report]) -> Noted:
        report = asked.body
        job = self._current(report.attempt, asked.by)
        if job is None:
            return Noted(done=True)
        assert job.attempt
        if report.started:
            if job.attempt.phase != "started":
                self._lake.holders.note_all(job.rights, asked.by)
                self._outlook.moved(asked.by, report.moved, final=True)
            self._records.apply(job.id, lifecycle.Started(report.attempt.number))
        elif report.queued and report.ending is None:
            self._records.apply(job.id, lifecycle.Queued(report.attempt.number, report.queued[:1000]))
        elif report.staging and job.attempt.phase == "accepted":
            self._outlook.moved(asked.by, report.moved, final=False)
            self._hold_up(job.id, f"{asked.by} is fetching its inputs: {report.staging[:300]}")
        if report.ending is None:
            return Noted()
        key = "collect", report.attempt
        self._tasks.start(self._collect(job, report), key)
        await self._tasks.join(key, HOLD_S)
        return Noted(done=self._current(report.attempt, asked.by) is None)

    async def _collect(self, job: Job, report: Report) -> None:
        """A job is Completed only when its results are here. The runner reports again until they are."""
        assert job.attempt and report.ending
        runner, outputs, done, told_at = job.attempt.runner, report.ending.outputs, 0, monotonic()
        bringing, total = (
            f"ended on {runner}; bringing its results home",
            outputs.size_bytes if outputs else 0,
        )

        def progress(size_bytes: int) -> None:
            nonlocal done, told_at
            done += size_bytes
            if monotonic() - told_at >= 1 and total:
                self._hold_up(job.id, f"{bringing}: {100 * done // total} % of {format_size(total)}")
                told_at = monotonic()

        if outputs and not self.holdups.get(job.id, "").startswith("ended"):
            self._hold_up(job.id, bringing)
        try:
            ended = await self._collector.collect(job, report, progress)
        except LidcError as error:
            self._hold_up(job.id, f"ended on {runner}, but its results are not home yet: {error}")
            return
        self._records.apply(job.id, ended)
        refusal = Refusal(f"it has just given this job up: {ended.reason[:1000]}")
        self._placer.avoid(job.id, job.attempt, refusal, AFTER_FAILURE_S)

    async def _give_up_on_the_silent(self) -> None:
        began = monotonic()
        while True:
            await asyncio.sleep(10)
            for job_id, attempt in list(self._out.items()):
                cluster = self._node.view.clusters.get(attempt.runner)
                since = cluster.liveness.silent_since if cluster else began
                if gone := self._node.view.has_gone(attempt.runner):
                    self._records.apply(job_id, lifecycle.Silent(attempt.id.number, gone))
                elif since is not None and monotonic() - since >= LOST_AFTER_S:
                    reason = f"it was out of touch for {format_duration(LOST_AFTER_S)}"
                    self._records.apply(job_id, lifecycle.Silent(attempt.id.number, reason))
