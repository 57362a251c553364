"""Who holds how much of this cluster, and whether there is room and quota for more. No I/O and no clock.

A claim is a reservation or an attempt. Both count in the same way against the cluster and against the quotas. For a
quota of CPU-hours, a claim counts as if it will run to its time limit.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass

from lidc_agent.backends.interface import Supply
from lidc_agent.matching.quotas import exceeded, period_s
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.placement import Room
from lidc_agent.protocol.resources import UNLIMITED, Resources, roomiest
from lidc_agent.protocol.terms import Allowance, Quota
from lidc_agent.runner.capacity.packing import Need, Packing

# An org and one of its users. An empty user stands for the whole org.
_Holder = tuple[Org, str]


@dataclass(frozen=True)
class Limits:
    quota: Quota
    user_quota: Quota
    share: float
    # The sizes that our terms show to the org. Everything that it holds together must fit in one of them.
    totals: tuple[Resources, ...]


@dataclass(frozen=True)
class Claim:
    org: Org
    room: Room
    since: float


class Ledger:
    def __init__(
        self,
        spent_cpu_s: Callable[[Org, str, int], float],
        partitions_for: Callable[[Org, Room], frozenset[str] | None],
    ) -> None:
        self._partitions_for = partitions_for
        self.packing = Packing(Supply())
        self.claims: dict[Hashable, Claim] = {}
        self._spent_cpu_s = spent_cpu_s
        self._held: defaultdict[_Holder, Resources] = defaultdict(Resources)
        self._jobs: Counter[_Holder] = Counter()
        self._cpu_s: Counter[_Holder] = Counter()

    def resupply(self, supply: Supply, placed: Container[Hashable]) -> None:
        """`placed` are the claims that the backend has already subtracted from its nodes' free room."""
        self.packing = Packing(supply)
        for key, claim in self.claims.items():
            self.packing.add(key, self.need(claim.org, claim.room), key in placed)

    def over_quota(self, org: Org, room: Room, limits: Limits, ended: Sequence[Claim] = ()) -> str | None:
        """Why the quotas do not allow that room, if the claims in `ended` had run to their time limits and gone."""
        if used := self.used_quota(org, room, limits, ended):
            return used
        held, _ = self._then_held((org, ""), room, ended)
        if not any(held.fits(total) for total in limits.totals):
            return f"it is busy, with no room for {room.resources.on(room.nodes)}"
        return None

    def used_quota(self, org: Org, room: Room, limits: Limits, ended: Sequence[Claim] = ()) -> str | None:
        """As `over_quota`, without the size that we show the org, which it takes for that of the cluster."""
        for user, quota in {room.user: limits.user_quota, "": limits.quota}.items():
            holder = org, user
            cpu_s: float = self._cpu_s[holder] + _most_cpu_s(room)
            cpu_s += 0 if quota.cpu_s is None else self._spent_cpu_s(org, user, period_s(quota))
            if limit := exceeded(quota, *self._then_held(holder, room, ended), cpu_s):
                who = f"{user}@{org.name} is using a user's" if user else f"{org.name} is using its"
                how = ", counting each job up to its time limit" if "hours" in limit else ""
                return f"{who} quota of {limit}{how}"
        return None

    def allowance(self, org: Org, user: str, limits: Limits) -> Allowance:
        if used := self.used_quota(org, Room("any", Resources(1, 1), 1, user=user), limits):
            return Allowance(used_quota=used)
        left = roomiest(total - self._held.get((org, ""), Resources()) for total in limits.totals)
        for holder, quota in {user: limits.user_quota, "": limits.quota}.items():
            amounts = quota.cpu, quota.memory_mib, None, quota.gpu
            most = Resources(*(UNLIMITED.cpu if amount is None else amount for amount in amounts))
            left = left.capped(most - self._held.get((org, holder), Resources()))
        return Allowance(left)

    def _then_held(self, holder: _Holder, room: Room, ended: Sequence[Claim]) -> tuple[Resources, int]:
        org, user = holder
        gone = [c.room.total for c in ended if c.org == org and user in ("", c.room.user)]
        held = self._held.get(holder, Resources()) - sum(gone, Resources())
        return held + room.total, self._jobs[holder] - len(gone) + 1

    def holds_any(self, org: Org) -> bool:
        return (org, "") in self._held

    def need(self, org: Org, room: Room) -> Need:
        return Need(room.resources, room.nodes, self._partitions_for(org, room))

    def no_room(self, org: Org, room: Room) -> str | None:
        return self.packing.obstacle(self.need(org, room), may_queue=not room.at_once)

    def claim(self, key: Hashable, claim: Claim) -> None:
        """This never refuses, because an attempt from before a restart is running whether or not it fits."""
        self.claims[key] = claim
        self.packing.add(key, self.need(claim.org, claim.room))
        for holder in {(claim.org, ""), (claim.org, claim.room.user)}:
            self._held[holder] += claim.room.total
            self._jobs[holder] += 1
            self._cpu_s[holder] += _most_cpu_s(claim.room)

    def release(self, key: Hashable) -> Claim | None:
        if claim := self.claims.pop(key, None):
            self.packing.remove(key)
            for holder in {(claim.org, ""), (claim.org, claim.room.user)}:
                self._held[holder] -= claim.room.total
                self._jobs[holder] -= 1
                self._cpu_s[holder] -= _most_cpu_s(claim.room)
                if not self._jobs[holder]:
                    del self._held[holder], self._jobs[holder], self._cpu_s[holder]
        return claim


def _most_cpu_s(room: Room) -> int:
    return room.total.cpu * (room.runtime_s or 0)
