"""Lets a user replace a job that has failed or was cancelled.

A final state never changes, and a runner takes only a request that its user has signed. So a retry is a new job: the
home says what to submit, and the client signs that. Its files are named as they were, so nothing is uploaded again.
"""

from msgspec.structs import replace

from lidc_agent.apps.references import output_of
from lidc_agent.errors import LidcError
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.batches import BatchStore
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.calls import MEDIUM_BYTES
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import PLAN_RETRIES, RETRIABLE, OfJobs, RetryPlan, RetryPlans
from lidc_agent.protocol.request import Request
from lidc_agent.rpc.callee import Asked


class _Blocked(LidcError):
    """A job whose outputs it reads must be retried first."""


class Retries:
    def __init__(self, rpc: Rpc, jobs: JobStore, batches: BatchStore) -> None:
        self._me = rpc.me
        self._jobs = jobs
        self._batches = batches
        rpc.serve(PLAN_RETRIES, self._plan_all)

    def in_place(self, job: JobRecord) -> JobRecord:
        """The new job, with the batches of the one that it replaces. If there is a replacement already, that one."""
        old = self._owned(job.retry_of or "", job.owner)
        if (latest := self._latest(old)) is not old:
            return latest
        _check_retriable(old)
        batch_ids = self._batches_holding(old)
        if job.batches != batch_ids[:1]:
            raise LidcError(f"the retry of job {old.id} must be for the same sample")
        if job.sample:
            _check_same_row(job, old)
        return replace(job, original=old.original or old.id, later_batches=batch_ids[1:])

    async def _plan_all(self, asked: Asked[OfJobs]) -> RetryPlans:
        plans: list[RetryPlan] = []
        size_bytes = 0
        for job_id in asked.body.jobs:
            plans.append(self._plan(job_id, asked.by))
            if (size_bytes := size_bytes + len(encode(plans[-1]))) > MEDIUM_BYTES:
                break
        return RetryPlans(tuple(plans))

    def _plan(self, job_id: str, user: Principal) -> RetryPlan:
        job = None
        try:
            job = self._latest(self._owned(job_id, user))
            _check_retriable(job)
            request = self._request(job)
        except LidcError as error:
            since = f"job {job_id} has been retried already; " if job and job.id != job_id else ""
            return RetryPlan(
                job.id if job else job_id, problem=f"{since}{error}", is_blocked=isinstance(error, _Blocked)
            )
        batch_ids = self._batches_holding(job)
        return RetryPlan(
            job.id, request, replace(job.sample, batch=batch_ids[0]) if job.sample and batch_ids else None
        )

    def _request(self, job: JobRecord) -> Request:
        params = {
            param: tuple(self._renamed(value, job) for value in values) if param in job.inputs else values
            for param, values in job.request.params.items()
        }
        request = replace(job.request, params=params)
        if job.enlargements:  # Less is known not to be enough.
            memory_mib = job.size.resources.memory_mib
            others = (
                replace(other, memory_mib=max(other.memory_mib or 0, memory_mib))
                for other in request.alternatives
            )
            request = replace(
                request, memory_mib=job.sizes[0].resources.memory_mib, alternatives=tuple(others)
            )
        return request

    def _renamed(self, value: str, reader: JobRecord) -> str:
        """Point a `job:` input at the retry of the job that it names. A batch's id already means its latest jobs."""
        if not (output := output_of(value)):
            return value
        maker_id, inner = output
        if (maker := self._jobs.get(maker_id)) and maker.owner == reader.owner:
            maker = self._latest(maker)
            value = f"job:{maker.id}/{inner}".rstrip("/")
        elif self._batches.get(maker_id, reader.owner):
            of_sample = self._batches.job_of(maker_id, inner.partition("/")[0])
            maker = self._jobs.get(of_sample or self._batches.first_job(maker_id, RETRIABLE) or "")
        else:
            return value
        if maker and maker.state in RETRIABLE:
            raise _Blocked(
                f"job {reader.id} reads the outputs of job {maker.id}, which is {maker.state}; retry that one first"
            )
        return value

    def _owned(self, job_id: str, user: Principal) -> JobRecord:
        job = self._jobs.get(job_id)
        if job and job.owner == user:
            return job
        self._jobs.check_not_removed(job_id)
        raise LidcError(
            f"{user} has no job {job_id} at {self._me}; a job is retried at the agent that took it"
        )

    def _latest(self, job: JobRecord) -> JobRecord:
        """Follow a job's replacements, which a retry or a rerun of its batch's command has made."""
        while job.state in RETRIABLE:
            next_id = job.retried_as
            if not next_id and job.sample and not self._batches_holding(job):
                next_id = self._batches.job_of(job.sample.batch, job.sample.name)
            if not next_id:
                break
            job = self._owned(next_id, job.owner)
        return job

    def _batches_holding(self, job: JobRecord) -> tuple[str, ...]:
        """Those that still have it as their sample's job."""
        name = job.sample.name if job.sample else ""
        return tuple(one for one in job.batches if self._batches.job_of(one, name) == job.id)


def _check_retriable(job: JobRecord) -> None:
    if job.part:
        raise LidcError(f"job {job.id} is a part of a gang; retry the gang, {job.part.gang}")
    if job.request.framework:
        raise LidcError(f"job {job.id} is an executor, which only its framework can start")
    if job.state == "Completed":
        raise LidcError(f"job {job.id} has completed")
    if not job.final:
        raise LidcError(f"job {job.id} is {job.state}; to run it in another size, cancel it first")


def _check_same_row(job: JobRecord, old: JobRecord) -> None:
    """All samples of a batch read the same data, but an app's default or an accession names the latest version."""
    assert job.sample and old.sample
    is_same = (job.sample.name, job.sample.mark, job.request.edition) == (
        old.sample.name,
        old.sample.mark,
        old.request.edition,
    )
    if not is_same:
        raise LidcError(f"the retry of job {old.id} must be for the same sample")
    digests = {right.manifest.path: right.manifest.digest for right in old.rights}
    for manifest in (right.manifest for right in job.rights):
        if digests.get(manifest.path, manifest.digest) != manifest.digest:
            raise LidcError(
                f"{manifest.name.short} has changed since batch {job.batch} began; run the batch's command again"
            )
