"""Answers a cluster that calls back with room: which of our waiting jobs gets it.

The choice is by the cluster's rank, then by the users' shares, then the job that was submitted first.
"""

from lidc_agent.home.job import JobRecord
from lidc_agent.home.scheduler.driver import Placer
from lidc_agent.home.scheduler.queue import Queue, Spot
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.shares import Shares
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Room, Rooms, Wanted
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.callee import Asked


class CallBacks:
    def __init__(self, node: Node, placer: Placer) -> None:
        self._node = node
        self._placer = placer
        # Users' shares are of the clusters that have called back, since only there do they contend.
        self._shares: Shares[Principal] = Shares()
        self._contended: dict[Principal, Resources] = {}
        node.rpc.serve(placement.CALL_BACK, self._called_back)

    def follow(self, job: JobRecord) -> None:
        """An attempt counts towards its owner's share."""
        if job.attempt and not job.final:
            self._shares.hold(job.id, job.owner, job.attempt.size.resources, monotonic())
        else:
            self._shares.release(job.id, monotonic())

    async def _called_back(self, asked: Asked[Rooms]) -> Wanted:
        peer, rooms = asked.by, asked.body
        await self._placer.reserver.answered(peer)
        choices, cluster = self._choices(peer, rooms), self._node.view.clusters.get(peer)
        if not (choices and cluster):
            return Wanted()
        line, spot, _ = choices[0]
        self._contend(cluster, line.fits[spot][1].size)

        def turn(choice: tuple[Queue, Spot, Room]) -> tuple[float, ...]:
            line, spot, room = choice
            first = next(iter(line.jobs.values()))
            return -line.its_rank(spot), self._shares.turn(line.owner), first, room not in rooms.now, spot[1]

        line, spot, room = min(choices, key=turn)
        if room in rooms.now:
            line.refusals.pop(spot, None)
            line.called_to = spot
            self._placer.stir(line)
        return Wanted(room)

    def _choices(self, peer: Principal, rooms: Rooms) -> list[tuple[Queue, Spot, Room]]:
        placer = self._placer
        choices = [
            (line, spot, room)
            for line in placer.lines()
            if line.jobs and not placer.yields(line)
            for spot in ((peer, option) for option in range(len(line.sizes)))
            if spot in line.fits and spot not in line.passed_over and line.is_hopeful(spot)
            for room in (*rooms.now, *rooms.later)
            if line.is_for(spot, room)
        ]
        for line, spot, room in choices:
            if placer.gatherer.passes(line, peer) and room in rooms.now and spot in line.refusals:
                del line.refusals[spot]
                placer.stir(line)  # Another set may now have room.
        return [choice for choice in choices if not placer.gatherer.passes(choice[0], peer)]

    def _contend(self, cluster: Cluster, shown_node: Resources) -> None:
        """A cluster whose capacity we do not hear counts as the one node that it has shown us."""
        shapes = cluster.capacity.shapes if cluster.capacity else ()
        self._contended[cluster.principal] = (
            sum((shape.size * shape.nodes for shape in shapes), Resources()) if shapes else shown_node
        )
        self._shares.total = sum(self._contended.values(), Resources())
        waiting = (line for line in self._placer.lines() if line.jobs and line.fits and not line.queued_at)
        self._shares.contend(dict.fromkeys((line.owner for line in waiting), 1.0), monotonic())
