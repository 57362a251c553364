"""Carries out the actions that `lifecycle` gives for each changed job.

It runs in a task of its own, after the commit. So no action ever runs inside a transaction, and a commit that an
action makes is handled in a later round.
"""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from lidc_agent.home.dispatch import Dispatcher
from lidc_agent.home.failover.replication import Replication
from lidc_agent.home.failover.takeover import Takeover
from lidc_agent.home.gangs import Gangs
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.leases import Leases
from lidc_agent.home.lifecycle import Action, actions
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.scheduler.driver import SchedulerDriver
from lidc_agent.home.scheduler.events import JobChanged
from lidc_agent.home.scheduler.offers import Offers
from lidc_agent.home.store.jobs import JobStore

log = logging.getLogger(__name__)

# After a start there may be 250,000 jobs, which should not all be in memory at once.
JOBS_AT_ONCE = 500


@dataclass(frozen=True)
class Workers:
    """Who carries out which action."""

    inputs: Inputs
    result_cache: ResultCache
    scheduler: SchedulerDriver
    dispatcher: Dispatcher
    leases: Leases
    gangs: Gangs
    offers: Offers
    takeover: Takeover
    replication: Replication

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in vars(self).values()))


class Driver:
    def __init__(self, jobs: JobStore, workers: Workers) -> None:
        self._jobs = jobs
        self._workers = workers

    async def run(self) -> None:
        while True:
            changed = await self._jobs.next_changes()
            try:
                self.act_on(self._jobs[job_id] for job_id in changed)
            except Exception:
                log.exception("a job's change could not be acted on")

    def act_on(self, jobs: Iterable[JobRecord]) -> None:
        left = iter(jobs)
        while batch := [self._act_on(job) for job in islice(left, JOBS_AT_ONCE)]:
            self._workers.scheduler.decide(*batch)
            self._workers.replication.send()

    def _act_on(self, job: JobRecord) -> JobChanged:
        """Return what the scheduler must be told."""
        workers, place = self._workers, False
        workers.result_cache.update(job)
        workers.dispatcher.update_access(job)
        for action in actions(job):
            match action:
                case Action.AWAIT_INPUTS:
                    workers.inputs.await_inputs(job)
                case Action.PLACE:
                    place = not workers.result_cache.holds_back(job)
                case Action.SEND_GRANT:
                    workers.dispatcher.send_grant(job)
                case Action.RENEW_LEASES:
                    workers.leases.watch(job)
                case Action.SEND_STOP:
                    workers.dispatcher.send_stops(job)
                case Action.WAKE_DEPENDENTS:
                    workers.inputs.wake_dependents(job)
                case Action.WATCH_GANG:
                    workers.gangs.watch(job)
                case Action.WATCH_FRAMEWORK:
                    workers.offers.watch(job)
                case Action.WATCH_RECOVERY:
                    workers.takeover.watch(job)
        return JobChanged(job, place)
