"""Handles requests for a job's log: from its runner while it runs, and afterwards from its record or the lake."""

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.events import ShortLogDropped
from lidc_agent.home.failover.reads import FailoverReads
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.lookup import Lookup
from lidc_agent.host.clock import monotonic
from lidc_agent.lake.service import Lake
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.feed import LONG_HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES, LOGS, LogPage, LogPosition
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.caller import TIMEOUT_S


class Logs:
    def __init__(self, rpc: Rpc, lookup: Lookup, lake: Lake, failover: FailoverReads) -> None:
        self._rpc = rpc
        self._lookup = lookup
        self._lake = lake
        self._failover = failover
        rpc.serve(LOGS, self._logs)
        lake.catalog.short_log_stored.connect(self._short_log_stored)

    def _short_log_stored(self, path: str) -> None:
        self._lookup.jobs.apply(path.split("/")[1], ShortLogDropped(path))

    async def _logs(self, asked: Asked[LogPosition]) -> LogPage:
        position = asked.body
        if page := await self._failover.log(asked):
            return page
        job = await self.job_with_log(position.job, asked.by)
        if attempt := self.attempt_with_log(job):
            try:
                return await self._from_runner(attempt, position)
            except LidcError as error:
                job = self._lookup.jobs[job.id]
                if job.may_be_running:
                    raise Unreachable(f"the log is still at its runner: {error}") from None
        return await self.from_home(job, position)

    async def job_with_log(self, job_id: str, user: Principal) -> JobRecord:
        job = await self._lookup.owned(job_id, user)
        if job is None:
            raise LidcError(f"{job_id} is a batch; `lidc jobs` lists the id of each sample's job")
        if job.parts:
            raise LidcError(f"{job.id} is a gang, and each part has its own log: {', '.join(job.parts)}")
        return job

    def attempt_with_log(self, job: JobRecord) -> Attempt | None:
        """The attempt whose runner has the job's log, if we do not have it."""
        return job.attempt if job.attempt and job.attempt.phase in ("accepted", "queued", "started") else None

    async def wait_at_runner(self, attempt: Attempt, position: LogPosition) -> None:
        """Return when the log has grown. Raises if the runner cannot tell."""
        wanted, timeout_s = _range(attempt, position), LONG_HOLD_S + TIMEOUT_S
        while True:
            asked_at = monotonic()
            growth = await self._rpc.call(attempt.runner, placement.AWAIT_LOG, wanted, timeout_s=timeout_s)
            # A runner that does not hold its answer must not keep us busy.
            if growth.has_grown or monotonic() - asked_at < LONG_HOLD_S / 2:
                return

    async def _from_runner(self, attempt: Attempt, position: LogPosition) -> LogPage:
        tail = await self._rpc.call(attempt.runner, placement.TAIL, _range(attempt, position), timeout_s=2)
        return LogPage(attempt.id.number, tail.content[:LOG_PAGE_BYTES])

    async def from_home(self, job: JobRecord, position: LogPosition) -> LogPage:
        if job.log is None:
            return LogPage(position.attempt, final=job.final)
        stored = None if job.log_text else self._lake.catalog.version(job.log)
        if stored is None and not job.log_text:
            raise LidcError(f"the log of job {job.id} has been removed, or was damaged and dropped")
        number = int(job.log.rpartition("/")[2].removesuffix(".log"))
        offset = position.offset if position.attempt == number else 0
        total_bytes = stored.manifest.size_bytes if stored else len(job.log_text)
        if position.last_bytes is not None:
            offset = max(0, total_bytes - position.last_bytes)
        if stored is None:
            return LogPage(number, job.log_text[offset:], job.final)
        content = await self._lake.contents.load(stored.content)
        await self._lake.integrity.require_sound(stored.manifest, content, wait_s=None)
        size = max(0, min(LOG_PAGE_BYTES, total_bytes - offset))
        text = await self._lake.contents.reader(content)(offset, size)
        return LogPage(number, text, job.final and offset + size >= total_bytes)


def _range(attempt: Attempt, position: LogPosition) -> placement.LogRange:
    return placement.LogRange(attempt.id, position.offset if position.attempt == attempt.id.number else 0)
