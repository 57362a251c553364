"""Renews the lease of each attempt that is at a runner, and reports those that expire.

A lease is renewed when the runner says that it has that attempt. It is not enough that the runner is up: it may
have lost its database, never have got the grant, or be out of touch with the attempt's node.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from lidc_agent.errors import LidcError
from lidc_agent.home.events import Ended, LeaseExpired, NodeSilence, Queued, SpareConfirmed, Started
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks, insist
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import MAX_RENEWALS, RENEW_LEASES, AttemptId, LeaseRenewal
from lidc_agent.units import format_duration

RENEWALS_PER_LEASE = 4
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 60.0
# If a round took this much longer than its pause, our own agent stood still. That time is not held against the runner.
LONGEST_CALL_S = 15.0


@dataclass
class _Watch:
    """Of one runner."""

    pause_s: float = 0.0
    is_due: bool = False
    known: set[AttemptId] = field(default_factory=set)
    # For how long each unconfirmed attempt has been so.
    silent_s: dict[AttemptId, float] = field(default_factory=dict)


class Leases:
    def __init__(self, rpc: Rpc, view: View, jobs: JobStore) -> None:
        self._rpc = rpc
        self._view = view
        self._jobs = jobs
        self._tasks = Tasks()
        self._wakes = Changes()
        self._watches: dict[Principal, _Watch] = {}
        self._cluster_states: dict[Principal, object] = {}
        view.cluster_changed.connect(self._cluster_changed)

    async def close(self) -> None:
        await self._tasks.close()

    def watch(self, job: JobRecord) -> None:
        for attempt in job.unended:
            watch = self._watches.setdefault(attempt.runner, _Watch())
            if attempt.id not in watch.known:
                watch.known.add(attempt.id)
                if attempt is not job.attempt or _pause_s(job, attempt, watch) < watch.pause_s:
                    self._renew_now(attempt.runner)
            if attempt.runner not in self._tasks:
                self._tasks.start(insist(partial(self._keep_renewing, attempt.runner)), attempt.runner)

    def _renew_now(self, runner: Principal) -> None:
        self._watches[runner].is_due = True
        self._wakes.notify(runner)

    def _cluster_changed(self, cluster: Cluster) -> None:
        runner, state = (
            cluster.principal,
            (cluster.usable, cluster.boot, cluster.barred, cluster.profile.left),
        )
        if runner in self._watches and self._cluster_states.get(runner) != state:
            self._renew_now(runner)
        self._cluster_states[runner] = state

    async def _keep_renewing(self, runner: Principal) -> None:
        watch, active = self._watches[runner], self._jobs.active
        last_round_at = monotonic()
        while pauses_s := [_pause_s(job, attempt, watch) for job, attempt in active.attempts_at(runner)]:
            watch.pause_s = min(pauses_s)
            await self._wakes.until(lambda: watch.is_due, watch.pause_s, runner)
            attempts = [attempt for _, attempt in active.attempts_at(runner)]
            watch.is_due = False
            watch.known = {attempt.id for attempt in attempts}
            watch.silent_s = {key: silent_s for key, silent_s in watch.silent_s.items() if key in watch.known}
            for start in range(0, len(attempts), MAX_RENEWALS):
                await self._renew(runner, attempts[start : start + MAX_RENEWALS], last_round_at)
            last_round_at = monotonic()
        del self._watches[runner]

    async def _renew(self, runner: Principal, attempts: list[Attempt], last_round_at: float) -> None:
        watch, asked_at = self._watches[runner], monotonic()
        try:
            renewal = LeaseRenewal(tuple(attempt.id for attempt in attempts))
            renewed = await self._rpc.call(runner, RENEW_LEASES, renewal)
            answers = dict(zip(renewal.attempts, renewed.started, strict=False))
            on_silent_nodes = set(compress(renewal.attempts, renewed.silent))
            queued = set(compress(renewal.attempts, renewed.queued))
            cause = "it has not confirmed the grant"
        except LidcError:
            answers, on_silent_nodes, queued, cause = {}, set(), set(), "it was out of touch"
        for asked in attempts:
            key, job = asked.id, self._jobs[asked.id.job]
            attempt = None if job.final else job.attempt_at(key, runner)
            if attempt is None:
                continue
            is_spare, started = attempt is not job.attempt, answers.get(key)
            is_node_silent = key in on_silent_nodes
            if started is not None and not is_spare and is_node_silent != attempt.silent:
                self._jobs.apply(job.id, NodeSilence(key.number, is_node_silent))
            if started is not None and not is_node_silent:
                watch.silent_s.pop(key, None)
                if is_spare:
                    self._jobs.apply(job.id, SpareConfirmed(key.number, started))
                elif started and asked.phase != "started":  # We may have lost that news in a power cut.
                    with self._jobs.transaction(synced=False):
                        self._jobs.apply(job.id, Started(key.number))
                elif key in queued and attempt.phase == "accepted":  # It was a spare when that news came.
                    self._jobs.apply(job.id, Queued(key.number, "it has yet to get a node"))
            elif gone := self._view.has_gone(runner):
                self._jobs.apply(job.id, Ended(key.number, "lost", gone))
            elif key in answers and started is None and (is_spare or asked.phase != "granted"):
                self._jobs.apply(job.id, Ended(key.number, "lost", "it no longer has the attempt"))
            else:
                passed_s = monotonic() - (last_round_at if key in watch.silent_s else asked_at)
                watch.silent_s[key] = watch.silent_s.get(key, 0) + min(
                    passed_s, watch.pause_s + LONGEST_CALL_S
                )
                if watch.silent_s[key] >= job.lease_s and not is_spare:
                    why = "its node was not ready" if is_node_silent else cause
                    self._jobs.apply(
                        job.id, LeaseExpired(key.number, f"{why} for {format_duration(job.lease_s)}")
                    )


def _pause_s(job: JobRecord, attempt: Attempt, watch: _Watch) -> float:
    left_s = job.lease_s - (watch.silent_s.get(attempt.id, 0) if attempt is job.attempt else 0)
    return max(SHORTEST_PAUSE_S, min(job.lease_s / RENEWALS_PER_LEASE, LONGEST_PAUSE_S, left_s))
