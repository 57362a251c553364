"""Keeps built conda environments on the disk that jobs share, as cached contents of the lake.

Each has a folder `conda/KEY-NUMBER` in the work folder. NUMBER is a content with no files and the prefix's size, so the
prefix counts against quotas and the cache's size, and goes when the lake evicts that content. A prefix is usable only
while both exist and the folder has its `count`, which is written last. Whatever else a crash leaves is removed.
"""

import asyncio
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lidc_agent.backends.interface import Workspace
from lidc_agent.host.storage import Storage
from lidc_agent.host.tasks import Tasks, finished
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account
from lidc_agent.protocol.identity import Org
from lidc_agent.runner import workspace as folders

# Scratch disks purge files that have not been read for a while, so a prefix's files are counted again this often.
RECOUNT_EVERY_S = 86400


@dataclass(frozen=True)
class Prefix:
    root: Path

    @property
    def key(self) -> str:
        return self.root.name.partition("-")[0]

    @property
    def number(self) -> int:
        return int(self.root.name.partition("-")[2])

    @property
    def files(self) -> Path:
        return self.root / "prefix"

    @property
    def lock(self) -> Path:
        """The agent's own copy. Anything under `files` could be a link that a package has made."""
        return self.root / "lock"

    @property
    def count(self) -> Path:
        return self.root / "count"


class Prefixes:
    def __init__(self, lake: Lake, work_folder: Path, storage: Storage) -> None:
        self._lake = lake
        self._folder = work_folder / "conda"
        self._storage = storage
        self._tasks = Tasks()
        self._kept: dict[int, Prefix] = {}
        self._usable: dict[str, Prefix] = {}
        lake.cache.deleted.connect(self._evicted)

    def start(self) -> None:
        for path in self._folder.glob("*"):
            if not re.fullmatch(r"[0-9a-f]{32}-[0-9]+", path.name):
                continue
            prefix = Prefix(path)
            if not self._lake.contents.is_reserved(prefix.number):
                self._remove(prefix)
                continue
            self._kept[prefix.number] = prefix
            if prefix.count.exists():
                self._usable[prefix.key] = prefix

    async def close(self) -> None:
        await self._tasks.close()

    def has(self, key: str) -> bool:
        return key in self._usable

    def named(self, name: str) -> Prefix | None:
        return next((prefix for prefix in self._kept.values() if prefix.root.name == name), None)

    @contextmanager
    def using(self, prefix: Prefix) -> Iterator[None]:
        with self._lake.cache.using(prefix.number):
            yield

    async def find(self, key: str) -> Prefix | None:
        """The caller must begin `using` it before its next await."""
        if (prefix := self._usable.get(key)) is None:
            return None
        with self.using(prefix):
            is_whole = self._lake.contents.is_reserved(prefix.number) and await asyncio.to_thread(
                _is_whole, prefix
            )
        if is_whole:
            self._lake.contents.touch(prefix.number)
            return prefix
        self._usable.pop(key, None)
        prefix.count.unlink(missing_ok=True)
        await self._lake.cache.discard([prefix.number])
        return None

    async def add(self, key: str, built: Path, lock: Path, right: Right, org: Org) -> Prefix:
        """Move a finished build here, or raise NoRoom. The caller must begin `using` it before its next await."""
        built.chmod(0o755)
        size_bytes, count = await asyncio.to_thread(_measure, built)
        number = await self._lake.contents.reserve(Account(right.origin, org), size_bytes)
        # If its owner removes the packages, this goes with their copy.
        self._lake.withdrawals.note_copy(number, right, right.permit.withdrawals)
        prefix = self._kept[number] = Prefix(self._folder / f"{key}-{number}")
        try:
            with self.using(prefix):
                await finished(
                    asyncio.ensure_future(asyncio.to_thread(self._move_in, prefix, built, lock, count))
                )
        except BaseException:
            self._tasks.start(self._lake.cache.discard([number]))
            raise
        self._usable[key] = prefix
        return prefix

    def _move_in(self, prefix: Prefix, built: Path, lock: Path, count: int) -> None:
        # On NFS, a Kubernetes node's root is nobody, and must get through to mount the prefix.
        for folder in (self._folder, prefix.root):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o711)
        built.rename(prefix.files)
        shutil.copyfile(lock, prefix.lock)
        self._storage.sync(prefix.lock)
        self._storage.write(prefix.count, b"%d" % count)

    def _evicted(self, number: int) -> None:
        if prefix := self._kept.pop(number, None):
            if self._usable.get(prefix.key) == prefix:
                del self._usable[prefix.key]
            self._remove(prefix)

    def _remove(self, prefix: Prefix) -> None:
        with suppress(OSError):
            prefix.count.unlink()
        self._tasks.start(asyncio.to_thread(folders.remove, Workspace(prefix.root)))


def _measure(top: Path) -> tuple[int, int]:
    """The bytes on disk, and the number of files and folders."""
    sizes, count = {}, 0
    for parent, inner_folders, names in os.walk(top):
        for name in (*inner_folders, *names):
            found = os.lstat(path := os.path.join(parent, name))
            sizes[found.st_ino] = max(found.st_blocks * 512, found.st_size)
            count += 1
            if stat.S_ISDIR(found.st_mode) and found.st_mode & 0o700 != 0o700:
                os.chmod(path, found.st_mode | 0o700)  # Or a package could hide files from the quota.
    return sum(sizes.values()), count


def _is_whole(prefix: Prefix) -> bool:
    try:
        if time.time() - prefix.count.stat().st_mtime < RECOUNT_EVERY_S:
            return prefix.files.is_dir() and prefix.lock.exists()
        if _measure(prefix.files)[1] != int(prefix.count.read_bytes()):
            return False
        os.utime(prefix.lock)
        os.utime(prefix.count)
    except (OSError, ValueError):
        return False
    return True
