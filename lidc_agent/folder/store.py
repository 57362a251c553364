"""Reads a database's format and the counters that tie it to its folder, without opening it for writing."""

from collections.abc import Collection
from pathlib import Path

from lidc_agent.host.database_check import reading


def read_format(path: Path) -> int:
    with reading(path) as connection:
        return int(connection.execute("PRAGMA user_version").fetchone()[0])


def read_counters(path: Path, names: Collection[str]) -> dict[str, int] | None:
    """Return None for a database with no tables, which an interrupted first start leaves behind."""
    with reading(path) as connection:
        if not connection.execute("SELECT count(*) FROM sqlite_schema").fetchone()[0]:
            return None
        query = f"SELECT name, value FROM counters WHERE name IN ({', '.join('?' for _ in names)})"
        return dict(connection.execute(query, tuple(names)))
