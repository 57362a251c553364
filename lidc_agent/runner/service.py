"""Assembles the runner from its parts, and is what the rest of the agent sees of it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend, Supply, Workspace
from lidc_agent.errors import Unwritable
from lidc_agent.folder.layout import Folder
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.store import UsageStore
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.overlay.announcer import Announcer
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.gossip import Profile
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.pipes import Pipes
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.admission import Admission
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.capacity.demands import Demands
from lidc_agent.runner.capacity.ledger import Ledger
from lidc_agent.runner.capacity.reservations import Reservations
from lidc_agent.runner.capacity.terms import OfferedTerms
from lidc_agent.runner.conda.build import Builds
from lidc_agent.runner.conda.environments import Environments
from lidc_agent.runner.conda.prefixes import Prefixes
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.driver import Driver
from lidc_agent.runner.events import HandBack, NodeSilence, Restarted, Restored
from lidc_agent.runner.execution import Execution
from lidc_agent.runner.executors import Executors
from lidc_agent.runner.failover_reads import RunnerReads
from lidc_agent.runner.grant_check import GrantCheck
from lidc_agent.runner.inputs import Inputs
from lidc_agent.runner.installations import Installations
from lidc_agent.runner.lease_watch import LeaseWatch
from lidc_agent.runner.log_watch import LogWatch
from lidc_agent.runner.oversight import Oversight
from lidc_agent.runner.pausing import Pausing
from lidc_agent.runner.reporter import Reporter
from lidc_agent.runner.requests import HomeRequests
from lidc_agent.runner.results import Results
from lidc_agent.runner.staging import Staging
from lidc_agent.runner.store import AttemptStore, PauseStore
from lidc_agent.trust.chain import Credential


class Runner:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        announcer: Announcer,
        endpoint: Endpoint,
        credential: Credential,
        audit: Audit,
        host: Host,
        database: Database,
        backend: Backend,
        lake: Lake,
        folder: Folder,
        policies: Callable[[], PolicySet],
        profile: Callable[[], Profile],
        apps: Callable[[], Sequence[App]],
        current_apps: Callable[[], Awaitable[Sequence[App]]],
    ) -> None:
        """Unlike `apps`, `current_apps` first reads any file in apps/ that has just been saved."""
        self._view = view
        self._database = database
        self._backend = backend
        self._storage = folder.storage
        self._work_folder = folder.work
        self._tasks = Tasks()
        self._attempts = attempts = AttemptStore(database, audit, folder.work)
        self.remove_settled = attempts.remove_settled
        if not database.counter("instance"):
            self._begin_instance(host)

        usage = UsageStore(database, host)
        self._disks = disks = Disks(folder, backend, lake.cache.make_room, self.supply_changed)
        terms = OfferedTerms(view, announcer, host, policies, profile, backend, apps)
        ledger = Ledger(usage.spent_cpu_s, terms.partitions_for)
        self._allocator = allocator = Allocator(
            rpc, ledger, terms, disks.problem, host, database.counter("instance")
        )
        demands = Demands(rpc, view, host)
        reservations = Reservations(rpc, demands, allocator, credential, audit)

        inputs = Inputs(rpc, view, lake, folder, backend.protects_inputs)
        check = GrantCheck(view, announcer, host, terms, apps, inputs)
        self._log_watch = LogWatch()
        self._lease_watch = LeaseWatch(view, attempts)
        HomeRequests(
            rpc,
            view,
            attempts,
            Admission(attempts, check, reservations, allocator, disks, audit),
            self._log_watch,
            self._lease_watch,
        )
        self.failover_reads = RunnerReads(rpc, view, announcer, host, attempts)

        installations = Installations(rpc, credential, backend, policies, current_apps)
        executors = Executors(rpc, Pipes(endpoint, rpc.me, host), attempts, allocator)
        prefixes = Prefixes(lake, folder.work, folder.storage)
        self._environments = environments = Environments(
            lake, inputs, Builds(backend, disks), prefixes, folder, host
        )
        staging = Staging(attempts, apps, inputs, installations, disks, environments)
        execution = Execution(attempts, backend, allocator, disks, executors)
        self._results = Results(
            rpc.me, host, audit, backend, lake.contents, usage, allocator, installations, environments
        )
        self.oversight = Oversight(rpc, attempts, backend, audit)
        self.pausing = Pausing(rpc, PauseStore(database), attempts, audit, host)
        reporter = Reporter(rpc, view, attempts)
        self._driver = Driver(attempts, staging, execution, self._results, reporter)
        self._parts = (
            self._driver,
            reporter,
            execution,
            environments,
            installations,
            executors,
            allocator,
            attempts,
        )
        view.trust_changed.connect(self._stop_distrusted)
        view.cluster_changed.connect(self._stop_orphans)

    def start(self) -> None:
        for attempt in list(self._attempts.live.values()):
            self._attempts.apply(attempt.id, Restarted())
            if attempt.ending is None:
                self._allocator.claim(attempt.id, attempt.home.org, attempt.work.room)
        self.terms_changed()
        self._environments.start(self._attempts.live.values())
        self._driver.start()
        for cluster in self._view.clusters.values():
            self._stop_orphans(cluster)
        known = {attempt.workspace for attempt in self._attempts.live.values()}
        strays = [found for found in folders.find_all(self._work_folder) if found not in known]
        if self._database.counter("strays"):
            self._tasks.start(self._remove_strays(strays))
        else:
            # Removing a workspace is not synced, so a power cut can bring one back, with its user's files.
            for workspace in filter(self._attempts.has_settled, strays):
                self._tasks.start(self._results.remove(workspace))
        self._tasks.start(self._disks.run())
        self._tasks.start(self._lease_watch.run())
        self.supply_changed()

    async def close(self) -> None:
        await self._tasks.close()
        await self._log_watch.close()
        for part in self._parts:
            await part.close()

    def supply(self) -> Supply:
        return self._disks.adjusted(self._backend.supply())

    def supply_changed(self) -> None:
        supply = self.supply()
        placed = {a.id for a in self._attempts.live.values() if a.workspace.name in supply.placed}
        self._allocator.resupply(supply, placed)
        for attempt in list(self._attempts.live.values()):
            if attempt.silent != (attempt.workspace.name in supply.silent):
                self._attempts.apply(attempt.id, NodeSilence(not attempt.silent))

    def terms_changed(self) -> None:
        """Called every second, and at once after a change of the policies or of the pause."""
        self._allocator.offer_room()
        for attempt in [a for a in self._attempts.live.values() if not (a.started or a.exit or a.ending)]:
            if cause := self._allocator.terms.no_longer_takes(attempt.work):
                self._attempts.apply(attempt.id, HandBack(cause))

    def jobs(self) -> list[str]:
        """The ids of the jobs that run here, or whose results wait here."""
        return [key.job for key in self._attempts.live]

    def held(self) -> list[tuple[Org, Resources]]:
        """For each attempt that has not ended: its owner's org, and what it holds."""
        live = self._attempts.live.values()
        return [(a.work.owner.org, a.work.room.total) for a in live if a.ending is None]

    def hand_back(self) -> None:
        """Stop the attempts of other homes, which will run them elsewhere."""
        for attempt in self._attempts.live.values():
            if self._granter(attempt) != self._view.me:
                self._stop(attempt, "it is leaving the overlay")

    def _begin_instance(self, host: Host) -> None:
        """The database is new or restored. A new number lets us recognise grants that were meant for the old one."""
        with self._attempts.transaction():
            for key in self._attempts.live:
                self._attempts.apply(key, Restored())
            self._database.set_counter("instance", int.from_bytes(host.secret(6)) + 1)

    async def _remove_strays(self, strays: list[Workspace]) -> None:
        await asyncio.gather(*map(self._results.remove_stray, strays))
        # No record names them, so nothing would remove one that a power cut brought back.
        # If the disk fails now, the counter stays, and the next start looks again.
        with suppress(OSError, Unwritable):
            if strays:
                await asyncio.to_thread(self._storage.sync, self._work_folder)
            self._database.set_counter("strays", 0)

    def _stop_distrusted(self, orgs: set[str]) -> None:
        view = self._view
        for attempt in self._attempts.live.values():
            if attempt.home.org.key not in orgs:
                continue
            if view.has_barred(self._granter(attempt)) or view.revocations.covers(attempt.work.certs):
                self._stop(attempt)

    def _stop_orphans(self, home: Cluster) -> None:
        """A home cancels its jobs before it leaves, but we may have missed that."""
        if home.profile.left:
            for attempt in self._attempts.live.values():
                if self._granter(attempt) == home.principal:
                    self._stop(attempt)

    def _granter(self, attempt: Attempt) -> Principal:
        return self._view.successions.granter(attempt.home)

    def _stop(self, attempt: Attempt, cause: str = "") -> None:
        self._tasks.start(self._attempts.stop(attempt.id, cause))
