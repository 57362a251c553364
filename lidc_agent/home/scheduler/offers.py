"""Offers each reservation for an executor to its framework. The executor is granted only if the framework accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lidc_agent.errors import LidcError
from lidc_agent.home.events import Cancelled
from lidc_agent.home.job import JobRecord
from lidc_agent.home.scheduler.queue import Fit
from lidc_agent.home.scheduler.terms import seen_by_user
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.frameworks import ANSWER, NEXT_OFFER, OFFER_S, VANISHED_S, Answer, Answered, Offered
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob, Seen, Status
from lidc_agent.protocol.placement import Slot
from lidc_agent.rpc.callee import Asked


@dataclass
class _Offer:
    slot: Seen
    nonce: bytes
    accepted: bool | None = None


class Offers:
    def __init__(
        self, rpc: Rpc, view: View, jobs: JobStore, status_of: Callable[[JobRecord], Status]
    ) -> None:
        self._view = view
        self._jobs = jobs
        self._status_of = status_of
        self._tasks = Tasks()
        self._open: dict[str, _Offer] = {}
        # For each waiting executor: when its framework last asked for an offer.
        self._heard_at: dict[str, float] = {}
        self._runners: dict[str, Principal] = {}
        rpc.serve(NEXT_OFFER, self._next)
        rpc.serve(ANSWER, self._answer)

    async def close(self) -> None:
        await self._tasks.close()

    def end_executors(self, is_closed: Callable[[Principal], bool]) -> None:
        """For clusters that our org no longer sends to. A job may finish there, but an executor would take new data."""
        for job_id in [job_id for job_id, runner in self._runners.items() if is_closed(runner)]:
            self._jobs.apply(job_id, Cancelled("our org no longer sends jobs there"))

    def watch(self, job: JobRecord) -> None:
        self._runners.pop(job.id, None)
        if job.request.framework and job.attempt and not job.final:
            self._runners[job.id] = job.attempt.runner
        if job.request.framework and job.waiting:
            self._heard_at.setdefault(job.id, monotonic())
            self._tasks.start(insist(partial(self._cancel_if_vanished, job.id)), job.id)
        elif self._heard_at.pop(job.id, None) is not None:
            self._jobs.changes.notify(job.id)

    async def offer(self, job: JobRecord, fit: Fit, slot: Slot) -> bool:
        """Return whether the framework has accepted in time."""
        self._open[job.id] = offer = _Offer(seen_by_user(fit.description.cluster, fit.node), slot.nonce)
        changes = self._jobs.changes
        changes.notify(job.id)
        try:
            await changes.until(
                lambda: offer.accepted is not None or job.id not in self._heard_at, OFFER_S, job.id
            )
        finally:
            del self._open[job.id]
        return bool(offer.accepted)

    async def _cancel_if_vanished(self, job_id: str) -> None:
        while job_id in self._heard_at:
            if (left_s := self._heard_at[job_id] + VANISHED_S - monotonic()) <= 0:
                self._jobs.apply(job_id, Cancelled("its framework has vanished"))
            await self._jobs.changes.until(lambda: job_id not in self._heard_at, left_s, job_id)

    def _owned(self, job_id: str, user: Principal) -> JobRecord:
        if not ((job := self._jobs.get(job_id)) and job.owner == user and job.request.framework):
            raise LidcError(f"{user} has no executor {job_id} at {self._view.me}")
        if job_id in self._heard_at:
            self._heard_at[job_id] = monotonic()
        return job

    async def _next(self, asked: Asked[OfJob]) -> Offered:
        job_id = self._owned(asked.body.job, asked.by).id

        def unanswered() -> _Offer | None:
            return offer if (offer := self._open.get(job_id)) and offer.accepted is None else None

        await self._jobs.changes.until(lambda: unanswered() or job_id not in self._heard_at, HOLD_S, job_id)
        status = self._status_of(self._owned(job_id, asked.by))
        if offer := unanswered():
            return Offered(
                status, offer.slot, offer.nonce, self._view.clusters[offer.slot.cluster].identity.certs
            )
        return Offered(status)

    async def _answer(self, asked: Asked[Answer]) -> Answered:
        answer, changes = asked.body, self._jobs.changes
        job_id = self._owned(answer.job, asked.by).id
        if (offer := self._open.get(job_id)) and offer.nonce == answer.reservation and offer.accepted is None:
            offer.accepted = answer.accepted
            changes.notify(job_id)
            await changes.until(lambda: job_id not in self._heard_at or not answer.accepted, HOLD_S, job_id)
        attempt = self._owned(job_id, asked.by).attempt
        return Answered(attempt is not None and attempt.reservation == answer.reservation)
