"""Handles users' requests to see their jobs: status, wait, why and the lists."""

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.failover.reads import FailoverReads
from lidc_agent.home.lookup import Lookup
from lidc_agent.home.scheduler.explain import Explainer
from lidc_agent.home.status import Statuses
from lidc_agent.home.store.batches import SampleChange
from lidc_agent.net.name import text_of
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import jobs
from lidc_agent.protocol.batches import SAMPLE_STATUSES, SampleStatus, SampleStatuses, Since
from lidc_agent.protocol.calls import HOLD_S, MEDIUM_BYTES
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.jobs import Explanation, OfJob, Status
from lidc_agent.protocol.request import STATUS, check_job_id
from lidc_agent.rpc.callee import Asked

PAGE = 200
# A waiting client hears of nothing but the job's end for this long, so a short job costs it one answer.
QUIET_S = 0.1


class Queries:
    def __init__(
        self,
        rpc: Rpc,
        lookup: Lookup,
        statuses: Statuses,
        batches: Batches,
        explainer: Explainer,
        failover: FailoverReads,
    ) -> None:
        self._lookup = lookup
        self._jobs = lookup.jobs
        self._statuses = statuses
        self._batches = batches
        self._explainer = explainer
        self._failover = failover
        rpc.serve(jobs.WATCH, self._watch)
        rpc.serve(jobs.WHY, self._why)
        rpc.serve(jobs.RESOLVE, self._resolve)
        rpc.serve(jobs.LATEST, self._latest)
        rpc.serve(SAMPLE_STATUSES, self._samples)

    def status(self, job_id: str, full: bool = False) -> Status:
        job = self._jobs.get(job_id)
        if job is None:
            return self._batches.full_status(job_id) if full else self._batches.status(job_id)
        return self._statuses.full(job) if full else self._statuses.brief(job)

    async def _watch(self, asked: Asked[jobs.Watch]) -> Status:
        job_id, seen = check_job_id(text_of(asked.interest.name[len(STATUS)])), asked.body
        if status := await self._failover.status(job_id, asked):
            return status
        await self._lookup.owned(job_id, asked.by)

        def has_ended() -> bool:
            return self.status(job_id).state in jobs.FINAL

        def has_changed() -> bool:
            status = self.status(job_id)
            return status.state in jobs.FINAL or (status.state, status.reason) != (seen.state, seen.reason)

        if seen.state:
            await self._jobs.changes.until(has_ended, QUIET_S, job_id)
            await self._jobs.changes.until(has_changed, HOLD_S - QUIET_S, job_id)
        return self.status(job_id, full=True)

    async def _why(self, asked: Asked[OfJob]) -> Explanation:
        """A batch is explained by the first of its jobs that waits."""
        job_id = asked.body.job
        own = await self._lookup.owned(job_id, asked.by)
        job = own or next(map(self._jobs.get, self._lookup.batches.jobs(job_id, "Pending")), None)
        queue = self._statuses.queue_of(job) if job else None
        verdicts = (
            await self._explainer.of_queue(queue, self._statuses.prospects(job, queue))
            if job and queue
            else ()
        )
        return Explanation(self.status(job_id, full=True), own.history if own else (), verdicts)

    async def _resolve(self, asked: Asked[jobs.ShortId]) -> OfJob:
        return OfJob(await self._lookup.resolve(asked.body, asked.by))

    async def _latest(self, asked: Asked[jobs.Latest]) -> jobs.LatestJobs:
        query, batch_id = asked.body, asked.body.wanted.batch
        if batch_id and not self._lookup.batches.get(batch_id, asked.by):
            raise LidcError(f"{asked.by} has no batch {batch_id} at this agent")
        page, before = self._jobs.latest(asked.by, query.wanted, query.before, query.limit)
        shown = (
            replace(
                job,
                outputs=job.outputs if query.with_outputs else (),
                inputs=job.inputs if query.with_inputs else {},
            )
            for job in page
        )
        counts = {state: self._jobs.count(state, asked.by) for state in jobs.STATES if query.with_counts}
        matching = newer = 0
        if query.with_counts:
            wanted, count = query.wanted, self._jobs.summaries.count
            is_by_state = replace(wanted, states=()) == jobs.EVERY_JOB
            matching = (
                sum(counts[s] for s in set(wanted.states or counts))
                if is_by_state
                else count(asked.by, wanted)
            )
            newer = 0 if query.before is None else count(asked.by, wanted, query.before)
        return jobs.LatestJobs(
            tuple(map(self._statuses.brief, shown)),
            counts,
            before,
            matching,
            newer,
        )

    async def _samples(self, asked: Asked[Since]) -> SampleStatuses:
        """The samples of a batch that have changed since the caller last asked."""
        batch_id, since, store = asked.body.batch, asked.body.turn, self._lookup.batches
        if await self._lookup.owned(batch_id, asked.by):
            raise LidcError(f"{batch_id} is a job, and not a batch")
        if asked.body.wait:
            await store.changes.until(lambda: store.changed_since(batch_id, since, 1), HOLD_S, batch_id)
        changes = store.changed_since(batch_id, since, PAGE)
        if changes:
            store.sync_changes()
        samples: list[SampleStatus] = []
        size_bytes = 0
        for change in changes:
            if size_bytes > MEDIUM_BYTES:
                return SampleStatuses(tuple(samples), since, more=True)
            samples.append(self._sample(batch_id, change))
            size_bytes, since = size_bytes + len(encode(samples[-1])), change.sequence
        return SampleStatuses(tuple(samples), since, len(changes) == PAGE)

    def _sample(self, batch_id: str, change: SampleChange) -> SampleStatus:
        job = self._jobs.get(change.job) if change.job else None
        if job is None:
            return SampleStatus(change.name, change.place)
        status = replace(self._statuses.brief(replace(job, outputs=())), batch=batch_id)
        return SampleStatus(
            change.name,
            change.place,
            status,
            self._batches.has_lost_results(job),
            bool(job.log),
            job.note,
            job.original,
        )
