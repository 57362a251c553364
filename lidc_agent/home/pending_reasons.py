"""Sums up, for the admin, why this home's jobs are waiting. It gives counts and causes, and no text of a user's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from lidc_agent.home.scheduler.queue import Queue, Target
from lidc_agent.home.store.active import ActiveJobs
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal

Cause = Literal[
    "busy", "queued", "inputs", "no-cluster", "down", "send", "accept", "job", "size", "refused", "silent"
]
# These pass by themselves. For the rest, someone has to act.
PASSING: tuple[Cause, ...] = ("busy", "queued", "inputs")
_BY_SIDE: dict[str, Cause] = {"send": "send", "accept": "accept", "job": "job", "data": "job"}
# Clusters may refuse for different causes. The one that comes nearest to a yes is shown.
_NEAREST_FIRST: tuple[Cause, ...] = ("busy", "down", "refused", "accept", "size", "job", "send")


@dataclass(frozen=True)
class PendingReason:
    cause: Cause
    app: str
    jobs: int
    # When the oldest of those jobs was submitted.
    since: float
    clusters: frozenset[Principal] = frozenset()


def pending_reasons(queues: Iterable[Queue], active: ActiveJobs, view: View) -> list[PendingReason]:
    """One for each cause and app. Those that need someone to act come first."""
    merged: dict[tuple[Cause, str], PendingReason] = {}
    for one in _each(queues, active, view):
        key = one.cause, one.app.lower()
        if other := merged.get(key):
            since, clusters = min(one.since, other.since), one.clusters | other.clusters
            one = PendingReason(one.cause, other.app, one.jobs + other.jobs, since, clusters)
        merged[key] = one
    return sorted(merged.values(), key=lambda reason: (reason.cause in PASSING, -reason.jobs))


def _each(queues: Iterable[Queue], active: ActiveJobs, view: View) -> Iterator[PendingReason]:
    for queue in queues:
        if queue.jobs and (queue.queued_at is None or view.is_usable(queue.queued_at)):
            cause, clusters = _cause_of_queue(queue, view)
            yield PendingReason(cause, queue.ads[0].request.app, len(queue.jobs), queue.oldest_at, clusters)
    for waiting in active.awaiting_inputs.values():
        yield PendingReason("inputs", waiting.app, 1, waiting.submitted_at)
    for runner in active.runners():
        if not view.is_usable(runner):
            for job, _ in active.granted_to(runner):
                yield PendingReason("silent", job.request.app, 1, job.submitted_at, frozenset([runner]))


def _cause_of_queue(queue: Queue, view: View) -> tuple[Cause, frozenset[Principal]]:
    if queue.queued_at:
        return "queued", frozenset([queue.queued_at])
    if not queue.matches.verdicts:  # It has not been matched yet, or lets another user's jobs go first.
        return "busy" if view.offering(queue.app) else "no-cluster", frozenset()
    clusters: dict[Cause, set[Principal]] = {}
    for target in queue.matches.verdicts:
        clusters.setdefault(_cause_at(queue, target, view), set()).add(target.cluster)
    return next((cause, frozenset(clusters[cause])) for cause in _NEAREST_FIRST if cause in clusters)


def _cause_at(queue: Queue, target: Target, view: View) -> Cause:
    verdict = queue.matches.verdicts[target]
    if not isinstance(verdict, str):
        return _BY_SIDE.get(verdict.side, "size")
    if not view.is_usable(target.cluster):
        return "down"
    return "busy" if target in queue.matches.fits and queue.refusals.is_hopeful(target) else "refused"
