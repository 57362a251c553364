"""Evicts cached copies to make room, least recently used first.

A cached copy is any content that no dataset, pin or job refers to. A copy that is in use is never evicted.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from lidc_agent.errors import NoRoom
from lidc_agent.host.signal import Signal
from lidc_agent.lake.blobs import Blobs, blob_of
from lidc_agent.lake.space import Account, Excess, Space
from lidc_agent.lake.steps import stepwise
from lidc_agent.lake.store.contents import ContentStore
from lidc_agent.protocol.data import Listing
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc import payloads

UNUSED_FOR_S = 7 * 86400
ROWS_AT_ONCE = 2000


class Cache:
    def __init__(self, blobs: Blobs, space: Space, store: ContentStore) -> None:
        # Held while blobs are claimed or deleted, so that no blob is deleted just as another content starts to use it.
        self.lock = asyncio.Lock()
        self.deleted: Signal[int] = Signal()
        self._blobs = blobs
        self._space = space
        self._store = store
        self._in_use: Counter[int] = Counter()

    @contextmanager
    def using(self, number: int) -> Iterator[None]:
        """Protect a content from deletion during the block."""
        self._in_use[number] += 1
        try:
            yield
        finally:
            self._in_use[number] -= 1
            if not self._in_use[number]:
                del self._in_use[number]

    def has_copies_of(self, origin: Principal) -> bool:
        return self._store.has_copies_of(origin)

    def check_room(self, account: Account, size_bytes: int) -> None:
        """Raise NoRoom if the bytes would not fit even after evicting every copy, including those now in use."""
        for excess in (self._space.over_quota(account, size_bytes), self._space.over_disk(size_bytes)):
            if excess and _total(self._store.cached(excess.org, excess.user)) < excess.size_bytes:
                raise NoRoom(excess.message)

    async def charge(self, number: int, account: Account) -> None:
        """Move a copy to the quota of the user who pins it, whoever's job brought it here."""
        with self.using(number):
            async with self.lock:
                if not (usage := self._store.cached_usage(number)):
                    return
                self._space.count(usage.org, usage.user, -usage.size_bytes)
                try:
                    await self.evict(self._space.over_quota(account, usage.size_bytes))
                    self._store.charge(number, account.org.key, account.user)
                    usage = usage._replace(org=account.org.key, user=account.user)
                finally:
                    self._space.count(*usage)

    async def discard(self, numbers: Iterable[int]) -> None:
        """Delete these contents, except those that are referred to or in use."""
        async with self.lock:
            for number in numbers:
                await self._delete(number)

    async def make_room(self) -> None:
        """Evict copies while the disk is short of room."""
        async with self.lock:
            excess = self._space.over_disk(0)
            await self.evict(excess and replace(excess, message=""))

    async def tidy(self) -> None:
        await self.discard(self._store.unused_for(UNUSED_FOR_S))
        async with self.lock:
            await self.trim(0)
            with suppress(NoRoom):
                await self.evict(self._space.over_disk(0))

    async def trim(self, adding_bytes: int) -> None:
        """Shrink towards the configured size, with `lock` held. A job's input is fetched even if it alone is larger."""
        if self._space.stored_bytes + adding_bytes <= self._space.cache_bytes:
            return
        if (over := self._store.cached_bytes() + adding_bytes - self._space.cache_bytes) > 0:
            await self.evict(Excess(over, None, None, ""))

    async def evict(self, excess: Excess | None) -> None:
        """Free that many bytes, with `lock` held.

        If too little can be freed, this raises the excess's message and evicts nothing. An excess with no message is
        only a target, so as much as possible is evicted.
        """
        if excess is None:
            return
        copies = [row for row in self._store.cached(excess.org, excess.user) if row[0] not in self._in_use]
        left = excess.size_bytes
        if excess.message and _total(copies) < left:
            raise NoRoom(excess.message)
        for number, size in copies:
            if left <= 0:
                break
            await self._delete(number)
            left -= size

    async def _delete(self, number: int) -> None:
        usage = self._store.cached_usage(number)
        if number in self._in_use or not usage:
            return
        self._store.mark_incomplete(number)
        stored = self._store.listing(number)
        # A content that is published in place has no blobs.
        listing = await payloads.read(stored[0], Listing) if stored and not stored[1] else Listing(True)
        async for blobs in blob_batches(listing):
            await stepwise(self._blobs.delete(self._store.used_only_by(number, blobs)))
            self._store.remove_blobs(number, blobs)
        await asyncio.to_thread(self._blobs.drop_incoming, number)
        self._store.delete(number)
        self._space.count(usage.org, usage.user, -usage.size_bytes)
        self.deleted.emit(number)


async def blob_batches(listing: Listing) -> AsyncIterator[list[bytes]]:
    """Yield at least one batch, and let other tasks run between batches."""
    for start in range(0, len(listing.entries) or 1, ROWS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        yield [blob_of(entry) for entry in listing.entries[start : start + ROWS_AT_ONCE]]


def _total(copies: Iterable[tuple[int, int]]) -> int:
    return sum(size for _, size in copies)
