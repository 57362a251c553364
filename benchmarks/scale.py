"""Real agents in the simulator, on a matrix of real round-trip times. All times are virtual.

Agent n sits at host n of the shuffled matrix, modulo its size, half a millisecond behind that host. There are up to
20 orgs, all partners. Every cluster offers `work`, and one in a hundred also `rare`. A crash is a power cut: no
connection is closed. Jobs of `work` require another org. Agents look at their folders once a minute here, and
not once a second.
"""

import argparse
import asyncio
import gc
import itertools
import logging
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from lidc_agent.agent import reloading
from lidc_agent.errors import LidcError
from lidc_agent.grouping.hierarchy import WITHIN_MS, hierarchy
from lidc_agent.grouping.matrix import Matrix, read_matrix
from lidc_agent.grouping.methods import surveyed
from lidc_agent.host.clock import monotonic
from lidc_agent.protocol.jobs import WHY, OfJob
from simulator.backend import APP
from simulator.crowd import allow_all, crowd, name_of
from simulator.world import Machine, World, simulate, until


def spread(samples: Sequence[float]) -> str:
    return f"median {statistics.median(samples):.2f} s, most {max(samples):.2f} s, of {len(samples)}"


class Bench:
    def __init__(self, world: World, matrix: Matrix, count: int) -> None:
        self.world, self.count, self.random = world, count, random.Random(world.seed)
        hosts = self.random.sample(range(len(matrix.names)), len(matrix.names))
        usual_ms = statistics.median(ms for row in matrix.times_ms for ms in row if ms)

        def rtt_ms(one: str, other: str) -> float:
            a, b = (hosts[int(name[1:]) % len(hosts)] for name in (one, other))
            return 1 + (0 if a == b else matrix.rtt_ms(a, b) or usual_ms)

        world.wires.rtt_ms = rtt_ms

    async def start(self) -> None:
        self.machines = await crowd(
            self.world, self.count, min(20, self.count // 2), lambda n: ["work", *["rare"] * (n % 100 == 7)]
        )
        self.founders = [machine.agent.overlay.me for machine in self.machines[:20]]
        # A machine is listed once for each newcomer that it is letting in.
        self.inviting: list[Machine] = []
        gc.freeze()
        await asyncio.sleep(30)
        zones = self.machines[0].agent.overlay.view.layout.zones
        print(f"{self.count} agents in {len(zones)} zones of up to {max(len(zone.ring) for zone in zones)}")

    def layout(self) -> None:
        names = list(map(name_of, range(self.count)))
        places = surveyed(names, lambda a, b: self.world.wires.rtt_ms(names[a], names[b]), WITHIN_MS).places
        began = time.process_time()
        zones = hierarchy(places)
        print(f"{len(zones)} zones in {time.process_time() - began:.2f} s of processor time")

    def up(self) -> list[Machine]:
        return [machine for machine in self.machines if machine.agent]

    async def crash(self, machine: Machine) -> None:
        self.world.wires.dark.add(machine.name)
        await machine.kill()

    async def revive(self, machine: Machine) -> None:
        self.world.wires.dark.discard(machine.name)
        await machine.start()

    async def idle(self) -> None:
        before = self.world.wires.sent.copy()
        await asyncio.sleep(24)
        rates = {m: (self.world.wires.sent[m.name] - before[m.name]) / 24_000 for m in self.machines}
        view = self.machines[0].agent.overlay.view
        special = {
            *map(view.super_peer, view.layout.zones),
            *map(view.layout.by_tag.get, view.layout.dialable[:7]),
        }
        ordinary = sorted(
            rate for m, rate in rates.items() if view.layout.flat or m.agent.overlay.me not in special
        )
        print(
            f"idle: an ordinary agent sends a median of {statistics.median(ordinary):.1f} KB/s, and at most "
            f"{ordinary[-1]:.1f}; {sum(rate < 5 for rate in ordinary) / len(ordinary):.1%} send under 5; "
            f"the busiest of all {max(rates.values()):.1f}"
        )

    async def crashes(self) -> None:
        async def noticed(machine: Machine) -> float:
            me, view = machine.agent.overlay.me, machine.agent.overlay.view
            zone = [m for m in self.up() if view.is_near(m.agent.overlay.me) and m is not machine]
            await self.crash(machine)
            return await until(
                lambda: all(not m.agent or not m.agent.overlay.view.is_usable(me) for m in zone)
            )

        times, view = [], self.machines[0].agent.overlay.view
        heads = [m for m in self.up() if m.agent.overlay.me in map(view.super_peer, view.layout.zones)]
        at_once = max(1, self.count // 100)
        for turn in range(10 if at_once == 1 else 2):
            victims = {*self.random.sample(self.up(), at_once), *heads[turn : turn + 1] * (turn < 2)}
            times += await asyncio.gather(*map(noticed, sorted(victims, key=lambda m: m.name)))
            for victim in sorted(victims, key=lambda m: m.name):
                await self.revive(victim)
            await asyncio.sleep(4 + self.random.random())
        print(f"a crash is known in all its zone: {spread(times)}")

    async def newcomers(self) -> None:
        known, given = [], []
        for number in range(self.count, self.count + 5):
            new = await self.enrol(number)
            others, began = self.up(), monotonic()
            await new.start()

            async def give(machine: Machine, app: str = new.name, began: float = began) -> None:
                await until(lambda: machine.agent.overlay.view.offering(app))
                asked = monotonic()
                given.append(asked - began + await self.granted(machine, app, 0))

            async with asyncio.TaskGroup() as giving:
                for machine in self.random.sample(others, 4):
                    giving.create_task(give(machine))
                known.append(
                    await until(lambda: all(m.agent.overlay.view.offering(new.name) for m in others))  # noqa: B023
                )
            self.machines.append(new)
        print(f"from a newcomer's start until every agent knows its app: {spread(known)}")
        print(f"and until a job from an agent at random is granted to it: {spread(given)}")

    async def enrol(self, number: int) -> Machine:
        """A new cluster with an app of its own. It has joined, and is not started."""
        new = Machine(self.world, name_of(number))
        inviter = self.random.choice([m for m in self.machines[: min(20, self.count // 2)] if m.agent])
        self.inviting.append(inviter)
        await new.join(inviter.invite("cluster", new.name))
        self.inviting.remove(inviter)
        allow_all(new, self.founders)
        (new.folder.apps / "new.toml").write_text(APP.replace('"work"\n', f'"{new.name}"\n', 1))
        return new

    async def granted(self, home: Machine, app: str, seconds: int, require: str = "") -> float:
        job, session = await home.client().submit(app, {"seconds": seconds}, require=require), home.session()
        while True:
            history = (await session.call_home(job.id, WHY, OfJob(job.id))).history
            if grants := [note.at for note in history if note.text.startswith("granted")]:
                return grants[0] - history[0].at
            await asyncio.sleep(0.5)

    async def churn(self, seconds: int) -> None:
        """Each minute a tenth crash, and start again a minute later. One in five is gone, and a new cluster joins."""
        numbers = itertools.count(len(self.machines))

        async def come_and_go(machine: Machine) -> None:
            await self.crash(machine)
            if machine in rare or self.random.random() < 0.8:
                await asyncio.sleep(60)
                return await self.revive(machine)
            new = await self.enrol(next(numbers))
            (new.folder.apps / "work.toml").write_text(APP)
            await new.start()
            return self.machines.append(new)

        async def job(home: Machine, app: str) -> None:
            try:
                async with asyncio.timeout(20):
                    times[app].append(
                        await self.granted(home, app, 5, "TARGET.Org != MY.Org" * (app == "work"))
                    )
            except (TimeoutError, LidcError):
                times[app].append(20)
            finally:
                homes.discard(home)

        times, homes, tasks = {"work": [], "rare": []}, set(), []
        rare = {machine for machine in self.machines if (machine.folder.apps / "rare.toml").exists()}
        for step in range(seconds * 5):
            if (step * self.count) // 3000 != ((step + 1) * self.count) // 3000:
                last = rare if sum(bool(machine.agent) for machine in rare) == 1 else set()
                spared = {*homes, *last, *self.inviting}
                victim = self.random.choice([m for m in self.up() if m not in spared])
                tasks.append(asyncio.create_task(come_and_go(victim)))
            await asyncio.sleep(0.2)
            home = self.random.choice([m for m in self.up() if m not in homes])
            app = "rare" if self.random.random() < 0.25 * min(1, len(rare) / 4) else "work"
            if step % (1 if self.count > 10 else 2) == 0:
                homes.add(home)
                tasks.append(asyncio.create_task(job(home, app)))
        await until(lambda: not homes)
        print(f"churn: {len(self.machines) - self.count - 5} agents left for good, and as many joined")
        for label, samples in (
            ("all jobs", times["work"] + times["rare"]),
            ("jobs of the rare app", times["rare"]),
        ):
            if samples:
                quick = sum(t <= 2 for t in samples) / len(samples)
                print(f"churn, {label}: {quick:.1%} granted within 2 s; {spread(samples)}")
        for task in tasks:
            task.result() if task.done() else task.cancel()

    async def loss(self, seconds: int) -> None:
        evicted = set()
        for machine in self.machines:
            machine.agent.overlay.view.cluster_changed.connect(
                lambda cluster: cluster.usable or evicted.add(cluster.principal)
            )
        self.world.wires.tap = lambda one, other, packet: (
            [packet] * (one == other or self.random.random() >= 0.05)
        )
        await asyncio.sleep(seconds)
        print(
            f"{len(evicted)} agents were taken for dead by anyone, in {seconds} s in which 5 % of packets were lost"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", type=Path)
    parser.add_argument("--unit", default="ms")
    parser.add_argument("--agents", type=int, default=100)
    parser.add_argument("--churn", type=int, default=120, metavar="SECONDS")
    parser.add_argument("--loss", type=int, metavar="SECONDS", help="measure only this")
    parser.add_argument("--layout", action="store_true", help="measure only the time to compute the layout")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    reloading.WATCH_EVERY_S = 60
    gc.set_threshold(100_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def scenario(world: World) -> None:
        bench = Bench(world, read_matrix(given.matrix, given.unit), given.agents)
        if given.layout:
            return bench.layout()
        await bench.start()
        if given.loss:
            return await bench.loss(given.loss)
        for part in (bench.idle, bench.crashes, bench.newcomers):
            await part()
        return await bench.churn(given.churn)

    with tempfile.TemporaryDirectory() as folder:
        simulate(scenario, Path(folder), given.seed)


if __name__ == "__main__":
    main()
