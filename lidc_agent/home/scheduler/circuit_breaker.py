"""Stops sending jobs for a while to a cluster that keeps failing them. No I/O and no clock.

A cluster that fails every job at once always has room, so without this it would use up the retries of all our jobs.
Failures are counted for each user and app, so that one user's broken image shuts nobody else out.
"""

from dataclasses import dataclass, field

from lidc_agent.protocol.identity import Principal
from lidc_agent.units import format_duration

FAILURES_IN_A_ROW = 3
FIRST_PAUSE_S, LONGEST_PAUSE_S = 60.0, 3600.0

# A cluster, a user and an app.
Route = tuple[Principal, Principal, str]


@dataclass
class _Failures:
    jobs: set[str] = field(default_factory=set)
    pause_s: float = 0.0
    until: float = 0.0
    reason: str = ""


class CircuitBreaker:
    def __init__(self) -> None:
        self._failures: dict[Route, _Failures] = {}

    def failed(self, route: Route, job_id: str, reason: str, now: float) -> None:
        failures = self._failures.setdefault(route, _Failures())
        if len(failures.jobs) < FAILURES_IN_A_ROW:
            failures.jobs.add(job_id)
        if len(failures.jobs) == FAILURES_IN_A_ROW and now >= failures.until:
            failures.pause_s = min(2 * failures.pause_s or FIRST_PAUSE_S, LONGEST_PAUSE_S)
            failures.until = now + failures.pause_s
            failures.reason = reason

    def ran(self, route: Route) -> None:
        self._failures.pop(route, None)

    def objection(self, route: Route, now: float) -> str | None:
        failures = self._failures.get(route)
        if failures is None or now >= failures.until:
            return None
        return (
            f"it has failed several such jobs in a row, and gets none for {format_duration(failures.pause_s)}; "
            f"the last time, {failures.reason[:500]}"
        )
