"""A job's status in words: what holds it up, and when it is expected to finish."""

from operator import indexOf

from msgspec.structs import replace

from lidc_agent.home.dispatch import Dispatcher
from lidc_agent.home.job import Estimate, JobRecord
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.scheduler.driver import Placer
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.scheduler.queue import Queue, Spot
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import Status
from lidc_agent.units import format_duration


class Statuses:
    def __init__(
        self, node: Node, placer: Placer, liaison: Dispatcher, results: ResultCache, estimator: Estimator
    ) -> None:
        self._node = node
        self._placer = placer
        self._liaison = liaison
        self._results = results
        self._estimator = estimator

    def brief(self, job: JobRecord) -> Status:
        org = job.owner.org.name
        return Status(
            job.id,
            job.request.app_label,
            job.state,
            self._reason(job)[:4000],
            str(job.cluster) if job.cluster else None,
            job.exit_code,
            job.attempts,
            job.made_by is not None,
            job.result and str(DataName(org, job.result)),
            tuple(str(DataName(org, f"{job.result}/{path}"))[:4096] for path in job.outputs),
            submitted_at=job.submitted_at,
            batch=job.batch,
            sample=job.sample.name if job.sample else None,
            parts=job.parts,
        )

    def advice(self, job: JobRecord) -> str:
        return self._estimator.advice(job)

    def full(self, job: JobRecord) -> Status:
        status, attempt = replace(self.brief(job), advice=self.advice(job)), job.attempt
        if job.final or not job.request.is_plain:
            return status
        if attempt:
            cluster, since, estimate = attempt.runner, attempt.since, attempt.estimate
            # Runs that have ended since it was granted count too.
            [fresh] = self._estimator.estimates(job, [(cluster, job.sizes.index(attempt.size))]).values()
            estimate = (
                fresh if attempt.phase == "started" else replace(estimate, run_s=fresh.run_s, runs=fresh.runs)
            )
        elif (line := self._placer.line_of(job.id)) and (found := self.in_line(job, line)):
            (cluster, _), estimate = min(found.items(), key=lambda item: item[1].total_s)
            since = self._node.host.now()
        else:
            return status
        expected_at = None if estimate.run_s is None else since + estimate.total_s
        return replace(status, estimate=f"on {cluster}, {estimate}", expected_at=expected_at)

    def in_line(self, job: JobRecord, line: Queue) -> dict[Spot, Estimate]:
        """For each cluster that matches, and whose wait can be told."""
        spots = list(filter(line.is_hopeful, line.fits))
        estimates = self._estimator.estimates(job, spots)
        found = {spot: estimate for spot, estimate in estimates.items() if spot in line.passed_over}
        ours = [spot for spot in spots if spot not in found and self._estimator.is_at(spot[0])]
        ahead = indexOf(line.jobs, job.id) if ours and job.id in line.jobs else 0
        for spot in ours:
            turn = ahead // len({peer for peer, _ in ours})
            if (
                wait_s := self._estimator.wait_s(spot[0], job.sizes[spot[1]], estimates[spot], turn)
            ) is not None:
                found[spot] = replace(estimates[spot], wait_s=wait_s)
        return found

    def _reason(self, job: JobRecord) -> str:
        if job.final or job.missing or job.parts:
            return job.reason
        if job.awaits and not job.awaited_jobs:
            return f"waiting for an input: {job.awaits[0].cause}"
        if earlier := job.awaited_jobs:
            return f"waiting for the outputs of {', '.join(earlier[:3])}" + " and others" * (len(earlier) > 3)
        if job.attempt is None:
            line = self._placer.line_of(job.id)
            return line.reason if line else self._results.twin_of(job) or job.reason
        if not self._node.view.is_usable(job.attempt.runner):
            why = f" ({refusal})" if (refusal := self._node.rpc.refusal(job.attempt.runner)) else ""
            return (
                f"{job.reason}, which is out of touch{why}; the job's lease is {format_duration(job.lease_s)}"
            )
        return self._liaison.holdups.get(job.id, job.reason)
