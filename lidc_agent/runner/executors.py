"""The executors that run here. Connects each to its framework, and preempts them when others are owed their room."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass

from lidc_agent.backends.interface import ExecutorChannel
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.calls import HOLD_S, Ticket
from lidc_agent.protocol.frameworks import ATTACH, VANISHED_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.pipes import PipeEnd, Pipes
from lidc_agent.runner.attempt import Attempt, Work
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.capacity.preemption import GRACE_S, Victims
from lidc_agent.runner.store import AttemptStore

REVIEW_EVERY_S = 1.0


@dataclass
class _Executor:
    key: AttemptId
    home: Principal
    work: Work
    channel: ExecutorChannel
    pipe: PipeEnd
    stopped: bool = False


class Executors:
    def __init__(self, rpc: Rpc, pipes: Pipes, attempts: AttemptStore, allocator: Allocator) -> None:
        self._me = rpc.me
        self._pipes = pipes
        self._attempts = attempts
        self._allocator = allocator
        self._tasks = Tasks()
        self._arrivals = Changes()
        self._of_job: dict[str, _Executor] = {}
        rpc.serve(ATTACH, self._attach)

    async def close(self) -> None:
        await self._tasks.close()
        for executor in self._of_job.values():
            executor.channel.close()

    def open(self, attempt: Attempt, channel: ExecutorChannel) -> None:
        key = attempt.id
        self._of_job[key.job] = _Executor(key, attempt.home, attempt.work, channel, self._pipes.open(channel))
        self._arrivals.notify(key.job)
        self._tasks.start(self._review(), "review")
        self._tasks.start(self._preempt(), "preempt")

    def ended(self, key: AttemptId) -> None:
        """The pipe is kept for a while, so that the framework can read the executor's last output."""
        if executor := self._of_job.pop(key.job, None):
            executor.channel.close()
            self._pipes.drop_later(executor.pipe)

    async def _attach(self, asked: Asked[OfJob]) -> Ticket:
        job = asked.body.job
        await self._arrivals.until(lambda: job in self._of_job, HOLD_S, job)
        if (executor := self._of_job.get(job)) is None or executor.work.owner != asked.by:
            raise Unreachable(f"{self._me} has not started such an executor for {asked.by}")
        if executor.pipe.is_used:
            raise LidcError("the executor already has its framework")
        return executor.pipe.ticket

    async def _review(self) -> None:
        """End executors whose framework has gone, or which the policy no longer allows."""
        while self._of_job:
            await asyncio.sleep(REVIEW_EVERY_S)
            for executor in self._of_job.values():
                if monotonic() - executor.pipe.heard_at > VANISHED_S:
                    self._stop(executor, "its framework has vanished")
                elif self._allocator.terms.would_refuse(executor.home, executor.work.room):
                    executor.pipe.ask_to_close()

    async def _preempt(self) -> None:
        """Ask the chosen executors to close between tasks. After a grace period, stop those beyond their share."""
        preemption, is_wanted = self._allocator.preemption, self._allocator.is_wanted
        while self._of_job:
            await asyncio.sleep(REVIEW_EVERY_S)
            busy: dict[Hashable, bool] = {e.key: e.pipe.is_busy for e in self._of_job.values()}
            due = preemption.due(busy, monotonic())
            if due is None or not await is_wanted(due.home, due.room):
                continue
            preemption.begin(due, monotonic())
            for executor in self._among(due):
                executor.pipe.ask_to_close()
            until = monotonic() + GRACE_S
            while self._among(due) and monotonic() < until:
                await asyncio.sleep(REVIEW_EVERY_S)
            if self._among(due) and await is_wanted(due.home, due.room):
                for executor in (executor for executor in self._among(due) if due.slots[executor.key]):
                    self._stop(executor, "its slot was taken back for another's turn")
            while any(executor.stopped for executor in self._among(due)):
                await asyncio.sleep(REVIEW_EVERY_S)

    def _among(self, due: Victims) -> list[_Executor]:
        return [executor for executor in self._of_job.values() if executor.key in due.slots]

    def _stop(self, executor: _Executor, cause: str) -> None:
        if not executor.stopped:
            executor.stopped = True
            self._tasks.start(self._attempts.stop(executor.key, cause))
