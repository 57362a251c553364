"""Fetches a sealed object with many Interests in flight, under congestion control, and retries lost pieces.

A piece that fails is asked for again by itself, and the others stay in flight. What else happens depends on the cause:

- A congestion Nack halves the window.
- Any other Nack for a wide piece means that a hop takes only standard packets, so narrow pieces are used for a while.
- A wide piece that times out restarts the window. Only if no wide piece has ever come is its size suspected too, since
  some NDN routers do not pass Nacks on.
"""

import asyncio
import heapq
import math
from collections.abc import AsyncGenerator, Iterable
from random import Random
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lidc_agent.errors import Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.retry import retrying
from lidc_agent.net import name as names
from lidc_agent.net.endpoint import Endpoint, Nacked
from lidc_agent.net.face import Face
from lidc_agent.net.packet import CONTENT, Data, Interest, Reason
from lidc_agent.protocol.calls import NARROW_PIECE_BYTES, WIDE_PIECE_BYTES, Ticket, piece_name, piece_place
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.keys import Untrusted

FIRST_WINDOW_BYTES, LEAST_WINDOW_BYTES = 2 * NARROW_PIECE_BYTES, NARROW_PIECE_BYTES
# Shared by all of a process's transfers, since what has come and is not yet written is held in memory.
MOST_WINDOW_BYTES = 24 * 2**20
MAX_FLYING, LEAST_PIECE_BYTES = 192, 2000
# The window grows while it adds less delay than this or half a round trip, so a probe on the path gets through.
QUEUE_S = 0.1
# On a fast path that delay is many MiB. This keeps the queue under the size at which an agent refuses Interests.
QUEUE_BYTES = 4 * 2**20
# How long narrow pieces are used. It starts short, since a bulk link may be about to open, and doubles each time.
FIRST_NARROW_S, LONGEST_NARROW_S = 0.02, 8.0
TRIES, FIRST_PAUSE_S = 5, 0.3
# A queue drains quickly, so a piece that met congestion is tried sooner and for longer.
CONGESTED_PAUSE_S, CONGESTED_FOR_S = 0.02, 20.0

# An offset and a size.
Span = tuple[int, int]


class _Piece(NamedTuple):
    # How many of the wanted bytes come before it.
    position: int
    offset: int
    size: int


class _Congested(Exception):
    """A hop refused the Interest because its queue is full."""


class _WideLost(Exception):
    """A wide piece did not come, so its bytes are asked for again in pieces of whatever size now fits."""


class Window:
    """A delay-based congestion window, shared by all transfers from one holder.

    With a window each, a transfer would mistake the queue that the others cause for the path's own delay.
    """

    def __init__(self) -> None:
        self.transfers = 0
        self.most_bytes = MOST_WINDOW_BYTES
        self.size_bytes = FIRST_WINDOW_BYTES
        self.delivered_bytes = 0
        self._least_delay_s = math.inf
        self._cut_at = -math.inf

    @property
    def each_bytes(self) -> int:
        return max(1, self.size_bytes // self.transfers)

    def came(self, size: int, delay_s: float, delivered_before: int, may_grow: bool) -> None:
        """`delivered_before` is what `delivered_bytes` was when the piece was asked for."""
        self.delivered_bytes += size
        least_s = self._least_delay_s = min(self._least_delay_s, delay_s)
        bytes_per_s = (self.delivered_bytes - delivered_before) / delay_s if delay_s else math.inf
        allowed_s = min(max(QUEUE_S, least_s / 2), QUEUE_BYTES / bytes_per_s)
        if delay_s > least_s + allowed_s:
            # Every piece in one long queue is late. Shrinking for each of them would leave the path idle afterwards.
            enough = int(bytes_per_s * (least_s + allowed_s))
            self.size_bytes = max(self.size_bytes - size // 2, min(self.size_bytes, enough))
        elif may_grow:
            self.size_bytes += size
        self.size_bytes = max(LEAST_WINDOW_BYTES, min(self.size_bytes, self.most_bytes))

    def congested(self, asked_at: float, now: float) -> None:
        """One full queue refuses many pieces, so those that were asked for before the last cut cause no other."""
        if asked_at > self._cut_at:
            self._cut_at = now
            self.size_bytes = max(LEAST_WINDOW_BYTES, self.size_bytes // 2)

    def timed_out(self) -> None:
        self.size_bytes = min(self.size_bytes, FIRST_WINDOW_BYTES)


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
        self._narrow_for_s = FIRST_NARROW_S
        self._wide_came = False
        # A heap, so that a lost piece is asked for again before any later one.
        self._wanted: list[_Piece] = []
        # Each piece, with what the window had delivered when it was asked for.
        self._flying: dict[asyncio.Task[tuple[Data, float]], tuple[_Piece, int]] = {}
        self._flying_bytes = 0
        self._finished: asyncio.Queue[asyncio.Task[tuple[Data, float]]] = asyncio.Queue()

    async def pieces(self, spans: Iterable[Span]) -> AsyncGenerator[bytes, None]:
        """Yield those parts of the object in order. No piece crosses from one span into the next."""
        total = 0
        for offset, size in spans:
            if size:
                self._wanted.append(_Piece(total, offset, size))
                total += size
        position = 0
        arrived: dict[int, tuple[Data, _Piece]] = {}
        try:
            while position < total:
                self._fill_window(position)
                task = await self._finished.get()
                piece, delivered_before = self._flying.pop(task)
                self._flying_bytes -= piece.size
                try:
                    data, delay_s = task.result()
                except _WideLost:
                    heapq.heappush(self._wanted, piece)
                    continue
                may_grow = len(self._flying) + 1 < MAX_FLYING
                self._window.came(piece.size, delay_s, delivered_before, may_grow)
                arrived[piece.position] = data, piece
                while position in arrived:
                    data, piece = arrived.pop(position)
                    position += piece.size
                    yield self._open(data, (piece.offset, piece.size))
        finally:
            for task in self._flying:
                task.cancel()
            await asyncio.gather(*self._flying, return_exceptions=True)

    def _fill_window(self, position: int) -> None:
        """Ask for more pieces. Those that overtake a lost one wait in memory, so we ask only so far past `position`."""
        window, wanted = self._window, self._wanted
        horizon = position + min(2 * window.each_bytes, window.most_bytes // window.transfers)
        while (
            wanted
            and wanted[0].position <= horizon
            and self._flying_bytes < window.each_bytes
            and len(self._flying) < MAX_FLYING
        ):
            piece = heapq.heappop(wanted)
            size = self._piece_bytes()
            if size < piece.size:
                heapq.heappush(wanted, _Piece(piece.position + size, piece.offset + size, piece.size - size))
                piece = _Piece(piece.position, piece.offset, size)
            task = asyncio.create_task(self._ask(piece))
            task.add_done_callback(self._finished.put_nowait)
            self._flying[task] = piece, window.delivered_bytes
            self._flying_bytes += piece.size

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

    async def _ask(self, piece: _Piece) -> tuple[Data, float]:
        """The first try is made without `retrying`, because setting that up would slow down every piece."""
        began = monotonic()
        try:
            return await self._express(piece)
        except _Congested:
            tries_left = TRIES
        except Unreachable:
            tries_left = TRIES - 1

        def is_last_try() -> bool:
            nonlocal tries_left
            tries_left -= 1
            return not tries_left

        while_congested = retrying(
            self._random,
            _Congested,
            first_pause_s=CONGESTED_PAUSE_S,
            longest_pause_s=1.0,
            give_up=lambda: monotonic() - began > CONGESTED_FOR_S,
        )
        while_lost = retrying(self._random, Unreachable, first_pause_s=FIRST_PAUSE_S, give_up=is_last_try)
        try:
            answer: tuple[Data, float] = await while_lost(while_congested, self._express, piece)
        except (Unreachable, _Congested) as error:
            raise Unreachable(f"the transfer from {self._holder} broke off: {error}") from None
        return answer[0], monotonic() - began

    async def _express(self, piece: _Piece) -> tuple[Data, float]:
        """Ask once. Returns the answer and how long it took."""
        name = piece_name(self._holder, self._ticket.id) + piece_place(piece.offset, piece.size)
        wide = piece.size > NARROW_PIECE_BYTES
        began = monotonic()
        try:
            data = await self._endpoint.express(Interest(name), self._via)
        except Unreachable as error:
            if isinstance(error, Nacked) and error.reason == Reason.CONGESTION:
                self._window.congested(began, monotonic())
                raise _Congested(error) from None
            if not wide:
                raise
            if not isinstance(error, Nacked):
                self._window.timed_out()
                if not self._wide_came:
                    self._narrow_until = monotonic() + LONGEST_NARROW_S
            elif monotonic() >= self._narrow_until:
                self._narrow_until = monotonic() + self._narrow_for_s
                self._narrow_for_s = min(2 * self._narrow_for_s, LONGEST_NARROW_S)
            raise _WideLost from None
        self._wide_came |= wide
        return data, monotonic() - began

    def _open(self, data: Data, span: Span) -> bytes:
        sealed = memoryview(data.wire)[slice(*data.spans.get(CONTENT, (0, 0, 0))[1:])]
        try:
            content = self._cipher.decrypt(sealed[:12], sealed[12:], names.encode(piece_place(*span)))
        except (InvalidTag, ValueError):
            raise Untrusted(f"data from {self._holder} was altered on the way") from None
        if len(content) != span[1]:
            raise Untrusted(f"data from {self._holder} does not have the promised size")
        return content
