"""Reads the status and log of a job or a batch, waits for changes, and cancels."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from lidc_agent.client.session import Session
from lidc_agent.errors import InexactStream, LidcError, Unreachable, UsageError
from lidc_agent.host.clock import monotonic
from lidc_agent.net.name import generic
from lidc_agent.protocol import jobs
from lidc_agent.protocol.batches import SAMPLE_STATUSES, SampleStatus, Since
from lidc_agent.protocol.feed import Question
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import (
    EVERY_JOB,
    FINAL,
    MAX_LISTED,
    STREAMS,
    JobFilter,
    LogFile,
    LogPage,
    LogPosition,
    Status,
    Stream,
    Watch,
)
from lidc_agent.protocol.request import STATUS, check_id_prefix, is_job_id

# A log that grows all the time is read this often.
LOG_EVERY_S = 0.2
TAIL_BYTES = 16 * 2**10
# While a job's home is out of touch there is no feed, so we ask this often.
WITHOUT_HOME_EVERY_S = 2.0


async def resolve(session: Session, text: str) -> str:
    """The id that `text` stands for: an id, a unique prefix of one or of its part after the dash, or BATCH/SAMPLE."""
    short = short_id(text)
    if is_job_id(short.prefix) and not short.sample:
        return short.prefix
    return (await session.call_home(short.prefix, jobs.RESOLVE, short)).job


def short_id(text: str) -> jobs.ShortId:
    """A shell completes a sample's folder with a slash, so one may follow."""
    prefix, slash, sample = text.partition("/")
    sample = sample.removesuffix("/")
    if slash and not (0 < len(sample) <= 255 and sample.isprintable()):
        raise UsageError(f"{text[:300]!r} is not a job id; a sample's job is written BATCH/SAMPLE")
    return jobs.ShortId(check_id_prefix(prefix), sample)


async def status(session: Session, job_id: str, seen: Watch | None = None) -> Status:
    agent, found = await session.ask_about(job_id, jobs.WATCH, seen or Watch(), STATUS + generic(job_id))
    return found if agent.principal.org == session.me.principal.org else replace(found, provisional=True)


async def changes(session: Session, job_id: str, only_end: bool = False) -> AsyncIterator[Status]:
    """Yield the job's status, and again at each change, until its home reports a final state.

    With `only_end`, the statuses before that one may be left out.
    """
    await session.agent()
    seen: Watch | None = None
    uses_feed = only_end

    async def next_status() -> Status:
        question = Question(job_id, "end") if only_end else Question(job_id, "change", seen or Watch())
        news = await session.wait_for(question) if uses_feed else None
        return news or await status(session, job_id, seen)

    while True:
        found = await session.retrying(next_status)
        if seen != Watch(found.state, found.reason):
            seen = Watch(found.state, found.reason)
            yield found
        if found.state in FINAL and not found.provisional:
            return
        uses_feed = not found.provisional
        if found.provisional:
            await asyncio.sleep(WITHOUT_HOME_EVERY_S)


async def ended(session: Session, job_id: str) -> Status:
    async for found in changes(session, job_id, only_end=True):
        last = found
    return last


async def cancel(session: Session, job_id: str) -> Status:
    """Cancel a job or a batch. A large batch takes several calls."""
    while True:
        found = await session.call_home(job_id, jobs.CANCEL, jobs.OfJob(job_id))
        if found.state in FINAL:
            return found


class LogPart(NamedTuple):
    """Some of what a job's program wrote to one stream, in its attempt number `attempt`, counted from 1."""

    attempt: int
    stream: Stream
    content: bytes


async def logs(
    session: Session,
    job_id: str,
    follow: bool,
    start: LogPosition | None = None,
    stream: Stream | None = None,
    attempt: int | None = None,
) -> AsyncIterator[bytes]:
    """Yield the log, or one stream, of that attempt or else the latest; when following, of each attempt in turn.

    A stream ends with InexactStream if it was cut, or could not be kept apart from the other.
    """
    if stream not in (None, *STREAMS):
        raise UsageError(f"a stream is 'stdout' or 'stderr', not {stream!r}")
    if attempt is not None and not 1 <= attempt < 2**32:
        raise UsageError(f"attempts are counted from 1, so there is no attempt {attempt}")
    start = replace(start or LogPosition(job_id), ordinal=attempt or 0)
    async for _, page in _pages(session, start, (stream or "log",), follow):
        yield page.content


async def log_parts(session: Session, job_id: str, follow: bool) -> AsyncIterator[LogPart]:
    """Like `logs`, for both streams. Each is in order, but the order between them is only roughly as written."""
    async for name, page in _pages(session, LogPosition(job_id), STREAMS, follow):
        assert name != "log"
        yield LogPart(page.ordinal, name, page.content)


async def _pages(
    session: Session, start: LogPosition, files: tuple[LogFile, ...], follow: bool
) -> AsyncIterator[tuple[LogFile, LogPage]]:
    await session.agent()
    # A job can go back to an earlier attempt, so we remember how far we have read each.
    offsets, number = Counter({(start.attempt, name): start.offset for name in files}), start.attempt
    while True:
        is_final, is_caught_up, first_number = True, True, None
        for name in files:
            position = replace(start, attempt=number, offset=offsets[number, name], file=name)
            ask = partial(session.call_home, start.job, jobs.LOGS, position)
            page = await (session.retrying(ask) if follow else ask())
            number = page.attempt
            first_number = number if first_number is None else first_number
            is_repeat = number != position.attempt and offsets[number, name] > 0
            if page.content and not is_repeat:
                offsets[number, name] += len(page.content)
                yield name, page
            is_in_step = number == first_number and not is_repeat
            is_final = is_final and page.final and is_in_step
            is_caught_up = is_caught_up and len(page.content) < jobs.LOG_PAGE_BYTES and is_in_step
        if is_final or (is_caught_up and not follow):
            break
        if is_caught_up:
            read_at, offset = monotonic(), sum(offsets[number, name] for name in files)
            question = Question(start.job, "log", attempt=number, offset=offset, files=files)
            await session.retrying(partial(session.wait_for, question))
            await asyncio.sleep(max(0, read_at + LOG_EVERY_S - monotonic()))
    if page.problem and files != ("log",):
        raise InexactStream(f"job {start.job}: {page.problem}")


async def log_tail(session: Session, job_id: str, count: int, file: LogFile = "log") -> list[str]:
    """Return the last lines of an ended job's log, cut to fit a terminal, or no lines if it cannot be read."""
    try:
        page = await session.call_home(
            job_id, jobs.LOGS, LogPosition(job_id, last_bytes=TAIL_BYTES, file=file)
        )
    except LidcError:
        return []
    lines = page.content.decode(errors="replace").splitlines()
    return [line[:300] for line in lines if line.strip()][-count:]


async def last_errors(session: Session, job_id: str, count: int) -> list[str]:
    """The last lines of an ended job's stderr. If it wrote nothing there, it may have complained on stdout."""
    return await log_tail(session, job_id, count, "stderr") or await log_tail(session, job_id, count)


async def all_jobs(
    session: Session, wanted: JobFilter = EVERY_JOB, limit: int | None = None, with_files: bool = True
) -> list[Status]:
    """The newest `limit` of the jobs that pass, the newest last. Naming their files takes much of the time."""
    found: list[Status] = []
    before = None
    while limit is None or len(found) < limit:
        count = MAX_LISTED if limit is None else min(MAX_LISTED, limit - len(found))
        page = await session.call(
            jobs.LATEST, jobs.Latest(count, wanted, before, with_outputs=with_files, with_inputs=with_files)
        )
        found += page.jobs
        if (before := page.next) is None:
            break
    return found[::-1]


class SampleTracker:
    """Holds the status of each sample in a batch. An update fetches only those that have changed."""

    def __init__(self, session: Session, batch: str) -> None:
        self.batch = batch
        self.samples: dict[str, SampleStatus] = {}
        self._session = session
        # The last change that we have, and the home that gave it that number. A successor numbers them anew.
        self._turn = 0
        self._home: Principal | None = None
        self._changed: dict[str, None] = {}

    async def update(self, wait: bool = False) -> None:
        """With `wait`, first wait for a change. It may still find none."""
        try:
            if wait and (await self._session.holder(self.batch)).principal == self._home:
                await self._session.wait_for(Question(self.batch, "samples", turn=self._turn))
            await self._fetch_changes(wait)
        except Unreachable:
            self._turn = 0  # The home may come back from a backup, with lower numbers.
            raise

    async def _fetch_changes(self, wait: bool) -> None:
        more = True
        while more:
            since = Since(self.batch, self._turn, wait)
            home, page = await self._session.ask_about(self.batch, SAMPLE_STATUSES, since)
            if since.turn and home.principal != self._home:
                self._turn = 0
                continue
            self._home = home.principal
            for entry in page.members:
                self.samples[entry.sample] = entry
                self._changed[entry.sample] = None
            self._turn, more, wait = page.turn, page.more, False

    def take_changed(self) -> list[str]:
        """The names of the samples that have changed since this was last called."""
        changed, self._changed = list(self._changed), {}
        return changed

    async def summary(self) -> tuple[Status, list[SampleStatus]]:
        """The batch's status, and its samples in the sheet's order."""
        await self.update()
        return await status(self._session, self.batch), sorted(
            self.samples.values(), key=lambda entry: entry.place
        )


async def batch(session: Session, batch_id: str) -> tuple[Status, list[SampleStatus]]:
    return await SampleTracker(session, batch_id).summary()
