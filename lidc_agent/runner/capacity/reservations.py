"""Answers a home that asks for room: reserves it, refuses with a reason, or forwards the demand to a peer."""

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.ads import JobAd
from lidc_agent.net.name import generic
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import (
    MAX_BATCH,
    Demand,
    Grant,
    Refusal,
    Reservation,
    Reserve,
    Reserved,
    Room,
    Slot,
    Slots,
    slot_nonce,
)
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.terms import ALLOWANCE, TERMS, Allowance, OfUser
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.capacity.demands import Demands
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential


class Reservations:
    def __init__(
        self, rpc: Rpc, demands: Demands, allocator: Allocator, credential: Credential, audit: Audit
    ) -> None:
        self._demands = demands
        self._allocator = allocator
        self._terms = allocator.terms
        self._credential = credential
        self._audit = audit
        rpc.serve(TERMS, self._terms.show)
        rpc.serve(ALLOWANCE, self._allowance)
        rpc.serve(placement.RESERVE, self._reserve)
        rpc.serve(placement.PROLONG, self._prolong)
        rpc.serve(placement.RELEASE, self._release)

    def redeem(self, home: Principal, room: Room, grant: Grant) -> Refusal | None:
        """Claim room for an attempt in place of its slot, which may have expired."""
        allocator = self._allocator
        slot = allocator.ledger.claims.get((home, grant.reservation))
        allocator.release_slot(home, grant.reservation, ran=False)
        refusal: Refusal | None
        if grant.instance and not allocator.has_issued(grant.reservation):
            refusal = Refusal("its reservation was lost, as when its agent restarts", busy=True)
        else:
            had_turn = slot is not None and room.nodes == slot.room.nodes and room.total.fits(slot.room.total)
            refusal = allocator.busy(home, room, had_turn)
        if refusal:
            allocator.add_to_wait_list(home, room, jobs=1)
        else:
            allocator.claim(grant.attempt, home.org, room)
        return refusal

    async def _allowance(self, asked: Asked[OfUser]) -> Allowance:
        limits = self._terms.limits(asked.by.org)
        return (
            self._allocator.ledger.allowance(asked.by.org, asked.body.user, limits) if limits else Allowance()
        )

    async def _reserve(self, asked: Asked[Reserve]) -> Reserved:
        allocator = self._allocator
        home, demand = self._demands.verify(asked.body)
        user = asked.body.user if asked.by == home else None
        allocator.catch_up()
        room, refusal = self._judge(home, demand, user or "")
        if refusal is None:
            return self._issue(home, demand, room, may_wait=asked.by == home)
        self._audit.refusal(home, f"room for {demand.app}: {refusal.reason}")
        if self._terms.limits(home.org) and (found := await self._demands.forward(asked.body, demand)):
            return Reserved(found)
        if asked.by != home:
            # The reason may reveal our terms for the home's org, which a forwarder must not learn.
            return Reserved(refusal=Refusal("it cannot take the job"))
        if refusal.busy:
            allocator.add_to_wait_list(home, room, demand.jobs)
        return Reserved(refusal=refusal)

    def _judge(self, home: Principal, demand: Demand, user: str) -> tuple[Room, Refusal | None]:
        request = Request(demand.app, needs=demand.needs, nodes=demand.nodes if demand.nodes > 1 else None)
        fit = self._terms.judge(JobAd(home, home, request, demand.resources, demand.runtime_s), whole=False)
        limit_s = demand.runtime_s or (None if isinstance(fit, Refusal) else fit.default_runtime_s)
        room = Room(
            demand.app.lower(),
            demand.resources,
            limit_s,
            demand.at_once,
            user,
            demand.framework,
            demand.nodes,
        )
        if isinstance(fit, Refusal):
            return room, fit
        if not self._terms.offers(demand.app, demand.version):
            return room, Refusal(f"it does not offer {Request(demand.app, demand.version).app_label}")
        return room, self._allocator.busy(home, room)

    def _issue(self, home: Principal, demand: Demand, room: Room, may_wait: bool) -> Reserved:
        """There is room for at least one of the demand's jobs.

        When an idle cluster appears, several orgs ask at about the same time. So an org that holds nothing here gets
        only half of what it could at first. The others have then had a round trip in which to ask.
        """
        allocator, wanted = self._allocator, min(demand.jobs, MAX_BATCH)
        gets_half = wanted > 1 and not allocator.ledger.holds_any(home.org)
        # The only way to learn how many slots there are is to claim them.
        tried = 2 * wanted if gets_half else wanted
        nonce, count, refusal = allocator.new_nonce(), 0, None
        while count < tried and not refusal:
            allocator.hold_slot(home, slot_nonce(nonce, count), room)
            count += 1
            refusal = allocator.busy(home, room) if count < max(tried, demand.jobs) else None
        if gets_half and count > 1:
            for index in range(count // 2, count):
                allocator.release_slot(home, slot_nonce(nonce, index), ran=False)
            count, refusal = count // 2, None
        if refusal and may_wait:
            allocator.add_to_wait_list(home, room, demand.jobs - count)
        reservation = Reservation(nonce, allocator.instance, count, demand.nonce)
        wire = signed.sign(self._credential, reservation, generic(demand.nonce.hex()), with_certs=False)
        return Reserved(wire, refusal if may_wait else None)

    async def _prolong(self, asked: Asked[Slot]) -> Nothing:
        claim = self._allocator.ledger.claims.get((asked.by, asked.body.nonce))
        if claim is None or monotonic() - claim.since > placement.LONGEST_HOLD_S:
            raise LidcError("the reservation has lapsed")
        self._allocator.prolong_slot(asked.by, asked.body.nonce)
        return Nothing()

    async def _release(self, asked: Asked[Slots]) -> Nothing:
        for slot in asked.body.slots:
            self._allocator.release_slot(asked.by, slot.nonce)
        return Nothing()
