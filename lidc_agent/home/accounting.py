"""Records what a home learns from each attempt: its usage, its run time, and which cluster now has which data."""

import math

from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.lake.holders import Holders
from lidc_agent.matching.store import UsageStore
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Ending, Moved


class Accounting:
    def __init__(
        self,
        me: Principal,
        usage: UsageStore,
        estimator: Estimator,
        result_cache: ResultCache,
        holders: Holders,
    ) -> None:
        self._me = me
        self._usage = usage
        self._estimator = estimator
        self._result_cache = result_cache
        self._holders = holders

    def staging(self, runner: Principal, moved: Moved) -> None:
        self._estimator.note_transfer(runner, moved, final=False)

    def staged(self, job: JobRecord, runner: Principal, moved: Moved) -> None:
        self._holders.note_all(job.rights, runner)
        self._estimator.note_transfer(runner, moved, final=True)

    def ended(self, job: JobRecord, attempt: Attempt, ending: Ending, is_result: bool, now: float) -> None:
        """`is_result` says that this attempt completes the job."""
        # A runner cannot claim more time than has passed. Slurm and Kubernetes count from one whole second to another.
        ran_s = min(ending.ran_s, math.ceil(max(0, now - job.submitted_at)))
        if ran_s:
            ended_at = max(job.submitted_at, min(ending.ended_at or now, now))
            used = job.owner, job.request.app, attempt.size.total, ran_s, ended_at
            self._usage.add("received", attempt.id, attempt.runner, *used)
        if is_result and job.request.is_plain:
            self._estimator.note_run(job, attempt, ran_s)
            self._result_cache.remember(
                job.as_read_by(attempt), attempt.runner, ending.app, ending.installation
            )
            if ending.cached and ending.outputs:
                self._holders.note(self._me, ending.outputs.digest, attempt.runner)
