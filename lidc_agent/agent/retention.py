"""Carries out `keep_jobs`: removes old records from every table that grows with each job, and shrinks the file."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import monotonic
from lidc_agent.host.steady import SteadyClock
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks

log = logging.getLogger(__name__)

CHECK_EVERY_S = 60.0
# Each sweep looks again at the old records that had to stay, so sweeps are rare.
LONGEST_PAUSE_S, SWEEPS_PER_PERIOD = 3600.0, 10
BETWEEN_STEPS_S = 0.05

# Removes what ended before a time. It yields after each step of a few milliseconds.
Remover = Callable[[float], Iterator[None]]


class Retention:
    def __init__(
        self, folder: Folder, database: Database, clock: SteadyClock, removers: Sequence[Remover]
    ) -> None:
        self._folder = folder
        self._database = database
        self._clock = clock
        self._removers = removers
        self._tasks = Tasks()

    def start(self) -> None:
        self._tasks.start(self._run())

    async def close(self) -> None:
        await self._tasks.close()

    async def sweep(self, before: float) -> None:
        for _ in chain(*(remove(before) for remove in self._removers), self._database.shrink()):
            await asyncio.sleep(BETWEEN_STEPS_S)

    async def _run(self) -> None:
        swept_at = -LONGEST_PAUSE_S
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            keep_s = self._folder.settings.lake.keep_jobs_s
            if keep_s and monotonic() - swept_at >= min(LONGEST_PAUSE_S, keep_s / SWEEPS_PER_PERIOD):
                try:
                    await self.sweep(self._clock.now() - keep_s)
                except LidcError as error:
                    log.warning("could not remove old job records: %s", error)
                swept_at = monotonic()
