"""The parts of a home, put together."""

from lidc_agent.home.desk import Desk, Provisional
from lidc_agent.home.intake import Intake
from lidc_agent.home.liaison import Liaison
from lidc_agent.home.lifecycle import Action, Job, actions
from lidc_agent.home.placer import Placer
from lidc_agent.home.records import Records
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import Policies
from lidc_agent.overlay.node import Node


class Home:
    def __init__(
        self, node: Node, database: Database, lake: Lake, policies: Policies, provisional: Provisional
    ) -> None:
        self._me = node.me
        self.records = Records(database, lake.store, node.host)
        self._placer = Placer(node, self.records, policies)
        self._liaison = Liaison(node, self.records, self._placer, lake)
        intake = Intake(node, self.records, lake.store, policies)
        Desk(node, self.records, intake, self._placer, self._liaison, lake.store, provisional)
        self.records.on_change = self._follow

    def start(self) -> None:
        self._liaison.start()
        for job in self.records.unsettled():
            self._follow(job)

    async def close(self) -> None:
        await self._placer.close()
        await self._liaison.close()

    def policies_changed(self) -> None:
        self._placer.reconsider()

    def jobs_away(self) -> list[str]:
        """Our unfinished jobs that are at other clusters."""
        return [
            j.id
            for j in self.records.unsettled()
            if not j.final and j.attempt and j.attempt.runner != self._me
        ]

    def _follow(self, job: Job) -> None:
        if Action.PLACE in actions(job):
            self._placer.add(job)
        else:
            self._placer.remove(job.id)
        self._liaison.follow(job)
