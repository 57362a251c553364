"""Builds an agent from its parts, and starts and stops them in order.

The host, network, storage and backend are passed in, so that the simulator can run the same agent.
"""

import asyncio
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from lidc_agent.admin import partners, restore
from lidc_agent.admin.org_policy import OrgPolicyStore
from lidc_agent.agent.app_definitions import serve_app_definitions
from lidc_agent.agent.database_watch import DatabaseWatch
from lidc_agent.agent.leaving import Leaving
from lidc_agent.agent.org_policy_sync import OrgPolicySync
from lidc_agent.agent.overview import Notices, Overviews
from lidc_agent.agent.own_profile import OwnProfile
from lidc_agent.agent.own_usage import serve_own_usage
from lidc_agent.agent.policies import Policies
from lidc_agent.agent.reloading import Reloader
from lidc_agent.agent.retention import Retention
from lidc_agent.agent.settings_reload import reload_settings
from lidc_agent.agent.tokens import TokenService
from lidc_agent.backends.interface import Backend
from lidc_agent.errors import LidcError
from lidc_agent.folder.backend import most_offered
from lidc_agent.folder.layout import Folder
from lidc_agent.home.service import Home
from lidc_agent.home.store.lineage import JobLineage
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.matching.showing import public_profile
from lidc_agent.matching.store import UsageStore
from lidc_agent.net.face import Network
from lidc_agent.overlay.service import Overlay
from lidc_agent.protocol.gossip import Profile
from lidc_agent.protocol.identity import Principal
from lidc_agent.runner.service import Runner
from lidc_agent.tes.store import TaskStore


class Agent:
    """One running agent. `http_url` is where its HTTP API is served, if it is."""

    def __init__(
        self, folder: Folder, host: Host, network: Network, backend: Backend, http_url: str = ""
    ) -> None:
        self._folder = folder
        self._host = host
        self._network = network
        self._backend = backend
        self._http_url = http_url
        self._profile = OwnProfile(folder, backend, host)
        self._running = AsyncExitStack()
        self._serving = False
        # Each edit reads a file and then acts on it, so of two at once, one would be lost.
        self._editing = asyncio.Lock()
        # Resolves when the agent must stop: to the reason, or to "" for a restart. Damage is set as its exception.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        async with AsyncExitStack() as running:
            await asyncio.to_thread(restore.finish_restore, self._folder, self._host)
            database = self._folder.database()
            running.callback(database.close)
            if self._folder.settings.lake.keep_jobs:
                database.make_shrinkable()
            database_watch = DatabaseWatch(self._folder, database, self._fail)
            running.push_async_callback(database_watch.close)
            self.overlay = Overlay(self._folder.keystore, database, self._network, self._host, self._runners)
            self.overlay.credential.identity.check_valid(self._host.now())
            running.push_async_callback(self.overlay.close)
            await self._backend.open(self._supply_changed)
            running.push_async_callback(self._backend.close)
            await self._profile.load()

            self._build_job_path(database)
            self._build_admin_services(database)
            for part in (
                self._policies,
                self._lake,
                self.runner,
                self.home,
                self._leaving,
                self._reloader,
                self.retention,
            ):
                running.push_async_callback(part.close)
            await self._policies.refresh()
            self._connect_signals()

            await self._go_online(running)
            with suppress(OSError):  # A full disk must not keep the agent from starting.
                self._folder.pairing.save(database)
            database_watch.start()
            self._lake.start()
            self.runner.start()
            self._serving = True
            self.home.start()
            self._leaving.start()
            self.overlay.review_trust()
            self._reloader.start()
            self.retention.start()
            self._running = running.pop_all()

    async def stop(self) -> None:
        """Stop the agent. Its jobs keep running, and the next start resumes watching them."""
        self._serving = False
        await self._running.aclose()

    async def reload_settings(self, by: str = "") -> str:
        """Returns what is now in force. Raises if lidc.toml has a mistake."""
        async with self._editing:
            return await reload_settings(self._folder, self.overlay.audit, self._apply_settings, by)

    async def _apply_settings(self) -> None:
        settings = self._folder.settings
        self._backend.reconfigure(most_offered(self._folder), settings.slurm, settings.kubernetes)
        self._supply_changed()
        await self._profile.settings_changed()

    def unfinished_of(self, user: Principal) -> int:
        return self.home.jobs.unsettled_of(user)

    async def set_barred(self, name: str, barred: bool, by: str) -> str:
        """`lidc deny` of an org or a user, or `lidc allow` of a user. Returns what was done."""
        async with self._editing:
            try:
                return await asyncio.to_thread(
                    partners.set_barred, self._folder, name, barred, by, self._host
                )
            finally:
                await self._policies.refresh()

    def _build_job_path(self, database: Database) -> None:
        overlay, folder, profile = self.overlay, self._folder, self._profile
        self._org_policy = OrgPolicyStore(database, self._host)
        sync = OrgPolicySync(overlay.rpc, overlay.view, self._org_policy, self._host)
        self._policies = policies = Policies(folder, overlay.view, overlay.audit, self._org_policy, sync)
        policies.changed.connect(lambda policy_set: overlay.block(policy_set.blocked))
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
            self._backend,
            lake,
            folder,
            policies,
            lambda: profile.latest,
            lambda: profile.catalog.apps,
            profile.current_apps,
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
        self.home.replication.standby_changed.connect(lambda _: self._announce())
        self.home.must_stop.connect(self._end)

    def _build_admin_services(self, database: Database) -> None:
        overlay, folder, policies = self.overlay, self._folder, self._policies
        rpc, view = overlay.rpc, overlay.view
        self._leaving = Leaving(rpc, database, self.home, self.runner, overlay.leave, self._announce)
        self._reloader = Reloader(
            rpc, folder, self._profile, policies, self._reload_trust, lambda: self._end("")
        )
        self.tes_tasks = TaskStore(database)
        removers = (
            self.tes_tasks.remove_ended,
            self.home.retention.remove_ended,
            self.runner.remove_settled,
            UsageStore(database, self._host).fold,
            overlay.audit.remove_job_entries,
        )
        self.retention = Retention(folder, database, self._lake.clock, removers)
        self.tokens = TokenService(rpc, view, folder.keystore, database, self._host, self._http_url)
        Overviews(rpc, view, overlay.super_peer, policies, self.home.matcher, self._notices)
        serve_own_usage(rpc, folder, self._host)
        serve_app_definitions(rpc, self._profile.catalog, policies)

    def _connect_signals(self) -> None:
        self._profile.refreshed.connect(lambda _: self._announce())
        self._profile.refreshed.connect(lambda _: self.runner.pausing.end_if_over())
        self.runner.pausing.changed.connect(lambda _: self._announce())
        self._policies.changed.connect(lambda _: self._announce())
        self._policies.changed.connect(lambda _: self.home.policies_changed())

    async def _go_online(self, running: AsyncExitStack) -> None:
        self._issuer = self.overlay.renewal.issuer
        await self.overlay.lay_out()
        if address := self._folder.settings.listen:
            running.callback(await self._network.listen(address, self.overlay.listener.accept))
        self.overlay.start(self._public_profile())

    def _public_profile(self) -> Profile:
        standby = self.home.replication.standby
        return replace(
            public_profile(self._profile.rebuild(self.runner.pausing.closure), self._policies().public),
            issuer=self._issuer and self._issuer.key.fingerprint,
            leaving=self._leaving.under_way,
            org_policy_version=self._org_policy.version,
            standby=standby.name if standby else None,
            withdrawals=self._lake.withdrawals.latest,
        )

    def _announce(self) -> None:
        self.overlay.announcer.announce(self._public_profile())
        self.runner.terms_changed()

    def _notices(self) -> Notices:
        revoked = self.overlay.view.revocations.against(self.overlay.credential.identity)
        return Notices(
            problems=[
                *self._profile.catalog.problems,
                self.runner.supply().problem,
                *self._policies.problems,
            ],
            warnings=[*self._policies.warnings, revoked],
        )

    def _reload_trust(self) -> None:
        self.overlay.restore()
        self._issuer = self.overlay.renewal.issuer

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
