"""Polls Slurm for all our jobs at once: soon after a change, and less often while nothing changes.

A round calls squeue, and then whatever else is due. The admin's `poll` is the longest pause between two rounds, and
also bounds our load on the controller, since every other period is a multiple of it.
"""

import asyncio
import grp
import logging
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from lidc_agent.backends.slurm import accounting, commands, configuration, jobs, nodes
from lidc_agent.backends.slurm.commands import SlurmError
from lidc_agent.backends.slurm.jobs import Listed
from lidc_agent.backends.slurm.limits import Site, Target
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes

log = logging.getLogger(__name__)

SHORTEST_PAUSE_S = 0.5
# The most rounds in each `poll` on average, which is also the most that can follow each other quickly.
ROUNDS = 5
# In `poll`s: how often the partitions, reservations and nodes are read, and how often the settings and accounts.
PARTITIONS_EVERY, ACCOUNTING_EVERY = 3, 30
_UNASKED = "Slurm has not answered yet"


class Poller:
    def __init__(self, target: Target, poll_s: float) -> None:
        self._targets = frozenset([target])
        self._poll_s = poll_s
        self._rounds, self._nudges = Changes(), Changes()
        self._nudged = self._is_reconfigured = False
        self._partitions_at = self._accounting_at = -math.inf
        self._doubts_accounting = False
        # By workspace name: since when its job has been unwanted.
        self._unwanted: dict[str, float] = {}
        self.followers = 0
        self.jobs: dict[str, Listed] = {}
        # When the squeue that gave `jobs` began. It lists every job that was submitted before then.
        self.jobs_at = -math.inf
        self.site = Site(groups=_our_groups())
        # Why the last round failed.
        self.problem: str | None = _UNASKED

    def reconfigure(self, targets: frozenset[Target], poll_s: float) -> None:
        """The next round, which comes at once, reads everything again."""
        self._targets, self._poll_s = targets, poll_s
        self._is_reconfigured = True
        self.nudge()

    def nudge(self) -> None:
        self._nudged = True
        self._nudges.notify()

    def doubt(self) -> None:
        """Slurm has refused a job that we thought it would take, so read its accounting again soon."""
        self._doubts_accounting = True

    def cancel(self, name: str) -> None:
        """Cancel that workspace's job, now or whenever the controller answers again."""
        if name not in self._unwanted:
            self._unwanted[name] = monotonic()
            self.nudge()

    async def first_answer(self, timeout_s: float) -> None:
        await self._rounds.until(lambda: self.problem != _UNASKED, timeout_s)

    async def next_round(self) -> None:
        await self._rounds.next(None)

    async def run(self, changed: Callable[[], None]) -> None:
        pause_s, allowed_at = SHORTEST_PAUSE_S, -math.inf
        while True:
            gap_s = self._poll_s / ROUNDS
            if self._is_reconfigured:
                self._partitions_at = self._accounting_at = -math.inf
                self._is_reconfigured = False
            hurry, self._nudged = self._nudged, False
            if self.followers or self._unwanted or self.problem:
                # A token bucket: each such round puts off the next by one gap, and idle time gives that back.
                allowed_at = max(allowed_at, monotonic() - (ROUNDS - 1) * gap_s) + gap_s
            if await self._round():
                hurry = True
            changed()
            self._rounds.notify()
            pause_s = SHORTEST_PAUSE_S if hurry else min(1.5 * pause_s, self._poll_s)
            next_at = monotonic() + pause_s
            await asyncio.sleep(max(SHORTEST_PAUSE_S, allowed_at - monotonic()))
            await self._nudges.until(lambda: self._nudged, max(0, next_at - monotonic()))

    async def _round(self) -> bool:
        """Whether our jobs have changed."""
        began, moved = monotonic(), False
        try:
            if self.followers or self._unwanted:
                await self._cancel_unwanted()
                listed = await jobs.ours()
                moved = listed != self.jobs
                self.jobs, self.jobs_at = listed, began
                self._forget_cancelled()
            # Nodes are read after jobs. If a job starts between the two reads, its resources are then
            # subtracted twice until the next round. The other order would offer them as free.
            await self._read_site(began, moved)
            self.problem = None
        except SlurmError as error:
            if str(error) != self.problem:
                log.warning("%s", error)
            self.problem = str(error)
        return moved

    async def _read_site(self, now: float, moved: bool) -> None:
        def is_due(last_at: float, every: int) -> bool:
            return now - last_at >= every * self._poll_s

        if is_due(self._accounting_at, PARTITIONS_EVERY if self._doubts_accounting else ACCOUNTING_EVERY):
            self.site = await _with_accounting(self.site)
            self._accounting_at, self._doubts_accounting = now, False
        if is_due(self._partitions_at, PARTITIONS_EVERY):
            partitions, reservations = await configuration.partitions(), await configuration.reservations()
            self.site = replace(self.site, partitions=partitions, reservations=reservations)
            self._partitions_at, moved = now, True
        if moved or self.problem:
            named = {name for target in self._targets for name in self.site.named(target)}
            names = sorted(named & self.site.partitions.keys())
            found = await nodes.read(names, self.site.nodes) if names else {}
            self.site = replace(self.site, nodes=found)

    async def _cancel_unwanted(self) -> None:
        listed = (self.jobs.get(name) for name in self._unwanted)
        if ids := [job.id for job in listed if job and not job.final and job.state != "COMPLETING"]:
            # A job that has just ended is an error to scancel. If one is left, the next round tries again.
            with suppress(SlurmError):
                await commands.run("scancel", *ids)

    def _forget_cancelled(self) -> None:
        for name, since in list(self._unwanted.items()):
            if since < self.jobs_at and (name not in self.jobs or self.jobs[name].final):
                del self._unwanted[name]


async def _with_accounting(site: Site) -> Site:
    settings = await configuration.cluster()
    if "associations" not in settings.enforced:
        return replace(site, settings=settings, accounting=None)
    try:
        return replace(site, settings=settings, accounting=await accounting.read(settings.name))
    except SlurmError as error:
        # The controller goes on without its database, and so do we.
        log.warning("the limits of accounts and QOS could not be read: %s", error)
        return replace(site, settings=settings)


def _our_groups() -> frozenset[str]:
    names = {"root"} if os.getuid() == 0 else set()
    for number in {os.getgid(), *os.getgroups()}:
        with suppress(KeyError):
            names.add(grp.getgrgid(number).gr_name.lower())
    return frozenset(names)
