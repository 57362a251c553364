"""Answers compute Interests from homes: reserve, refuse with a reason, or forward to a better peer."""

import asyncio
import statistics
from collections import deque
from collections.abc import Callable, Container, Hashable
from contextlib import suppress

from msgspec.structs import replace

from lidc_agent.apps.catalog import select
from lidc_agent.backends.interface import Supply
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.recent import Recent
from lidc_agent.host.tasks import Tasks
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.preference import Candidate, best
from lidc_agent.net.name import generic
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import Demand, Grant, Refusal, Reservation, Reserve, Reserved, Room, Rooms
from lidc_agent.protocol.request import Request, demand_name, home_tag
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.capacity.fair_share import Arbiter
from lidc_agent.runner.capacity.ledger import Ledger
from lidc_agent.runner.capacity.preemption import Preemption
from lidc_agent.runner.capacity.terms import OfferedTerms
from lidc_agent.trust import signed
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

CALL_BACK_S = 2.0
REMEMBERED_DEMANDS = 65536
REMEMBERED_WAITS = 9


class Reservations:
    def __init__(
        self,
        node: Node,
        ledger: Ledger,
        offering: OfferedTerms,
        instance: int,
        disk_problem: Callable[[], str | None],
    ) -> None:
        self._disk_problem = disk_problem
        self.instance = instance
        self._node = node
        self._ledger = ledger
        self._offering = offering
        self._arbiter = Arbiter(ledger, offering.limits)
        self.preemption = Preemption(ledger, self._arbiter, offering.limits)
        self._tasks = Tasks()
        self._calls = 0
        self._waits_s: deque[float] = deque(maxlen=REMEMBERED_WAITS)
        self._expiries: dict[Hashable, asyncio.TimerHandle] = {}
        self._seen: Recent[bytes, None] = Recent(REMEMBERED_DEMANDS)
        # The reservations of this run of the agent that a grant may still name.
        self._issued: Recent[bytes, None] = Recent(REMEMBERED_DEMANDS)
        node.rpc.serve(placement.RESERVE, self._reserve)
        node.rpc.serve(placement.PROLONG, self._prolong)
        node.rpc.serve(placement.RELEASE, self._released)

    async def close(self) -> None:
        await self._tasks.close()
        for timer in self._expiries.values():
            timer.cancel()

    def waited(self, wait_s: float) -> None:
        """An attempt has left the cluster's own queue after this long."""
        self._waits_s.append(wait_s)
        self.settle()

    def resupply(self, supply: Supply, placed: Container[Hashable]) -> None:
        self._ledger.resupply(supply, placed)
        self._arbiter.shares.total = self._ledger.packing.size
        self.settle()

    def claim(self, key: Hashable, org: Org, room: Room) -> None:
        self._arbiter.claim(key, org, room, monotonic())

    def release(self, key: Hashable, ran: bool = False) -> None:
        # Or a stream of small reservations, none of them granted, would keep a large job out for ever.
        self._drop(key, ran or key in self._expiries)
        self.settle()

    def settle(self) -> None:
        """Announce what is free, and call back the home whose turn it is."""
        wait_s = round(statistics.median(self._waits_s or [0]))
        self._offering.announce(
            replace(self._ledger.packing.capacity(), queue_wait_s=wait_s), self._arbiter.shares.total
        )
        if call := self._arbiter.next_call(monotonic()):
            self._calls += 1
            self._tasks.start(self._call_back(*call, self._calls))

    def spend(self, reservation: bytes) -> None:
        """No grant that names it is taken from now on, also after a restart."""
        self._issued.pop(reservation, None)

    def take(self, home: Principal, room: Room, grant: Grant) -> Refusal | None:
        """Claim room for an attempt in place of its reservation, which may have lapsed."""
        reserved = self._ledger.claims.get((home, grant.reservation))
        self._drop((home, grant.reservation))
        if grant.instance and grant.reservation not in self._issued:
            refusal: Refusal | None = Refusal(
                "its reservation was lost, as when its agent restarts", busy=True
            )
        else:
            refusal = self._busy(
                home, room, reserved is not None and room.resources.fits(reserved.room.resources)
            )
        if refusal:
            self._wait(home, room)
        else:
            self.claim(grant.attempt, home.org, room)
        self.settle()
        return refusal

    async def is_wanted(self, home: Principal, room: Room) -> bool:
        """A demand stays listed for a while after its job has started or gone."""
        with suppress(LidcError):
            if (
                await self._node.rpc.call(home, placement.CALL_BACK, Rooms((), (room,)), (), CALL_BACK_S)
            ).room:
                return True
        self._arbiter.stop_waiting(home, (room,))
        self.settle()
        return False

    def would_refuse(self, home: Principal, room: Room) -> bool:
        """By the policy in force now."""
        job = JobAd(home, home, Request(room.app), room.resources, room.runtime_s)
        return isinstance(self._offering.judge(job, whole=False), Refusal)

    def _busy(self, home: Principal, room: Room, had_turn: bool = False) -> Refusal | None:
        limits = self._offering.limits(home.org)
        assert limits
        obstacle = (
            self._disk_problem()
            or self._ledger.over_quota(home.org, room, limits)
            or self.preemption.obstacle(home.org, room, monotonic())
            or self._ledger.no_room(room)
            or (None if had_turn else self._arbiter.obstacle(home, room, monotonic()))
        )
        return Refusal(obstacle, busy=True) if obstacle else None

    def _wait(self, home: Principal, room: Room) -> None:
        if not self.preemption.obstacle(home.org, room, monotonic()):
            self._arbiter.wait(home, room, monotonic(), monotonic() + placement.DEMAND_S)

    def _drop(self, key: Hashable, ran: bool = False) -> None:
        self._arbiter.release(key, monotonic(), ran)
        if timer := self._expiries.pop(key, None):
            timer.cancel()

    async def _call_back(self, home: Principal, rooms: Rooms, number: int) -> None:
        """The turn ends when the home asks for room, or here, if it wants none or does not come."""
        try:
            wanted = (await self._node.rpc.call(home, placement.CALL_BACK, rooms, (), CALL_BACK_S)).room
        except LidcError:
            wanted = None
        if wanted in rooms.now:
            await asyncio.sleep(CALL_BACK_S)
        if self._calls == number and self._arbiter.called:
            if wanted in rooms.later:
                self._arbiter.await_room(home, wanted)
            else:
                self._arbiter.stop_waiting(
                    home, (wanted,) if wanted in rooms.now else rooms.now + rooms.later
                )
            self._arbiter.pass_turn(home)
            self.settle()

    async def _reserve(self, asked: Asked[Reserve]) -> Reserved:
        node = self._node
        signer, demand = signed.verify(asked.body.demand, Demand, node.view.keyring, node.host.now())
        home = signer.principal
        self._check_fresh(demand)
        user = (asked.by == home and asked.body.user) or ""
        fit = self._offering.judge(
            JobAd(home, home, Request(demand.app, needs=demand.needs), demand.resources, demand.runtime_s),
            whole=False,
        )
        limit_s = demand.runtime_s or (None if isinstance(fit, Refusal) else fit.max_runtime_s)
        room = Room(demand.app.lower(), demand.resources, limit_s, demand.at_once, user, demand.framework)
        if isinstance(fit, Refusal):
            refusal: Refusal | None = fit
        elif not select(node.profile.apps, demand.app, demand.version):
            refusal = Refusal(f"it does not offer {Request(demand.app, demand.version).app_label}")
        elif not (refusal := self._busy(home, room)):
            key = home, demand.nonce
            self.claim(key, home.org, room)
            self._hold(key)
            self._issued[demand.nonce] = None
        self._arbiter.pass_turn(home)
        if refusal is None:
            if calls_back := self._arbiter.waits(home, room):
                self._wait(home, room)
            self.settle()
            wire = signed.sign(
                node.credential,
                Reservation(demand.nonce, self.instance),
                generic(demand.nonce.hex()),
                with_certs=False,
            )
            return Reserved(wire, calls_back=calls_back)
        node.audit.refusal(home, f"room for {demand.app}: {refusal.reason}")
        self.settle()
        if self._offering.limits(home.org) and (found := await self._forward(asked.body, demand)):
            return Reserved(found)
        if asked.by != home:
            return Reserved(refusal=Refusal("it cannot take the job"))  # Our terms are for that org's ears.
        if refusal.busy:
            self._wait(home, room)
            self.settle()
        return Reserved(refusal=refusal)

    def _check_fresh(self, demand: Demand) -> None:
        if not 0 <= demand.expires_at - self._node.host.now() <= 2 * WINDOW_S:
            raise Untrusted("the demand has expired, or the clock of its home or of this cluster is wrong")
        if demand.nonce in self._seen:
            raise Untrusted("the demand has been here before")
        self._seen[demand.nonce] = None

    async def _forward(self, reserve: Reserve, demand: Demand) -> bytes | None:
        node, hops = self._node, min(reserve.hops, placement.MAX_HOPS)
        asked = (*reserve.asked[: placement.MAX_ASKED - 1], home_tag(node.me))
        candidates = [
            Candidate(cluster.principal, True, 0, node.view.rtt_ms(cluster))
            for cluster in (node.view.offering(demand.app) if hops else ())
            if cluster.liveness.state == "alive"
            and cluster.capacity
            and cluster.capacity.fits_now(demand.resources)
            and select(cluster.profile.apps, demand.app, demand.version)
            and set(demand.needs) <= set(cluster.profile.features)
            and home_tag(cluster.principal) not in asked
        ]
        if not candidates:
            return None
        peer = best(candidates, node.host.random)[0].cluster
        onward, name = Reserve(reserve.demand, hops - 1, asked), demand_name(demand.app, demand.resources)
        try:
            async with asyncio.timeout(HOLD_S):
                return (await node.rpc.call(peer, placement.RESERVE, onward, name)).reservation
        except (LidcError, TimeoutError):
            return None

    def _hold(self, key: Hashable) -> None:
        self._expiries[key] = asyncio.get_running_loop().call_later(
            placement.RESERVATION_S, self.release, key
        )

    async def _prolong(self, asked: Asked[Reservation]) -> Nothing:
        claim = self._ledger.claims.get(key := (asked.by, asked.body.nonce))
        if claim is None or monotonic() - claim.since > placement.LONGEST_HOLD_S:
            raise LidcError("the reservation has lapsed")
        self._expiries[key].cancel()
        self._hold(key)
        return Nothing()

    async def _released(self, asked: Asked[Reservation]) -> Nothing:
        self.release((asked.by, asked.body.nonce))
        return Nothing()
