"""Probes each peer on its own timer, for liveness, RTT, and records that we lack."""

import asyncio
import logging
from collections.abc import Callable

from lidc_agent.channel.callee import Asked, Callee
from lidc_agent.channel.caller import Caller
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.gossip import PROBE, Probed
from lidc_agent.protocol.identity import Principal

log = logging.getLogger(__name__)

TIMEOUT_S = 1.5
SOON_S = 0.02


class Prober:
    def __init__(
        self, view: View, links: Links, gossip: Gossip, caller: Caller, callee: Callee, host: Host
    ) -> None:
        self.on_change: Callable[[Cluster], None] = lambda cluster: None
        self._view = view
        self._links = links
        self._gossip = gossip
        self._caller = caller
        self._host = host
        self._tasks = Tasks()
        self._timers: dict[Principal, asyncio.TimerHandle] = {}
        callee.serve(PROBE, self._probed)

    async def close(self) -> None:
        await self._tasks.close()
        for timer in self._timers.values():
            timer.cancel()

    def probe_soon(self, peer: Principal) -> None:
        self._schedule(peer, SOON_S)

    def _schedule(self, peer: Principal, delay_s: float) -> None:
        if timer := self._timers.get(peer):
            if timer.when() <= monotonic() + delay_s:
                return
            timer.cancel()
        self._timers[peer] = asyncio.get_running_loop().call_later(delay_s, self._due, peer)

    def _due(self, peer: Principal) -> None:
        del self._timers[peer]
        cluster = self._view.clusters.get(peer)
        if cluster and not self._view.has_gone(peer):
            self._tasks.start(self._probe(cluster), peer)

    async def _probe(self, cluster: Cluster) -> None:
        peer, liveness = cluster.principal, cluster.liveness
        before = liveness.state
        await self._links.reach(peer)
        began = monotonic()
        try:
            answer = await self._caller.call(cluster.identity, PROBE, Nothing(), timeout_s=TIMEOUT_S)
        except LidcError as error:
            liveness.missed(monotonic())
            self._links.missed(peer)
            if liveness.state == "dead":
                self._links.drop(peer)  # Half-open, if it is there at all.
                if before != "dead" and not self._view.has_gone(peer):
                    log.warning("%s is not answering (%s)", peer, self._links.failure(peer) or error)
        else:
            liveness.answered((monotonic() - began) * 1000)
            if answer.summary != self._view.summary:
                self._gossip.sync_with(cluster.identity)
            if before == "dead":
                log.info("%s is back", peer)
        delay_s = liveness.next_probe_s(monotonic(), len(self._view.clusters))
        self._schedule(peer, delay_s * self._host.random.uniform(0.9, 1.1))
        if liveness.state != before:
            self.on_change(cluster)

    async def _probed(self, asked: Asked[Nothing]) -> Probed:
        cluster = self._view.clusters.get(asked.by)
        if cluster and cluster.liveness.state == "dead":
            self.probe_soon(asked.by)
        return Probed(self._view.summary)
