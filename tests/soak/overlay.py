"""The overlay that every seed starts from: org `a` with two clusters, orgs `b` and `c`, and who allows whom."""

import shutil
from itertools import permutations

from lidc_agent.agent import keys
from lidc_agent.sim.backend import APP
from lidc_agent.sim.world import NODE, Machine, sees, simulate, until

ORG_OF = {"a": "a", "spare": "a", "b": "b", "c": "c"}
CPUS = NODE.cpu


def make_template(root):
    """Joining takes longer than a seed's faults, so it is done once."""

    async def found(world):
        a, b, c = [await world.org(name) for name in "abc"]
        await world.connect(a, b, c)
        spare = Machine(world, "spare")
        await spare.join(a.invite("cluster", "spare"))
        for path in spare.folder.apps.iterdir():
            path.unlink()
        (spare.folder.apps / "work.toml").write_text(APP)
        keys.make_issuer(spare.folder, a.folder.keystore.key_path("root"), spare.host)
        await spare.start()
        await Machine(world, "eve").join(a.invite("user", "eve"))
        await until(lambda: all(sees(x, y) == "alive" for x, y in permutations((a, b, c, spare), 2)))

    simulate(found, root, seed=-1)
    return root


class Terms:
    """Drawn at random, and kept here, apart from the agents, for the checkers."""

    def __init__(self, random):
        pairs = [(name, org) for name in ORG_OF for org in "abc" if org != ORG_OF[name]]
        # An org's clusters send alike, so that a job may go to the same places after a retirement.
        sends = {pair: random.random() < 0.85 for pair in permutations("abc", 2)}
        self.sends = {(name, org): sends[ORG_OF[name], org] for name, org in pairs}
        self.accepts = {pair: random.random() < 0.85 for pair in pairs}
        self.quota = {pair: random.choice((2, 3, CPUS)) for pair in pairs}

    def allow(self, home, runner):
        ours, theirs = ORG_OF[home], ORG_OF[runner]
        return ours == theirs or (self.sends[home, theirs] and self.accepts[runner, ours])

    def most_cpus(self, runner, org):
        return self.quota.get((runner, org), CPUS)


async def start_overlay(world, template, terms):
    shutil.copytree(template, world.root)
    machines = {name: Machine(world, name) for name in ORG_OF}
    keys = {org: machines[org].folder.keystore.identity("agent").principal.org.key for org in "abc"}
    for (name, org), sends in terms.sends.items():
        accept = f"[accept]\nquota.cpu = {terms.quota[name, org]}\n" * terms.accepts[name, org]
        text = f'key = "{keys[org]}"\n' + "[send]\n" * sends + accept
        (machines[name].folder.policies / f"{org}.toml").write_text(text)
    for machine in machines.values():
        await machine.start()
    return machines
