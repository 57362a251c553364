"""Following a job: its status, its log and its results."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from lidc_agent.client import datasets
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.net.name import generic
from lidc_agent.protocol import jobs
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import FINAL, LogPosition, Status, Watch
from lidc_agent.protocol.request import STATUS

T = TypeVar("T")

# A follower outlasts a restart of its agent, or a break in the network, of up to this long.
PATIENCE_S = 600.0
LOG_EVERY_S = 0.2
# After a minute with no news, a follower asks less often.
QUIET_AFTER_S, QUIET_PAUSE_S = 60.0, 2.0


async def status(session: Session, job_id: str, seen: Status | None = None) -> Status:
    watch = Watch(seen.state, seen.reason) if seen else Watch()
    return await session.call_home(job_id, jobs.WATCH, watch, STATUS + generic(job_id))


async def changes(
    session: Session, job_id: str, trouble: Callable[[Unreachable], None] = lambda error: None
) -> AsyncIterator[Status]:
    """Yield the job's status, and each change of it, up to the home's final word."""
    await session.agent()
    seen, changed_at = None, monotonic()
    while True:
        found = await _patiently(partial(status, session, job_id, seen), trouble)
        if seen is None or (found.state, found.reason) != (seen.state, seen.reason):
            seen, changed_at = found, monotonic()
            yield found
        if found.state in FINAL and not found.provisional:
            return
        if found.provisional or monotonic() - changed_at > QUIET_AFTER_S:
            await asyncio.sleep(QUIET_PAUSE_S)


async def logs(session: Session, job_id: str, follow: bool) -> AsyncIterator[bytes]:
    """Yield the log of the job's latest attempt; when following, of each attempt in turn."""
    await session.agent()
    position = LogPosition(job_id)
    while True:
        ask = partial(session.call_home, job_id, jobs.LOGS, position)
        page = await (_patiently(ask, lambda error: None) if follow else ask())
        offset = position.offset if page.attempt == position.attempt else 0
        position = LogPosition(job_id, page.attempt, offset + len(page.content))
        if page.content:
            yield page.content
        caught_up = len(page.content) < jobs.LOG_PAGE_BYTES
        if page.final or (caught_up and not follow):
            return
        if caught_up:
            await asyncio.sleep(LOG_EVERY_S)


async def fetch(session: Session, job_id: str, out: Path) -> list[Path]:
    found = await status(session, job_id)
    if found.provisional:
        raise Unreachable(
            f"the results come from the job's home; job {job_id} is {found.state}, {found.reason}"
        )
    if found.state != "Completed":
        raise LidcError(f"job {job_id} has no results: it is {found.state} ({found.reason})")
    if found.result is None:
        return []
    return await datasets.get(session, DataName.parse(found.result), out, await session.holder(job_id))


async def all_jobs(session: Session) -> list[Status]:
    found: list[Status] = []
    after: int | None = 0
    while after is not None:
        page = await session.call(jobs.JOBS, jobs.Page(after))
        found += page.jobs
        after = page.next
    return found


async def _patiently(ask: Callable[[], Awaitable[T]], trouble: Callable[[Unreachable], None]) -> T:
    began, told = monotonic(), False
    while True:
        try:
            return await ask()
        except Unreachable as error:
            if monotonic() - began > PATIENCE_S:
                raise
            if not told:
                trouble(error)
            told = True
            await asyncio.sleep(0.5)
