"""Following a job or a batch: its status, its log and its results."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.client import datasets
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.net.name import generic
from lidc_agent.protocol import jobs
from lidc_agent.protocol.batches import MEMBERS, Member, Since
from lidc_agent.protocol.data import DataName, path_problem
from lidc_agent.protocol.jobs import FINAL, LogPosition, Status, Watch
from lidc_agent.protocol.request import STATUS
from lidc_agent.trust.keys import Untrusted

LOG_EVERY_S = 0.2
# After a minute with no news, a follower asks less often.
QUIET_AFTER_S, QUIET_PAUSE_S = 60.0, 2.0


async def status(session: Session, job_id: str, seen: Status | None = None) -> Status:
    watch = Watch(seen.state, seen.reason) if seen else Watch()
    agent, found = await session.ask_about(job_id, jobs.WATCH, watch, STATUS + generic(job_id))
    return found if agent.principal.org == session.me.principal.org else replace(found, provisional=True)


async def changes(session: Session, job_id: str) -> AsyncIterator[Status]:
    """Yield the job's status, and each change of it, up to the home's final word."""
    await session.agent()
    seen, changed_at = None, monotonic()
    while True:
        found = await session.patiently(partial(status, session, job_id, seen))
        if seen is None or (found.state, found.reason) != (seen.state, seen.reason):
            seen, changed_at = found, monotonic()
            yield found
        if found.state in FINAL and not found.provisional:
            return
        if found.provisional or monotonic() - changed_at > QUIET_AFTER_S:
            await asyncio.sleep(QUIET_PAUSE_S)


async def cancel(session: Session, job_id: str) -> Status:
    """A large batch is cancelled a part at a time."""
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
        page = await (session.patiently(ask) if follow else ask())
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
    """Of a batch: the results of the samples that have completed, each in its folder."""
    found = await status(session, job_id)
    if found.samples:
        done = [m for m in (await batch(session, job_id))[1] if m.job and m.job.state == "Completed"]
        if not done:
            raise LidcError(f"batch {job_id} has no results: {found.reason}")
        if len(done) < found.samples:
            session.display.note(f"Not all have results; {found.reason}")
        return [path for member in done for path in await fetch_sample(session, member, out)]
    if found.state != "Completed":
        raise LidcError(f"job {job_id} has no results: it is {found.state} ({found.reason})")
    if found.provisional:
        session.display.note("The job's home is out of touch, so these are its runner's outputs.")
        return await datasets.salvage(session, job_id, out)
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


class Roster:
    """A batch's samples, kept up to date."""

    def __init__(self, session: Session, batch: str) -> None:
        self.batch = batch
        self.members: dict[str, Member] = {}
        self._session = session
        self._turn = 0

    async def update(self, wait: bool = False) -> bool:
        """Returns whether any has changed."""
        before, more = self._turn, True
        while more:
            page = await self._session.call_home(self.batch, MEMBERS, Since(self.batch, self._turn, wait))
            self.members |= {member.sample: member for member in page.members}
            self._turn, more, wait = page.turn, page.more, False
        return self._turn != before


async def batch(session: Session, batch_id: str) -> tuple[Status, list[Member]]:
    await (roster := Roster(session, batch_id)).update()
    return await status(session, batch_id), sorted(roster.members.values(), key=lambda member: member.place)


async def fetch_sample(session: Session, member: Member, out: Path) -> list[Path]:
    if "/" in member.sample or path_problem(member.sample):
        raise Untrusted(f"the sample {member.sample!r} cannot have a folder")
    if not (member.job and member.job.result):
        return []
    return await datasets.get(
        session, DataName.parse(member.job.result), out / member.sample, await session.holder(member.job.id)
    )
