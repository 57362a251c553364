"""Handles requests for a job's log: from its runner while it runs, and afterwards from its record or the lake."""

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.events import ShortLogDropped
from lidc_agent.home.failover.reads import FailoverReads
from lidc_agent.home.job import Attempt, AttemptLog, JobRecord
from lidc_agent.home.lookup import Lookup
from lidc_agent.host.clock import monotonic
from lidc_agent.lake.service import Lake
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.feed import LONG_HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES, LOGS, LogFile, LogPage, LogPosition, stream_problem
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
        if position.ordinal > job.attempts:
            raise LidcError(f"job {job.id} has no attempt {position.ordinal}; it has had {job.attempts}")
        if attempt := self.attempt_with_log(job, position.ordinal):
            try:
                return await self._from_runner(job, attempt, position)
            except LidcError as error:
                job = self._lookup.jobs[job.id]
                if job.may_be_running and (
                    self.attempt_with_log(job, position.ordinal) or not position.ordinal
                ):
                    raise Unreachable(f"the log is still at its runner: {error}") from None
        return await self._from_home(job, position)

    async def job_with_log(self, job_id: str, user: Principal) -> JobRecord:
        job = await self._lookup.owned(job_id, user)
        if job is None:
            raise LidcError(f"{job_id} is a batch; `lidc jobs` lists the id of each sample's job")
        if job.parts:
            raise LidcError(f"{job.id} is a gang, and each part has its own log: {', '.join(job.parts)}")
        return job

    def attempt_with_log(self, job: JobRecord, ordinal: int = 0) -> Attempt | None:
        """The attempt whose runner has the job's log, if we do not have it."""
        attempt = job.attempt
        if ordinal:
            attempt = next((a for a in job.unended if (a.ordinal or job.attempts) == ordinal), None)
        return attempt if attempt and attempt.phase in ("accepted", "queued", "started") else None

    def has_more_at_home(self, job: JobRecord, position: LogPosition, files: tuple[LogFile, ...]) -> bool:
        """`position.offset` is the sum of what has been read of the files."""
        if (log := job.latest_log) is None:
            return False
        size_bytes = 0
        for holder in filter(None, map(log.holder_of, files)):
            path = job.log_path(log.number, holder)
            stored = self._lake.catalog.version(path)
            size_bytes += stored.manifest.size_bytes if stored else len(job.short_logs.get(path, b""))
        return size_bytes > (position.offset if position.attempt == log.number else 0)

    async def wait_at_runner(
        self, attempt: Attempt, position: LogPosition, files: tuple[LogFile, ...]
    ) -> None:
        """Return when the log has grown. Raises if the runner cannot tell."""
        wanted, timeout_s = _range(attempt, position, files), LONG_HOLD_S + TIMEOUT_S
        while True:
            asked_at = monotonic()
            growth = await self._rpc.call(attempt.runner, placement.AWAIT_LOG, wanted, timeout_s=timeout_s)
            # A runner that does not hold its answer must not keep us busy.
            if growth.has_grown or monotonic() - asked_at < LONG_HOLD_S / 2:
                return

    async def _from_runner(self, job: JobRecord, attempt: Attempt, position: LogPosition) -> LogPage:
        wanted = _range(attempt, position, (position.file,))
        tail = await self._rpc.call(attempt.runner, placement.TAIL, wanted, timeout_s=2)
        ordinal, problem = attempt.ordinal or job.attempts, stream_problem(tail.is_merged, "")
        return LogPage(attempt.id.number, tail.content[:LOG_PAGE_BYTES], False, ordinal, problem)

    async def _from_home(self, job: JobRecord, position: LogPosition) -> LogPage:
        log = _log_of(job, position.ordinal)
        has_ended = (
            job.final or (log is not None and position.ordinal > 0) or 0 < position.ordinal < job.attempts
        )
        if log is None:
            return LogPage(position.attempt, final=has_ended)
        offset = position.offset if position.attempt == log.number else 0
        content, is_all = b"", True
        if holder := log.holder_of(position.file):
            # A user who removes the log expects its streams to be out of reach too.
            for name in {holder, log.holder_of("log") or holder}:
                path = job.log_path(log.number, name)
                if path not in job.short_logs and not self._lake.catalog.version(path):
                    raise LidcError(f"the log of job {job.id} has been removed, or was damaged and dropped")
            content, is_all = await self._read(
                job, job.log_path(log.number, holder), offset, position.last_bytes
            )
        problem = stream_problem(log.streams is None and log.has_log, log.cut)
        return LogPage(log.number, content, has_ended and is_all, log.ordinal, problem)

    async def _read(
        self, job: JobRecord, path: str, offset: int, last_bytes: int | None
    ) -> tuple[bytes, bool]:
        """A page, and whether it is the last."""
        text = job.short_logs.get(path, b"")
        stored = None if text else self._lake.catalog.version(path)
        total_bytes = stored.manifest.size_bytes if stored else len(text)
        if last_bytes is not None:
            offset = max(0, total_bytes - last_bytes)
        if stored is None:
            return text[offset:], True
        content = await self._lake.contents.load(stored.content)
        await self._lake.integrity.require_sound(stored.manifest, content, wait_s=None)
        size = max(0, min(LOG_PAGE_BYTES, total_bytes - offset))
        return await self._lake.contents.reader(content)(offset, size), offset + size >= total_bytes


def _log_of(job: JobRecord, ordinal: int) -> AttemptLog | None:
    if not ordinal:
        return job.latest_log
    logs = filter(None, (job.latest_log, *reversed(job.attempt_logs)))
    return next((log for log in logs if log.ordinal == ordinal), None)


def _range(attempt: Attempt, position: LogPosition, files: tuple[LogFile, ...]) -> placement.LogRange:
    offset = position.offset if position.attempt == attempt.id.number else 0
    return placement.LogRange(attempt.id, offset, files)
