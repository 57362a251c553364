import math
import random
from itertools import combinations

import pytest

from lidc_agent.web.atlas import PIVOTS, flatten


@pytest.mark.parametrize("count", [0, 1, 2, 3, 10, 3 * PIVOTS])
def test_times_that_fit_a_plane_are_drawn_to_scale(count):
    chance = random.Random(count)
    true = [(chance.uniform(0, 300), chance.uniform(0, 100)) for _ in range(count)]
    drawn = flatten(count, lambda a, b: math.dist(true[a], true[b]))
    assert len(drawn) == count
    for a, b in combinations(range(count), 2):
        assert math.dist(drawn[a], drawn[b]) == pytest.approx(math.dist(true[a], true[b]), abs=1)


@pytest.mark.parametrize("told", [None, 0.0, 60_000.0])
def test_times_that_fit_nothing_still_give_points(told):
    assert all(map(math.isfinite, (n for point in flatten(9, lambda a, b: told) for n in point)))


def test_a_point_that_has_measured_nobody_bends_no_other():
    true = [None, (0, 0), (300, 0), (0, 100), (20, 30)]
    drawn = flatten(5, lambda a, b: true[a] and true[b] and math.dist(true[a], true[b]))
    for a, b in combinations(range(1, 5), 2):
        assert math.dist(drawn[a], drawn[b]) == pytest.approx(math.dist(true[a], true[b]), abs=1)
