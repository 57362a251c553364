"""Finds damage to the database while the agent runs, and makes sure that the next start refuses it."""

import asyncio
from collections.abc import Callable

from lidc_agent.folder.layout import Folder
from lidc_agent.host.database_check import DamagedDatabase, check_pages_in_thread
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks

LOOK_EVERY_S = 1.0


class DatabaseWatch:
    """Checks the database's file and pages in the background, and calls back when it finds damage."""

    def __init__(self, folder: Folder, database: Database, stop: Callable[[DamagedDatabase], None]) -> None:
        self._folder = folder
        self._database = database
        self._stop = stop
        self._tasks = Tasks()
        database.damaged.connect(self._damaged)

    def start(self) -> None:
        self._tasks.start(self._watch_file())
        if not self._folder.pages_are_checked:
            self._tasks.start(self._check_pages())

    async def close(self) -> None:
        await self._tasks.close()

    def _damaged(self, error: DamagedDatabase) -> None:
        self._folder.suspect_database()
        self._stop(error)

    async def _check_pages(self, thorough: bool = False) -> None:
        try:
            await check_pages_in_thread(self._folder.database_path, thorough)
        except DamagedDatabase as error:
            self._database.give_up(error)
        else:
            if thorough:
                self._folder.suspicion_path.unlink(missing_ok=True)

    async def _watch_file(self) -> None:
        """Notice a database file that was deleted or truncated. SQLite would go on from its cache, and lose the
        writes.
        """
        path = self._folder.database_path
        last = path.stat()
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            try:
                now = path.stat()
            except FileNotFoundError:
                now = None
            except OSError:
                continue
            if now is None or now.st_ino != last.st_ino:
                problem = f"was {'replaced' if now else 'removed'} while the agent was running"
                return self._database.give_up(DamagedDatabase(path, problem))
            if now.st_size < last.st_size or self._folder.suspicion_path.exists():
                await self._check_pages(thorough=True)
            last = now
