"""Says whether this agent may grant jobs, and which: its own, and those of the homes that it has succeeded.

Two agents must never grant the same job. So each retirement or restore of a home starts a new epoch, and only the
agent of the latest epoch may grant.
"""

from lidc_agent.host.storage import Database
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.successions import Charge
from lidc_agent.overlay.view import View
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.request import home_tag
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S


class Epochs:
    def __init__(self, rpc: Rpc, view: View, database: Database) -> None:
        self.me = view.me
        # The epoch of the restore that made this database, or 0.
        self.epoch = database.counter("epoch")
        self.instance = database.counter("instance")
        self._restored_at = database.counter("restored at") / 1000
        self._view = view
        rpc.serve(jobs.EPOCH, self._tell_epoch)

    @property
    def is_duplicate(self) -> bool:
        """Whether this cluster has since been restored from a backup somewhere else."""
        charge = self._view.successions.charge(self.me)
        return charge.granter == self.me and charge.epoch > self.epoch

    @property
    def loss(self) -> str:
        """Why this agent may no longer grant. Empty if it may."""
        if retirement := self._view.successions.retirement(self.me):
            return f"{self.me} takes no job: {retirement}"
        if self.is_duplicate:
            return f"{self.me} has been restored from a backup elsewhere, so this one must not run"
        return ""

    def charge(self, job_id: str) -> Charge:
        """Who grants that job now, in which epoch, and the signed records that show it."""
        return self._view.successions.charge(self._first_home(job_id))

    def covers(self, job_id: str) -> bool:
        is_known = job_id.startswith(home_tag(self._first_home(job_id)))
        return is_known and self.charge(job_id).granter == self.me and not self.loss

    def predecessors(self) -> list[Principal]:
        """The homes whose jobs are now ours. After a restore, this cluster is its own predecessor."""
        return [] if self.loss else self._view.successions.homes_of(self.me)

    def check_made_since_restore(self, epoch: int | None, expires_at: int) -> None:
        """A restored database has forgotten the latest requests, so it could take a replay of one for a new job.

        Our own client names the epoch. For other clients we go by time, and allow for a clock that is ahead.
        """
        advice = "the request may be from before this agent was restored from a backup; send a new one"
        if epoch is None and expires_at <= self._restored_at + 2 * WINDOW_S:
            raise Untrusted(f"{advice}, with the agent's epoch")
        if epoch not in (None, self.epoch):
            raise Untrusted(advice)

    def _first_home(self, job_id: str) -> Principal:
        return self._view.successions.home_of(job_id, self.me.org) or self.me

    async def _tell_epoch(self, asked: Asked[Nothing]) -> jobs.Epoch:
        return jobs.Epoch(self.epoch)
