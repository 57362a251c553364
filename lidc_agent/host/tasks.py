"""Tools for asyncio: background tasks that have an owner, locks by key, and waiting for a change without polling."""

import asyncio
import inspect
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from lidc_agent.errors import Unwritable

log = logging.getLogger(__name__)

WRITE_AGAIN_S = 2.0

T = TypeVar("T")


async def insist(work: Callable[[], object]) -> None:
    """Run `work`, and run it again while the database cannot be written. It must be safe to repeat."""
    while True:
        try:
            if inspect.isawaitable(begun := work()):
                await begun
            return
        except Unwritable:
            await asyncio.sleep(WRITE_AGAIN_S)


async def finished(work: asyncio.Future[T]) -> T:
    """Await a thread. A thread cannot be cancelled, so a cancelled caller waits for it and can then clean up."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:
                continue
        work.exception()
        raise


@asynccontextmanager
async def concurrently(works: Iterable[Coroutine[Any, Any, T]]) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Unlike in a TaskGroup, what still runs at the end of the block is cancelled, and a failure ends no other."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int) -> None:
    """Work on the items in order, several at a time. The first failure cancels the rest, and is raised."""
    left = iter(items)

    async def take_in_turn() -> None:
        for item in left:
            await work(item)

    async with concurrently(take_in_turn() for _ in range(at_once)) as workers:
        await asyncio.gather(*workers)


class Tasks:
    """Owns background tasks, and cancels them on `close`. Unlike in a TaskGroup, a failure is only logged."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[Any]] = {}
        self._closed = False

    def __contains__(self, key: Hashable) -> bool:
        return key in self._running and not self._running[key].done()

    def start(self, work: Coroutine[Any, Any, Any], key: Hashable = None) -> None:
        """Run `work`, unless a task with this key is still running."""
        if self._closed or key in self:
            work.close()
            return
        task = asyncio.create_task(work)
        slot = task if key is None else key
        self._running[slot] = task
        task.add_done_callback(lambda _: self._finished(slot, task))

    async def join(self, key: Hashable, timeout_s: float | None = None) -> None:
        if key in self:
            await asyncio.wait([self._running[key]], timeout=timeout_s)

    def cancel(self, key: Hashable) -> None:
        if key in self:
            self._running[key].cancel()

    async def close(self) -> None:
        self._closed = True
        running = list(self._running.values())
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _finished(self, slot: Hashable, task: asyncio.Task[Any]) -> None:
        if self._running.get(slot) is task:
            del self._running[slot]
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, Unwritable):
            log.error("background work failed", exc_info=error)


class KeyedLocks:
    """A lock for each key, which `width` tasks can hold at once. It exists only while it is held or awaited."""

    def __init__(self, width: int = 1) -> None:
        self._width = width
        self._gates: dict[Hashable, asyncio.Semaphore] = {}
        self._users: Counter[Hashable] = Counter()

    def __contains__(self, subject: Hashable) -> bool:
        return subject in self._gates

    @asynccontextmanager
    async def hold(self, subject: Hashable) -> AsyncIterator[None]:
        self._users[subject] += 1
        try:
            async with self._gates.setdefault(subject, asyncio.Semaphore(self._width)):
                yield
        finally:
            self._users[subject] -= 1
            if not self._users[subject]:
                del self._users[subject], self._gates[subject]


class Changes:
    """A condition variable for each key."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[asyncio.Event]] = {}

    def notify(self, subject: Hashable = None) -> None:
        for event in self._waiting.get(subject, ()):
            event.set()

    def notify_where(self, concerned: Callable[[Hashable], bool]) -> None:
        for subject in filter(concerned, self._waiting):
            self.notify(subject)

    async def next(self, subject: Hashable, timeout_s: float | None = None) -> None:
        """Return at the next news, or when the time is up."""
        with self._listening(subject) as event, suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await event.wait()

    async def until(
        self, ready: Callable[[], object], timeout_s: float | None, subject: Hashable = None
    ) -> None:
        """Return when `ready()` holds or the time is up."""
        if ready():
            return
        with self._listening(subject) as event, suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not ready():
                    await event.wait()
                    event.clear()

    @contextmanager
    def _listening(self, subject: Hashable) -> Iterator[asyncio.Event]:
        event = asyncio.Event()
        self._waiting.setdefault(subject, []).append(event)
        try:
            yield event
        finally:
            self._waiting[subject].remove(event)
            if not self._waiting[subject]:
                del self._waiting[subject]
