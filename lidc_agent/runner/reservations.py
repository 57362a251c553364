"""Answers compute Interests from homes: reserve, refuse with a reason, or forward to a better peer."""

import asyncio
import statistics
from collections import OrderedDict, deque
from collections.abc import Hashable

from msgspec.structs import replace

from lidc_agent.apps.catalog import select
from lidc_agent.channel.callee import Asked
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.matching.match import Candidate, best, size_objection
from lidc_agent.matching.policy import Accept, Policies, Quota
from lidc_agent.net.name import generic
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.gossip import Capacity
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.placement import Demand, Refusal, Reservation, Reserve, Reserved, Room
from lidc_agent.protocol.request import demand_name, home_tag
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner.ledger import Ledger, Waiter
from lidc_agent.trust import signed
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

CALL_BACK_S = 2.0
REMEMBERED_DEMANDS = 65536
REMEMBERED_WAITS = 9


class Reservations:
    def __init__(self, node: Node, ledger: Ledger, policies: Policies) -> None:
        self._node = node
        self._ledger = ledger
        self._policies = policies
        self._tasks = Tasks()
        self._terms = 0
        self._waits_s: deque[float] = deque(maxlen=REMEMBERED_WAITS)
        self._expiries: dict[Hashable, asyncio.TimerHandle] = {}
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        node.callee.serve(placement.RESERVE, self._reserve)
        node.callee.serve(placement.RELEASE, self._released)

    async def close(self) -> None:
        await self._tasks.close()
        for timer in self._expiries.values():
            timer.cancel()

    @property
    def capacity(self) -> Capacity:
        wait_s = round(statistics.median(self._waits_s or [0]))
        return replace(self._ledger.capacity(), terms=self._terms, queue_wait_s=wait_s)

    def waited(self, wait_s: float) -> None:
        """An attempt has left the cluster's own queue after this long."""
        self._waits_s.append(wait_s)
        self.settle()

    def terms_changed(self) -> None:
        self._terms += 1
        self.settle()

    def release(self, key: Hashable) -> None:
        self._drop(key)
        self.settle()

    def settle(self) -> None:
        """Keep any free room for the homes that wait, call them back, and announce what is left."""
        while waiter := self._ledger.next_waiter(monotonic(), self._quota_of):
            self._hold(waiter, waiter.home.org, waiter.room.resources, CALL_BACK_S)
            self._tasks.start(self._call_back(waiter))
        self._node.announce(self.capacity)

    def terms_for(
        self, org: Org, app: str, version: str, wanted: Resources, runtime_s: int | None
    ) -> Accept | Refusal:
        """The terms on which such a job could run here if the cluster were empty."""
        accept, profile = self._policies(org).accept, self._node.profile
        if accept is None:
            return Refusal(
                f"it does not accept jobs from {org.name}; its admin can run `lidc allow {org.name}`"
            )
        if not accept.allows_app(app):
            return Refusal(f"it lets {org.name} run only {', '.join(accept.apps or ())[:1000] or 'no app'}")
        if not (offers := select(profile.apps, app, version)):
            return Refusal(f"it does not offer {app}{'@' if version else ''}{version}")
        if not accept.allows_app(app, any(offer.user_code for offer in offers)):
            return Refusal(
                f"{app} runs the user's own code, and its terms with {org.name} do not name it in `apps`"
            )
        if not (wanted.cpu and wanted.memory_mib):
            return Refusal("a job must ask for a CPU and some memory")
        if limit := accept.quota.exceeded_by(wanted, 1):
            return Refusal(f"the job alone is over {org.name}'s quota of {limit}")
        objection = size_objection(wanted, runtime_s, profile, self.capacity)
        return Refusal(objection) if objection else accept

    def take(self, waiter: Waiter, accept: Accept, reservation: bytes, key: Hashable) -> Refusal | None:
        """Claim room for an attempt in place of its reservation, which may have lapsed."""
        self._drop((waiter.home, reservation))
        refusal = self._busy(waiter, accept)
        if refusal:
            self._ledger.wait(waiter, monotonic() + placement.DEMAND_S)
        else:
            self._ledger.claim(key, waiter.home.org, waiter.room.resources)
        self.settle()
        return refusal

    def _busy(self, waiter: Waiter, accept: Accept) -> Refusal | None:
        obstacle = self._ledger.obstacle(waiter.home.org, waiter.room, accept.quota)
        return (
            Refusal(obstacle, busy=True, rank=accept.rank.text if accept.rank else "") if obstacle else None
        )

    def _quota_of(self, org: Org) -> Quota | None:
        accept = self._policies(org).accept
        return accept.quota if accept else None

    def _hold(self, key: Hashable, org: Org, wanted: Resources, for_s: float) -> None:
        self._ledger.claim(key, org, wanted)
        self._expiries[key] = asyncio.get_running_loop().call_later(for_s, self._lapse, key)

    def _lapse(self, key: Hashable) -> None:
        if isinstance(key, Waiter):
            self._ledger.stop_waiting(key)
        self.release(key)

    def _drop(self, key: Hashable) -> None:
        self._ledger.release(key)
        if timer := self._expiries.pop(key, None):
            timer.cancel()

    async def _call_back(self, waiter: Waiter) -> None:
        try:
            wanted = (
                await self._node.call(waiter.home, placement.CALL_BACK, waiter.room, (), CALL_BACK_S)
            ).wanted
        except LidcError:
            return  # The room lapses.
        if not wanted and waiter in self._ledger:
            self._lapse(waiter)

    async def _reserve(self, asked: Asked[Reserve]) -> Reserved:
        node = self._node
        signer, demand = signed.verify(asked.body.demand, Demand, node.view.keyring, node.host.now())
        home = signer.principal
        self._check_fresh(demand)
        terms = self.terms_for(home.org, demand.app, demand.version, demand.resources, demand.runtime_s)
        waiter = Waiter(home, Room(demand.app.lower(), demand.resources, demand.at_once))
        if isinstance(terms, Refusal):
            refusal = terms
        else:
            self._drop(waiter)
            if not (busy := self._busy(waiter, terms)):
                self._hold((home, demand.nonce), home.org, demand.resources, placement.RESERVATION_S)
                self.settle()
                suffix = generic(demand.nonce.hex())
                return Reserved(
                    signed.sign(node.credential, Reservation(demand.nonce), suffix, with_certs=False)
                )
            refusal = busy
        if self._policies(home.org).accept and (found := await self._forward(asked.body, demand)):
            return Reserved(found)
        if asked.by != home:
            return Reserved(refusal=Refusal("it cannot take the job"))  # Our terms are for that org's ears.
        if refusal.busy:
            self._ledger.wait(waiter, monotonic() + placement.DEMAND_S)
            # Room may have come free while we were forwarding. The refusal must reach the home first.
            asyncio.get_running_loop().call_later(0.01, self.settle)
        return Reserved(refusal=refusal)

    def _check_fresh(self, demand: Demand) -> None:
        if not 0 <= demand.expires_at - self._node.host.now() <= 2 * WINDOW_S:
            raise Untrusted("the demand has expired, or the clock of its home or of this cluster is wrong")
        if demand.nonce in self._seen:
            raise Untrusted("the demand has been here before")
        self._seen[demand.nonce] = None
        if len(self._seen) > REMEMBERED_DEMANDS:
            self._seen.popitem(last=False)

    async def _forward(self, reserve: Reserve, demand: Demand) -> bytes | None:
        node, hops = self._node, min(reserve.hops, placement.MAX_HOPS)
        asked = (*reserve.asked[: placement.MAX_ASKED - 1], home_tag(node.me))
        candidates = [
            Candidate(cluster.principal, True, 0, cluster.liveness.rtt_ms)
            for cluster in (node.view.offering(demand.app) if hops else ())
            if cluster.liveness.state == "alive"
            and cluster.capacity
            and cluster.capacity.fits_now(demand.resources)
            and select(cluster.profile.apps, demand.app, demand.version)
            and home_tag(cluster.principal) not in asked
        ]
        if not candidates:
            return None
        peer = best(candidates, node.host.random)[0].cluster
        onward, name = Reserve(reserve.demand, hops - 1, asked), demand_name(demand.app, demand.resources)
        try:
            async with asyncio.timeout(HOLD_S):
                return (await node.call(peer, placement.RESERVE, onward, name)).reservation
        except (LidcError, TimeoutError):
            return None

    async def _released(self, asked: Asked[Reservation]) -> Nothing:
        self.release((asked.by, asked.body.nonce))
        return Nothing()
