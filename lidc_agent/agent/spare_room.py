"""Keeps room for the agent's own records: a file beside the database, which is deleted when that disk fills."""

import asyncio
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from lidc_agent.lake.space import HEADROOM_BYTES

log = logging.getLogger(__name__)

# Twice what SQLite lets its log grow to. Too little for the agent to take new jobs, so it goes to those that it has.
SIZE_BYTES = 8 * 2**20
FULL_BYTES = 2**20
LOOK_EVERY_S = 2.0


class SpareRoom:
    def __init__(self, state: Path) -> None:
        self._path = state / "spare-room"

    def release_if_full(self) -> None:
        if self._free_bytes() < FULL_BYTES and self._path.exists():
            self._path.unlink()
            log.warning(
                "the disk of %s is full; going on with the room that was kept spare", self._path.parent
            )

    async def keep(self) -> None:
        """A job that fills the disk would take the spare room too, so the runner gets a moment to stop it first."""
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
