"""The databases of a home and a runner after many trivial jobs, before and after `keep_jobs`, in the simulator."""

import argparse
import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

from simulator.world import Machine, World, simulate, until


async def swept(machine: Machine, before: float) -> tuple[float, float]:
    """The file's megabytes after a sweep, and the most processor time, in ms, between two turns of another task."""
    assert machine.agent
    sweep, longest_s = asyncio.create_task(machine.agent.retention.sweep(before)), 0.0
    while not sweep.done():
        began = time.process_time()
        await asyncio.sleep(0.02)
        longest_s = max(longest_s, time.process_time() - began)
    await sweep
    return machine.folder.database_path.stat().st_size / 1e6, 1000 * longest_s


async def measure(count: int, world: World) -> None:
    home, runner = await world.org("home", offers=False), await world.org("runner")
    await world.connect(home, runner)
    client = home.client()
    for start in range(0, count, 100):
        await asyncio.gather(*(client.submit("work") for _ in range(min(100, count - start))))
    assert home.agent
    jobs = home.agent.home.jobs
    await until(lambda: not jobs.unfinished, 3600)
    assert jobs.count("Completed") == count
    await home.agent._lake.catalog.expire(0)  # As `keep_results` would.
    await asyncio.sleep(5)
    print("agent    MB before   MB after   longest step, ms")
    for machine in (home, runner):
        (full, _), (left, longest_ms) = await swept(machine, 0), await swept(machine, machine.host.now())
        print(f"{machine.name:8} {full:9.2f} {left:10.2f} {longest_ms:18.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=3300)
    with tempfile.TemporaryDirectory() as root:
        simulate(partial(measure, parser.parse_args().jobs), Path(root))


if __name__ == "__main__":
    main()
