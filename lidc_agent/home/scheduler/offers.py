"""A framework's side of placing its executors: each reservation is offered to it, and granted only if it accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lidc_agent.errors import LidcError
from lidc_agent.home.events import Cancelled
from lidc_agent.home.job import JobRecord
from lidc_agent.home.scheduler.terms import seen_by_user
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.matching.ads import Description, NodeAd
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.frameworks import ANSWER, NEXT_OFFER, OFFER_S, VANISHED_S, Answer, Answered, Offered
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob, Seen, Status
from lidc_agent.protocol.placement import Reservation
from lidc_agent.rpc.callee import Asked

# A cluster whose offer was rejected, or went unanswered, makes the next after this long.
REJECTED_S = 5.0


@dataclass
class _Offer:
    slot: Seen
    nonce: bytes
    accepted: bool | None = None


class Frameworks:
    def __init__(self, node: Node, records: JobStore) -> None:
        self.status_of: Callable[[JobRecord], Status]
        self._node = node
        self._jobs = records
        self._tasks = Tasks()
        self._open: dict[str, _Offer] = {}
        self._heard_at: dict[str, float] = {}
        self._runners: dict[str, Principal] = {}
        node.rpc.serve(NEXT_OFFER, self._next)
        node.rpc.serve(ANSWER, self._answer)

    async def close(self) -> None:
        await self._tasks.close()

    def end_where(self, is_closed: Callable[[Principal], bool]) -> None:
        """A job runs to its end, but an executor would go on taking new tasks and data."""
        for job_id in [job_id for job_id, runner in self._runners.items() if is_closed(runner)]:
            self._jobs.apply(job_id, Cancelled("our org no longer sends jobs there"))

    def follow(self, job: JobRecord) -> None:
        self._runners.pop(job.id, None)
        if job.request.framework and job.attempt and not job.final:
            self._runners[job.id] = job.attempt.runner
        if job.request.framework and job.waiting:
            self._heard_at.setdefault(job.id, monotonic())
            self._tasks.start(insist(partial(self._outlast, job.id)), job.id)
        elif self._heard_at.pop(job.id, None) is not None:
            self._jobs.changes.notify(job.id)

    async def accepted(
        self, job: JobRecord, fit: tuple[Description, NodeAd], reservation: Reservation
    ) -> bool:
        self._open[job.id] = offer = _Offer(seen_by_user(fit[0].cluster, fit[1]), reservation.nonce)
        changes = self._jobs.changes
        changes.notify(job.id)
        try:
            await changes.until(
                lambda: offer.accepted is not None or job.id not in self._heard_at, OFFER_S, job.id
            )
        finally:
            del self._open[job.id]
        return bool(offer.accepted)

    async def _outlast(self, job_id: str) -> None:
        while job_id in self._heard_at:
            if (left_s := self._heard_at[job_id] + VANISHED_S - monotonic()) <= 0:
                self._jobs.apply(job_id, Cancelled("its framework has vanished"))
            await self._jobs.changes.until(lambda: job_id not in self._heard_at, left_s, job_id)

    def _owned(self, job_id: str, user: Principal) -> JobRecord:
        if not ((job := self._jobs.get(job_id)) and job.owner == user and job.request.framework):
            raise LidcError(f"{user} has no executor {job_id} at {self._node.me}")
        if job_id in self._heard_at:
            self._heard_at[job_id] = monotonic()
        return job

    async def _next(self, asked: Asked[OfJob]) -> Offered:
        job_id = self._owned(asked.body.job, asked.by).id

        def unanswered() -> _Offer | None:
            return offer if (offer := self._open.get(job_id)) and offer.accepted is None else None

        await self._jobs.changes.until(lambda: unanswered() or job_id not in self._heard_at, HOLD_S, job_id)
        status = self.status_of(self._owned(job_id, asked.by))
        if offer := unanswered():
            return Offered(
                status, offer.slot, offer.nonce, self._node.view.clusters[offer.slot.cluster].identity.certs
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
