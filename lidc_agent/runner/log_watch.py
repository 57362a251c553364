"""Waits for attempts' logs to grow, so that a home need not keep asking."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from lidc_agent.backends.interface import Workspace
from lidc_agent.errors import Unreachable
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.protocol.feed import LONG_HOLD_S
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.jobs import LogFile
from lidc_agent.runner.log_files import served_bytes

# Another node may write the log on a shared file system, which sends no notifications. So we look at the files.
LOOK_EVERY_S = 0.2
MAX_WAITS_PER_ORG = 512


@dataclass(eq=False)
class _Wait:
    workspace: Workspace
    files: tuple[LogFile, ...]
    offset: int
    has_grown: bool = False


class LogWatch:
    def __init__(self) -> None:
        self._tasks = Tasks()
        self._changes = Changes()
        self._waits: dict[_Wait, None] = {}
        self._waits_of: Counter[Org] = Counter()

    async def close(self) -> None:
        await self._tasks.close()

    async def grows(self, workspace: Workspace, files: tuple[LogFile, ...], offset: int, org: Org) -> bool:
        """Return whether the sum of the files' sizes has gone past `offset` within LONG_HOLD_S."""
        if self._waits_of[org] >= MAX_WAITS_PER_ORG:
            raise Unreachable(f"{org.name} follows {MAX_WAITS_PER_ORG} logs here, which is the limit")
        wait = _Wait(workspace, files, offset)
        self._waits[wait] = None
        self._waits_of[org] += 1
        self._tasks.start(self._look(), "look")
        try:
            await self._changes.next(wait, LONG_HOLD_S)
        finally:
            del self._waits[wait]
            self._waits_of[org] -= 1
        return wait.has_grown

    async def _look(self) -> None:
        while self._waits:
            for wait in await asyncio.to_thread(_grown, list(self._waits)):
                wait.has_grown = True
                self._changes.notify(wait)
            await asyncio.sleep(LOOK_EVERY_S)


def _grown(waits: list[_Wait]) -> list[_Wait]:
    return [wait for wait in waits if served_bytes(wait.workspace, wait.files) > wait.offset]
