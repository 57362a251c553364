"""Opens links to other agents, and sets up routes over them.

An agent keeps a few standing links, dials others when it has something to say, and asks its
neighbours to relay when it cannot dial.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import islice

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.net.address import is_on_ndn
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Network, Scope
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import HOLD_S, sealed_prefix
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.links import Lane, ndn_address
from lidc_agent.rpc.caller import Incompatible, Refused
from lidc_agent.rpc.handshake import Greeted, greet
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.keys import Untrusted

log = logging.getLogger(__name__)

STANDING_LINKS = 8
# An agent that cannot be dialled keeps links to two of this many dialable agents that follow it on its zone's ring.
RELAYS = 4
MAX_FACES_PER_LANE = 3
IDLE_S = 30.0
REDIAL_S = 1.0
TRIAL_STANDS_S = 3.0
# A firewall that drops packets makes a dial take seconds; after this long, relays are tried meanwhile.
DIAL_WAIT_S = 1.5
# A dial is four round trips, so a distant peer is waited for longer.
DIAL_WAIT_RTTS, LONGEST_DIAL_WAIT_S, UNKNOWN_RTT_MS = 6, 4.0, 400.0


def party_of(who: Principal, me: Principal) -> Org | Principal:
    """Whose limits a link counts against. Another org counts as one, since it can certify any number of agents."""
    return who if who.org == me.org else who.org


class Links:
    def __init__(self, endpoint: Endpoint, network: Network, view: View, me: Credential, host: Host) -> None:
        # The first link to a peer has opened, or the last one that we need has closed.
        self.changed: Signal[Principal] = Signal()
        self._endpoint = endpoint
        self._fib = endpoint.forwarder.fib
        self._network = network
        self._view = view
        self._me = me
        self._host = host
        self._tasks = Tasks()
        self._changes = Changes()
        self._faces: dict[tuple[Principal, Lane], list[Face]] = {}
        self._dialled: dict[Face, tuple[Principal, Lane]] = {}
        # For each failed dial: when, why, and whether the peer itself refused.
        self._failed: dict[tuple[Principal, Lane], tuple[float, str, bool]] = {}
        self._trials: dict[Principal, tuple[float, bool | None]] = {}

    def start(self) -> None:
        self._tasks.start(self._close_idle())

    async def close(self) -> None:
        await self._tasks.close()

    def standing(self) -> list[Principal]:
        """The peers that we keep links to: our successors on a ring and, in a small overlay, a few chosen by a hash."""
        me, layout = self._me.principal, self._view.layout
        if not layout.flat:
            return list(islice(filter(self._view.is_usable, layout.zone_of(me).after(me)), 2))
        peers = [peer for peer, cluster in self._view.clusters.items() if cluster.usable and peer != me]
        if len(peers) <= STANDING_LINKS:
            return peers
        successor = min(peers, key=lambda peer: (peer.uid < me.uid, peer.uid))
        peers.remove(successor)
        peers.sort(key=lambda peer: sha256((me.uid + peer.uid).encode()).digest())
        return [successor, *peers[: STANDING_LINKS - 1]]

    def add(self, peer: Principal, lane: Lane, face: Face) -> None:
        """Route over a face whose far end has proven itself."""
        if face.closed:
            return
        face.scope, face.wide = Scope.PEER, lane == "bulk"
        face.party = party_of(peer, self._me.principal)
        faces = self._faces.setdefault((peer, lane), [])
        faces.append(face)
        face.on_close.append(lambda _: self._closed(peer, lane, face))
        self._fib.add(sealed_prefix(peer) if lane == "bulk" else peer.prefix, face)
        self._failed.pop((peer, lane), None)
        if len(faces) > MAX_FACES_PER_LANE:
            faces[0].close()
        self._changes.notify(peer)
        if lane == "control" and len(faces) == 1:
            self.changed.emit(peer)

    def drop(self, peer: Principal | None = None) -> None:
        for (other, _), faces in list(self._faces.items()):
            if peer in (None, other):
                for face in list(faces):
                    face.close()

    def failure(self, peer: Principal) -> str:
        """Why the last dial failed, if it did."""
        return self._failed.get((peer, "control"), (0, ""))[1]

    def refusal(self, peer: Principal) -> str:
        """The peer's reason, if it is up and refused our last dial."""
        _, cause, refused = self._failed.get((peer, "control"), (0, "", False))
        return cause[:300] if refused else ""

    def is_direct(self, peer: Principal, lane: Lane = "control") -> bool:
        return (peer, lane) in self._faces

    def detour(self, peer: Principal, helper: Principal) -> None:
        """Route to the peer through the helper, which can reach it while we cannot."""
        self._failed[peer, "control"] = monotonic(), "the link to it stopped working", False
        self.drop(peer)
        for face in self._faces.get((helper, "control"), [])[-1:]:
            self._fib.add(peer.prefix, face, relayed=True)

    def first_hop(self, peer: Principal) -> Face | None:
        return next((hop.face for hop in self._fib.lookup(peer.prefix)), None)

    def missed(self, peer: Principal, hop: Face | None) -> None:
        """A call over this hop got no valid answer, so try the other hops first from now on."""
        if hop:
            self._fib.demote(peer.prefix, hop)

    async def reach(self, peer: Principal, lane: Lane = "control") -> None:
        """Set up a route to the peer, directly or through relays. This never raises; a call over a bad route fails."""
        if self.is_direct(peer) and lane == "control":
            return
        if await self._link(peer, lane, self._dial_wait_s(peer)) or lane != "control":
            return
        self._failed.setdefault((peer, lane), (monotonic(), "its address does not answer", False))
        relays = self._relays(peer)
        cluster = self._view.clusters[peer]
        wait_s = 0 if cluster.profile.addresses else DIAL_WAIT_S
        # After a miss, the relay that we have a link to may be the one that is down.
        if cluster.liveness.misses or not any(map(self.is_direct, relays[:2])):
            await asyncio.gather(
                *(self._link(relay, lane, wait_s) for relay in filter(self._view.is_usable, relays))
            )
        routed = [hop.face for hop in self._fib.lookup(peer.prefix)]
        others = (other for other, kind in self._faces if kind == lane and self._view.is_near(peer))
        # The last that is added is tried first.
        for relay in filter(self.is_direct, (*islice(others, STANDING_LINKS), *reversed(relays))):
            if (face := self._faces[relay, lane][-1]) not in routed:
                self._fib.add(peer.prefix, face, relayed=True)

    def _relays(self, peer: Principal) -> list[Principal]:
        return list(islice(self._view.layout.zone_of(peer).after(peer, dialable=True), RELAYS))

    def _dial_wait_s(self, peer: Principal) -> float:
        cluster = self._view.clusters.get(peer)
        # With nobody to relay, giving up early gains nothing. And the RTT to a lone cluster is often underestimated.
        if cluster and not self._view.is_near(peer) and not self._relays(peer):
            return LONGEST_DIAL_WAIT_S
        rtt_ms = (self._view.rtt_ms(cluster) if cluster else None) or UNKNOWN_RTT_MS
        return max(DIAL_WAIT_S, min(DIAL_WAIT_RTTS * rtt_ms / 1000, LONGEST_DIAL_WAIT_S))

    async def _link(self, peer: Principal, lane: Lane, wait_s: float) -> bool:
        """False if a link is wanted, and there is none."""
        key = peer, lane
        if (
            key in self._faces
            or peer == self._me.principal
            or peer not in self._view.clusters
            or self._view.has_barred(peer)
        ):
            return True
        failed = self._failed.get(key)
        if failed is None or monotonic() - failed[0] >= REDIAL_S:
            self._tasks.start(self._dial(peer, lane), key)
        if failed is None or monotonic() - failed[0] >= IDLE_S:
            await self._changes.until(
                lambda: key in self._faces or self._failed.get(key) is not failed, wait_s, peer
            )
        return key in self._faces or peer not in self._view.clusters

    def dial_back(self, peer: Principal, linked: Callable[[], None]) -> None:
        """Link back through NFD to a member that has linked to us, and may not have announced itself yet."""

        async def dial() -> None:
            with suppress(LidcError):
                await self._dial_address(peer, "control", ndn_address(peer))
                linked()
            self._changes.notify(peer)

        if not self.is_direct(peer):
            self._tasks.start(dial(), (peer, "control"))

    async def can_dial(self, peer: Principal) -> bool | None:
        """Whether a new connection to the peer's announced addresses finds it. None if that is not known yet."""
        tried_at, reached = self._trials.get(peer, (-TRIAL_STANDS_S, None))
        if monotonic() - tried_at < TRIAL_STANDS_S:
            return reached
        self._trials.pop(peer, None)
        self._tasks.start(self._try(peer), ("trial", peer))
        await self._tasks.join(("trial", peer), HOLD_S)
        return self._trials.get(peer, (0, None))[1]

    async def _try(self, peer: Principal) -> None:
        async def finds(address: str) -> bool:
            with suppress(LidcError):
                greeted = await greet(self._network, self._endpoint, address, self._host)
                greeted.face.close()
                return greeted.listener.principal == peer
            return False

        cluster = self._view.clusters.get(peer)
        reached = any(await asyncio.gather(*map(finds, cluster.profile.addresses if cluster else ())))
        self._trials[peer] = monotonic(), reached

    async def _dial(self, peer: Principal, lane: Lane) -> None:
        causes, refused = [], False
        cluster = self._view.clusters.get(peer)
        for address in cluster.profile.addresses if cluster else ():
            if lane == "bulk" and is_on_ndn(address):
                continue
            try:
                await self._dial_address(peer, lane, address)
                return
            except LidcError as error:
                refused |= isinstance(error, Refused)
                causes.append(str(error))
        cause = "; ".join(causes) or "it announces no address"
        log.debug("cannot dial %s: %s", peer, cause)
        if (peer, lane) not in self._faces:
            self._failed[peer, lane] = monotonic(), cause, refused
        self._changes.notify(peer)

    async def _dial_address(self, peer: Principal, lane: Lane, address: str) -> None:
        greeted = await greet(self._network, self._endpoint, address, self._host)
        try:
            if greeted.listener.principal != peer:
                raise Untrusted(f"{address} is {greeted.listener.principal}, not {peer}")
            self._view.keyring.member(greeted.listener.certs, self._host.now())
            # Its first Interest may overtake its answer.
            greeted.face.scope, greeted.face.wide = Scope.PEER, lane == "bulk"
            await self._prove(greeted, lane)
        except BaseException:
            greeted.face.close()
            raise
        if not greeted.face.closed:
            self._dialled[greeted.face] = peer, lane
        self.add(peer, lane, greeted.face)

    async def _prove(self, greeted: Greeted, lane: Lane) -> None:
        """Prove who we are. A listener that was down when we joined is shown our introductions, one at a time."""
        try:
            await greeted.link(self._me, lane)
        except Incompatible:
            raise
        except Refused:
            path = self._view.path_from(greeted.listener.principal.org)
            for step in path:
                with suppress(Refused):
                    await greeted.link(self._me, lane, (step,))
                    return
            raise

    def _closed(self, peer: Principal, lane: Lane, face: Face) -> None:
        ours = self._dialled.pop(face, None)
        self._faces[peer, lane].remove(face)
        if not self._faces[peer, lane]:
            del self._faces[peer, lane]
            if (
                lane == "control"
                and self._view.is_near(peer)
                and (ours or peer in self.standing())
                and monotonic() - face.used_at < IDLE_S
            ):
                self.changed.emit(peer)

    async def _close_idle(self) -> None:
        while True:
            await asyncio.sleep(IDLE_S / 3)
            standing = self.standing()
            for face, (peer, lane) in list(self._dialled.items()):
                if monotonic() - face.used_at > IDLE_S and (lane == "bulk" or peer not in standing):
                    face.close()
