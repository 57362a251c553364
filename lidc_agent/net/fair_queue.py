"""Shares the event loop and the write buffers between parties, however many connections each has."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

T = TypeVar("T")

# Handling this many calls takes about 10 ms, so that is the most that one party's flood adds to a pass of the loop.
PACKETS_PER_PASS = 32
MAX_UNREAD_BYTES_PER_PARTY = 64 * 2**20


def oldest_of_the_largest(parties: Mapping[T, Hashable]) -> T:
    """Choose a connection to close for a new one: the oldest of the party that has the most."""
    [(largest, _)] = Counter(parties.values()).most_common(1)
    return next(connection for connection, party in parties.items() if party == largest)


class FairQueue:
    def __init__(self) -> None:
        self._read: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[Callable[[], None]]] = {}
        self._unread: dict[Hashable, set[asyncio.WriteTransport]] = {}

    def take(self, party: Hashable, later: Callable[[], None]) -> bool:
        """Whether one more of its packets may be read now. If not, `later` is called in its turn."""
        if self._read[party] >= PACKETS_PER_PASS:
            self._waiting.setdefault(party, deque()).append(later)
            return False
        if not self._read:
            asyncio.get_running_loop().call_soon(self._next_pass)
        self._read[party] += 1
        return True

    def wrote(self, party: Hashable, transport: asyncio.WriteTransport) -> None:
        """Past the party's limit, its connection with the most unread is cut off."""
        if transport.get_write_buffer_size():
            held = (*self._unread.get(party, ()), transport)
            sizes = {
                one: size for one in held if not one.is_closing() and (size := one.get_write_buffer_size())
            }
            if sum(sizes.values()) > MAX_UNREAD_BYTES_PER_PARTY:
                worst = max(sizes, key=sizes.__getitem__)
                del sizes[worst]
                worst.abort()
            self._unread[party] = set(sizes)

    def forget(self, party: Hashable, transport: asyncio.WriteTransport) -> None:
        self._unread.get(party, set()).discard(transport)
        if not self._unread.get(party):
            self._unread.pop(party, None)

    def _next_pass(self) -> None:
        self._read.clear()
        for party, waiting in list(self._waiting.items()):
            while waiting and self._read[party] < PACKETS_PER_PASS:
                waiting.popleft()()
            if not waiting:
                del self._waiting[party]
