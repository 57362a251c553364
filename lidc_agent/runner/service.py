"""What homes ask of a runner after a reservation: take a grant, stop an attempt, hand over its files."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend
from lidc_agent.channel.callee import Asked
from lidc_agent.errors import LidcError
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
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
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES, State, Status
from lidc_agent.protocol.placement import (
    AttemptId,
    Collect,
    Decision,
    Grant,
    LogBytes,
    LogRange,
    Refusal,
)
from lidc_agent.runner.attempts import Attempt, Attempts
from lidc_agent.runner.execution import Execution
from lidc_agent.runner.grants import examine
from lidc_agent.runner.ledger import Ledger
from lidc_agent.runner.offering import Offering
from lidc_agent.runner.reservations import Reservations
from lidc_agent.runner.staging import Staging
from lidc_agent.runner.workspace import read_log, source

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
        work: Path,
        policies: Callable[[], Book],
        profile: Callable[[], Profile],
        apps: Callable[[], Sequence[App]],
    ) -> None:
        self._node = node
        self._database = database
        self._tasks = Tasks()
        self._apps = apps
        self._backend = backend
        self._attempts = Attempts(database)
        usage, self._offering = Usage(database, node.host), Offering(node, policies, profile)
        self._reservations = Reservations(node, Ledger(usage.spent_cpu_s), self._offering)
        self._staging = staging = Staging(node, lake, work, backend.protects_inputs)
        self._execution = Execution(
            node, self._attempts, backend, work, apps, self._reservations, staging, usage
        )
        node.on_distrust.append(self._stop_distrusted)
        node.on_change.append(self._stop_orphans)
        self._outsiders: Counter[Org] = Counter()
        node.callee.serve(placement.GRANT, self._grant)
        node.callee.serve(placement.STOP, self._stop)
        node.callee.serve(placement.WITHDRAW, self._withdraw)
        node.callee.serve(placement.COLLECT, self._collect)
        node.callee.serve(placement.TAIL, self._tail)

    def start(self) -> None:
        for attempt in self._attempts.unsettled():
            if attempt.work and attempt.phase != "ended":
                self._reservations.claim(attempt.id, attempt.home.org, attempt.work.room)
            self._execution.start(attempt)
        for cluster in self._node.view.clusters.values():
            self._stop_orphans(cluster)
        self.supply_changed()

    def supply_changed(self) -> None:
        supply, execution = self._backend.supply(), self._execution
        placed = {key for key in execution.live if execution.workspace(key).name in supply.placed}
        self._reservations.resupply(supply, placed)

    async def close(self) -> None:
        await self._tasks.close()
        await self._execution.close()
        await self._reservations.close()

    def terms_changed(self) -> None:
        self._reservations.settle()

    def _stop_distrusted(self, orgs: set[str]) -> None:
        for key, attempt in self._execution.live.items():
            if attempt.home.org.key not in orgs:
                continue
            if self._node.view.has_barred(attempt.home) or (
                attempt.work and self._node.view.revocations.covers(attempt.work.certs)
            ):
                self._tasks.start(self._execution.stop(key))

    def _stop_orphans(self, home: Cluster) -> None:
        """A home that has left cancelled its jobs, whether or not we heard that."""
        if home.profile.left:
            for key, attempt in self._execution.live.items():
                if attempt.home == home.principal:
                    self._tasks.start(self._execution.stop(key))

    def jobs(self) -> list[str]:
        """Those that are here and not yet delivered."""
        return [key.job for key in self._execution.live]

    def hand_back(self) -> None:
        for key, attempt in self._execution.live.items():
            if attempt.home != self._node.me:
                self._tasks.start(self._execution.stop(key, handed_back=True))

    def provisional(self, job: str, user: Principal) -> Status | None:
        for stored in self._attempts.of_job(job):
            attempt = self._execution.live.get(stored.id, stored)
            if attempt.work and attempt.work.owner == user:
                states: dict[str, State] = {
                    "succeeded": "Completed",
                    "failed": "Failed",
                    "cancelled": "Cancelled",
                }
                ending = attempt.ending
                state = (
                    states.get(ending.outcome, "Pending")
                    if ending
                    else "Running"
                    if attempt.started
                    else "Pending"
                )
                told = f"according to {self._node.me}, as its home {attempt.home} is out of touch"
                reason = f"{ending.reason[:2000]}, {told}" if ending else told
                exit_code = ending.exit_code if ending else None
                return Status(
                    job, attempt.work.app, state, reason, str(self._node.me), exit_code, 1, provisional=True
                )
        return None

    async def _grant(self, asked: Asked[Grant]) -> Decision:
        grant, home = asked.body, asked.by
        if known := self._attempts.get(home, grant.attempt):
            return Decision(known.refusal)
        try:
            work = examine(grant, asked.signer, self._node, self._offering, self._apps())
            self._staging.check_room(work, home)
        except LidcError as error:
            self._reservations.release((home, grant.reservation))
            return self._decline(home, grant.attempt, Refusal(str(error)[:4000]))
        if refusal := self._reservations.take(home, work.room, grant.reservation, grant.attempt):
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

    def _live(self, home: Principal, key: AttemptId) -> Attempt:
        attempt = self._execution.live.get(key)
        if attempt is None or attempt.home != home:
            raise LidcError(f"{self._node.me} holds no such attempt for {home}")
        return attempt

    async def _stop(self, asked: Asked[AttemptId]) -> Nothing:
        known = self._attempts.get(asked.by, asked.body)
        if known is None:
            self._decline(asked.by, asked.body, Refusal("it was stopped before its grant came"))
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
