"""The parts of a home, put together."""

import asyncio
import logging
from collections.abc import Callable

from lidc_agent.folder.layout import Folder
from lidc_agent.home.batches.reruns import Reruns
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.batches.upgrades import Upgrades
from lidc_agent.home.collect import Collector
from lidc_agent.home.dispatch import Dispatcher
from lidc_agent.home.events import Cancelled
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.failover.reads import FailoverReads, Witness
from lidc_agent.home.failover.replication import Replication
from lidc_agent.home.failover.standby import Standby
from lidc_agent.home.failover.takeover import Takeover
from lidc_agent.home.gangs import Gangs
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.leases import Leases
from lidc_agent.home.lifecycle import Action, actions
from lidc_agent.home.pending_reasons import PendingReason, Tally
from lidc_agent.home.queries import Queries
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.scheduler.callbacks import CallBacks
from lidc_agent.home.scheduler.driver import Placer
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.scheduler.explain import Explainer
from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.home.status import Statuses
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.submit import Submissions
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.identity import Principal

log = logging.getLogger(__name__)


class Home:
    def __init__(
        self,
        node: Node,
        database: Database,
        folder: Folder,
        lake: Lake,
        policies: Callable[[], Book],
        witness: Witness,
    ) -> None:
        # Called with a reason if this agent must stop, and with none if its retirement is void and it must start again.
        self.on_end: Callable[[str], None] = lambda reason: None
        self._node = node
        self._policies = policies
        self._tasks = Tasks()
        self._stopped = False
        self.authority = authority = Epochs(node, database)
        self.records = records = JobStore(database, lake.catalog, node.audit, node.host)
        self.descriptions = descriptions = TermsCache(node, policies)
        self.tally = Tally(node.view)
        self.estimator = estimator = Estimator(node, database, lake)
        batches, copies = Batches(database, records, lake), Standby(node, database, lake)
        Reruns(node, batches, records, upgrades := Upgrades(node, database, batches, records))
        self._inputs = inputs = Inputs(node, records, batches, lake)
        self._results = results = ResultCache(
            node, database, records, descriptions, lake, policies, self._place
        )
        self._placer = placer = Placer(node, records, descriptions, estimator, inputs.problem, policies)
        self._call_backs = CallBacks(node, placer)
        self._leases = leases = Leases(node, records)
        self._recovery = recovery = Takeover(
            node, database, records, authority, copies, batches, inputs, policies
        )
        self.copier = copier = Replication(node, records, authority, folder.settings.standby)
        copier.reclaim = recovery.reclaim
        collector = Collector(node, database, records, lake, results, estimator)
        self._liaison = liaison = Dispatcher(
            node, records, authority, placer, leases, recovery, collector, estimator, lake, policies
        )
        self.intake = intake = Submissions(
            node, records, authority, placer, batches, inputs, lake, folder, policies
        )
        explainer = Explainer(node, intake, descriptions, policies)
        statuses = Statuses(node, placer, liaison, results, estimator)
        stand_in = FailoverReads(node, copies, witness, statuses.brief)
        Queries(
            node,
            records,
            batches,
            intake,
            inputs,
            placer,
            explainer,
            statuses,
            lake,
            authority,
            copier,
            stand_in,
            witness,
            results,
        )
        placer.frameworks.status_of, self._gangs = statuses.brief, Gangs(records, lake)
        self._deciding = self._gangs, inputs, results, placer, liaison, leases, recovery, copier
        self._serving = descriptions, copies, stand_in, upgrades
        recovery.after_restore()
        records.on_change = self._follow
        node.view.trust_changed.connect(self._trust_changed)

    def start(self) -> None:
        if not self.authority.loss:
            for job in self.records.resume():
                self._follow(job)
        self._review_authority()

    async def close(self) -> None:
        await self._tasks.close()
        await self._stop_deciding()
        for part in self._serving:
            await part.close()

    def policies_changed(self) -> None:
        self._placer.reconsider()

    def runners(self) -> set[Principal]:
        return self._leases.runners()

    def holdups(self) -> list[PendingReason]:
        return self.tally.of(self._placer.lines())

    def cancel_all(self, reason: str) -> None:
        for job_id in self.records.unsettled_ids():
            self.records.apply(job_id, Cancelled(reason))

    async def _stop_deciding(self) -> None:
        await asyncio.gather(*(part.close() for part in self._deciding))

    def _review_authority(self) -> None:
        if not (loss := self.authority.loss) and self._stopped:
            self.on_end("")
        elif not loss:
            self._recovery.review()
        elif self.authority.is_duplicate:
            self.on_end(loss)
        else:
            log.warning("%s; its lake can still be read here", loss)
        if loss:
            self._stopped = True
            self._tasks.start(self._stop_deciding())

    def _trust_changed(self, orgs: set[str]) -> None:
        if self._node.me.org.key in orgs:
            self._review_authority()
            self._tasks.start(insist(self._cancel_revoked))

    def _cancel_revoked(self) -> None:
        for job in self.records.unsettled() if self._node.view.revocations else ():
            if cause := self._node.view.revocations.covers(job.proof.certs):
                self.records.apply(job.id, Cancelled(f"cancelled, because {cause}"))

    def _follow(self, job: JobRecord) -> None:
        self._call_backs.follow(job)
        self.tally.follow(job)
        self.estimator.follow(job)
        self._inputs.follow(job)
        twins = self._results.follow(job)
        self._leases.follow(job)
        self._recovery.follow(job)
        self._liaison.follow(job)
        self._gangs.follow(job)
        self._placer.frameworks.follow(job)
        self._place(job)
        self.copier.send()
        for twin in filter(None, map(self.records.get, twins)):
            self._place(twin)
            self.records.changes.notify(twin.id)

    def _place(self, job: JobRecord) -> None:
        results = self._results
        held_back = job.waiting and not job.missing and (results.try_reuse(job) or results.twin_of(job))
        if Action.PLACE in actions(job) and not held_back:
            self._placer.add(job)
        else:
            self._placer.remove(job.id)
