"""Reads each executor's exit code, times and last output from the streams of its job."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime

from lidc_agent.apps.steps import BEGINS, END_OF_STDOUT, EXITED, TAIL_BYTES
from lidc_agent.client.jobs import queries
from lidc_agent.client.session import Session
from lidc_agent.errors import InexactStream
from lidc_agent.protocol.jobs import Stream
from lidc_agent.tes.models import ExecutorLog

# What a shell reports for a program that was killed.
KILLED = 137
_LONGEST_MARK_BYTES = 100


def rfc3339(unix_s: float) -> str:
    return datetime.fromtimestamp(int(unix_s), UTC).isoformat().replace("+00:00", "Z")


async def read(session: Session, job_id: str, count: int, has_succeeded: bool) -> list[ExecutorLog]:
    """One for each of the `count` executors that began.

    One that never reported its end was killed, unless the job has succeeded. Then the log was cut, and we cannot say.
    """
    stderr, marks = await split(_stream(session, job_id, "stderr"), EXITED, count)
    stdout, _ = await split(_stream(session, job_id, "stdout"), END_OF_STDOUT, count)
    logs = []
    for number in range(1, count + 1):
        if number not in marks and (has_succeeded or not stderr[number].began):
            break
        _, status, ended_at = marks.get(number, (b"", b"%d" % KILLED, b""))
        times = (rfc3339(int(at)) if at else None for at in (stderr[number].began_at, ended_at))
        logs.append(
            ExecutorLog(int(status), next(times), next(times), stdout[number].text, stderr[number].text)
        )
    return logs


class _Printed:
    """What one executor wrote to one stream."""

    def __init__(self) -> None:
        self.began, self.began_at, self._tail = False, b"", b""

    def add(self, content: bytes) -> None:
        self._tail += content
        if not self.began and (mark := BEGINS.search(self._tail)):
            self.began, self.began_at = True, mark[2]
            self._tail = self._tail[: mark.start()] + self._tail[mark.end() :]
        self._tail = self._tail[-TAIL_BYTES:]

    @property
    def text(self) -> str:
        return self._tail.decode(errors="replace")


async def _stream(session: Session, job_id: str, stream: Stream) -> AsyncIterator[bytes]:
    with suppress(InexactStream):  # What it has is still worth showing.
        async for page in queries.logs(session, job_id, False, stream=stream):
            yield page


async def split(
    pages: AsyncIterator[bytes], end_mark: re.Pattern[bytes], count: int
) -> tuple[dict[int, _Printed], dict[int, tuple[bytes, ...]]]:
    """By executor: what it printed, and the fields of the line that ended that."""
    printed: dict[int, _Printed] = defaultdict(_Printed)
    marks: dict[int, tuple[bytes, ...]] = {}
    held = b""
    async for page in pages:
        held, start = held + page, 0
        for mark in end_mark.finditer(held):
            if mark[1] == b"%d" % (number := len(marks) + 1) and number <= count:
                printed[number].add(held[start : mark.start()])
                marks[number], start = mark.groups(), mark.end()
        # A page may end in the middle of a mark.
        kept_from = max(start, len(held) - _LONGEST_MARK_BYTES)
        printed[len(marks) + 1].add(held[start:kept_from])
        held = held[kept_from:]
    printed[len(marks) + 1].add(held)
    return printed, marks
