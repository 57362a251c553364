"""Recomputes the layout when clusters come, go or move, and follows a change of zone or of super-peer."""

import asyncio

from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.prober import Prober
from lidc_agent.overlay.records import Record
from lidc_agent.overlay.view import View
from lidc_agent.protocol.gossip import Absence, Capacity, Extension, Introduction
from lidc_agent.protocol.identity import Principal

# A large overlay's layout is recomputed at multiples of this by the clock, so that all agents change over together.
LAYOUT_EVERY_S = 5.0


class LayoutUpdates:
    def __init__(self, view: View, gossip: Gossip, prober: Prober, host: Host) -> None:
        self._view = view
        self._gossip = gossip
        self._prober = prober
        self._host = host
        self._tasks = Tasks()
        # The digest of the records from which the layout was computed.
        self._digest: int | None = None
        self._super_peer: Principal | None = None
        gossip.learnt.connect(self._learnt)
        prober.liveness_changed.connect(lambda _: self.follow_super_peer())

    async def close(self) -> None:
        await self._tasks.close()

    async def compute(self) -> None:
        self._digest = self._view.summary.everyone
        self._view.set_layout(await asyncio.to_thread(self._view.next_layout()))

    def follow_super_peer(self) -> None:
        """Sync with a new super-peer, since it may have records that its predecessor never passed on."""
        view, before = self._view, self._super_peer
        self._super_peer = view.super_peer(view.layout.zone_of(view.me))
        if self._super_peer and self._super_peer not in (before, view.me):
            self._gossip.sync_with(view.clusters[self._super_peer].identity)

    def _learnt(self, record: Record) -> None:
        if not isinstance(record.body, Capacity | Absence | Introduction | Extension):
            self._tasks.start(self._catch_up(), "layout")

    async def _catch_up(self) -> None:
        view = self._view
        while self._digest != view.summary.everyone:
            await asyncio.sleep(
                0.05 if view.layout.flat else LAYOUT_EVERY_S - self._host.now() % LAYOUT_EVERY_S
            )
            zone = view.layout.zone_of(view.me).name
            await self.compute()
            self._prober.review()
            if view.layout.zone_of(view.me).name != zone:
                self._gossip.announce_again(Capacity)
            self.follow_super_peer()
