"""Decides which batch a command means, and lets it reuse the jobs of the command's earlier batches.

A batch's rows never change, so its id always gives the results that it was printed for. The batches that one command
makes, as its sheet or files are edited, form a *series*. A new batch shares the jobs of the rows that are unchanged.
Nothing here cancels a job.
"""

import asyncio
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.batches.upgrades import Outdated, Upgrades
from lidc_agent.home.events import AddedToBatch
from lidc_agent.home.store.batches import Batch
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.batches import (
    LATEST_BATCH,
    PLAN,
    REUSE,
    BatchPlan,
    LatestBatch,
    PlannedBatch,
    Reuse,
    Reused,
    Row,
    Series,
)
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import path_problem
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.request import check_name, job_id
from lidc_agent.rpc.callee import Asked

# Rows for each call, so that it is answered in time.
REUSED_AT_ONCE = 500


class Reruns:
    def __init__(self, rpc: Rpc, batches: Batches, jobs: JobStore, upgrades: Upgrades) -> None:
        self._me = rpc.me
        self._batches = batches
        self._store = batches.store
        self._jobs = jobs
        self._upgrades = upgrades
        rpc.serve(LATEST_BATCH, self._latest)
        rpc.serve(PLAN, self._plan)
        rpc.serve(REUSE, self._reuse)

    def _series(self, owner: Principal, key: bytes) -> dict[str, Batch]:
        """The batches of one command, by id. The one that was run last comes first."""
        # A batch that format 1 stored has no `series`. Its id follows from the key alone.
        by_id = self._new_id(owner, key)
        found = [
            (id, batch) for id, batch in self._store.owned_by(owner) if batch.series == key or id == by_id
        ]
        return dict(sorted(found, key=lambda item: -item[1].run_number))

    def _sources(self, owner: Principal, key: bytes, edition: str) -> list[str]:
        return [id for id, batch in self._series(owner, key).items() if batch.edition == edition]

    def _new_id(self, owner: Principal, seed: bytes) -> str:
        return job_id(self._me, b"batch of " + owner.uid.encode(), seed)

    async def _latest(self, asked: Asked[Series]) -> LatestBatch:
        series = self._series(asked.by, asked.body.key)
        return next((LatestBatch(id, batch.edition) for id, batch in series.items()), LatestBatch())

    async def _plan(self, asked: Asked[BatchPlan]) -> PlannedBatch:
        plan, owner = asked.body, asked.by
        if any("/" in row.sample or path_problem(row.sample) for row in plan.rows):
            raise LidcError("a sample's name must be fit for a folder")
        if len({row.sample for row in plan.rows}) < len(plan.rows):
            raise LidcError("two samples of the batch have one name")
        check_name(plan.name, plan.labels)
        earlier = [] if plan.afresh else self._sources(owner, plan.key, plan.edition)
        if (outdated := await self._upgrades.outdated((owner, plan.nonce), plan.edition, earlier)) is None:
            return PlannedBatch()
        series, rows_digest = self._series(owner, plan.key), _digest(plan)
        batch_id = next((id for id, batch in series.items() if batch.rows_digest == rows_digest), None)
        is_outdated = any(batch_id in batch_ids for batch_ids in outdated.values())
        if batch_id is None or plan.afresh or is_outdated or self._waits_with_other_size(batch_id, plan.rows):
            batch_id = self._new_id(owner, plan.key + plan.nonce)
        batch = series.get(batch_id) or Batch(
            plan.app, plan.edition, self._jobs.now(), False, plan.key, rows_digest, plan.afresh
        )
        run_number = 1 + max((other.run_number for other in series.values()), default=0)
        batch = replace(batch, cancelled=False, run_number=run_number, name=plan.name, labels=plan.labels)
        self._store.open(batch_id, owner, batch, plan.rows)
        return PlannedBatch(batch_id, upgraded=any(next(iter(earlier)) in ids for ids in outdated.values()))

    def _waits_with_other_size(self, batch_id: str, rows: tuple[Row, ...]) -> bool:
        """Such a job may be waiting because of its size. It stays in its batch, and a new batch gets a new job."""
        waiting = self._store.marks(batch_id, "Pending")
        return any(waiting.get(row.sample, row.mark) != row.mark for row in rows)

    async def _reuse(self, asked: Asked[Reuse]) -> Reused:
        batch_id, start = asked.body.batch, asked.body.start
        if (batch := self._store.get(batch_id, asked.by)) is None:
            raise LidcError(f"{asked.by} has no batch {batch_id}")
        others = [id for id in self._series(asked.by, batch.series) if id != batch_id]
        sources = (
            []
            if batch.afresh
            else [id for id in self._sources(asked.by, batch.series, batch.edition) if id != batch_id]
        )
        outdated = await self._upgrades.outdated((asked.by, asked.body.nonce), batch.edition, sources)
        if outdated is None:
            return Reused(next=start)
        rows = self._store.rows(batch_id, start, REUSED_AT_ONCE)
        until = monotonic() + HOLD_S
        for number, row in enumerate(rows):
            if monotonic() > until or not await self._check_results(row, [batch_id, *sources], until):
                return Reused(next=start + number)
            if sources and not self._batches.standing_job(batch_id, row):
                self._share(batch_id, row, sources, outdated)
            if number % 50 == 49:
                await asyncio.sleep(0)
        if len(rows) == REUSED_AT_ONCE:
            return Reused(next=start + len(rows))
        counts = {id: self._store.unfinished_outside(id, batch_id) for id in others}
        return Reused(unneeded=dict([(id, count) for id, count in counts.items() if count][:5]))

    async def _check_results(self, row: Row, batches: list[str], until: float) -> bool:
        """Check the row's job in each batch, until one still stands. Returns whether that was done in time."""
        for batch_id in batches:
            if not await self._batches.check_results(batch_id, row, max(0, until - monotonic())):
                return False
            if self._batches.standing_job(batch_id, row):
                break
        return True

    def _share(self, batch_id: str, row: Row, sources: list[str], outdated: Outdated) -> None:
        for source in sources:
            if (job := self._batches.standing_job(source, row)) and job.installation not in outdated:
                with self._jobs.transaction():
                    self._jobs.apply(job.id, AddedToBatch(batch_id))
                    self._store.assign(batch_id, job)
                return


def _digest(plan: BatchPlan) -> bytes:
    """Of all that decides the batch's results. The order of its rows and their sizes do not."""
    rows = sorted((row.sample, row.result_mark) for row in plan.rows)
    return sha256(repr((plan.edition, rows)).encode()).digest()
