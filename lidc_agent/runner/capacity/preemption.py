"""Decides which executors must give their slots back. No I/O and no clock.

A job frees its room by ending, but an executor never ends by itself. So when a demand has waited for a while, we
preempt the executors of a party that would afterwards still hold as much as the waiting party. Holdings are compared
by dominant share and weight. A party that holds nothing may also get another's last slot when it is its turn, but
then no task is interrupted.

Between orgs, the parties are the orgs. Within an org, each framework is a party, and the ordinary jobs are one more.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import Room
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner.capacity.fair_share import Arbiter
from lidc_agent.runner.capacity.ledger import Claim, Ledger, Limits

# How long a demand waits before anything is preempted for it.
PATIENCE_S = 5.0
# An executor keeps its slot for at least this long, and after a preemption its framework waits as long for a new one.
TENURE_S = 20.0
# How long a running task may go on, once its executor has been asked to close.
GRACE_S = 30.0


@dataclass(frozen=True)
class Victims:
    """The executors to preempt, so that `home` can have `room`."""

    home: Principal
    room: Room
    # For each executor, whether it is beyond its party's share. Only then may its task be interrupted.
    slots: dict[Hashable, bool]


class Preemption:
    def __init__(self, ledger: Ledger, arbiter: Arbiter, limits_of: Callable[[Org], Limits | None]) -> None:
        self._ledger = ledger
        self._arbiter = arbiter
        self._limits_of = limits_of
        self._resting: dict[tuple[Org, str], float] = {}

    def obstacle(self, org: Org, room: Room, now: float) -> str | None:
        resting = self._resting.get((org, room.framework), now) > now
        return "it is busy, and has just asked this framework for a slot back" if resting else None

    def due(self, executors: Mapping[Hashable, bool], now: float) -> Victims | None:
        """Whom to preempt for the demand whose turn it is. `executors` says whether each is running a task."""
        self._resting = {party: until for party, until in self._resting.items() if until > now}
        shares, claims = self._arbiter.shares, self._ledger.claims.values()

        def place(demand: tuple[Principal, Room, float]) -> tuple[object, ...]:
            party = demand[0].org, demand[1].framework
            held = _held(claim for claim in claims if (claim.org, claim.room.framework) == party)
            return shares.turn(party[0]), shares.dominant(held), demand[2]

        for home, room, since in sorted(self._arbiter.waiting(), key=place):
            if now - since >= PATIENCE_S and (taken := self._choose(home.org, room, executors, now)):
                return Victims(home, room, taken)
        return None

    def begin(self, due: Victims, now: float) -> None:
        for claim in filter(None, map(self._ledger.claims.get, due.slots)):
            self._rest(claim, now)
        self._arbiter.owe(due.home, due.room, now + 2 * GRACE_S)

    def _choose(
        self, org: Org, room: Room, executors: Mapping[Hashable, bool], now: float
    ) -> dict[Hashable, bool]:
        claims = dict(self._ledger.claims)
        limits = self._limits_of(org)
        taken: dict[Hashable, Claim] = {}
        if limits is None or room.at_once:
            return {}
        beyond: dict[Hashable, bool] = {}
        eligible = [key for key in executors if key in claims and now - claims[key].since >= TENURE_S]
        free = self._ledger.packing.closest(self._ledger.need(org, room))
        sizes = Counter((claim.org, claim.room.framework) for claim in claims.values())
        # Begin with the largest framework. Take an idle executor, or else the youngest, which has least in memory.
        eligible.sort(
            key=lambda key: (
                sizes[claims[key].org, claims[key].room.framework],
                not executors[key],
                claims[key].since,
            ),
            reverse=True,
        )
        for key in (*eligible, None):
            over_quota = self._ledger.over_quota(org, room, limits, list(taken.values()))
            if not over_quota and room.total.fits(free + _held(taken.values())):
                return beyond
            helps = key is not None and (not over_quota or claims[key].org == org)
            if helps and (owed := self._how_owed(org, room, claims[key], claims.values())):
                taken[key], beyond[key] = claims.pop(key), owed == "by share"
        return {}

    def _how_owed(
        self, org: Org, room: Room, slot: Claim, claims: Collection[Claim]
    ) -> Literal["by share", "in turn"] | None:
        def party(of: Org, held: Room) -> object:
            return of, held.framework if slot.org == org else ""

        def share(of: Org, resources: Resources) -> float:
            limits = self._limits_of(of)
            return self._arbiter.shares.dominant(resources) / (limits.share if limits else 1)

        waiter, holder = party(org, room), party(slot.org, slot.room)
        has, keeps = (_held(c for c in claims if party(c.org, c.room) == one) for one in (waiter, holder))
        if waiter == holder:
            return None
        if share(org, has + room.total) <= share(slot.org, keeps - slot.room.total):
            return "by share"
        turn = self._arbiter.shares.turn
        return "in turn" if not has.cpu and turn(org) <= turn(slot.org) else None

    def _rest(self, claim: Claim, now: float) -> None:
        self._resting[claim.org, claim.room.framework] = now + TENURE_S
        for home, room, _ in self._arbiter.waiting():
            if (home.org, room.framework) == (claim.org, claim.room.framework):
                self._arbiter.stop_waiting(home, (room,))


def _held(claims: Iterable[Claim]) -> Resources:
    return sum((claim.room.total for claim in claims), Resources())
