"""Who holds how much of this cluster, and who waits for it. No I/O and no clock.

A claim is a reservation, room kept for a home that has been called back, or an attempt. All three count
alike against the nodes and against their org's quota.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from lidc_agent.matching.policy import Quota
from lidc_agent.protocol.gossip import Shape
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import Room
from lidc_agent.protocol.resources import Resources

MAX_DEMANDS_PER_ORG = 1024


@dataclass(frozen=True)
class Waiter:
    home: Principal
    room: Room


@dataclass
class _Claim:
    org: Org
    resources: Resources
    node: int


class Ledger:
    def __init__(self, nodes: tuple[Resources, ...]) -> None:
        self._nodes = nodes
        self._used = [Resources()] * len(nodes)
        self._claims: dict[Hashable, _Claim] = {}
        self._org_use: defaultdict[Org, Resources] = defaultdict(Resources)
        self._org_claims: Counter[Org] = Counter()
        # With the time at which each expires; the longest unserved first.
        self._waiters: dict[Org, dict[Waiter, float]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._claims

    def shapes(self) -> tuple[Shape, ...]:
        free: dict[Resources, list[Resources]] = {}
        for size, used in zip(self._nodes, self._used, strict=True):
            free.setdefault(size, []).append(size - used)
        return tuple(
            Shape(size, len(rooms), tuple(sorted(set(rooms), key=_bulk, reverse=True)[:8]))
            for size, rooms in free.items()
        )

    def obstacle(self, org: Org, wanted: Resources, quota: Quota) -> str | None:
        """What keeps this from being claimed now."""
        if limit := quota.exceeded_by(self._org_use[org] + wanted, self._org_claims[org] + 1):
            return f"{org.name} is using its quota of {limit}"
        return None if self._node_for(wanted) is not None else f"it is busy, with no room for {wanted}"

    def claim(self, key: Hashable, org: Org, wanted: Resources) -> None:
        """Count it, even with no room: an attempt from before a restart runs whether or not it fits."""
        node = self._node_for(wanted) or 0
        self._claims[key] = _Claim(org, wanted, node)
        self._used[node] += wanted
        self._org_use[org] += wanted
        self._org_claims[org] += 1

    def release(self, key: Hashable) -> None:
        if claim := self._claims.pop(key, None):
            self._used[claim.node] -= claim.resources
            self._org_use[claim.org] -= claim.resources
            self._org_claims[claim.org] -= 1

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
                elif waiter not in self._claims and not self.obstacle(org, waiter.room.resources, quota):
                    waiters[waiter] = waiters.pop(waiter)
                    self._waiters[org] = self._waiters.pop(org)
                    return waiter
            if not waiters:
                del self._waiters[org]
        return None

    def _node_for(self, wanted: Resources) -> int | None:
        """The fullest node that has room, which keeps others whole for large jobs."""
        rooms = [size - used for size, used in zip(self._nodes, self._used, strict=True)]
        fitting = [index for index, room in enumerate(rooms) if wanted.fits(room)]
        return min(fitting, key=lambda index: _bulk(rooms[index]), default=None)


def _bulk(room: Resources) -> tuple[int, int, int, int]:
    return room.gpu, room.cpu, room.memory_mib, room.disk_mib
