"""What holds up this home's jobs, for its admin: counts and causes, and nothing that a user wrote."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from lidc_agent.home.job import JobRecord
from lidc_agent.home.scheduler.queue import Queue
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal

Cause = Literal[
    "busy", "queued", "inputs", "no-cluster", "down", "send", "accept", "job", "size", "refused", "silent"
]
# These pass by themselves. For the rest, someone has to act.
PASSING: tuple[Cause, ...] = ("busy", "queued", "inputs")
_BY_SIDE: dict[str, Cause] = {"send": "send", "accept": "accept", "job": "job", "data": "job"}
# Of the clusters' answers, the one that comes nearest to a yes tells most.
_NEAREST: tuple[Cause, ...] = ("busy", "down", "refused", "accept", "size", "job", "send")


@dataclass(frozen=True)
class PendingReason:
    cause: Cause
    app: str
    jobs: int
    # When the oldest of them was submitted.
    since: float
    clusters: frozenset[Principal] = frozenset()


class Tally:
    def __init__(self, view: View) -> None:
        self._view = view
        # The jobs that are granted, or that await inputs: app, submission and runner.
        self._others: dict[str, tuple[str, float, Principal | None]] = {}

    def follow(self, job: JobRecord) -> None:
        if not job.final and (job.attempt or job.awaits):
            self._others[job.id] = job.request.app, job.submitted_at, job.cluster
        else:
            self._others.pop(job.id, None)

    def granted(self) -> Counter[Principal]:
        """By runner."""
        return Counter(runner for _, _, runner in self._others.values() if runner)

    def of(self, lines: Iterable[Queue]) -> list[PendingReason]:
        """One for each cause and app."""
        merged: dict[tuple[Cause, str], PendingReason] = {}
        for one in self._each(lines):
            if other := merged.get(key := (one.cause, one.app.lower())):
                since, clusters = min(one.since, other.since), one.clusters | other.clusters
                one = PendingReason(one.cause, other.app, one.jobs + other.jobs, since, clusters)
            merged[key] = one
        return sorted(merged.values(), key=lambda holdup: (holdup.cause in PASSING, -holdup.jobs))

    def _each(self, lines: Iterable[Queue]) -> Iterator[PendingReason]:
        for line in lines:
            if line.jobs and (line.queued_at is None or self._view.is_usable(line.queued_at)):
                (cause, clusters), since = self._cause(line), next(iter(line.jobs.values()))
                yield PendingReason(cause, line.ads[0].request.app, len(line.jobs), since, clusters)
        for app, since, runner in self._others.values():
            if runner is None:
                yield PendingReason("inputs", app, 1, since)
            elif not self._view.is_usable(runner):
                yield PendingReason("silent", app, 1, since, frozenset([runner]))

    def _cause(self, line: Queue) -> tuple[Cause, frozenset[Principal]]:
        if line.queued_at:
            return "queued", frozenset([line.queued_at])
        if not line.verdicts:  # It has not been judged yet, or lets another user's jobs go first.
            return "busy" if self._view.offering(line.ads[0].request.app) else "no-cluster", frozenset()
        found: dict[Cause, set[Principal]] = {}
        for spot, verdict in line.verdicts.items():
            cause: Cause
            if not isinstance(verdict, str):
                cause = _BY_SIDE.get(verdict.side, "size")
            elif not self._view.is_usable(spot[0]):
                cause = "down"
            elif spot in line.fits and (spot not in line.refusals or line.refusals[spot].refusal.busy):
                cause = "busy"
            else:
                cause = "refused"
            found.setdefault(cause, set()).add(spot[0])
        return next((c, frozenset(found[c])) for c in _NEAREST if c in found)
