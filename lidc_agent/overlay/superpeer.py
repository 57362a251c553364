"""Acts as super-peer: tells the other zones what ours has free, and refers demand to a cluster with room.

It decides nothing. A home checks whoever reserves, and asks clusters itself if a referral brings nothing.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.layout import Zone, tag
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.gossip import MAX_APPS, SUMMARIES, SUMMARY, Summaries, Summary
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Demand, Refer, Reserve, Reserved
from lidc_agent.protocol.request import demand_name
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust import signed

LOOK_EVERY_S = 3.0
# Also keeps the links between super-peers open.
REPEAT_EVERY_S = 20.0
SUMMARY_STANDS_S = 3 * REPEAT_EVERY_S
TRIES, ROOMS_PER_APP = 3, 4


class SuperPeer:
    def __init__(self, view: View, rpc: Rpc) -> None:
        self._view = view
        self._call = rpc.call
        self._me = view.me
        self._tasks = Tasks()
        # By the zone's name, with when it came.
        self._summaries: dict[str, tuple[Summary, float]] = {}
        rpc.serve(SUMMARY, self._told)
        rpc.serve(SUMMARIES, self._asked)
        rpc.serve(placement.REFER, self._refer)

    def start(self) -> None:
        self._tasks.start(self._keep_telling())

    async def close(self) -> None:
        await self._tasks.close()

    async def reported_liveness(self) -> dict[str, bool]:
        """By tag, whether each cluster of the other zones is up."""
        head = self._view.super_peer(self._view.layout.zone_of(self._me))
        with suppress(LidcError):
            summaries = (await self._call(head, SUMMARIES, Nothing())).zones if head else ()
            up = {key: True for summary in summaries for key in summary.up}
            return up | {key: False for summary in summaries for key in summary.down}
        return {}

    def _summary(self) -> Summary:
        known = (self._view.clusters.get(peer) for peer in self._view.layout.zone_of(self._me).ring)
        up: list[str] = []
        down: list[str] = []
        free: dict[str, set[Resources]] = {}
        for cluster in filter(None, known):
            (up if cluster.usable else down).append(tag(cluster.principal))
            for offer in cluster.profile.apps if cluster.usable and cluster.capacity else ():
                assert cluster.capacity
                free.setdefault(offer.name.lower(), set()).update(
                    r for s in cluster.capacity.shapes for r in s.free
                )
        largest = {app: _largest(free[app]) for app in sorted(free)[: 4 * MAX_APPS]}
        return Summary(tuple(up), tuple(down), largest)

    async def _keep_telling(self) -> None:
        view = self._view
        told: dict[Principal, tuple[Summary, float]] = {}
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            own = view.layout.zone_of(self._me)
            if view.super_peer(own) != self._me:
                told.clear()
                self._keep_summaries(filter(self._fresh, view.layout.zones))
                continue
            summary = self._summary()
            for head in filter(
                None, (view.super_peer(zone) for zone in view.layout.zones if zone is not own)
            ):
                last, at = told.get(head, (None, 0))
                if last != summary or monotonic() - at > REPEAT_EVERY_S:
                    told[head] = summary, monotonic()
                    self._tasks.start(self._tell(head, summary), head)

    async def _tell(self, head: Principal, summary: Summary) -> None:
        with suppress(LidcError):
            await self._call(head, SUMMARY, summary)

    async def _told(self, asked: Asked[Summary]) -> Nothing:
        """The sender counts as its zone's super-peer if it says that all before it on the list are down."""
        zone, up, down = self._view.layout.zone_of(asked.by), set(asked.body.up), set(asked.body.down)
        if asked.by in zone.heads and down.issuperset(map(tag, zone.heads[: zone.heads.index(asked.by)])):
            self._keep_summaries(self._view.layout.zones)
            # It speaks for its own zone alone, which also bounds what we pass on.
            ring = [*map(tag, zone.ring)]
            summary = Summary(
                tuple(key for key in ring if key in up),
                tuple(key for key in ring if key in down),
                asked.body.free,
            )
            self._summaries[zone.name] = summary, monotonic()
            self._view.acting[zone.name] = asked.by
        return Nothing()

    def _keep_summaries(self, zones: Iterable[Zone]) -> None:
        self._summaries = {s.name: self._summaries[s.name] for s in zones if s.name in self._summaries}

    def _fresh(self, zone: Zone) -> Summary | None:
        summary, at = self._summaries.get(zone.name, (None, 0))
        return summary if monotonic() - at < SUMMARY_STANDS_S else None

    async def _asked(self, asked: Asked[Nothing]) -> Summaries:
        """A silent zone is reported as all down, since any cluster there that was up would have taken over."""
        heard = (zone for zone in self._view.layout.zones if zone.name in self._summaries)
        found = (self._fresh(zone) or Summary((), tuple(map(tag, zone.ring))) for zone in heard)
        return Summaries(tuple(Summary(summary.up, summary.down) for summary in found))

    async def _refer(self, asked: Asked[Refer]) -> Reserved:
        """Goes through the home's choices in order. The cluster that reserves checks the demand's signature."""
        view, refer = self._view, asked.body
        demand, own = signed.unverified(refer.demand, Demand), view.layout.zone_of(self._me)
        choices = [peer for key in refer.among if (peer := view.layout.by_tag.get(key))]
        tried: set[object] = set()
        for peer in choices:
            zone = view.layout.zone_of(peer)
            if len(tried) == TRIES or zone in tried:
                continue
            try:
                if zone is own and _has_room(view.clusters.get(peer), demand):
                    tried.add(peer)
                    name = demand_name(demand.app, demand.resources)
                    answer = await self._call(
                        peer, placement.RESERVE, Reserve(refer.demand, 0), name, placement.REFER_S / 3
                    )
                elif zone is not own and refer.onward and self._may_have_room(zone, peer, demand):
                    tried.add(zone)
                    there = tuple(tag(other) for other in choices if view.layout.zone_of(other) is zone)
                    target = view.super_peer(zone) or peer
                    answer = await self._call(
                        target, placement.REFER, Refer(refer.demand, there), (), placement.REFER_S * 2 / 3
                    )
                else:
                    continue
            except LidcError:
                continue
            if answer.reservation:
                return Reserved(answer.reservation)
        return Reserved()

    def _may_have_room(self, zone: Zone, peer: Principal, demand: Demand) -> bool:
        summary = self._fresh(zone)
        if summary is None:
            return True
        return tag(peer) not in summary.down and any(
            map(demand.resources.fits, summary.free.get(demand.app.lower(), ()))
        )


def _has_room(cluster: Cluster | None, demand: Demand) -> bool:
    if not (cluster and cluster.capacity and cluster.usable and cluster.liveness.state == "alive"):
        return False
    return cluster.capacity.fits_now(demand.resources)


def _largest(rooms: set[Resources]) -> tuple[Resources, ...]:
    """For each resource, the free size that has the most of it."""
    by_each = (
        max(rooms, key=lambda room: (room.amounts()[n], room.amounts()))
        for n in range(ROOMS_PER_APP)
        if rooms
    )
    return tuple(dict.fromkeys(by_each))
