"""The parts of a home, put together."""

import asyncio
import logging
from collections.abc import Callable

from lidc_agent.folder.layout import Folder
from lidc_agent.home.authority import Authority
from lidc_agent.home.batches import Batches
from lidc_agent.home.callbacks import CallBacks
from lidc_agent.home.collecting import Collector
from lidc_agent.home.copier import Copier
from lidc_agent.home.copies import Copies
from lidc_agent.home.descriptions import Descriptions
from lidc_agent.home.desk import Desk
from lidc_agent.home.events import Cancelled
from lidc_agent.home.explainer import Explainer
from lidc_agent.home.gangs import Gangs
from lidc_agent.home.holdups import Holdup, Tally
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.intake import Intake
from lidc_agent.home.job import Job
from lidc_agent.home.leases import Leases
from lidc_agent.home.liaison import Liaison
from lidc_agent.home.lifecycle import Action, actions
from lidc_agent.home.outlook import Outlook
from lidc_agent.home.placer import Placer
from lidc_agent.home.records import Records
from lidc_agent.home.recovery import Recovery
from lidc_agent.home.reruns import Reruns
from lidc_agent.home.results import Results
from lidc_agent.home.standin import StandIn, Witness
from lidc_agent.home.statuses import Statuses
from lidc_agent.home.upgrades import Upgrades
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
        self.authority = authority = Authority(node, database)
        self.records = records = Records(database, lake.catalog, node.audit, node.host)
        self.descriptions = descriptions = Descriptions(node, policies)
        self.tally = Tally(node.view)
        self.outlook = outlook = Outlook(node, database, lake)
        batches, copies = Batches(database, records, lake), Copies(node, database, lake)
        Reruns(node, batches, records, upgrades := Upgrades(node, database, batches, records))
        self._inputs = inputs = Inputs(node, records, batches, lake)
        self._results = results = Results(node, database, records, descriptions, lake, policies, self._place)
        self._placer = placer = Placer(node, records, descriptions, outlook, inputs.problem, policies)
        self._call_backs = CallBacks(node, placer)
        self._leases = leases = Leases(node, records)
        self._recovery = recovery = Recovery(
            node, database, records, authority, copies, batches, inputs, policies
        )
        self.copier = copier = Copier(node, records, authority, folder.settings.standby)
        copier.reclaim = recovery.reclaim
        collector = Collector(node, database, records, lake, results, outlook)
        self._liaison = liaison = Liaison(
            node, records, authority, placer, leases, recovery, collector, outlook, lake, policies
        )
        self.intake = intake = Intake(
            node, records, authority, placer, batches, inputs, lake, folder, policies
        )
        explainer = Explainer(node, intake, descriptions, policies)
        statuses = Statuses(node, placer, liaison, results, outlook)
        stand_in = StandIn(node, copies, witness, statuses.brief)
        Desk(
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

    def holdups(self) -> list[Holdup]:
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

    def _follow(self, job: Job) -> None:
        self._call_backs.follow(job)
        self.tally.follow(job)
        self.outlook.follow(job)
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

    def _place(self, job: Job) -> None:
        results = self._results
        held_back = job.waiting and not job.missing and (results.try_reuse(job) or results.twin_of(job))
        if Action.PLACE in actions(job) and not held_back:
            self._placer.add(job)
        else:
            self._placer.remove(job.id)
