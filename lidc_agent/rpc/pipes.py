"""A sealed stream of bytes both ways, between a user's program and a runner, with no signature on any packet.

It is a numbered series of exchanges. Each Interest carries the next bytes in, and its Data the next bytes out. The
runner holds the last one until it has something to say, so a task and its result cost one packet each.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from random import Random

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lidc_agent.backends.interface import ExecutorChannel
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.retry import retrying
from lidc_agent.host.tasks import Tasks
from lidc_agent.net import name as names
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.packet import Data, Interest, sealed_data, unsigned_interest
from lidc_agent.protocol.calls import HOLD_S, NARROW_PIECE_BYTES, Ticket
from lidc_agent.protocol.identity import Principal

WINDOW = 64
PATIENCE_S, LEAST_TRIES = 15.0, 4
_FAILURES = LidcError, InvalidTag
_IN, _OUT = b"in\0\0", b"out\0"
# Flags in a message's first byte: the sender has no more to send; the runner has more waiting; the runner wants its
# slot back; the user has tasks running there.
_END, _MORE, _ASKED_BACK, _BUSY = 1, 2, 4, 8


def pipe_prefix(runner: Principal) -> names.Name:
    return runner.prefix + names.generic("pipe")


class PipeEnd:
    """The runner's end. An answer is sealed once and kept, so no nonce is used for two messages."""

    def __init__(self, channel: ExecutorChannel, ticket: Ticket) -> None:
        self.ticket = ticket
        self.heard_at = monotonic()
        self.is_busy = False
        self._channel = channel
        self._cipher = AESGCM(ticket.key)
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._early: dict[int, bytes] = {}
        self._next_in = self._next_out = self._flags = 0
        channel.output_changed.connect(lambda _: self._answer())

    @property
    def is_used(self) -> bool:
        return bool(self._answers)

    def ask_to_close(self) -> None:
        if not self._flags:
            self._flags = _ASKED_BACK
            self._answer(self._next_out)

    async def exchange(self, number: int, sealed: bytes) -> bytes | None:
        if number not in self._answers:
            if not self._next_in <= number < self._next_out + WINDOW or self._channel.is_clogged:
                return None
            self._early[number] = self._cipher.decrypt(_IN + number.to_bytes(8), sealed, None)
            self._answers[number] = asyncio.get_running_loop().create_future()
            self.heard_at = monotonic()
            self._answers.pop(number - 2 * WINDOW, None)
            while (message := self._early.pop(self._next_in, None)) is not None:
                self._next_in += 1
                flags = int.from_bytes(message[:1])
                self.is_busy = bool(flags & _BUSY)
                self._channel.write(message[1:], end=bool(flags & _END))
            self._answer(self._next_in - 1 - WINDOW // 2)
        answer = self._answers[number]
        if not answer.done():
            timer = asyncio.get_running_loop().call_later(HOLD_S, self._answer, number)
            await asyncio.shield(answer)
            timer.cancel()
        return answer.result()

    def _answer(self, through: int = -1) -> None:
        """Answer waiting Interests with the executor's output. Those up to `through` are answered even with none."""
        channel = self._channel
        while (number := self._next_out) < self._next_in and (
            channel.output or channel.closed or number <= through
        ):
            piece = channel.take(NARROW_PIECE_BYTES)
            flags = self._flags | (_MORE if channel.output else _END if channel.closed else 0)
            self._answers[number].set_result(
                self._cipher.encrypt(_OUT + number.to_bytes(8), bytes([flags]) + piece, None)
            )
            self._next_out += 1


class Pipes:
    def __init__(self, endpoint: Endpoint, me: Principal, host: Host) -> None:
        self._host = host
        self._depth = len(pipe_prefix(me))
        self._ends: dict[bytes, PipeEnd] = {}
        endpoint.serve(pipe_prefix(me), self._serve)

    def open(self, channel: ExecutorChannel) -> PipeEnd:
        end = PipeEnd(channel, Ticket(self._host.secret(16), self._host.secret(32), 0))
        self._ends[names.generic(end.ticket.id.hex())[0]] = end
        return end

    def drop_later(self, end: PipeEnd) -> None:
        asyncio.get_running_loop().call_later(
            PATIENCE_S, self._ends.pop, names.generic(end.ticket.id.hex())[0]
        )

    async def _serve(self, interest: Interest, face: Face) -> Data | None:
        try:
            pipe, place, _ = interest.name[self._depth :]
            sealed = await self._ends[pipe].exchange(
                names.number_of(place, names.SEQUENCE), interest.parameters
            )
        except (ValueError, KeyError, InvalidTag, LidcError):
            return None
        return None if sealed is None else sealed_data(interest.name, b"", sealed)


class Pipe:
    """The user's end."""

    def __init__(
        self,
        express: Callable[[Interest], Awaitable[Data]],
        runner: Principal,
        ticket: Ticket,
        on_bytes: Callable[[bytes], None],
        on_asked_back: Callable[[], None],
        is_busy: Callable[[], object],
        random: Random,
    ) -> None:
        # Set when the runner's bytes have ended, or to why the pipe broke.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._express, self._on_bytes, self._on_asked_back = express, on_bytes, on_asked_back
        self._is_busy = is_busy
        self._random = random
        self._name = pipe_prefix(runner) + names.generic(ticket.id.hex())
        self._cipher = AESGCM(ticket.key)
        self._tasks = Tasks()
        self._unsent, self._ending = bytearray(), False
        self._early: dict[int, bytes] = {}
        self._sent = self._received = 0
        self._polls = 1
        self._heard_at = monotonic()
        self._send()

    def write(self, content: bytes, end: bool = False) -> None:
        self._unsent += content
        self._ending |= end
        self._send()

    async def close(self) -> None:
        self._end("it was closed")
        await self._tasks.close()

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)

    def _send(self) -> None:
        while not self.ended.done() and (waiting := self._sent - self._received) < WINDOW:
            if not (self._unsent or self._ending or waiting < self._polls):
                return
            piece = self._unsent[:NARROW_PIECE_BYTES]
            last = self._ending and len(self._unsent) <= NARROW_PIECE_BYTES
            del self._unsent[:NARROW_PIECE_BYTES]
            self._ending &= not last
            flags = (_END if last else 0) | (_BUSY if self._is_busy() else 0)
            sealed = self._cipher.encrypt(_IN + self._sent.to_bytes(8), bytes([flags]) + piece, None)
            self._tasks.start(self._exchange(self._sent, sealed))
            self._sent += 1

    async def _exchange(self, number: int, sealed: bytes) -> None:
        interest = unsigned_interest(self._name + names.numbered(names.SEQUENCE, number), sealed)
        began = monotonic()
        try:
            self._early[number] = await self._ask(number, interest)
        except _FAILURES:
            try:
                self._early[number] = await self._ask_again(number, interest, began)
            except _FAILURES as error:
                return self._end(f"its cluster cannot be reached: {error}")
        while not self.ended.done() and (message := self._early.pop(self._received, None)) is not None:
            self._received += 1
            self._polls = min(self._polls + 1, WINDOW // 2) if message[0] & _MORE else 1
            if message[0] & _ASKED_BACK:
                self._on_asked_back()
            self._on_bytes(message[1:])
            if message[0] & _END:
                self._end("")
        return self._send()

    async def _ask(self, number: int, interest: Interest) -> bytes:
        data = await self._express(interest)
        message = self._cipher.decrypt(_OUT + number.to_bytes(8), data.content, None)
        self._heard_at = monotonic()
        return message

    async def _ask_again(self, number: int, interest: Interest, began: float) -> bytes:
        """The first try is made without this, because setting up retries would slow down every exchange."""
        failures = count(2)

        def give_up() -> bool:
            # Answers come in order, so this one may only be waiting behind lost ones. Any answer renews our patience.
            return next(failures) >= LEAST_TRIES and monotonic() - max(began, self._heard_at) > PATIENCE_S

        again = retrying(self._random, _FAILURES, first_pause_s=0.02, longest_pause_s=1, give_up=give_up)
        return await again(self._ask, number, interest)
