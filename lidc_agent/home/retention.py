"""Chooses the job and batch records that `keep_jobs` removes, and removes them a page at a time.

A record stays for as long as anything depends on it:

- a job that waits for its outputs;
- its results or its log in the lake, since the record says what they pass on to the jobs that read them;
- its batch or its gang. Those go as a whole, when they have ended and each of their jobs could go.
"""

from collections.abc import Callable, Iterator

from lidc_agent.home.batches.service import Batches
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.store.results import ResultStore
from lidc_agent.lake.catalog import Catalog
from lidc_agent.protocol.jobs import FINAL

PAGE = 100


class JobRetention:
    def __init__(
        self,
        jobs: JobStore,
        batches: Batches,
        results: ResultStore,
        catalog: Catalog,
        tell_standby: Callable[[], None],
    ) -> None:
        self._tell_standby = tell_standby
        self._jobs = jobs
        self._batches = batches
        self._store = batches.store
        self._results = results
        self._catalog = catalog

    def remove_ended(self, before: float) -> Iterator[None]:
        """Yields after each small step, when the caller should let other work run."""
        sequence = self._jobs.last_sequence()
        batch_id: str | None = ""
        while batch_id := self._store.next_id(batch_id or ""):
            yield from self._remove_batch(batch_id, before)
            yield
        yield from self._store.delete_orphaned_samples(PAGE)
        row = 0
        while page := self._jobs.settled_after(row, PAGE):
            row, last_id = page[-1]
            is_last_page = self._jobs[last_id].submitted_at >= before
            with self._jobs.transaction(synced=False):
                for _, job_id in page:
                    if (job := self._expired(job_id, before)) and self._stands_alone(job, before):
                        self._results.forget(job_id)
                        self._jobs.remove(job_id)
            yield
            if is_last_page:
                break
        if self._jobs.last_sequence() != sequence:
            self._tell_standby()

    def _remove_batch(self, batch_id: str, before: float) -> Iterator[None]:
        version, place = self._store.version(batch_id), -1
        if self._store[batch_id].begun_at >= before or self._catalog.uses_job(batch_id):
            return
        while page := self._store.jobs_after(batch_id, place, PAGE):
            place = page[-1][0]
            if not all(self._expired(job_id, before) for _, job_id in page):
                return
            yield
        # Meanwhile its command may have been run again, or a job may have named it as an input.
        is_untouched = self._store.version(batch_id) == version and not self._catalog.uses_job(batch_id)
        if is_untouched and self._batches.status(batch_id).state in FINAL:
            with self._jobs.transaction(synced=False):
                self._store.delete(batch_id)
                self._jobs.remove(batch_id)

    def _expired(self, job_id: str, before: float) -> JobRecord | None:
        job = None if self._catalog.uses_job(job_id) else self._jobs.get(job_id)
        if job is None or not job.settled:
            return None
        return job if max([job.submitted_at, *(note.at for note in job.history)]) < before else None

    def _stands_alone(self, job: JobRecord, before: float) -> bool:
        if any(self._store.get(batch_id, job.owner) for batch_id in job.batches):
            return False
        if job.part and self._jobs.get(job.part.gang):
            return False
        return all(self._expired(part, before) for part in job.parts if self._jobs.get(part))
