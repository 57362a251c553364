"""Fetches a sealed object with many Interests in flight, under congestion control, and retries lost pieces."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from itertools import count
from random import Random

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lidc_agent.errors import Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.retry import retrying
from lidc_agent.net import name as names
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.packet import CONTENT, Data, Interest
from lidc_agent.protocol.calls import NARROW_PIECE_BYTES, WIDE_PIECE_BYTES, Ticket, piece_name, piece_place
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.keys import Untrusted

FIRST_WINDOW_BYTES, LEAST_WINDOW_BYTES = 2 * NARROW_PIECE_BYTES, NARROW_PIECE_BYTES
# Shared by all of a process's transfers, since what has come and is not yet written is held in memory.
MOST_WINDOW_BYTES = 24 * 2**20
MAX_FLYING, LEAST_PIECE_BYTES = 192, 2000
# The window grows while it adds less delay than this or half a round trip, so a probe on the path gets through.
QUEUE_S = 0.1
NARROW_FOR_S = 5.0
TRIES = 5

# An offset and a size.
Span = tuple[int, int]


class _TooWide(Exception):
    """A large piece was lost, perhaps because something on the path takes only packets of the standard size."""


class Window:
    """A delay-based congestion window, shared by all transfers from one holder.

    With a window each, a transfer would mistake the queue that the others cause for the path's own delay.
    """

    def __init__(self) -> None:
        self.transfers = 0
        self.most_bytes = MOST_WINDOW_BYTES
        self.size_bytes = FIRST_WINDOW_BYTES
        self._least_delay_s = math.inf

    @property
    def each_bytes(self) -> int:
        return max(1, self.size_bytes // self.transfers)

    def came(self, size: int, delay_s: float, may_grow: bool) -> None:
        self._least_delay_s = min(self._least_delay_s, delay_s)
        if delay_s > self._least_delay_s + max(QUEUE_S, self._least_delay_s / 2):
            self.size_bytes -= size // 2
        elif may_grow:
            self.size_bytes += size
        self.size_bytes = max(LEAST_WINDOW_BYTES, min(self.size_bytes, self.most_bytes))


class Pipeline:
    def __init__(
        self,
        endpoint: Endpoint,
        holder: Principal,
        ticket: Ticket,
        via: Face | None,
        window: Window,
        random: Random,
    ) -> None:
        self._endpoint = endpoint
        self._holder = holder
        self._ticket = ticket
        self._via = via
        self._cipher = AESGCM(ticket.key)
        self._window = window
        self._random = random
        self._narrow_until = -math.inf
        self._flying: deque[tuple[Span, asyncio.Task[tuple[Data, float]]]] = deque()

    async def pieces(self, spans: Iterable[Span]) -> AsyncGenerator[bytes, None]:
        """Yield those parts of the object in order. No piece crosses from one span into the next."""
        wanted = deque(span for span in spans if span[1])
        flying = self._flying
        flying_bytes = 0
        try:
            while wanted or flying:
                while wanted and flying_bytes < self._window.each_bytes and len(flying) < MAX_FLYING:
                    offset, left = wanted.popleft()
                    size = min(left, self._piece_bytes())
                    if size < left:
                        wanted.appendleft((offset + size, left - size))
                    flying.append(((offset, size), asyncio.create_task(self._ask(offset, size))))
                    flying_bytes += size
                span, task = flying[0]
                try:
                    data, delay_s = await task
                except _TooWide:
                    wanted.extendleft(span for span, _ in reversed(flying))
                    await self._abandon()
                    self._narrow_until = monotonic() + NARROW_FOR_S
                    self._window.size_bytes, flying_bytes = FIRST_WINDOW_BYTES, 0
                    continue
                flying.popleft()
                flying_bytes -= span[1]
                self._window.came(span[1], delay_s, may_grow=len(flying) + 1 < MAX_FLYING)
                yield self._open(data, span)
        finally:
            await self._abandon()

    def _piece_bytes(self) -> int:
        """A part of the window, so that on a slow path a piece still comes within an Interest's lifetime."""
        if self._via is None:
            hops = self._endpoint.forwarder.fib.lookup(piece_name(self._holder, self._ticket.id))
            face = hops[0].face if hops else None
        else:
            face = self._via
        wide = face is not None and face.wide and monotonic() >= self._narrow_until
        most = WIDE_PIECE_BYTES if wide else NARROW_PIECE_BYTES
        return max(LEAST_PIECE_BYTES, min(self._window.each_bytes // 4, most))

    async def _ask(self, offset: int, size: int) -> tuple[Data, float]:
        name = piece_name(self._holder, self._ticket.id) + piece_place(offset, size)
        began = monotonic()
        try:
            data = await self._endpoint.express(Interest(name), self._via)
        except Unreachable:
            if size > NARROW_PIECE_BYTES:
                raise _TooWide from None
            data = await self._ask_again(Interest(name))
        return data, monotonic() - began

    async def _ask_again(self, interest: Interest) -> Data:
        """The first try is made without this, because setting up retries would slow down every piece."""
        failures = count(2)
        again = retrying(
            self._random, Unreachable, first_pause_s=0.3, give_up=lambda: next(failures) == TRIES
        )
        try:
            return await again(self._endpoint.express, interest, self._via)
        except Unreachable as error:
            raise Unreachable(f"the transfer from {self._holder} broke off: {error}") from None

    def _open(self, data: Data, span: Span) -> bytes:
        sealed = memoryview(data.wire)[slice(*data.spans.get(CONTENT, (0, 0, 0))[1:])]
        try:
            content = self._cipher.decrypt(sealed[:12], sealed[12:], names.encode(piece_place(*span)))
        except (InvalidTag, ValueError):
            raise Untrusted(f"data from {self._holder} was altered on the way") from None
        if len(content) != span[1]:
            raise Untrusted(f"data from {self._holder} does not have the promised size")
        return content

    async def _abandon(self) -> None:
        tasks = [task for _, task in self._flying]
        self._flying.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
