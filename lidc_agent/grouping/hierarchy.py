"""Sorts hosts into sites, sites into groups and groups into zones. The result is the same on every machine."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import combinations, count

from lidc_agent.grouping.relative import relative
from lidc_agent.grouping.survey import Place, apart, estimate, landmark_gaps

WITHIN_MS = 10.0
# Between agents, a probe's own work takes about as long as a trip across a building.
SITE_MS = 2.0
# Zones have about this many hosts, and a group this far from all others begins one of its own.
ZONE_HOSTS, ZONE_MS = 32, 80.0
# A pair's vote is how likely it is to be close, in hundredths. Hosts belong together at this mean vote.
_SURE, _ENOUGH = 100, 42
_PASSES = 4

Site = list[str]
Group = list[Site]
Zone = list[Group]
Votes = dict[str, dict[str, int]]
Edges = dict[tuple[str, str], float]


def hierarchy(places: Mapping[str, Place], within_ms: float = WITHIN_MS) -> list[Zone]:
    """Every list is ordered by its lowest tag, except that a zone's first group is its centre."""
    measured = _measured(places, within_ms)
    votes = _votes(places, measured, within_ms)
    groups = _settled(_merged(votes), votes)
    near: defaultdict[str, Edges] = defaultdict(dict)
    leader = {tag: group[0] for group in groups for tag in group}
    for (one, other), ms in measured.items():
        if ms <= SITE_MS and leader[one] == leader[other]:
            near[leader[one]][one, other] = ms
    return [[relative(group, near[group[0]]) for group in zone] for zone in _zones(places, groups)]


def _measured(places: Mapping[str, Place], within_ms: float) -> Edges:
    """The RTT of each measured pair. If both ends measured it the longer counts, so either can report a change.

    Others may still announce a short RTT to a host that has moved. Its RTTs to the landmarks reveal the move.
    """
    edges: Edges = {}
    for tag, place in places.items():
        for other, ms in (*place.landmarks.items(), *place.others.items()):
            if other in places and other != tag:
                pair = (tag, other) if tag < other else (other, tag)
                moved = ms <= within_ms and _have_parted(place, places[other], within_ms)
                confirmed = places[other].rtt_ms(tag) is not None
                edges[pair] = max(edges.get(pair, 0), math.inf if moved and not confirmed else ms)
    return edges


def _have_parted(one: Place, other: Place, within_ms: float) -> bool:
    """A move shows at nearly every landmark. Congestion shows at some, and must not outweigh a measured time."""
    gaps = landmark_gaps(one, other)
    return bool(gaps) and gaps[1 if len(gaps) > 3 else 0] > 2 * within_ms


def _are_far(one: Place, other: Place, within_ms: float) -> bool:
    """Whether their RTTs to the landmarks show that they are far apart."""
    return 3 * within_ms < apart(one, other) < math.inf


def _votes(places: Mapping[str, Place], measured: Edges, within_ms: float) -> Votes:
    """A pair that nobody has measured is judged by the shortest way through a neighbour that it shares.

    The pair's own coordinates overrule that, or one host that claims to be next to all would gather them in a group.
    """
    close: dict[str, list[tuple[float, str]]] = {tag: [] for tag in places}
    votes: Votes = {tag: {} for tag in places}
    for (one, other), ms in measured.items():
        if ms <= within_ms:
            votes[one][other] = votes[other][one] = _SURE
            close[one].append((ms, other))
            close[other].append((ms, one))
    far: set[tuple[str, str]] = set()
    for near in close.values():
        for (first, one), (second, other) in combinations(sorted(near)[:64], 2):
            pair = (one, other) if one < other else (other, one)
            if pair not in measured and pair not in far:
                vote = min(_SURE, int(_SURE * (1.2 - 0.7 * (first + second) / within_ms)))
                if vote > 0 and other not in votes[one] and _are_far(places[one], places[other], within_ms):
                    far.add(pair)
                elif vote > votes[one].get(other, 0):
                    votes[one][other] = votes[other][one] = vote
    return votes


def _settled(groups: list[list[str]], votes: Votes) -> list[list[str]]:
    """Moves each host to the group that it gains most in, since an early merge may have taken a border host."""
    group_of = {tag: number for number, group in enumerate(groups) for tag in group}
    sizes, fresh = Counter(group_of.values()), count(len(groups))
    for _ in range(_PASSES):
        for tag in sorted(votes):
            sizes[group_of[tag]] -= 1
            sums: Counter[int] = Counter({group_of[tag]: 0})
            for other, vote in votes[tag].items():
                sums[group_of[other]] += vote
            gain, _, best = max(
                (total - _ENOUGH * sizes[n], n == group_of[tag], n) for n, total in sums.items()
            )
            group_of[tag] = best if gain >= 0 else next(fresh)
            sizes[group_of[tag]] += 1
    settled: dict[int, list[str]] = {}
    for tag in sorted(group_of):
        settled.setdefault(group_of[tag], []).append(tag)
    return list(settled.values())


def _merged(given: Votes) -> list[list[str]]:
    """Average linkage: merge the two groups with the highest mean vote between them, while that is high enough."""
    votes = {tag: dict(near) for tag, near in given.items()}
    members = {tag: [tag] for tag in votes}

    def entry(one: str, other: str) -> tuple[float, int, str, str]:
        pairs = len(members[one]) * len(members[other])
        return -votes[one][other] / pairs, -pairs, min(one, other), max(one, other)

    heap = [entry(one, other) for one in votes for other in votes[one] if one < other]
    heapq.heapify(heap)
    while heap and heap[0][0] <= -_ENOUGH:
        *_, kept, gone = best = heapq.heappop(heap)
        if kept in members and gone in members and best == entry(kept, gone):
            members[kept] += members.pop(gone)
            for other, vote in votes.pop(gone).items():
                del votes[other][gone]
                if other != kept:
                    votes[kept][other] = votes[other][kept] = votes[kept].get(other, 0) + vote
            for other in votes[kept]:
                heapq.heappush(heap, entry(kept, other))
    return sorted(map(sorted, members.values()))


def _zones(places: Mapping[str, Place], groups: list[list[str]]) -> list[list[list[str]]]:
    """The groups of the lowest tags are centres, so crowded regions get more, and a newcomer moves few others."""

    def distance(one: str, other: str) -> float:
        ms = estimate((one, other), Place(places[one].landmarks, {}), Place(places[other].landmarks, {}))
        return math.inf if ms is None else ms

    wanted = len(places) // ZONE_HOSTS
    zones: dict[str, list[list[str]]] = {}
    for group in groups:
        remote = len(zones) < wanted + 8 and all(distance(group[0], centre) > ZONE_MS for centre in zones)
        if len(zones) < wanted or remote:
            zones[group[0]] = [group]
    for group in (group for group in groups if group[0] not in zones):
        zones[min(zones, key=lambda centre: distance(group[0], centre))].append(group)
    return list(zones.values())
