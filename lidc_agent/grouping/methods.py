"""The ways to group the hosts of a matrix. Hosts are row numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lidc_agent.grouping.hierarchy import hierarchy
from lidc_agent.grouping.matrix import Matrix
from lidc_agent.grouping.relative import relative
from lidc_agent.grouping.survey import LANDMARKS, Place, survey, tag_of

INFLATION = 1.4
_MOST_STEPS = 200

Groups = list[list[int]]
Probe = Callable[[int, int], float | None]


@dataclass(frozen=True)
class Surveyed:
    places: dict[str, Place]
    rows: dict[str, int]
    most_probes: int


def surveyed(names: Sequence[str], probe: Probe, within_ms: float) -> Surveyed:
    """What live agents would have announced, had they come one by one in the order of their tags."""
    rows = dict(sorted((tag_of(name), row) for row, name in enumerate(names)))
    places: dict[str, Place] = {}
    most = 0
    for tag, row in rows.items():
        plan, probes = survey(tag, rows, places, within_ms), 0
        try:
            batch = next(plan)
            while True:
                probes += len(batch)
                batch = plan.send({t: ms for t in batch if (ms := probe(row, rows[t])) is not None})
        except StopIteration as done:
            places[tag], most = done.value, max(most, probes)
    return Surveyed(places, rows, most)


def auto(matrix: Matrix, within_ms: float) -> list[list[Groups]]:
    """Zones of groups of sites."""
    found = surveyed(matrix.names, matrix.rtt_ms, within_ms)
    return [
        [[[found.rows[tag] for tag in site] for site in group] for group in zone]
        for zone in hierarchy(found.places, within_ms)
    ]


def by_relative(matrix: Matrix, within_ms: float) -> Groups:
    hosts = range(len(matrix.names))
    times = {(one, other): matrix.rtt_ms(one, other) for one in hosts for other in hosts[one:]}
    return relative(hosts, {pair: ms for pair, ms in times.items() if ms is not None and ms <= within_ms})


def by_landmarks(matrix: Matrix, within_ms: float) -> Groups:
    """Hosts are joined if their coordinates differ by no more than `within_ms`, as a root mean square."""
    import numpy

    hosts = range(len(matrix.names))
    landmarks = sorted(hosts, key=lambda host: tag_of(matrix.names[host]))[:LANDMARKS]
    points = numpy.array(
        [[0 if h == mark else matrix.rtt_ms(h, mark) or math.nan for mark in landmarks] for h in hosts]
    )
    neighbours = []
    for host in hosts:
        squares = (points - points[host]) ** 2
        shared = numpy.isfinite(squares).sum(axis=1)
        close = (numpy.nansum(squares, axis=1) <= shared * within_ms**2) & (shared > 0)
        neighbours.append(
            int.from_bytes(numpy.packbits(close, bitorder="little").tobytes(), "little") & ~(1 << host)
        )
    return cliques(neighbours)


def cliques(neighbours: Sequence[int]) -> Groups:
    """`neighbours` are bit sets. Listing every maximal clique can take exponential time, so this grows one from the
    best-connected host, takes it out, and goes on. That settles each border host in one group, in quadratic time."""
    left, groups = (1 << len(neighbours)) - 1, []
    while left:
        group, candidates = [], left
        while candidates:
            hosts = (host for host in range(candidates.bit_length()) if candidates >> host & 1)
            group.append(max(hosts, key=lambda host: (neighbours[host] & candidates).bit_count()))
            candidates &= neighbours[group[-1]]
            left &= ~(1 << group[-1])
        groups.append(sorted(group))
    return sorted(groups)


def by_markov(matrix: Matrix, within_ms: float) -> Groups:
    """Van Dongen's Markov clustering, on the measured edges up to `within_ms`, weighted by 1/RTT.

    Times under 1 ms count as 1 ms, or two hosts in one rack would keep all their flow to themselves.
    """
    import numpy

    hosts = range(len(matrix.names))
    flow = numpy.array(
        [
            [
                1 / max(ms, 1) if a != b and (ms := matrix.rtt_ms(a, b)) and ms <= within_ms else 0
                for b in hosts
            ]
            for a in hosts
        ],
        dtype=float,
    )
    flow += numpy.diag(numpy.where(flow.any(axis=0), flow.max(axis=0), 1))
    for _ in range(_MOST_STEPS):
        before = flow = flow / flow.sum(axis=0)
        flow = (flow @ flow) ** INFLATION
        flow /= flow.sum(axis=0)
        flow[flow < 1e-9] = 0
        if numpy.allclose(flow, before, atol=1e-7):
            break
    groups: dict[int, list[int]] = {}
    for host in hosts:  # Each goes with the first of the hosts that its flow ends at.
        groups.setdefault(int(numpy.argmax(flow[:, host] >= flow[:, host].max() / 2)), []).append(host)
    return sorted(groups.values())
