"""Watches a gang once it is granted. Its parts end together, and their outputs become one result."""

from functools import partial

from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.home.combine import combine_results
from lidc_agent.home.events import Cancelled, GangEnded, GangStarted
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks, insist
from lidc_agent.lake.service import Lake
from lidc_agent.protocol.data import JOBS, RESULTS
from lidc_agent.protocol.jobs import MAX_OUTPUT_NAMES
from lidc_agent.protocol.placement import Outcome
from lidc_agent.units import format_duration

_WITH_GANG = "cancelled with the rest of its gang"


class Gangs:
    def __init__(self, jobs: JobStore, lake: Lake) -> None:
        self._jobs = jobs
        self._lake = lake
        self._tasks = Tasks()
        self._wakes = Changes()

    async def close(self) -> None:
        await self._tasks.close()

    def watch(self, job: JobRecord) -> None:
        """For a gang, or for one of its parts."""
        if job.part and not job.final:
            self._tasks.start(insist(partial(self._keep_with_gang, job.id)), job.id)
        if job.parts and not job.final:
            self._tasks.start(insist(partial(self._watch, job.id, job.parts)), job.parts)
        gang_id = job.part.gang if job.part else job.id
        self._wakes.notify(gang_id)
        if job.final or not job.part:
            self._wakes.notify(("of", gang_id))

    async def _keep_with_gang(self, part_id: str) -> None:
        """Cancel a part once its gang has ended or has been granted anew, or if the gang's record was lost."""
        while (part := self._jobs.get(part_id)) and part.part and not part.final:
            gang = self._jobs.get(part.part.gang)
            if not gang or gang.final or part_id not in gang.parts:
                self._jobs.apply(part_id, Cancelled(_WITH_GANG))
            else:
                await self._wakes.next(("of", gang.id))

    async def _watch(self, gang_id: str, part_ids: tuple[str, ...]) -> None:
        began = monotonic()
        while (gang := self._jobs.get(gang_id)) and gang.parts == part_ids and not gang.final:
            assert gang.request.gang
            within_s = gang.request.gang.start_within_s
            parts = list(map(self._jobs.get, part_ids))
            is_late = monotonic() - began >= within_s
            if ending := await self._ending(gang, parts, within_s if is_late else None):
                self._jobs.apply(gang_id, ending)
            elif gang.state == "Pending" and all(part and part.state != "Pending" for part in parts):
                self._jobs.apply(gang_id, GangStarted())
            else:
                await self._wakes.next(
                    gang_id, began + within_s - monotonic() if gang.state == "Pending" else None
                )

    async def _ending(
        self, gang: JobRecord, found: list[JobRecord | None], late_s: int | None
    ) -> GangEnded | None:
        if len(parts := [part for part in found if part]) < len(found):
            return GangEnded("lost", "the record of a part was lost with its home")
        bars = tuple(bar for part in parts for bar in part.bars)
        for index, part in enumerate(parts):
            assert part.part
            where = f"part {index}, on {part.part.clusters[index]}"
            runners = (part.attempt.runner,) if part.attempt else part.failed_at
            if part.state == "Cancelled":
                return GangEnded("cancelled", f"{where}, was cancelled")
            if part.state == "Failed":
                outcome: Outcome = (
                    "failed" if part.by_program else "lost" if part.attempt or not runners else "withdrawn"
                )
                return GangEnded(
                    outcome,
                    f"{where}: {part.reason[:2000]}",
                    part.exit_code,
                    failed_at=runners,
                    bars=bars,
                    out_of_memory=part.out_of_memory,
                )
            if late_s and part.state == "Pending":
                reason = f"{where}, had not started within {format_duration(late_s)}: {part.reason[:2000]}"
                return GangEnded("lost", reason, failed_at=runners, bars=bars)
        if any(part.state != "Completed" for part in parts):
            return None
        path = f"{JOBS}/{gang.id}/{gang.base + gang.grants}/{RESULTS}"
        try:
            results = [(str(index), part.result) for index, part in enumerate(parts) if part.result]
            listing = await combine_results(self._lake, gang.owner, results, path)
        except Unwritable:
            raise
        except LidcError as error:
            return GangEnded("lost", f"its parts' outputs could not be put together: {error}")
        names = tuple(entry.path for entry in listing.entries[:MAX_OUTPUT_NAMES])
        return GangEnded("succeeded", f"completed {gang.reason.partition(' ')[2]}", 0, path, names)
