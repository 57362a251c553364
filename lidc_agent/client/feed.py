"""The client's end of a change feed: one held call to a home serves all that a session waits for there."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count, islice

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import Tasks
from lidc_agent.net.endpoint import Endpoint, Nacked
from lidc_agent.net.name import generic
from lidc_agent.net.packet import Interest
from lidc_agent.protocol.feed import ALIVE, MAX_QUESTIONS_AT_ONCE, Follow, News, Question, ping_prefix
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Status

# A held call is silent, and so is a home that has lost power. A ping tells them apart, and costs no signature.
PING_EVERY_S, PING_TIMEOUT_S = 2.0, 3.0


@dataclass(eq=False)
class _Round:
    """One feed at the home. It lasts until a call fails or until a ping is due and nothing is awaited."""

    id: bytes
    answers: dict[int, asyncio.Future[Status | None]] = field(default_factory=dict)
    unsent: dict[int, Question] = field(default_factory=dict)
    dropped: list[int] = field(default_factory=list)
    calls: int = 0
    is_known: bool = False


class Feed:
    def __init__(
        self, home: Principal, call: Callable[[Follow], Awaitable[News]], endpoint: Endpoint, host: Host
    ) -> None:
        self._home = home
        self._call = call
        self._endpoint = endpoint
        self._host = host
        self._tasks = Tasks()
        self._numbers = count()
        self._round: _Round | None = None
        self._is_closed = False

    async def close(self) -> None:
        self._is_closed = True
        await self._tasks.close()
        if self._round:
            self._end(self._round)

    async def ask(self, question: Question) -> Status | None:
        """Wait for news. None means "ask with the usual call". Raises Unreachable if the home has gone silent."""
        if self._is_closed:
            return None
        if self._round is None:
            self._round = _Round(self._host.secret(16))
            self._tasks.start(self._ping(self._round))
        current, number = self._round, next(self._numbers)
        answer: asyncio.Future[Status | None] = asyncio.get_running_loop().create_future()
        current.answers[number] = answer
        current.unsent[number] = question
        self._send(current)
        try:
            return await answer
        finally:
            is_open = current.answers.pop(number, None) is not None
            if is_open and current.unsent.pop(number, None) is None:
                current.dropped.append(number)

    def _send(self, current: _Round) -> None:
        """Keep one call held. New questions go in a second, which makes the home answer the first."""
        if current is self._round and current.calls < (2 if current.unsent else 1):
            current.calls += 1
            self._tasks.start(self._exchange(current))

    async def _exchange(self, current: _Round) -> None:
        add = dict(islice(current.unsent.items(), MAX_QUESTIONS_AT_ONCE))
        for number in add:
            del current.unsent[number]
        drop = tuple(current.dropped[:MAX_QUESTIONS_AT_ONCE])
        del current.dropped[:MAX_QUESTIONS_AT_ONCE]
        if current.unsent:
            self._send(current)
        try:
            news = await self._call(Follow(current.id, add, drop, current.is_known))
        except LidcError:
            self._end(current)
            return
        current.calls -= 1
        current.is_known = True
        for number, status in news.answers.items():
            answer = current.answers.pop(number, None)
            if answer and not answer.done():
                answer.set_result(status)
        if current.answers:
            self._send(current)

    async def _ping(self, current: _Round) -> None:
        name = ping_prefix(self._home) + generic(current.id.hex())
        ping = Interest(name, lifetime_ms=int(1000 * PING_TIMEOUT_S), must_be_fresh=True)
        try:
            while True:
                await asyncio.sleep(PING_EVERY_S)
                if not current.answers or (await self._endpoint.express(ping)).content != ALIVE:
                    break
        except Nacked:
            pass
        except Unreachable as error:
            self._end(current, f"cannot reach {self._home}: {error}")
        self._end(current)

    def _end(self, current: _Round, error: str = "") -> None:
        if current is self._round:
            self._round = None
        for answer in current.answers.values():
            if answer.done():
                continue
            if error:
                answer.set_exception(Unreachable(error))
            else:
                answer.set_result(None)
        current.answers.clear()
