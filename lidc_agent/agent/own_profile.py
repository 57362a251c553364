"""Keeps this cluster's own profile up to date: its apps, its addresses, and what its backend offers."""

import asyncio

from msgspec.structs import replace

from lidc_agent.admin.shipped_apps import ShippedApps
from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend
from lidc_agent.folder.catalog import Catalog
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import base_profile, completed, zone_of
from lidc_agent.host.clock import Host
from lidc_agent.host.signal import Signal
from lidc_agent.protocol.gossip import Profile
from lidc_agent.protocol.partitions import Closure


class OwnProfile:
    """The full profile, before the policies hide parts of it from other orgs."""

    def __init__(self, folder: Folder, backend: Backend, host: Host) -> None:
        self._folder = folder
        self._backend = backend
        self._host = host
        self._base = base_profile(folder)
        self._shipped = ShippedApps(folder)
        self.catalog = Catalog(folder.apps, backend, self._shipped.read)
        self._zone = zone_of(folder)
        self._reading = asyncio.Lock()
        self.latest = self._base
        self.refreshed: Signal[None] = Signal()

    async def load(self) -> None:
        """Update the copies of shipped apps, and read apps/. The backend must be open."""
        await asyncio.to_thread(self._shipped.update)
        await asyncio.to_thread(self.catalog.refresh)

    async def refresh(self, check_all: bool = False) -> None:
        """Read apps/ if it was edited. With `check_all`, also look for new programs and new addresses."""
        async with self._reading:
            if check_all or self.catalog.is_edited():
                await asyncio.to_thread(self.catalog.refresh, check_all)
            if check_all:
                self._base = await asyncio.to_thread(base_profile, self._folder)
            self.refreshed.emit(None)

    async def settings_changed(self) -> None:
        self._zone = await asyncio.to_thread(zone_of, self._folder)
        await self.refresh(check_all=True)

    async def current_apps(self) -> tuple[App, ...]:
        """Return the apps, including an edit that was saved a moment ago."""
        if self.catalog.is_edited():
            await self.refresh()
        return self.catalog.apps

    def rebuild(self, pause: Closure | None) -> Profile:
        apps = tuple(app.offer for app in self.catalog.apps)
        self.latest = replace(
            completed(self._base, self._backend, self._zone, self._host), apps=apps, pause=pause
        )
        return self.latest
