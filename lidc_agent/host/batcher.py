"""Lets many tasks share one call or one commit, without making any of them wait for a timer."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from lidc_agent.errors import Unreachable
from lidc_agent.host.tasks import Tasks

K = TypeVar("K", bound=Hashable)
Q = TypeVar("Q")
A = TypeVar("A")

# A batch waits this long at most for the one before it. So batches to a near peer grow, and those to a far one overlap.
OVERLAP_AFTER_S = 0.01


class _Item(NamedTuple, Generic[Q, A]):
    request: Q
    size_bytes: int
    answer: asyncio.Future[A]


class Batcher(Generic[K, Q, A]):
    """Collects the requests for each key, and passes all that are ready to `send`, which answers each in order."""

    def __init__(
        self,
        send: Callable[[K, list[Q]], Awaitable[Sequence[A]]],
        most_items: int,
        most_bytes: float = math.inf,
    ) -> None:
        self._send = send
        self._most_items = most_items
        self._most_bytes = most_bytes
        self._tasks = Tasks()
        self._ready: dict[K, list[_Item[Q, A]]] = {}
        self._unanswered: dict[asyncio.Future[A], None] = {}
        self._is_closed = False

    async def close(self) -> None:
        self._is_closed = True
        await self._tasks.close()
        for answer in self._unanswered:
            if not answer.done():
                answer.set_exception(Unreachable("the connection has been closed"))

    async def submit(self, key: K, request: Q, size_bytes: int = 0) -> A:
        """If `send` raises, so does this, for every request of that batch."""
        if self._is_closed:
            raise Unreachable("the connection has been closed")
        answer: asyncio.Future[A] = asyncio.get_running_loop().create_future()
        self._ready.setdefault(key, []).append(_Item(request, size_bytes, answer))
        if key not in self._tasks:
            self._tasks.start(self._drain(key), key)
        self._unanswered[answer] = None
        try:
            return await answer
        finally:
            del self._unanswered[answer]

    async def _drain(self, key: K) -> None:
        while items := self._ready.pop(key, None):
            batch: list[_Item[Q, A]] = []
            size_bytes = 0
            for item in items:
                if batch and (
                    len(batch) == self._most_items or size_bytes + item.size_bytes > self._most_bytes
                ):
                    self._tasks.start(self._send_batch(key, batch))
                    batch, size_bytes = [], 0
                batch.append(item)
                size_bytes += item.size_bytes
            last = object()
            self._tasks.start(self._send_batch(key, batch), last)
            await self._tasks.join(last, OVERLAP_AFTER_S)

    async def _send_batch(self, key: K, batch: list[_Item[Q, A]]) -> None:
        batch = [item for item in batch if not item.answer.done()]
        try:
            answers = await self._send(key, [item.request for item in batch]) if batch else ()
            for item, answer in zip(batch, answers, strict=True):
                if not item.answer.done():
                    item.answer.set_result(answer)
        except Exception as error:
            for item in batch:
                if not item.answer.done():
                    item.answer.set_exception(error)
