"""The fair-share arbiter: decides which home gets free room next. No I/O and no clock.

A home that was refused because the cluster is busy goes on a wait list. When room comes free, the arbiter picks an
org by fair share, and that org's homes in rotation. That home gets one slot, and chooses among its jobs.

If the job whose turn it is does not fit, smaller jobs are backfilled. That could starve it, so once a backfilled job
has begun and ended, free room is kept for the large one. This is done only while the large job would fit after the
end of jobs about as short as the backfilled ones. So one that waits for a week-long job blocks nobody meanwhile.
Quota is kept for a large job in the same way, from the other jobs that count against that quota.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from lidc_agent.matching.shares import Shares
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import MAX_ROOMS, Room, Wanted
from lidc_agent.runner.capacity.ledger import Claim, Ledger, Limits

MAX_DEMANDS_PER_ORG = 1024
# A declined turn is followed by another at once. So a home that declines more in a row leaves the wait list.
MOST_TURNS_DECLINED = 16
# After this many, it is offered one slot at a time. Two offers could each hold part of the room that it wants.
CAREFUL_AFTER_DECLINED = 2


@dataclass(eq=False)
class _Waiter:
    home: Principal
    room: Room
    since: float
    until: float
    # How many jobs wait, besides those for which slots have been offered.
    jobs: int
    # The arbiter's `mark` when the home last asked for this itself.
    asked_at: int
    # The longest attempt that has begun and ended while this waited.
    overtaken_s: float = 0.0
    # If room was kept for it and that did not help, none is kept for it again before this time.
    rests_until: float = 0.0


class Turn(NamedTuple):
    """The next slot is this home's."""

    home: Principal
    # The demand that the home is likeliest to choose.
    room: Room
    # All its demands that fit now, and those for which room would be saved up.
    fitting: tuple[Room, ...]
    later: tuple[Room, ...]


class Arbiter:
    def __init__(self, ledger: Ledger, limits_of: Callable[[Org], Limits | None]) -> None:
        self.shares: Shares[Org] = Shares()
        # Rises with every call, and so tells which of two things happened first.
        self.mark = count().__next__
        # By home: the demand that it said it would choose next.
        self._next_choices: dict[Principal, Room] = {}
        # By home: how many turns it has declined since it last took a slot, and the `mark` of the last of them.
        self._declined: dict[Principal, tuple[int, int]] = {}
        self._unanswered_slots: Counter[Principal] = Counter()
        self._ledger = ledger
        self._limits_of = limits_of
        # The wait list. The home that has gone longest without a turn is first.
        self._demands: dict[Principal, dict[Room, _Waiter]] = {}
        # The large job for which free room is being kept.
        self._awaited: _Waiter | None = None
        self._quota_kept_for: list[_Waiter] = []
        # The demand for which executors are being preempted, and until when their room is kept for it.
        self._owed: tuple[Principal, Room, float] | None = None

    def resize(self) -> None:
        """Call this when the size of the cluster may have changed."""
        self.shares.total = self._ledger.packing.size

    def claim(self, key: Hashable, org: Org, room: Room, now: float) -> None:
        self._ledger.claim(key, Claim(org, room, now))
        if self._owed and (self._owed[0].org, self._owed[1]) == (org, room):
            self._owed = None
        limits = self._limits_of(org)
        self.shares.hold(key, org, room.total, now, limits.share if limits else 1)

    def release(self, key: Hashable, now: float, ran: bool) -> None:
        claim = self._ledger.release(key)
        self.shares.release(key, now)
        if not (claim and ran):
            return
        for demands in self._demands.values():
            for demand in demands.values():
                if claim.since >= demand.since:
                    demand.overtaken_s = max(demand.overtaken_s, now - claim.since)

    def waits(self, home: Principal, room: Room) -> bool:
        return room in self._demands.get(home, ())

    def wait(self, home: Principal, room: Room, jobs: int, now: float, until: float) -> None:
        if demand := self._demands.get(home, {}).get(room):
            demand.until, demand.jobs, demand.asked_at = until, max(jobs, demand.jobs), self.mark()
            return
        listed = sum(len(rooms) for other, rooms in self._demands.items() if other.org == home.org)
        if listed < MAX_DEMANDS_PER_ORG:
            self._demands.setdefault(home, {})[room] = _Waiter(home, room, now, until, jobs, self.mark())

    def waiting(self) -> list[tuple[Principal, Room, float]]:
        """Each demand, with when it was first made."""
        return [(d.home, d.room, d.since) for demands in self._demands.values() for d in demands.values()]

    def owe(self, home: Principal, room: Room, until: float) -> None:
        self._owed = home, room, until

    def stop_waiting(self, home: Principal, rooms: tuple[Room, ...]) -> None:
        for room in rooms:
            self._demands.get(home, {}).pop(room, None)

    def await_room(self, home: Principal, room: Room) -> None:
        demand = self._demands.get(home, {}).get(room)
        if demand and self._is_over_quota(home.org, room):
            self._quota_kept_for.append(demand)
        else:
            self._awaited = demand

    def take_turn(self, turn: Turn) -> None:
        self._demands[turn.home][turn.room].jobs -= 1
        self._unanswered_slots[turn.home] += 1
        self._demands[turn.home] = self._demands.pop(turn.home)

    def answered(self, turn: Turn, wanted: Wanted, offered: int, asked_at: int, until: float) -> None:
        """The home has answered a call back. `asked_at` is the `mark` of that call."""
        home, demands = turn.home, self._demands.get(turn.home, {})
        self._unanswered_slots -= Counter({home: offered})
        declined, declined_at = self._declined.pop(home, (0, -1))
        if asked_at > declined_at:  # Calls that were under way together count as one turn.
            declined, declined_at = declined + 1, self.mark()
        # A home that neither takes a slot nor names another demand would be called again at once, for ever.
        names_another = wanted.next not in (None, turn.room) and declined <= MOST_TURNS_DECLINED
        is_serious = wanted.slots > 0 or names_another
        if demands and names_another and not wanted.slots:
            self._declined[home] = declined, declined_at
        waiting = dict(zip((*turn.fitting, *turn.later), wanted.waiting, strict=False)) if is_serious else {}
        for room in (*turn.fitting, *turn.later):
            if demand := demands.get(room):
                if waiting.get(room):
                    demand.jobs, demand.until = waiting[room], until
                elif demand.asked_at < asked_at:  # Otherwise the answer was overtaken by a new demand.
                    del demands[room]
        if wanted.next in demands:
            self._next_choices[home] = wanted.next
            if wanted.next in turn.later and wanted.slots < offered:
                self.await_room(home, wanted.next)

    def obstacle(self, home: Principal, room: Room, now: float) -> str | None:
        """Why the home may not have that room, although it is free."""
        if self._is_kept_back(home, room):
            return "it is busy, and keeps its free room for a larger job whose turn it is"
        others = (
            d
            for demands in self._demands.values()
            for d in demands.values()
            if (d.home, d.room) != (home, room)
        )
        contested = any(
            self._is_worth_awaiting(demand, now)
            or self._deserves_quota(demand, home, [room], now)
            or (self._must_answer_first(demand.home) and self._fits(demand))
            for demand in others
        )
        return "it is busy, and others wait for their turn" if contested else None

    def next_turn(self, now: float) -> Turn | None:
        """The caller claims the slot, and calls `take_turn`."""
        contending = self._contending(now)
        if self._owed and (now > self._owed[2] or not self.waits(*self._owed[:2])):
            self._owed = None
        self._review_kept_quotas(now)
        if awaited := self._awaited:
            listed = awaited in contending.get(awaited.home, ())
            if listed and not self._ledger.no_room(awaited.home.org, awaited.room):
                if self._must_answer_first(awaited.home):
                    return None
                self._awaited = None
                if self._fits(awaited):
                    return self._turn(awaited.home, contending[awaited.home], now, awaited.room)
            elif not (listed and self._is_worth_awaiting(awaited, now)):
                awaited.rests_until = now + (now - awaited.since)
                self._awaited = None
        passed: list[_Waiter] = []
        for home in sorted(contending, key=lambda home: self.shares.turn(home.org)):
            self._keep_quota_for_earlier_homes(home, contending[home], now)
            if self._awaited is None and any(map(self._fits, contending[home])):
                self._awaited = next(
                    (demand for demand in passed if self._is_worth_awaiting(demand, now)), None
                )
            if any(map(self._fits, contending[home])):
                return None if self._must_answer_first(home) else self._turn(home, contending[home], now)
            passed += contending[home]
        return None

    def _contending(self, now: float) -> dict[Principal, list[_Waiter]]:
        """Drop expired demands, and return those that their quotas allow."""
        contending, weights = {}, {}
        for home, demands in list(self._demands.items()):
            limits = self._limits_of(home.org)
            self.stop_waiting(
                home, tuple(room for room, d in demands.items() if limits is None or d.until < now)
            )
            if limits is None or not demands:
                del self._demands[home]
                self._next_choices.pop(home, None)
                self._declined.pop(home, None)
            elif found := [
                d for d in demands.values() if not self._ledger.over_quota(home.org, d.room, limits)
            ]:
                contending[home] = found
                weights[home.org] = limits.share
        self.shares.contend(weights, now)
        return contending

    def _turn(
        self, home: Principal, demands: list[_Waiter], now: float, saved_for: Room | None = None
    ) -> Turn:
        later = [] if self._awaited else [d.room for d in demands if self._is_worth_awaiting(d, now)]
        fitting = [d.room for d in demands if self._fits(d)]
        later += [d.room for d in self._demands[home].values() if self._deserves_quota(d, home, fitting, now)]
        kept_for = [d.room for d in self._quota_kept_for if d.home == home and d.room in fitting]
        self._quota_kept_for = [d for d in self._quota_kept_for if d.home != home or d.room not in fitting]
        named = self._next_choices.get(home)
        # A home that has just declined our guess would decline it again, even if room was kept for that.
        guesses = (named if home in self._declined else None, saved_for, *kept_for, named, fitting[0])
        room = next(guess for guess in guesses if guess and guess in fitting)
        fitting.sort(key=lambda other: other != room)
        return Turn(home, room, tuple(fitting[:MAX_ROOMS]), tuple(later[:MAX_ROOMS]))

    def _must_answer_first(self, home: Principal) -> bool:
        """Whether it gets one slot at a time, and has yet to answer. Other homes wait, or they would take its share."""
        declined, _ = self._declined.get(home, (0, 0))
        return declined >= CAREFUL_AFTER_DECLINED and self._unanswered_slots[home] > 0

    def _fits(self, demand: _Waiter) -> bool:
        if demand.jobs <= 0:
            return False
        return not (
            self._ledger.no_room(demand.home.org, demand.room) or self._is_kept_back(demand.home, demand.room)
        )

    def _is_kept_back(self, home: Principal, room: Room) -> bool:
        if self._owed:
            return (home, room) != self._owed[:2] and self._competes(home, room, *self._owed[:2])
        for demand in self._quota_kept_for:  # In order, so that two never block each other.
            if (demand.home, demand.room) == (home, room):
                break
            if self._takes_quota(home, room, demand):
                return True
        awaited = self._awaited
        if awaited is None or (awaited.home, awaited.room) == (home, room):
            return False
        return self._competes(home, room, awaited.home, awaited.room)

    def _competes(self, home: Principal, room: Room, other: Principal, awaited: Room) -> bool:
        ledger = self._ledger
        return ledger.packing.competes(ledger.need(home.org, room), ledger.need(other.org, awaited))

    def _is_worth_awaiting(self, demand: _Waiter, now: float) -> bool:
        room, limits = demand.room, self._limits_of(demand.home.org)
        if (
            not demand.overtaken_s
            or room.at_once
            or now < demand.rests_until
            or not self._ledger.no_room(demand.home.org, room)
        ):
            return False
        if limits is None or self._ledger.over_quota(demand.home.org, room, limits):
            return False
        short = (claim.room.total for claim in self._short_claims(demand, now))
        free = self._ledger.packing.closest(self._ledger.need(demand.home.org, room))
        return room.total.fits(sum(short, free))

    def _short_claims(self, demand: _Waiter, now: float) -> list[Claim]:
        return [c for c in self._ledger.claims.values() if now - c.since <= 2 * demand.overtaken_s]

    def _is_over_quota(self, org: Org, room: Room, ended: Sequence[Claim] = ()) -> bool:
        limits = self._limits_of(org)
        return limits is None or bool(self._ledger.over_quota(org, room, limits, ended))

    def _takes_quota(self, home: Principal, room: Room, demand: _Waiter) -> bool:
        """Whether `room` counts against a quota that has too little left for both it and `demand`."""
        if home.org != demand.home.org or (home, room) == (demand.home, demand.room):
            return False
        both = room.total + demand.room.total
        both = both if room.resources.gpu else replace(both, gpu=0)
        user = room.user if room.user == demand.room.user else ""
        return self._is_over_quota(
            home.org, replace(room, resources=both, nodes=1, runtime_s=None, user=user)
        )

    def _deserves_quota(self, demand: _Waiter, home: Principal, rooms: Sequence[Room], now: float) -> bool:
        """Whether quota should be kept for `demand`, because one of `rooms` would otherwise overtake it again."""
        org, room = demand.home.org, demand.room
        return (
            bool(demand.overtaken_s and not room.at_once and now >= demand.rests_until)
            and demand not in self._quota_kept_for
            and self._is_over_quota(org, room)
            and any(self._takes_quota(home, other, demand) for other in rooms)
            and not self._is_over_quota(org, room, self._short_claims(demand, now))
        )

    def _keep_quota_for_earlier_homes(self, home: Principal, demands: list[_Waiter], now: float) -> None:
        earlier = takewhile(lambda other: other != home, self._demands)
        for demand in (
            d for other in earlier if other.org == home.org for d in self._demands[other].values()
        ):
            if self._deserves_quota(demand, home, [d.room for d in demands if self._fits(d)], now):
                self._quota_kept_for.append(demand)

    def _review_kept_quotas(self, now: float) -> None:
        for demand in list(self._quota_kept_for):
            org, room = demand.home.org, demand.room
            if self._is_over_quota(org, room):
                hopeful = not self._is_over_quota(org, room, self._short_claims(demand, now))
            else:
                hopeful = not self._ledger.no_room(org, room) or self._is_worth_awaiting(demand, now)
            if not (hopeful and self._demands.get(demand.home, {}).get(room) is demand):
                demand.rests_until = now + (now - demand.since)
                self._quota_kept_for.remove(demand)
