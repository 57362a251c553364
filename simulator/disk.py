"""A simulated machine's disk: real files that are never flushed, with an account of what would have been."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from lidc_agent.host.storage import Database, Storage


class SimStorage(Storage):
    def __init__(self, compact: bool = False) -> None:
        # Called with "write" before a commit, "written" after it, and "sync" before a file is flushed. It may raise.
        self.on_step: Callable[[str], None] = lambda step: None
        # Keeping what a power cut would leave of the database costs a copy of it, so it is done only on request.
        self.may_lose_power = False
        self._compact = compact
        self._flushed: set[tuple[int, int]] = set()
        self._named: dict[str, set[str]] = {}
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
        if self.may_lose_power and not synced and path not in self._as_synced:
            self._as_synced[path] = connection.serialize()
        changes = connection.total_changes
        yield
        if synced and connection.total_changes != changes:
            self._as_synced.pop(path, None)

    def sync_commits(self, path: Path) -> None:
        self._as_synced.pop(path, None)

    def free_bytes(self, path: Path) -> int:
        """Not that of the real disk, on which a run from a seed must not depend."""
        return 2**40

    def sync(self, path: Path | str) -> None:
        self.on_step("sync")
        if os.path.isdir(path):
            self._named[str(path)] = set(os.listdir(path))
        else:
            self._flushed.add(_mark(path))

    def lose_unflushed(self, folder: Path) -> None:
        """What a power cut does to the database, and to the files in that folder."""
        while self._as_synced:
            path, content = self._as_synced.popitem()
            path.write_bytes(content)
        for path in folder.iterdir():
            if path.name not in self._named.get(str(folder), ()):
                path.unlink()
            elif _mark(path) not in self._flushed:
                path.unlink()
                path.touch()


def _mark(path: Path | str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_ino, found.st_mtime_ns


class _WatchedDatabase(Database):
    def __init__(self, path: Path, storage: SimStorage) -> None:
        self._storage = storage
        super().__init__(path, "OFF")

    def execute(self, statement: str, *values: object) -> Any:
        if self._connection.in_transaction or statement.startswith(("SELECT", "PRAGMA", "BEGIN")):
            return super().execute(statement, *values)
        self._storage.on_step("write")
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
