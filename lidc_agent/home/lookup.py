"""Finds the job or batch that a user asks about. An agent that is not its home points to the one that is."""

from lidc_agent.errors import LidcError, Unreachable, UsageError, suggestion
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.batches import BatchStore
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import ShortId
from lidc_agent.protocol.request import is_job_id
from lidc_agent.rpc.caller import Moved

# Of the ids that a prefix could mean, and of the samples among which a misspelt one is looked for.
MAX_TOLD, MAX_SUGGESTED = 4, 1000


class Lookup:
    def __init__(self, jobs: JobStore, batches: BatchStore, epochs: Epochs, rpc: Rpc, view: View) -> None:
        self.jobs = jobs
        self.batches = batches
        self._epochs = epochs
        self._rpc = rpc
        self._view = view

    async def owned(self, job_id: str, user: Principal) -> JobRecord | None:
        """Return the user's job, or None if the id is one of the user's batches. Raise if it is neither."""
        if await self._is_home(job_id, user):
            job = self.jobs.get(job_id)
            if (job and job.owner == user) or (not job and self.batches.get(job_id, user)):
                return job
            self.jobs.check_not_removed(job_id)
        raise LidcError(f"{user} has no job {job_id}; `lidc jobs` lists yours")

    async def resolve(self, short: ShortId, user: Principal) -> str:
        """The id that the user means."""
        found = short.prefix if is_job_id(short.prefix) else await self._complete(short.prefix, user)
        if not short.sample:
            return found
        if await self.owned(found, user):
            raise LidcError(f"{found} is a job, so it has no samples; BATCH/SAMPLE begins with a batch's id")
        if job_id := self.batches.job_of(found, short.sample):
            return job_id
        if self.batches.mark_of(found, short.sample):
            raise LidcError(f"the sample {short.sample!r} of batch {found} has no job")
        names = [row.sample for row in self.batches.rows(found, 0, MAX_SUGGESTED)]
        raise LidcError(
            f"batch {found} has no sample {short.sample[:255]!r}.{suggestion(short.sample, names)}"
        )

    async def _complete(self, prefix: str, user: Principal) -> str:
        me = self._view.me
        if "-" in prefix:
            await self._is_home(prefix, user)
        if user.org != me.org:
            raise UsageError(f"{prefix!r} is not a job id; through another org's agent, give all of it")
        found = self.jobs.summaries.ids_beginning(user, prefix, MAX_TOLD + 1)
        if not found:
            raise UsageError(f"{prefix!r} is not a job id, nor the start of one; `lidc jobs` lists yours")
        if len(found) > 1:
            more = " and others" if len(found) > MAX_TOLD else ""
            raise UsageError(
                f"{prefix!r} could mean {', '.join(found[:MAX_TOLD])}{more}; type more of the id"
            )
        return found[0]

    async def _is_home(self, job_id: str, user: Principal) -> bool:
        """False if no home is known for the id's tag. Raises Moved if it is another agent."""
        me = self._view.me
        if user.org == me.org and self._epochs.covers(job_id):
            return True
        if home := self._view.home_of(job_id, user.org):
            if home.principal == me:
                raise Unreachable(self._epochs.loss)
            if not home.usable:
                raise Unreachable(f"the job's home, {home.principal}, is not answering")
            await self._rpc.reach(home.principal)
            raise Moved(home.identity.certs)
        return False
