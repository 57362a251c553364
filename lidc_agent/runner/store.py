"""The record of each attempt that this runner was granted. Every change goes through here.

Unsettled attempts are also kept in memory. A commit calls nobody. It puts the attempt's id in an outbox, from which
`runner.driver` takes it and does what the new record calls for.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from msgspec import field

from lidc_agent.backends.interface import Workspace
from lidc_agent.host.audit import Audit
from lidc_agent.host.batcher import Batcher
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import insist
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.control import HereFilter, Pause
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import FINAL
from lidc_agent.protocol.placement import MAX_BATCH, AttemptId, Ending, Moved, Refusal
from lidc_agent.protocol.request import home_tag
from lidc_agent.runner.attempt import Attempt, Work, final_state
from lidc_agent.runner.events import Durability, Event, Staged, Stop
from lidc_agent.runner.lifecycle import StoredPhase, step, stored_phase

REMOVED_AT_ONCE = 100
# SQLite passes over this many rows in less time than it takes us to decode one.
SCANNED_PER_READ = 10
_MAY_PASS = (
    "(NOT settled OR written_at >= ?8 AND (state IS NULL OR "
    "(?4 = '' OR owner = ?4) AND (?5 = '' OR org = ?5) AND (?6 = '' OR app = ?6) AND (?7 = '' OR instr(?7, state))))"
)
# A Kubernetes Job's name is the beginning of its pod's. '.' is the character after '-'.
_UNSETTLED_OR_OF_BACKEND_ID = (
    "AND rowid IN (SELECT rowid FROM attempts WHERE NOT settled "
    "UNION SELECT rowid FROM attempts WHERE ?3 != '' AND backend_id >= ?3 AND backend_id < ?3 || '.')"
)
_DECLINED_EARLIER = Refusal("it declined this grant earlier, and has since removed the reason")


class StoredAttempt(Model, frozen=True):
    """The part of an `Attempt` that outlasts a restart. A declined grant has a `refusal` in place of `work`."""

    id: AttemptId
    home: Principal
    phase: StoredPhase
    work: Work | None = None
    refusal: Refusal | None = None
    stopping: bool = False
    stop_cause: str = field(name="cause", default="")
    started: bool = False
    queued: str = ""
    ending: Ending | None = None
    staging: str = ""
    moved: Moved = Moved()
    bars_job: bool = False
    backend_id: str = ""


class AttemptStore:
    def __init__(self, database: Database, audit: Audit, work_folder: Path) -> None:
        self._database = database
        self._audit = audit
        self._work_folder = work_folder
        rows = database.execute("SELECT body FROM attempts WHERE NOT settled")
        loaded = (self._load(decode(body, StoredAttempt)) for (body,) in rows)
        # The unsettled attempts. Only this class changes it.
        self.live = {attempt.id: attempt for attempt in loaded}
        # Within a transaction: the new records.
        self._uncommitted: dict[AttemptId, Attempt] | None = None
        self._outbox = dict.fromkeys(self.live)
        self._outbox_filled = asyncio.Event()
        self._group_commit = Batcher(self._commit_group, MAX_BATCH)

    async def close(self) -> None:
        await self._group_commit.close()

    @contextmanager
    def transaction(self, synced: bool = True) -> Iterator[None]:
        """Commit several changes, and any other statements, at once. Memory changes only if the commit succeeds."""
        if self._uncommitted is not None:
            yield
            return
        changed: dict[AttemptId, Attempt] = {}
        self._uncommitted = changed
        try:
            with self._database.transaction(synced):
                yield
        finally:
            self._uncommitted = None
        for attempt in changed.values():
            self._committed(attempt)

    def accept(self, key: AttemptId, home: Principal, work: Work, launches_at_once: bool = False) -> None:
        attempt = Attempt(key, home, work, self._workspace(key), launches_at_once=launches_at_once)
        with self.transaction():
            self._write(_to_store(attempt))
            detail = f"job {key.job} from {home}: {work.app}, {work.size}"
            self._audit.record("accepted", work.owner, detail)
            self._changed(attempt)

    def decline(self, key: AttemptId, home: Principal, refusal: Refusal) -> None:
        self._write(StoredAttempt(key, home, "settled", refusal=refusal))

    def apply(self, key: AttemptId, event: Event) -> None:
        """Does nothing if the event is stale or the attempt is settled. Raises Unwritable if a write fails."""
        committed = self.live.get(key)
        before = self._uncommitted.get(key, committed) if self._uncommitted else committed
        if before is None or (attempt := step(before, event)) is before:
            return
        if event.durability is Durability.URGENT and committed:
            self._committed(step(committed, event))
        if self._durability(key, event) is not Durability.MEMORY:
            self._write(_to_store(attempt))
        self._changed(attempt)

    async def record(self, key: AttemptId, event: Event) -> None:
        """Like `apply`, but share the commit with other attempts, and wait while the database cannot be written."""
        if self._durability(key, event) in (Durability.MEMORY, Durability.URGENT):
            await insist(lambda: self.apply(key, event))
        else:
            await insist(lambda: self._group_commit.submit(None, (key, event)))

    def _durability(self, key: AttemptId, event: Event) -> Durability:
        is_written = isinstance(event, Staged) and key in self.live and self.live[key].launches_at_once
        return Durability.MEMORY if is_written else event.durability

    async def _commit_group(self, _: None, group: list[tuple[AttemptId, Event]]) -> list[None]:
        with self.transaction(synced=any(event.durability is Durability.SYNCED for _, event in group)):
            for key, event in group:
                self.apply(key, event)
        return [None] * len(group)

    async def stop(self, key: AttemptId, cause: str = "") -> None:
        await self.record(key, Stop(cause))

    def take_changes(self) -> list[Attempt]:
        """Empty the outbox. Only the driver calls this."""
        changed = [self.live[key] for key in self._outbox if key in self.live]
        self._outbox.clear()
        self._outbox_filled.clear()
        return changed

    async def wait_for_changes(self) -> None:
        await self._outbox_filled.wait()

    def stored(self, home: Principal, key: AttemptId) -> StoredAttempt | None:
        query = "SELECT body FROM attempts WHERE job = ? AND home = ? AND attempt = ?"
        body = self._database.value(query, key.job, home.uid, key.number)
        if body:
            return decode(body, StoredAttempt)
        query = "SELECT declined FROM removed_attempts WHERE digest = ?"
        if (declined := self._database.value(query, _digest(home, key))) is None:
            return None
        return StoredAttempt(key, home, "settled", refusal=_DECLINED_EARLIER if declined else None)

    def has_settled(self, workspace: Workspace) -> bool:
        job, _, number = workspace.name.rpartition("-")
        query = "SELECT 1 FROM attempts WHERE job = ? AND CAST(attempt AS TEXT) = ? AND settled"
        return bool(self._database.value(query, job, number))

    def remove_settled(self, before: float) -> Iterator[None]:
        """Replace old records with a digest, by which a repeated grant is known. Yields after each small step."""
        execute = self._database.execute
        query = "SELECT rowid, body FROM attempts WHERE settled AND written_at < ? LIMIT ?"
        while rows := execute(query, before, REMOVED_AT_ONCE).fetchall():
            with self.transaction(synced=False):
                for row, body in rows:
                    stored = decode(body, StoredAttempt)
                    digest = _digest(stored.home, stored.id)
                    execute("REPLACE INTO removed_attempts VALUES (?, ?)", digest, stored.refusal is not None)
                    execute("DELETE FROM attempts WHERE rowid = ?", row)
            yield

    def of_home(self, home: Principal, after: AttemptId | None, limit: int) -> list[StoredAttempt]:
        start = (after.job, after.number) if after else (f"{home_tag(home)}-", 0)
        rows = self._database.execute(
            "SELECT body FROM attempts WHERE job >= ?1 AND (job, attempt) > (?1, ?2) AND job < ?3 AND home = ?4 "
            "ORDER BY job, attempt LIMIT ?5",
            *(*start, f"{home_tag(home)}.", home.uid, limit),  # '.' is the character after '-'.
        )
        return [decode(body, StoredAttempt) for (body,) in rows]

    def bar_on(self, job: str, home: Principal) -> str | None:
        """The reason, if the admin has ended an attempt of that job here, or a part of that gang."""
        body = self._database.value("SELECT body FROM attempts WHERE barred = ? AND home = ?", job, home.uid)
        if body is None:
            return None
        stored = decode(body, StoredAttempt)
        return stored.ending.reason if stored.ending and stored.ending.bars_job else stored.stop_cause

    def accepted(
        self, wanted: HereFilter, before: int | None, limit: int
    ) -> tuple[list[tuple[int, Attempt]], int | None]:
        """Attempts that may pass the filter, with their numbers and the newest first; and the next `before`.

        The caller must still apply the filter, since an unsettled attempt or one from 0.1.0 always passes here.
        """
        database = self._database
        top = before or (database.value("SELECT max(rowid) FROM attempts") or 0) + 1
        is_indexed = bool(wanted.backend_id or (wanted.states and not set(wanted.states) & set(FINAL)))
        bottom = 0 if is_indexed else top - SCANNED_PER_READ * limit
        user, at, users_org = wanted.user.partition("@")
        rows = database.execute(
            f"SELECT rowid, body FROM attempts WHERE rowid < ?1 AND rowid >= ?2 AND {_MAY_PASS} "
            f"{_UNSETTLED_OR_OF_BACKEND_ID if is_indexed else ''} ORDER BY rowid DESC LIMIT ?9",
            *(top, bottom, wanted.backend_id, user, users_org if at else wanted.org, wanted.app),
            *(",".join(wanted.states), wanted.since or 0, limit),
        ).fetchall()
        found = ((number, decode(body, StoredAttempt)) for number, body in rows)
        attempts = [(number, self._current(stored)) for number, stored in found if stored.work]
        if len(rows) == limit:
            return attempts, rows[-1][0]
        has_older = database.value("SELECT 1 FROM attempts WHERE rowid < ? LIMIT 1", bottom)
        return attempts, bottom if has_older else None

    def _current(self, stored: StoredAttempt) -> Attempt:
        live = self.live.get(stored.id)
        return live if live and live.home == stored.home else self._load(stored)

    def latest(self, job: str, owner: Principal) -> Attempt | None:
        """The last attempt that was accepted for that user's job."""
        rows = self._database.execute("SELECT body FROM attempts WHERE job = ? ORDER BY attempt DESC", job)
        for (body,) in rows.fetchall():
            stored = decode(body, StoredAttempt)
            if stored.work and stored.work.owner == owner:
                return self.live.get(stored.id) or self._load(stored)
        return None

    def _workspace(self, key: AttemptId) -> Workspace:
        return Workspace(self._work_folder / f"{key.job}-{key.number}")

    def _load(self, stored: StoredAttempt) -> Attempt:
        assert stored.work
        return Attempt(
            stored.id,
            stored.home,
            stored.work,
            self._workspace(stored.id),
            stored.phase,
            stopping=stored.stopping,
            stop_cause=stored.stop_cause,
            staging=stored.staging,
            moved=stored.moved,
            queued=stored.queued,
            started=stored.started,
            ending=stored.ending,
            bars_job=stored.bars_job,
            backend_id=stored.backend_id,
        )

    def _write(self, stored: StoredAttempt) -> None:
        work = stored.work
        self._database.execute(
            # An update keeps the row's number, by which attempts are listed.
            "INSERT INTO attempts "
            "(home, job, attempt, settled, body, backend_id, written_at, barred, state, owner, org, app) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
            "settled = ?4, body = ?5, backend_id = ?6, written_at = ?7, barred = ?8, "
            "state = ?9, owner = ?10, org = ?11, app = ?12",
            *(stored.home.uid, stored.id.job, stored.id.number, stored.phase == "settled", encode(stored)),
            stored.backend_id or None,
            self._audit.now(),
            _barred(stored),
            final_state(stored.ending) if stored.ending else None,
            *((work.owner.name, work.owner.org.name, work.app) if work else (None, None, None)),
        )

    def _changed(self, attempt: Attempt) -> None:
        if self._uncommitted is None:
            self._committed(attempt)
        else:
            self._uncommitted[attempt.id] = attempt

    def _committed(self, attempt: Attempt) -> None:
        if attempt.phase == "settled":
            self.live.pop(attempt.id, None)
            return
        self.live[attempt.id] = attempt
        self._outbox[attempt.id] = None
        self._outbox_filled.set()


def _barred(stored: StoredAttempt) -> str | None:
    """The id of the job that must not come back. For a part that is its gang, whose next parts have new ids."""
    if not (stored.bars_job or (stored.ending and stored.ending.bars_job)):
        return None
    return stored.work.part.gang if stored.work and stored.work.part else stored.id.job


def _digest(home: Principal, key: AttemptId) -> bytes:
    return sha256(f"{home.uid} {key.job} {key.number}".encode()).digest()[:16]


class PauseStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self) -> Pause | None:
        body = self._database.value("SELECT body FROM pause")
        return decode(body, Pause) if body else None

    def write(self, pause: Pause | None) -> None:
        if pause:
            self._database.execute("REPLACE INTO pause VALUES (0, ?)", encode(pause))
        else:
            self._database.execute("DELETE FROM pause")


def _to_store(attempt: Attempt) -> StoredAttempt:
    return StoredAttempt(
        attempt.id,
        attempt.home,
        stored_phase(attempt),
        attempt.work,
        stopping=attempt.stopping,
        stop_cause=attempt.stop_cause,
        started=attempt.started,
        queued=attempt.queued,
        ending=attempt.ending,
        staging=attempt.staging,
        moved=attempt.moved,
        bars_job=attempt.bars_job,
        backend_id=attempt.backend_id,
    )
