"""Probes a few peers, as in SWIM, to learn whether they are up, their RTT, and whether they have records we lack.

Each agent watches the next two on its zone's ring, and those that it shares jobs with. When a probe is missed, others
are asked to try, and only if they fail too is the absence reported to the zone.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count, islice

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.links import RELAYS, Links
from lidc_agent.overlay.liveness import DEAD_AFTER_MISSES, PROBE_EVERY_S, Liveness
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.gossip import CHECK, PROBE, Checked, Probed
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc.callee import Asked, Callee
from lidc_agent.rpc.caller import Caller

log = logging.getLogger(__name__)

SOON_S = 0.02
WATCHED, HELPERS = 2, 3
# With no more peers than this, all are watched.
FEW = 4
MOST_PASSED = 12
# In turns of PROBE_EVERY_S. Any peer at all is probed this often, which finds the far side of a healed partition.
ANYONE_EVERY, SUPER_PEER_EVERY = 8, 12
# Nobody tells us when a peer in another zone is back, so after this long it is given another chance.
FORGET_AFTER_S = 30.0


class Prober:
    def __init__(
        self,
        view: View,
        links: Links,
        gossip: Gossip,
        caller: Caller,
        callee: Callee,
        host: Host,
        needed: Callable[[], Iterable[Principal]],
    ) -> None:
        """`needed` gives the peers that we watch ourselves, wherever they are, because our jobs run there."""
        self.liveness_changed: Signal[Cluster] = Signal()
        self._needed = needed
        self._view = view
        self._links = links
        self._gossip = gossip
        self._caller = caller
        self._me = view.me
        self._host = host
        self._tasks = Tasks()
        self._timers: dict[Principal, asyncio.TimerHandle] = {}
        self._watched: set[Principal] = set()
        self._dead_since: dict[Principal, float] = {}
        links.changed.connect(self.probe_soon)
        gossip.push_failed.connect(self.probe_soon)
        callee.serve(PROBE, self._probed)
        callee.serve(CHECK, self._asked_to_check)

    def start(self) -> None:
        self._tasks.start(self._keep_watch())

    async def close(self) -> None:
        await self._tasks.close()
        for timer in self._timers.values():
            timer.cancel()

    def probe_soon(self, peer: Principal) -> None:
        self._schedule(peer, SOON_S)

    def answered(self, cluster: Cluster, rtt_ms: float | None = None) -> None:
        before = cluster.liveness.state
        cluster.liveness.answered(monotonic(), rtt_ms)
        self._after(cluster, before)

    def heard(self, cluster: Cluster, alive: bool) -> None:
        before = cluster.liveness.state
        cluster.liveness.heard(monotonic(), alive)
        if alive and cluster.liveness.misses:
            self.probe_soon(cluster.principal)
        self._after(cluster, before)

    async def ping(self, cluster: Cluster) -> float | None:
        """Send one probe over any route, and return its RTT. A lost ping does not count as a miss."""
        began = monotonic()
        try:
            answer = await self._caller.call(
                cluster.identity, PROBE, Nothing(), timeout_s=cluster.liveness.timeout_s
            )
        except LidcError:
            return None
        rtt_ms = (monotonic() - began) * 1000
        self.answered(cluster, rtt_ms)
        self._gossip.compare(cluster.identity, answer)
        return rtt_ms

    def review(self) -> None:
        """Choose which peers to watch. An agent that cannot be dialled also watches the peers that will relay to it."""
        view, zone = self._view, self._view.layout.zone_of(self._me)
        watched, up = set[Principal](), 0
        for peer in islice(zone.after(self._me), MOST_PASSED):
            if up < WATCHED or len(zone.ring) <= FEW + 1:
                watched.add(peer)
                up += view.is_usable(peer)
        linked = 0
        for peer in islice(zone.after(self._me, dialable=True), RELAYS):
            if linked < WATCHED:
                watched.add(peer)
                linked += view.is_usable(peer) and not self._links.failure(peer)
        fresh, self._watched = watched - self._watched, watched
        for peer in sorted(fresh, key=str):
            self.probe_soon(peer)

    async def _keep_watch(self) -> None:
        view, choose = self._view, self._host.random.choice
        for turn in count(self._host.random.randrange(ANYONE_EVERY * SUPER_PEER_EVERY)):
            self.review()
            await asyncio.sleep(PROBE_EVERY_S)
            needed = sorted(set(self._needed()) - self._watched, key=str)
            extra = needed[turn % len(needed) :][:1] if needed else []
            if turn % ANYONE_EVERY == 0 and view.layout.dialable:
                extra.append(view.layout.by_tag[choose(view.layout.dialable)])
            if turn % SUPER_PEER_EVERY == 0 and (head := view.super_peer(view.layout.zone_of(self._me))):
                extra.append(head)  # Keeps its link to us open.
            # A peer that was reported absent announces its return. One that only we think dead must be probed.
            doubted = [
                p
                for p in self._dead_since
                if view.is_near(p) and not view.is_absent(p) and p not in self._watched
            ]
            extra += [choose(doubted)] if doubted and turn % 2 else []
            for peer in extra:
                self.probe_soon(peer)
            for peer, since in list(self._dead_since.items()):
                if monotonic() - since > FORGET_AFTER_S and peer not in needed and not view.is_near(peer):
                    del self._dead_since[peer]
                    if cluster := view.clusters.get(peer):
                        cluster.liveness = Liveness()
                        self.liveness_changed.emit(cluster)

    def _schedule(self, peer: Principal, delay_s: float) -> None:
        if timer := self._timers.get(peer):
            if timer.when() <= monotonic() + delay_s:
                return
            timer.cancel()
        self._timers[peer] = asyncio.get_running_loop().call_later(delay_s, self._due, peer)

    def _due(self, peer: Principal) -> None:
        del self._timers[peer]
        cluster = self._view.clusters.get(peer)
        if cluster and peer != self._me and not self._view.has_gone(peer):
            self._tasks.start(self._probe(cluster), peer)

    async def _probe(self, cluster: Cluster) -> None:
        peer, began = cluster.principal, monotonic()
        await self._links.reach(peer)
        allowed_until, hop = monotonic() + 2 * cluster.liveness.timeout_s, self._links.first_hop(peer)
        # An answer that we were too slow to read in time is no miss of the peer's.
        if await self.ping(cluster) is None and monotonic() < allowed_until:
            self._links.missed(peer, hop)
            self._missed(cluster, began)
        liveness = cluster.liveness
        if (
            peer in self._watched
            or (liveness.misses and liveness.state != "dead")
            or monotonic() >= allowed_until
        ):
            delay_s = liveness.next_probe_s(monotonic(), self._view.is_near(peer))
            self._schedule(peer, delay_s * self._host.random.uniform(0.9, 1.0))

    def _missed(self, cluster: Cluster, sent_at: float) -> None:
        peer, liveness, before = cluster.principal, cluster.liveness, cluster.liveness.state
        # Helpers could not dial another zone in time, and would deny a peer that is up.
        near = self._view.is_near(peer)
        helpers = self._helpers(peer) if near and before != "dead" else []
        liveness.missed(sent_at, monotonic(), len(helpers), near)
        if not near and liveness.misses == DEAD_AFTER_MISSES:
            self._links.drop(peer)  # The next probe dials again, and then tries its relays.
        if liveness.state != "dead":
            for helper in helpers:
                self._tasks.start(self._ask_to_check(helper, cluster), ("check", peer, helper.principal))
        else:
            self._links.drop(peer)  # Half-open, if it is there at all.
            if before != "dead" and liveness.denials:
                self._gossip.report_absence(peer)
        self._after(cluster, before)

    def _after(self, cluster: Cluster, before: str) -> None:
        peer, state = cluster.principal, cluster.liveness.state
        if state == before:
            return
        if state == "dead":
            self._dead_since[peer] = monotonic()
            if not self._view.has_gone(peer):
                log.warning("%s is not answering (%s)", peer, self._links.failure(peer) or "it has stopped")
        elif self._dead_since.pop(peer, None) is not None:
            log.info("%s is back", peer)
        if "dead" in (state, before):
            self.review()
        self.liveness_changed.emit(cluster)

    def _helpers(self, peer: Principal) -> list[Cluster]:
        """Choose peers to probe it for us: if possible two that we have links to, and one other."""
        known = (self._view.clusters.get(other) for other in self._view.layout.zone_of(self._me).ring)
        up = [
            c
            for c in known
            if c and c.usable and c.liveness.state == "alive" and c.principal not in (peer, self._me)
        ]
        self._host.random.shuffle(up)
        linked = [cluster for cluster in up if self._links.is_direct(cluster.principal)][: HELPERS - 1]
        return [*linked, *(cluster for cluster in up if cluster not in linked)][:HELPERS]

    async def _ask_to_check(self, helper: Cluster, cluster: Cluster) -> None:
        with suppress(LidcError):
            await self._links.reach(helper.principal)
            timeout_s = HOLD_S + helper.liveness.timeout_s
            reached = (
                await self._caller.call(helper.identity, CHECK, cluster.principal, timeout_s=timeout_s)
            ).reached
            cluster.liveness.checked(monotonic(), reached)
            if reached and cluster.liveness.misses >= DEAD_AFTER_MISSES:
                self._links.detour(cluster.principal, helper.principal)

    async def _asked_to_check(self, asked: Asked[Principal]) -> Checked:
        cluster = self._view.clusters.get(asked.body)
        with suppress(TimeoutError):
            async with asyncio.timeout(HOLD_S):
                await self._links.reach(asked.body)
                return Checked(bool(cluster and await self.ping(cluster) is not None))
        return Checked(False)

    async def _probed(self, asked: Asked[Nothing]) -> Probed:
        cluster = self._view.clusters.get(asked.by)
        if cluster and cluster.liveness.state == "dead":
            self.probe_soon(asked.by)
        return self._view.summary
