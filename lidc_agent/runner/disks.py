"""Watches the runner's disks: takes no job while one is full, and stops the job that fills the work folder's.

A job's disk is reserved and not enforced, so a job may use more while there is plenty. Once the disk is nearly
full, the job that is furthest over its reservation fails, and its files are removed. None of that needs a write to
the database, which is often on the same disk.
"""

import asyncio
import dataclasses
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from lidc_agent.backends.interface import Backend, ComputeNode, Exit, Supply, Workspace
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes
from lidc_agent.lake.space import HEADROOM_BYTES
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner import deleted_files
from lidc_agent.runner import workspace as folders
from lidc_agent.units import MIB, format_size

log = logging.getLogger(__name__)

# Below the first, no job is taken and one may be stopped. Below the second, writes have probably failed.
NEARLY_FULL_BYTES, FULL_BYTES = HEADROOM_BYTES // 2, MIB
# Stopping a job that is less over its reservation than this would relieve nothing.
LEAST_EXCESS_BYTES = 4 * MIB
# The disk is looked at again before a job that writes this fast could have filled it.
FASTEST_BYTES_PER_S = 2 * 2**30
LEAST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 10.0
# How long jobs are refused after a write has failed for a cause that free space does not show, such as a quota.
REFUSE_FOR_S = 20.0

_WRITE_FAILED = Exit("lost", "the cluster's disk was full while it wrote, through no fault of its own")


@dataclasses.dataclass(eq=False)
class _FullPeriod:
    """A time during which the disk was full. `began_at` is None if it was full when the agent started."""

    began_at: float | None
    ended_at: float = math.inf


@dataclasses.dataclass
class _Watched:
    reserved_bytes: int
    # What it was using when it was chosen to be stopped.
    used_bytes: int = 0
    full: set[_FullPeriod] = dataclasses.field(default_factory=set)


class Disks:
    def __init__(
        self,
        folder: Folder,
        backend: Backend,
        drop_copies: Callable[[], Awaitable[None]],
        changed: Callable[[], None],
    ) -> None:
        """`drop_copies` makes the lake evict cached copies. `changed` is called when the supply has changed."""
        self._work, self._state = folder.work, folder.state
        self._free_bytes = folder.storage.free_bytes
        self._backend = backend
        self._drop_copies = drop_copies
        self._changed = changed
        self._watched: dict[Workspace, _Watched] = {}
        self._relieving = asyncio.Lock()
        self._began_to_watch = Changes()
        self._failure = ""
        self._failed_until = 0.0
        self._problem: str | None = None
        self._folder = folder
        self._pool_mib = 0
        self._had_room_at: float | None = None
        self._full: _FullPeriod | None = None

    def problem(self) -> str | None:
        """Why no job can be taken now."""
        problem = self._failure if monotonic() < self._failed_until else self._look()
        if problem != self._problem:
            self._problem = problem
            if problem:
                log.warning("taking no jobs: %s", problem)
            else:
                log.info("taking jobs again")
            asyncio.get_running_loop().call_soon(self._changed)
        return problem

    def failed(self, cause: str) -> None:
        self._failure = cause
        self._failed_until = monotonic() + REFUSE_FOR_S
        self.problem()

    def adjusted(self, supply: Supply) -> Supply:
        """The backend's supply, as far as the disks allow it."""
        # Unless the admin has set a size, jobs share what was free at the agent's start. If the disk was full then,
        # that is next to nothing, so we let the pool grow.
        is_fixed = self._folder.settings.resources.disk is not None
        if supply.total and not is_fixed and self._pool_mib > supply.total.size.disk_mib:
            supply = _with_disk(supply, supply.total, self._pool_mib)
        if self._problem is None:
            return supply
        nodes = tuple(dataclasses.replace(node, free=Resources()) for node in supply.nodes)
        return dataclasses.replace(
            supply, nodes=nodes, queue_places=0, problem=supply.problem or self._problem
        )

    def watch(self, workspace: Workspace, reserved_mib: int) -> None:
        self._watched[workspace] = _Watched(reserved_mib * MIB)
        if len(self._watched) == 1:
            self._began_to_watch.notify()

    def forget(self, workspace: Workspace) -> None:
        """In place of `judge`, for what is stopped without waiting for its end."""
        self._watched.pop(workspace, None)

    async def judge(self, workspace: Workspace, ended: Exit) -> Exit:
        """Correct an attempt's exit for what happened to the disk. If it failed, remove the files that nobody wants."""
        await self._relieve(workspace, ended)
        watched, is_culprit = self._watched[workspace], folders.is_discarded(workspace)
        if is_culprit:
            ended = Exit("failed", _over_reservation(watched), ran_s=ended.ran_s)
        elif len(watched.full) > 0 and await asyncio.to_thread(
            _may_have_lost_a_write, workspace, ended, watched.full
        ):
            # Its files stay: if the agent died now, the next start would find a success, and look for them.
            ended = dataclasses.replace(_WRITE_FAILED, ran_s=ended.ran_s)
        if is_culprit or ended.outcome in ("failed", "cancelled"):
            has_room = self._free_bytes(self._work) >= NEARLY_FULL_BYTES
            await asyncio.to_thread(folders.empty, workspace, keep_work=has_room and not is_culprit)
            # Now, or a job that writes before our next look would seem to have written to a full disk.
            self._note_room()
        del self._watched[workspace]
        return ended

    async def run(self) -> None:
        while True:
            free_bytes = await self._relieve()
            self.problem()
            if free_bytes // MIB > 2 * self._pool_mib:
                self._pool_mib = free_bytes // MIB
                self._changed()
            if self._watched:
                await asyncio.sleep(
                    min(max(free_bytes / FASTEST_BYTES_PER_S, LEAST_PAUSE_S), LONGEST_PAUSE_S)
                )
            else:
                await self._began_to_watch.next(None, 1.0 if self._problem else LONGEST_PAUSE_S)

    def _look(self) -> str | None:
        try:
            self._work.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            return f"its work folder cannot be made ({error.strerror})"
        if not os.access(self._work, os.W_OK | os.X_OK):
            return "its work folder cannot be written"
        for path, name in ((self._work, "work"), (self._state, "state")):
            if self._free_bytes(path) < NEARLY_FULL_BYTES:
                return f"the disk of its {name} folder is full"
        return None

    async def _relieve(self, workspace: Workspace | None = None, ended: Exit | None = None) -> int:
        """If the work folder's disk is nearly full, choose a job to stop. Returns what was free."""
        if (free_bytes := self._note_room()) >= NEARLY_FULL_BYTES or not self._watched:
            return free_bytes
        async with self._relieving:
            with suppress(LidcError, OSError):
                await self._drop_copies()
            candidates = dict(self._watched)
            # One that has succeeded without filling the disk is about to hand over its outputs, and go.
            if workspace and ended and ended.outcome == "succeeded" and free_bytes >= FULL_BYTES:
                del candidates[workspace]
            # One at a time, since the first may free enough.
            if self._free_bytes(self._work) < NEARLY_FULL_BYTES and not any(
                map(folders.is_discarded, candidates)
            ):
                await self._stop_worst(candidates)
        return free_bytes

    async def _stop_worst(self, candidates: dict[Workspace, _Watched]) -> None:
        uses = await asyncio.to_thread(_measure, list(candidates))
        excess = {
            one: uses[one].size_bytes - candidates[one].reserved_bytes for one in uses if one in self._watched
        }
        worst = max(excess, key=excess.__getitem__, default=None)
        if worst and excess[worst] >= LEAST_EXCESS_BYTES:
            self._watched[worst].used_bytes = uses[worst].size_bytes
            if self._full and self._full.began_at is None:  # It had room until this job's last write.
                self._full.began_at = max(uses[worst].written_at) - 0.1
            log.warning(
                "stopping %s, which fills the disk with %s", worst.name, format_size(uses[worst].size_bytes)
            )
            await asyncio.to_thread(folders.discard, worst)
            await self._backend.cancel(worst)

    def _note_room(self) -> int:
        """Return the free bytes, and note when the disk is full. That is in wall-clock time, as files' times are."""
        free_bytes, now = self._free_bytes(self._work), time.time()
        if free_bytes < FULL_BYTES:
            self._full = self._full or _FullPeriod(self._had_room_at)
            for watched in self._watched.values():
                watched.full.add(self._full)
        else:
            if self._full:
                self._full.ended_at = now
            self._had_room_at = now
            self._full = None
        return free_bytes


def _measure(workspaces: list[Workspace]) -> dict[Workspace, folders.DiskUse]:
    uses = {one: folders.disk_use(one) for one in workspaces}
    for one, size_bytes in deleted_files.bytes_held(workspaces).items():
        uses[one].size_bytes += size_bytes
    return uses


def _may_have_lost_a_write(workspace: Workspace, ended: Exit, periods: Iterable[_FullPeriod]) -> bool:
    """A script may go on after a failed write and exit with 0, so after a success we check its files' times."""
    if ended.outcome != "succeeded":
        return ended.outcome == "failed"
    times = folders.disk_use(workspace).written_at
    return any(
        period.began_at and period.began_at <= at <= period.ended_at for period in periods for at in times
    )


def _over_reservation(watched: _Watched) -> str:
    used = f"{format_size(watched.used_bytes)} of disk" if watched.used_bytes else "more disk"
    reserved = format_size(watched.reserved_bytes) if watched.reserved_bytes else "none"
    return (
        f"stopped for filling the cluster's disk: it used {used}, and had reserved {reserved}; "
        "ask for more with --disk"
    )


def _with_disk(supply: Supply, total: ComputeNode, disk_mib: int) -> Supply:
    def grown(node: ComputeNode) -> ComputeNode:
        if node.size.disk_mib != total.size.disk_mib:
            return node
        size, free = replace(node.size, disk_mib=disk_mib), replace(node.free, disk_mib=disk_mib)
        return dataclasses.replace(node, size=size, free=free)

    return dataclasses.replace(supply, nodes=tuple(map(grown, supply.nodes)), total=grown(total))
