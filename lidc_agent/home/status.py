"""Puts a job's status into words: what it waits for, and when it should finish."""

from operator import indexOf

from msgspec.structs import replace

from lidc_agent.home.job import Awaited, Estimate, JobRecord
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.scheduler.decide import Scheduler
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.scheduler.queue import LOOKING, Queue, Target
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import Status
from lidc_agent.units import format_duration


class Statuses:
    def __init__(
        self,
        jobs: JobStore,
        scheduler: Scheduler,
        result_cache: ResultCache,
        estimator: Estimator,
        rpc: Rpc,
        view: View,
    ) -> None:
        self._jobs = jobs
        self._scheduler = scheduler
        self._result_cache = result_cache
        self._estimator = estimator
        self._rpc = rpc
        self._view = view

    def brief(self, job: JobRecord) -> Status:
        org, request, size = job.owner.org.name, job.request, job.size
        phase = job.attempt and job.attempt.phase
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
            name=request.name or None,
            labels=request.labels,
            params=request.params,
            inputs=job.input_names,
            cpu=size.resources.cpu,
            memory_mib=size.resources.memory_mib,
            disk_mib=size.resources.disk_mib,
            gpu=size.resources.gpu,
            nodes=size.nodes,
            runtime_s=size.runtime_s,
            max_memory_mib=request.max_memory_mib,
            started_at=job.started_at,
            ended_at=job.ended_at,
            retry_of=job.retry_of,
            retried_as=job.retried_as,
            peak_memory_bytes=job.peak_memory_bytes,
            cpu_seconds=job.cpu_seconds,
            partial=job.partial and str(DataName(org, job.partial)),
            partial_note=job.partial_note,
            is_stopping=job.state == "Cancelled" and phase in ("accepted", "queued", "started"),
        )

    def advice(self, job: JobRecord) -> str:
        return self._estimator.advice(job)

    def queue_of(self, job: JobRecord) -> Queue | None:
        return self._scheduler.queue_of(job.id)

    def full(self, job: JobRecord) -> Status:
        """With the expected finish, which costs more to work out."""
        status, attempt = replace(self.brief(job), advice=self.advice(job)), job.attempt
        if job.final or not job.request.is_plain:
            return status
        if attempt:
            target, since = Target(attempt.runner, job.sizes.index(attempt.size)), attempt.since
            # The run time is estimated anew, since other jobs may have ended after this one was granted.
            estimate = self._estimator.estimates(job, [target])[target]
            if attempt.phase != "started":
                estimate = replace(attempt.estimate, run_s=estimate.run_s, runs=estimate.runs)
        else:
            queue = self.queue_of(job)
            prospects = self.prospects(job, queue) if queue else {}
            if not prospects:
                return status
            target, estimate = min(prospects.items(), key=lambda item: item[1].total_s)
            since = self._jobs.now()
        expected_at = None if estimate.run_s is None else since + estimate.total_s
        return replace(status, estimate=f"on {target.cluster}, {estimate}", expected_at=expected_at)

    def prospects(self, job: JobRecord, queue: Queue) -> dict[Target, Estimate]:
        """For a waiting job: an estimate for each matching cluster at which its wait can be told."""
        estimates = self._estimator.estimates(job, filter(queue.refusals.is_hopeful, queue.matches.fits))
        found = {target: estimates[target] for target in estimates if target in queue.matches.passed_over}
        full = [t for t in estimates if t not in found and self._estimator.has_jobs_at(t.cluster)]
        ahead = indexOf(queue.jobs, job.id) if full and job.id in queue.jobs else 0
        for target in full:
            ahead_there = ahead // len({other.cluster for other in full})
            wait_s = self._estimator.wait_s(
                target.cluster, job.sizes[target.option], estimates[target], ahead_there
            )
            if wait_s is not None:
                found[target] = replace(estimates[target], wait_s=wait_s)
        return found

    def _maker(self, awaited: Awaited) -> str:
        is_sample = awaited.sample and not self._jobs.get(awaited.job)
        return f"{awaited.job}/{awaited.sample}" if is_sample else awaited.job

    def _reason(self, job: JobRecord) -> str:
        if job.final or job.missing or job.parts:
            return job.reason
        if job.attempt is None:
            if outputs := [awaited for awaited in job.awaits if awaited.job]:
                makers = ", ".join(dict.fromkeys(map(self._maker, outputs[:3])))
                return f"waiting for the outputs of {makers}{' and others' if outputs[3:] else ''}"
            if job.awaits:
                return f"waiting for an input: {job.awaits[0].cause}"
            queue = self.queue_of(job)
            return queue.reason if queue else self._result_cache.reason_to_wait(job) or job.reason or LOOKING
        if not self._view.is_usable(job.attempt.runner):
            refusal = self._rpc.refusal(job.attempt.runner)
            why = f" ({refusal})" if refusal else ""
            return (
                f"{job.reason}, which is out of touch{why}; the job's lease is {format_duration(job.lease_s)}"
            )
        if job.attempt.silent:
            return f"{job.reason}, where its node is not ready; the job's lease is {format_duration(job.lease_s)}"
        return self._jobs.progress(job.id) or job.reason
