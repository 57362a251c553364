"""Erases the short logs in job records once they are older than `keep_results`. The lake expires the longer ones."""

import asyncio

from lidc_agent.home.events import ShortLogDropped
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.tasks import insist
from lidc_agent.lake.service import TIDY_EVERY_S, Lake
from lidc_agent.units import parse_duration

PAGE = 200


class ShortLogExpiry:
    def __init__(self, jobs: JobStore, lake: Lake) -> None:
        self._jobs = jobs
        self._lake = lake
        # Each job up to this row has no short log left, or is in `_passed`.
        self._row = 0
        # The jobs that were submitted long enough ago, but ended later or have yet to.
        self._passed: list[str] = []

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TIDY_EVERY_S)
            if self._lake.options.keep_results:
                await insist(self._sweep)

    async def _sweep(self) -> None:
        before = self._lake.clock.now() - parse_duration(self._lake.options.keep_results or "")
        passed: list[str] = []
        for start in range(0, len(self._passed), PAGE):
            passed += await self._erase(self._passed[start : start + PAGE], before)
        self._passed = passed
        while page := self._submitted_before(before):
            self._passed += await self._erase(list(page.values()), before)
            self._row = max(page)

    def _submitted_before(self, before: float) -> dict[int, str]:
        """The next jobs' ids, by their rows."""
        page = {}
        for row, job in self._jobs.following(self._row, PAGE):
            if job.submitted_at >= before:
                break
            page[row] = job.id
        return page

    async def _erase(self, job_ids: list[str], before: float) -> list[str]:
        """Returns the jobs that must be looked at again."""
        later = []
        with self._jobs.transaction():
            for job in filter(None, map(self._jobs.get, job_ids)):
                if not job.final or job.history[-1].at >= before:
                    later.append(job.id)
                else:
                    self._jobs.apply(job.id, *map(ShortLogDropped, job.short_logs))
        await asyncio.sleep(0)
        return later
