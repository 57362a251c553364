"""Waits until there is news for one question of a change feed."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lidc_agent.home.logs import Logs
from lidc_agent.home.lookup import Lookup
from lidc_agent.home.queries import QUIET_S, Queries
from lidc_agent.host.tasks import Tasks, concurrently
from lidc_agent.protocol.feed import Question
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import FINAL, LogFile, LogPosition, Status, Watch

# A batch's followers hear of its changes this often at most, and of its end at once.
BATCH_NEWS_EVERY_S = 0.25
# A job's reason also depends on its queue and its runner, which notify nobody. So the reasons that users follow are
# read this often. The pause grows with their number, which keeps that a small part of the agent's work.
READ_REASONS_EVERY_S, PAUSE_PER_REASON_S = 0.8, 0.002


class NewsWatcher:
    def __init__(self, lookup: Lookup, queries: Queries, logs: Logs) -> None:
        self._lookup = lookup
        self._jobs = lookup.jobs
        self._changes = lookup.jobs.changes
        self._queries = queries
        self._logs = logs
        self._tasks = Tasks()
        # How many questions have seen each status of each job.
        self._seen: Counter[tuple[str, Watch]] = Counter()

    async def close(self) -> None:
        await self._tasks.close()

    def status(self, job_id: str) -> Status:
        return self._queries.status(job_id, full=True)

    async def wait(self, question: Question, user: Principal) -> None:
        """Raises if the job is not the user's, or if we are not its home."""
        job_id = question.job
        is_batch = await self._lookup.owned(job_id, user) is None

        def has_news() -> bool:
            now = self._current(job_id)
            return now.state in FINAL or (question.awaits == "change" and now != question.seen)

        if question.awaits == "log":
            await self._wait_for_log(
                LogPosition(job_id, question.attempt, question.offset), question.files, user
            )
        elif question.awaits == "samples":
            await self._pace_batch(job_id)
            await self._until(lambda: self._lookup.batches.changed_since(job_id, question.turn, 1), job_id)
        elif is_batch:
            await self._pace_batch(job_id)
            while not has_news():
                await self._changes.next(job_id)
                await self._pace_batch(job_id)
        elif question.awaits == "end":
            await self._until(lambda: self._jobs[job_id].final, job_id)
        else:
            await self._changes.until(lambda: self._jobs[job_id].final, QUIET_S, job_id)
            with self._reading_reason(job_id, question.seen):
                await self._until(has_news, job_id)

    async def _pace_batch(self, batch_id: str) -> None:
        batches = self._lookup.batches
        await self._changes.until(lambda: not batches.has_unfinished(batch_id), BATCH_NEWS_EVERY_S, batch_id)

    async def _wait_for_log(self, position: LogPosition, files: tuple[LogFile, ...], user: Principal) -> None:
        """Any change of the job ends the wait too, since the log may have moved or its runner be out of touch."""
        job = await self._logs.job_with_log(position.job, user)
        seen = self._current(job.id)

        def has_changed() -> bool:
            return self._jobs[job.id] != job or self._current(job.id) != seen

        if attempt := self._logs.attempt_with_log(job):
            waits = self._until(has_changed, job.id), self._logs.wait_at_runner(attempt, position, files)
            with self._reading_reason(job.id, seen):
                async with concurrently(waits) as waiting:
                    await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        elif not (job.final or self._logs.has_more_at_home(job, position, files)):
            await self._until(has_changed, job.id)

    async def _until(self, ready: Callable[[], object], job_id: str) -> None:
        await self._changes.until(ready, None, job_id)

    def _current(self, job_id: str) -> Watch:
        status = self._queries.status(job_id)
        return Watch(status.state, status.reason)

    @contextmanager
    def _reading_reason(self, job_id: str, seen: Watch) -> Iterator[None]:
        self._seen[job_id, seen] += 1
        self._tasks.start(self._read_reasons(), "reasons")
        try:
            yield
        finally:
            self._seen[job_id, seen] -= 1
            if not self._seen[job_id, seen]:
                del self._seen[job_id, seen]

    async def _read_reasons(self) -> None:
        while self._seen:
            await asyncio.sleep(max(READ_REASONS_EVERY_S, PAUSE_PER_REASON_S * len(self._seen)))
            for job_id, seen in self._seen:
                if self._current(job_id) != seen:
                    self._changes.notify(job_id)
