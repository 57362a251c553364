"""The agent itself. Its host, network, storage and backend are handed in, so that `sim` can run it too."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from itertools import count

from msgspec.structs import replace

from lidc_agent.admin import restore
from lidc_agent.admin.shipped_apps import ShippedApps
from lidc_agent.agent.database_watch import DatabaseWatch
from lidc_agent.agent.leaving import Leaving
from lidc_agent.agent.overview import Overviews
from lidc_agent.agent.policies import Policies
from lidc_agent.agent.tokens import TokenDesk
from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend
from lidc_agent.errors import LidcError
from lidc_agent.folder.catalog import Catalog
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import base_profile, completed, zone_of
from lidc_agent.home.service import Home
from lidc_agent.home.store.lineage import JobLineage
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.service import Lake
from lidc_agent.matching.showing import public_profile
from lidc_agent.net.face import Network
from lidc_agent.overlay.service import Overlay
from lidc_agent.protocol import admin
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.gossip import Profile
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.service import Runner

log = logging.getLogger(__name__)

WATCH_EVERY_S = 1.0
CHECK_PROGRAMS_EVERY = 60


class Agent:
    def __init__(self, folder: Folder, host: Host, network: Network, backend: Backend) -> None:
        self._folder = folder
        self._host = host
        self._network = network
        self._backend = backend
        self._base = base_profile(folder)
        self._shipped = ShippedApps(folder)
        self._catalog = Catalog(folder.apps, backend, self._shipped.read)
        self._zone = zone_of(folder)
        self._profile = self._base
        self._reading_apps = asyncio.Lock()
        self._tasks = Tasks()
        self._running = AsyncExitStack()
        self._serving = False
        # Set when it must stop: with the reason, or with none if it is to start again. Damage is set as its exception.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        folder, backend = self._folder, self._backend
        async with AsyncExitStack() as running:
            await asyncio.to_thread(restore.finish_restore, folder, self._host)
            database = folder.database()
            running.callback(database.close)
            database_watch = DatabaseWatch(folder, database, self._fail)
            running.push_async_callback(database_watch.close)
            self.overlay = overlay = Overlay(
                folder.keystore, database, self._network, self._host, self._runners
            )
            overlay.credential.identity.check_valid(self._host.now())
            running.push_async_callback(overlay.close)
            await backend.open(self._supply_changed)
            running.push_async_callback(backend.close)
            await asyncio.to_thread(self._shipped.update)
            await asyncio.to_thread(self._catalog.refresh)
            self._policies = policies = Policies(folder, overlay, database)
            self._lake = lake = Lake(
                overlay.rpc,
                overlay.view,
                overlay.endpoint,
                overlay.credential,
                overlay.host,
                database,
                folder,
                policies,
                self._announce,
                JobLineage(database),
            )
            self.runner = Runner(
                overlay.rpc,
                overlay.view,
                overlay.announcer,
                overlay.endpoint,
                overlay.credential,
                overlay.audit,
                overlay.host,
                database,
                backend,
                lake,
                folder,
                policies,
                lambda: self._profile,
                lambda: self._catalog.apps,
                self._current_apps,
            )
            self.home = Home(
                overlay.rpc,
                overlay.view,
                overlay.credential,
                overlay.audit,
                overlay.host,
                database,
                folder,
                lake,
                policies,
                self.runner.failover_reads,
            )
            self.home.replication.standby_changed.connect(lambda standby: self._announce())
            self.home.must_stop.connect(self._end)
            self._leaving = Leaving(overlay, database, self.home, self.runner, self._announce)
            Overviews(
                overlay,
                policies,
                self.home.terms,
                lambda: [*self._catalog.problems, self.runner.supply().problem],
            )
            self.tokens = TokenDesk(overlay, database, folder)
            for part in (policies, lake, self.runner, self.home, self._leaving, self._tasks):
                running.push_async_callback(part.close)
            overlay.rpc.serve(admin.RELOAD, self._reload)
            overlay.rpc.serve(admin.DEFINE, self._define)
            await policies.refresh()
            policies.on_change = self._policies_changed
            self._issuer = overlay.renewal.issuer
            await overlay.lay_out()
            if folder.settings.listen:
                running.callback(await self._network.listen(folder.settings.listen, overlay.listener.accept))
            overlay.start(self._public_profile())
            with suppress(OSError):  # A full disk must not keep the agent from starting.
                folder.pairing.save(database)
            database_watch.start()
            lake.start()
            self.runner.start()
            self._serving = True
            self.home.start()
            self._leaving.start()
            overlay.review_trust()
            self._tasks.start(self._watch(lambda turn: self._read_apps(turn % CHECK_PROGRAMS_EVERY == 0)))
            self._tasks.start(self._watch(lambda turn: policies.refresh()))
            self._running = running.pop_all()

    async def stop(self) -> None:
        """Jobs go on running, and the next start takes them up again."""
        self._serving = False
        await self._running.aclose()

    def unfinished_of(self, user: Principal) -> int:
        return self.home.jobs.unsettled_of(user)

    def _runners(self) -> set[Principal]:
        return self.home.jobs.active.runners()

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)

    def _fail(self, error: LidcError) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)
            self.ended.exception()  # A start that fails raises the error itself, and nobody reads this one.

    def _supply_changed(self) -> None:
        if self._serving:
            self.runner.supply_changed()

    def _policies_changed(self) -> None:
        self._announce()
        self.home.policies_changed()

    def _public_profile(self) -> Profile:
        apps = tuple(app.offer for app in self._catalog.apps)
        self._profile = replace(completed(self._base, self._backend, self._zone, self._host), apps=apps)
        return replace(
            public_profile(self._profile, self._policies().public),
            issuer=self._issuer and self._issuer.key.fingerprint,
            leaving=self._leaving.under_way,
            org_policy_version=self._policies.charters.version,
            standby=standby.name if (standby := self.home.replication.standby) else None,
            withdrawals=self._lake.withdrawals.latest,
        )

    def _announce(self) -> None:
        self.overlay.announcer.announce(self._public_profile())
        self.runner.terms_changed()

    async def _watch(self, read: Callable[[int], Awaitable[None]]) -> None:
        last_problem = ""
        for turn in count(1):
            await asyncio.sleep(WATCH_EVERY_S)
            try:
                await read(turn)
            except (LidcError, OSError) as error:
                if str(error) != last_problem:
                    log.warning("%s", last_problem := str(error))

    async def _read_apps(self, check_all: bool) -> None:
        async with self._reading_apps:
            if check_all or self._catalog.is_edited():
                await asyncio.to_thread(self._catalog.refresh, check_all)
            if check_all:  # The machine's addresses may have changed.
                self._base = await asyncio.to_thread(base_profile, self._folder)
            self._announce()

    async def _current_apps(self) -> tuple[App, ...]:
        if self._catalog.is_edited():
            await self._read_apps(False)
        return self._catalog.apps

    async def _reload(self, asked: Asked[Nothing]) -> Nothing:
        """Spares the admin's commands the wait for the next look at the folder."""
        if restore.is_staged(self._folder):
            self._end("")
            return Nothing()
        self.overlay.restore()
        self._issuer = self.overlay.renewal.issuer
        await self._policies.refresh()
        self._tasks.start(self._read_apps(False), "apps")
        await self._tasks.join("apps", HOLD_S)  # An app's setup lines may take long.
        return Nothing()

    async def _define(self, asked: Asked[admin.OfApp]) -> admin.Definition:
        policy = self._policies()(asked.by.org)
        if not (policy.send or policy.accept):
            raise LidcError(
                f"{self.overlay.me} shows its apps' commands only to orgs that its admin has allowed"
            )
        for app in self._catalog.apps:
            if app.offer.digest == asked.body.digest:
                return admin.Definition(app.definition())
        raise LidcError(f"{self.overlay.me} no longer offers that app")
