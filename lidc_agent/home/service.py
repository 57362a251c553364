"""The parts of a home, put together."""

from collections.abc import Callable

from lidc_agent.folder.layout import Folder
from lidc_agent.home.batches import Batches
from lidc_agent.home.collecting import Collector
from lidc_agent.home.descriptions import Descriptions
from lidc_agent.home.desk import Desk, Provisional
from lidc_agent.home.explainer import Explainer
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.intake import Intake
from lidc_agent.home.job import Job
from lidc_agent.home.liaison import Liaison
from lidc_agent.home.lifecycle import Action, Cancelled, actions
from lidc_agent.home.outlook import Outlook
from lidc_agent.home.placer import Placer
from lidc_agent.home.records import Records
from lidc_agent.home.results import Results
from lidc_agent.home.statuses import Statuses
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.match import would_send
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Rule


class Home:
    def __init__(
        self,
        node: Node,
        database: Database,
        folder: Folder,
        lake: Lake,
        policies: Callable[[], Book],
        provisional: Provisional,
    ) -> None:
        self._node = node
        self._policies = policies
        self.records = records = Records(database, lake.store, node.audit, node.host)
        self.descriptions = descriptions = Descriptions(node, policies)
        self.outlook = outlook = Outlook(node, database, lake)
        batches = Batches(node, database, records, lake)
        self._inputs = Inputs(node, records, batches, lake)
        self._results = results = Results(node, database, records, descriptions, lake, policies)
        self._placer = placer = Placer(node, records, descriptions, outlook, policies)
        collector = Collector(node, database, lake, results, outlook)
        self._liaison = liaison = Liaison(node, records, placer, collector, outlook, lake, policies)
        self.intake = intake = Intake(node, records, batches, self._inputs, lake, folder, policies)
        explainer = Explainer(node, intake, descriptions, policies)
        statuses = Statuses(node, placer, liaison, results, outlook)
        Desk(node, records, batches, intake, self._inputs, placer, explainer, statuses, lake, provisional)
        records.on_change = self._follow
        lake.putting.may_hold = self._may_hold
        node.on_distrust.append(self._cancel_revoked)

    def start(self) -> None:
        self._liaison.start()
        for job in self.records.unsettled():
            self._follow(job)

    async def close(self) -> None:
        for part in (self._inputs, self._placer, self._liaison, self.descriptions):
            await part.close()

    def policies_changed(self) -> None:
        self._placer.reconsider()

    def runners(self) -> set[Principal]:
        return self._liaison.runners()

    def cancel_all(self, reason: str) -> None:
        for job_id in self.records.unsettled_ids():
            self.records.apply(job_id, Cancelled(reason))

    def _cancel_revoked(self, orgs: set[str]) -> None:
        for job in self.records.unsettled() if self._node.me.org.key in orgs else ():
            if cause := self._node.view.revocations.covers(job.proof.certs):
                self.records.apply(job.id, Cancelled(f"cancelled, because {cause}"))

    def _may_hold(self, rule: Rule, user: Principal) -> bool:
        me = self._node.me
        job = JobAd(user, me, Request("copy"), Resources(), None, data=(rule,))
        return would_send(job, self.descriptions.public(self._node.view.clusters[me]), ())

    def _follow(self, job: Job) -> None:
        self._placer.count(job)
        self.outlook.follow(job)
        self._inputs.follow(job)
        twins = self._results.follow(job)
        self._place(job)
        self._liaison.follow(job)
        for twin in filter(None, map(self.records.get, twins)):
            self._place(twin)
            self.records.changes.notify(twin.id)

    def _place(self, job: Job) -> None:
        held_back = job.waiting and (self._results.reuse(job) or self._results.twin_of(job))
        if Action.PLACE in actions(job) and not held_back:
            self._placer.add(job)
        else:
            self._placer.remove(job.id)
