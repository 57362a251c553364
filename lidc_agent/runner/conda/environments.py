"""Gives an attempt its conda environment: finds the prefix or builds it, and holds it until the attempt has ended.

Attempts that want the same one take turns. The first builds it, and the others then find it. If the first is stopped,
so is its build, which runs in its room, and the next begins again.
"""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from cachetools import TTLCache

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.errors import NoRoom
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.storage import Storage
from lidc_agent.host.tasks import KeyedLocks, Tasks
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.service import Lake
from lidc_agent.protocol.conda import LOCK
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.placement import AttemptId, Moved
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.conda import build
from lidc_agent.runner.conda.build import Builds
from lidc_agent.runner.conda.prefixes import Prefix, Prefixes
from lidc_agent.runner.inputs import Inputs, conda_input

log = logging.getLogger(__name__)

# For this long, the other jobs of a batch get a failed build's verdict, and do not each try again.
FAILURE_HOLDS_S = 30.0
# In an attempt's folder, beside its copy of the lock: the name of the prefix that it holds.
_HELD = "conda-prefix"


class NotBuilt(Exception):
    def __init__(self, exit: Exit) -> None:
        super().__init__(exit.reason)
        self.exit = replace(exit, reason=f"its conda environment could not be installed: {exit.reason}")


class Environments:
    def __init__(
        self, lake: Lake, inputs: Inputs, builds: Builds, prefixes: Prefixes, folder: Folder, host: Host
    ) -> None:
        self._lake = lake
        self._inputs = inputs
        self._builds = builds
        self._prefixes = prefixes
        self._work_folder = folder.work
        self._storage = folder.storage
        self._host = host
        self._tasks = Tasks()
        self._turns = KeyedLocks()
        self._held: dict[AttemptId, ExitStack] = {}
        self._failures: TTLCache[object, Exit] = TTLCache(256, FAILURE_HOLDS_S, timer=monotonic)

    def start(self, live: Iterable[Attempt]) -> None:
        """Jobs outlive the agent, so hold their prefixes again. A build that it was following is thrown away."""
        self._prefixes.start()
        for attempt in (one for one in live if one.ending is None and conda_input(one)):
            with suppress(OSError):
                if prefix := self._prefixes.named((attempt.workspace.root / _HELD).read_text()):
                    self._hold(attempt, prefix)
        for space in build.left_over(self._work_folder):
            self._tasks.start(self._builds.remove(space, may_be_running=True))

    async def close(self) -> None:
        await self._tasks.close()
        await self._prefixes.close()

    async def provide(
        self, attempt: Attempt, offered: App, progress: Callable[[str, Moved], None]
    ) -> Path | None:
        """The prefix to mount, if the attempt has an environment. Raises NotBuilt."""
        if (found := conda_input(attempt)) is None:
            return None
        _, right = found
        key = _key(attempt.home.org, right)
        await self._lake.copies.check_constraint(right)
        if self._lake.withdrawals.voids(right):
            # Only its origin can say whether this user may still have it.
            await self._inputs.fetch_conda(attempt, build.packages_folder(attempt.workspace), progress)
        if key in self._turns and not self._prefixes.has(key):
            progress("waiting for its conda environment, which another job is installing", Moved())
        async with self._turns.hold(key):
            prefix = await self._prefixes.find(key) or await self._build(
                key, attempt, offered, right, progress
            )
            self._hold(attempt, prefix)
        await asyncio.to_thread(_note_held, attempt.workspace, prefix, self._storage)
        return prefix.files

    async def release(self, attempt: Attempt) -> tuple[str, ...]:
        """The attempt has ended. Returns the outputs that this adds to those of its job: the lock."""
        if held := self._held.pop(attempt.id, None):
            held.close()
        if not (attempt.exit and attempt.exit.outcome == "succeeded" and conda_input(attempt)):
            return ()
        await asyncio.to_thread(_add_lock_to_outputs, attempt.workspace)
        return (LOCK,)

    def _hold(self, attempt: Attempt, prefix: Prefix) -> None:
        self._held.setdefault(attempt.id, ExitStack()).enter_context(self._prefixes.using(prefix))

    async def _build(
        self, key: str, attempt: Attempt, offered: App, right: Right, progress: Callable[[str, Moved], None]
    ) -> Prefix:
        # With more memory or time, it may work.
        trial = key, attempt.work.resources, attempt.work.runtime_s
        if failure := self._failures.get(trial):
            raise NotBuilt(failure)
        space = Workspace(self._work_folder / f"conda-{self._host.secret(10).hex()}")
        may_be_running = False
        try:
            folders.create(space)
            packages = build.packages_folder(space)
            moved = await self._inputs.fetch_conda(attempt, packages, progress)
            may_be_running = True
            ended = await self._builds.run(space, attempt, offered, lambda text: progress(text, moved))
            may_be_running = False
            is_lasting = ended.outcome == "failed"
            if ended.outcome == "succeeded":
                try:
                    prefix = await self._prefixes.add(
                        key, space.work, packages / LOCK, right, attempt.home.org
                    )
                except NoRoom as error:
                    ended, is_lasting = Exit("lost", str(error), ran_s=ended.ran_s), True
                else:
                    log.info(
                        "installed the conda environment %s for %s", prefix.root.name, attempt.work.owner
                    )
                    return prefix
            log.info("could not install a conda environment for %s: %r", attempt.work.owner, ended.reason)
            if is_lasting:
                self._failures[trial] = replace(ended, ran_s=0, backend_id="")
            raise NotBuilt(ended)
        finally:
            self._tasks.start(self._builds.remove(space, may_be_running))


def _key(org: Org, right: Right) -> str:
    """The digest covers the lock and every package. It is the origin's word, so one org's word holds for no other."""
    return sha256(f"{org.key} {right.origin.org.key} {right.manifest.digest.hex()}".encode()).hexdigest()[:32]


def _note_held(space: Workspace, prefix: Prefix, storage: Storage) -> None:
    """The lock becomes an output, so a power cut must not tear it. The job may outlive that cut, on another node."""
    (space.root / _HELD).write_text(prefix.root.name)
    shutil.copyfile(prefix.lock, space.root / LOCK)
    for path in (space.root / _HELD, space.root / LOCK, space.root):
        storage.sync(path)


def _add_lock_to_outputs(space: Workspace) -> None:
    """Only now, so that the command never sees it in its folder. If this fails, the job fails for a missing output."""
    with suppress(OSError):
        space.work.chmod(space.work.stat().st_mode | 0o700)
        os.replace(space.root / LOCK, space.work / LOCK)
