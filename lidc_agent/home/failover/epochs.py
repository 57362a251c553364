"""Whether this agent may grant, and for which jobs: its own and those of the homes that it has succeeded."""

from lidc_agent.host.storage import Database
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.successions import Charge
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.request import home_tag


class Epochs:
    def __init__(self, node: Node, database: Database) -> None:
        self._node = node
        # That of the restore which made this database, if one did.
        self.epoch = database.counter("epoch")
        self.instance = database.counter("instance")

    @property
    def is_duplicate(self) -> bool:
        charge = self._node.view.successions.charge(self._node.me)
        return charge.granter == self._node.me and charge.epoch > self.epoch

    @property
    def loss(self) -> str:
        """Why it may not grant any more."""
        me = self._node.me
        if retirement := self._node.view.successions.retirement(me):
            return f"{me} takes no job: {retirement}"
        return f"{me} has been restored from a backup elsewhere, so this one must not run" * self.is_duplicate

    def charge(self, job_id: str) -> Charge:
        successions, me = self._node.view.successions, self._node.me
        return successions.charge(successions.home_of(job_id, me.org) or me)

    def covers(self, job_id: str) -> bool:
        me = self._node.me
        first = self._node.view.successions.home_of(job_id, me.org) or me
        return job_id.startswith(home_tag(first)) and self.charge(job_id).granter == me and not self.loss

    def predecessors(self) -> list[Principal]:
        """With this cluster itself, once it has been restored."""
        return [] if self.loss else self._node.view.successions.homes_of(self._node.me)
