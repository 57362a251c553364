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
from lidc_agent.protocol.placement import AttemptId, Delegated, InputId, Report, ReportAcks, Reports
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted


class ReportHandler:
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

    def _attempt(self, key: AttemptId, runner: Principal) -> tuple[JobRecord, Attempt] | None:
        """The attempt, if it is that runner's and we still want news of it."""
        job = self._jobs.get(key.job)
        attempt = job and job.attempt_at(key, runner)
        return (job, attempt) if job and attempt else None

    async def _input(self, asked: Asked[InputId]) -> Delegated:
        wanted = asked.body
        await self._takeover.claim(wanted.attempt, asked.by)
        job, _ = self._attempt(wanted.attempt, asked.by) or (None, None)
        if job is None or job.final or wanted.index >= len(job.inputs.get(wanted.param, ())):
            raise Untrusted(f"{asked.by} holds no grant for that input")
        if not job.inputs[wanted.param][wanted.index]:
            raise LidcError("the input was another job's output, and was lost with their home")
        await self._jobs.caught_up()
        return self._inputs.delegate(job, wanted, asked.by)

    async def _report(self, asked: Asked[Reports]) -> ReportAcks:
        reports, runner = asked.body.reports, asked.by
        for report in reports:
            await self._takeover.claim(report.attempt, runner)
        slow = []
        # If news of a start is lost in a power cut, the next lease renewal brings it again.
        with self._jobs.transaction(synced=any(self._must_sync(report, runner) for report in reports)):
            for report in reports:
                if found := self._attempt(report.attempt, runner):
                    job, attempt = found
                    progress = self._progress(job, attempt, report)
                    if report.ending and self._collector.end_at_once(attempt, report.ending, progress):
                        continue
                    self._jobs.apply(job.id, *progress)
                    if report.ending:
                        slow.append((attempt, report.ending))
        await self._collector.collect(slow)
        return ReportAcks(tuple(self._is_unwanted(report, runner) for report in reports))

    def _is_unwanted(self, report: Report, runner: Principal) -> bool:
        key, is_running = report.attempt, report.ending is None
        job = self._jobs.get(key.job)
        if job is None:
            # Our folder may have been put back from a snapshot. A restore can still find the job while it runs.
            return not is_running or self._jobs.was_removed(key.job)
        # Of a final job's attempt, only the log and the files are still wanted.
        return job.attempt_at(key, runner) is None or (job.final and is_running)

    def _must_sync(self, report: Report, runner: Principal) -> bool:
        job = self._jobs.active.get(report.attempt.job)
        return bool(report.ending or report.queued or (job and job.spares))

    def _progress(self, job: JobRecord, attempt: Attempt, report: Report) -> list[events.Event]:
        """Take note of what the report says besides its ending, and return the events for the job's record."""
        number = attempt.id.number
        if attempt is not job.attempt:
            return [] if report.ending or report.silent else [events.SpareConfirmed(number, report.started)]
        if report.silent != attempt.silent and report.ending is None:
            return [*self._advance(job, attempt, report), events.NodeSilence(number, report.silent)]
        return self._advance(job, attempt, report)

    def _advance(self, job: JobRecord, attempt: Attempt, report: Report) -> list[events.Event]:
        number = attempt.id.number
        if report.started:
            if attempt.phase != "started":
                self._accounting.staged(job, attempt.runner, report.moved)
            return [events.Started(number)]
        if report.queued and report.ending is None:
            return [events.Queued(number, report.queued[:1000])]
        if report.staging and attempt.phase == "accepted":
            self._accounting.staging(attempt.runner, report.moved)
            self._jobs.set_progress(job.id, f"{attempt.runner} is {report.staging[:300]}")
        return []
