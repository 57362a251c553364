"""The durable record of each job. Every change goes through here, and is on disk before anyone hears of it.

A commit calls nobody. It puts the job's id in an outbox, from which `home.driver` takes it and does what the new
record calls for.
"""

import logging
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cachetools import LRUCache

from lidc_agent.errors import LidcError
from lidc_agent.home.events import Event, GangGranted, Granted
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lifecycle import step
from lidc_agent.home.store.active import ActiveJobs
from lidc_agent.home.store.batches import BatchStore
from lidc_agent.home.store.summaries import JobSummaries
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Changes
from lidc_agent.lake.catalog import Catalog
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import JobFilter, State

log = logging.getLogger(__name__)

# A record counts as its encoded size plus a share, so the cache holds about 600 small ones or several that name 2,000
# files. A small record is several times as large in memory. A large one is mostly permits, which are not.
CACHE_BYTES, CACHE_SHARE_BYTES = 16 * 2**20, 24 * 2**10
# A page of a list ends once its records have this much.
PAGE_BYTES = 8 * 2**20
# The `turn` column numbers the changes that the standby must hear of. A removal is one.
_LAST_TURN = (
    "max((SELECT coalesce(max(turn), 0) FROM jobs), (SELECT coalesce(max(turn), 0) FROM removed_jobs))"
)
_NEXT_TURN = f"{_LAST_TURN} + 1"
# Readers go on from the last row number that they saw, so that of a removed job is not used again.
_NEXT_NUMBER = (
    "1 + max((SELECT coalesce(max(number), 0) FROM jobs), "
    "(SELECT coalesce(max(value), 0) FROM counters WHERE name = 'last removed job'))"
)


class _Stored(NamedTuple):
    job: JobRecord
    size_bytes: int


class JobStore:
    def __init__(
        self, database: Database, batches: BatchStore, catalog: Catalog, audit: Audit, host: Host
    ) -> None:
        self.audit = audit
        self.now = host.now
        self.active = ActiveJobs()
        # Wakes those who wait for news of a job or a batch, by its id.
        self.changes = batches.changes
        # How often each user's jobs have changed since the start. `changes` tells of that by the user, and by None.
        self.revisions: Counter[Principal] = Counter()
        self._database = database
        self._batches = batches
        self._catalog = catalog
        self.summaries = JobSummaries(database)
        self.summaries.fill()
        self.unfinished = self.count("Pending") + self.count("Running")
        self._cache: LRUCache[str, _Stored] = LRUCache(
            CACHE_BYTES, lambda stored: min(stored.size_bytes + CACHE_SHARE_BYTES, CACHE_BYTES)
        )
        # Within a transaction: the new records, and whether each job was unfinished when it began.
        self._uncommitted: dict[str, tuple[_Stored, bool]] | None = None
        self._progress: dict[str, str] = {}
        self._outbox: dict[str, None] = {}
        self._outbox_changed = Changes()

    def get(self, job_id: str) -> JobRecord | None:
        if self._uncommitted and job_id in self._uncommitted:
            return self._uncommitted[job_id][0].job
        if job := self.active.get(job_id):
            return job
        if stored := self._cache.get(job_id):
            return stored.job
        body = self._database.value("SELECT body FROM jobs WHERE id = ?", job_id)
        if body is None:
            return None
        self._cache[job_id] = stored = _Stored(decode(body, JobRecord), len(body))
        return stored.job

    def __getitem__(self, job_id: str) -> JobRecord:
        job = self.get(job_id)
        assert job, job_id
        return job

    @contextmanager
    def transaction(self, synced: bool = True) -> Iterator[None]:
        """Commit several changes, and any other statements, at once. Memory changes only if the commit succeeds."""
        if self._uncommitted is not None:
            yield
            return
        written: dict[str, tuple[_Stored, bool]] = {}
        self._uncommitted = written
        try:
            with self._database.transaction(synced):
                yield
        finally:
            self._uncommitted = None
        for stored, was_unfinished in written.values():
            self._committed(stored, was_unfinished)

    def add(self, job: JobRecord, needs: Iterable[str] = ()) -> None:
        """`needs` are the paths in the lake that must stay until the job ends."""
        body = encode(job)
        with self.transaction():
            inserted = self._database.execute(
                f"INSERT INTO jobs VALUES ({_NEXT_NUMBER}, ?, ?, ?, ?, {_NEXT_TURN}, ?)",
                *(job.id, job.owner.uid, job.settled, job.state, body),
            )
            assert inserted.lastrowid
            self.summaries.add(inserted.lastrowid, job)
            self._catalog.need(job.id, needs)
            # A lost home's jobs come in any order, and one that has been retried must not displace its retry.
            for batch_id in () if job.retried_as else job.batches:
                self._batches.assign(batch_id, job)
            self._written(job, body, was_unfinished=False)

    def apply(self, job_id: str, *events: Event) -> JobRecord:
        """Return the job after the events. That is the very same object if they were all stale."""
        job = before = self[job_id]
        for event in events:
            job = step(job, event, self.now())
        if job is before:
            return job
        body = encode(job)
        turn = "turn" if _for_standby(job) == _for_standby(before) else _NEXT_TURN
        with self.transaction():
            self._database.execute(
                f"UPDATE jobs SET settled = ?, state = ?, turn = {turn}, body = ? WHERE id = ?",
                *(job.settled, job.state, body, job.id),
            )
            if job.attempt and any(isinstance(event, Granted) for event in events):
                size = job.attempt.size.resources.on(job.attempt.size.nodes)
                detail = f"job {job.id} to {job.attempt.runner}: {job.request.app_label}, {size}"
                self.audit.record("granted", job.owner, detail)
            if job.final and job.inputs:
                self._catalog.release(job.id)
            if job.sample and job.final and not before.final:
                self.summaries.note_use(job)
            self._batches.job_changed(job)
            self._written(job, body, was_unfinished=not before.final)
        return job

    def grant_gang(
        self, gang_id: str, event: GangGranted, parts: Sequence[tuple[JobRecord, Granted]]
    ) -> None:
        """All of a gang's grants are one commit."""
        with self.transaction():
            before = self[gang_id]
            if self.apply(gang_id, event) is not before:
                for part, granted in parts:
                    self.add(part)
                    self.apply(part.id, granted)

    def remove(self, job_id: str) -> None:
        """Replace a settled job's record with its bare id, by which a repeated request is known. Also for a batch."""
        database = self._database
        with self.transaction():
            database.execute(f"INSERT OR IGNORE INTO removed_jobs VALUES ({_NEXT_TURN}, ?)", job_id)
            number = database.value("SELECT number FROM jobs WHERE id = ?", job_id) or 0
            database.set_counter("last removed job", max(number, database.counter("last removed job")))
            database.execute("DELETE FROM jobs WHERE id = ?", job_id)
            self.summaries.remove(number)
        self._cache.pop(job_id, None)
        self._outbox.pop(job_id, None)

    def was_removed(self, job_id: str) -> bool:
        return bool(self._database.value("SELECT 1 FROM removed_jobs WHERE id = ?", job_id))

    def check_not_removed(self, job_id: str) -> None:
        if self.was_removed(job_id):
            raise LidcError(
                f"job {job_id} has ended, and its record has since been removed by the admin's `keep_jobs`"
            )

    def settled_after(self, row: int, limit: int) -> list[tuple[int, str]]:
        """The oldest first, each id with its row number."""
        query = "SELECT number, id FROM jobs WHERE number > ? AND settled ORDER BY number LIMIT ?"
        return self._database.execute(query, row, limit).fetchall()

    def progress(self, job_id: str) -> str:
        """What a granted job is waiting for, if its record does not say."""
        return self._progress.get(job_id, "")

    def set_progress(self, job_id: str, text: str) -> None:
        """This is not stored. It lasts until the job's next change."""
        if (job := self.active.get(job_id)) and job.attempt:
            self._progress[job_id] = text[:2000]
            self._notify(job)

    def revisit(self, job_id: str) -> None:
        """Have the driver look at a job again, although its record has not changed."""
        self._outbox[job_id] = None
        self._outbox_changed.notify("filled")

    async def next_changes(self) -> list[str]:
        """Wait for changed jobs, and empty the outbox. Only the driver calls this."""
        if not self._outbox:
            self._outbox_changed.notify("emptied")
        await self._outbox_changed.until(lambda: self._outbox, None, "filled")
        changed, self._outbox = list(self._outbox), {}
        return changed

    async def caught_up(self) -> None:
        """Return once the driver has acted on every change so far."""
        while self._outbox:
            await self._outbox_changed.next("emptied")

    def resume(self) -> Iterator[JobRecord]:
        """After a start: the jobs that may call for something."""
        for job in self.unsettled():
            self.active.update(job)
            yield job

    def unsettled(self) -> Iterator[JobRecord]:
        return (self[job_id] for job_id in self.unsettled_ids())

    def unsettled_ids(self) -> list[str]:
        rows = self._database.execute("SELECT id FROM jobs WHERE NOT settled ORDER BY number")
        return [job_id for (job_id,) in rows]

    def unsettled_of(self, owner: Principal) -> int:
        query = "SELECT count(*) FROM jobs WHERE owner = ? AND NOT settled"
        return int(self._database.value(query, owner.uid))

    def following(self, after: int, limit: int) -> Iterator[tuple[int, JobRecord]]:
        """Every user's jobs, the oldest first, each with its row number."""
        query = "SELECT number, body FROM jobs WHERE number > ? ORDER BY number LIMIT ?"
        rows = self._database.execute(query, after, limit).fetchall()
        return ((number, decode(body, JobRecord)) for number, body in rows)

    def latest(
        self, owner: Principal, wanted: JobFilter, before: int | None, limit: int
    ) -> tuple[list[JobRecord], int | None]:
        """A page of the jobs that pass, the newest first, and the `before` of the next page if there is one."""
        numbers = self.summaries.latest(owner, wanted, before, limit + 1)
        page: list[JobRecord] = []
        size_bytes = 0
        for number in numbers:
            if len(page) == limit or size_bytes > PAGE_BYTES:
                return page, number + 1
            body = self._database.value("SELECT body FROM jobs WHERE number = ?", number)
            page.append(decode(body, JobRecord))
            size_bytes += len(body)
        return page, None

    def count(self, state: State, owner: Principal | None = None) -> int:
        query = "SELECT count(*) FROM jobs WHERE state = ?"
        if owner:
            return int(self._database.value(f"{query} AND owner = ?", state, owner.uid))
        return int(self._database.value(query, state))

    def changed_since(self, sequence: int, limit: int) -> sqlite3.Cursor:
        """For the standby: rows of a sequence number, a job's id, and its encoded record, which is empty if removed."""
        query = (
            "SELECT turn, id, body FROM jobs WHERE turn > ?1 "
            "UNION ALL SELECT turn, id, x'' FROM removed_jobs WHERE turn > ?1 ORDER BY turn LIMIT ?2"
        )
        return self._database.execute(query, sequence, limit)

    def last_sequence(self) -> int:
        return int(self._database.value(f"SELECT {_LAST_TURN}"))

    def sequence_of(self, job_id: str) -> int:
        return int(self._database.value("SELECT turn FROM jobs WHERE id = ?", job_id) or 0)

    def _written(self, job: JobRecord, body: bytes, was_unfinished: bool) -> None:
        assert self._uncommitted is not None
        if job.id in self._uncommitted:
            was_unfinished = self._uncommitted[job.id][1]
        self._uncommitted[job.id] = _Stored(job, len(body)), was_unfinished

    def _committed(self, stored: _Stored, was_unfinished: bool) -> None:
        job = stored.job
        self._cache[job.id] = stored
        self.active.update(job)
        self._progress.pop(job.id, None)
        if was_unfinished and job.final:
            self.unfinished -= 1
            log.info("job %s of %s: %s", job.id, job.owner, job.reason)
        elif not (was_unfinished or job.final):
            self.unfinished += 1
            log.debug("job %s of %s: taken, for %s", job.id, job.owner, job.request.app_label)
        self.revisit(job.id)
        self._notify(job)

    def _notify(self, job: JobRecord) -> None:
        self.revisions[job.owner] += 1
        for subject in (job.id, job.owner, None):
            self.changes.notify(subject)


def count_by_state(database: Database) -> dict[str, int]:
    """Reads the whole table, so run it in a thread."""
    return dict(database.execute("SELECT state, count(*) FROM jobs GROUP BY state"))


def _for_standby(job: JobRecord) -> object:
    """What the standby needs to know of a job. Other changes are not copied until one of these is."""
    unended = [attempt.id for attempt in job.unended]
    progress = job.final, job.grants, job.attempts, unended
    return progress, job.awaits, job.parts, job.later_batches, job.retried_as, job.short_logs
