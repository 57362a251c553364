"""Handles users' requests that change jobs: submit and cancel."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.driver import Workers
from lidc_agent.home.events import Cancelled
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lookup import Lookup
from lidc_agent.home.status import Statuses
from lidc_agent.home.submit import Submissions
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.jobs import (
    CANCEL,
    CANCEL_MANY,
    SUBMIT,
    SUBMIT_MANY,
    CancelMany,
    OfJob,
    SealedSubmissions,
    Status,
    Submitted,
    SubmittedJobs,
)
from lidc_agent.protocol.request import COMPUTE, Submission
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
        self._rpc = rpc
        self._lookup = lookup
        self._jobs = lookup.jobs
        self._submissions = submissions
        self._batches = batches
        self._statuses = statuses
        self._workers = workers
        rpc.serve(SUBMIT, self._submit)
        rpc.serve(SUBMIT_MANY, self._submit_many)
        rpc.serve(CANCEL, self._cancel)
        rpc.serve(CANCEL_MANY, self._cancel_many)

    async def _submit(self, asked: Asked[Submission]) -> Status:
        [outcome] = await self._take([asked])
        if isinstance(outcome, LidcError):
            raise outcome
        return outcome

    async def _submit_many(self, asked: Asked[SealedSubmissions]) -> SubmittedJobs:
        answers: dict[int, Submitted] = {}
        opened: dict[int, Asked[Submission]] = {}

        def refused(error: LidcError) -> Submitted:
            refusal = self._rpc.refuse(error, asked.signer)
            return Submitted(None, refusal.error, refusal.code)

        for place, item in enumerate(asked.body.requests):
            try:
                opened[place] = self._rpc.open_item(asked, item, SUBMIT, COMPUTE)
            except LidcError as error:
                answers[place] = refused(error)
        for place, outcome in zip(opened, await self._take(list(opened.values())), strict=True):
            answers[place] = refused(outcome) if isinstance(outcome, LidcError) else Submitted(outcome)
        return SubmittedJobs(tuple(answers[place] for place in sorted(answers)))

    async def _take(self, requests: Sequence[Asked[Submission]]) -> list[Status | LidcError]:
        outcomes = await self._submissions.submit(requests)
        await self._jobs.caught_up()
        return await asyncio.gather(*map(self._confirm, outcomes))

    async def _confirm(self, job: JobRecord | LidcError) -> Status | LidcError:
        if isinstance(job, LidcError):
            return job
        job = await self._workers.result_cache.checked(job)
        status = replace(self._statuses.brief(job), advice=self._statuses.advice(job))
        return await self._workers.replication.confirm(job, status)

    async def _cancel_many(self, asked: Asked[CancelMany]) -> jobs.Statuses:
        """Answers with the jobs that it has cancelled. Those that have ended since they were chosen are left out."""
        batch_id = asked.body.batch or ""
        batch = self._batches.store.get(batch_id, asked.by)
        chosen = [
            job
            for job in map(self._jobs.get, asked.body.jobs)
            if job and job.owner == asked.by and not job.final
        ]
        with self._jobs.transaction():
            for job in chosen:
                if batch and batch_id in job.batches:
                    self._batches.cancel_job(job, batch_id, batch)
                else:
                    self._jobs.apply(job.id, Cancelled())
        cancelled = [self._jobs[job.id] for job in chosen if self._jobs[job.id].final]
        if cancelled:
            await self._workers.replication.has_copied(cancelled[-1].id)
        return jobs.Statuses(tuple(self._statuses.brief(job) for job in cancelled))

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
