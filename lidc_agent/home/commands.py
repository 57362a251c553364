"""Handles users' requests that change jobs: submit and cancel."""

from msgspec.structs import replace

from lidc_agent.home.batches.service import Batches
from lidc_agent.home.driver import Workers
from lidc_agent.home.events import Cancelled
from lidc_agent.home.lookup import Lookup
from lidc_agent.home.status import Statuses
from lidc_agent.home.submit import Submissions
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.jobs import CANCEL, SUBMIT, OfJob, Status
from lidc_agent.protocol.request import Submission
from lidc_agent.rpc.callee import Asked


class Commands:
    def __init__(
        self,
        rpc: Rpc,
        lookup: Lookup,
        submissions: Submissions,
        batches: Batches,
        statuses: Statuses,
        workers: Workers,
    ) -> None:
        self._lookup = lookup
        self._jobs = lookup.jobs
        self._submissions = submissions
        self._batches = batches
        self._statuses = statuses
        self._workers = workers
        rpc.serve(SUBMIT, self._submit)
        rpc.serve(CANCEL, self._cancel)

    async def _submit(self, asked: Asked[Submission]) -> Status:
        job = await self._submissions.submit(asked)
        await self._jobs.caught_up()
        job = await self._workers.result_cache.checked(job)
        status = replace(self._statuses.brief(job), advice=self._statuses.advice(job))
        return await self._workers.replication.confirm(job, status)

    async def _cancel(self, asked: Asked[OfJob]) -> Status:
        job_id = asked.body.job
        if await self._lookup.owned(job_id, asked.by) is None:
            await self._batches.cancel(job_id, asked.by)
            self._workers.inputs.wake_waiting_for(job_id)
            return self._batches.status(job_id)
        if self._jobs.apply(job_id, Cancelled()).to_stop:
            # Wait a moment, so that usually the processes are gone when the user gets the answer.
            await self._jobs.changes.until(lambda: not self._jobs[job_id].may_be_running, HOLD_S, job_id)
        await self._workers.replication.has_copied(job_id)
        return self._statuses.brief(self._jobs[job_id])
