"""Batches: which job each sample has now, and what they come to together."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from lidc_agent.channel.callee import Asked
from lidc_agent.errors import LidcError
from lidc_agent.home.combining import combine_results
from lidc_agent.home.events import Cancelled
from lidc_agent.home.job import Job
from lidc_agent.home.records import Records
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import batches
from lidc_agent.protocol.batches import Plan, Planned, tally
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.data import JOBS, RESULTS, path_problem
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import State, Status
from lidc_agent.protocol.request import Request, Sample, job_id

CANCELLED_AT_ONCE = 500


class Batch(Model, frozen=True):
    app: str
    edition: str
    begun_at: float
    cancelled: bool = False


class Batches:
    def __init__(self, node: Node, database: Database, records: Records, lake: Lake) -> None:
        # A batch can end with no job ending, when it loses the samples that it had yet to get.
        self.on_plan: Callable[[str], None] = lambda batch: None
        self._node = node
        self._database = database
        self._records = records
        self._lake = lake
        records.on_write = self._written
        lake.store.batch_of = lambda job_id: job.batch if (job := records.get(job_id)) else None
        node.callee.serve(batches.PLAN, self._plan)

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

    def since(
        self, batch: str, turn: int, limit: int
    ) -> list[tuple[int, str, int, str | None, bytes | None]]:
        """The turn, name, place, job and mark of the samples that have changed."""
        query = "SELECT turn, name, place, job, mark FROM samples WHERE batch = ? AND turn > ? ORDER BY turn LIMIT ?"
        return self._database.execute(query, batch, turn, limit).fetchall()

    def jobs(self, batch: str, *states: State) -> list[str]:
        rows = self._database.execute("SELECT job, state FROM samples WHERE batch = ? ORDER BY place", batch)
        return [job for job, state in rows if state in states]

    def admit(self, sample: Sample, request: Request, user: Principal) -> str | None:
        """Returns the job that the sample has had until now."""
        batch, query = self.get(sample.batch, user), "SELECT job FROM samples WHERE batch = ? AND name = ?"
        if not (batch and (row := self._database.execute(query, sample.batch, sample.name).fetchone())):
            raise LidcError(f"{user} has no batch {sample.batch} with the sample {sample.name!r}")
        if batch.cancelled:
            raise LidcError(f"batch {sample.batch} has been cancelled")
        if request.edition != batch.edition:
            raise LidcError(
                f"batch {sample.batch} has been begun again, with another version of {request.app}"
            )
        earlier: str | None = row[0]
        return earlier

    def adopt(self, job: Job) -> None:
        """A job that comes from a lost home brings its batch, as far as that had been submitted."""
        if sample := job.sample:
            batch = Batch(job.request.app_label, job.request.edition, job.submitted_at)
            self._database.execute(
                "INSERT OR IGNORE INTO batches VALUES (?, ?, ?)", sample.batch, job.owner.uid, encode(batch)
            )
            self._database.execute(
                "INSERT OR IGNORE INTO samples SELECT ?1, ?2, coalesce(max(turn), 0), NULL, NULL, NULL, 0 "
                "FROM samples WHERE batch = ?1",
                sample.batch,
                sample.name,
            )

    async def cancel(self, batch_id: str, owner: Principal) -> None:
        """Of a large batch only a part, so that the call is answered in time. The caller asks again."""
        batch = self.get(batch_id, owner)
        if batch and self.status(batch_id).state in ("Pending", "Running"):
            self._save(batch_id, owner, replace(batch, cancelled=True))
            # Those that wait first, or they would take the room of the others.
            jobs = [*reversed(self.jobs(batch_id, "Pending")), *self.jobs(batch_id, "Running")]
            await self._cancel_jobs(jobs[:CANCELLED_AT_ONCE], "cancelled with its batch")
            self._records.changes.notify(batch_id)

    async def _cancel_jobs(self, jobs: list[str], reason: str) -> None:
        for number, job in enumerate(jobs, 1):
            self._records.apply(job, Cancelled(reason))
            if not number % 50:
                await asyncio.sleep(0)

    async def gathered(self, batch: str, owner: Principal, sample: str) -> str:
        """The path of one dataset with a folder for that sample's results, or with "" for each sample's."""
        own = self._database.value("SELECT job FROM samples WHERE batch = ? AND name = ?", batch, sample)
        ids = [own] if own else [] if sample else self.jobs(batch, "Completed")
        results = (
            (job.sample.name, job.result)
            for job in map(self._records.get, ids)
            if job and job.sample and job.result
        )
        path = f"{JOBS}/{batch}/{(own or 'none') if sample else 'all'}/{RESULTS}"
        if own or not sample:
            await combine_results(self._lake, owner, results, path)
        return path

    def _written(self, job: Job, is_new: bool) -> None:
        """Within the transaction that writes the job."""
        if sample := job.sample:
            self._database.execute(
                "UPDATE samples SET job = ?1, mark = ?2, state = ?3, "
                "turn = 1 + (SELECT max(turn) FROM samples WHERE batch = ?4) "
                "WHERE batch = ?4 AND name = ?5 AND (?6 OR job = ?1)",
                job.id,
                sample.mark,
                job.state,
                sample.batch,
                sample.name,
                is_new,
            )
            self._records.changes.notify(sample.batch)

    def _save(self, batch_id: str, owner: Principal, batch: Batch) -> None:
        self._database.execute("REPLACE INTO batches VALUES (?, ?, ?)", batch_id, owner.uid, encode(batch))

    async def _plan(self, asked: Asked[Plan]) -> Planned:
        plan, execute = asked.body, self._database.execute
        batch_id = job_id(self._node.me, b"batch of " + asked.by.uid.encode(), plan.key)
        batch = self.get(batch_id, asked.by)
        if not plan.samples:
            return Planned(batch_id, batch.edition if batch else "")
        if any("/" in name or path_problem(name) for name in plan.samples):
            raise LidcError("a sample's name must be fit for a folder")
        had = dict(execute("SELECT name, job FROM samples WHERE batch = ?", batch_id))
        kept = had.keys() & set(plan.samples) if batch and batch.edition == plan.edition else set()
        turn = self._database.value("SELECT max(turn) FROM samples WHERE batch = ?", batch_id) or 0
        with self._database.transaction():
            self._save(
                batch_id,
                asked.by,
                Batch(plan.app, plan.edition, batch.begun_at if batch else self._node.host.now()),
            )
            for name in had.keys() - kept:
                execute("DELETE FROM samples WHERE batch = ? AND name = ?", batch_id, name)
            for place, name in enumerate(plan.samples):
                added = "INSERT INTO samples VALUES (?1, ?2, ?3, NULL, NULL, NULL, ?4)"
                execute(
                    f"{added} ON CONFLICT DO UPDATE SET place = ?3", batch_id, name, place, turn + 1 + place
                )
        dropped = [job for name, job in had.items() if job and name not in kept]
        await self._cancel_jobs(dropped, "its batch was run again without it")
        self.on_plan(batch_id)
        return Planned(batch_id, plan.edition)


def _together(states: set[State | None], cancelled: bool) -> State:
    if "Running" in states or ("Pending" in states and not states <= {"Pending", None}):
        return "Running"
    if "Pending" in states or (None in states and not cancelled):
        return "Pending"
    if states == {"Completed"}:
        return "Completed"
    return "Failed" if "Failed" in states and not cancelled else "Cancelled"
