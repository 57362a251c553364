"""Computes zones and groups from the announced positions. Every agent gets the same result. No I/O and no clock."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from lidc_agent.grouping.hierarchy import hierarchy
from lidc_agent.grouping.survey import Place, tag_of
from lidc_agent.protocol.identity import Principal

# Up to this many clusters, everyone hears everyone's capacity, and there are no super-peers.
FLAT_UP_TO = 48

# A cluster, whether it can be dialled, and its position if it has announced one.
Listed = tuple[Principal, bool, Place | None]


@lru_cache(maxsize=8192)
def tag(cluster: Principal) -> str:
    return tag_of(cluster.uid)


@dataclass(frozen=True, eq=False)
class Zone:
    """Clusters that hear each other's capacity and watch each other. A small overlay is all one zone."""

    name: str
    ring: tuple[Principal, ...]
    # The clusters that can be dialled. The first that is up is the super-peer, and the rest are its backups.
    heads: tuple[Principal, ...]

    def after(self, cluster: Principal, dialable: bool = False) -> Iterator[Principal]:
        order = self.heads if dialable else self.ring
        start = bisect_right(order, tag(cluster), key=tag)
        following = (order[(start + step) % len(order)] for step in range(len(order)))
        return (peer for peer in following if peer != cluster)


class Layout:
    def __init__(self, clusters: Sequence[Listed], aged: Sequence[Principal] = ()) -> None:
        """An aged cluster is no landmark, super-peer or member of a group, and does not count for the overlay's size.

        It keeps a place on a ring, so that someone still knocks: it may be on the far side of a long partition.
        """
        self.aged = frozenset(aged)
        self.by_tag = dict(
            sorted((tag(cluster), cluster) for cluster in (*(c for c, _, _ in clusters), *aged))
        )
        self.places = {tag(cluster): place for cluster, _, place in clusters if place}
        dialable = {cluster for cluster, listens, _ in clusters if listens}
        self.dialable = [key for key, cluster in self.by_tag.items() if cluster in dialable]
        self.flat = len(clusters) <= FLAT_UP_TO
        # Zones of groups of sites. Each is named after the cluster that comes first in it.
        self.tree = [
            [[[self.by_tag[key] for key in site] for site in group] for group in zone]
            for zone in hierarchy(self.places)
        ]
        self.groups = {
            peer: str(group[0][0]) for zone in self.tree for group in zone for site in group for peer in site
        }

        named = (
            {} if self.flat else {str(z[0][0][0]): [p for g in z for s in g for p in s] for z in self.tree}
        )
        served = {name: peers for name, peers in named.items() if dialable.intersection(peers)} or {"": []}
        lists = list(served.values())
        assigned = {peer for peers in served.values() for peer in peers}
        for key, cluster in self.by_tag.items():
            if cluster not in assigned:
                lists[int(key, 16) % len(lists)].append(cluster)
        self.zones = [
            Zone(name, tuple(sorted(peers, key=tag)), tuple(sorted(dialable.intersection(peers), key=tag)))
            for name, peers in served.items()
        ]
        self._zone_of = {peer: zone for zone in self.zones for peer in zone.ring}

    def zone_of(self, cluster: Principal) -> Zone:
        """A cluster that has no position yet is put in a zone by its tag."""
        return self._zone_of.get(cluster) or self.zones[int(tag(cluster), 16) % len(self.zones)]
