"""Polls squeue and sinfo for all our jobs at once: soon after a change, and less often while nothing changes."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence

from lidc_agent.backends.slurm import commands
from lidc_agent.backends.slurm.commands import Listed, Partitions
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes

log = logging.getLogger(__name__)

SHORTEST_PAUSE_S = 0.5
# While our own jobs do not change, sinfo runs once in this many of the longest pauses.
NODES_EVERY = 3
_UNASKED = "Slurm has not answered yet"


class Poller:
    def __init__(self, partitions: Sequence[str], longest_pause_s: float) -> None:
        self._wanted = partitions
        self._longest_s = longest_pause_s
        self._polls, self._nudges = Changes(), Changes()
        self._nudged = False
        self._nodes_at = -math.inf
        self.followers = 0
        self.jobs: dict[str, Listed] = {}
        # When the squeue that gave `jobs` began. It lists every job that was submitted before then.
        self.jobs_at = -math.inf
        self.partitions = Partitions()
        self.problem: str | None = _UNASKED

    def nudge(self) -> None:
        self._nudged = True
        self._nudges.notify()

    async def first_answer(self, timeout_s: float) -> None:
        await self._polls.until(lambda: self.problem != _UNASKED, timeout_s)

    async def next_after(self, when: float) -> None:
        """Return once there is a list of jobs from after then, however long Slurm is down."""
        while self.jobs_at <= when:
            await self._polls.until(lambda: self.jobs_at > when, 3600)

    async def run(self, changed: Callable[[], None]) -> None:
        pause_s = SHORTEST_PAUSE_S
        while True:
            hurry, self._nudged = self._nudged, False
            if await self._poll():
                hurry = True
            changed()
            self._polls.notify()
            pause_s = SHORTEST_PAUSE_S if hurry else min(1.5 * pause_s, self._longest_s)
            await asyncio.sleep(SHORTEST_PAUSE_S)
            await self._nudges.until(lambda: self._nudged, pause_s - SHORTEST_PAUSE_S)

    async def _poll(self) -> bool:
        """Whether our jobs have changed."""
        began = monotonic()
        moved = False
        try:
            if self.followers:
                jobs = await commands.our_jobs()
                moved = jobs != self.jobs
                self.jobs, self.jobs_at = jobs, began
            if moved or self.problem or began - self._nodes_at >= NODES_EVERY * self._longest_s:
                self.partitions, self._nodes_at = await commands.partitions(self._wanted), began
            self.problem = None
        except LidcError as error:
            if str(error) != self.problem:
                log.warning("%s", error)
            self.problem = str(error)
        return moved
