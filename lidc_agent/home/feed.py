"""Serves users' change feeds: keeps their open questions, and holds each feed's call until one has an answer."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.news import NewsWatcher
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.net.face import Face
from lidc_agent.net.name import Name, generic
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.calls import MEDIUM_BYTES
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.feed import (
    ALIVE,
    FOLLOW,
    LONG_HOLD_S,
    MAX_QUESTIONS_AT_ONCE,
    Follow,
    News,
    Question,
    ping_prefix,
)
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Status
from lidc_agent.rpc.callee import Asked

# Past these, a client falls back to calls that are held only for a moment.
MAX_FEEDS_PER_USER, MAX_QUESTIONS_PER_USER = 1024, 10_000
# A feed is forgotten when it has had no call for this long.
IDLE_S = 5.0


@dataclass(eq=False)
class _Feed:
    owner: Principal
    questions: dict[int, Question] = field(default_factory=dict)
    # The questions that are ready to be answered, and whether each answer has a status.
    ready: dict[int, bool] = field(default_factory=dict)
    calls: int = 0
    expiry: asyncio.TimerHandle | None = None


class Feeds:
    def __init__(self, rpc: Rpc, epochs: Epochs, watcher: NewsWatcher) -> None:
        self._epochs = epochs
        self._watcher = watcher
        self._ping_prefix = ping_prefix(rpc.me)
        self._tasks = Tasks()
        self._changes = Changes()
        # By the name of the feed's pings.
        self._feeds: dict[Name, _Feed] = {}
        self._feeds_of: Counter[Principal] = Counter()
        self._questions_of: Counter[Principal] = Counter()
        rpc.serve(FOLLOW, self._follow)
        rpc.serve_stock_clients(self._route_ping)

    async def close(self) -> None:
        await self._tasks.close()
        await self._watcher.close()

    async def _follow(self, asked: Asked[Follow]) -> News:
        name = self._ping_prefix + generic(asked.body.feed.hex())
        feed = self._open(name, asked.by, asked.body.resumes)
        feed.calls += 1
        call = feed.calls
        if feed.expiry:
            feed.expiry.cancel()
        self._changes.notify(feed)
        try:
            for number in asked.body.drop:
                self._drop(feed, number)
            if refused := [n for n, question in asked.body.add.items() if not self._add(feed, n, question)]:
                return News(dict.fromkeys(refused))
            await self._changes.until(lambda: feed.ready or feed.calls != call, LONG_HOLD_S, feed)
            return self._take_answers(feed)
        finally:
            if feed.calls == call:
                feed.expiry = asyncio.get_running_loop().call_later(IDLE_S, self._forget, name)

    def _open(self, name: Name, user: Principal, resumes: bool) -> _Feed:
        feed = self._feeds.get(name)
        if feed and feed.owner == user:
            return feed
        if feed or resumes:
            raise Unreachable(f"{self._epochs.me} no longer has that feed; begin another")
        if self._feeds_of[user] >= MAX_FEEDS_PER_USER:
            raise LidcError(f"{user} has {MAX_FEEDS_PER_USER:,} feeds open, which is the limit")
        self._feeds_of[user] += 1
        self._feeds[name] = feed = _Feed(user)
        return feed

    def _forget(self, name: Name) -> None:
        feed = self._feeds.pop(name)
        self._feeds_of[feed.owner] -= 1
        for number in list(feed.questions):
            self._drop(feed, number)

    def _add(self, feed: _Feed, number: int, question: Question) -> bool:
        if number in feed.questions or self._questions_of[feed.owner] >= MAX_QUESTIONS_PER_USER:
            return False
        self._questions_of[feed.owner] += 1
        feed.questions[number] = question
        self._tasks.start(self._await_news(feed, number, question), (feed, number))
        return True

    def _drop(self, feed: _Feed, number: int) -> None:
        if feed.questions.pop(number, None):
            self._questions_of[feed.owner] -= 1
            feed.ready.pop(number, None)
            self._tasks.cancel((feed, number))

    async def _await_news(self, feed: _Feed, number: int, question: Question) -> None:
        has_status = False
        try:
            with suppress(LidcError):  # The usual call gives the error, or leads to the job's real home.
                await self._watcher.wait(question, feed.owner)
                has_status = question.awaits in ("end", "change")
        finally:
            if feed.questions.get(number) is question:
                feed.ready[number] = has_status
                self._changes.notify(feed)

    def _take_answers(self, feed: _Feed) -> News:
        answers: dict[int, Status | None] = {}
        size_bytes = 0
        while feed.ready and len(answers) < MAX_QUESTIONS_AT_ONCE and size_bytes < MEDIUM_BYTES:
            number, has_status = next(iter(feed.ready.items()))
            answers[number] = status = (
                self._watcher.status(feed.questions[number].job) if has_status else None
            )
            size_bytes += len(encode(status)) if status else 0
            self._drop(feed, number)
        return News(answers)

    def _route_ping(self, interest: Interest, face: Face) -> Awaitable[Data] | None:
        return self._answer_ping(interest.name) if interest.name[:-1] == self._ping_prefix else None

    async def _answer_ping(self, name: Name) -> Data:
        """The answer is not signed. A false one delays the client only until its held call times out."""
        return make_data(name, ALIVE if name in self._feeds and not self._epochs.loss else b"")
