"""A simulated machine's disk: real files that are never flushed, with an account of what would have been."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from lidc_agent.errors import Unwritable, WriteInDoubt
from lidc_agent.host.storage import Database, Storage
from simulator.durability import Durability

PLENTY_BYTES = 2**40


class SimStorage(Storage):
    def __init__(self, compact: bool = False) -> None:
        # Called with "write" before a commit, "written" after it, and "sync" before a file is flushed. It may raise.
        self.on_step: Callable[[str], None] = lambda step: None
        # Keeping account of what a power cut would leave is costly, so it is done only once this is set.
        self.files: Durability | None = None
        # Not that of the real disk, on which a run from a seed must not depend.
        self.room_bytes = PLENTY_BYTES
        # Asked at each synced commit. Once it says yes, the database takes no more writes until `mend`.
        self.fails_sync: Callable[[], bool] = lambda: False
        self._compact = compact
        # By database whose sync has failed: its content with that commit.
        self._in_doubt: dict[Path, bytes] = {}
        # By database that has unsynced commits: its content at the last synced one.
        self._as_synced: dict[Path, bytes] = {}

    def database(self, path: Path) -> Database:
        return (_CompactDatabase if self._compact else _WatchedDatabase)(path, self)

    @contextmanager
    def commit(self, path: Path, connection: sqlite3.Connection, synced: bool) -> Iterator[None]:
        """A synced commit flushes all earlier ones too, unless it changes nothing."""
        synced = synced and self.synchronous in (
            "FULL",
            "EXTRA",
        )  # In WAL mode, a lesser setting flushes no commit.
        if self.files and not synced and path not in self._as_synced:
            self._as_synced[path] = connection.serialize()
        changes = connection.total_changes
        yield
        if synced and connection.total_changes != changes:
            self._as_synced.pop(path, None)

    def may_fail_commit(self, path: Path, connection: sqlite3.Connection, is_synced: bool) -> None:
        if path in self._in_doubt:
            raise Unwritable("the disk has failed")
        if is_synced and self.fails_sync():
            self._in_doubt[path] = connection.serialize()
            raise WriteInDoubt("the disk has failed at a sync")

    def mend(self) -> None:
        """For a stopped agent. As with SQLite, its next run finds the commit whose sync failed."""
        self.fails_sync = lambda: False
        while self._in_doubt:
            path, content = self._in_doubt.popitem()
            path.write_bytes(content)
            self._as_synced.pop(path, None)

    def sync_commits(self, path: Path) -> None:
        self._as_synced.pop(path, None)

    def free_bytes(self, path: Path) -> int:
        return self.room_bytes

    def sync(self, path: Path | str) -> None:
        self.on_step("sync")
        if self.files:
            self.files.flush(path)

    def lose_unflushed(self) -> None:
        """What a power cut does to the database and to the files."""
        while self._as_synced:
            path, content = self._as_synced.popitem()
            path.write_bytes(content)
        if self.files:
            self.files.cut_power()


class _WatchedDatabase(Database):
    def __init__(self, path: Path, storage: SimStorage) -> None:
        self._storage = storage
        super().__init__(path, "OFF")

    def execute(self, statement: str, *values: object) -> Any:
        if self._connection.in_transaction or statement.startswith(("SELECT", "PRAGMA", "BEGIN")):
            return super().execute(statement, *values)
        self._storage.on_step("write")
        self._storage.may_fail_commit(self._path, self._connection, is_synced=False)
        with self._storage.commit(self._path, self._connection, synced=True):
            cursor = super().execute(statement, *values)
        self._storage.on_step("written")
        return cursor

    @contextmanager
    def transaction(self, synced: bool = True) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        with self._storage.commit(self._path, self._connection, synced), super().transaction(synced):
            yield
            self._storage.on_step("write")
            self._storage.may_fail_commit(self._path, self._connection, synced)
        self._storage.on_step("written")

    def _sync_log(self) -> None:
        if self._storage.synchronous == "FULL":
            self._storage.sync_commits(self._path)


class _CompactDatabase(_WatchedDatabase):
    """Stores each gossiped record as a handle to one copy, or a thousand agents would fill gigabytes with theirs."""

    _wires: ClassVar[dict[bytes, bytes]] = {}
    _handles: ClassVar[dict[bytes, bytes]] = {}

    def execute(self, statement: str, *values: object) -> Any:
        if statement.startswith("INSERT INTO records") and isinstance(wire := values[1], bytes):
            handle = self._handles.setdefault(wire, len(self._handles).to_bytes(6))
            self._wires[handle], values = wire, (values[0], handle)
        cursor = super().execute(statement, *values)
        if statement.startswith("SELECT wire FROM records"):
            cursor.row_factory = lambda _, row: (self._wires[row[0]],)
        return cursor
