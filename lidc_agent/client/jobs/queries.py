"""Reads the status and log of a job or a batch, waits for changes, and cancels."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from msgspec.structs import replace

from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.net.name import generic
from lidc_agent.protocol import jobs
from lidc_agent.protocol.batches import SAMPLE_STATUSES, SampleStatus, Since
from lidc_agent.protocol.jobs import FINAL, LogPosition, Status, Watch
from lidc_agent.protocol.request import STATUS

LOG_EVERY_S = 0.2
TAIL_BYTES = 16 * 2**10
# Once a job has not changed for a minute, we ask less often.
QUIET_AFTER_S, QUIET_PAUSE_S = 60.0, 2.0


async def status(session: Session, job_id: str, seen: Watch | None = None) -> Status:
    agent, found = await session.ask_about(job_id, jobs.WATCH, seen or Watch(), STATUS + generic(job_id))
    return found if agent.principal.org == session.me.principal.org else replace(found, provisional=True)


async def changes(session: Session, job_id: str, seen: Watch | None = None) -> AsyncIterator[Status]:
    """Yield the job's status each time it differs from `seen`, until its home reports a final state."""
    await session.agent()
    changed_at = monotonic()
    while True:
        found = await session.retrying(partial(status, session, job_id, seen))
        if seen != (now := Watch(found.state, found.reason)):
            seen, changed_at = now, monotonic()
            yield found
        if found.state in FINAL and not found.provisional:
            return
        if found.provisional or monotonic() - changed_at > QUIET_AFTER_S:
            await asyncio.sleep(QUIET_PAUSE_S)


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
            await asyncio.sleep(LOG_EVERY_S)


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
        self._turn = 0

    async def update(self, wait: bool = False) -> bool:
        """Return whether any sample has changed."""
        before, more = self._turn, True
        while more:
            page = await self._session.call_home(
                self.batch, SAMPLE_STATUSES, Since(self.batch, self._turn, wait)
            )
            self.samples |= {entry.sample: entry for entry in page.members}
            self._turn, more, wait = page.turn, page.more, False
        return self._turn != before


async def batch(session: Session, batch_id: str) -> tuple[Status, list[SampleStatus]]:
    tracker = SampleTracker(session, batch_id)
    await tracker.update()
    return await status(session, batch_id), sorted(tracker.samples.values(), key=lambda entry: entry.place)
