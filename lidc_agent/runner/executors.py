"""The executors that run here: the pipe from each to its framework, and the taking back of their slots."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from lidc_agent.backends.interface import Hatch
from lidc_agent.channel.callee import Asked
from lidc_agent.channel.pipes import PipeEnd, Pipes
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks, insist
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.calls import HOLD_S, Ticket
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob
from lidc_agent.protocol.offers import ATTACH, VANISHED_S
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.runner.reclaims import GRACE_S, Reclaims

REVIEW_EVERY_S = 1.0


@dataclass
class _Executor:
    key: AttemptId
    owner: Principal
    hatch: Hatch
    pipe: PipeEnd
    asked_back_at: float | None = None
    stopped: bool = False


class Executors:
    def __init__(self, node: Node, reclaims: Reclaims) -> None:
        self.stop: Callable[[AttemptId, str], Awaitable[None]]
        self._node = node
        self._reclaims = reclaims
        self._pipes = Pipes(node.endpoint, node.me, node.host)
        self._tasks = Tasks()
        self._arrivals = Changes()
        self._of_job: dict[str, _Executor] = {}
        node.callee.serve(ATTACH, self._attach)

    async def close(self) -> None:
        await self._tasks.close()
        for executor in self._of_job.values():
            executor.hatch.close()

    def open(self, key: AttemptId, owner: Principal, hatch: Hatch) -> None:
        self._of_job[key.job] = _Executor(key, owner, hatch, self._pipes.open(hatch))
        self._arrivals.notify(key.job)
        self._tasks.start(self._review(), "review")

    def ended(self, key: AttemptId) -> None:
        """The pipe stays a while, for what is left in it."""
        if executor := self._of_job.pop(key.job, None):
            executor.hatch.close()
            self._pipes.drop_later(executor.pipe)

    async def _attach(self, asked: Asked[OfJob]) -> Ticket:
        job = asked.body.job
        await self._arrivals.until(lambda: job in self._of_job, HOLD_S, job)
        if (executor := self._of_job.get(job)) is None or executor.owner != asked.by:
            raise Unreachable(f"{self._node.me} has not started such an executor for {asked.by}")
        if executor.pipe.is_used:
            raise LidcError("the executor already has its framework")
        return executor.pipe.ticket

    async def _review(self) -> None:
        while self._of_job:
            await asyncio.sleep(REVIEW_EVERY_S)
            now, executors = monotonic(), {executor.key: executor for executor in self._of_job.values()}
            if all(executor.asked_back_at is None for executor in executors.values()):
                due = self._reclaims.due(executors, now)
                for executor in (executor for key, executor in executors.items() if key in due):
                    executor.asked_back_at = now
                    executor.pipe.ask_to_close()
            for executor in executors.values():
                if now - executor.pipe.heard_at > VANISHED_S:
                    self._stop(executor, "its framework has vanished")
                elif executor.asked_back_at is not None and now - executor.asked_back_at > GRACE_S:
                    self._stop(executor, "its slot was taken back for another's turn")

    def _stop(self, executor: _Executor, cause: str) -> None:
        if not executor.stopped:
            executor.stopped = True
            self._tasks.start(insist(partial(self.stop, executor.key, cause)))
