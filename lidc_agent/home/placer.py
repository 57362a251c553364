"""Finds a reservation for the job at the head of each line, and grants it. Nobody polls: a line sleeps
until a cluster changes or calls back, and wakes by itself only to renew its demand."""

from contextlib import suppress

from lidc_agent.channel.callee import Asked
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.lifecycle import MAX_RETURNS, Granted, Job
from lidc_agent.home.queue import MAX_BUSY, Line, LineKey, Remembered, kind_of, stamp
from lidc_agent.home.records import Records
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.match import Candidate, best, rank_of
from lidc_agent.matching.policy import Policies
from lidc_agent.net.name import generic
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Demand, Refusal, Reservation, Reserve, Room, Wanted
from lidc_agent.protocol.request import demand_name, home_tag
from lidc_agent.trust import signed
from lidc_agent.trust.replay import WINDOW_S

# Refusals are tried again this often: it renews demand, and notices rules that turn with the hour.
ASK_AGAIN_S = placement.DEMAND_S * 0.75
AFTER_SILENCE_S = 2.0
RESERVE_TIMEOUT_S = 2.5


class Placer:
    def __init__(self, node: Node, records: Records, policies: Policies) -> None:
        self._node = node
        self._records = records
        self._policies = policies
        self._tasks = Tasks()
        self._wakes = Changes()
        self._lines: dict[LineKey, Line] = {}
        self._line_of: dict[str, Line] = {}
        node.callee.serve(placement.CALL_BACK, self._called_back)
        node.on_change.append(self._cluster_changed)

    async def close(self) -> None:
        await self._tasks.close()

    def line_of(self, job_id: str) -> Line | None:
        return self._line_of.get(job_id)

    def add(self, job: Job) -> None:
        queued_at = job.attempt.runner if job.attempt else None
        if job.id in self._line_of and self._line_of[job.id].queued_at == queued_at:
            return
        self.remove(job.id)
        key = kind_of(job, self._node.view.offering(job.request.app)), queued_at
        if key not in self._lines:
            self._lines[key] = Line(
                *key, JobAd(job.owner, self._node.me, job.request, job.resources, job.runtime_s)
            )
        line = self._line_of[job.id] = self._lines[key]
        line.jobs[job.id] = job.submitted_at
        # A job that comes back keeps its turn, unless it is so often declined that it would block the rest.
        if job.grants and job.returns < MAX_RETURNS:
            line.jobs.move_to_end(job.id, last=False)
        self._tasks.start(self._work(line), key)

    def remove(self, job_id: str) -> None:
        if line := self._line_of.pop(job_id, None):
            del line.jobs[job_id]
            if not line.jobs:
                self._stir(line)

    def avoid(self, job_id: str, peer: Principal, refusal: Refusal, for_s: float = ASK_AGAIN_S) -> None:
        if line := self._line_of.get(job_id):
            self._remember(line, peer, refusal, for_s)

    def reconsider(self) -> None:
        """Our own policies have changed."""
        for line in self._lines.values():
            self._stir(line)

    def _stir(self, line: Line) -> None:
        line.stirred = True
        self._wakes.notify(line.key)

    def _cluster_changed(self, cluster: Cluster) -> None:
        offered = {offer.name.lower() for offer in cluster.profile.apps}
        for line in self._lines.values():
            concerned = line.ad.request.app.lower() in offered or cluster.principal in line.verdicts
            if concerned and not (cluster.usable and line.refusal(cluster, monotonic())):
                self._stir(line)

    def _remember(self, line: Line, peer: Principal, refusal: Refusal, for_s: float) -> None:
        if cluster := self._node.view.clusters.get(peer):
            line.refusals[peer] = Remembered(refusal, monotonic() + for_s, stamp(cluster))

    async def _work(self, line: Line) -> None:
        while line.jobs:
            job = self._records.get(next(iter(line.jobs)))
            assert job
            line.stirred = False
            if candidates := self._candidates(line, job):
                await self._try(line, job, candidates)
                continue
            if (reason := line.summary()) != line.reason:
                line.reason = reason
                self._records.changes.notify_where(lambda job_id: job_id in line.jobs)
            expiries = [found.until - monotonic() for found in line.refusals.values()]
            await self._wakes.until(
                lambda: line.stirred, min(expiries, default=ASK_AGAIN_S) + 0.001, line.key
            )
        del self._lines[line.key]
        for other in self._lines.values():
            if other.kind == line.kind:
                self._stir(other)

    def _yields(self, line: Line) -> bool:
        """Free room is better spent on a job that waits at home than on moving its like out of a queue."""
        at_home = self._lines.get((line.kind, None))
        return bool(line.queued_at and at_home and at_home.jobs)

    def _candidates(self, line: Line, job: Job) -> list[Candidate]:
        if self._yields(line):
            line.refusals, line.verdicts = {}, {}
            return []
        clusters = self._node.view.offering(job.request.app)
        standing = [
            cluster.principal for cluster in clusters if cluster.usable and line.refusal(cluster, monotonic())
        ]
        line.refusals = {peer: line.refusals[peer] for peer in standing}
        enough_demand = sum(found.refusal.busy for found in line.refusals.values()) >= MAX_BUSY
        line.verdicts, candidates = {}, []
        for cluster in clusters:
            peer = cluster.principal
            judged = line.judge(job, cluster, self._policies(peer.org), self._node.host.now())
            if isinstance(judged, str):
                line.verdicts[peer] = judged
                line.refusals.pop(peer, None)
            elif peer in line.refusals:
                line.verdicts[peer] = line.refusals[peer].refusal.reason
            elif enough_demand and not judged.free and judged.queue_wait_s is None:
                line.verdicts[peer] = "it is full"
            else:
                candidates.append(judged)
        return candidates

    async def _try(self, line: Line, job: Job, candidates: list[Candidate]) -> None:
        node, request = self._node, job.request
        chosen, why = best(candidates, node.host.random)
        peer = chosen.cluster
        line.called_by.discard(peer)
        expires_at = int(node.host.now()) + WINDOW_S
        demand = Demand(
            node.host.secret(16),
            expires_at,
            request.app,
            request.version,
            job.resources,
            job.runtime_s,
            at_once=line.queued_at is not None,
        )
        asked = tuple(home_tag(other) for other in line.refusals)[: placement.MAX_ASKED - placement.MAX_HOPS]
        # A peer that forwarded to a cluster which we cannot use is asked to answer for itself.
        hops = 0 if peer in line.misled_by else placement.MAX_HOPS
        wire = signed.sign(node.credential, demand, generic(demand.nonce.hex()), with_certs=False)
        try:
            answer = await node.call(
                peer,
                placement.RESERVE,
                Reserve(wire, hops, asked),
                demand_name(demand.app, demand.resources),
                RESERVE_TIMEOUT_S,
            )
            if answer.reservation is None:
                self._remember(line, peer, answer.refusal or Refusal("it gave no reason"), ASK_AGAIN_S)
                return
            signer, reservation = signed.verify(
                answer.reservation, Reservation, node.view.keyring, node.host.now()
            )
            if reservation.nonce != demand.nonce:
                raise LidcError("it answered with a reservation for another request")
            if not hops and signer.principal != peer:
                raise LidcError("it forwarded a request that had no hops left")
        except LidcError as error:
            pause_s = AFTER_SILENCE_S if isinstance(error, Unreachable) else ASK_AGAIN_S / 4
            self._remember(line, peer, Refusal(str(error)[:1000]), pause_s)
            return
        runner = signer.principal
        if runner != peer:
            why = f"{peer} could not take it, and forwarded it"
        if not ((runner == peer or runner not in line.refusals) and self._suits(line, job, runner)):
            if runner != peer:
                line.misled_by.add(peer)
        elif job.id in line.jobs:
            if line.queued_at is None:
                self._records.apply(job.id, Granted(runner, demand.nonce, why))
                return
            if await self._withdrawn(job) and self._suits(line, job, runner):
                self._records.apply(job.id, Granted(runner, demand.nonce, "it can start the job at once"))
                return
            if job.id in line.jobs:
                refusal = Refusal(f"{line.queued_at} has not confirmed the job's withdrawal")
                self._remember(line, peer, refusal, ASK_AGAIN_S)
        self._tasks.start(self._release(runner, reservation))

    async def _withdrawn(self, job: Job) -> bool:
        """Ask for a job back from its runner's queue. Only the runner's report makes it ours again."""
        assert job.attempt

        def now() -> Job:
            return self._records.get(job.id) or job

        with suppress(LidcError):
            await self._node.call(
                job.attempt.runner, placement.WITHDRAW, job.attempt.id, (), RESERVE_TIMEOUT_S
            )
            await self._records.changes.until(lambda: not now().queued, placement.RESERVATION_S, job.id)
        return now().waiting

    def _suits(self, line: Line, job: Job, runner: Principal) -> bool:
        """Checked against whoever reserved, and by the policy in force now."""
        cluster = self._node.view.clusters.get(runner)
        judged = cluster and line.judge(job, cluster, self._policies(runner.org), self._node.host.now())
        return isinstance(judged, Candidate)

    async def _release(self, runner: Principal, reservation: Reservation) -> None:
        with suppress(LidcError):  # It expires by itself.
            await self._node.call(runner, placement.RELEASE, reservation)

    async def _called_back(self, asked: Asked[Room]) -> Wanted:
        cluster, room = self._node.view.clusters.get(asked.by), asked.body
        if cluster is None or cluster.capacity is None:
            return Wanted(False)
        lines = [
            line
            for line in self._lines.values()
            if line.jobs
            and (line.queued_at is not None) == room.at_once
            and not self._yields(line)
            and (line.ad.request.app.lower(), line.ad.resources) == (room.app.lower(), room.resources)
        ]
        parked = [
            line for line in lines if asked.by in line.refusals and line.refusals[asked.by].refusal.busy
        ]
        if not parked:
            # A line that is neither parked nor barred there is about to ask anyway.
            return Wanted(any(asked.by not in line.verdicts for line in lines))

        def turn(line: Line) -> tuple[float, float]:
            its_ad = line.ad_of(cluster, self._node.host.now())
            return -rank_of(line.refusals[asked.by].refusal.rank, its_ad, line.ad.ad), next(
                iter(line.jobs.values())
            )

        line = min(parked, key=turn)
        del line.refusals[asked.by]
        line.verdicts.pop(asked.by, None)
        line.called_by.add(asked.by)
        self._stir(line)
        return Wanted(True)
