"""Receives and reads contents. A content is the files of one version of a dataset, identified by their digest.

Its row is written before its first byte and marked complete after its last, so a crash leaves no file unaccounted for.
"""

from dataclasses import dataclass
from errno import EDQUOT, ENOSPC
from pathlib import Path
from secrets import token_bytes

from cachetools import LRUCache

from lidc_agent.errors import LidcError, NoRoom
from lidc_agent.host.tasks import KeyedLocks
from lidc_agent.lake import files
from lidc_agent.lake.blobs import Blobs
from lidc_agent.lake.cache import ROWS_AT_ONCE, Cache, blob_batches
from lidc_agent.lake.partial import Pull, fill
from lidc_agent.lake.space import Account, Space
from lidc_agent.lake.steps import Progress, at_once, stepwise, unseen
from lidc_agent.lake.store.contents import ContentStore, Usage
from lidc_agent.protocol.data import Entry, Listing
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc import payloads
from lidc_agent.rpc.transfers import Reader

# Each large transfer holds several MiB in memory, so only a few run at once.
LARGE_BYTES, LARGE_AT_ONCE_PER_ORG = 2**20, 4
# Decoded listings are kept in memory, up to this many files in all and this many listings.
CACHED_ENTRIES, CACHED_LISTINGS = 120_000, 64


@dataclass(frozen=True)
class Content:
    """All of a stored content, or a file or folder inside it."""

    id: int
    listing: Listing
    # Where its files are, if it is published in place.
    root: str = ""

    def part(self, inner: str) -> "Content | None":
        listing = self.listing.part(inner)
        return Content(self.id, listing, self.root and files.joined(self.root, inner)) if listing else None


class Contents:
    def __init__(self, blobs: Blobs, space: Space, cache: Cache, store: ContentStore, me: Principal) -> None:
        self._blobs = blobs
        self._space = space
        self._cache = cache
        self._store = store
        self._me = me
        self._receiving = KeyedLocks()
        self._large = KeyedLocks(LARGE_AT_ONCE_PER_ORG)
        self._loaded: LRUCache[int, Content] = LRUCache(CACHED_ENTRIES, getsizeof=_weight)
        cache.deleted.connect(self._forget)
        for usage in store.usage():
            space.count(*usage)

    def find(self, authority: Principal, digest: bytes) -> int | None:
        return self._store.find(authority.uid, digest, complete=True)

    async def load(self, number: int) -> Content:
        if content := self._loaded.get(number):
            return content
        if not (stored := self._store.listing(number)):
            raise LidcError(f"it has just been removed from the lake of {self._me}")
        body, root = stored
        self._loaded[number] = content = Content(number, await payloads.read(body, Listing), root)
        return content

    def source(self, content: Content) -> files.Source:
        return files.by_path(files.beneath(content.root)) if content.root else self._blobs.open

    def reader(self, content: Content) -> Reader:
        return files.reader(content.listing, self.source(content))

    def path(self, content: Content) -> Path:
        """Where a content of one file is stored. It must not be published in place."""
        return Path(self._blobs.path(content.listing.entries[0]))

    async def stage(self, content: Content, target: Path, link: bool, verify: bool) -> None:
        """Raises Damaged. Files in place can change at any time, so they are always copied and checked."""
        link, verify = link and not content.root, verify or bool(content.root)
        with self._cache.using(content.id):
            await stepwise(self._blobs.stage(content.listing, self.source(content), target, link, verify))

    async def damaged_files(self, content: Content, afresh: bool) -> list[Entry]:
        """Check stored blobs. Unless `afresh`, large files that look untouched are not read again."""
        with self._cache.using(content.id):
            return await stepwise(self._blobs.damaged(content.listing, afresh))

    def touch(self, number: int) -> None:
        self._store.touch(number)

    async def receive(
        self, account: Account, listing: Listing, pull: Pull, progress: Progress = unseen, reuse: bool = True
    ) -> Content:
        """Fetch what is missing or damaged. Without `reuse`, the sender must show that it has every byte."""
        digest = listing.digest
        async with self._receiving.hold((account.authority, digest)):
            number, usable = await self._claim(account, listing, digest)
            try:
                with self._cache.using(number):
                    await self._fetch_missing(
                        number, account, listing, pull, progress, usable if reuse else set()
                    )
            except OSError as error:
                await self._cache.discard([number])
                kind = NoRoom if error.errno in (ENOSPC, EDQUOT) else LidcError
                raise kind(f"the lake of {self._me} cannot store it: {error.strerror}") from None
            return self._mark_complete(number, listing)

    async def compose(self, account: Account, listing: Listing) -> Content:
        """Make a content from stored files, without reading them. The caller holds their contents with `Cache.using`.

        The account must be allowed to read those contents.
        """
        digest = listing.digest
        async with self._receiving.hold((account.authority, digest)):
            number, _ = await self._claim(account, listing, digest)
            return self._mark_complete(number, listing)

    async def reserve(self, account: Account, size_bytes: int) -> int:
        """Count bytes that are kept outside the lake as a cached copy. Their keeper deletes them on `Cache.deleted`."""
        async with self._cache.lock:
            await self._cache.evict(self._space.over_quota(account, size_bytes))
            await self._cache.trim(size_bytes)
            usage, listing = Usage(account.org.key, account.user, size_bytes), Listing(True)
            with self._store.transaction():
                # No listing has a digest of this length.
                number = self._store.insert(account.authority.uid, token_bytes(16), usage, listing, "")
                self._store.mark_complete(number, listing)
            self._space.count(*usage)
        return number

    def is_reserved(self, number: int) -> bool:
        return self._store.is_reserved(number)

    def in_place(self, owner: Principal, listing: Listing, root: str) -> Content:
        authority, digest = f"{owner.uid}:{root}", listing.digest
        number = self._store.find(authority, digest, complete=False)
        if number is None:
            number = self._insert(authority, digest, Account.of(owner), listing, root)
        return self._mark_complete(number, listing, root)

    async def _claim(self, account: Account, listing: Listing, digest: bytes) -> tuple[int, set[bytes]]:
        """Make room and add the content's rows. Returns its id, and the blobs that this authority has sent before."""
        authority = account.authority.uid
        usable = set()
        async with self._cache.lock:
            if (number := self._store.find(authority, digest, complete=False)) is None:
                await self._cache.evict(self._space.over_quota(account, listing.size_bytes))
                if account.authority.role == "agent":
                    await self._cache.trim(listing.size_bytes)
            async for blobs in blob_batches(listing):
                with self._store.transaction():
                    number = number or self._insert(authority, digest, account, listing)
                    self.touch(number)
                    for blob in blobs:
                        if self._store.add_blob(blob, authority, number):
                            usable.add(blob)
        assert number
        return number, usable

    async def _fetch_missing(
        self,
        number: int,
        account: Account,
        listing: Listing,
        pull: Pull,
        progress: Progress,
        usable: set[bytes],
    ) -> None:
        steps = self._blobs.find_missing(number, listing, usable)
        owed = self._space.owed
        is_quick = len(listing.entries) <= ROWS_AT_ONCE and not (usable or self._blobs.has_incoming(number))
        incoming = at_once(steps) if is_quick else await stepwise(steps)
        usable.clear()
        missing = incoming.missing_bytes
        progress(listing.size_bytes - missing)
        if not incoming.entries:
            return

        def came(size_bytes: int) -> None:
            owed[number] -= size_bytes
            progress(size_bytes)

        async with self._cache.lock:
            await self._cache.evict(self._space.over_disk(missing))
        owed[number] = missing
        try:
            async with self._large.hold(account.org if missing >= LARGE_BYTES else number):
                await fill(incoming, pull, came)
        finally:
            del owed[number]
        await stepwise(self._blobs.adopt(number, incoming))

    def _insert(
        self, authority: str, digest: bytes, account: Account, listing: Listing, root: str = ""
    ) -> int:
        usage = Usage(account.org.key, account.user, 0 if root else listing.size_bytes)
        number = self._store.insert(authority, digest, usage, listing, root)
        self._space.count(*usage)
        return number

    def _mark_complete(self, number: int, listing: Listing, root: str = "") -> Content:
        self._store.mark_complete(number, listing)
        self._loaded[number] = content = Content(number, listing, root)
        return content

    def _forget(self, number: int) -> None:
        self._loaded.pop(number, None)


def _weight(content: Content) -> int:
    return min(max(len(content.listing.entries), CACHED_ENTRIES // CACHED_LISTINGS), CACHED_ENTRIES)
