"""Placement by expected finish beside nearest-free, on simulated clusters of mixed speed, bandwidth and distance.

Each seed draws five clusters, and 150 jobs that arrive at random. Both ways get the same, and start with no history.

`shared`: a job reads one of three references from its home, and a sample of its own, which decides its run time.
`scattered`: a job reads one of 50 datasets, each kept at one of the clusters, and its size decides the run time.

Sizes and bandwidths are a thousandth of real ones: 3 MB over 0.05 MB/s stands for 3 GB over 50 MB/s.
"""

import argparse
import asyncio
import logging
import math
import random
import statistics
import tempfile
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from lidc_agent.client import datasets
from lidc_agent.home.job import Estimate
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.lake import SHARE, Change
from lidc_agent.protocol.resources import Resources
from simulator.backend import APP
from simulator.world import World, simulate

CLUSTERS, SLOTS, JOBS = 5, 4, 150
PARAMS = 'reference.type = "file"\nsample = { type = "file", optional = true }'
WORKLOADS = "shared", "scattered"
SECONDS = 20, 200
REFERENCE_BYTES, SAMPLE_BYTES_PER_S, DATASET_BYTES_PER_S = 3_000_000, 1000, 40_000


async def mean_completion_s(world: World, workload: str, load: float, learning: bool) -> float:
    draw = random.Random(world.seed)

    def between(low: float, high: float) -> float:
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    home = await world.org("home", offers=False)
    clusters = [await world.org(f"c{n}", nodes=(Resources(SLOTS, 65536),)) for n in range(CLUSTERS)]
    rtts, rates = ({c.name: between(*span) for c in clusters} for span in ((5, 150), (20_000, 500_000)))
    for cluster in clusters:
        (cluster.folder.apps / "work.toml").write_text(APP + PARAMS)
        cluster.backend.speed = between(0.5, 2)
    world.wires.rtt_ms = lambda one, other: rtts.get(one, 0) + rtts.get(other, 0)
    await world.connect(home, *clusters)
    world.wires.bytes_per_s = lambda one, other: min(rates.get(one, math.inf), rates.get(other, math.inf))
    if not learning:
        home.agent.home.estimator.estimates = lambda job, spots: dict.fromkeys(spots, Estimate())
    client, path, stored, jobs = home.client(), world.root / "file", [], []
    for number in range(3 if workload == "shared" else 50):
        origin, seconds = home if workload == "shared" else draw.choice(clusters), between(*SECONDS)
        path.write_bytes(
            draw.randbytes(REFERENCE_BYTES if origin is home else int(seconds * DATASET_BYTES_PER_S))
        )
        await datasets.put(origin.session(), path, name := DataName(origin.name, f"data/{number}"))
        await origin.session().call(SHARE, Change(str(name), public=True))
        stored.append((str(name), seconds))
    for name, seconds in draw.choices(stored, k=JOBS):
        jobs.append((name, between(*SECONDS) if workload == "shared" else seconds))
    capacity = SLOTS * sum(cluster.backend.speed for cluster in clusters)
    every_s, ids = statistics.mean(seconds for _, seconds in jobs) / capacity / load, []
    for name, seconds in jobs:
        path.write_bytes(draw.randbytes(int(seconds * SAMPLE_BYTES_PER_S)))
        params = {"seconds": seconds * draw.lognormvariate(0, 0.15), "reference": name}
        ids.append(
            (await client.submit("work", params | ({"sample": path} if workload == "shared" else {}))).id
        )
        await asyncio.sleep(draw.expovariate(1 / every_s))
    records = home.agent.home.jobs
    while records.unsettled_ids():
        await asyncio.sleep(10)
    ended = list(map(records.get, ids))
    assert {job.state for job in ended} == {"Completed"}
    return statistics.mean(job.history[-1].at - job.submitted_at for job in ended)


def run(workload: str, load: float, seed: int, learning: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return simulate(
            partial(mean_completion_s, workload=workload, load=load, learning=learning), Path(folder), seed
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument(
        "--loads", type=float, nargs="+", default=(0.3, 0.6), help="Parts of all the CPU capacity."
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with get_context("fork").Pool() as pool:
        for workload, load in product(options.workloads, options.loads):
            times = pool.starmap(run, product([workload], [load], options.seeds, (False, True)), 1)
            nearest, ours = times[::2], times[1::2]
            each = ", ".join(f"{1 - one / other:.0%}" for one, other in zip(ours, nearest, strict=True))
            print(
                f"{workload}, load {load:.0%}: nearest free {statistics.mean(nearest):.0f} s, "
                f"ours {statistics.mean(ours):.0f} s, {1 - sum(ours) / sum(nearest):.0%} less (by seed: {each})",
                flush=True,
            )


if __name__ == "__main__":
    main()
