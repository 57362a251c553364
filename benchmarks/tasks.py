"""Tasks on another org's warm executors in the sandbox, in turn with dask.distributed on loopback."""

import argparse
import logging
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path

from distributed import Client, LocalCluster

from benchmarks.overlay import lidc, two_orgs
from benchmarks.samples import summary
from lidc_agent import Pool
from lidc_agent.apps.catalog import shipped

WORKERS = 2
REGRESSION = Path(__file__).parents[1] / "docs/examples/logistic_regression.py"


def round_trips(submit: Callable[..., object], count: int) -> list[float]:
    samples = []
    for number in range(count):
        began = time.perf_counter()
        assert submit(abs, -number).result() == number
        samples.append(time.perf_counter() - began)
    return samples


def rate(run: Callable[[range], list[int]], count: int) -> float:
    began = time.perf_counter()
    assert run(range(0, -count, -1)) == list(range(count))
    return count / (time.perf_counter() - began)


def warm_up(pool: Executor) -> None:
    list(pool.map(time.sleep, [0.1] * 60))


def regression_s(home: Path) -> list[float]:
    """The example's own times: on warm executors, and as one job per iteration."""
    env = os.environ | {"LIDC_DIR": str(home)}
    printed = subprocess.check_output([sys.executable, REGRESSION], env=env, text=True)
    return list(map(float, re.findall(r"([\d.]+) s  ", printed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    [app] = [path.read_text() for path in shipped() if path.stem == "python"]
    with (
        two_orgs(app, {"isolation": "bubblewrap"}) as (home, _),
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as dask,
    ):
        lidc(home.with_name("runner"), "allow", "home", "--apps", "python")
        with Pool(WORKERS, dir=home, mem="256MiB", idle="10m") as pool:
            warm_up(pool)
            sides = {
                "Pool, at another org": (pool.submit, lambda numbers: list(pool.map(abs, numbers))),
                "dask.distributed": (
                    lambda *call: dask.submit(*call, pure=False),
                    lambda numbers: dask.gather(dask.map(abs, numbers, pure=False)),
                ),
            }
            trips, rates = ({label: [] for label in sides} for _ in range(2))
            for _ in range(rounds):
                for label, (submit, run) in sides.items():
                    trips[label] += round_trips(submit, 320)[20:]
                    rates[label].append(rate(run, 5000))
                    time.sleep(3)  # Dask forgets its tasks in the background.
        warm_s, jobs_s = map(
            statistics.median, zip(*(regression_s(home) for _ in range(rounds)), strict=True)
        )
    print(f"Logistic regression: {warm_s:.1f} s on warm executors, {jobs_s:.1f} s as one job per iteration")
    for label in sides:
        print(f"{summary(label, trips[label])}   {statistics.median(rates[label]):8,.0f} tasks a second")


if __name__ == "__main__":
    main()
