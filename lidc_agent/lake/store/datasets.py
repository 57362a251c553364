"""The tables of named datasets: their versions, who may read them, and which jobs still need them."""

from collections.abc import Iterable
from dataclasses import dataclass

from lidc_agent.host.storage import Database
from lidc_agent.lake.store.contents import ContentStore
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.data import JOBS, PARTIAL, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Access, Described
from lidc_agent.trust.signed import unverified


@dataclass(frozen=True)
class Version:
    signed: bytes
    manifest: Manifest
    content: int
    access: Access


class DatasetStore:
    """Only a dataset that can expire has a `used_at`: a job's results or uploads, unless they are pinned."""

    def __init__(self, database: Database, contents: ContentStore) -> None:
        self.transaction = database.transaction
        self._execute = database.execute
        self._value = database.value
        self._contents = contents

    def version(self, path: str, number: int | None) -> Version | None:
        row = self._execute(
            "SELECT manifest, content, access FROM versions JOIN datasets USING (path) WHERE path = ? "
            "AND version = coalesce(?, version) AND content IS NOT NULL ORDER BY version DESC LIMIT 1",
            path,
            number,
        ).fetchone()
        return Version(row[0], unverified(row[0], Manifest), row[1], decode(row[2], Access)) if row else None

    def owned_by(self, owner: Principal, after: str, limit: int) -> list[Described]:
        rows = self._execute(
            "SELECT manifest, access, root, max(version) FROM datasets JOIN versions USING (path) "
            "JOIN contents ON id = content WHERE owner = ? AND path > ? GROUP BY path ORDER BY path LIMIT ?",
            owner.uid,
            after,
            limit,
        )
        return [
            Described(unverified(wire, Manifest), decode(access, Access), root)
            for wire, access, root, _ in rows
        ]

    def owner_uid(self, path: str) -> str | None:
        uid: str | None = self._value("SELECT owner FROM datasets WHERE path = ?", path)
        return uid

    def has_any_under(self, path: str) -> bool:
        # '0' is the character after '/'.
        return bool(self._value("SELECT 1 FROM datasets WHERE path > ?1 || '/' AND path < ?1 || '0'", path))

    def last_number(self, path: str) -> int:
        return int(self._value("SELECT max(version) FROM versions WHERE path = ?", path) or 0)

    def save_version(self, manifest: Manifest, signed: bytes, content: int, replaces: int | None) -> None:
        """`replaces` is the content that this version had until now, if it existed."""
        self._execute(
            "REPLACE INTO versions VALUES (?, ?, ?, ?)", manifest.path, manifest.version, signed, content
        )
        self._contents.add_references(content, 1)
        if replaces:
            self._contents.add_references(replaces, -1)

    def save_access(self, path: str, owner: Principal, access: Access, used_at: float | None) -> None:
        self._execute("REPLACE INTO datasets VALUES (?, ?, ?, ?)", path, owner.uid, encode(access), used_at)

    def remove(self, path: str, keep_number: bool) -> list[int]:
        """Returns its contents. With `keep_number`, an empty row stays so that no version number is used again."""
        with self.transaction():
            rows = self._execute(
                "DELETE FROM versions WHERE path = ? RETURNING version, content", path
            ).fetchall()
            self._execute("DELETE FROM datasets WHERE path = ?", path)
            if keep_number:
                self._execute(
                    "INSERT INTO versions VALUES (?, ?, x'', NULL)", path, max(row[0] for row in rows)
                )
            contents = [content for _, content in rows if content]
            for content in contents:
                self._contents.add_references(content, -1)
        return contents

    def need(self, job: str, path: str) -> None:
        self._execute("INSERT OR IGNORE INTO needs VALUES (?, ?)", job, path)

    def needed_by(self, path: str) -> str | None:
        job: str | None = self._value("SELECT job FROM needs WHERE path = ?", path)
        return job

    def hold(self, job: str, content: int) -> None:
        with self.transaction():
            if self._execute("INSERT OR IGNORE INTO holds VALUES (?, ?)", job, content).rowcount:
                self._contents.add_references(content, 1)

    def release(self, job: str, now: float) -> None:
        for (path,) in self._execute("DELETE FROM needs WHERE job = ? RETURNING path", job).fetchall():
            self._execute("UPDATE datasets SET used_at = ? WHERE path = ? AND used_at IS NOT NULL", now, path)
        for (content,) in self._execute("DELETE FROM holds WHERE job = ? RETURNING content", job).fetchall():
            self._contents.add_references(content, -1)

    def unused_since(self, time: float) -> list[str]:
        return [path for (path,) in self._execute("SELECT path FROM datasets WHERE used_at < ?", time)]

    def partial_outputs(self) -> list[tuple[Manifest, float]]:
        """What failed jobs left, unless it is pinned, each with its last use. The newest come first."""
        rows = self._execute(
            "SELECT manifest, used_at FROM datasets JOIN versions USING (path) "
            "WHERE path GLOB ? AND used_at IS NOT NULL ORDER BY used_at DESC",
            f"{JOBS}/*{PARTIAL}",
        )
        return [(unverified(wire, Manifest), used_at) for wire, used_at in rows]

    def is_unused_since(self, path: str, time: float) -> bool:
        return bool(self._value("SELECT 1 FROM datasets WHERE path = ? AND used_at < ?", path, time))

    def unpinned_results_using(self, blobs: Iterable[bytes]) -> list[str]:
        uses = "SELECT content FROM blob_uses WHERE blob = ?"
        contents = {content for blob in blobs for (content,) in self._execute(uses, blob)}
        query = (
            "SELECT DISTINCT path FROM versions JOIN datasets USING (path) WHERE path GLOB ? "
            "AND used_at IS NOT NULL AND content IN (SELECT value FROM json_each(?))"
        )
        return [path for (path,) in self._execute(query, f"{JOBS}/*", str(sorted(contents)))]
