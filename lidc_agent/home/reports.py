"""Handles what runners ask of a job's home: they report on attempts, and they ask for access to inputs."""

from lidc_agent.errors import LidcError
from lidc_agent.home import events
from lidc_agent.home.accounting import Accounting
from lidc_agent.home.collect import Collector
from lidc_agent.home.failover.takeover import Takeover
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import AttemptId, Delegated, InputId, Report, ReportAck
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted


class Reports:
    def __init__(
        self,
        rpc: Rpc,
        jobs: JobStore,
        takeover: Takeover,
        inputs: Inputs,
        collector: Collector,
        accounting: Accounting,
    ) -> None:
        self._jobs = jobs
        self._takeover = takeover
        self._inputs = inputs
        self._collector = collector
        self._accounting = accounting
        rpc.serve(placement.REPORT, self._report)
        rpc.serve(placement.INPUT, self._input)

    async def _attempt(self, key: AttemptId, runner: Principal) -> tuple[JobRecord, Attempt] | None:
        """The attempt, if it is that runner's and we still want news of it."""
        await self._takeover.claim(key, runner)
        job = self._jobs.get(key.job)
        attempt = job and job.attempt_at(key, runner)
        return (job, attempt) if job and attempt else None

    async def _input(self, asked: Asked[InputId]) -> Delegated:
        wanted = asked.body
        job, _ = await self._attempt(wanted.attempt, asked.by) or (None, None)
        if job is None or job.final or wanted.index >= len(job.inputs.get(wanted.param, ())):
            raise Untrusted(f"{asked.by} holds no grant for that input")
        if not job.inputs[wanted.param][wanted.index]:
            raise LidcError("the input was another job's output, and was lost with their home")
        await self._jobs.caught_up()
        return self._inputs.delegate(job, wanted, asked.by)

    async def _report(self, asked: Asked[Report]) -> ReportAck:
        report, runner = asked.body, asked.by
        found = await self._attempt(report.attempt, runner)
        if found is None:
            return ReportAck(done=True)
        job, attempt = found
        self._note_progress(job, attempt, report)
        if report.ending is None:
            return ReportAck()
        await self._collector.collect(job, attempt, report.ending)
        return ReportAck(done=self._jobs[job.id].attempt_at(report.attempt, runner) is None)

    def _note_progress(self, job: JobRecord, attempt: Attempt, report: Report) -> None:
        number = attempt.id.number
        if attempt is not job.attempt:
            if report.ending is None:
                self._jobs.apply(job.id, events.SpareConfirmed(number, report.started))
        elif report.started:
            if attempt.phase != "started":
                self._accounting.staged(job, attempt.runner, report.moved)
            self._jobs.apply(job.id, events.Started(number))
        elif report.queued and report.ending is None:
            self._jobs.apply(job.id, events.Queued(number, report.queued[:1000]))
        elif report.staging and attempt.phase == "accepted":
            self._accounting.staging(attempt.runner, report.moved)
            self._jobs.set_progress(
                job.id, f"{attempt.runner} is fetching its inputs: {report.staging[:300]}"
            )
