"""Placement by expected finish beside nearest-free, on simulated clusters of mixed speed, bandwidth and distance.

Each seed draws five clusters, and 150 jobs that arrive at random and each read one of three references and a sample of
their own. Both ways get the same clusters and jobs, and start with no history. Sizes and bandwidths are a thousandth of
real ones: a reference of 3 MB over 0.05 MB/s stands for 3 GB over 50 MB/s.
"""

import argparse
import asyncio
import math
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

from lidc_agent.client import datasets
from lidc_agent.home.lifecycle import Estimate
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.resources import Resources
from lidc_agent.sim.backend import APP
from lidc_agent.sim.world import World, simulate

CLUSTERS, SLOTS, JOBS, REFERENCES = 5, 4, 150, 3
REFERENCE_BYTES, SAMPLE_BYTES, SECONDS_PER_BYTE = 3_000_000, (20_000, 200_000), 0.001


async def mean_completion_s(world: World, load: float, learning: bool) -> float:
    draw = random.Random(world.seed)

    def between(low: float, high: float) -> float:
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    home = await world.org("home", offers=False)
    clusters = [await world.org(f"c{n}", nodes=(Resources(SLOTS, 65536),)) for n in range(CLUSTERS)]
    rtts, rates = ({c.name: between(*span) for c in clusters} for span in ((5, 150), (20_000, 500_000)))
    for cluster in clusters:
        (cluster.folder.apps / "work.toml").write_text(APP + 'reference.type = "file"\nsample.type = "file"')
        cluster.backend.speed = between(0.5, 2)
    world.wires.rtt_ms = lambda one, other: rtts.get(one, 0) + rtts.get(other, 0)
    await world.connect(home, *clusters)
    world.wires.bytes_per_s = lambda one, other: min(rates.get(one, math.inf), rates.get(other, math.inf))
    if not learning:
        home.agent._home.outlook.estimates = lambda job, spots: dict.fromkeys(spots, Estimate())
    session, client, path = home.session(), home.client(), world.root / "sample"
    for number in range(REFERENCES):
        path.write_bytes(draw.randbytes(REFERENCE_BYTES))
        await datasets.put(session, path, DataName("home", f"references/{number}"))
    sizes = [int(between(*SAMPLE_BYTES)) for _ in range(JOBS)]
    capacity = SLOTS * sum(cluster.backend.speed for cluster in clusters)
    every_s, ids = statistics.mean(sizes) * SECONDS_PER_BYTE / capacity / load, []
    for size in sizes:
        path.write_bytes(draw.randbytes(size))
        seconds = size * SECONDS_PER_BYTE * draw.lognormvariate(0, 0.15)
        reference = f"lake:home/references/{draw.randrange(REFERENCES)}"
        ids.append(
            (await client.submit("work", {"seconds": seconds, "reference": reference, "sample": path})).id
        )
        await asyncio.sleep(draw.expovariate(1 / every_s))
    records = home.agent._home.records
    while records.unsettled_ids():
        await asyncio.sleep(10)
    jobs = list(map(records.get, ids))
    assert {job.state for job in jobs} == {"Completed"}
    return statistics.mean(job.history[-1].at - job.submitted_at for job in jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--loads", type=float, nargs="+", default=(0.3, 0.6), help="Parts of all the capacity."
    )
    options = parser.parse_args()
    for load in options.loads:
        pairs = []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            pairs.append([])
            for learning in (False, True):
                with tempfile.TemporaryDirectory() as folder:
                    pairs[-1].append(
                        simulate(partial(mean_completion_s, load=load, learning=learning), Path(folder), seed)
                    )
            print(
                f"load {load:.0%}, seed {seed}: nearest free {pairs[-1][0]:.0f} s, ours {pairs[-1][1]:.0f} s",
                flush=True,
            )
        nearest, ours = (statistics.mean(column) for column in zip(*pairs, strict=True))
        print(
            f"load {load:.0%}: nearest free {nearest:.0f} s, ours {ours:.0f} s, {1 - ours / nearest:.0%} less"
        )


if __name__ == "__main__":
    main()
