"""Hands out this cluster's room, to reservations and attempts alike.

`ledger`, `fair_share` and `preemption` make the decisions. This is their driver: it reads the clock, announces what
is free, and calls back the home whose turn it is.
"""

import asyncio
import statistics
from collections import deque
from collections.abc import Callable, Container, Hashable
from contextlib import suppress

from msgspec.structs import replace

from lidc_agent.backends.interface import Supply
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import Refusal, Room, Rooms
from lidc_agent.runner.capacity.fair_share import Arbiter
from lidc_agent.runner.capacity.ledger import Ledger
from lidc_agent.runner.capacity.preemption import Preemption
from lidc_agent.runner.capacity.terms import OfferedTerms

# How long a home has to answer a call back, and then again to ask for its reservation.
CALL_BACK_S = 2.0
REMEMBERED_WAITS = 9


class Allocator:
    def __init__(
        self, rpc: Rpc, ledger: Ledger, terms: OfferedTerms, disk_problem: Callable[[], str | None]
    ) -> None:
        self.ledger = ledger
        self.terms = terms
        self.arbiter = Arbiter(ledger, terms.limits)
        self.preemption = Preemption(ledger, self.arbiter, terms.limits)
        self._rpc = rpc
        self._disk_problem = disk_problem
        self._tasks = Tasks()
        self._calls = 0
        self._queue_waits_s: deque[float] = deque(maxlen=REMEMBERED_WAITS)

    async def close(self) -> None:
        await self._tasks.close()

    def note_queue_wait(self, wait_s: float) -> None:
        """An attempt has started after this long in the cluster's own queue."""
        self._queue_waits_s.append(wait_s)
        self.offer_room()

    def resupply(self, supply: Supply, placed: Container[Hashable]) -> None:
        self.ledger.resupply(supply, placed)
        self.arbiter.resize()
        self.offer_room()

    def claim(self, key: Hashable, org: Org, room: Room) -> None:
        self.arbiter.claim(key, org, room, monotonic())

    def release(self, key: Hashable, ran: bool) -> None:
        """With `ran`, the claim counts as having overtaken the demands that waited meanwhile."""
        self.arbiter.release(key, monotonic(), ran)
        self.offer_room()

    def offer_room(self) -> None:
        """Announce what is free, and call back the home whose turn it is."""
        wait_s = round(statistics.median(self._queue_waits_s or [0]))
        capacity = replace(self.ledger.packing.capacity(), queue_wait_s=wait_s)
        self.terms.announce(capacity, self.arbiter.shares.total)
        if call := self.arbiter.next_call(monotonic()):
            self._calls += 1
            self._tasks.start(self._call_back(*call, self._calls))

    def busy(self, home: Principal, room: Room, had_turn: bool = False) -> Refusal | None:
        """Why the home cannot have that room now. Its org must be one whose jobs we accept."""
        limits = self.terms.limits(home.org)
        assert limits
        obstacle = (
            self._disk_problem()
            or self.ledger.over_quota(home.org, room, limits)
            or self.preemption.obstacle(home.org, room, monotonic())
            or self.ledger.no_room(room)
            or (None if had_turn else self.arbiter.obstacle(home, room, monotonic()))
        )
        return Refusal(obstacle, busy=True) if obstacle else None

    def add_to_wait_list(self, home: Principal, room: Room) -> None:
        if not self.preemption.obstacle(home.org, room, monotonic()):
            self.arbiter.wait(home, room, monotonic(), monotonic() + placement.DEMAND_S)

    async def is_wanted(self, home: Principal, room: Room) -> bool:
        """Ask the home, since a demand stays on the wait list for a while after its job has started or gone."""
        with suppress(LidcError):
            if await self._ask(home, Rooms((), (room,))):
                return True
        self.arbiter.stop_waiting(home, (room,))
        self.offer_room()
        return False

    async def _ask(self, home: Principal, rooms: Rooms) -> Room | None:
        return (await self._rpc.call(home, placement.CALL_BACK, rooms, (), CALL_BACK_S)).room

    async def _call_back(self, home: Principal, rooms: Rooms, number: int) -> None:
        """A turn usually ends when the home asks for a reservation. It ends here if the home does not."""
        try:
            wanted = await self._ask(home, rooms)
        except LidcError:
            wanted = None
        if wanted in rooms.now:
            await asyncio.sleep(CALL_BACK_S)
        if self._calls == number and self.arbiter.called:
            if wanted in rooms.later:
                self.arbiter.await_room(home, wanted)
            else:
                self.arbiter.stop_waiting(home, (wanted,) if wanted in rooms.now else rooms.now + rooms.later)
            self.arbiter.pass_turn(home)
            self.offer_room()
