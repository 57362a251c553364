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

from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.host.database_check import DamagedDatabase, as_damage
from lidc_agent.host.formats import steps_after

log = logging.getLogger(__name__)

_FEWEST_FREE_FILES = 100

# A released step is never edited.
MIGRATIONS = (
    """
    CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
    CREATE TABLE invitations (digest BLOB PRIMARY KEY, body BLOB NOT NULL, used_by BLOB);
    CREATE TABLE tokens (
        digest BLOB PRIMARY KEY, id TEXT NOT NULL, user TEXT NOT NULL, expires_at REAL NOT NULL, body BLOB NOT NULL);
    CREATE TABLE chains (key_name BLOB PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE records (key TEXT PRIMARY KEY, wire BLOB NOT NULL);
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        settled INTEGER NOT NULL, state TEXT NOT NULL, turn INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX jobs_by_state ON jobs (state, owner, number);
    CREATE INDEX jobs_by_owner ON jobs (owner, number);
    CREATE INDEX jobs_by_turn ON jobs (turn);
    CREATE INDEX jobs_unsettled ON jobs (number) WHERE NOT settled;
    CREATE TABLE copies (
        id TEXT NOT NULL UNIQUE, home TEXT NOT NULL, lacks_inputs INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX copies_by_home ON copies (home, lacks_inputs);
    CREATE TABLE attempts (
        home TEXT NOT NULL, job TEXT NOT NULL, attempt INTEGER NOT NULL,
        settled INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (job, home, attempt));
    CREATE INDEX attempts_unsettled ON attempts (job) WHERE NOT settled;
    CREATE TABLE batches (id TEXT PRIMARY KEY, owner TEXT NOT NULL, body BLOB NOT NULL);
    CREATE TABLE samples (
        batch TEXT NOT NULL, name TEXT NOT NULL, place INTEGER NOT NULL, job TEXT, mark BLOB, state TEXT,
        turn INTEGER NOT NULL, PRIMARY KEY (batch, name));
    CREATE INDEX samples_by_turn ON samples (batch, turn);
    CREATE INDEX samples_by_state ON samples (batch, state);
    CREATE TABLE results (
        key BLOB NOT NULL, owner TEXT NOT NULL, maker TEXT NOT NULL, job TEXT NOT NULL,
        PRIMARY KEY (key, owner, maker));
    CREATE TABLE runs (number INTEGER PRIMARY KEY, app TEXT NOT NULL, body BLOB NOT NULL);
    CREATE INDEX runs_by_app ON runs (app, number);
    CREATE TABLE rates (cluster TEXT PRIMARY KEY, bytes_per_s REAL NOT NULL);
    CREATE TABLE contents (
        id INTEGER PRIMARY KEY AUTOINCREMENT, authority TEXT NOT NULL, digest BLOB NOT NULL,
        org TEXT NOT NULL, user TEXT NOT NULL, size INTEGER NOT NULL, root TEXT NOT NULL,
        whole INTEGER NOT NULL, keepers INTEGER NOT NULL, used_at REAL NOT NULL, UNIQUE (authority, digest));
    CREATE INDEX contents_unkept ON contents (used_at) WHERE NOT keepers;
    CREATE TABLE listings (content INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE blob_uses (
        blob BLOB NOT NULL, authority TEXT NOT NULL, content INTEGER NOT NULL,
        PRIMARY KEY (blob, authority, content)) WITHOUT ROWID;
    CREATE TABLE datasets (path TEXT PRIMARY KEY, owner TEXT NOT NULL, access BLOB NOT NULL, used_at REAL);
    CREATE INDEX datasets_by_owner ON datasets (owner, path);
    CREATE INDEX datasets_expiring ON datasets (used_at) WHERE used_at IS NOT NULL;
    CREATE TABLE versions (
        path TEXT NOT NULL, version INTEGER NOT NULL, manifest BLOB NOT NULL, content INTEGER,
        PRIMARY KEY (path, version));
    CREATE TABLE needs (job TEXT NOT NULL, path TEXT NOT NULL, PRIMARY KEY (job, path));
    CREATE INDEX needs_by_path ON needs (path);
    CREATE TABLE holds (job TEXT NOT NULL, content INTEGER NOT NULL, PRIMARY KEY (job, content));
    CREATE TABLE permits (
        user TEXT NOT NULL, name TEXT NOT NULL, wire BLOB NOT NULL, until REAL NOT NULL, PRIMARY KEY (user, name));
    CREATE TABLE pinned_copies (
        user TEXT NOT NULL, name TEXT NOT NULL, manifest BLOB NOT NULL, content INTEGER NOT NULL,
        PRIMARY KEY (user, name));
    CREATE TABLE holders (
        keeper TEXT NOT NULL, digest BLOB NOT NULL, cluster BLOB NOT NULL, seen_at REAL NOT NULL,
        PRIMARY KEY (keeper, digest, cluster));
    CREATE TABLE usage (
        direction TEXT NOT NULL, job TEXT NOT NULL, attempt INTEGER NOT NULL,
        key TEXT NOT NULL, org TEXT NOT NULL, cluster TEXT NOT NULL, user TEXT NOT NULL, app TEXT NOT NULL,
        ended_at REAL NOT NULL, cpu_s REAL NOT NULL, memory_mib_s REAL NOT NULL, gpu_s REAL NOT NULL,
        PRIMARY KEY (job, attempt, direction, key));
    CREATE INDEX usage_by_org ON usage (direction, key, ended_at);
    CREATE TABLE audit (
        number INTEGER PRIMARY KEY, at REAL NOT NULL, event TEXT NOT NULL, subject TEXT NOT NULL,
        detail TEXT NOT NULL, times INTEGER NOT NULL);
    CREATE INDEX audit_by_event ON audit (event, number);
    CREATE INDEX audit_refusals ON audit (subject, at) WHERE event = 'refused';
    CREATE TABLE charter (only INTEGER PRIMARY KEY CHECK (only = 0), wire BLOB NOT NULL)
    """,
    """
    CREATE TABLE withdrawals (
        keeper TEXT NOT NULL, tag BLOB NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (keeper, tag));
    CREATE INDEX withdrawals_by_number ON withdrawals (keeper, number);
    CREATE TABLE copy_tags (
        content INTEGER NOT NULL, tag BLOB NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (content, tag));
    ALTER TABLE permits ADD COLUMN keeper TEXT NOT NULL DEFAULT '';
    CREATE INDEX permits_by_keeper ON permits (keeper);
    CREATE INDEX results_by_job ON results (job)
    """,
)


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
        self.on_damage: Callable[[DamagedDatabase], None] = lambda error: None
        self._path = path
        self._damage: DamagedDatabase | None = None
        self._warned_at = -math.inf
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, timeout=10)
            self.execute("PRAGMA journal_mode = WAL")
            self.execute(f"PRAGMA synchronous = {synchronous}")
            if self.value("PRAGMA user_version") != len(MIGRATIONS):
                with self.transaction():
                    self._migrate(path)
        except DamagedDatabase:
            raise
        except (sqlite3.DatabaseError, Unwritable) as error:
            raise LidcError(f"cannot open the agent's database {path}: {error}") from None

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
    def transaction(self) -> Iterator[None]:
        """Nests. Never await inside: another task's statements would join the transaction."""
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        try:
            with self._connection:
                yield
        except sqlite3.DatabaseError as error:
            raise self._failure(error) from None

    def counter(self, name: str) -> int:
        return int(self.value("SELECT value FROM counters WHERE name = ?", name) or 0)

    def set_counter(self, name: str, value: int) -> None:
        self.execute("REPLACE INTO counters VALUES (?, ?)", name, value)

    def close(self) -> None:
        self._connection.close()

    def give_up(self, damage: DamagedDatabase) -> None:
        """Refuse every further statement, so that nothing is decided from damaged records or written among them."""
        if not self._damage:
            self._damage = damage
            self.on_damage(damage)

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
    if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_READONLY):
        return Unwritable(f"the agent's state cannot be written ({error}); its admin must look at its disk")
    return error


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
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def write(self, path: Path, content: bytes, mode: int = 0o600) -> None:
        """Replace a file whole. It is never readable beyond `mode`, even for an instant."""
        import tempfile  # With all that it imports, too slow for a command that only reads.

        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
        draft = Path(name)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            draft.chmod(mode)
            self.sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self.sync(path.parent)
