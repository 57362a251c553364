"""What this lake holds, by content: our users' datasets, cached copies of others', and transfers that broke off.

A content's row is written before its first byte, and is `whole` after its last, so a crash leaves nothing that is not
accounted for. One that nothing keeps is a cached copy, and goes when room is needed, the least recently used first.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from errno import EDQUOT, ENOSPC
from pathlib import Path

from lidc_agent.errors import LidcError, NoRoom
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import KeyedLocks
from lidc_agent.lake import files
from lidc_agent.lake.blobs import Blobs, blob_of
from lidc_agent.lake.partial import Pull, fill
from lidc_agent.lake.space import Account, Excess, Space
from lidc_agent.lake.steps import Progress, at_once, stepwise, unseen
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import Entry, Listing
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc import payloads
from lidc_agent.rpc.transfers import Reader

UNUSED_FOR_S = 7 * 86400
# Each large transfer holds some MiB in memory.
LARGE_BYTES, LARGE_AT_ONCE_PER_ORG = 2**20, 4
REMEMBERED_ENTRIES = 120_000
_ROWS_AT_ONCE = 2000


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
    def __init__(self, blobs: Blobs, space: Space, database: Database, me: Principal, host: Host) -> None:
        self._blobs = blobs
        self._space = space
        self._database = database
        self._me = me
        self._host = host
        # Held while blobs are claimed or deleted, so that none is deleted as another content comes to use it.
        self._changing = asyncio.Lock()
        self._receiving, self._large = KeyedLocks(), KeyedLocks(LARGE_AT_ONCE_PER_ORG)
        self._in_use: Counter[int] = Counter()
        self._loaded: OrderedDict[int, Content] = OrderedDict()
        for row in database.execute("SELECT org, user, sum(size) FROM contents GROUP BY org, user"):
            space.count(*row)

    def find(self, authority: Principal, digest: bytes) -> int | None:
        found: int | None = self._database.value(
            "SELECT id FROM contents WHERE authority = ? AND digest = ? AND whole", authority.uid, digest
        )
        return found

    def has_copies_of(self, origin: Principal) -> bool:
        return bool(self._database.value("SELECT 1 FROM contents WHERE authority = ?", origin.uid))

    async def load(self, number: int) -> Content:
        if number not in self._loaded:
            query = "SELECT body, root FROM listings JOIN contents ON id = content WHERE id = ?"
            if not (row := self._database.execute(query, number).fetchone()):
                raise LidcError(f"it has just been removed from the lake of {self._me}")
            return self._remember(Content(number, await payloads.read(row[0], Listing), row[1]))
        self._loaded.move_to_end(number)
        return self._loaded[number]

    def source(self, content: Content) -> files.Source:
        return files.by_path(files.beneath(content.root)) if content.root else self._blobs.open

    def reader(self, content: Content) -> Reader:
        return files.reader(content.listing, self.source(content))

    def path(self, content: Content) -> Path:
        """Of a single file that is not in place."""
        return Path(self._blobs.path(content.listing.entries[0]))

    async def stage(self, content: Content, target: Path, link: bool, verify: bool) -> None:
        """Raises Damaged. Files in place can change at any time, so they are always copied and checked."""
        link, verify = link and not content.root, verify or bool(content.root)
        with self.using(content.id):
            await stepwise(self._blobs.stage(content.listing, self.source(content), target, link, verify))

    async def damaged_files(self, content: Content, afresh: bool) -> list[Entry]:
        """Of a content that is not in place. Unless `afresh`, large files that look untouched are not read again."""
        with self.using(content.id):
            return await stepwise(self._blobs.damaged(content.listing, afresh))

    @contextmanager
    def using(self, number: int) -> Iterator[None]:
        self._in_use[number] += 1
        try:
            yield
        finally:
            self._in_use[number] -= 1
            if not self._in_use[number]:
                del self._in_use[number]

    def touch(self, number: int) -> None:
        """To the minute, which spares most uses a write."""
        now = self._host.now()
        self._database.execute(
            "UPDATE contents SET used_at = ?1 WHERE id = ?2 AND used_at < ?1 - 60", now, number
        )

    def keep(self, number: int, by: int = 1) -> None:
        self._database.execute("UPDATE contents SET keepers = keepers + ? WHERE id = ?", by, number)

    async def receive(
        self, account: Account, listing: Listing, pull: Pull, progress: Progress = unseen, reuse: bool = True
    ) -> Content:
        """Fetch what is missing or damaged. Without `reuse`, the sender must show that it has every byte."""
        digest = listing.digest
        async with self._receiving.hold((account.authority, digest)):
            number, usable = await self._claim(account, listing, digest)
            try:
                with self.using(number):
                    await self._complete(number, account, listing, pull, progress, usable if reuse else set())
            except OSError as error:
                await self.discard([number])
                kind = NoRoom if error.errno in (ENOSPC, EDQUOT) else LidcError
                raise kind(f"the lake of {self._me} cannot store it: {error.strerror}") from None
            return self._mark_whole(number, listing)

    async def compose(self, account: Account, listing: Listing) -> Content:
        """From the files of stored contents that the account may read, and that the caller is `using`. Reads none."""
        digest = listing.digest
        async with self._receiving.hold((account.authority, digest)):
            number, _ = await self._claim(account, listing, digest)
            return self._mark_whole(number, listing)

    def in_place(self, owner: Principal, listing: Listing, root: str) -> Content:
        authority, digest = f"{owner.uid}:{root}", listing.digest
        number = self._number(authority, digest) or self._insert(
            authority, digest, Account.of(owner), listing, root
        )
        return self._mark_whole(number, listing, root)

    async def charge(self, number: int, account: Account) -> None:
        """A copy that a user pins is theirs to answer for, whoever's job brought it."""
        query = "SELECT org, user, size FROM contents WHERE id = ? AND NOT keepers"
        with self.using(number):
            async with self._changing:
                if not (row := self._database.execute(query, number).fetchone()):
                    return
                org, user, size = row
                self._space.count(org, user, -size)
                try:
                    await self._evict(self._space.over_quota(account, size))
                    self._database.execute(
                        "UPDATE contents SET org = ?, user = ? WHERE id = ?",
                        account.org.key,
                        account.user,
                        number,
                    )
                    org, user = account.org.key, account.user
                finally:
                    self._space.count(org, user, size)

    def check_room(self, account: Account, size_bytes: int) -> None:
        """Whether it could be had by dropping copies, once those that are in use no longer are."""
        for excess in (self._space.over_quota(account, size_bytes), self._space.over_disk(size_bytes)):
            if excess and sum(size for _, size in self._copies(excess)) < excess.size_bytes:
                raise NoRoom(excess.message)

    async def discard(self, numbers: Iterable[int]) -> None:
        """Delete those that nothing keeps or uses."""
        async with self._changing:
            for number in numbers:
                await self._delete(number)

    async def make_room(self) -> None:
        """Drop cached copies while the disk is short of room."""
        async with self._changing:
            excess = self._space.over_disk(0)
            await self._evict(excess and replace(excess, message=""))

    async def tidy(self) -> None:
        old = "SELECT id FROM contents WHERE NOT keepers AND used_at < ?"
        await self.discard([row[0] for row in self._database.execute(old, self._host.now() - UNUSED_FOR_S)])
        async with self._changing:
            await self._trim(0)
            with suppress(NoRoom):
                await self._evict(self._space.over_disk(0))

    async def _claim(self, account: Account, listing: Listing, digest: bytes) -> tuple[int, set[bytes]]:
        """Also returns the blobs that have come before under that authority."""
        authority, execute, usable = account.authority.uid, self._database.execute, set()
        came = (
            "SELECT 1 FROM blob_uses JOIN contents ON id = content "
            "WHERE blob = ? AND blob_uses.authority = ? AND whole LIMIT 1"
        )
        async with self._changing:
            if (number := self._number(authority, digest)) is None:
                await self._evict(self._space.over_quota(account, listing.size_bytes))
                if account.authority.role == "agent":
                    await self._trim(listing.size_bytes)
            async for blobs in _batches(listing):
                with self._database.transaction():
                    number = number or self._insert(authority, digest, account, listing)
                    self.touch(number)
                    for blob in blobs:
                        if self._database.value(came, blob, authority):
                            usable.add(blob)
                        execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?, ?)", blob, authority, number)
        assert number
        return number, usable

    async def _complete(
        self,
        number: int,
        account: Account,
        listing: Listing,
        pull: Pull,
        progress: Progress,
        usable: set[bytes],
    ) -> None:
        steps, owed = self._blobs.find_missing(number, listing, usable), self._space.owed
        is_quick = len(listing.entries) <= _ROWS_AT_ONCE and not (usable or self._blobs.has_incoming(number))
        incoming = at_once(steps) if is_quick else await stepwise(steps)
        usable.clear()
        progress(listing.size_bytes - (missing := incoming.missing_bytes))
        if not incoming.entries:
            return

        def came(size_bytes: int) -> None:
            owed[number] -= size_bytes
            progress(size_bytes)

        async with self._changing:
            await self._evict(self._space.over_disk(missing))
        owed[number] = missing
        try:
            async with self._large.hold(account.org if missing >= LARGE_BYTES else number):
                await fill(incoming, pull, came)
        finally:
            del owed[number]
        await stepwise(self._blobs.adopt(number, incoming))

    def _number(self, authority: str, digest: bytes) -> int | None:
        found: int | None = self._database.value(
            "SELECT id FROM contents WHERE authority = ? AND digest = ?", authority, digest
        )
        return found

    def _insert(
        self, authority: str, digest: bytes, account: Account, listing: Listing, root: str = ""
    ) -> int:
        size, key = 0 if root else listing.size_bytes, account.org.key
        row = authority, digest, key, account.user, size, root, bool(root), self._host.now()
        with self._database.transaction():
            number = self._database.execute(
                "INSERT INTO contents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0, ?)", *row
            ).lastrowid
            self._database.execute("INSERT INTO listings VALUES (?, ?)", number, encode(listing))
        self._space.count(key, account.user, size)
        assert number
        return number

    def _mark_whole(self, number: int, listing: Listing, root: str = "") -> Content:
        """When the same files come again with other modification times, the latest times are kept."""
        with self._database.transaction():
            self._database.execute("UPDATE contents SET whole = 1 WHERE id = ? AND NOT whole", number)
            self._database.execute(
                "UPDATE listings SET body = ?1 WHERE content = ?2 AND body != ?1", encode(listing), number
            )
        return self._remember(Content(number, listing, root))

    def _remember(self, content: Content) -> Content:
        self._loaded[content.id] = content
        while len(self._loaded) > 64 or (
            len(self._loaded) > 1
            and sum(len(c.listing.entries) for c in self._loaded.values()) > REMEMBERED_ENTRIES
        ):
            self._loaded.popitem(last=False)
        return content

    def _copies(self, excess: Excess) -> list[tuple[int, int]]:
        return self._database.execute(
            "SELECT id, size FROM contents WHERE NOT keepers AND org = coalesce(?, org) "
            "AND user = coalesce(?, user) ORDER BY used_at",
            excess.org,
            excess.user,
        ).fetchall()

    async def _trim(self, adding_bytes: int) -> None:
        """The cache's size is a target: an input that a job needs is fetched even if it alone is larger."""
        if self._space.stored_bytes + adding_bytes <= self._space.cache_bytes:
            return
        cached = self._database.value("SELECT total(size) FROM contents WHERE NOT keepers")
        if (over := cached + adding_bytes - self._space.cache_bytes) > 0:
            await self._evict(Excess(over, None, None, ""))

    async def _evict(self, excess: Excess | None) -> None:
        """Drops nothing in vain, unless the excess has no message to refuse with."""
        if excess is None:
            return
        copies, left = [row for row in self._copies(excess) if row[0] not in self._in_use], excess.size_bytes
        if excess.message and sum(size for _, size in copies) < left:
            raise NoRoom(excess.message)
        for number, size in copies:
            if left <= 0:
                break
            await self._delete(number)
            left -= size

    async def _delete(self, number: int) -> None:
        execute = self._database.execute
        query = "SELECT authority, org, user, size FROM contents WHERE id = ? AND NOT keepers"
        if number in self._in_use or not (row := execute(query, number).fetchone()):
            return
        execute("UPDATE contents SET whole = 0 WHERE id = ?", number)
        content = await self.load(number)
        others = "SELECT 1 FROM blob_uses WHERE blob = ? AND content != ?"
        async for blobs in _batches(Listing(True) if content.root else content.listing):
            await stepwise(
                self._blobs.delete([blob for blob in blobs if not self._database.value(others, blob, number)])
            )
            with self._database.transaction():
                for blob in blobs:
                    execute(
                        "DELETE FROM blob_uses WHERE blob = ? AND authority = ? AND content = ?",
                        blob,
                        row[0],
                        number,
                    )
        await asyncio.to_thread(self._blobs.drop_incoming, number)
        with self._database.transaction():
            execute("DELETE FROM contents WHERE id = ?", number)
            execute("DELETE FROM listings WHERE content = ?", number)
        self._space.count(row[1], row[2], -row[3])
        self._loaded.pop(number, None)


async def _batches(listing: Listing) -> AsyncIterator[list[bytes]]:
    """At least one. Other tasks run in between."""
    for start in range(0, len(listing.entries) or 1, _ROWS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        yield [blob_of(entry) for entry in listing.entries[start : start + _ROWS_AT_ONCE]]
