"""Writes that survive a crash: whole files, and the agent's database."""

import logging
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lidc_agent.errors import LidcError, Unwritable, WriteInDoubt
from lidc_agent.host.database_check import DamagedDatabase, as_damage
from lidc_agent.host.formats import steps_after
from lidc_agent.host.schema import MIGRATIONS
from lidc_agent.host.signal import Signal

log = logging.getLogger(__name__)

_FEWEST_FREE_FILES = 100
_PAGES_FREED_AT_ONCE = 256
_BUSY_S = 10


class _Cursor(sqlite3.Cursor):
    """SQLite reads rows as they are asked for, so it may come upon damage long after `execute` has returned."""

    failure: Callable[[sqlite3.DatabaseError], Exception]

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except sqlite3.DatabaseError as error:
            raise self.failure(error) from None

    def fetchone(self) -> Any:
        return next(self, None)

    def fetchall(self) -> list[Any]:
        try:
            return super().fetchall()
        except sqlite3.DatabaseError as error:
            raise self.failure(error) from None


class Database:
    """SQLite in WAL mode. A statement outside `transaction` commits by itself."""

    def __init__(self, path: Path, synchronous: str) -> None:
        self.damaged: Signal[DamagedDatabase] = Signal()
        self._path = path
        self._damage: DamagedDatabase | None = None
        self._warned_at = -math.inf
        self._synchronous = synchronous
        self._is_synced = True
        # At a start too, since the last run may have left such commits.
        self._may_have_unsynced = True
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, timeout=_BUSY_S)
            if not self.value("PRAGMA page_count"):
                self.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self._turn_on_wal()
            self.execute(f"PRAGMA synchronous = {synchronous}")
            if self.value("PRAGMA user_version") != len(MIGRATIONS):
                with self.transaction():
                    self._migrate(path)
        except DamagedDatabase:
            raise
        except (sqlite3.DatabaseError, Unwritable) as error:
            raise LidcError(f"cannot open the agent's database {path}: {error}") from None

    def _turn_on_wal(self) -> None:
        """If two programs open a new database together, SQLite refuses one of them here without waiting."""
        deadline = time.monotonic() + _BUSY_S
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._failure(error) from None
                time.sleep(0.01)
            else:
                return

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        if self._damage:
            raise self._damage.with_traceback(None)
        try:
            cursor = self._connection.cursor(_Cursor)
            cursor.failure = self._failure
            return cursor.execute(statement, values)
        except sqlite3.DatabaseError as error:
            raise self._failure(error) from None

    def value(self, statement: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        row = self.execute(statement, *values).fetchone()
        return row[0] if row else None

    @contextmanager
    def transaction(self, synced: bool = True) -> Iterator[None]:
        """Nests, and then the outer one decides on `synced`. Never await inside: other tasks would join it.

        A commit that is not `synced` survives a crash of the agent. A power cut may lose it, until the next synced one.
        """
        if self._connection.in_transaction:
            yield
            return
        self._set_synced(synced)
        self._may_have_unsynced |= not synced
        try:
            self.execute("BEGIN IMMEDIATE")
            with self._connection:
                yield
        except sqlite3.DatabaseError as error:
            raise self._failure(error) from None
        finally:
            self._set_synced(True)

    def sync(self) -> None:
        """Make the commits so far survive a power cut, also those that were not `synced`."""
        if self._may_have_unsynced:
            self._sync_log()
            self._may_have_unsynced = False

    def _sync_log(self) -> None:
        """SQLite keeps no lock on its write-ahead log, so closing our descriptor releases none."""
        if self._synchronous == "FULL":
            try:
                _sync(f"{self._path}-wal")
            except OSError as error:
                raise _unwritable(error) from None

    def _set_synced(self, synced: bool) -> None:
        if synced != self._is_synced and self._synchronous == "FULL":
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
        self._is_synced = synced

    def counter(self, name: str) -> int:
        return int(self.value("SELECT value FROM counters WHERE name = ?", name) or 0)

    def set_counter(self, name: str, value: int) -> None:
        self.execute("REPLACE INTO counters VALUES (?, ?)", name, value)

    def make_shrinkable(self) -> None:
        """Rewrite a database that 0.1.0 made, whose file cannot shrink. That is slow, so do it before serving."""
        if not self.value("PRAGMA auto_vacuum"):
            log.info("rewriting %s once, so that it can give back disk space", self._path)
            try:
                self.execute("PRAGMA auto_vacuum = INCREMENTAL")
                self.execute("VACUUM")
                self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            except Unwritable as error:
                log.warning("%s will reuse its free space, but not shrink: %s", self._path, error)

    def shrink(self) -> Iterator[None]:
        """Give the file's free pages back to the disk. Yields after each small step."""
        while self.value("PRAGMA auto_vacuum") and (free := self.value("PRAGMA freelist_count")):
            with self.transaction(synced=False):
                # Python's sqlite3 runs only the first step of this pragma, which frees one page.
                for _ in range(min(free, _PAGES_FREED_AT_ONCE)):
                    self.execute("PRAGMA incremental_vacuum(1)").close()
            yield
        self.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def close(self) -> None:
        self._connection.close()

    def give_up(self, damage: DamagedDatabase) -> None:
        """Refuse every further statement, so that nothing is decided from damaged records or written among them."""
        if not self._damage:
            self._damage = damage
            self.damaged.emit(damage)

    def _failure(self, error: sqlite3.DatabaseError) -> Exception:
        if damage := as_damage(error, self._path):
            self.give_up(damage)
            return damage
        if not isinstance(error, sqlite3.OperationalError):
            return error
        if isinstance(found := _explained(error), Unwritable) and time.monotonic() - self._warned_at > 60:
            self._warned_at = time.monotonic()
            log.warning("%s", found)
        return found

    def _migrate(self, path: Path) -> None:
        for number, step in steps_after(self.value("PRAGMA user_version"), MIGRATIONS, path):
            for statement in step.split(";"):
                self.execute(statement)
            self.execute(f"PRAGMA user_version = {number}")


def _explained(error: sqlite3.OperationalError) -> Exception:
    if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
        return Unwritable("the disk that holds the agent's state is full; its admin must make room")
    kind = error.sqlite_errorcode & 0xFF
    # A failed write leaves no whole commit in the log. Any other I/O error may have come after the last write.
    if kind == sqlite3.SQLITE_IOERR and error.sqlite_errorcode != sqlite3.SQLITE_IOERR_WRITE:
        return WriteInDoubt(str(_unwritable(error)))
    if kind in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_READONLY):
        return _unwritable(error)
    return error


def _unwritable(cause: Exception) -> Unwritable:
    return Unwritable(f"the agent's state cannot be written ({cause}); its admin must look at its disk")


def _sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Storage:
    synchronous = "FULL"

    def database(self, path: Path) -> Database:
        return Database(path, self.synchronous)

    def free_bytes(self, path: Path) -> int:
        """The room on the disk of `path`. There is none if that disk can hold hardly any more files, or is gone."""
        try:
            found = os.statvfs(path)
        except OSError:
            return 0
        is_out_of_files = found.f_files > 0 and found.f_favail < _FEWEST_FREE_FILES
        return 0 if is_out_of_files else found.f_bavail * found.f_frsize

    def sync(self, path: Path | str) -> None:
        """Flush a file, or a folder's list of names, to the disk."""
        _sync(path)

    def write(self, path: Path, content: bytes, mode: int = 0o600) -> None:
        """Replace a file whole. It is never readable beyond `mode`, even for an instant."""
        import tempfile  # With all that it imports, too slow for a command that only reads.

        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
        temporary = Path(name)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            temporary.chmod(mode)
            self.sync(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        self.sync(path.parent)
