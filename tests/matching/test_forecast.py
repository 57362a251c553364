import random

import pytest

from lidc_agent.matching.forecast import Forecast, Run
from lidc_agent.protocol.resources import Resources

GB = 10**9


def size(cpu=1, gib=4):
    return Resources(cpu, gib * 1024)


def test_it_tells_input_sizes_cpus_and_clusters_apart():
    draw, speeds = random.Random(0), {"fast": 3, "slow": 1}

    def truth(cluster, query, cpu):
        return query / 1e6 / cpu**0.8 / speeds[cluster]

    cases = [
        (draw.choice(list(speeds)), draw.randrange(10**7, GB), draw.choice((1, 2, 8))) for _ in range(60)
    ]
    forecast = Forecast(
        [
            Run(c, {"query": q, "db": 3 * GB}, size(cpu), truth(c, q, cpu) * draw.lognormvariate(0, 0.1))
            for c, q, cpu in cases
        ]
    )
    for cluster in speeds:
        expected = truth(cluster, 2 * GB, 4)
        assert forecast.run_s(cluster, {"query": 2 * GB, "db": 3 * GB}, size(4)) == pytest.approx(
            expected, rel=0.1
        )
    assert (forecast.is_sure, forecast.advice("app", 8)) == (True, "")


def test_the_papers_runs_show_that_more_cpus_did_not_help():
    rice, kidney = {"sra": GB}, {"sra": 3 * GB}
    runs = [
        (rice, size(2), 29390),
        (rice, size(4), 29230),
        (kidney, size(2), 87372),
        (kidney, size(2, 6), 86567),
    ]
    forecast = Forecast([Run("gcp", *run) for run in runs])
    assert forecast.advice("Magic-BLAST", 4).startswith(
        "more CPUs have not helped Magic-BLAST: in 4 earlier runs"
    )
    assert forecast.advice("Magic-BLAST", 2) == ""


def test_cpus_get_no_blame_when_they_only_ever_came_with_larger_inputs_or_another_cluster():
    for runs in (
        [Run("c", {"q": n * GB}, size(n), 100) for n in (1, 2, 4)],
        [Run(f"c{n}", {}, size(n), 100) for n in (1, 1, 4, 4)],
    ):
        assert Forecast(runs).advice("app", 4) == ""


def test_runs_that_follow_no_pattern_make_no_cluster_a_favourite():
    draw = random.Random(0)
    forecast = Forecast([Run(cluster, {}, size(), 10 ** draw.uniform(0, 4)) for cluster in "abc" * 3])
    times = [forecast.run_s(cluster, {}, size()) for cluster in "abc"]
    assert (forecast.is_sure, max(times) / min(times) < 2) == (False, True)
