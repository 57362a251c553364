"""The table of TES tasks. The agent imports this at its start, so it knows nothing of what the documents hold."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lidc_agent.host.storage import Database

_REMOVED_AT_ONCE = 50


class Row(NamedTuple):
    number: int
    id: str
    user: str
    state: str


class TaskStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, task_id: str, user: str, name: str, tags: Mapping[str, str], record: bytes, document: bytes
    ) -> None:
        statement = "INSERT INTO tes_tasks VALUES (NULL, ?, ?, ?, ?, 'QUEUED', NULL, ?, ?)"
        with self._database.transaction():
            self._database.execute(statement, task_id, user, name, json.dumps(tags), record, document)

    def get(self, task_id: str) -> Row | None:
        query = "SELECT number, id, user, state FROM tes_tasks WHERE id = ?"
        row = self._database.execute(query, task_id).fetchone()
        return Row(*row) if row else None

    def contents(self, task_id: str) -> tuple[bytes, bytes]:
        """The task's record and its document."""
        query = "SELECT record, document FROM tes_tasks WHERE id = ?"
        record, document = self._database.execute(query, task_id).fetchone()
        return record, document

    def advance(self, task_id: str, state: str) -> None:
        """For a state that is not final. A task that is being cancelled stays so."""
        statement = "UPDATE tes_tasks SET state = ? WHERE id = ? AND ended_at IS NULL AND state NOT IN ('CANCELING', ?)"
        with self._database.transaction(synced=state == "CANCELING"):
            self._database.execute(statement, state, task_id, state)

    def end(self, task_id: str, state: str, at: float, record: bytes, document: bytes) -> None:
        """A task ends once."""
        statement = (
            "UPDATE tes_tasks SET state = ?, ended_at = ?, record = ?, document = ? "
            "WHERE id = ? AND ended_at IS NULL"
        )
        with self._database.transaction():
            self._database.execute(statement, state, at, record, document, task_id)

    def unfinished(self) -> list[str]:
        rows = self._database.execute("SELECT id FROM tes_tasks WHERE ended_at IS NULL ORDER BY number")
        return [task_id for (task_id,) in rows]

    def unfinished_of(self, user: str) -> tuple[int, int]:
        """How many, and the bytes of their documents."""
        query = (
            "SELECT count(*), coalesce(sum(length(document)), 0) FROM tes_tasks INDEXED BY tes_tasks_by_end "
            "WHERE ended_at IS NULL AND user = ?"
        )
        count, size_bytes = self._database.execute(query, user).fetchone()
        return count, size_bytes

    def latest(
        self, user: str, before: int, count: int, name_prefix: str, state: str, tags: Mapping[str, str]
    ) -> list[Row]:
        """The newest first. An empty state, or value of a tag, matches any."""
        has_tag = " AND EXISTS (SELECT 1 FROM json_each(tags) WHERE key = ? AND ? IN ('', value))"
        query = (
            "SELECT number, id, user, state FROM tes_tasks WHERE user = ? AND number < ? "
            f"AND substr(name, 1, ?) = ? AND ? IN ('', state){has_tag * len(tags)} ORDER BY number DESC LIMIT ?"
        )
        pairs = (text for pair in tags.items() for text in pair)
        rows = self._database.execute(
            query, user, before, len(name_prefix), name_prefix, state, *pairs, count
        )
        return list(map(Row._make, rows))

    def remove_ended(self, before: float) -> Iterator[None]:
        """Yields after each small step."""
        old = "SELECT number FROM tes_tasks WHERE ended_at < ? LIMIT ?"
        statement = f"DELETE FROM tes_tasks WHERE number IN ({old})"
        while self._database.execute(statement, before, _REMOVED_AT_ONCE).rowcount:
            yield
