"""Bin packing: which node or queue place each claim would take, and what room is then left. No I/O.

The backend's own scheduler decides in the end, so this is only a forecast.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from lidc_agent.backends.interface import ComputeNode, Supply
from lidc_agent.protocol.gossip import MAX_FREE_PER_SHAPE, Capacity, Shape
from lidc_agent.protocol.partitions import MAX_SHAPES
from lidc_agent.protocol.resources import UNLIMITED, Resources

# Only the emptiest nodes of each size are tracked, so that a decision costs no more on a cluster of thousands.
TRACKED_PER_SHAPE = 32


class Need(NamedTuple):
    # On each of its nodes.
    size: Resources
    nodes: int = 1
    # The partitions that it can go to. None means any node.
    partitions: frozenset[str] | None = None

    @property
    def total(self) -> Resources:
        return self.size if self.nodes == 1 else self.size * self.nodes


class Packing:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._total = supply.total or ComputeNode(UNLIMITED, UNLIMITED)
        self._counts: Counter[Resources] = Counter()
        self._sizes: list[Resources] = []
        self._free: list[Resources] = []
        self._partitions: list[frozenset[str]] = []
        alike: Counter[tuple[Resources, frozenset[str]]] = Counter()
        for node in sorted(supply.nodes, key=lambda node: _bulk(node.free), reverse=True):
            size = node.size.capped(self._total.size)
            self._counts[size] += 1
            alike[size, node.partitions] += 1
            if alike[size, node.partitions] <= TRACKED_PER_SHAPE:
                self._sizes.append(size)
                self._free.append(node.free)
                self._partitions.append(node.partitions)
        self._needs: dict[Hashable, Need] = {}
        self._nodes_of: dict[Hashable, list[int]] = {}
        self._queued: list[Hashable] = []
        self._used = Resources()

    @property
    def size(self) -> Resources:
        """The total of all nodes, capped at what the overlay may use."""
        return sum((size * count for size, count in self._counts.items()), Resources()).capped(
            self._total.size
        )

    def closest(self, need: Need) -> Resources:
        """What is free on the nodes that are nearest to having room for it."""
        rooms = [self._free[index].capped(self._left()) for index in self._suitable(need)]
        rooms.sort(key=lambda room: _bulk(need.size - room))
        if need.nodes == 1:
            return rooms[0] if rooms else Resources()
        return sum((room.capped(need.size) for room in rooms[: need.nodes]), Resources())

    def competes(self, need: Need, awaited: Need) -> bool:
        """Whether `need` could take room that `awaited` needs. The backend may put it on any node where it fits."""
        spare = self.closest(awaited) - awaited.total
        elsewhere = set(self._with_room(need)).isdisjoint(self._suitable(awaited))
        return not (need.total.fits(spare) or (elsewhere and (need.total + awaited.total).fits(self._left())))

    def add(self, key: Hashable, need: Need, placed: bool = False) -> None:
        self._needs[key] = need
        self._used += need.total
        if not placed and not self._place(key):
            self._queued.append(key)

    def remove(self, key: Hashable) -> None:
        need = self._needs.pop(key)
        self._used -= need.total
        if key in self._nodes_of:
            for node in self._nodes_of.pop(key):
                self._free[node] += need.size
            self._queued = [other for other in self._queued if not self._place(other)]
        elif key in self._queued:
            self._queued.remove(key)

    def obstacle(self, need: Need, may_queue: bool) -> str | None:
        if need.total.fits(self._left()):
            if self._nodes_for(need) or (may_queue and self._free_queue_places()):
                return None
            if may_queue and self._supply.queue_places:
                return f"it is busy, and all {self._supply.queue_places} places in its queue are taken"
        return f"it is busy, with no room for {need.size.on(need.nodes)}"

    def capacity(self) -> Capacity:
        most = self._supply.most_per_attempt
        left = self._left().capped(most)
        # A node that is larger than any attempt may be is announced as the several smaller ones that it holds.
        counts: Counter[Resources] = Counter()
        for size, count in self._counts.items():
            counts[size.capped(most)] += count * _times_in(size.capped(most), size)
        rooms: dict[Resources, set[Resources]] = {}
        for size, free in zip(self._sizes, self._free, strict=True):
            rooms.setdefault(size.capped(most), set()).add(free.capped(left))
        shapes = [
            Shape(size, counts[size], tuple(sorted(free, key=_bulk, reverse=True)[:MAX_FREE_PER_SHAPE]))
            for size, free in rooms.items()
        ]
        if len(shapes) > MAX_SHAPES:
            # Keep first the shapes that no other shape contains. The rest stay in order, the emptiest first.
            shapes.sort(key=lambda shape: any(shape.size.fits(size) for size in rooms.keys() - {shape.size}))
        shapes = sorted(shapes[:MAX_SHAPES], key=lambda shape: _bulk(shape.size))
        return Capacity(tuple(shapes), queue_places=self._free_queue_places() if left.cpu else 0)

    def _left(self) -> Resources:
        most = self._supply.most_attempts
        return Resources() if most is not None and len(self._needs) >= most else self._total.free - self._used

    def _free_queue_places(self) -> int:
        return max(0, self._supply.queue_places - len(self._queued))

    def _place(self, key: Hashable) -> bool:
        need = self._needs[key]
        if nodes := self._nodes_for(need):
            self._nodes_of[key] = nodes
            for node in nodes:
                self._free[node] -= need.size
        return bool(nodes)

    def _nodes_for(self, need: Need) -> list[int]:
        """The fullest nodes that have room, which keeps others whole for large jobs. Empty if there are too few."""
        fitting = sorted(self._with_room(need), key=lambda index: _bulk(self._free[index]))
        return fitting[: need.nodes] if len(fitting) >= min(need.nodes, TRACKED_PER_SHAPE) else []

    def _with_room(self, need: Need) -> list[int]:
        return [index for index in self._allowed(need) if need.size.fits(self._free[index])]

    def _suitable(self, need: Need) -> list[int]:
        return [index for index in self._allowed(need) if need.size.fits(self._sizes[index])]

    def _allowed(self, need: Need) -> Iterable[int]:
        if need.partitions is None:
            return range(len(self._sizes))
        return (index for index, names in enumerate(self._partitions) if names & need.partitions)


def _times_in(part: Resources, whole: Resources) -> int:
    return max(1, min(whole.cpu // max(1, part.cpu), whole.memory_mib // max(1, part.memory_mib)))


def _bulk(room: Resources) -> tuple[int, int, int, int]:
    return room.gpu, room.cpu, room.memory_mib, room.disk_mib
