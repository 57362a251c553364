"""Serves and fetches encrypted objects of any size, in pieces: `<holder>/sealed/<ticket id>/off=N/<size>`.

Anyone may ask for a piece; only the ticket's holder can open it. Neither end keeps much of an object in memory.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from cachetools import FIFOCache
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.net import name as names
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.packet import Data, Interest, sealed_data
from lidc_agent.protocol.calls import NARROW_PIECE_BYTES, WIDE_PIECE_BYTES, Ticket, sealed_prefix
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.rpc.pipeline import MOST_WINDOW_BYTES, Pipeline, Span, Window

# Narrow pieces are read from the disk a block at a time.
BLOCK_BYTES, CACHED_BLOCKS = 2**18, 2
WIDE_READS_PER_FACE = 4
IDLE_S = 30.0
# After its last piece, an object stays for retransmissions.
LINGER_S = 10.0
MAX_TICKETS_PER_READER = 256
# A large answer waits in memory until it is fetched. This bounds an org that asks for many and fetches none.
MAX_HELD_BYTES_PER_ORG = 128 * 2**20

# Returns `size` bytes from `offset`.
Reader = Callable[[int, int], Awaitable[bytes]]


@dataclass
class _Offered:
    ticket: Ticket
    reader: Principal
    read: Reader
    cipher: AESGCM
    expires_at: float
    blocks: FIFOCache[int, asyncio.Future[bytes]] = field(default_factory=lambda: FIFOCache(CACHED_BLOCKS))


class Transfers:
    def __init__(self, endpoint: Endpoint, me: Principal, host: Host) -> None:
        self._endpoint = endpoint
        self._host = host
        self._prefix = sealed_prefix(me)
        self._offered: dict[str, _Offered] = {}
        self._by_reader: dict[Principal, dict[str, _Offered]] = {}
        self._held: dict[Org, dict[str, _Offered]] = {}
        self._held_bytes: Counter[Org] = Counter()
        self._reading: WeakKeyDictionary[Face, asyncio.Semaphore] = WeakKeyDictionary()
        self._windows: dict[Principal, Window] = {}
        endpoint.serve(self._prefix, self._serve)

    def offer(self, reader: Principal, size_bytes: int, read: Reader) -> Ticket:
        ticket = Ticket(self._host.secret(16), self._host.secret(32), size_bytes)
        theirs = self._by_reader.get(reader, {})
        if len(theirs) >= MAX_TICKETS_PER_READER:
            self._drop(min(theirs.values(), key=lambda offered: offered.expires_at))
        offered = _Offered(ticket, reader, read, AESGCM(ticket.key), monotonic() + IDLE_S)
        self._offered[ticket.id.hex()] = self._by_reader.setdefault(reader, {})[ticket.id.hex()] = offered
        asyncio.get_running_loop().call_later(LINGER_S, self._expire, ticket.id.hex())
        return ticket

    def offer_bytes(self, reader: Principal, content: bytes) -> Ticket:
        async def read(offset: int, size: int) -> bytes:
            return content[offset : offset + size]

        ticket, held = self.offer(reader, len(content), read), self._held.setdefault(reader.org, {})
        while held and self._held_bytes[reader.org] + len(content) > MAX_HELD_BYTES_PER_ORG:
            self._drop(next(iter(held.values())))
        held[ticket.id.hex()] = self._offered[ticket.id.hex()]
        self._held_bytes[reader.org] += len(content)
        return ticket

    def keep(self, ticket: Ticket) -> None:
        """Extend the offer, because its reader is still waiting to fetch it."""
        if offered := self._offered.get(ticket.id.hex()):
            offered.expires_at = monotonic() + IDLE_S

    async def fetch(
        self, holder: Principal, ticket: Ticket, spans: Iterable[Span] | None = None, via: Face | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yield the object, or those parts of it, in order. A user has no route, and is reached `via` its face."""
        window = self._windows.setdefault(holder, Window())
        pipeline = Pipeline(self._endpoint, holder, ticket, via, window, self._host.random)
        window.transfers += 1
        try:
            async with aclosing(
                pipeline.pieces([(0, ticket.size_bytes)] if spans is None else spans)
            ) as pieces:
                async for piece in pieces:
                    window.most_bytes = MOST_WINDOW_BYTES // len(self._windows)
                    yield piece
        finally:
            window.transfers -= 1
            if not window.transfers:
                del self._windows[holder]

    async def _serve(self, interest: Interest, face: Face) -> Data | None:
        try:
            ticket_id, place, length = interest.name[len(self._prefix) :]
            offered = self._offered[names.text_of(ticket_id)]
            offset, size = names.number_of(place, names.OFFSET), int(names.text_of(length))
        except (ValueError, KeyError, LidcError):
            return None
        left = offered.ticket.size_bytes - offset
        if not 0 < size <= min(left, WIDE_PIECE_BYTES if face.wide else NARROW_PIECE_BYTES):
            return None
        offered.expires_at = monotonic() + (LINGER_S if size == left else IDLE_S)
        try:
            plain = await self._read(offered, offset, size, face)
        except (OSError, LidcError):
            self._drop(offered)
            return None
        # The nonce is random: a file that changes under its ticket must not be sealed twice with one.
        nonce = self._host.secret(12)
        return sealed_data(
            interest.name, nonce, offered.cipher.encrypt(nonce, plain, names.encode((place, length)))
        )

    async def _read(self, offered: _Offered, offset: int, size: int, face: Face) -> bytes:
        if size > NARROW_PIECE_BYTES:
            if face not in self._reading:
                self._reading[face] = asyncio.Semaphore(WIDE_READS_PER_FACE)
            async with self._reading[face]:
                await face.drained()
                return await offered.read(offset, size)
        start, whole = offset - offset % BLOCK_BYTES, offered.ticket.size_bytes
        if (block := offered.blocks.get(start)) is None:
            # Blocks overlap, so that a piece lies within one.
            reading = offered.read(start, min(BLOCK_BYTES + NARROW_PIECE_BYTES, whole - start))
            block = offered.blocks[start] = asyncio.ensure_future(reading)
        content = await block
        if offset + size == whole:
            offered.blocks.clear()
        return content[offset - start : offset - start + size]

    def _expire(self, key: str) -> None:
        if offered := self._offered.get(key):
            if monotonic() >= offered.expires_at:
                self._drop(offered)
            else:
                asyncio.get_running_loop().call_later(LINGER_S, self._expire, key)

    def _drop(self, offered: _Offered) -> None:
        key = offered.ticket.id.hex()
        if self._held.get(offered.reader.org, {}).pop(key, None):
            self._held_bytes[offered.reader.org] -= offered.ticket.size_bytes
        if self._offered.pop(key, None):
            del self._by_reader[offered.reader][key]
            if not self._by_reader[offered.reader]:
                del self._by_reader[offered.reader]
