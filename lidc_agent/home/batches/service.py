"""What a batch comes to as a whole: its state, its results, and cancelling it."""

import asyncio
from collections.abc import Collection

from cachetools import LRUCache
from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.batches import sizing
from lidc_agent.home.combine import combine_results
from lidc_agent.home.events import Cancelled
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.batches import Batch, BatchStore
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.lake.service import Lake
from lidc_agent.protocol.batches import LEFT, Row, tally
from lidc_agent.protocol.data import JOBS, RESULTS
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import FINAL, State, Status
from lidc_agent.protocol.request import Request, SampleRef

CANCELLED_PER_CALL, CANCELLED_PER_COMMIT = 500, 50


class Batches:
    def __init__(self, store: BatchStore, jobs: JobStore, lake: Lake) -> None:
        self.store = store
        self._jobs = jobs
        self._lake = lake
        # The results whose check for damage has outlasted a call.
        self._slow_checks: LRUCache[str, None] = LRUCache(1024)

    def status(self, batch_id: str) -> Status:
        batch, counts = self.store[batch_id], self.store.count_by_state(batch_id)
        total, state = sum(counts.values()), _state_of_batch(set(counts), batch.cancelled)
        reason = f"{total:,} {'sample' if total == 1 else 'samples'}: {tally(counts)}"
        if state == "Pending" and not counts.keys() & {"Pending", "Running"}:
            reason += "; if the command that submits them has ended, run it again"
        return Status(
            batch_id,
            batch.app,
            state,
            reason,
            submitted_at=batch.begun_at,
            samples=total,
            name=batch.name or None,
            labels=batch.labels,
        )

    def has_ended(self, batch_id: str) -> bool:
        return not self.store.has_unfinished(batch_id) and self.status(batch_id).state in FINAL

    def have_completed(self, batch_id: str, samples: Collection[str]) -> bool:
        """Whether these samples have. Raises if one of them never will, unless it is run again."""
        states, is_cancelled = self.store.states_of(batch_id, samples), self.store[batch_id].cancelled
        for sample in samples:
            if sample not in states:
                raise LidcError(
                    f"batch {batch_id} has no sample {sample!r}; write job:{batch_id}/SAMPLE/FILE"
                )
            state, job_id = states[sample]
            if state in ("Failed", "Cancelled", LEFT) or (state is None and is_cancelled):
                job = self._jobs.get(job_id) if job_id else None
                raise LidcError(
                    f"{batch_id}/{sample} is {job.state if job else 'Cancelled'}, and has no outputs to read"
                    + (f": {job.reason[:1000]}" if job else "")
                )
        return all(state == "Completed" for state, _ in states.values())

    def full_status(self, batch_id: str) -> Status:
        """With advice on its size, once it has finished."""
        status = self.status(batch_id)
        use = self._jobs.summaries.use_of_batch(batch_id) if status.state in ("Completed", "Failed") else None
        return replace(status, advice=sizing.advice(use)) if use else status

    def standing_job(self, batch_id: str, row: Row) -> JobRecord | None:
        """The batch's job for that sample, if the job has given or will give the row's results."""
        job_id = self.store.job_of(batch_id, row.sample)
        job = self._jobs.get(job_id) if job_id else None
        if not (job and job.sample and job.sample.mark[:16] == row.result_mark):
            return None
        if job.state == "Pending":  # It may be waiting because of its size, so the size must be the same too.
            return job if job.sample.mark == row.mark else None
        return job if job.state in ("Running", "Completed") and not self.has_lost_results(job) else None

    def has_lost_results(self, job: JobRecord) -> bool:
        return bool(job.result and self._lake.integrity.is_lost(job.result))

    async def check_results(self, batch_id: str, row: Row, wait_s: float) -> bool:
        """Look for damage in the results of the row's job, which then count as lost. Return whether that is done."""
        job = self.standing_job(batch_id, row)
        if not (job and job.state == "Completed" and job.result):
            return True
        # A slow check may have ended between two calls. Beginning it again each time would never end.
        if job.result in self._slow_checks and not self._lake.integrity.is_being_checked(job.result):
            del self._slow_checks[job.result]
            return True
        if await self._lake.integrity.check(job.result, wait_s) is None:
            self._slow_checks[job.result] = None
            return False
        self._slow_checks.pop(job.result, None)
        return True

    def admit(self, sample: SampleRef, request: Request, user: Principal) -> JobRecord | None:
        """Raise unless the batch has this row. Return its job if it has one, as when a command runs twice at once."""
        batch, mark = self.store.get(sample.batch, user), self.store.mark_of(sample.batch, sample.name)
        if not (batch and mark):
            raise LidcError(f"{user} has no batch {sample.batch} with the sample {sample.name!r}")
        if batch.cancelled:
            raise LidcError(f"batch {sample.batch} has been cancelled")
        if (request.edition, sample.mark[:16]) != (batch.edition, mark[:16]):
            raise LidcError(
                f"batch {sample.batch} has other values for {sample.name!r}, or another version of the app"
            )
        return self.standing_job(sample.batch, Row(sample.name, sample.mark))

    async def cancel(self, batch_id: str, owner: Principal) -> None:
        """Cancel only a part of a large batch, so that the call is answered in time. The caller asks again."""
        batch = self.store.get(batch_id, owner)
        if not batch or self.status(batch_id).state in FINAL:
            return
        self.store.save(batch_id, owner, replace(batch, cancelled=True))
        # Waiting jobs go first, or they would start in the room of the running ones.
        job_ids = [*reversed(self.store.jobs(batch_id, "Pending")), *self.store.jobs(batch_id, "Running")]
        for start in range(0, min(len(job_ids), CANCELLED_PER_CALL), CANCELLED_PER_COMMIT):
            with self._jobs.transaction():
                for job_id in job_ids[start : start + CANCELLED_PER_COMMIT]:
                    self.cancel_job(self._jobs[job_id], batch_id, batch)
            await asyncio.sleep(0)
        self.store.changes.notify(batch_id)

    def cancel_job(self, job: JobRecord, batch_id: str, batch: Batch) -> None:
        """A user who has corrected her sheet cancels the first batch, and means the corrected one to go on."""
        assert job.sample
        others = filter(None, (self.store.get(other, job.owner) for other in job.batches))
        if not job.final and any(
            not other.cancelled and other.run_number > batch.run_number for other in others
        ):
            self.store.leave_to_later_batch(batch_id, job.sample.name)
        else:
            self._jobs.apply(job.id, Cancelled("cancelled with its batch"))

    async def combined_results(self, batch_id: str, owner: Principal, sample: str) -> str:
        """The path of a dataset with a folder for that sample's results. With no sample, it has one for each."""
        job_id = self.store.job_of(batch_id, sample)
        jobs = (self._jobs[one] for one in ([job_id] if job_id else self.store.jobs(batch_id, "Completed")))
        results = ((job.sample.name, job.result) for job in jobs if job.sample and job.result)
        path = f"{JOBS}/{batch_id}/{job_id or 'all'}/{RESULTS}"
        await combine_results(self._lake, owner, results, path)
        return path


def _state_of_batch(states: set[str | None], cancelled: bool) -> State:
    """None is the state of a sample that has not been submitted."""
    if "Running" in states or ("Pending" in states and not states <= {"Pending", None}):
        return "Running"
    if "Pending" in states or (None in states and not cancelled):
        return "Pending"
    if states == {"Completed"}:
        return "Completed"
    return "Failed" if "Failed" in states and not cancelled else "Cancelled"
