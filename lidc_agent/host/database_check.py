"""Looks for damage in a database file. Nothing here creates the file, migrates it or writes to it."""

import asyncio
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.host.tasks import finished

PAGE_BYTES = 4096


class DamagedDatabase(Unwritable):
    """The database is damaged, missing or not this agent's. It takes no write until it has been restored."""

    def __init__(self, path: Path, problem: str, advice: str = "") -> None:
        super().__init__(
            f"the agent's database {path} {problem}. {advice + ' ' if advice else ''}"
            "To bring it back from a backup, run `lidc restore FILE`. "
            "With no backup, `lidc restore --empty` starts again without its jobs and datasets"
        )
        self.problem = problem


def as_damage(error: sqlite3.DatabaseError, path: Path) -> DamagedDatabase | None:
    # Python gives no code for a text column that is not UTF-8.
    is_bad_text = isinstance(error, sqlite3.OperationalError) and not hasattr(error, "sqlite_errorcode")
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if is_bad_text or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DamagedDatabase(path, f"is damaged ({str(error)[:100]!r})")
    return None


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A read-only connection, whose failures are raised as DamagedDatabase or another LidcError."""
    # SQLite would take an empty file for a new database, and delete its write-ahead log.
    if not (size := size_of(path)):
        raise DamagedDatabase(path, "is empty" if path.exists() else "is missing")
    if size % PAGE_BYTES and not size_of(Path(f"{path}-wal")):
        raise DamagedDatabase(path, "is damaged (it ends in the middle of a page)")
    try:
        address = f"{path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(address, uri=True, timeout=10, check_same_thread=False)) as connection:
            yield connection
    except UnicodeDecodeError:
        raise DamagedDatabase(path, "is damaged (its schema is not text)") from None
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_ERROR:  # As for a table that is not there.
            raise DamagedDatabase(path, f"is damaged ({error})") from None
        raise as_damage(error, path) or LidcError(
            f"cannot open the agent's database {path}: {error}"
        ) from None


def check_pages(path: Path, thorough: bool = False) -> None:
    """Reads every page. With `thorough`, also compares each index with its table, which takes longer."""
    with reading(path) as connection:
        _check(connection, path, thorough)


async def check_pages_in_thread(path: Path, thorough: bool) -> None:
    """Stops reading when it is cancelled, so that an agent with a large database still stops quickly."""
    with reading(path) as connection:
        work = asyncio.get_running_loop().run_in_executor(None, _check, connection, path, thorough)
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            connection.interrupt()
            with suppress(sqlite3.DatabaseError, DamagedDatabase):
                await finished(work)
            raise


def _check(connection: sqlite3.Connection, path: Path, thorough: bool) -> None:
    pragma = "integrity_check" if thorough else "quick_check"
    if (verdict := connection.execute(f"PRAGMA {pragma}(1)").fetchone()[0]) != "ok":
        raise DamagedDatabase(path, f"is damaged ({verdict.splitlines()[-1][:100]!r})")
