"""Grouping by relative cost, for neighbours too close for landmarks to tell apart (Xu and Subhlok, 2005)."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

BETA = 2.0
Host = TypeVar("Host", str, int)


def relative(hosts: Sequence[Host], edges: Mapping[tuple[Host, Host], float]) -> list[list[Host]]:
    """Merges along the cheapest edges while they are within BETA times the cheapest inside both groups.

    An edge from a host to itself is the time inside that host's own cluster.
    """
    group_of = {host: [host] for host in hosts}
    cheapest = {host: edges.get((host, host), math.inf) for host in hosts}
    for ms, (one, other) in sorted((ms, pair) for pair, ms in edges.items()):
        first, second = sorted((group_of[one], group_of[other]), key=len, reverse=True)
        least = min(cheapest[first[0]], cheapest[second[0]])
        if first is not second and ms <= BETA * least:
            cheapest[first[0]] = min(least, ms)
            first += second
            group_of.update(dict.fromkeys(second, first))
    return sorted(sorted(group) for host, group in group_of.items() if group[0] == host)
