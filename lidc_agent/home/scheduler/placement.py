"""Places the jobs of one queue, one step at a time. No I/O.

    fetch terms ─▶ match ─▶ reserve ─▶ check the runner ─▶ grant
                     │                   │ a job in a runner's queue is withdrawn from there first
                     ▼                   │ a framework's executor is offered to its framework first
                   sleep                 ▼
                                       release, if the reservation cannot be used

A step ends with requests to the driver, or with a timer. Nothing polls: a sleeping queue is woken when a cluster
changes or calls back, and by its timer only when a refusal expires.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Literal, Protocol

from msgspec.structs import replace

from lidc_agent.home.events import Granted, InputsLost
from lidc_agent.home.job import JobRecord
from lidc_agent.home.scheduler import actions, events
from lidc_agent.home.scheduler.actions import ASK_AGAIN_S, Action
from lidc_agent.home.scheduler.circuit_breaker import CircuitBreaker
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.scheduler.gangs import GangScheduler, Wait
from lidc_agent.home.scheduler.matcher import Match, Matcher, app_objections
from lidc_agent.home.scheduler.queue import Fit, Matches, Queue, Refusals, Target
from lidc_agent.home.scheduler.search import Search
from lidc_agent.home.scheduler.terms import AFTER_FAILURE_S, stamp
from lidc_agent.matching.explaining import explain
from lidc_agent.matching.match import Objection
from lidc_agent.matching.preference import ONLY_MATCH, ONLY_WITH_ROOM, Candidate, best, is_sooner
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Refusal, Reservation

# How long a job waits for another cluster, rather than go back to one that has failed it.
AVOID_FAILED_S = 300.0
# How long after a framework has rejected a cluster's offer, or left it unanswered, it gets the next.
AFTER_REJECTION_S = 5.0
_WAIT_FOR_TURN = Refusal("it is busy, and calls jobs in turn", busy=True)


@dataclass(frozen=True)
class Facts:
    """What the scheduler may look up. It changes none of it."""

    matcher: Matcher
    estimator: Estimator
    job: Callable[[str], JobRecord | None]
    # Why one of a job's inputs can never be had.
    input_problem: Callable[[JobRecord], str | None]
    random: Random


class OtherQueues(Protocol):
    breaker: CircuitBreaker

    def must_yield(self, queue: Queue) -> bool: ...

    def waiting_for_app(self, app: str) -> int: ...


@dataclass
class _Try:
    """One try at placing the first job of the queue."""

    job: JobRecord
    # The words for the job's history.
    why: str
    # None when a super-peer was asked.
    asked: Principal | None = None
    wait_s: float = 0.0
    target: Target | None = None
    reservation: Reservation | None = None
    stage: Literal["reserving", "checking", "withdrawing", "offering", "granting"] = "reserving"
    has_terms: bool = False
    is_withdrawn: bool = False
    is_accepted: bool = False


class Placement:
    def __init__(self, queue: Queue, facts: Facts, others: OtherQueues) -> None:
        self.queue = queue
        self.gang = GangScheduler(queue, facts.matcher.view) if queue.ads[0].request.gang else None
        self._facts = facts
        self._others = others
        self._view = facts.matcher.view
        self._search = Search(queue, facts.matcher)
        self._try: _Try | None = None
        # The clusters to match next, while their terms are fetched.
        self._clusters: list[Cluster] | None = None
        # A cluster that has called back keeps room for the queue, whatever it announces.
        self._called_to: Target | None = None
        self._avoids_failed_until = -math.inf
        self._audited: set[object] = set()

    def is_dealing_with(self, peer: Principal) -> bool:
        return self.gang.is_asking(peer) if self.gang else self._try is not None and self._try.asked == peer

    def avoid_failed_clusters(self, now: float) -> None:
        self._avoids_failed_until = now + AVOID_FAILED_S

    def called_back(self, target: Target) -> None:
        self.queue.refusals.forget(target)
        self._called_to = target

    def refused(self, target: Target, refusal: Refusal, until: float) -> None:
        if cluster := self._view.clusters.get(target.cluster):
            self.queue.refusals.remember(target, refusal, until, stamp(cluster))

    def replied(self, reply: events.Reply, now: float) -> Iterator[Action]:
        match reply:
            case events.Refused(asked=asked, refusal=refusal, for_s=for_s):
                self.refused(asked, refusal, now + for_s)
                self._try = None
            case events.NotReferred():
                self._search.referral_failed(now)
                self._try = None
            case events.Reserved(asked=asked, runner=runner, reservation=reservation):
                if reply.contended:
                    self.refused(asked, _WAIT_FOR_TURN, now + ASK_AGAIN_S)
                if self.gang:
                    self.gang.reserved(runner, reservation, now)
                elif self._try:
                    self._try.target = Target(runner, asked.option)
                    self._try.reservation = reservation
                    self._try.stage = "checking"
            case events.Confirmed(ok=ok) if self._try:
                yield from self._confirmed(self._try, ok, now)
            case events.SetChosen(search=search, found=found) if self.gang:
                self.gang.set_chosen(search, found)
            case events.Lapsed(runner=runner) if self.gang:
                yield self.gang.lapsed(runner)

    def step(self, now: float) -> Iterator[Action]:
        """Take the next step. If it ends with neither a request nor a timer, the caller steps again."""
        if self._try:
            yield from self._use_reservation(self._try, now)
            return
        if not self.queue.jobs:
            return
        job = self._facts.job(next(iter(self.queue.jobs)))
        assert job
        clusters, self._clusters = self._clusters, None
        if clusters is None:
            clusters = self._clusters_to_match(job, now)
            if stale := self._facts.matcher.terms.stale(clusters, now):
                self._clusters = clusters
                yield actions.FetchTerms(self.queue, stale)
                return
        if job.waiting and (problem := self._facts.input_problem(job)):
            yield actions.Commit(self.queue, job, InputsLost(problem))
        elif self._others.must_yield(self.queue):
            self.queue.refusals = Refusals()
            self.queue.matches = dataclasses.replace(self.queue.matches, verdicts={})
            yield from self._sleep(ASK_AGAIN_S, now)
        else:
            candidates, is_avoiding = self._match(job, clusters, now)
            if self.gang:
                yield from self._step_gang(self.gang, job, candidates, is_avoiding, now)
            else:
                yield from self._choose(job, candidates, now)

    @property
    def is_finished(self) -> bool:
        return not (self.queue.jobs or self._try)

    def _clusters_to_match(self, job: JobRecord, now: float) -> list[Cluster]:
        queue, first = self.queue, self.queue.ads[0]
        ads = self._facts.matcher.ads(queue.owner, first.request, queue.sizes, first.data)
        if ads != queue.ads:  # The user's groups have changed, or ours has.
            queue.ads = ads
            queue.refusals = Refusals()
        holders = [] if self._view.layout.flat else self._facts.estimator.holders(job)
        return self._search.clusters(now, holders, self._called_to)

    def _match(self, job: JobRecord, clusters: list[Cluster], now: float) -> tuple[list[Candidate], bool]:
        """Update the queue's matches. Return the targets worth asking, and whether failed clusters are left out."""
        queue, unfit = self.queue, app_objections(job, clusters)
        by_target = {target: c for c in clusters for target in queue.targets_at(c.principal)}
        queue.refusals.keep_only(
            lambda target: (
                target in by_target
                and by_target[target].usable
                and queue.refusals.stands(target, stamp(by_target[target]), now)
            )
        )
        is_on_enough_wait_lists = queue.refusals.is_on_enough_wait_lists()
        judged = {
            target: unfit.get(target.cluster) or self._judge(cluster, target.option, now)
            for target, cluster in by_target.items()
        }
        is_avoiding = now < self._avoids_failed_until and any(
            isinstance(found, Match) and queue.refusals.is_hopeful(target)
            for target, found in judged.items()
            if target.cluster not in queue.failed_at
        )

        fits: dict[Target, Fit] = {}
        verdicts: dict[Target, Objection | str] = {}
        candidates = []
        for target, found in judged.items():
            if is_avoiding and target.cluster in queue.failed_at and not isinstance(found, str):
                found = "it has failed this job, which now waits a while for another cluster"
            if not isinstance(found, Match):
                verdicts[target] = found
                queue.refusals.forget(target)
                continue
            fits[target] = found.fit
            is_full = not found.candidate.free and found.candidate.queue_wait_s is None
            if target in queue.refusals:
                verdicts[target] = queue.refusals.reason(target)
            elif is_full and is_on_enough_wait_lists and not self.gang and target != self._called_to:
                verdicts[target] = "it is full"
            else:
                candidates.append(found.candidate)
        queue.matches = Matches(fits, verdicts)
        return candidates, is_avoiding

    def _judge(self, cluster: Cluster, option: int, now: float) -> Match | Objection | str:
        route = cluster.principal, self.queue.owner, self.queue.app
        return self._others.breaker.objection(route, now) or self._facts.matcher.match(
            self.queue, cluster, option
        )

    def _step_gang(
        self, gang: GangScheduler, job: JobRecord, candidates: list[Candidate], is_avoiding: bool, now: float
    ) -> Iterator[Action]:
        for step in gang.step(job, candidates, self._called_to.cluster if self._called_to else None, now):
            if not isinstance(step, actions.ChooseSet | actions.Prolong | actions.Release):
                self._called_to = None
            if not isinstance(step, Wait):
                yield step
            elif step.has_no_set and is_avoiding:
                self._avoids_failed_until = -math.inf
            else:
                yield from self._sleep(step.pause_s, now, step.reason)

    def _choose(self, job: JobRecord, candidates: list[Candidate], now: float) -> Iterator[Action]:
        queue, pause_s = self.queue, ASK_AGAIN_S
        if job.request.is_plain:
            timing = self._facts.estimator.weigh(
                queue, job, candidates, self._called_to, lambda: self._others.waiting_for_app(queue.app)
            )
            candidates, pause_s = timing.candidates, min(pause_s, timing.stands_s)
            verdicts = {**queue.matches.verdicts, **timing.passed_over}
            queue.matches = Matches(queue.matches.fits, verdicts, frozenset(timing.passed_over))
        if not queue.matches.passed_over:
            if self._search.should_match_more(candidates):
                return
            if not self._called_to and (referral := self._search.referral(candidates, now)):
                self._try = _Try(job, "its zone's super-peer found room there")
                yield referral
                return
        if candidates:
            yield self._reserve(job, candidates)
        elif pause_s := min(pause_s, self._search.widen(now)):
            yield from self._sleep(pause_s, now)

    def _reserve(self, job: JobRecord, candidates: list[Candidate]) -> actions.Reserve:
        called = [c for c in candidates if (c.cluster, c.option) == self._called_to]
        chosen, why = (called[0], "its turn came there") if called else best(candidates, self._facts.random)
        if why == ONLY_MATCH and self.queue.refusals.busy_clusters():
            why = ONLY_WITH_ROOM
        self._called_to = None
        self._try = _Try(job, why, chosen.cluster, wait_s=chosen.finish_s - chosen.takes_s)
        # A cluster forwards to its nearest peer with room, which would undo a choice by expected finish.
        is_timed = self.queue.matches.passed_over or any(
            is_sooner(chosen.finish_s, other.finish_s) for other in candidates
        )
        forward = not is_timed and chosen.cluster not in self._search.misled_by
        return actions.Reserve(self.queue, Target(chosen.cluster, chosen.option), forward)

    def _use_reservation(self, current: _Try, now: float) -> Iterator[Action]:
        """The runner may not be the cluster that was asked, and policies may have changed, so match once more."""
        assert current.target and current.reservation
        queue, job, target = self.queue, current.job, current.target
        cluster = self._view.clusters.get(target.cluster)
        if cluster and not current.has_terms and self._facts.matcher.terms.stale([cluster], now):
            current.has_terms = True
            yield actions.FetchTerms(queue, [cluster], patient=True)
            return
        found = self._rematch(current, cluster, now) if cluster else None
        if found is None:
            if current.asked != target.cluster:
                self._search.misled_by.add(current.asked or target.cluster)
            yield self._give_up(current)
        elif job.id not in queue.jobs and not current.is_withdrawn:
            yield self._give_up(current)
        elif job.attempt and not current.is_withdrawn:
            current.stage = "withdrawing"
            yield actions.Withdraw(queue, job.attempt)
        elif job.request.framework and not current.is_accepted:
            current.stage = "offering"
            yield actions.OfferToFramework(queue, job, found.fit, current.reservation)
        else:
            current.stage = "granting"
            yield actions.Commit(queue, job, self._grant(current, target, current.reservation))

    def _rematch(self, current: _Try, cluster: Cluster, now: float) -> Match | None:
        assert current.target
        queue, peer = self.queue, cluster.principal
        was_forwarded = current.asked not in (None, peer)
        if was_forwarded and current.target in queue.refusals:
            return None
        if peer in queue.failed_at and peer != current.asked and now < self._avoids_failed_until:
            return None
        found = self._judge(cluster, current.target.option, now)
        return found if isinstance(found, Match) and not app_objections(current.job, [cluster]) else None

    def _grant(self, current: _Try, target: Target, reservation: Reservation) -> Granted:
        why, wait_s = current.why, current.wait_s
        if current.asked not in (None, target.cluster):
            why, wait_s = f"{current.asked} could not take it, and forwarded it", 0.0
        if current.is_withdrawn:
            why = "it can start the job at once"
        estimate = replace(self._facts.estimator.estimates(current.job, [target])[target], wait_s=wait_s)
        return Granted(target.cluster, reservation, self.queue.sizes[target.option], why, estimate)

    def _confirmed(self, current: _Try, ok: bool, now: float) -> Iterator[Action]:
        assert current.target
        current.has_terms = False
        match current.stage, ok:
            case "withdrawing", True:
                current.is_withdrawn = True
            case "withdrawing", False:
                refusal = Refusal(f"{self.queue.queued_at} has not confirmed the job's withdrawal")
                asked = Target(current.asked or current.target.cluster, current.target.option)
                self.refused(asked, refusal, now + ASK_AGAIN_S)
            case "offering", True:
                current.is_accepted = True
            case "offering", False:
                self.refused(current.target, Refusal("its offer was not accepted"), now + AFTER_REJECTION_S)
            case "granting", True:
                self._try = None
        if not ok:
            yield self._give_up(current)

    def _give_up(self, current: _Try) -> actions.Release:
        assert current.target and current.reservation
        if current.asked is None:
            self._search.misled_by.add(current.target.cluster)
        self._try = None
        return actions.Release(current.target.cluster, current.reservation)

    def _sleep(self, pause_s: float, now: float, reason: str = "") -> Iterator[Action]:
        queue = self.queue
        yield from self._audit()
        reason = reason or queue.summary()
        if reason != queue.reason:
            queue.reason = reason
            yield actions.ReasonChanged(queue)
        if self._facts.matcher.terms.is_any_missing(target.cluster for target in queue.matches.verdicts):
            pause_s = min(pause_s, AFTER_FAILURE_S)
        yield actions.SetTimer(queue, min(now + pause_s, queue.refusals.next_expiry()) + 0.001)

    def _audit(self) -> Iterator[Action]:
        """A cluster never hears of a job that its terms or ours rule out, so only we can record that refusal."""
        queue, causes = self.queue, set[object]()
        for target, verdict in queue.matches.verdicts.items():
            if isinstance(verdict, Objection):
                cause = target, verdict.side, verdict.cause, verdict.check and verdict.check.rule
                causes.add(cause)
                if cause not in self._audited:
                    what = (
                        f"{queue.ads[0].request.app_label}, {queue.sizes[target.option]}, at {target.cluster}"
                    )
                    yield actions.AuditRefusal(queue.owner, f"{what}: {explain(verdict).text}")
        self._audited = causes
