"""One executor, from the offer of its slot to its end."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from lidc_agent.client.jobs import queries
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.executor.frames import Frames, Kind, frame
from lidc_agent.frameworks.events import Offer, Update
from lidc_agent.frameworks.results import error_of, printable, result_of
from lidc_agent.host.retry import retrying
from lidc_agent.protocol.calls import Ticket
from lidc_agent.protocol.frameworks import ATTACH
from lidc_agent.protocol.jobs import FINAL, OfJob, Seen
from lidc_agent.rpc.pipes import Pipe
from lidc_agent.trust.chain import Identity

# How long to wait for an executor to exit, and for its home to learn why it did.
PARTING_S = 3.0
# A task, with its pickle.
Packed = tuple[object, bytes]


@dataclass(frozen=True)
class SlotOptions:
    """What all of a framework's executors have in common."""

    set_up: bytes
    trust: frozenset[str]
    idle_s: float
    tells_starts: bool
    on_offer: Callable[[Offer], None]
    on_update: Callable[[Update], None]


class _NotStarted(Exception):
    """The executor cannot be reached yet."""


class Slot:
    """Sends tasks to one executor, and reports their results."""

    def __init__(self, session: Session, job: str, seen: Seen, runner: Identity, terms: SlotOptions) -> None:
        self.job = job
        self.cluster = str(runner.principal)
        self.tasks: dict[int, object] = {}
        # The offer that the framework has not answered yet.
        self.offer: Offer | None = None
        self.is_ready = False
        # Why no executor of this framework will ever work at that cluster.
        self.unfit = ""
        self._session, self._seen, self._runner, self._slot_options = session, seen, runner, terms
        self._trusted = runner.principal.org.name.lower() in terms.trust
        self._numbers = count(1)
        self._frames = Frames()
        self._unsent = [frame(Kind.SET_UP, self._trusted, terms.set_up)]
        self._pipe: Pipe | None = None
        self._asked_back = False
        self._idle: asyncio.TimerHandle | None = None
        self._leaving: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def make_offer(self) -> None:
        self.offer = Offer(
            cluster=self.cluster, executor=self.job, warm=self.is_ready, attributes=self._seen.attributes
        )
        if self.is_ready:
            self._idle = asyncio.get_running_loop().call_later(self._slot_options.idle_s, self.give_back)
        self._slot_options.on_offer(self.offer)

    def start(self, tasks: Sequence[Packed]) -> None:
        self._withdraw_offer()
        kind, frames = Kind.WATCHED_TASK if self._slot_options.tells_starts else Kind.TASK, []
        for task, body in tasks:
            self.tasks[number := next(self._numbers)] = task
            frames.append(frame(kind, number, body))
        self._write(b"".join(frames))
        if self.is_ready and not tasks:
            self.give_back()

    def kill(self, task: object) -> None:
        self._write(b"".join(frame(Kind.KILL, number) for number, held in self.tasks.items() if held is task))

    def give_back(self, reason: str = "its slot was given back") -> None:
        self._withdraw_offer()
        if not self._leaving.done():
            self._leaving.set_result(reason)

    async def run(self) -> str:
        """From the grant until it has ended, or been cancelled. Returns why."""
        attaching = asyncio.create_task(self._attach())
        reason = "its framework has ended"
        try:
            firsts: list[asyncio.Future[Any]] = [attaching, self._leaving]
            await asyncio.wait(firsts, return_when=asyncio.FIRST_COMPLETED)
            if not self._leaving.done():
                await self._use(attaching.result())
            reason = await self._part()
        except LidcError as error:
            reason = str(error)
        finally:
            attaching.cancel()
            self.give_back()
            if self._pipe:
                await self._pipe.close()
        with suppress(LidcError):
            await queries.cancel(self._session, self.job)
        return reason

    def lose_tasks(self, reason: str) -> None:
        tasks = list(self.tasks.values())
        self.tasks.clear()
        for task in tasks:
            error = LidcError(printable(f"the executor {self.job} on {self.cluster} was lost: {reason}"))
            self._slot_options.on_update(Update(task=task, state="lost", executor=self.job, error=error))

    async def _attach(self) -> Ticket:
        """Connect to the executor. Retry for as long as its home says that the job has not ended."""

        async def attach() -> Ticket:
            try:
                return await self._session.call_holder(self._runner, ATTACH, OfJob(self.job))
            except Unreachable:
                if (status := await queries.status(self._session, self.job)).state in FINAL:
                    raise LidcError(status.reason) from None
                raise _NotStarted from None

        return await retrying(self._session.host.random, _NotStarted, longest_pause_s=0.1)(attach)

    async def _use(self, ticket: Ticket) -> None:
        self._pipe = Pipe(
            self._session.express,
            self._runner.principal,
            ticket,
            self._came,
            self._ask_back,
            self.tasks.__len__,
            self._session.host.random,
        )
        self._pipe.write(b"".join(self._unsent))
        await asyncio.wait([self._pipe.ended, self._leaving], return_when=asyncio.FIRST_COMPLETED)
        self._withdraw_offer()

    async def _part(self) -> str:
        """Wait for the executor's job to end, and return the reason if it crashed. A clean exit leaves it Completed."""
        pipe = self._pipe
        asked = self._leaving.result() if self._leaving.done() else ""
        if pipe is None or (pipe.ended.done() and pipe.ended.result()):
            return asked or (pipe.ended.result() if pipe else "")
        pipe.write(b"", end=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(PARTING_S):
                async for status in queries.changes(self._session, self.job):
                    if status.state in FINAL:
                        return asked or f"{status.reason}{await self._last_words()}"
        return asked or "it ended without a word"

    async def _last_words(self) -> str:
        if self.is_ready:
            return f"; `lidc logs {self.job}` may say more"
        page = await anext(queries.logs(self._session, self.job, False), b"")
        return ": " + page.decode(errors="replace").strip().rpartition("\n")[2][:300] if page else ""

    def _write(self, content: bytes) -> None:
        if self._pipe:
            self._pipe.write(content)
        else:
            self._unsent.append(content)

    def _withdraw_offer(self) -> None:
        self.offer = None
        if self._idle:
            self._idle.cancel()

    def _ask_back(self) -> None:
        self._asked_back = True
        if not self.tasks:
            self.give_back()

    def _came(self, content: bytes) -> None:
        try:
            for kind, number, body in () if self._leaving.done() else self._frames.feed(content):
                self._take(kind, number, body)
        except ValueError as error:
            self.give_back(f"what it sent is malformed: {error}")

    def _take(self, kind: Kind, number: int, body: bytes) -> None:
        if self.unfit:
            pass
        elif not self.is_ready and kind == Kind.FAILED:
            self.unfit = f"the executor could not be set up: {self._update(kind, None, body).error!r}"
        elif kind == Kind.READY:
            self.is_ready = True
        elif number in self.tasks:
            task = self.tasks[number] if kind == Kind.RUNNING else self.tasks.pop(number)
            self._slot_options.on_update(self._update(kind, task, body))
        if self.unfit or (self._asked_back and not self.tasks):
            self.give_back(self.unfit or "its slot was asked for")
        elif self.is_ready and not (self.tasks or self.offer or self._leaving.done()):
            self.make_offer()

    def _update(self, kind: Kind, task: object, body: bytes) -> Update:
        result = error = None
        try:
            if kind == Kind.FINISHED:
                result = result_of(body, self._trusted)
            elif kind not in (Kind.RUNNING, Kind.KILLED):
                kind = Kind.FAILED
                error = error_of(body, self._trusted, self.cluster)
        except Exception as cause:
            kind = Kind.FAILED
            error = LidcError(printable(f"the answer from {self.cluster} cannot be read: {cause!r}"))
        return Update(task=task, state=kind.name.lower(), executor=self.job, result=result, error=error)
