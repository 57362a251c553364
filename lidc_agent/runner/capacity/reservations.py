"""Answers a home that asks for room: reserves it, refuses with a reason, or forwards the demand to a peer."""

import asyncio

from cachetools import FIFOCache

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.ads import JobAd
from lidc_agent.net.name import generic
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Demand, Grant, Refusal, Reservation, Reserve, Reserved, Room
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.terms import TERMS
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.capacity.demands import REMEMBERED_DEMANDS, Demands
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential

# A home, and the nonce of its demand.
_Key = tuple[Principal, bytes]


class Reservations:
    def __init__(
        self,
        rpc: Rpc,
        demands: Demands,
        allocator: Allocator,
        credential: Credential,
        audit: Audit,
        instance: int,
    ) -> None:
        """`instance` identifies this runner's database. A grant copies it from its reservation."""
        self.instance = instance
        self._demands = demands
        self._allocator = allocator
        self._terms = allocator.terms
        self._credential = credential
        self._audit = audit
        self._expiries: dict[_Key, asyncio.TimerHandle] = {}
        # The reservations that a grant may still name. A restart forgets them.
        self._issued: FIFOCache[bytes, None] = FIFOCache(REMEMBERED_DEMANDS)
        rpc.serve(TERMS, self._terms.show)
        rpc.serve(placement.RESERVE, self._reserve)
        rpc.serve(placement.PROLONG, self._prolong)
        rpc.serve(placement.RELEASE, self._release)

    async def close(self) -> None:
        for timer in self._expiries.values():
            timer.cancel()

    def release(self, home: Principal, nonce: bytes) -> None:
        self._cancel_expiry((home, nonce))
        # It counts as having run. Otherwise small reservations that are never granted could keep a large job out.
        self._allocator.release((home, nonce), ran=True)

    def void(self, nonce: bytes) -> None:
        """From now on no grant that names this reservation is accepted, even after a restart."""
        self._issued.pop(nonce, None)

    def redeem(self, home: Principal, room: Room, grant: Grant) -> Refusal | None:
        """Claim room for an attempt in place of its reservation, which may have expired."""
        allocator, key = self._allocator, (home, grant.reservation)
        reserved = allocator.ledger.claims.get(key)
        allocator.arbiter.release(key, monotonic(), ran=False)
        self._cancel_expiry(key)
        refusal: Refusal | None
        if grant.instance and grant.reservation not in self._issued:
            refusal = Refusal("its reservation was lost, as when its agent restarts", busy=True)
        else:
            had_turn = reserved is not None and room.resources.fits(reserved.room.resources)
            refusal = allocator.busy(home, room, had_turn)
        if refusal:
            allocator.add_to_wait_list(home, room)
        else:
            allocator.claim(grant.attempt, home.org, room)
        allocator.offer_room()
        return refusal

    async def _reserve(self, asked: Asked[Reserve]) -> Reserved:
        allocator = self._allocator
        home, demand = self._demands.verify(asked.body)
        user = asked.body.user if asked.by == home else None
        room, refusal = self._judge(home, demand, user or "")
        if refusal is None:
            return self._issue(home, demand.nonce, room)
        allocator.arbiter.pass_turn(home)
        self._audit.refusal(home, f"room for {demand.app}: {refusal.reason}")
        allocator.offer_room()
        if self._terms.limits(home.org) and (found := await self._demands.forward(asked.body, demand)):
            return Reserved(found)
        if asked.by != home:
            # The reason may reveal our terms for the home's org, which a forwarder must not learn.
            return Reserved(refusal=Refusal("it cannot take the job"))
        if refusal.busy:
            allocator.add_to_wait_list(home, room)
            allocator.offer_room()
        return Reserved(refusal=refusal)

    def _judge(self, home: Principal, demand: Demand, user: str) -> tuple[Room, Refusal | None]:
        job = JobAd(home, home, Request(demand.app, needs=demand.needs), demand.resources, demand.runtime_s)
        fit = self._terms.judge(job, whole=False)
        limit_s = demand.runtime_s or (None if isinstance(fit, Refusal) else fit.max_runtime_s)
        room = Room(demand.app.lower(), demand.resources, limit_s, demand.at_once, user, demand.framework)
        if isinstance(fit, Refusal):
            return room, fit
        if not self._terms.offers(demand.app, demand.version):
            return room, Refusal(f"it does not offer {Request(demand.app, demand.version).app_label}")
        return room, self._allocator.busy(home, room)

    def _issue(self, home: Principal, nonce: bytes, room: Room) -> Reserved:
        allocator = self._allocator
        allocator.claim((home, nonce), home.org, room)
        self._set_expiry((home, nonce))
        self._issued[nonce] = None
        allocator.arbiter.pass_turn(home)
        # A home that was on the wait list probably has more such jobs, so it stays there.
        calls_back = allocator.arbiter.waits(home, room)
        if calls_back:
            allocator.add_to_wait_list(home, room)
        allocator.offer_room()
        reservation = Reservation(nonce, self.instance)
        wire = signed.sign(self._credential, reservation, generic(nonce.hex()), with_certs=False)
        return Reserved(wire, calls_back=calls_back)

    async def _prolong(self, asked: Asked[Reservation]) -> Nothing:
        key = asked.by, asked.body.nonce
        claim = self._allocator.ledger.claims.get(key)
        if claim is None or monotonic() - claim.since > placement.LONGEST_HOLD_S:
            raise LidcError("the reservation has lapsed")
        self._set_expiry(key)
        return Nothing()

    async def _release(self, asked: Asked[Reservation]) -> Nothing:
        self.release(asked.by, asked.body.nonce)
        return Nothing()

    def _set_expiry(self, key: _Key) -> None:
        self._cancel_expiry(key)
        loop = asyncio.get_running_loop()
        self._expiries[key] = loop.call_later(placement.RESERVATION_S, self.release, *key)

    def _cancel_expiry(self, key: _Key) -> None:
        if timer := self._expiries.pop(key, None):
            timer.cancel()
