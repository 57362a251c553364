"""Turns a user's compute Interest into a job, or says what is wrong with it."""

from collections.abc import Sequence
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lifecycle import note_inheritance
from lidc_agent.home.scheduler import decide
from lidc_agent.home.scheduler.decide import Scheduler
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.validation import Validator, check_constraints, sizes_of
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
        if self._jobs.unfinished >= MAX_UNFINISHED:
            raise LidcError(
                f"{me} has {MAX_UNFINISHED:,} unfinished jobs, which is the limit; wait, or cancel some"
            )
        for path in self._disks:
            check_disk(
                path, 0, f"{me} takes no job until its admin makes room: the disk of its {path.name} folder"
            )

    def check(self, job: JobRecord) -> None:
        if not self._scheduler.has_place_for(job):
            raise LidcError(
                f"jobs of {decide.MAX_QUEUES:,} different sizes and constraints wait at {self._me}, "
                "which is the limit; submit this one when some have started"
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
    ) -> None:
        self._me = epochs.me
        self._jobs = jobs
        self._epochs = epochs
        self._limits = limits
        self._validator = validator
        self._inputs = inputs
        self._batches = batches

    async def submit(self, asked: Asked[Submission]) -> JobRecord:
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
        self._limits.check_any_job()
        self._epochs.check_made_since_restore(
            body.epoch, _check_fresh(body.expires_at, signature.time_s, self._jobs.now())
        )
        job = await self._new_job(new_id, asked)
        self._limits.check(job)
        if known := self._jobs.get(new_id):
            return known
        if standing := body.sample and self._batches.admit(body.sample, job.request, asked.by):
            return standing
        self._jobs.add(job, self._inputs.needs(job))
        return job

    async def _new_job(self, new_id: str, asked: Asked[Submission]) -> JobRecord:
        now, request = self._jobs.now(), read_request(asked.interest.name, asked.body)
        check_constraints(request)
        offer, inputs, awaits = await self._validator.validate(request, asked.by, asked.proof)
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
