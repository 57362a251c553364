"""Sends a job's grant, and later any stop, to its runner. Each is sent again until the runner answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from lidc_agent.errors import LidcError
from lidc_agent.home import events
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.scheduler.driver import SchedulerDriver
from lidc_agent.home.scheduler.events import GrantDeclined
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.batcher import Batcher
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.lake.access.delegations import ActiveDelegations
from lidc_agent.matching.policy import PolicySet
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import BATCH_BYTES, MAX_BATCH, Decision, Grant, Grants, Refusal


class Dispatcher:
    def __init__(
        self,
        rpc: Rpc,
        jobs: JobStore,
        epochs: Epochs,
        scheduler: SchedulerDriver,
        delegations: ActiveDelegations,
        policies: Callable[[], PolicySet],
    ) -> None:
        self._rpc = rpc
        self._jobs = jobs
        self._epochs = epochs
        self._scheduler = scheduler
        self._delegations = delegations
        self._policies = policies
        self._tasks = Tasks()
        self._grants = Batcher(self._send_grants, MAX_BATCH, BATCH_BYTES)

    async def close(self) -> None:
        await self._tasks.close()
        await self._grants.close()

    def update_access(self, job: JobRecord) -> None:
        """A runner may read a job's inputs from our lake only while it has an attempt of that job."""
        attempts = () if job.final else job.unended
        self._delegations.update(job.id, ((attempt.id.number, attempt.runner) for attempt in attempts))

    def send_grant(self, job: JobRecord) -> None:
        assert job.attempt
        self._tasks.start(self._grant(job, job.attempt), ("grant", job.attempt.id))

    def send_stops(self, job: JobRecord) -> None:
        for attempt in job.to_stop:
            self._tasks.start(insist(partial(self._stop, attempt)), ("stop", attempt.id))

    async def _grant(self, job: JobRecord, attempt: Attempt) -> None:
        """Only a signed decline says that the job has not started. So after silence, the same grant is sent again."""
        wire = self._rpc.sign_for(attempt.runner, placement.GRANT, self._grant_for(job, attempt))

        async def send() -> None:
            current = self._jobs[job.id]
            if current.final or current.attempt != attempt:
                return
            try:
                decision = await self._grants.submit(attempt.runner, (attempt, wire), len(wire))
                if decision.error:
                    raise LidcError(decision.error)
            except LidcError as error:
                self._jobs.set_progress(
                    job.id, f"granted to {attempt.runner}, which has not confirmed it: {error}"
                )
                raise

        await self._rpc.keep_trying(attempt.runner, send)

    async def _send_grants(
        self, runner: Principal, grants: list[tuple[Attempt, bytes]]
    ) -> Sequence[Decision]:
        answer = await self._rpc.call(runner, placement.GRANT, Grants(tuple(wire for _, wire in grants)))
        if len(answer.decisions) != len(grants):
            raise LidcError("it did not answer every grant")
        decided = [(a, d.refusal) for (a, _), d in zip(grants, answer.decisions, strict=True) if not d.error]
        # If an acceptance is lost in a power cut, the grant is sent again and gets the same answer.
        with self._jobs.transaction(synced=any(refusal for _, refusal in decided)):
            for attempt, refusal in decided:
                number = attempt.id.number
                event = events.Declined(number, refusal.reason) if refusal else events.Accepted(number)
                self._jobs.apply(attempt.id.job, event)
        for attempt, refusal in decided:
            if refusal:
                self._tell_decline(attempt, refusal)
        return answer.decisions

    def _tell_decline(self, attempt: Attempt, refusal: Refusal) -> None:
        """A part that is declined fails, and its gang is placed anew."""
        job = self._jobs[attempt.id.job]
        gang = self._jobs.get(job.part.gang) if job.part else None
        if job.waiting or (gang and not gang.final):
            self._scheduler.tell(GrantDeclined((gang or job).id, attempt, refusal))

    def _grant_for(self, job: JobRecord, attempt: Attempt) -> Grant:
        charge = self._epochs.charge(job.id)
        return Grant(
            attempt.id,
            attempt.reservation,
            job.proof,
            attempt.size.resources,
            attempt.size.runtime_s,
            job.inputs,
            self._policies().groups_of(job.owner.name),
            attempt.instance,
            charge.epoch,
            charge.wires,
            job.part,
            job.request.features,
        )

    async def _stop(self, attempt: Attempt) -> None:
        """It is safe to give up: a runner that comes back reports the attempt, and our answer stops it."""
        runner = attempt.runner

        def is_no_use() -> bool:
            return self._rpc.has_gone(runner) or bool(self._rpc.refusal(runner))

        with suppress(LidcError):
            async for retry in self._rpc.retrying(runner, give_up=is_no_use):
                with retry:
                    await self._rpc.call(runner, placement.STOP, attempt.id)
        self._jobs.apply(attempt.id.job, events.Stopped(attempt.id.number))
