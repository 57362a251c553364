"""Who holds how much of this cluster, and who waits for it. No I/O and no clock.

A claim is a reservation, room kept for a home that has been called back, or an attempt. All three count
alike against the cluster and against their org's quota.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass

from lidc_agent.backends.interface import Supply
from lidc_agent.matching.policy import Quota
from lidc_agent.protocol.gossip import Capacity
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import Room
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner.seating import Seating

MAX_DEMANDS_PER_ORG = 1024


@dataclass(frozen=True)
class Waiter:
    home: Principal
    room: Room


class Ledger:
    def __init__(self) -> None:
        self._seating = Seating(Supply())
        self._claims: dict[Hashable, tuple[Org, Resources]] = {}
        self._org_use: defaultdict[Org, Resources] = defaultdict(Resources)
        self._org_claims: Counter[Org] = Counter()
        # With the time at which each expires; the longest unserved first.
        self._waiters: dict[Org, dict[Waiter, float]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._claims

    def resupply(self, supply: Supply, placed: Container[Hashable]) -> None:
        """`placed` has the claims that the supply's nodes already count."""
        self._seating = Seating(supply)
        for key, (_, wanted) in self._claims.items():
            self._seating.add(key, wanted, key in placed)

    def capacity(self) -> Capacity:
        return self._seating.capacity()

    def obstacle(self, org: Org, room: Room, quota: Quota) -> str | None:
        """What keeps this from being claimed now."""
        if limit := quota.exceeded_by(self._org_use[org] + room.resources, self._org_claims[org] + 1):
            return f"{org.name} is using its quota of {limit}"
        return self._seating.obstacle(room.resources, may_queue=not room.at_once)

    def claim(self, key: Hashable, org: Org, wanted: Resources) -> None:
        """Count it, even with no room: an attempt from before a restart runs whether or not it fits."""
        self._claims[key] = org, wanted
        self._seating.add(key, wanted)
        self._org_use[org] += wanted
        self._org_claims[org] += 1

    def release(self, key: Hashable) -> None:
        if key in self._claims:
            org, wanted = self._claims.pop(key)
            self._seating.remove(key, wanted)
            self._org_use[org] -= wanted
            self._org_claims[org] -= 1

    def wait(self, waiter: Waiter, until: float) -> None:
        waiters = self._waiters.setdefault(waiter.home.org, {})
        if waiter in waiters or len(waiters) < MAX_DEMANDS_PER_ORG:
            waiters[waiter] = until

    def stop_waiting(self, waiter: Waiter) -> None:
        self._waiters.get(waiter.home.org, {}).pop(waiter, None)

    def next_waiter(self, now: float, quota_of: Callable[[Org], Quota | None]) -> Waiter | None:
        """Whose turn it is: the org that holds the fewest CPUs, and there the home longest unserved."""
        for org in sorted(self._waiters, key=lambda org: self._org_use[org].cpu):
            quota, waiters = quota_of(org), self._waiters[org]
            for waiter, until in list(waiters.items()):
                if quota is None or until < now:
                    del waiters[waiter]
                elif waiter not in self._claims and not self.obstacle(org, waiter.room, quota):
                    waiters[waiter] = waiters.pop(waiter)
                    self._waiters[org] = self._waiters.pop(org)
                    return waiter
            if not waiters:
                del self._waiters[org]
        return None
