"""The overlays that seeds start from, and who allows whom in them."""

import shutil
from dataclasses import dataclass
from functools import partial
from itertools import permutations

from simulator.backend import APP
from simulator.world import NODE, Machine, sees, simulate, until

ORG_OF = {"a": "a", "spare": "a", "b": "b", "c": "c"}
CPUS = NODE.cpu


@dataclass(frozen=True)
class Shape:
    clusters: tuple
    most_jobs: int
    most_faults: int
    storm_s: float

    @property
    def orgs(self):
        return [name for name in self.clusters if ORG_OF[name] == name]


# A seed's last digit chooses. Small ones are cheap, and what they find is easy to read.
LARGE = Shape(("a", "spare", "b", "c"), 10, 10, 8)
SHAPES = (
    LARGE,
    *[Shape(names, 4, 4, 2) for names in [("a", "b"), ("a", "spare", "b")] * 4 + [("a", "b", "c")]],
)


def make_templates(root):
    """Joining takes longer than a seed's faults, so it is done once."""

    async def found(shape, world):
        a, *others = [await world.org(name) for name in shape.orgs]
        await world.connect(a, *others)
        if "spare" in shape.clusters:
            await (spare := Machine(world, "spare")).join(a.invite("cluster", "spare"))
            for path in spare.folder.apps.iterdir():
                path.unlink()
            (spare.folder.apps / "work.toml").write_text(APP)
            await spare.start()
        await until(lambda: all(sees(x, y) == "alive" for x, y in permutations(world.machines.values(), 2)))
        await Machine(world, "eve").join(a.invite("user", "eve"))

    for shape in set(SHAPES):
        simulate(partial(found, shape), root / "-".join(shape.clusters), seed=-1)
    return root


class Terms:
    """Drawn at random, and kept here, apart from the agents, for the checkers."""

    def __init__(self, shape, random):
        pairs = [(name, org) for name in shape.clusters for org in shape.orgs if org != ORG_OF[name]]
        # An org's clusters send alike, so that a job may go to the same places after a retirement.
        sends = {pair: random.random() < 0.9 for pair in permutations(shape.orgs, 2)}
        self.sends = {(name, org): sends[ORG_OF[name], org] for name, org in pairs}
        self.accepts = {pair: random.random() < 0.9 for pair in pairs}
        self.quota = {pair: random.choice((2, 3, CPUS, CPUS)) for pair in pairs}

    def allow(self, home, runner):
        ours, theirs = ORG_OF[home], ORG_OF[runner]
        return ours == theirs or (self.sends[home, theirs] and self.accepts[runner, ours])

    def most_cpus(self, runner, org):
        return self.quota.get((runner, org), CPUS)


async def start_overlay(world, templates, shape, terms):
    shutil.copytree(templates / "-".join(shape.clusters), world.root)
    machines = {name: Machine(world, name) for name in shape.clusters}
    for machine in machines.values():
        machine.disk.may_lose_power = True
    keys = {org: machines[org].folder.keystore.identity("agent").principal.org.key for org in shape.orgs}
    for (name, org), sends in terms.sends.items():
        accept = f"[accept]\nquota.cpu = {terms.quota[name, org]}\n" * terms.accepts[name, org]
        text = f'key = "{keys[org]}"\n' + "[send]\n" * sends + accept
        (machines[name].folder.policies / f"{org}.toml").write_text(text)
    for machine in machines.values():
        await machine.start()
    return machines
