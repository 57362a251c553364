"""Reads the status and log of a job or a batch, waits for changes, and cancels."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from msgspec.structs import replace

from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.net.name import generic
from lidc_agent.protocol import jobs
from lidc_agent.protocol.batches import SAMPLE_STATUSES, SampleStatus, Since
from lidc_agent.protocol.feed import Question
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import FINAL, LogPosition, Status, Watch
from lidc_agent.protocol.request import STATUS

# A log that grows all the time is read this often.
LOG_EVERY_S = 0.2
TAIL_BYTES = 16 * 2**10
# While a job's home is out of touch there is no feed, so we ask this often.
WITHOUT_HOME_EVERY_S = 2.0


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


async def logs(
    session: Session, job_id: str, follow: bool, start: LogPosition | None = None
) -> AsyncIterator[bytes]:
    """Yield the log of the job's latest attempt; when following, of each attempt in turn."""
    await session.agent()
    position = start or LogPosition(job_id)
    while True:
        ask = partial(session.call_home, job_id, jobs.LOGS, position)
        page = await (session.retrying(ask) if follow else ask())
        offset = position.offset if page.attempt == position.attempt else 0
        position = LogPosition(job_id, page.attempt, offset + len(page.content))
        if page.content:
            yield page.content
        caught_up = len(page.content) < jobs.LOG_PAGE_BYTES
        if page.final or (caught_up and not follow):
            return
        if caught_up:
            read_at = monotonic()
            question = Question(job_id, "log", attempt=position.attempt, offset=position.offset)
            await session.retrying(partial(session.wait_for, question))
            await asyncio.sleep(max(0, read_at + LOG_EVERY_S - monotonic()))


async def log_tail(session: Session, job_id: str, count: int) -> list[str]:
    """Return the last lines of an ended job's log, cut to fit a terminal, or no lines if it cannot be read."""
    try:
        page = await session.call_home(job_id, jobs.LOGS, LogPosition(job_id, last_bytes=TAIL_BYTES))
    except LidcError:
        return []
    return [line[:300] for line in page.content.decode(errors="replace").splitlines() if line.strip()][
        -count:
    ]


async def all_jobs(session: Session) -> list[Status]:
    found: list[Status] = []
    after: int | None = 0
    while after is not None:
        page = await session.call(jobs.JOBS, jobs.Page(after))
        found += page.jobs
        after = page.next
    return found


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
