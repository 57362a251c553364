"""Watches the attempts that are out. A lease is renewed whenever the runner says that it has the attempt.

That a runner is up says too little: it may have lost its state, or never have taken the grant.
"""

from dataclasses import dataclass
from functools import partial

from lidc_agent.errors import LidcError
from lidc_agent.home.events import Ended, LeaseExpired, SpareConfirmed
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks, insist
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import MAX_RENEWALS, RENEW_LEASES, AttemptId, LeaseRenewal
from lidc_agent.units import format_duration

CALLS_PER_LEASE, LONGEST_PAUSE_S = 4, 60.0
SHORTEST_PAUSE_S = 0.5
# A round that took longer than its pause and this was our own agent standing still, which is no silence of theirs.
LONGEST_CALL_S = 15.0


@dataclass
class _Lease:
    attempt: Attempt
    length_s: int
    spare: bool
    silent_s: float | None = None


class Leases:
    def __init__(self, node: Node, records: JobStore) -> None:
        self._node = node
        self._jobs = records
        self._tasks = Tasks()
        self._wakes = Changes()
        self._at: dict[Principal, dict[AttemptId, _Lease]] = {}
        self._of: dict[str, tuple[Attempt, ...]] = {}
        self._seen: dict[Principal, object] = {}
        self._stirred: set[Principal] = set()
        node.view.cluster_changed.connect(self._cluster_changed)

    async def close(self) -> None:
        await self._tasks.close()

    def runners(self) -> set[Principal]:
        return {runner for runner, leases in self._at.items() if leases}

    def is_out(self, attempt: AttemptId, runner: Principal) -> bool:
        return attempt in self._at.get(runner, ())

    def follow(self, job: JobRecord) -> None:
        before = {(a.runner, a.id): self._at[a.runner].pop(a.id) for a in self._of.pop(job.id, ())}
        if job.final or not job.unended:
            return
        self._of[job.id] = job.unended
        for attempt in job.unended:
            runner, earlier = attempt.runner, before.get((attempt.runner, attempt.id))
            lease = _Lease(
                attempt, job.lease_s, attempt is not job.attempt, earlier.silent_s if earlier else None
            )
            leases = self._at.setdefault(runner, {})
            hurried = _pause_s(lease) < LONGEST_PAUSE_S and all(
                a.length_s > job.lease_s for a in leases.values()
            )
            leases[attempt.id] = lease
            if not earlier and (lease.spare or (hurried and runner in self._tasks)):
                self._stir(runner)
            self._tasks.start(insist(partial(self._watch, runner)), runner)

    def _stir(self, runner: Principal) -> None:
        self._stirred.add(runner)
        self._wakes.notify(runner)

    def _cluster_changed(self, cluster: Cluster) -> None:
        runner, now = cluster.principal, (cluster.usable, cluster.boot, cluster.barred, cluster.profile.left)
        if self._at.get(runner) and self._seen.get(runner) != now:
            self._stir(runner)
        self._seen[runner] = now

    async def _watch(self, runner: Principal) -> None:
        leases, called_at = self._at[runner], monotonic()
        while leases:
            pause_s = min(map(_pause_s, leases.values()))
            await self._wakes.until(lambda: runner in self._stirred, pause_s, runner)
            self._stirred.discard(runner)
            asked = list(leases.values())
            for start in range(0, len(asked), MAX_RENEWALS):
                await self._call_roll(runner, asked[start : start + MAX_RENEWALS], called_at, pause_s)
            called_at = monotonic()

    async def _call_roll(self, runner: Principal, asked: list[_Lease], since: float, pause_s: float) -> None:
        cause, began = "it has not confirmed the grant", monotonic()
        try:
            roll = LeaseRenewal(tuple(lease.attempt.id for lease in asked))
            present = (await self._node.rpc.call(runner, RENEW_LEASES, roll)).started
        except LidcError:
            cause, present = "it was out of touch", ()
        for index, then in enumerate(asked):
            key, apply = then.attempt.id, self._jobs.apply
            if (lease := self._at[runner].get(key)) is None:
                continue
            answered = index < len(present)
            if answered and (started := present[index]) is not None:
                lease.silent_s = None
                if lease.spare:
                    apply(key.job, SpareConfirmed(key.number, started))
            elif gone := self._node.view.has_gone(runner):
                apply(key.job, Ended(key.number, "lost", gone))
            elif answered and (lease.spare or then.attempt.phase != "granted"):
                apply(key.job, Ended(key.number, "lost", "it no longer has the attempt"))
            else:
                passed_s = monotonic() - (began if lease.silent_s is None else since)
                lease.silent_s = (lease.silent_s or 0) + min(passed_s, pause_s + LONGEST_CALL_S)
                if lease.silent_s >= lease.length_s and not lease.spare:
                    apply(key.job, LeaseExpired(key.number, f"{cause} for {format_duration(lease.length_s)}"))


def _pause_s(lease: _Lease) -> float:
    left_s = lease.length_s - (0 if lease.spare else lease.silent_s or 0)
    return max(SHORTEST_PAUSE_S, min(lease.length_s / CALLS_PER_LEASE, LONGEST_PAUSE_S, left_s))
