"""The executors that run here: the pipe from each to its framework, and the taking back of their slots."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial

from lidc_agent.backends.interface import ExecutorChannel
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks, insist
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.calls import HOLD_S, Ticket
from lidc_agent.protocol.frameworks import ATTACH, VANISHED_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.pipes import PipeEnd, Pipes
from lidc_agent.runner.capacity.preemption import GRACE_S, Due
from lidc_agent.runner.capacity.reservations import Reservations
from lidc_agent.runner.store import Work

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
    def __init__(self, node: Node, reservations: Reservations) -> None:
        self.stop: Callable[[AttemptId, str], Awaitable[None]]
        self._node = node
        self._reservations = reservations
        self._pipes = Pipes(node.endpoint, node.me, node.host)
        self._tasks = Tasks()
        self._arrivals = Changes()
        self._of_job: dict[str, _Executor] = {}
        node.rpc.serve(ATTACH, self._attach)

    async def close(self) -> None:
        await self._tasks.close()
        for executor in self._of_job.values():
            executor.channel.close()

    def open(self, key: AttemptId, home: Principal, work: Work, channel: ExecutorChannel) -> None:
        self._of_job[key.job] = _Executor(key, home, work, channel, self._pipes.open(channel))
        self._arrivals.notify(key.job)
        self._tasks.start(self._review(), "review")
        self._tasks.start(self._reclaim(), "reclaim")

    def ended(self, key: AttemptId) -> None:
        """The pipe stays a while, for what is left in it."""
        if executor := self._of_job.pop(key.job, None):
            executor.channel.close()
            self._pipes.drop_later(executor.pipe)

    async def _attach(self, asked: Asked[OfJob]) -> Ticket:
        job = asked.body.job
        await self._arrivals.until(lambda: job in self._of_job, HOLD_S, job)
        if (executor := self._of_job.get(job)) is None or executor.work.owner != asked.by:
            raise Unreachable(f"{self._node.me} has not started such an executor for {asked.by}")
        if executor.pipe.is_used:
            raise LidcError("the executor already has its framework")
        return executor.pipe.ticket

    async def _review(self) -> None:
        while self._of_job:
            await asyncio.sleep(REVIEW_EVERY_S)
            for executor in self._of_job.values():
                if monotonic() - executor.pipe.heard_at > VANISHED_S:
                    self._stop(executor, "its framework has vanished")
                elif self._reservations.would_refuse(executor.home, executor.work.room):
                    executor.pipe.ask_to_close()

    async def _reclaim(self) -> None:
        preemption, is_wanted = self._reservations.preemption, self._reservations.is_wanted
        while self._of_job:
            await asyncio.sleep(REVIEW_EVERY_S)
            busy: dict[Hashable, bool] = {e.key: e.pipe.is_busy for e in self._of_job.values()}
            if not ((due := preemption.due(busy, monotonic())) and await is_wanted(due.home, due.room)):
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

    def _among(self, due: Due) -> list[_Executor]:
        return [executor for executor in self._of_job.values() if executor.key in due.slots]

    def _stop(self, executor: _Executor, cause: str) -> None:
        if not executor.stopped:
            executor.stopped = True
            self._tasks.start(insist(partial(self.stop, executor.key, cause)))
