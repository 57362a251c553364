"""Sealed, segmented objects: `<holder>/sealed/<ticket id>/seg=N`.

Anyone may ask for a segment; only the ticket's holder can open it. Neither end keeps more than a few
blocks of an object in memory.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.net import name as names
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.net.tlv import BadPacket
from lidc_agent.protocol.calls import Ticket
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.keys import Untrusted

SEGMENT_BYTES = 8000
BLOCK_SEGMENTS = 128
CACHED_BLOCKS = 4
IDLE_S = 30.0
# After its last segment, an object stays for retransmissions.
LINGER_S = 10.0
MAX_TICKETS_PER_READER = 256
FIRST_WINDOW, MAX_WINDOW = 16, 192
# The window grows while segments come back within this, so a slow path is never queued up for long.
TARGET_DELAY_S = 0.5
TRIES = 5

# Returns `size` bytes from `offset`.
Reader = Callable[[int, int], Awaitable[bytes]]


def sealed_prefix(holder: Principal) -> names.Name:
    return holder.prefix + names.generic("sealed")


@dataclass
class _Offered:
    ticket: Ticket
    reader: Principal
    read: Reader
    cipher: AESGCM
    expires_at: float
    blocks: dict[int, asyncio.Future[bytes]] = field(default_factory=dict)


class Transfers:
    def __init__(self, endpoint: Endpoint, me: Principal, host: Host) -> None:
        self._endpoint = endpoint
        self._host = host
        self._prefix = sealed_prefix(me)
        self._offered: dict[str, _Offered] = {}
        self._by_reader: dict[Principal, dict[str, _Offered]] = {}
        endpoint.serve(self._prefix, self._serve)

    def offer(self, reader: Principal, size_bytes: int, read: Reader) -> Ticket:
        ticket = Ticket(self._host.secret(16), self._host.secret(32), size_bytes, SEGMENT_BYTES)
        theirs = self._by_reader.get(reader, {})
        if len(theirs) >= MAX_TICKETS_PER_READER:
            self._drop(min(theirs.values(), key=lambda offered: offered.expires_at))
        offered = _Offered(ticket, reader, read, AESGCM(ticket.key), monotonic() + IDLE_S)
        self._offered[ticket.id.hex()] = self._by_reader.setdefault(reader, {})[ticket.id.hex()] = offered
        self._expire(offered)
        return ticket

    def offer_bytes(self, reader: Principal, content: bytes) -> Ticket:
        async def read(offset: int, size: int) -> bytes:
            return content[offset : offset + size]

        return self.offer(reader, len(content), read)

    async def fetch(
        self, holder: Principal, ticket: Ticket, via: Face | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yield the object's segments in order. A user has no route, and is reached `via` its face."""
        prefix = sealed_prefix(holder) + names.generic(ticket.id.hex())
        cipher = AESGCM(ticket.key)
        count = -(-ticket.size_bytes // ticket.segment_bytes)
        flying: deque[asyncio.Task[tuple[Data, float]]] = deque()
        window = FIRST_WINDOW
        try:
            for number in range(count):
                while len(flying) < min(window, count - number):
                    name = prefix + names.numbered(names.SEGMENT, number + len(flying))
                    flying.append(asyncio.create_task(self._segment(name, holder, via)))
                data, delay_s = await flying.popleft()
                window = min(window + 1, MAX_WINDOW) if delay_s < TARGET_DELAY_S else max(window - 1, 2)
                sealed = data.content
                try:
                    content = cipher.decrypt(sealed[:12], sealed[12:], number.to_bytes(8))
                except (InvalidTag, ValueError):
                    raise Untrusted(f"data from {holder} was altered on the way") from None
                if len(content) != min(
                    ticket.segment_bytes, ticket.size_bytes - number * ticket.segment_bytes
                ):
                    raise Untrusted(f"data from {holder} does not have the promised size")
                yield content
        finally:
            for task in flying:
                task.cancel()
            await asyncio.gather(*flying, return_exceptions=True)

    async def _segment(self, name: names.Name, holder: Principal, via: Face | None) -> tuple[Data, float]:
        began, tries = monotonic(), 0
        while True:
            try:
                return await self._endpoint.express(Interest(name), via), monotonic() - began
            except Unreachable as error:
                tries += 1
                if tries == TRIES:
                    raise Unreachable(f"the transfer from {holder} broke off: {error}") from None
                await asyncio.sleep(0.05 * 2**tries)

    async def _serve(self, interest: Interest, face: Face) -> Data | None:
        try:
            ticket_id, segment = interest.name[len(self._prefix) :]
            offered = self._offered[names.text_of(ticket_id)]
            number = names.number_of(segment, names.SEGMENT)
        except (ValueError, KeyError, BadPacket):
            return None
        last = (offered.ticket.size_bytes - 1) // SEGMENT_BYTES
        if number > last:
            return None
        offered.expires_at = monotonic() + (LINGER_S if number == last else IDLE_S)
        index, within = divmod(number, BLOCK_SEGMENTS)
        try:
            block = await self._block(offered, index)
        except (OSError, LidcError):
            self._drop(offered)
            return None
        if number == last or within == BLOCK_SEGMENTS - 1:
            offered.blocks.pop(index, None)
        # The nonce is random: a file that changes under its ticket must not be sealed twice with one.
        nonce = self._host.secret(12)
        plain = block[within * SEGMENT_BYTES : (within + 1) * SEGMENT_BYTES]
        sealed = nonce + offered.cipher.encrypt(nonce, plain, number.to_bytes(8))
        return make_data(interest.name, sealed, final_block=names.numbered(names.SEGMENT, last))

    def _block(self, offered: _Offered, index: int) -> asyncio.Future[bytes]:
        if index not in offered.blocks:
            if len(offered.blocks) >= CACHED_BLOCKS:
                del offered.blocks[next(iter(offered.blocks))]
            start = index * BLOCK_SEGMENTS * SEGMENT_BYTES
            size = min(BLOCK_SEGMENTS * SEGMENT_BYTES, offered.ticket.size_bytes - start)
            offered.blocks[index] = asyncio.ensure_future(offered.read(start, size))
        return offered.blocks[index]

    def _expire(self, offered: _Offered) -> None:
        if monotonic() >= offered.expires_at:
            self._drop(offered)
        elif offered.ticket.id.hex() in self._offered:
            asyncio.get_running_loop().call_later(LINGER_S, self._expire, offered)

    def _drop(self, offered: _Offered) -> None:
        key = offered.ticket.id.hex()
        if self._offered.pop(key, None):
            del self._by_reader[offered.reader][key]
            if not self._by_reader[offered.reader]:
                del self._by_reader[offered.reader]
