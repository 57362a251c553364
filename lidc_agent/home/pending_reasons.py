"""Sums up why this home's jobs are waiting, from the verdicts that `lidc why` prints.

Anyone may be given the counts and causes. A job's id and a cluster's exact answer go only to the job's owner.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal, get_args

from cachetools import TTLCache

from lidc_agent.home.scheduler.matcher import Matcher
from lidc_agent.home.scheduler.queue import Queue, Target
from lidc_agent.home.store.active import ActiveJobs
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.explaining import explain, sentence
from lidc_agent.matching.match import Objection
from lidc_agent.matching.opening import opens_within_a_week
from lidc_agent.protocol.identity import Principal

# Clusters may refuse one job for different causes. These are in order, from the one that is nearest to a yes.
Cause = Literal[
    "busy", "quota", "hours", "queued", "inputs",
    "down", "paused", "refused", "accept", "job", "size", "send", "no-cluster", "silent",
]  # fmt: skip
# These pass by themselves. A job that has none of them is stuck.
PASSING: tuple[Cause, ...] = ("busy", "quota", "hours", "queued", "inputs")
MAX_JOB_IDS = 10
_BY_SIDE: dict[str, Cause] = {"send": "send", "accept": "accept", "job": "job", "data": "job"}


@dataclass(frozen=True)
class PendingReason:
    """Jobs of one app that wait for the same causes."""

    # Each with the clusters that give it, the nearest to a yes first.
    causes: Mapping[Cause, frozenset[Principal]]
    app: str
    jobs: int
    # When the oldest of those jobs was submitted.
    since: float
    # How many of the jobs are the viewer's, the ids of a few, and for each cause what one cluster says to one of them.
    own_jobs: int = 0
    own_ids: tuple[str, ...] = ()
    examples: Mapping[Cause, str] = field(default_factory=dict)

    @property
    def cause(self) -> Cause:
        return next(iter(self.causes))

    @property
    def clusters(self) -> frozenset[Principal]:
        return self.causes[self.cause]

    @property
    def is_stuck(self) -> bool:
        return self.cause not in PASSING


class PendingReasons:
    def __init__(self, queues: Callable[[], Iterable[Queue]], active: ActiveJobs, matcher: Matcher) -> None:
        self._queues = queues
        self._active = active
        self._matcher = matcher
        self._view = matcher.view
        self._opens: TTLCache[object, bool] = TTLCache(4096, 60, monotonic)

    def __call__(self, viewer: Principal | None = None, only_own: bool = False) -> list[PendingReason]:
        """Those that are stuck come first."""
        merged: dict[tuple[tuple[Cause, ...], str], PendingReason] = {}
        for owner, job_ids, one in self._each(viewer, only_own):
            if owner == viewer:
                one = replace(one, own_jobs=one.jobs, own_ids=tuple(islice(job_ids, MAX_JOB_IDS)))
            elif only_own:
                continue
            key = tuple(one.causes), one.app.lower()
            merged[key] = _joined(merged[key], one) if key in merged else one
        return sorted(merged.values(), key=lambda reason: (not reason.is_stuck, -reason.jobs))

    def _each(
        self, viewer: Principal | None, only_own: bool
    ) -> Iterator[tuple[Principal, Iterable[str], PendingReason]]:
        for queue in self._queues():
            is_wanted = queue.jobs and (queue.owner == viewer or not only_own)
            if is_wanted and (queue.queued_at is None or self._view.is_usable(queue.queued_at)):
                yield queue.owner, queue.jobs, self._of_queue(queue, queue.owner == viewer)
        for job_id, (owner, app, since) in self._active.awaiting_inputs.items():
            yield owner, [job_id], PendingReason({"inputs": frozenset()}, app, 1, since)
        for runner in self._active.runners():
            if not self._view.is_usable(runner):
                for job, _ in self._active.granted_to(runner):
                    causes: dict[Cause, frozenset[Principal]] = {"silent": frozenset([runner])}
                    yield job.owner, [job.id], PendingReason(causes, job.request.app, 1, job.submitted_at)

    def _of_queue(self, queue: Queue, with_examples: bool) -> PendingReason:
        clusters: dict[Cause, set[Principal]] = {}
        examples: dict[Cause, str] = {}
        if queue.queued_at:
            clusters["queued"] = {queue.queued_at}
        elif not queue.matches.verdicts:  # It has not been matched yet, or lets another user's jobs go first.
            clusters["busy" if self._view.offering(queue.app) else "no-cluster"] = set()
        else:
            for target in sorted(queue.matches.verdicts, key=lambda target: str(target.cluster)):
                verdict = self._matcher.objection_while_down(queue, target) or queue.matches.verdicts[target]
                cause = self._cause_at(queue, target, verdict)
                clusters.setdefault(cause, set()).add(target.cluster)
                if with_examples and cause not in examples:
                    text = verdict if isinstance(verdict, str) else sentence(explain(verdict))
                    examples[cause] = f"{target.cluster}: {text[:1000]}"
        causes = {cause: frozenset(clusters[cause]) for cause in get_args(Cause) if cause in clusters}
        app = queue.ads[0].request.app
        return PendingReason(causes, app, len(queue.jobs), queue.oldest_at, examples=examples)

    def _cause_at(self, queue: Queue, target: Target, verdict: Objection | str) -> Cause:
        if isinstance(verdict, Objection):
            return self._cause_of(queue, target, verdict)
        if not self._view.is_usable(target.cluster):
            return "down"
        if target not in queue.matches.fits or not queue.refusals.is_hopeful(target):
            return "refused"
        return "quota" if queue.refusals.is_over_quota(target) else "busy"

    def _cause_of(self, queue: Queue, target: Target, objection: Objection) -> Cause:
        if objection.cause == "closure":
            closure = objection.node and objection.node.partition.closure
            return "hours" if closure and closure.ends_at else "paused"
        if objection.cause in ("feature", "isolation"):
            return "refused"
        if objection.cause == "rule":
            key = queue.key, target, objection.check and objection.check.rule
            opens = self._opens.get(key)
            if opens is None:
                send = self._matcher.policies()(target.cluster.org).guards
                opens = self._opens[key] = opens_within_a_week(queue.ads[target.option], objection, send)
            if opens:
                return "hours"
        return _BY_SIDE.get(objection.side, "size")


def _joined(one: PendingReason, other: PendingReason) -> PendingReason:
    return PendingReason(
        {cause: clusters | other.causes[cause] for cause, clusters in one.causes.items()},
        one.app,
        one.jobs + other.jobs,
        min(one.since, other.since),
        one.own_jobs + other.own_jobs,
        (*one.own_ids, *other.own_ids)[:MAX_JOB_IDS],
        {**other.examples, **one.examples},
    )
