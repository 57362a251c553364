"""What homes ask of a runner after a reservation: take a grant, stop an attempt, hand over its files."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend, Supply, Workspace
from lidc_agent.errors import LidcError, Unreachable, Unwritable
from lidc_agent.folder.layout import Folder
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.lake.files import reader
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import Book
from lidc_agent.matching.usage import Usage
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import Nothing, Ticket
from lidc_agent.protocol.gossip import Profile
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES
from lidc_agent.protocol.placement import (
    AttemptId,
    Collect,
    Decision,
    Grant,
    LeaseRenewal,
    LogBytes,
    LogRange,
    Refusal,
    RenewedLeases,
)
from lidc_agent.protocol.request import home_tag
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.admission import examine, home_for
from lidc_agent.runner.capacity.ledger import Ledger
from lidc_agent.runner.capacity.reservations import Reservations
from lidc_agent.runner.capacity.terms import OfferedTerms
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.driver import Execution
from lidc_agent.runner.executors import Executors
from lidc_agent.runner.failover_reads import Witness
from lidc_agent.runner.installations import Installations
from lidc_agent.runner.staging import Staging
from lidc_agent.runner.store import Attempt, AttemptStore
from lidc_agent.runner.workspace import read_log, source
from lidc_agent.trust.keys import Untrusted

log = logging.getLogger(__name__)

# A decline is a promise, so it is written down; this bounds what an org that we do not accept can write.
MAX_DECLINES_OF_OUTSIDERS = 1000


class Runner:
    def __init__(
        self,
        node: Node,
        database: Database,
        backend: Backend,
        lake: Lake,
        folder: Folder,
        policies: Callable[[], Book],
        profile: Callable[[], Profile],
        apps: Callable[[], Sequence[App]],
        current_apps: Callable[[], Awaitable[Sequence[App]]],
    ) -> None:
        """Unlike `apps`, `current_apps` first reads any file in apps/ that has just been saved."""
        self._node = node
        self._database = database
        self._tasks = Tasks()
        self._apps = apps
        self._backend = backend
        self._attempts = AttemptStore(database)
        usage = Usage(database, node.host)
        self._offering = OfferedTerms(node, policies, profile, lambda: backend.unisolated(apps()))
        if not database.counter("instance"):
            self._begin_anew()
        instance = database.counter("instance")
        work, self._disks = folder.work, Disks(folder, backend, lake.cache.make_room, self.supply_changed)
        self._reservations = Reservations(
            node, Ledger(usage.spent_cpu_s), self._offering, instance, self._disks.problem
        )
        self._staging = staging = Staging(node, lake, work, backend.protects_inputs)
        self._executors = Executors(node, self._reservations)
        self._installations = Installations(node, backend, policies, current_apps)
        self._execution = Execution(
            node,
            self._attempts,
            backend,
            work,
            apps,
            self._reservations,
            staging,
            usage,
            self._executors,
            self._installations,
            self._disks,
        )
        self.witness = Witness(node, self._attempts, self._execution)
        node.view.trust_changed.connect(self._stop_distrusted)
        node.view.cluster_changed.connect(self._stop_orphans)
        self._outsiders: Counter[Org] = Counter()
        node.rpc.serve(placement.GRANT, self._grant)
        node.rpc.serve(placement.STOP, self._stop)
        node.rpc.serve(placement.WITHDRAW, self._withdraw)
        node.rpc.serve(placement.RENEW_LEASES, self._roll_call)
        node.rpc.serve(placement.COLLECT, self._collect)
        node.rpc.serve(placement.TAIL, self._tail)

    def _begin_anew(self) -> None:
        """The database is new or restored. What it lists as accepted may since have been launched."""
        with self._database.transaction():
            for attempt in self._attempts.unsettled():
                if attempt.phase == "accepted":
                    self._attempts.save(replace(attempt, phase="launched"))
            self._database.set_counter("instance", int.from_bytes(self._node.host.secret(6)) + 1)

    def start(self) -> None:
        for attempt in self._attempts.unsettled():
            if attempt.work and attempt.phase != "ended":
                self._reservations.claim(attempt.id, attempt.home.org, attempt.work.room)
            self._execution.start(attempt)
        for cluster in self._node.view.clusters.values():
            self._stop_orphans(cluster)
        if self._database.counter("strays"):
            self._tasks.start(self._clear_away(self._execution.strays()))
        self._tasks.start(self._disks.run())
        self.supply_changed()

    async def _clear_away(self, strays: list[Workspace]) -> None:
        await asyncio.gather(*map(self._execution.clear_away, strays))
        self._database.set_counter("strays", 0)

    def supply(self) -> Supply:
        return self._disks.adjusted(self._backend.supply())

    def supply_changed(self) -> None:
        supply, execution = self.supply(), self._execution
        placed = {key for key in execution.live if execution.workspace(key).name in supply.placed}
        self._reservations.resupply(supply, placed)

    async def close(self) -> None:
        await self._tasks.close()
        await self._execution.close()
        await self._installations.close()
        await self._executors.close()
        await self._reservations.close()

    def terms_changed(self) -> None:
        self._reservations.settle()

    def _stop_distrusted(self, orgs: set[str]) -> None:
        for key, attempt in self._execution.live.items():
            if attempt.home.org.key not in orgs:
                continue
            if self._node.view.has_barred(self._granter(attempt)) or (
                attempt.work and self._node.view.revocations.covers(attempt.work.certs)
            ):
                self._stop_soon(key)

    def _granter(self, attempt: Attempt) -> Principal:
        return self._node.view.successions.granter(attempt.home)

    def _stop_soon(self, key: AttemptId, cause: str = "") -> None:
        self._tasks.start(insist(partial(self._execution.stop, key, cause)))

    def _stop_orphans(self, home: Cluster) -> None:
        """A home that has left cancelled its jobs, whether or not we heard that."""
        if home.profile.left:
            for key, attempt in self._execution.live.items():
                if self._granter(attempt) == home.principal:
                    self._stop_soon(key)

    def jobs(self) -> list[str]:
        """Those that are here and not yet delivered."""
        return [key.job for key in self._execution.live]

    def held(self) -> list[tuple[Org, Resources]]:
        """For each attempt that has not ended: its owner's org, and what it holds."""
        live = self._execution.live.values()
        return [(a.work.owner.org, a.work.resources) for a in live if a.work and a.phase != "ended"]

    def hand_back(self) -> None:
        for key, attempt in self._execution.live.items():
            if self._granter(attempt) != self._node.me:
                self._stop_soon(key, "it is leaving the overlay")

    async def _grant(self, asked: Asked[Grant]) -> Decision:
        grant, granter = asked.body, asked.by
        self._node.learn(grant.successions)
        home = home_for(granter, grant.attempt.job, self._node)
        if known := self._attempts.get(home, grant.attempt):
            return Decision(known.refusal)
        if grant.epoch < self._node.view.successions.charge(home).epoch:
            raise Untrusted(f"{granter} has been restored from a backup, and the grant is from before that")
        if grant.instance not in (0, self._reservations.instance):
            # It may have started, so it cannot be declined. The next roll call finds it lost.
            return Decision()
        try:
            return self._decide(asked, home)
        except Unwritable as error:
            if not grant.instance:
                raise
            # A decline promises that the grant will never start. Unwritten, that rests on its reservation being spent.
            self._reservations.spend(grant.reservation)
            self._disks.failed("its database cannot be written")
            return Decision(Refusal(str(error), busy=True))

    def _decide(self, asked: Asked[Grant], home: Principal) -> Decision:
        grant, granter = asked.body, asked.by
        try:
            work = examine(asked, home, self._node, self._offering, self._apps())
            self._staging.check_room(work, home)
        except LidcError as error:
            self._reservations.release((granter, grant.reservation))
            return self._decline(home, grant.attempt, Refusal(str(error)[:4000]))
        if refusal := self._reservations.take(granter, work.room, grant):
            return self._decline(home, grant.attempt, refusal)
        attempt = Attempt(grant.attempt, home, "accepted", work)
        try:
            with self._database.transaction():
                self._attempts.save(attempt)
                told = f"job {attempt.id.job} from {home}: {work.app}, {work.resources}"
                self._node.audit.record("accepted", work.owner, told)
        except BaseException:
            self._reservations.release(grant.attempt)
            raise
        log.info("accepted job %s of %s: %s, %s", attempt.id.job, work.owner, work.app, work.resources)
        self._execution.start(attempt)
        return Decision()

    def _decline(self, home: Principal, attempt: AttemptId, refusal: Refusal) -> Decision:
        self._node.audit.refusal(home, f"job {attempt.job}: {refusal.reason}")
        if self._offering.limits(home.org) is None:
            self._outsiders[home.org] += 1
            if self._outsiders[home.org] > MAX_DECLINES_OF_OUTSIDERS:
                raise LidcError(refusal.reason)
        self._attempts.save(Attempt(attempt, home, "settled", refusal=refusal))
        return Decision(refusal)

    def _live(self, caller: Principal, key: AttemptId) -> Attempt:
        attempt = self._execution.live.get(key)
        if attempt is None or self._granter(attempt) != caller:
            raise LidcError(f"{self._node.me} holds no such attempt for {caller}")
        return attempt

    def _home_for(self, caller: Principal, key: AttemptId) -> Principal:
        """A successor that we have not heard of must not be told that its attempt is gone."""
        if not key.job.startswith(home_tag(home := home_for(caller, key.job, self._node))):
            raise Unreachable(f"{self._node.me} has not heard that job {key.job} is one of {caller}")
        return home

    async def _roll_call(self, asked: Asked[LeaseRenewal]) -> RenewedLeases:
        def started(key: AttemptId) -> bool | None:
            home, attempt = self._home_for(asked.by, key), self._execution.live.get(key)
            return attempt.started if attempt and attempt.home == home else None

        return RenewedLeases(tuple(map(started, asked.body.attempts)))

    async def _stop(self, asked: Asked[AttemptId]) -> Nothing:
        known = self._attempts.get(home := self._home_for(asked.by, asked.body), asked.body)
        if known is None:
            self._decline(home, asked.body, Refusal("it was stopped before its grant came"))
        elif known.phase != "settled":
            await self._execution.stop(asked.body)
        return Nothing()

    async def _withdraw(self, asked: Asked[AttemptId]) -> Nothing:
        await self._execution.withdraw(self._live(asked.by, asked.body).id)
        return Nothing()

    async def _collect(self, asked: Asked[Collect]) -> Ticket:
        ending = self._live(asked.by, asked.body.attempt).ending
        workspace = self._execution.workspace(asked.body.attempt)
        listing = None if ending is None else ending.log if asked.body.part == "log" else ending.outputs
        if listing is None:
            raise LidcError(f"the attempt has no {asked.body.part} to collect")
        read = reader(listing, source(workspace, asked.body.part))
        return self._node.transfers.offer(asked.by, listing.size_bytes, read)

    async def _tail(self, asked: Asked[LogRange]) -> LogBytes:
        workspace = self._execution.workspace(self._live(asked.by, asked.body.attempt).id)
        return LogBytes(await asyncio.to_thread(read_log, workspace, asked.body.offset, LOG_PAGE_BYTES))
