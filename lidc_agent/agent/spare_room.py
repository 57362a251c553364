"""Reserves disk space for the database with a spare file, which is deleted when the disk fills."""

import asyncio
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from lidc_agent.lake.space import HEADROOM_BYTES

log = logging.getLogger(__name__)

# Twice the size of SQLite's log. That is below the free space needed to accept a job, so only existing jobs get it.
SIZE_BYTES = 8 * 2**20
FULL_BYTES = 2**20
LOOK_EVERY_S = 2.0


class SpareRoom:
    """Creates the spare file while there is room, and deletes it when there is none."""

    def __init__(self, state: Path) -> None:
        self._path = state / "spare-room"

    def release_if_full(self) -> None:
        if self._free_bytes() < FULL_BYTES and self._path.exists():
            self._path.unlink()
            log.warning("the disk of %s is full; using the space that was kept in reserve", self._path.parent)

    async def keep(self) -> None:
        """Watch the disk. Wait a moment before freeing the space, so that the runner can stop the
        job that filled it.
        """
        was_full = False
        while True:
            with suppress(OSError):
                free_bytes = self._free_bytes()
                if was_full:
                    self.release_if_full()
                if free_bytes > HEADROOM_BYTES + SIZE_BYTES and not self._path.exists():
                    await asyncio.to_thread(self._write)
                was_full = free_bytes < FULL_BYTES
            await asyncio.sleep(LOOK_EVERY_S)

    def _write(self) -> None:
        """Random bytes, since a file system that compresses would give zeros no room."""
        with open(self._path, "wb") as file:
            for _ in range(SIZE_BYTES // 2**18):
                file.write(os.urandom(2**18))

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free
