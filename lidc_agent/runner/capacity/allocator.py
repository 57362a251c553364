"""Hands out this cluster's room, to reserved slots and attempts alike.

`ledger`, `fair_share` and `preemption` make the decisions. This is their driver: it reads the clock, announces what
is free, and offers freed room to the homes on the wait list.

Room is given out one slot at a time, each to the home whose turn it then is. So fair share is the same however many
slots come free at once. Each home then hears of all its slots in one call, and several homes are called at once.
"""

import asyncio
import math
import statistics
from collections import deque
from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from dataclasses import dataclass

from cachetools import FIFOCache
from msgspec.structs import replace

from lidc_agent.backends.interface import Supply
from lidc_agent.errors import LidcError
from lidc_agent.host.batcher import OVERLAP_AFTER_S
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import MAX_BATCH, CallBack, Refusal, Reservation, Room, Wanted, slot_nonce
from lidc_agent.runner.capacity.fair_share import Arbiter, Turn
from lidc_agent.runner.capacity.ledger import Ledger
from lidc_agent.runner.capacity.preemption import Preemption
from lidc_agent.runner.capacity.terms import OfferedTerms

# How long a home has to answer a call back.
CALL_BACK_S = 2.0
REMEMBERED_WAITS, REMEMBERED_SLOTS = 9, 65536


@dataclass
class _Offer:
    first_turn: Turn
    nonce: bytes
    count: int = 0


class Allocator:
    def __init__(
        self,
        rpc: Rpc,
        ledger: Ledger,
        terms: OfferedTerms,
        disk_problem: Callable[[], str | None],
        host: Host,
        instance: int,
    ) -> None:
        # Identifies this runner's database. A grant copies it from its reservation.
        self.instance = instance
        self.ledger = ledger
        self.terms = terms
        self.arbiter = Arbiter(ledger, terms.limits)
        self.preemption = Preemption(ledger, self.arbiter, terms.limits)
        self._rpc = rpc
        self._disk_problem = disk_problem
        self._host = host
        self._tasks = Tasks()
        self._due: asyncio.Handle | None = None
        self._offered_at = -math.inf
        self._queue_waits_s: deque[float] = deque(maxlen=REMEMBERED_WAITS)
        self._expiries: dict[tuple[Principal, bytes], asyncio.TimerHandle] = {}
        # The slots that a grant may still name. A restart forgets them.
        self._issued: FIFOCache[bytes, None] = FIFOCache(REMEMBERED_SLOTS)

    async def close(self) -> None:
        await self._tasks.close()
        for handle in filter(None, (self._due, *self._expiries.values())):
            handle.cancel()

    def note_queue_wait(self, wait_s: float) -> None:
        """An attempt has started after this long in the cluster's own queue."""
        self._queue_waits_s.append(wait_s)
        self.offer_room()

    def resupply(self, supply: Supply, placed: Container[Hashable]) -> None:
        self.terms.resupply(supply.limits)
        self.ledger.resupply(supply, placed)
        self.arbiter.resize()
        self.offer_room()
        self.catch_up()

    def claim(self, key: Hashable, org: Org, room: Room) -> None:
        self.arbiter.claim(key, org, room, monotonic())
        self.offer_room()

    def release(self, key: Hashable, ran: bool) -> None:
        """With `ran`, the claim counts as having overtaken the demands that waited meanwhile."""
        self.arbiter.release(key, monotonic(), ran)
        self.offer_room()

    def new_nonce(self) -> bytes:
        return self._host.secret(16)

    def hold_slot(self, home: Principal, nonce: bytes, room: Room) -> None:
        self.claim((home, nonce), home.org, room)
        self._issued[nonce] = None
        self.prolong_slot(home, nonce)

    def prolong_slot(self, home: Principal, nonce: bytes) -> None:
        if timer := self._expiries.get((home, nonce)):
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._expiries[home, nonce] = loop.call_later(placement.RESERVATION_S, self.release_slot, home, nonce)

    def release_slot(self, home: Principal, nonce: bytes, ran: bool = True) -> None:
        """By default it counts as having run. Otherwise small slots that are never used could keep a large job out."""
        if timer := self._expiries.pop((home, nonce), None):
            timer.cancel()
            self.release((home, nonce), ran)

    def void_slot(self, nonce: bytes) -> None:
        """From now on no grant that names this slot is accepted, even after a restart."""
        self._issued.pop(nonce, None)

    def has_issued(self, nonce: bytes) -> bool:
        return nonce in self._issued

    def offer_room(self) -> None:
        """Soon, and once for all changes until then: give free room to the wait list, and announce what is left.

        While the grants for slots that we have just offered are about to come, this waits for them. Slots that come
        free meanwhile are then offered together.
        """
        loop = asyncio.get_running_loop()
        is_expecting_grants = bool(self._expiries) and monotonic() < self._offered_at + OVERLAP_AFTER_S
        if is_expecting_grants:
            self._due = self._due or loop.call_at(self._offered_at + OVERLAP_AFTER_S, self.catch_up)
        elif self._due is None or isinstance(self._due, asyncio.TimerHandle):
            if self._due:
                self._due.cancel()
            self._due = loop.call_soon(self.catch_up)

    def catch_up(self) -> None:
        """Do now what `offer_room` has left due. The wait list must have had its turn before anyone else is served."""
        if self._due is None:
            return
        try:
            self._offer_slots()
            wait_s = round(statistics.median(self._queue_waits_s or [0]))
            capacity = replace(self.ledger.packing.capacity(), queue_wait_s=wait_s)
            self.terms.announce(capacity, self.arbiter.shares.total)
        finally:
            self._due.cancel()
            self._due = None

    def busy(self, home: Principal, room: Room, had_turn: bool = False) -> Refusal | None:
        """Why the home cannot have that room now. Its org must be one whose jobs we accept."""
        limits = self.terms.limits(home.org)
        assert limits
        obstacle = (
            self._disk_problem()
            or self.ledger.over_quota(home.org, room, limits)
            or self.preemption.obstacle(home.org, room, monotonic())
            or self.ledger.no_room(home.org, room)
            or (None if had_turn else self.arbiter.obstacle(home, room, monotonic()))
        )
        if not obstacle:
            return None
        return Refusal(
            obstacle, busy=True, over_quota=obstacle == self.ledger.used_quota(home.org, room, limits)
        )

    def add_to_wait_list(self, home: Principal, room: Room, jobs: int) -> None:
        if not self.preemption.obstacle(home.org, room, monotonic()):
            self.arbiter.wait(home, room, jobs, monotonic(), monotonic() + placement.DEMAND_S)
            self.offer_room()

    async def is_wanted(self, home: Principal, room: Room) -> bool:
        """Ask the home, since a demand stays on the wait list for a while after its job has started or gone."""
        with suppress(LidcError):
            if (await self._rpc.call(home, placement.CALL_BACK, CallBack((), (room,)), (), CALL_BACK_S)).next:
                return True
        self.arbiter.stop_waiting(home, (room,))
        self.offer_room()
        return False

    def _offer_slots(self) -> None:
        offers: dict[tuple[Principal, Room], _Offer] = {}
        while (turn := self.arbiter.next_turn(monotonic())) and not self._disk_problem():
            key = turn.home, turn.room
            if key not in offers or offers[key].count == MAX_BATCH:
                offers[key] = _Offer(turn, self.new_nonce())
                self._offered_at = monotonic()
                self._tasks.start(self._call_back(offers[key]))
            self.arbiter.take_turn(turn)
            self.hold_slot(turn.home, slot_nonce(offers[key].nonce, offers[key].count), turn.room)
            offers[key].count += 1

    async def _call_back(self, offer: _Offer) -> None:
        turn, reservation = offer.first_turn, Reservation(offer.nonce, self.instance, offer.count)
        call, asked_at = CallBack(turn.fitting, turn.later, turn.room, reservation), self.arbiter.mark()
        try:
            wanted = await self._rpc.call(turn.home, placement.CALL_BACK, call, (), CALL_BACK_S)
        except LidcError:
            wanted = Wanted()
        for slot in reservation.slots()[wanted.slots :]:
            self.release_slot(turn.home, slot.nonce, ran=False)
        self.arbiter.answered(turn, wanted, offer.count, asked_at, monotonic() + placement.DEMAND_S)
        self.offer_room()
