"""The tables of stored contents: their listings, the blobs that they use, and how many references keep each."""

from collections.abc import Iterable
from typing import NamedTuple

from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import Listing
from lidc_agent.protocol.identity import Principal


class Usage(NamedTuple):
    """Bytes that count against the quota of an org, given by its key, and of one of its users."""

    org: str
    user: str
    size_bytes: int


class ContentStore:
    """The column `keepers` is the reference count. A content with no references is a cached copy."""

    def __init__(self, database: Database, host: Host) -> None:
        self.transaction = database.transaction
        self._execute = database.execute
        self._value = database.value
        self._host = host

    def find(self, authority: str, digest: bytes, complete: bool) -> int | None:
        query = "SELECT id FROM contents WHERE authority = ? AND digest = ? AND whole >= ?"
        found: int | None = self._value(query, authority, digest, complete)
        return found

    def has_copies_of(self, origin: Principal) -> bool:
        return bool(self._value("SELECT 1 FROM contents WHERE authority = ?", origin.uid))

    def is_reserved(self, number: int) -> bool:
        return bool(
            self._value("SELECT 1 FROM contents WHERE id = ? AND whole AND length(digest) = 16", number)
        )

    def listing(self, number: int) -> tuple[bytes, str] | None:
        """The encoded listing, and the folder if the content is published in place."""
        query = "SELECT body, root FROM listings JOIN contents ON id = content WHERE id = ?"
        row: tuple[bytes, str] | None = self._execute(query, number).fetchone()
        return row

    def usage(self) -> list[Usage]:
        query = "SELECT org, user, sum(size) FROM contents GROUP BY org, user"
        return [Usage(*row) for row in self._execute(query)]

    def insert(self, authority: str, digest: bytes, usage: Usage, listing: Listing, root: str) -> int:
        row = authority, digest, *usage, root, bool(root), self._host.now()
        with self.transaction():
            added = self._execute("INSERT INTO contents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0, ?)", *row)
            self._execute("INSERT INTO listings VALUES (?, ?)", added.lastrowid, encode(listing))
        assert added.lastrowid
        return added.lastrowid

    def mark_complete(self, number: int, listing: Listing) -> None:
        """If the same files have come again with other modification times, the new times replace the old."""
        with self.transaction():
            self._execute("UPDATE contents SET whole = 1 WHERE id = ? AND NOT whole", number)
            update = "UPDATE listings SET body = ?1 WHERE content = ?2 AND body != ?1"
            self._execute(update, encode(listing), number)

    def mark_incomplete(self, number: int) -> None:
        self._execute("UPDATE contents SET whole = 0 WHERE id = ?", number)

    def touch(self, number: int) -> None:
        """Record a use. It is accurate to the minute, so that most uses need no write."""
        update = "UPDATE contents SET used_at = ?1 WHERE id = ?2 AND used_at < ?1 - 60"
        self._execute(update, self._host.now(), number)

    def add_references(self, number: int, count: int) -> None:
        self._execute("UPDATE contents SET keepers = keepers + ? WHERE id = ?", count, number)

    def charge(self, number: int, org: str, user: str) -> None:
        self._execute("UPDATE contents SET org = ?, user = ? WHERE id = ?", org, user, number)

    def delete(self, number: int) -> None:
        with self.transaction():
            self._execute("DELETE FROM contents WHERE id = ?", number)
            self._execute("DELETE FROM listings WHERE content = ?", number)

    def cached_usage(self, number: int) -> Usage | None:
        """None unless the content is a cached copy."""
        query = "SELECT org, user, size FROM contents WHERE id = ? AND NOT keepers"
        row = self._execute(query, number).fetchone()
        return Usage(*row) if row else None

    def cached(self, org: str | None, user: str | None) -> list[tuple[int, int]]:
        """The id and size of each cached copy, least recently used first."""
        return self._execute(
            "SELECT id, size FROM contents WHERE NOT keepers AND org = coalesce(?, org) "
            "AND user = coalesce(?, user) ORDER BY used_at",
            org,
            user,
        ).fetchall()

    def cached_bytes(self) -> int:
        return int(self._value("SELECT total(size) FROM contents WHERE NOT keepers"))

    def unused_for(self, duration_s: float) -> list[int]:
        query = "SELECT id FROM contents WHERE NOT keepers AND used_at < ?"
        return [number for (number,) in self._execute(query, self._host.now() - duration_s)]

    def add_blob(self, blob: bytes, authority: str, number: int) -> bool:
        """Returns whether a complete content under the same authority has the blob already."""
        is_known = self._value(
            "SELECT 1 FROM blob_uses JOIN contents ON id = content "
            "WHERE blob = ? AND blob_uses.authority = ? AND whole LIMIT 1",
            blob,
            authority,
        )
        self._execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?, ?)", blob, authority, number)
        return bool(is_known)

    def used_only_by(self, number: int, blobs: Iterable[bytes]) -> list[bytes]:
        others = "SELECT 1 FROM blob_uses WHERE blob = ? AND content != ?"
        return [blob for blob in blobs if not self._value(others, blob, number)]

    def remove_blobs(self, number: int, blobs: Iterable[bytes]) -> None:
        authority = self._value("SELECT authority FROM contents WHERE id = ?", number)
        delete = "DELETE FROM blob_uses WHERE blob = ? AND authority = ? AND content = ?"
        with self.transaction():
            for blob in blobs:
                self._execute(delete, blob, authority, number)
