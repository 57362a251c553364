"""Bin packing: which node or queue place each claim would take, and what room is then left. No I/O.

The backend's own scheduler decides in the end, so this is only a forecast.
"""

from collections import Counter
from collections.abc import Hashable

from lidc_agent.backends.interface import ComputeNode, Supply
from lidc_agent.protocol.gossip import MAX_FREE_PER_SHAPE, MAX_SHAPES, Capacity, Shape
from lidc_agent.protocol.resources import UNLIMITED, Resources

# Only the emptiest nodes of each size are tracked, so that a decision costs no more on a cluster of thousands.
TRACKED_PER_SHAPE = 32


class Packing:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._total = supply.total or ComputeNode(UNLIMITED, UNLIMITED)
        self._counts: Counter[Resources] = Counter()
        self._sizes: list[Resources] = []
        self._free: list[Resources] = []
        for node in sorted(supply.nodes, key=lambda node: _bulk(node.free), reverse=True):
            size = node.size.capped(self._total.size)
            self._counts[size] += 1
            if self._counts[size] <= TRACKED_PER_SHAPE:
                self._sizes.append(size)
                self._free.append(node.free)
        self._node_of: dict[Hashable, int] = {}
        self._queued: dict[Hashable, Resources] = {}
        self._used = Resources()
        self._claims = 0

    @property
    def size(self) -> Resources:
        """The total of all nodes, capped at what the overlay may use."""
        return sum((size * count for size, count in self._counts.items()), Resources()).capped(
            self._total.size
        )

    def closest(self, wanted: Resources) -> Resources:
        """What is free on the node that is nearest to having room for it."""
        rooms = (
            free.capped(self._left())
            for size, free in zip(self._sizes, self._free, strict=True)
            if wanted.fits(size)
        )
        return min(rooms, key=lambda room: _bulk(wanted - room), default=Resources())

    def competes(self, wanted: Resources, awaited: Resources) -> bool:
        """Whether `wanted` could take room that `awaited` needs. The backend may put it on any node where it fits."""
        spare = self.closest(awaited) - awaited
        elsewhere = not any(
            wanted.fits(free)
            for size, free in zip(self._sizes, self._free, strict=True)
            if awaited.fits(size)
        )
        return not (wanted.fits(spare) or (elsewhere and (wanted + awaited).fits(self._left())))

    def add(self, key: Hashable, wanted: Resources, placed: bool = False) -> None:
        self._used += wanted
        self._claims += 1
        if not placed and not self._place(key, wanted):
            self._queued[key] = wanted

    def remove(self, key: Hashable, wanted: Resources) -> None:
        self._used -= wanted
        self._claims -= 1
        self._queued.pop(key, None)
        if key in self._node_of:
            self._free[self._node_of.pop(key)] += wanted
            self._queued = {key: size for key, size in self._queued.items() if not self._place(key, size)}

    def obstacle(self, wanted: Resources, may_queue: bool) -> str | None:
        if wanted.fits(self._left()):
            if self._node_for(wanted) is not None or (may_queue and self._free_queue_places()):
                return None
            if may_queue and self._supply.queue_places:
                return f"it is busy, and all {self._supply.queue_places} places in its queue are taken"
        return f"it is busy, with no room for {wanted}"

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
        return Resources() if most is not None and self._claims >= most else self._total.free - self._used

    def _free_queue_places(self) -> int:
        return max(0, self._supply.queue_places - len(self._queued))

    def _place(self, key: Hashable, wanted: Resources) -> bool:
        node = self._node_for(wanted)
        if node is not None:
            self._node_of[key] = node
            self._free[node] -= wanted
        return node is not None

    def _node_for(self, wanted: Resources) -> int | None:
        """The fullest node that has room, which keeps others whole for large jobs."""
        fitting = [index for index, room in enumerate(self._free) if wanted.fits(room)]
        return min(fitting, key=lambda index: _bulk(self._free[index]), default=None)


def _times_in(part: Resources, whole: Resources) -> int:
    return max(1, min(whole.cpu // max(1, part.cpu), whole.memory_mib // max(1, part.memory_mib)))


def _bulk(room: Resources) -> tuple[int, int, int, int]:
    return room.gpu, room.cpu, room.memory_mib, room.disk_mib
