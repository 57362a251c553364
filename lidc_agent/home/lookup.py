"""Finds the job or batch that a user asks about. An agent that is not its home points to the one that is."""

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.batches import BatchStore
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc.caller import Moved


class Lookup:
    def __init__(self, jobs: JobStore, batches: BatchStore, epochs: Epochs, rpc: Rpc, view: View) -> None:
        self.jobs = jobs
        self.batches = batches
        self._epochs = epochs
        self._rpc = rpc
        self._view = view

    async def owned(self, job_id: str, user: Principal) -> JobRecord | None:
        """Return the user's job, or None if the id is one of the user's batches. Raise if it is neither."""
        me = self._view.me
        if user.org == me.org and self._epochs.covers(job_id):
            job = self.jobs.get(job_id)
            if (job and job.owner == user) or (not job and self.batches.get(job_id, user)):
                return job
            self.jobs.check_not_removed(job_id)
        elif home := self._view.home_of(job_id, user.org):
            if home.principal == me:
                raise Unreachable(self._epochs.loss)
            if not home.usable:
                raise Unreachable(f"the job's home, {home.principal}, is not answering")
            await self._rpc.reach(home.principal)
            raise Moved(home.identity.certs)
        raise LidcError(f"{user} has no job {job_id}; `lidc jobs` lists yours")
