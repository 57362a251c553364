"""Finds a reservation for the job at the head of each line, and grants it. Nobody polls: a line sleeps
until a cluster changes or calls back, and wakes by itself only to renew its demand."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.events import Granted, InputsLost
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.lifecycle import MAX_RETURNS
from lidc_agent.home.scheduler.circuit_breaker import CircuitBreaker
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.scheduler.gangs import Gatherer
from lidc_agent.home.scheduler.offers import REJECTED_S, Frameworks
from lidc_agent.home.scheduler.queue import Queue, QueueKey, Spot, ads_of, app_objections, kind_of
from lidc_agent.home.scheduler.reserving import ASK_AGAIN_S, RESERVE_TIMEOUT_S, Reserver
from lidc_agent.home.scheduler.search import Search
from lidc_agent.home.scheduler.terms import AFTER_FAILURE_S, TermsCache
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks, insist
from lidc_agent.matching.explaining import explain
from lidc_agent.matching.match import Objection
from lidc_agent.matching.policy import Book
from lidc_agent.matching.preference import ONLY_MATCH, ONLY_WITH_ROOM, Candidate, best, is_sooner
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Refusal, Reservation

SHUN_S = 300.0
MAX_LINES = 10_000


class Placer:
    def __init__(
        self,
        node: Node,
        records: JobStore,
        descriptions: TermsCache,
        estimator: Estimator,
        input_problem: Callable[[JobRecord], str | None],
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._jobs = records
        self._descriptions = descriptions
        self._estimator = estimator
        self._input_problem = input_problem
        self.streaks = CircuitBreaker()
        self._policies = policies
        self._search = Search(node, descriptions, policies)
        self._tasks = Tasks()
        self._wakes = Changes()
        self.reserver = Reserver(node)
        self.gatherer = Gatherer(node, records, self.reserver, self._suits)
        self.frameworks = Frameworks(node, records)
        self._lines: dict[QueueKey, Queue] = {}
        self._line_of: dict[str, Queue] = {}
        node.view.cluster_changed.connect(self._cluster_changed)
        descriptions.on_fetched = self._cluster_changed

    async def close(self) -> None:
        for part in (self._tasks, self.reserver, self.frameworks):
            await part.close()

    def line_of(self, job_id: str) -> Queue | None:
        return self._line_of.get(job_id)

    def lines(self) -> list[Queue]:
        return list(self._lines.values())

    def check_room(self, job: JobRecord) -> None:
        if (
            len(self._lines) >= MAX_LINES
            and (kind_of(job, self._node.view.offering(job.request.app)), None) not in self._lines
        ):
            raise LidcError(
                f"jobs of {MAX_LINES:,} different sizes and constraints wait at {self._node.me}, which is the limit; "
                "submit this one when some have started"
            )

    def add(self, job: JobRecord) -> None:
        queued_at = job.attempt.runner if job.attempt else None
        if job.id in self._line_of and self._line_of[job.id].queued_at == queued_at:
            return
        self.remove(job.id)
        key = kind_of(job, self._node.view.offering(job.request.app)), queued_at
        if key not in self._lines:
            ads = ads_of(job.owner, job.request, job.sizes, job.rules, self._node.view, self._policies())
            self._lines[key] = Queue(*key, job.sizes, ads, failed_at=frozenset(job.failed_at))
        line = self._line_of[job.id] = self._lines[key]
        line.jobs[job.id] = job.submitted_at
        # A job that comes back keeps its turn, unless it is so often declined that it would block the rest.
        if job.grants and job.returns < MAX_RETURNS:
            line.jobs.move_to_end(job.id, last=False)
        if job.failed_at and len(line.jobs) == 1:
            line.shuns_until = monotonic() + SHUN_S
        if key not in self._tasks:
            self._tasks.start(insist(partial(self._work, line)), key)

    def remove(self, job_id: str) -> None:
        if line := self._line_of.pop(job_id, None):
            del line.jobs[job_id]
            if not line.jobs:
                self.stir(line)

    def avoid(self, job_id: str, attempt: Attempt, refusal: Refusal, for_s: float) -> None:
        if (line := self._line_of.get(job_id)) and attempt.size in line.sizes:
            self.reserver.remember(line, (attempt.runner, line.sizes.index(attempt.size)), refusal, for_s)

    def reconsider(self) -> None:
        """Our own policies have changed."""
        self.frameworks.end_where(lambda runner: not self._policies()(runner.org).send)
        for line in self._lines.values():
            self.stir(line)

    def stir(self, line: Queue) -> None:
        line.stirred = True
        self._wakes.notify(line.key)

    def yields(self, line: Queue) -> bool:
        """Free room is better spent on a job that waits at home than on moving its like out of a queue."""
        at_home = self._lines.get((line.kind, None))
        return bool(line.queued_at and at_home and at_home.jobs)

    def _cluster_changed(self, cluster: Cluster) -> None:
        offered = {offer.name.lower() for offer in cluster.profile.apps}
        for line in self._lines.values():
            concerned = line.ads[0].app in offered or (cluster.principal, 0) in line.verdicts
            refused = all(line.refusal(cluster, option, monotonic()) for option in range(len(line.sizes)))
            if concerned and not (cluster.usable and refused):
                self.stir(line)

    async def _work(self, line: Queue) -> None:
        while line.jobs:
            line.stirred = False
            first, view = line.ads[0], self._node.view
            ads = ads_of(line.owner, first.request, line.sizes, first.data, view, self._policies())
            if ads != line.ads:
                line.ads, line.refusals = ads, {}
            holders = [] if view.layout.flat else self._estimator.holders(self._head(line))
            await self._descriptions.refresh(clusters := self._search.clusters(line, holders))
            if not line.jobs:
                break
            job = self._head(line)
            if job.waiting and (problem := self._input_problem(job)):
                self._jobs.apply(job.id, InputsLost(problem))
                continue
            line.shunned = frozenset()
            candidates = self._candidates(line, job, clusters)
            if line.shun(monotonic()):
                candidates = self._candidates(line, job, clusters)
            pause_s, reason = ASK_AGAIN_S, ""
            if job.request.gang:
                pause_s, reason = await self.gatherer.gather(line, job, candidates)
                if not pause_s:
                    continue
            elif not self.yields(line):
                if job.request.is_plain:
                    candidates, stands_s = self._estimator.weigh(
                        line, job, candidates, partial(self._alike, line)
                    )
                    pause_s = min(pause_s, stands_s)
                if not line.passed_over and (
                    self._search.goes_on(line, candidates) or await self._try_far(line, job, candidates)
                ):
                    continue
                if candidates:
                    await self._try(line, job, candidates)
                    continue
                if not (pause_s := min(pause_s, self._search.widen(line))):
                    continue
            self._audit(line)
            if (reason := reason or line.summary()) != line.reason:
                line.reason = reason
                self._jobs.changes.notify_where(lambda job_id: job_id in line.jobs)
            pauses_s = [pause_s, *(found.until - monotonic() for found in line.refusals.values())]
            pauses_s += [AFTER_FAILURE_S] * self._descriptions.is_any_missing(
                peer for peer, _ in line.verdicts
            )
            await self._wakes.until(lambda: line.stirred, min(pauses_s) + 0.001, line.key)
        del self._lines[line.key]
        self.gatherer.let_go(line)
        for other in self._lines.values() if not line.queued_at else ():
            if other.kind == line.kind:
                self.stir(other)

    def _head(self, line: Queue) -> JobRecord:
        job = self._jobs.get(next(iter(line.jobs)))
        assert job
        return job

    def _alike(self, line: Queue) -> int:
        """Counts the jobs of its app that wait here."""
        lines = (other for other in self._lines.values() if not other.queued_at)
        return sum(len(other.jobs) for other in lines if other.ads[0].app == line.ads[0].app)

    def _audit(self, line: Queue) -> None:
        """A cluster never hears of a job that its terms or ours turn down, so that refusal is on record only here."""
        objections = {spot: found for spot, found in line.verdicts.items() if isinstance(found, Objection)}
        causes: set[tuple[Spot, str, str, object]] = {
            (spot, found.side, found.cause, found.check and found.check.rule)
            for spot, found in objections.items()
        }
        for spot, *_ in causes - line.audited:
            told = f"{line.ads[0].request.app_label}, {line.sizes[spot[1]]}, at {spot[0]}"
            self._node.audit.refusal(line.owner, f"{told}: {explain(objections[spot]).text}")
        line.audited = causes

    def _judge(self, line: Queue, cluster: Cluster, option: int) -> Candidate | Objection | str:
        resting = self.streaks.objection((cluster.principal, line.owner, line.ads[0].app), monotonic())
        return resting or line.judge(
            cluster, option, self._descriptions.of(cluster), self._policies()(cluster.principal.org)
        )

    def _candidates(self, line: Queue, job: JobRecord, clusters: list[Cluster]) -> list[Candidate]:
        if self.yields(line):
            line.refusals, line.verdicts = {}, {}
            return []
        spots = {(c.principal, option): c for c in clusters for option in range(len(line.sizes))}
        line.refusals = {
            spot: found
            for spot, found in line.refusals.items()
            if spot in spots and spots[spot].usable and line.refusal(spots[spot], spot[1], monotonic())
        }
        enough_demand = line.has_enough_demand()
        unfit = app_objections(job, clusters)
        line.verdicts, line.fits, candidates = {}, {}, []
        for spot, cluster in spots.items():
            judged = unfit.get(spot[0]) or self._judge(line, cluster, spot[1])
            if not isinstance(judged, Candidate):
                line.verdicts[spot] = judged
                line.refusals.pop(spot, None)
            elif spot in line.refusals:
                line.verdicts[spot] = line.refusals[spot].refusal.reason
            elif (
                enough_demand
                and not job.request.gang
                and not judged.free
                and judged.queue_wait_s is None
                and spot != line.called_to
            ):
                line.verdicts[spot] = "it is full"
            else:
                candidates.append(judged)
        return candidates

    async def _try_far(self, line: Queue, job: JobRecord, candidates: list[Candidate]) -> bool:
        if not (found := await self._search.refer(line, candidates)):
            return False
        option, runner, reservation = found
        if not await self._grant(
            line, job, (runner, option), runner, reservation, "its zone's super-peer found room there"
        ):
            line.misled_by.add(runner)
            self.reserver.release(runner, reservation)
        return True

    async def _try(self, line: Queue, job: JobRecord, candidates: list[Candidate]) -> None:
        called = [(c, "its turn came there") for c in candidates if (c.cluster, c.option) == line.called_to]
        chosen, why = called[0] if called else best(candidates, self._node.host.random)
        if why == ONLY_MATCH and line.busy_clusters():
            why = ONLY_WITH_ROOM
        peer, option, line.called_to = chosen.cluster, chosen.option, None
        with self.reserver.asking(peer):
            # A peer forwards by nearness alone, which would undo a choice by expected finish.
            weighed = any(is_sooner(chosen.finish_s, other.finish_s) for other in candidates)
            reserved = await self.reserver.reserve(line, (peer, option), not (weighed or line.passed_over))
            if reserved and not await self._grant(
                line, job, (peer, option), *reserved, why, chosen.finish_s - chosen.takes_s
            ):
                self.reserver.release(*reserved)

    async def _grant(
        self,
        line: Queue,
        job: JobRecord,
        spot: Spot,
        runner: Principal,
        reservation: Reservation,
        why: str,
        wait_s: float = 0.0,
    ) -> bool:
        peer, option = spot
        if runner != peer:
            why = f"{peer} could not take it, and forwarded it"
        if not (
            (runner == peer or (runner, option) not in line.refusals)
            and await self._suits(line, job, runner, option)
        ):
            if runner != peer:
                line.misled_by.add(peer)
            return False
        if job.id not in line.jobs:
            return False
        if line.queued_at is not None:
            why = "it can start the job at once"
            if not (await self._withdrawn(job) and await self._suits(line, job, runner, option)):
                if job.id in line.jobs:
                    refusal = Refusal(f"{line.queued_at} has not confirmed the job's withdrawal")
                    self.reserver.remember(line, spot, refusal)
                return False
        if job.request.framework and not await self.frameworks.accepted(
            job, line.fits[runner, option], reservation
        ):
            self.reserver.remember(line, (runner, option), Refusal("its offer was not accepted"), REJECTED_S)
            return False
        [estimate] = self._estimator.estimates(job, [(runner, option)]).values()
        estimate = replace(estimate, wait_s=wait_s if runner == peer else 0.0)
        granted = self._jobs.apply(
            job.id, Granted(runner, reservation, line.sizes[option], why, estimate)
        ).attempt
        return granted is not None and granted.reservation == reservation.nonce

    async def _withdrawn(self, job: JobRecord) -> bool:
        """Ask for a job back from its runner's queue. Only the runner's report makes it ours again."""
        assert job.attempt

        def now() -> JobRecord:
            return self._jobs.get(job.id) or job

        with suppress(LidcError):
            await self._node.rpc.call(
                job.attempt.runner, placement.WITHDRAW, job.attempt.id, (), RESERVE_TIMEOUT_S
            )
            await self._jobs.changes.until(lambda: not now().queued, placement.RESERVATION_S, job.id)
        return now().waiting

    async def _suits(self, line: Queue, job: JobRecord, runner: Principal, option: int) -> bool:
        """Checked against whoever reserved, and by the policy in force now."""
        cluster = self._node.view.clusters.get(runner)
        if cluster is None or app_objections(job, [cluster]):
            return False
        await self._descriptions.wait_for(cluster, RESERVE_TIMEOUT_S)
        return isinstance(self._judge(line, cluster, option), Candidate)
