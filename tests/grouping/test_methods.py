import math
import random
from itertools import combinations

import pytest

from benchmarks.grouping import flat_auto, score
from lidc_agent.grouping import methods
from lidc_agent.grouping.hierarchy import hierarchy
from lidc_agent.grouping.matrix import Matrix
from lidc_agent.grouping.survey import BUDGET, Place, estimate, tag_of


def cities(count, size, seed=0):
    """Cities 30 ms or more apart on a plane, whose hosts are 1 to 6 ms from each other."""
    rng = random.Random(seed)
    corners = rng.sample([(40 * x, 40 * y) for x in range(8) for y in range(8)], count)
    points = [(x + rng.uniform(0, 3), y + rng.uniform(0, 3)) for x, y in corners for _ in range(size)]
    return Matrix(
        [f"h{n}" for n in range(len(points))], [[(a != b) + math.dist(a, b) for b in points] for a in points]
    )


@pytest.mark.parametrize("method", [flat_auto, methods.by_landmarks, methods.by_markov])
def test_each_city_is_a_group(method):
    assert sorted(map(sorted, method(cities(12, 8), 10))) == [list(range(n, n + 8)) for n in range(0, 96, 8)]


def test_auto_reads_few_entries_and_estimates_the_rest():
    matrix, read = cities(30, 10), []
    found = methods.surveyed(matrix.names, lambda a, b: read.append((a, b)) or matrix.rtt_ms(a, b), 10)
    assert max(sum(a == host for a, _ in read) for host in range(300)) == BUDGET
    groups = [
        [found.rows[tag] for site in group for tag in site]
        for zone in hierarchy(found.places)
        for group in zone
    ]
    assert score(matrix, groups, 10) == (1, 1, 1)
    ratios = sorted(
        estimate(tags, *map(found.places.get, tags)) / matrix.rtt_ms(*map(found.rows.get, tags))
        for tags in combinations(found.places, 2)
    )
    assert 0.7 < ratios[len(ratios) // 20] <= ratios[-len(ratios) // 20] < 1.5


def test_landmarks_are_found_past_many_hosts_that_never_answer():
    matrix = cities(12, 8)
    silent = set(sorted(range(96), key=lambda row: tag_of(matrix.names[row]))[:20])
    found = methods.surveyed(matrix.names, lambda a, b: None if silent & {a, b} else matrix.rtt_ms(a, b), 10)
    marks = {frozenset(p.landmarks) for tag, p in found.places.items() if found.rows[tag] not in silent}
    assert ([len(chosen) for chosen in marks], found.most_probes) == ([7], BUDGET)


def test_a_host_that_claims_to_be_next_to_all_gathers_no_others_in_a_group():
    matrix = cities(30, 5)
    found = methods.surveyed(matrix.names, matrix.rtt_ms, 10)
    liar = Place({}, dict.fromkeys([*found.places][-64:], 0.0))
    groups = [
        [found.rows[tag] for site in group for tag in site if tag != "liar"]
        for zone in hierarchy(found.places | {"liar": liar})
        for group in zone
    ]
    assert score(matrix, groups, 10) == (1, 1, 1)


@pytest.mark.parametrize(("delayed", "groups"), [(4, 1), (6, 2), (7, 2)])
def test_a_measured_time_yields_to_a_move_but_not_to_some_congested_landmarks(delayed, groups):
    one = Place({str(n): 50 for n in range(7)}, {"other": 3})
    other = Place({str(n): 50 + 200 * (n < delayed) for n in range(7)}, {})
    assert sum(map(len, hierarchy({"one": one, "other": other}))) == groups


def test_the_same_places_in_any_order_give_the_same_hierarchy():
    rng = random.Random(1)
    points = [(rng.uniform(0, 100), rng.uniform(0, 100)) for _ in range(150)]
    places = methods.surveyed(
        list(map(str, points)), lambda a, b: float(round(math.dist(points[a], points[b]))), 10
    ).places
    shuffled = dict(rng.sample(sorted(places.items()), len(places)))
    assert hierarchy(shuffled) == hierarchy(places)
    assert len(hierarchy(places)) >= 4


def test_markov_works_with_half_of_the_pairs_unmeasured():
    whole, rng = cities(6, 16), random.Random(0)
    times = [
        [ms * (a < b and rng.random() < 0.5) for b, ms in enumerate(row)]
        for a, row in enumerate(whole.times_ms)
    ]
    assert score(whole, methods.by_markov(Matrix(whole.names, times), 10), 10)[2] > 0.9


def test_relative_tells_apart_what_is_all_within_a_millisecond():
    """The latencies in Xu and Subhlok, "Automatic Clustering of Grid Nodes", 2005."""
    times = [
        [0.09, 0.32, 0.32, 0.30],
        [0.25, 0.09, 0.09, 0.50],
        [0.30, 0.10, 0.10, 0.35],
        [0.40, 0.50, 0.60, 0.10],
    ]
    matrix = Matrix(["PGH201", "Opteron", "Itanium", "Stokes"], times)
    assert methods.by_relative(matrix, 10) == [[0], [1, 2], [3]]


def test_a_border_host_joins_one_clique_and_a_graph_with_countless_cliques_is_no_harder():
    assert methods.cliques([0b00110, 0b00101, 0b11011, 0b10100, 0b01100]) == [[0, 1, 2], [3, 4]]
    everyone_but_its_triple = [((1 << 300) - 1) & ~(7 << host // 3 * 3) for host in range(300)]
    assert [len(group) for group in methods.cliques(everyone_but_its_triple)] == [100] * 3
