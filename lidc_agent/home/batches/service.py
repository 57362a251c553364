"""Batches: which job each sample has now, and what they come to together."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.combine import combine_results
from lidc_agent.home.events import Cancelled
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.recent import Recent
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.protocol.batches import LEFT, Row, tally
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.data import JOBS, RESULTS
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import FINAL, State, Status
from lidc_agent.protocol.request import Request, SampleRef

CANCELLED_AT_ONCE = 500


class Batch(Model, frozen=True):
    app: str
    edition: str
    begun_at: float
    cancelled: bool = False
    # The key of the command that made it, and the digest of what decides its results. See `reruns`.
    series: bytes = b""
    rows_digest: bytes = b""
    # It reuses no job of another batch.
    afresh: bool = False
    # Within its series, the batch whose command was run last has the highest.
    run_number: int = 0


class Batches:
    def __init__(self, database: Database, records: JobStore, lake: Lake) -> None:
        self._database = database
        self._jobs = records
        self._lake = lake
        self._checking: Recent[str, None] = Recent(1024)
        records.on_write = self._written

    def owned_by(self, owner: Principal) -> list[tuple[str, Batch]]:
        rows = self._database.execute("SELECT id, body FROM batches WHERE owner = ?", owner.uid)
        return [(batch_id, decode(body, Batch)) for batch_id, body in rows]

    def get(self, batch: str, owner: Principal) -> Batch | None:
        body = self._database.value("SELECT body FROM batches WHERE id = ? AND owner = ?", batch, owner.uid)
        return decode(body, Batch) if body else None

    def status(self, batch_id: str) -> Status:
        batch = decode(self._database.value("SELECT body FROM batches WHERE id = ?", batch_id), Batch)
        counts = dict(
            self._database.execute(
                "SELECT state, count(*) FROM samples WHERE batch = ? GROUP BY state", batch_id
            )
        )
        total, state = sum(counts.values()), _together(set(counts), batch.cancelled)
        reason = f"{total:,} sample{'s' * (total != 1)}: {tally(counts)}"
        if state == "Pending" and not counts.keys() & {"Pending", "Running"}:
            reason += "; if the command that submits them has ended, run it again"
        return Status(batch_id, batch.app, state, reason, submitted_at=batch.begun_at, samples=total)

    def since(self, batch: str, turn: int, limit: int) -> list[tuple[int, str, int, str | None]]:
        """The turn, name, place and job of the samples that have changed."""
        query = (
            "SELECT turn, name, place, job FROM samples WHERE batch = ? AND turn > ? ORDER BY turn LIMIT ?"
        )
        return self._database.execute(query, batch, turn, limit).fetchall()

    def jobs(self, batch: str, *states: State) -> list[str]:
        rows = self._database.execute("SELECT job, state FROM samples WHERE batch = ? ORDER BY place", batch)
        return [job for job, state in rows if state in states]

    def rows(self, batch: str, start: int, limit: int) -> list[Row]:
        query = "SELECT name, mark FROM samples WHERE batch = ? AND place >= ? ORDER BY place LIMIT ?"
        return [Row(*row) for row in self._database.execute(query, batch, start, limit)]

    def marks(self, batch: str, state: State) -> dict[str, bytes]:
        query = "SELECT name, mark FROM samples WHERE batch = ? AND state = ?"
        return dict(self._database.execute(query, batch, state))

    def unfinished_outside(self, batch: str, other: str) -> int:
        """How many of its jobs wait or run, and are not also the other batch's."""
        query = (
            "SELECT count(*) FROM samples AS own WHERE batch = ? AND state IN ('Pending', 'Running') "
            "AND NOT EXISTS (SELECT 1 FROM samples WHERE batch = ? AND name = own.name AND job = own.job)"
        )
        return int(self._database.value(query, batch, other))

    def standing_job(self, batch: str, row: Row) -> JobRecord | None:
        """The batch's job for that sample, if it has given or will give the row's results."""
        job = self._jobs.get(self._job_of(batch, row.sample) or "")
        if not (job and job.sample and job.sample.mark[:16] == row.result_mark):
            return None
        if job.state == "Pending":  # Its size may be why it waits, so that must be the same too.
            return job if job.sample.mark == row.mark else None
        return job if job.state in ("Running", "Completed") and not self.has_lost_results(job) else None

    def has_lost_results(self, job: JobRecord) -> bool:
        return bool(job.result and self._lake.integrity.is_lost(job.result))

    async def check_results(self, batch: str, row: Row, wait_s: float) -> bool:
        """Look for damage in the results of the row's job, which then count as lost. Returns whether that is done."""
        job = self.standing_job(batch, row)
        if not (job and job.state == "Completed" and job.result):
            return True
        # A check that outlasted one call may have ended before the next, and must not be begun again for ever.
        if job.result in self._checking and not self._lake.integrity.is_being_checked(job.result):
            del self._checking[job.result]
            return True
        if await self._lake.integrity.check(job.result, wait_s) is None:
            self._checking[job.result] = None
            return False
        self._checking.pop(job.result, None)
        return True

    def open(self, batch_id: str, owner: Principal, batch: Batch, rows: Sequence[Row]) -> None:
        """Make a batch, or take one up again with the same samples. Their order and sizes may have changed."""
        execute = self._database.execute
        with self._database.transaction():
            self._save(batch_id, owner, batch)
            execute("UPDATE samples SET state = NULL WHERE batch = ? AND state = ?", batch_id, LEFT)
            for place, row in enumerate(rows):
                execute(
                    "INSERT INTO samples VALUES (?1, ?2, ?3, NULL, ?4, NULL, ?3 + 1) "
                    "ON CONFLICT DO UPDATE SET place = ?3, mark = ?4",
                    *(batch_id, row.sample, place, row.mark),
                )

    def admit(self, sample: SampleRef, request: Request, user: Principal) -> JobRecord | None:
        """Raise unless the batch has this row. Returns its job if it has one, as when a command runs twice at once."""
        batch, query = self.get(sample.batch, user), "SELECT mark FROM samples WHERE batch = ? AND name = ?"
        if not (batch and (mark := self._database.value(query, sample.batch, sample.name))):
            raise LidcError(f"{user} has no batch {sample.batch} with the sample {sample.name!r}")
        if batch.cancelled:
            raise LidcError(f"batch {sample.batch} has been cancelled")
        if (request.edition, sample.mark[:16]) != (batch.edition, mark[:16]):
            raise LidcError(
                f"batch {sample.batch} has other values for {sample.name!r}, or another version of the app"
            )
        return self.standing_job(sample.batch, Row(sample.name, sample.mark))

    def assign(self, batch: str, job: JobRecord) -> None:
        assert job.sample
        self._set(batch, job.sample.name, job.id, job.state)

    def adopt(self, job: JobRecord) -> None:
        """A job that comes from a lost home brings its batches, as far as those had been submitted."""
        for batch_id in job.batches:
            assert job.sample
            batch = Batch(job.request.app_label, job.request.edition, job.submitted_at)
            self._database.execute(
                "INSERT OR IGNORE INTO batches VALUES (?, ?, ?)", batch_id, job.owner.uid, encode(batch)
            )
            self._database.execute(
                "INSERT OR IGNORE INTO samples SELECT ?1, ?2, coalesce(max(turn), 0), NULL, ?3, NULL, 0 "
                "FROM samples WHERE batch = ?1",
                *(batch_id, job.sample.name, job.sample.mark),
            )

    async def cancel(self, batch_id: str, owner: Principal) -> None:
        """Of a large batch only a part, so that the call is answered in time. The caller asks again."""
        batch = self.get(batch_id, owner)
        if not batch or self.status(batch_id).state in FINAL:
            return
        self._save(batch_id, owner, replace(batch, cancelled=True))
        # Those that wait first, or they would take the room of the others.
        jobs = [*reversed(self.jobs(batch_id, "Pending")), *self.jobs(batch_id, "Running")]
        for number, job in enumerate(map(self._jobs.get, jobs[:CANCELLED_AT_ONCE]), 1):
            assert job and job.sample
            if not job.final and self._is_wanted_later(job, batch):
                self._set(batch_id, job.sample.name, None, LEFT)
            else:
                self._jobs.apply(job.id, Cancelled("cancelled with its batch"))
            if not number % 50:
                await asyncio.sleep(0)
        self._jobs.changes.notify(batch_id)

    def _is_wanted_later(self, job: JobRecord, batch: Batch) -> bool:
        """A user who has corrected her sheet cancels the first batch, and means the corrected one to go on."""
        others = (self.get(other, job.owner) for other in job.batches)
        return any(other and not other.cancelled and other.run_number > batch.run_number for other in others)

    async def gathered(self, batch: str, owner: Principal, sample: str) -> str:
        """The path of one dataset with a folder for that sample's results, or with "" for each sample's."""
        own = self._job_of(batch, sample)
        ids = [own] if own else [] if sample else self.jobs(batch, "Completed")
        results = (
            (job.sample.name, job.result)
            for job in map(self._jobs.get, ids)
            if job and job.sample and job.result
        )
        path = f"{JOBS}/{batch}/{(own or 'none') if sample else 'all'}/{RESULTS}"
        if own or not sample:
            await combine_results(self._lake, owner, results, path)
        return path

    def _job_of(self, batch: str, sample: str) -> str | None:
        job: str | None = self._database.value(
            "SELECT job FROM samples WHERE batch = ? AND name = ?", batch, sample
        )
        return job

    def _written(self, job: JobRecord, is_new: bool) -> None:
        """Within the transaction that writes the job."""
        for batch in job.batches:
            assert job.sample
            query = "SELECT state FROM samples WHERE batch = ? AND name = ? AND job = ?"
            state = self._database.value(query, batch, job.sample.name, job.id)
            if is_new or (state and state not in FINAL):
                self.assign(batch, job)

    def _set(self, batch: str, sample: str, job: str | None, state: str) -> None:
        self._database.execute(
            "UPDATE samples SET job = ?1, state = ?2, turn = 1 + (SELECT max(turn) FROM samples WHERE batch = ?3) "
            "WHERE batch = ?3 AND name = ?4",
            *(job, state, batch, sample),
        )
        self._jobs.changes.notify(batch)

    def _save(self, batch_id: str, owner: Principal, batch: Batch) -> None:
        self._database.execute("REPLACE INTO batches VALUES (?, ?, ?)", batch_id, owner.uid, encode(batch))


def _together(states: set[str | None], cancelled: bool) -> State:
    if "Running" in states or ("Pending" in states and not states <= {"Pending", None}):
        return "Running"
    if "Pending" in states or (None in states and not cancelled):
        return "Pending"
    if states == {"Completed"}:
        return "Completed"
    return "Failed" if "Failed" in states and not cancelled else "Cancelled"
