"""Turns users' compute Interests into jobs, or says what is wrong with each."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from lidc_agent.errors import LidcError, Unreachable, Unwritable
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.events import Retried
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lifecycle import note_inheritance
from lidc_agent.home.retries import Retries
from lidc_agent.home.scheduler import decide
from lidc_agent.home.scheduler.decide import Scheduler
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.validation import Validator, check_constraints, sizes_of
from lidc_agent.host.database_check import DamagedDatabase
from lidc_agent.lake.space import check_disk
from lidc_agent.net.face import Scope
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Note
from lidc_agent.protocol.request import Submission, job_id, read_request, request_id
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import format_time
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

MAX_UNFINISHED = 250_000


class Limits:
    """Says when a home cannot take one more job."""

    def __init__(self, me: Principal, jobs: JobStore, scheduler: Scheduler, disks: Sequence[Path]) -> None:
        self._me = me
        self._jobs = jobs
        self._scheduler = scheduler
        self._disks = disks
        self._is_leaving = False

    def set_leaving(self, is_leaving: bool) -> None:
        self._is_leaving = is_leaving

    def check_any_job(self) -> None:
        me = self._me
        if self._is_leaving:
            raise LidcError(f"{me} is leaving the overlay, and takes no new job until it has")
        self._check_count(0)
        for path in self._disks:
            check_disk(
                path, 0, f"{me} takes no job until its admin makes room: the disk of its {path.name} folder"
            )

    def check(self, job: JobRecord, ahead: Sequence[JobRecord]) -> None:
        """`ahead` are the jobs that go into the same commit before this one."""
        self._check_count(len(ahead))
        if not self._scheduler.has_place_for(job, ahead):
            raise LidcError(
                f"jobs of {decide.MAX_QUEUES:,} different sizes and constraints wait at {self._me}, "
                "which is the limit; submit this one when some have started"
            )

    def _check_count(self, uncommitted: int) -> None:
        if self._jobs.unfinished + uncommitted >= MAX_UNFINISHED:
            raise LidcError(
                f"{self._me} has {MAX_UNFINISHED:,} unfinished jobs, which is the limit; wait, or cancel some"
            )


class Submissions:
    def __init__(
        self,
        jobs: JobStore,
        epochs: Epochs,
        limits: Limits,
        validator: Validator,
        inputs: Inputs,
        batches: Batches,
        retries: Retries,
    ) -> None:
        self._me = epochs.me
        self._jobs = jobs
        self._epochs = epochs
        self._limits = limits
        self._validator = validator
        self._inputs = inputs
        self._batches = batches
        self._retries = retries

    async def submit(self, requests: Sequence[Asked[Submission]]) -> list[JobRecord | LidcError]:
        """Take the requests in one commit, and return the job or the refusal of each.

        The first refusal of a sample also stops the later samples of its batch, since its cause usually affects all.
        """
        checked = await asyncio.gather(*map(self._checked, requests))
        if all(isinstance(job, LidcError) or self._jobs.get(job.id) for job in checked):
            return checked
        outcomes: list[JobRecord | LidcError] = []
        added: list[JobRecord] = []
        stopped: dict[str, LidcError] = {}
        with self._jobs.transaction():
            for asked, job in zip(requests, checked, strict=True):
                sample = None if asked.body.retry_of else asked.body.sample
                outcome = job
                if isinstance(job, JobRecord):
                    outcome = self._jobs.get(job.id) or stopped.get(job.batch or "") or self._add(job, added)
                if sample and isinstance(outcome, LidcError) and not isinstance(outcome, Unreachable):
                    stopped.setdefault(
                        sample.batch, LidcError(f"sample {sample.name} was refused: {outcome}")
                    )
                outcomes.append(outcome)
        return outcomes

    def _add(self, job: JobRecord, added: list[JobRecord]) -> JobRecord | LidcError:
        try:
            self._limits.check(job, added)
            if job.retry_of:
                if (placed := self._retries.in_place(job)).id != job.id:
                    return placed
                job = placed
            elif standing := job.sample and self._batches.admit(job.sample, job.request, job.owner):
                return standing
            needs = self._inputs.needs(job)
        except (Unwritable, DamagedDatabase):
            raise
        except LidcError as error:
            return error
        self._jobs.add(job, needs)
        if job.retry_of:
            self._jobs.apply(job.retry_of, Retried(job.id))
        added.append(job)
        return job

    async def _checked(self, asked: Asked[Submission]) -> JobRecord | LidcError:
        try:
            return await self._job_for(asked)
        except LidcError as error:
            return error

    async def _job_for(self, asked: Asked[Submission]) -> JobRecord:
        """The job that the request has made before, or a new one that is not stored yet."""
        me, body, signature = self._me, asked.body, asked.interest.signature
        assert signature
        if body.home != me.uid and (body.home or asked.face.scope != Scope.LOCAL):
            raise Untrusted(f"the request does not name {me} as its home, which is written {me.uid}")
        if loss := self._epochs.loss:
            raise LidcError(f"{loss}; submit at another of {me.org.name}'s agents")
        # The id follows from the request, so a retransmission or a replay finds the job that it made before.
        new_id = job_id(me, asked.signer.key.der, request_id(body, signature.covered))
        if known := self._jobs.get(new_id):
            return known
        self._jobs.check_not_removed(new_id)
        self._limits.check_any_job()
        self._epochs.check_made_since_restore(
            body.epoch, _check_fresh(body.expires_at, signature.time_s, self._jobs.now())
        )
        return await self._new_job(new_id, asked)

    async def _new_job(self, new_id: str, asked: Asked[Submission]) -> JobRecord:
        now, request = self._jobs.now(), read_request(asked.interest.name, asked.body)
        check_constraints(request)
        offer, inputs, awaits = await self._validator.validate(
            request, asked.by, asked.proof, asked.body.sample is not None
        )
        sizes = sizes_of(request, offer)
        note = Note(now, f"submitted by {asked.by} at {self._me}, for {'; or '.join(map(str, sizes))}")
        job = JobRecord(
            new_id,
            asked.by,
            request,
            asked.proof,
            sizes,
            inputs,
            now,
            history=(note,),
            awaits=awaits,
            sample=asked.body.sample,
            retry_of=asked.body.retry_of,
        )
        return note_inheritance(job, self._inputs.inherited_require(job), now)


def _check_fresh(expires_at: int | None, signed_at: float | None, now: float) -> int:
    """Return the request's expiry. A retransmission is signed anew, but keeps its expiry."""
    if expires_at is None:
        if signed_at is None:
            raise Untrusted("the request needs `expires_at` in its parameters, or a SignatureTime")
        expires_at = int(signed_at) + WINDOW_S
    if not now <= expires_at <= now + 2 * WINDOW_S:
        raise Untrusted(
            f"the request is good until {format_time(expires_at)}, and the clock here says {format_time(now)}; "
            "if it is not an old request, one of the two clocks is wrong"
        )
    return expires_at
