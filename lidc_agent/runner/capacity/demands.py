"""Checks the signed demand in a request for a reservation, and forwards one that we cannot serve to a peer."""

import asyncio

from cachetools import FIFOCache

from lidc_agent.apps.catalog import select
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.matching.preference import Candidate, best
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Demand, Reserve
from lidc_agent.protocol.request import demand_name, home_tag
from lidc_agent.trust import signed
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

REMEMBERED_DEMANDS = 65536


class Demands:
    def __init__(self, rpc: Rpc, view: View, host: Host) -> None:
        self._rpc = rpc
        self._view = view
        self._host = host
        self._seen: FIFOCache[bytes, None] = FIFOCache(REMEMBERED_DEMANDS)

    def verify(self, reserve: Reserve) -> tuple[Principal, Demand]:
        """Return the home that signed the demand, and the demand. Raises if it is forged, old or replayed."""
        signer, demand = signed.verify(reserve.demand, Demand, self._view.keyring, self._host.now())
        if not 0 <= demand.expires_at - self._host.now() <= 2 * WINDOW_S:
            raise Untrusted("the demand has expired, or the clock of its home or of this cluster is wrong")
        if demand.nonce in self._seen:
            raise Untrusted("the demand has been here before")
        self._seen[demand.nonce] = None
        return signer.principal, demand

    async def forward(self, reserve: Reserve, demand: Demand) -> bytes | None:
        """Ask the best peer that seems to have room. Returns its signed reservation, if it gives one."""
        view, hops = self._view, min(reserve.hops, placement.MAX_HOPS)
        asked = (*reserve.asked[: placement.MAX_ASKED - 1], home_tag(view.me))
        candidates = [
            Candidate(cluster.principal, True, 0, view.rtt_ms(cluster))
            for cluster in (view.offering(demand.app) if hops else ())
            if cluster.liveness.state == "alive"
            and cluster.capacity
            and cluster.capacity.fits_now(demand.resources)
            and select(cluster.profile.apps, demand.app, demand.version)
            and set(demand.needs) <= set(cluster.profile.features)
            and home_tag(cluster.principal) not in asked
        ]
        if not candidates:
            return None
        peer = best(candidates, self._host.random)[0].cluster
        onward, name = Reserve(reserve.demand, hops - 1, asked), demand_name(demand.app, demand.resources)
        try:
            async with asyncio.timeout(HOLD_S):
                return (await self._rpc.call(peer, placement.RESERVE, onward, name)).reservation
        except (LidcError, TimeoutError):
            return None
