"""Lets many tasks share the answer to one question, without giving any of them an old answer."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from lidc_agent.host.tasks import Tasks

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class SingleFlight(Generic[K, V]):
    """Runs `find` for one key at a time. Callers that arrive while it runs share the next run."""

    def __init__(self, find: Callable[[K], Awaitable[V]]) -> None:
        self._find = find
        self._tasks = Tasks()
        self._next: dict[K, asyncio.Future[V]] = {}

    async def close(self) -> None:
        await self._tasks.close()

    async def ask(self, key: K) -> V:
        """Return the answer of a run that began after this call."""
        if key not in self._next:
            self._next[key] = asyncio.get_running_loop().create_future()
            self._tasks.start(self._run(key), key)
        return await asyncio.shield(self._next[key])

    async def _run(self, key: K) -> None:
        while answer := self._next.pop(key, None):
            try:
                answer.set_result(await self._find(key))
            except Exception as error:
                answer.set_exception(error)
