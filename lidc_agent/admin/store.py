"""The SQL of the admin's commands: the org policy's table, and what backups and restores do across all tables."""

import sqlite3
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.folder.pairing import ID
from lidc_agent.host.database_check import reading
from lidc_agent.host.storage import Database
from lidc_agent.lake.store import carry_over
from lidc_agent.matching.store import FOLDED_BEFORE
from lidc_agent.protocol.data import JOBS, UPLOADS
from lidc_agent.protocol.identity import Principal

_KEPT_BLOBS = "SELECT DISTINCT blob FROM blob_uses JOIN contents ON id = content WHERE keepers"
# Only `keep_jobs` deletes these rows, so a database that lacks others of a backup's does not descend from it.
_HISTORY = {
    "jobs": "SELECT id FROM {}.jobs",
    "datasets": f"SELECT path FROM {{}}.versions WHERE path NOT GLOB '{JOBS}/*' AND path NOT GLOB '{UPLOADS}/*'",
    "usage records": "SELECT job, attempt, direction, key FROM {}.usage",
}
_FOLDED_BEFORE = f"(SELECT value FROM {{}}.counters WHERE name = '{FOLDED_BEFORE}')"
_REMOVED = {
    "jobs": "EXCEPT SELECT id FROM new.removed_jobs",
    "usage records": (
        "EXCEPT SELECT job, attempt, direction, key FROM main.usage "
        f"WHERE ended_at < {_FOLDED_BEFORE.format('new')}"
    ),
}
# Leaving the overlay deletes these, so they are compared only between databases with different ids.
_OVERLAY = {"records of members and revocations": "SELECT key FROM {}.records"}
# A restore must not undo the work that this cluster has done for others since, or forget whom it has certified.
_CARRIED_OVER = ("attempts", "removed_attempts", "usage", "chains", "charter")
# Nor may it undo a revocation. Records keep their order, since each needs some of those before it.
_NEWER_RECORDS = """INSERT INTO main.records SELECT * FROM present.records WHERE true ORDER BY rowid
    ON CONFLICT DO UPDATE SET wire = excluded.wire"""
# Nor may it let a removed job's request start a job. These rows are numbered after all of the backup's changes.
_NEWER_REMOVALS = """INSERT OR IGNORE INTO main.removed_jobs
    SELECT turn + (SELECT total(max_turn) FROM (
        SELECT max(turn) AS max_turn FROM main.jobs UNION ALL SELECT max(turn) FROM main.removed_jobs)), id
    FROM present.removed_jobs WHERE id NOT IN (SELECT id FROM main.jobs)"""


def read_org_policy(database: Database) -> bytes | None:
    wire: bytes | None = database.value("SELECT wire FROM charter")
    return wire


def write_org_policy(database: Database, wire: bytes) -> None:
    database.execute("REPLACE INTO charter VALUES (0, ?)", wire)


def count_standby_copies(database: Database, home: Principal) -> int:
    return int(database.value("SELECT count(*) FROM copies WHERE home = ? AND length(body)", home.uid))


def kept_blobs(database: sqlite3.Connection) -> list[bytes]:
    """Return the lake's files that belong in a backup. Cached copies do not."""
    return [blob for (blob,) in database.execute(_KEPT_BLOBS)]


def is_kept(database: sqlite3.Connection, blob: bytes) -> bool:
    return database.execute(f"{_KEPT_BLOBS} AND blob = ?", (blob,)).fetchone() is not None


def check_is_an_agents(database: sqlite3.Connection) -> None:
    """Raises if the database lacks a table that every agent's has."""
    database.execute("SELECT count(*) FROM counters")


def forget_tokens_and_cache(database: Database) -> None:
    """After a restore: tokens may have been used or withdrawn since the backup, and it has no cached files."""
    database.execute("DELETE FROM invitations")
    database.execute("DELETE FROM tokens")
    database.execute("UPDATE contents SET whole = 0 WHERE NOT keepers")


def datasets_using(database: sqlite3.Connection, blobs: Collection[bytes], org: str) -> list[str]:
    """The names of the datasets, results and logs that have one of these files."""
    uses = "SELECT content FROM blob_uses WHERE blob = ?"
    contents = {content for blob in blobs for (content,) in database.execute(uses, (blob,))}
    names = "SELECT ? || '/' || path, content FROM versions UNION ALL SELECT name, content FROM pinned_copies"
    return (
        sorted({path for path, content in database.execute(names, (org,)) if content in contents})
        if blobs
        else []
    )


def lost_history(earlier: sqlite3.Connection, snapshot: Path) -> str:
    earlier.execute("ATTACH ? AS new", (f"{snapshot.absolute().as_uri()}?mode=ro",))
    same_id = "SELECT 1 FROM main.counters JOIN new.counters USING (name, value) WHERE name = ?"
    compared = _HISTORY if earlier.execute(same_id, (ID,)).fetchone() else _HISTORY | _OVERLAY
    has_removals = earlier.execute("SELECT 1 FROM new.sqlite_schema WHERE name = 'removed_jobs'").fetchone()
    removed = _REMOVED if has_removals else {}
    lost = (
        what
        for what, rows in compared.items()
        if earlier.execute(
            f"{rows.format('main')} EXCEPT {rows.format('new')} {removed.get(what, '')} LIMIT 1"
        ).fetchone()
    )
    return " and ".join(lost)


def copy_newer_rows(present: Path, database: Database, me: Principal) -> None:
    """Copy from each old table that is still readable, so that damage elsewhere cannot undo a revocation."""
    # Each step, keyed by the tables that it reads.
    steps: dict[tuple[str, ...], Callable[[], object]] = {
        **{(table,): partial(_copy_table, database, table) for table in _CARRIED_OVER},
        ("records",): partial(database.execute, _NEWER_RECORDS),
        ("usage", "usage_totals", "counters"): partial(_copy_usage_totals, database),
        ("removed_jobs",): partial(database.execute, _NEWER_REMOVALS),
        ("pause",): partial(_copy_pause, database),
        ("datasets", "versions"): partial(carry_over.restrictions, database),
        ("versions",): partial(carry_over.version_numbers, database),
        ("withdrawals",): partial(carry_over.withdrawals, database, me),
    }
    possible = [step for tables, step in steps.items() if all(_is_sound(present, table) for table in tables)]
    if possible:
        database.execute("ATTACH ? AS present", str(present))
    for step in possible:
        with suppress(sqlite3.DatabaseError):  # A newer release's table may have other columns.
            step()


def _copy_table(database: Database, table: str) -> None:
    """The present database may be of an older format, with fewer columns."""
    columns = ", ".join(
        name for (name,) in database.execute("SELECT name FROM pragma_table_info(?, 'present')", table)
    )
    database.execute(f"REPLACE INTO main.{table} ({columns}) SELECT {columns} FROM present.{table}")


def _copy_pause(database: Database) -> None:
    """A restore during maintenance must not let jobs in, and one after it must not bring an old pause back."""
    with database.transaction():
        database.execute("DELETE FROM main.pause")
        _copy_table(database, "pause")


def _copy_usage_totals(database: Database) -> None:
    """The backup still has rows that have since been folded into totals. They must not count twice."""
    if before := database.value(f"SELECT {_FOLDED_BEFORE.format('present')}"):
        with database.transaction():
            database.execute(
                "DELETE FROM main.usage WHERE ended_at < ? AND (job, attempt, direction, key) NOT IN "
                "(SELECT job, attempt, direction, key FROM present.usage)",
                before,
            )
            _copy_table(database, "usage_totals")
            database.set_counter(FOLDED_BEFORE, max(before, database.counter(FOLDED_BEFORE)))


def _is_sound(path: Path, table: str) -> bool:
    with suppress(LidcError), reading(path) as connection:
        return bool(connection.execute(f"PRAGMA integrity_check({table})").fetchone() == ("ok",))
    return False
