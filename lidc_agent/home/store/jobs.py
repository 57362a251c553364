"""The durable record of each job. Every change goes through here, and is on disk before anyone hears of it."""

import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence

from lidc_agent.home.events import Event, GangGranted, Granted
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lifecycle import step
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Changes
from lidc_agent.lake.catalog import Catalog
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import State

log = logging.getLogger(__name__)

_NEXT_TURN = "(SELECT coalesce(max(turn), 0) + 1 FROM jobs)"


class JobStore:
    def __init__(self, database: Database, store: Catalog, audit: Audit, host: Host) -> None:
        self.on_change: Callable[[JobRecord], None] = lambda job: None
        # Called within the transaction, with whether the job is new.
        self.on_write: Callable[[JobRecord, bool], None] = lambda job, is_new: None
        self.changes = Changes()
        self.unfinished = 0
        self._database = database
        self._store = store
        self._audit = audit
        self._host = host
        # One step of a job reads it many times.
        self._last: tuple[bytes, JobRecord | None] = b"", None

    def get(self, job_id: str) -> JobRecord | None:
        body = self._database.value("SELECT body FROM jobs WHERE id = ?", job_id)
        if body and body != self._last[0]:
            self._last = body, decode(body, JobRecord)
        return self._last[1] if body else None

    def unsettled_ids(self) -> list[str]:
        return [
            row[0] for row in self._database.execute("SELECT id FROM jobs WHERE NOT settled ORDER BY number")
        ]

    def unsettled_of(self, owner: Principal) -> int:
        return int(
            self._database.value("SELECT count(*) FROM jobs WHERE owner = ? AND NOT settled", owner.uid)
        )

    def resume(self) -> Iterator[JobRecord]:
        """After a start: the jobs that call for anything."""
        for job in self.unsettled():
            self.unfinished += not job.final
            yield job

    def unsettled(self) -> Iterator[JobRecord]:
        return filter(None, map(self.get, self.unsettled_ids()))

    def owned_by(self, owner: Principal, after: int, limit: int) -> list[tuple[int, JobRecord]]:
        rows = self._database.execute(
            "SELECT number, body FROM jobs WHERE owner = ? AND number > ? ORDER BY number LIMIT ?",
            owner.uid,
            after,
            limit,
        )
        return [(number, decode(body, JobRecord)) for number, body in rows]

    def latest(
        self, owner: Principal, state: State | None, before: int | None, limit: int
    ) -> list[tuple[int, JobRecord]]:
        """The newest first."""
        rows = self._database.execute(
            f"SELECT number, body FROM jobs WHERE owner = ? AND number < ? AND {'state = ?' if state else '? IS NULL'} "
            "ORDER BY number DESC LIMIT ?",
            *(owner.uid, 2**62 if before is None else before, state, limit),
        )
        return [(number, decode(body, JobRecord)) for number, body in rows]

    def count(self, state: State, owner: Principal | None = None) -> int:
        whose = ("AND owner = ?", owner.uid) if owner else ("",)
        return int(
            self._database.value(f"SELECT count(*) FROM jobs WHERE state = ? {whose[0]}", state, *whose[1:])
        )

    def changed_since(self, turn: int, limit: int) -> sqlite3.Cursor:
        """For the standby. Each comes with the turn of its last change that matters there."""
        return self._database.execute(
            "SELECT turn, body FROM jobs WHERE turn > ? ORDER BY turn LIMIT ?", turn, limit
        )

    def turn_of_last(self) -> int:
        return int(self._database.value("SELECT max(turn) FROM jobs") or 0)

    def turn_of(self, job_id: str) -> int:
        return int(self._database.value("SELECT turn FROM jobs WHERE id = ?", job_id) or 0)

    def add(self, job: JobRecord, needs: Iterable[str], also: Callable[[], object] = tuple) -> None:
        """`needs` are the paths in the lake that must stay until it ends. `also` is done in the same transaction."""
        with self._database.transaction():
            also()
            self._insert(job)
            self._store.need(job.id, needs)
            self.on_write(job, True)
        self.unfinished += not job.final
        log.debug("job %s of %s: taken, for %s", job.id, job.owner, job.request.app_label)
        self.on_change(job)

    def assemble(self, gang_id: str, event: GangGranted, parts: Sequence[tuple[JobRecord, Granted]]) -> None:
        """All of a gang's grants are one write."""
        granted = [step(part, grant, self._host.now()) for part, grant in parts]
        written = []

        def write() -> None:
            for job, (_, grant) in zip(granted, parts, strict=True):
                self._insert(job)
                self._note_grant(job, grant)
                written.append(job)

        self.apply(gang_id, event, write)
        self.unfinished += len(written)
        for job in written:
            self.on_change(job)

    def _insert(self, job: JobRecord) -> None:
        row = job.id, job.owner.uid, job.settled, job.state, encode(job)
        self._database.execute(f"INSERT INTO jobs VALUES (NULL, ?, ?, ?, ?, {_NEXT_TURN}, ?)", *row)

    def _note_grant(self, job: JobRecord, event: Granted) -> None:
        told = f"job {job.id} to {event.runner}: {job.request.app_label}, {event.size.resources}"
        self._audit.record("granted", job.owner, told)

    def apply(self, job_id: str, event: Event, also: Callable[[], object] = tuple) -> JobRecord:
        """`also` is done in the same transaction, unless the event is stale."""
        before = self.get(job_id)
        assert before
        job = step(before, event, self._host.now())
        if job is not before:
            with self._database.transaction():
                also()
                turn = "turn" if _gist(job) == _gist(before) else _NEXT_TURN
                update = f"UPDATE jobs SET settled = ?, state = ?, turn = {turn}, body = ? WHERE id = ?"
                self._database.execute(update, job.settled, job.state, encode(job), job.id)
                if isinstance(event, Granted):
                    self._note_grant(job, event)
                if job.final and job.inputs:
                    self._store.release(job.id)
                self.on_write(job, False)
            if job.final and not before.final:
                self.unfinished -= 1
                log.info("job %s of %s: %s", job.id, job.owner, job.reason)
            self.changes.notify(job.id)
            self.on_change(job)
        return job


def _gist(job: JobRecord) -> object:
    unended = [attempt.id for attempt in job.unended]
    return job.final, job.grants, job.attempts, job.awaits, job.parts, job.later_batches, unended
