"""Two orgs with shares 3 and 1 saturate a simulated cluster. The second has two homes, and submits first."""

import asyncio
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from lidc_agent.host.clock import monotonic
from lidc_agent.protocol.resources import Resources
from simulator.world import Machine, World, simulate

SPAN_S = 1200
# The cluster's CPUs, and the CPUs and seconds of each org's jobs.
CASES = (
    (1, (1, 20), (1, 20)),
    (16, (1, 100), (1, 100)),
    (8, (1, 30), (1, 110)),
    (8, (4, 40), (1, 50)),
    (8, (1, 50), (3, 40)),
)


async def split(
    world: World, cpus: int, first: tuple[int, int], second: tuple[int, int]
) -> tuple[float, float]:
    """The ratio of the CPU time that the backend gave them, and the part of the cluster's that was used."""
    a, b, b2 = await world.org("a", offers=False), await world.org("b", offers=False), Machine(world, "b2")
    c = await world.org("c", nodes=(Resources(cpus, 65536),))
    await world.connect(a, b, c)
    await b2.join(b.invite("cluster", "b2"))
    await b2.start()
    await b2.allow("c")
    await c.allow("a", "[accept]\nshare = 3")
    for machine, (cpu, seconds), part in ((b, second, 0.2), (b2, second, 0.2), (a, first, 0.9)):
        client = machine.client()
        for _ in range(int(part * cpus * SPAN_S / cpu / seconds) + 8):
            await client.submit("work", {"seconds": seconds}, cpu=cpu)
    await asyncio.sleep(SPAN_S)
    used: Counter[str] = Counter()
    for at, task in c.backend.launches:
        used[task.owner] += task.resources.cpu * min(float(task.values["seconds"][0]), monotonic() - at)
    return used["ada@a"] / used["ada@b"], used.total() / cpus / SPAN_S


def main() -> None:
    for cpus, first, second in CASES:
        with tempfile.TemporaryDirectory() as folder:
            ratio, used = simulate(partial(split, cpus=cpus, first=first, second=second), Path(folder))
        print(
            f"{cpus:2} CPUs; jobs of (CPUs, s) {first} and {second}: split {ratio:.2f} to 1, {used:.0%} in use"
        )


if __name__ == "__main__":
    main()
