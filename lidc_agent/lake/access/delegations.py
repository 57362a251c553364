"""Tracks which runners may read a job's inputs right now.

A delegation is signed, so it cannot be taken back. But a runner should lose access as soon as its attempt ends. So the
home records its live attempts here, and the lake honours a job's delegation only while that attempt is recorded.
"""

from collections.abc import Iterable

from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Delegation


class ActiveDelegations:
    """Kept in memory. The home fills it again when the agent starts."""

    def __init__(self) -> None:
        self._by_job: dict[str, set[tuple[int, Principal]]] = {}

    def update(self, job: str, attempts: Iterable[tuple[int, Principal]]) -> None:
        """`attempts` has the number and the runner of every attempt of the job that has not ended."""
        if live := set(attempts):
            self._by_job[job] = live
        else:
            self._by_job.pop(job, None)

    def __contains__(self, delegation: Delegation) -> bool:
        return (delegation.attempt, delegation.reader) in self._by_job.get(delegation.job or "", ())
