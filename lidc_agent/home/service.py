"""The parts of a home, put together."""

from collections.abc import Callable

from lidc_agent.home.descriptions import Descriptions
from lidc_agent.home.desk import Desk, Provisional
from lidc_agent.home.explainer import Explainer
from lidc_agent.home.intake import Intake
from lidc_agent.home.liaison import Liaison
from lidc_agent.home.lifecycle import Action, Cancelled, Job, actions
from lidc_agent.home.placer import Placer
from lidc_agent.home.records import Records
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import Book
from lidc_agent.matching.usage import Usage
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.identity import Principal


class Home:
    def __init__(
        self,
        node: Node,
        database: Database,
        lake: Lake,
        policies: Callable[[], Book],
        provisional: Provisional,
    ) -> None:
        self._node = node
        self.records = Records(database, lake.store, node.audit, node.host)
        self.descriptions = Descriptions(node, policies)
        self._placer = Placer(node, self.records, self.descriptions, policies)
        self._liaison = Liaison(node, self.records, self._placer, lake, Usage(database, node.host), policies)
        self.intake = intake = Intake(node, self.records, lake.store, policies)
        explainer = Explainer(node, intake, self.descriptions, policies)
        Desk(node, self.records, intake, self._placer, explainer, self._liaison, lake.store, provisional)
        self.records.on_change = self._follow
        node.on_distrust.append(self._cancel_revoked)

    def start(self) -> None:
        self._liaison.start()
        for job in self.records.unsettled():
            self._follow(job)

    async def close(self) -> None:
        await self._placer.close()
        await self._liaison.close()
        await self.descriptions.close()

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

    def _follow(self, job: Job) -> None:
        self._placer.count(job)
        if Action.PLACE in actions(job):
            self._placer.add(job)
        else:
            self._placer.remove(job.id)
        self._liaison.follow(job)
