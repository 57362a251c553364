"""Five orgs' agents, each in a network namespace of its own, and what can be done to them."""

import asyncio
import signal
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, permutations

import psutil

from lidc_agent.folder.layout import Folder
from tests.lab.hosts import Internet
from tests.lab.namespaces import TIED, Lab
from tests.processes import SHELL_APP, UNISOLATED, Site

ORGS = {f"o{number}": number for number in range(1, 6)}
DELAY_MS = 10
# A round has one fault of each kind, and all of them begin within this time.
ROUND_S = 5.0
# From a hiccup to past the time after which peers call an agent dead.
LONGEST_S = (0.2, 2.0, 6.0, 12.0)
# One fault of a round outlasts the shortest lease, and each kind has its turn.
OUTAGE_S = (14.0, 20.0)
KINDS = ("cut", "pause", "kill", "crash")


class Overlay(ExitStack):
    def __init__(self, root):
        super().__init__()
        self.sites = {name: Site(root, name) for name in ORGS}
        self.faults = Counter()
        self.violations = []
        self.had_a_round = asyncio.Event()

    def start(self):
        self._internet = Internet(self.enter_context(Lab()), DELAY_MS)
        for name, site in self.sites.items():
            site.prefix = [*TIED, *self._internet.host(ORGS[name], ORGS[name] % 2)]
            offered = "--cpu", 4, "--mem", "8GiB", *UNISOLATED  # Jobs count their starts in a shared folder.
            site.lidc("init", "--org", name, "--cluster", "main", "--listen", "0.0.0.0:6464", *offered)
            (site.dir / "apps" / "sh.toml").write_text(SHELL_APP)
        for site, partner in permutations(self.sites.values(), 2):
            key = Folder(partner.dir).keystore.identity("agent").principal.org.key
            (site.dir / "policies" / f"{partner.name}.toml").write_text(f'key = "{key}"\n[send]\n[accept]\n')
        for site in self.sites.values():
            self.callback(self._kill, site.start())
        first, *others = self.sites.values()
        for site in others:
            site.lidc("join", first.lidc("invite").stdout.strip())

    async def storm(self, random):
        """Until cancelled, which also ends the faults that are under way."""
        for longest in cycle(KINDS):
            killed, crashed, paused = random.sample(list(self.sites.values()), 3)
            faults = {
                "kill": self.killed(killed),
                "crash": self.crashed(crashed),
                "pause": self.paused(paused),
                "cut": self.cut(random.sample(list(ORGS.values()), random.randint(1, 2))),
            }
            async with asyncio.TaskGroup() as group:
                for kind, fault in faults.items():
                    after_s, for_s = random.uniform(0, ROUND_S), random.uniform(0, random.choice(LONGEST_S))
                    if kind == longest:
                        for_s = random.uniform(*OUTAGE_S)
                    group.create_task(self._inflict(kind, fault, after_s, for_s))
            self.had_a_round.set()

    @contextmanager
    def killed(self, site):
        """kill -9. Its jobs run on."""
        self._kill(site)
        try:
            yield
        finally:
            site.spawn()

    @contextmanager
    def crashed(self, site):
        """The jobs that it has launched die with it. That loses attempts, and so calls on the retries."""
        descendants = psutil.Process(site.process.pid).children(recursive=True)
        with self.killed(site):
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            yield

    @contextmanager
    def paused(self, site):
        site.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            site.process.send_signal(signal.SIGCONT)

    @contextmanager
    def cut(self, numbers):
        self._internet.isolate(numbers)
        try:
            yield
        finally:
            self._internet.heal(numbers)

    async def _inflict(self, kind, fault, after_s, for_s):
        await asyncio.sleep(after_s)
        with fault:
            self.faults[kind] += 1
            await asyncio.sleep(for_s)

    def _kill(self, site):
        if (status := site.stop(kill=True)) != -signal.SIGKILL:
            self.violations.append(f"{site.name} had ended by itself, with status {status}")
