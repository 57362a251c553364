"""Which clusters keep failing our jobs, and are left alone for a while. No I/O and no clock.

It is counted for each user and app, so that one user's broken image shuts nobody else out. A cluster that fails
every job at once would otherwise always have room, and use up the retries of all.
"""

from dataclasses import dataclass, field

from lidc_agent.protocol.identity import Principal
from lidc_agent.units import format_duration

FAILURES_IN_A_ROW = 3
FIRST_REST_S, LONGEST_REST_S = 60.0, 3600.0

# A cluster, a user and an app.
Subject = tuple[Principal, Principal, str]


@dataclass
class _Streak:
    jobs: set[str] = field(default_factory=set)
    rest_s: float = 0.0
    until: float = 0.0
    reason: str = ""


class CircuitBreaker:
    def __init__(self) -> None:
        self._streaks: dict[Subject, _Streak] = {}

    def failed(self, subject: Subject, job_id: str, reason: str, now: float) -> None:
        streak = self._streaks.setdefault(subject, _Streak())
        if len(streak.jobs) < FAILURES_IN_A_ROW:
            streak.jobs.add(job_id)
        if len(streak.jobs) == FAILURES_IN_A_ROW and now >= streak.until:
            streak.rest_s = min(2 * streak.rest_s or FIRST_REST_S, LONGEST_REST_S)
            streak.until, streak.reason = now + streak.rest_s, reason

    def ran(self, subject: Subject) -> None:
        self._streaks.pop(subject, None)

    def objection(self, subject: Subject, now: float) -> str | None:
        if (streak := self._streaks.get(subject)) is None or now >= streak.until:
            return None
        return (
            f"it has failed several such jobs in a row, and gets none for {format_duration(streak.rest_s)}; "
            f"the last time, {streak.reason[:500]}"
        )
