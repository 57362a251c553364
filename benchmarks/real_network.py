"""The simulator beside a dozen real agents in network namespaces. Needs root, nftables and wirefilter.

Both have two sites of six, 40 ms apart, with one host at each behind NAT. Three hosts are cut off, and then one is.
"""

import asyncio
import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lidc_agent.client.session import Session
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW
from simulator.world import World, sees, simulate, until
from tests.lab.hosts import Internet
from tests.lab.namespaces import Lab
from tests.processes import SHELL_APP, Sites, eventually

HOSTS, HIDDEN, CUT_OFF, CRASHED = range(1, 13), (6, 12), (4, 5, 9), 3
DELAY_MS = 40


@dataclass
class Figures:
    groups: list[list[int]]
    far_rtt_ms: float
    crash_s: float
    merge_s: float


def numbered(groups: list[list[str]]) -> list[list[int]]:
    return sorted(sorted(int(name[1:].partition("/")[0]) for name in group) for group in groups)


async def simulated(world: World) -> Figures:
    world.wires.rtt_ms = lambda one, other: 1 + DELAY_MS * ((int(one[1:]) > 6) != (int(other[1:]) > 6))
    hosts = {n: await world.org(f"o{n}", settings={"listen": None} if n in HIDDEN else None) for n in HOSTS}
    for number in HOSTS[1:]:
        await hosts[number].join(hosts[1].invite())
    await asyncio.sleep(20)
    view = hosts[1].agent.overlay.view
    groups = numbered(
        [[str(peer) for site in group for peer in site] for zone in view.layout.tree for group in zone]
    )
    for one in CUT_OFF:
        for other in set(HOSTS) - set(CUT_OFF):
            world.wires.cut(f"o{one}", f"o{other}")
    await asyncio.sleep(40)
    world.wires.heal()
    merge_s = await until(lambda: all(sees(hosts[a], hosts[b]) != "dead" for a in HOSTS for b in HOSTS))
    await asyncio.sleep(20)
    world.wires.dark.add(f"o{CRASHED}")
    crash_s = await until(
        lambda: all(sees(hosts[n], hosts[CRASHED]) == "dead" for n in HOSTS if n != CRASHED)
    )
    return Figures(groups, view.rtt_ms(view.clusters[hosts[7].agent.overlay.me]), crash_s, merge_s)


class Real:
    def __init__(self, lab: Lab, sites: Sites) -> None:
        self.internet, self.sites = Internet(lab, DELAY_MS), {}
        for n in HOSTS:
            prefix = self.internet.host(n, int(n > 6), hidden=n in HIDDEN)
            apps = {"sh.toml": SHELL_APP} if n == HIDDEN[1] else {}
            self.sites[n] = sites.org(f"o{n}", "--listen", f"0.0.0.0:{6400 + n}", apps=apps, prefix=prefix)
        for n in HOSTS[1:]:
            self.sites[n].lidc("join", self.sites[1].lidc("invite").stdout.strip())

    def groups(self, number: int) -> list[list[int]]:
        return numbered(self.sites[number].json("groups")["groups"])

    def dead(self, number: int) -> set[int]:
        """Asked from this process, since starting a command takes longer than what is measured."""

        async def ask() -> set[int]:
            session = Session.of(Folder(self.sites[number].dir))
            try:
                seen = await session.call(OVERVIEW, Nothing())
            finally:
                await session.close()
            return {int(view.cluster.org.name[1:]) for view in seen.clusters if view.state == "dead"}

        return asyncio.run(ask())

    def job_between(self, home: int, runner: int) -> str:
        self.sites[home].lidc("allow", f"o{runner}")
        self.sites[runner].lidc("allow", f"o{home}")
        return self.sites[home].json("run", "sh", "script=true")["cluster"]

    def measure(self) -> Figures:
        def timed(condition: Callable[[], bool]) -> float:
            began = time.monotonic()
            eventually(condition, 120, longest_pause_s=0)
            return time.monotonic() - began

        time.sleep(20)
        groups, [far] = self.groups(1), [p for p in self.sites[1].json("peers") if p["cluster"] == "o7/main"]
        self.internet.isolate(CUT_OFF)
        time.sleep(40)
        self.internet.heal(CUT_OFF)
        merge_s = timed(lambda: not any(map(self.dead, HOSTS)))
        time.sleep(20)
        self.internet.isolate([CRASHED])
        crash_s = timed(lambda: all(CRASHED in self.dead(n) for n in HOSTS if n != CRASHED))
        return Figures(groups, far["rtt_ms"], crash_s, merge_s)


def main() -> None:
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory(prefix="lidc-") as folder,
        Lab() as lab,
        Sites(Path(folder), forks=False) as sites,
    ):
        found = {"simulated": simulate(simulated, Path(folder, "world")), "real": Real(lab, sites).measure()}
    for name, figures in found.items():
        print(f"{name}: groups {figures.groups}; {figures.far_rtt_ms:.1f} ms between the sites;")
        print(f"    a crash is known to all in {figures.crash_s:.1f} s;")
        print(f"    a healed partition merges in {figures.merge_s:.1f} s")


if __name__ == "__main__":
    main()
