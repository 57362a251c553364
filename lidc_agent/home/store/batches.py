"""Batches, and which job each of their samples has now."""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lidc_agent.home.job import JobRecord
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Changes
from lidc_agent.protocol.batches import LEFT, Row
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import State

# The `turn` column numbers a batch's changes, so that a client can ask for those that it has not seen.
_NEXT_TURN = "1 + (SELECT max(turn) FROM samples WHERE batch = ?3)"


class Batch(Model, frozen=True):
    app: str
    edition: str
    begun_at: float
    cancelled: bool = False
    # The key of the command that made it, and the digest of what decides its results. See `batches.reruns`.
    series: bytes = b""
    rows_digest: bytes = b""
    # It reuses no job of another batch.
    afresh: bool = False
    # Within its series, the batch whose command was run last has the highest.
    run_number: int = 0
    # As the latest run of its command gave them.
    name: str = ""
    labels: dict[str, str] = {}


class SampleChange(NamedTuple):
    sequence: int
    name: str
    place: int
    job: str | None


class BatchStore:
    def __init__(self, database: Database) -> None:
        self.changes = Changes()
        self._database = database

    def get(self, batch_id: str, owner: Principal) -> Batch | None:
        query = "SELECT body FROM batches WHERE id = ? AND owner = ?"
        body = self._database.value(query, batch_id, owner.uid)
        return decode(body, Batch) if body else None

    def __getitem__(self, batch_id: str) -> Batch:
        return decode(self._database.value("SELECT body FROM batches WHERE id = ?", batch_id), Batch)

    def owned_by(self, owner: Principal) -> list[tuple[str, Batch]]:
        rows = self._database.execute("SELECT id, body FROM batches WHERE owner = ?", owner.uid)
        return [(batch_id, decode(body, Batch)) for batch_id, body in rows]

    def save(self, batch_id: str, owner: Principal, batch: Batch) -> None:
        self._database.execute("REPLACE INTO batches VALUES (?, ?, ?)", batch_id, owner.uid, encode(batch))

    def open(self, batch_id: str, owner: Principal, batch: Batch, rows: Sequence[Row]) -> None:
        """Make a batch, or take one up again with the same samples. Their order and sizes may have changed."""
        execute = self._database.execute
        with self._database.transaction():
            self.save(batch_id, owner, batch)
            execute("UPDATE samples SET state = NULL WHERE batch = ? AND state = ?", batch_id, LEFT)
            for place, row in enumerate(rows):
                execute(
                    "INSERT INTO samples VALUES (?1, ?2, ?3, NULL, ?4, NULL, ?3 + 1) "
                    "ON CONFLICT DO UPDATE SET place = ?3, mark = ?4",
                    *(batch_id, row.sample, place, row.mark),
                )

    def adopt(self, job: JobRecord) -> None:
        """Make the batches and samples of a job that comes from a lost home."""
        for batch_id in job.batches:
            assert job.sample
            request = job.request
            batch = Batch(
                request.app_label, request.edition, job.submitted_at, name=request.name, labels=request.labels
            )
            self._database.execute(
                "INSERT OR IGNORE INTO batches VALUES (?, ?, ?)", batch_id, job.owner.uid, encode(batch)
            )
            self._database.execute(
                "INSERT OR IGNORE INTO samples SELECT ?1, ?2, coalesce(max(turn), 0), NULL, ?3, NULL, 0 "
                "FROM samples WHERE batch = ?1",
                *(batch_id, job.sample.name, job.sample.mark),
            )

    def assign(self, batch_id: str, job: JobRecord) -> None:
        assert job.sample
        self._set(batch_id, job.sample.name, job.id, job.state)

    def leave_to_later_batch(self, batch_id: str, sample: str) -> None:
        self._set(batch_id, sample, None, LEFT)

    def job_changed(self, job: JobRecord) -> None:
        """Pass the job's state on to the unfinished samples that still have this job."""
        for batch_id in job.batches:
            assert job.sample
            self._database.execute(
                f"UPDATE samples SET state = ?2, turn = {_NEXT_TURN} "
                "WHERE batch = ?3 AND name = ?4 AND job = ?1 AND state IN ('Pending', 'Running')",
                *(job.id, job.state, batch_id, job.sample.name),
            )
            self.changes.notify(batch_id)

    def count_by_state(self, batch_id: str) -> dict[str | None, int]:
        """A sample that has not been submitted has the state None."""
        query = "SELECT state, count(*) FROM samples WHERE batch = ? GROUP BY state"
        return dict(self._database.execute(query, batch_id))

    def has_unfinished(self, batch_id: str) -> bool:
        query = "SELECT 1 FROM samples WHERE batch = ? AND state IN ('Pending', 'Running') LIMIT 1"
        return bool(self._database.value(query, batch_id))

    def changed_since(self, batch_id: str, sequence: int, limit: int) -> list[SampleChange]:
        query = (
            "SELECT turn, name, place, job FROM samples WHERE batch = ? AND turn > ? ORDER BY turn LIMIT ?"
        )
        return list(map(SampleChange._make, self._database.execute(query, batch_id, sequence, limit)))

    def sync_changes(self) -> None:
        """Call this before telling a client a change's number. After a power cut, an unsynced one is used again."""
        self._database.sync()

    def jobs(self, batch_id: str, *states: State) -> list[str]:
        rows = self._database.execute(
            "SELECT job, state FROM samples WHERE batch = ? ORDER BY place", batch_id
        )
        return [job for job, state in rows if state in states]

    def first_job(self, batch_id: str, states: Sequence[State]) -> str | None:
        query = (
            f"SELECT job FROM samples WHERE batch = ? AND state IN ({', '.join('?' * len(states))}) LIMIT 1"
        )
        job_id: str | None = self._database.value(query, batch_id, *states)
        return job_id

    def job_of(self, batch_id: str, sample: str) -> str | None:
        query = "SELECT job FROM samples WHERE batch = ? AND name = ?"
        job_id: str | None = self._database.value(query, batch_id, sample)
        return job_id

    def states_of(self, batch_id: str, samples: Collection[str]) -> dict[str, tuple[str | None, str | None]]:
        """The state and job of each of these samples that the batch has."""
        query = "SELECT name, state, job FROM samples WHERE batch = ? AND name IN (SELECT value FROM json_each(?))"
        rows = self._database.execute(query, batch_id, json.dumps(list(samples)))
        return {name: (state, job_id) for name, state, job_id in rows}

    def mark_of(self, batch_id: str, sample: str) -> bytes | None:
        query = "SELECT mark FROM samples WHERE batch = ? AND name = ?"
        mark: bytes | None = self._database.value(query, batch_id, sample)
        return mark

    def marks(self, batch_id: str, state: State) -> dict[str, bytes]:
        query = "SELECT name, mark FROM samples WHERE batch = ? AND state = ?"
        return dict(self._database.execute(query, batch_id, state))

    def rows(self, batch_id: str, start: int, limit: int) -> list[Row]:
        query = "SELECT name, mark FROM samples WHERE batch = ? AND place >= ? ORDER BY place LIMIT ?"
        return [Row(*row) for row in self._database.execute(query, batch_id, start, limit)]

    def unfinished_outside(self, batch_id: str, other_id: str) -> int:
        """How many of the batch's jobs wait or run, and are not also the other batch's."""
        query = (
            "SELECT count(*) FROM samples AS own WHERE batch = ? AND state IN ('Pending', 'Running') "
            "AND NOT EXISTS (SELECT 1 FROM samples WHERE batch = ? AND name = own.name AND job = own.job)"
        )
        return int(self._database.value(query, batch_id, other_id))

    def next_id(self, after: str) -> str | None:
        batch_id: str | None = self._database.value("SELECT min(id) FROM batches WHERE id > ?", after)
        return batch_id

    def version(self, batch_id: str) -> object:
        """A value that changes whenever the batch or one of its samples does."""
        return self[batch_id], self._database.value("SELECT max(turn) FROM samples WHERE batch = ?", batch_id)

    def jobs_after(self, batch_id: str, place: int, limit: int) -> list[tuple[int, str]]:
        """Each with its sample's place."""
        query = "SELECT place, job FROM samples WHERE batch = ? AND place > ? AND job NOT NULL ORDER BY place LIMIT ?"
        return self._database.execute(query, batch_id, place, limit).fetchall()

    def delete(self, batch_id: str) -> None:
        """Its samples may be many, so they are left to `delete_orphaned_samples`."""
        self._database.execute("DELETE FROM batches WHERE id = ?", batch_id)

    def delete_orphaned_samples(self, at_once: int) -> Iterator[None]:
        """Yields after each small step."""
        batch_id = ""
        orphans = "SELECT rowid FROM samples WHERE batch = ?1 AND ?1 NOT IN (SELECT id FROM batches) LIMIT ?2"
        while batch_id := self._database.value("SELECT min(batch) FROM samples WHERE batch > ?", batch_id):
            while self._database.execute(
                f"DELETE FROM samples WHERE rowid IN ({orphans})", batch_id, at_once
            ).rowcount:
                yield
            yield

    def _set(self, batch_id: str, sample: str, job_id: str | None, state: str) -> None:
        self._database.execute(
            f"UPDATE samples SET job = ?1, state = ?2, turn = {_NEXT_TURN} WHERE batch = ?3 AND name = ?4",
            *(job_id, state, batch_id, sample),
        )
        self.changes.notify(batch_id)
