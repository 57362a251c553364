"""Picks up changes to the agent's folder: every second, and at once when an admin's command asks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import count

from lidc_agent.admin import restore
from lidc_agent.agent.own_profile import OwnProfile
from lidc_agent.agent.policies import Policies
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import admin
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.rpc.callee import Asked

log = logging.getLogger(__name__)

WATCH_EVERY_S = 1.0
# Looking for installed programs is slow, so only one check in this many does it.
CHECK_PROGRAMS_EVERY = 60


class Reloader:
    """`reload_trust` reads the keys and signed records again. `restart` is called when a restore is staged."""

    def __init__(
        self,
        rpc: Rpc,
        folder: Folder,
        profile: OwnProfile,
        policies: Policies,
        reload_trust: Callable[[], None],
        restart: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._profile = profile
        self._policies = policies
        self._reload_trust = reload_trust
        self._restart = restart
        self._tasks = Tasks()
        rpc.serve(admin.RELOAD, self._reload)

    def start(self) -> None:
        self._tasks.start(self._watch(lambda turn: self._profile.refresh(turn % CHECK_PROGRAMS_EVERY == 0)))
        self._tasks.start(self._watch(lambda turn: self._policies.refresh()))

    async def close(self) -> None:
        await self._tasks.close()

    async def _watch(self, read: Callable[[int], Awaitable[None]]) -> None:
        last_problem = ""
        for turn in count(1):
            await asyncio.sleep(WATCH_EVERY_S)
            try:
                await read(turn)
            except (LidcError, OSError) as error:
                if str(error) != last_problem:
                    last_problem = str(error)
                    log.warning("%s", last_problem)

    async def _reload(self, asked: Asked[Nothing]) -> Nothing:
        if restore.is_staged(self._folder):
            self._restart()
            return Nothing()
        self._reload_trust()
        await self._policies.refresh()
        self._tasks.start(self._profile.refresh(), "apps")
        await self._tasks.join("apps", HOLD_S)  # An app's setup lines may take long.
        return Nothing()
