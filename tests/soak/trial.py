"""One seed: random jobs in a storm of faults, then a calm. It only takes notes; `checkers` judges them."""

import asyncio
import logging
import random
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from unittest.mock import patch

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.net.packet import Nack
from lidc_agent.protocol.jobs import FINAL
from simulator.world import Machine, simulate, until
from tests.soak.faults import Faults
from tests.soak.overlay import LARGE, ORG_OF, SHAPES, Terms, start_overlay

CALM_S = 200
SECRET = b"secret of "


@dataclass
class Plan:
    name: str
    home: str
    cpu: int
    seconds: float
    exit: int
    retries: int
    # The org that its constraint rules out.
    avoids: str | None
    input: bytes
    # The rest is what became of it, as its owner saw it.
    id: str | None = None
    # Its id came back with a warning that the standby has no copy.
    uncopied: bool = False
    taken_at: float = 0.0
    forgotten: bool = False
    seen: list = field(default_factory=list)
    cancelled: bool = False
    output: bytes | None = None
    results: list = field(default_factory=list)


@dataclass(frozen=True)
class Start:
    at: float
    cluster: str
    name: str
    attempt: str
    # The CPUs then in use there, this job's among them, by the name of each job.
    busy: tuple


@dataclass
class Notes:
    terms: Terms
    plans: dict = field(default_factory=dict)
    starts: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    overheard: list = field(default_factory=list)
    pried: list = field(default_factory=list)
    # By cluster, the jobs whose input is on its disk at the end.
    holds: dict = field(default_factory=dict)
    leftovers: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    newcomer: str | None = None
    recovered: dict = field(default_factory=dict)
    recovered_until: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)

    def may_run(self, plan, cluster):
        within = plan.cpu <= self.terms.most_cpus(cluster, ORG_OF[plan.home])
        return self.terms.allow(plan.home, cluster) and ORG_OF[cluster] != plan.avoids and within


class _Errors(logging.Handler):
    def __init__(self, errors):
        super().__init__(logging.ERROR)
        self._errors = errors

    def emit(self, record):
        self._errors.append(self.format(record))


def run_trial(seed, templates, root, only=None):
    """`only` lists the kinds of fault, in place of all."""
    chance, shape = random.Random(seed), SHAPES[seed % len(SHAPES)]
    notes = Notes(Terms(shape, chance))
    logging.getLogger().addHandler(handler := _Errors(notes.errors))
    try:
        # Leases shorter than a user may set run out in many more of the seeds.
        with patch("lidc_agent.protocol.request.LEAST_LEASE_S", 1):
            simulate(lambda world: Trial(world, shape, notes, chance).run(templates, only), root, seed)
    finally:
        logging.getLogger().removeHandler(handler)
        shutil.rmtree(root, ignore_errors=True)
    return notes


class Trial:
    def __init__(self, world, shape, notes, chance):
        self.world, self.shape, self.notes, self.random = world, shape, notes, chance
        # Half of the jobs come at one instant, so that they contend.
        self.rush_at = chance.uniform(0, shape.storm_s / 2)

    async def run(self, templates, only):
        world, notes = self.world, self.notes
        rtts = {frozenset((x, y)): self.random.choice((1, 20, 150)) for x in ORG_OF for y in ORG_OF}
        world.wires.rtt_ms = lambda x, y: rtts.get(frozenset((x, y)), 10) * (x != y)
        self.machines = await start_overlay(world, templates, self.shape, notes.terms)
        for name, machine in self.machines.items():
            machine.backend.on_start = lambda task, name=name: self._started(name, task)
        faults = Faults(world, self.machines, self.random, self._overhear)
        notes.recovered, notes.recovered_until = faults.recovered, faults.recovered_until
        notes.faults = faults.counts
        plans = [self._plan(f"job{number}") for number in range(self.random.randint(2, self.shape.most_jobs))]
        notes.plans = {plan.name: plan for plan in plans}
        self.retired = lambda: bool(faults.counts["retire"])
        await asyncio.gather(faults.storm(self.shape, only), *map(self._use, plans))
        await self._calm([plan for plan in plans if plan.id])
        await self._pry([plan for plan in plans if plan.output is not None][:1])
        self._look_at_disks()
        if self.shape is LARGE:
            await self._welcome_newcomer()

    def _plan(self, name):
        choice = self.random.choice
        home = choice(("a", *self.shape.orgs))
        plan = Plan(
            name,
            home,
            choice((1, 2, 3)),
            self.random.uniform(0, self.shape.storm_s * choice((0.02, 1, 2))),
            choice((0, 0, 0, 0, 3)),
            choice((0, 0, 1, 3)),
            choice((None, ORG_OF[home], ORG_OF[home], choice(self.shape.orgs))),
            choice((b"", SECRET + name.encode() + b"." * choice((1, 20_000)))),
        )
        lasting = set(self.shape.clusters) - {"a"} if "spare" in self.shape.clusters else self.shape.clusters
        if not any(self.notes.may_run(plan, cluster) for cluster in lasting):
            plan.avoids = None
        return plan

    def _started(self, cluster, task):
        backend = self.machines[cluster].backend
        running = [other for _, other in backend.launches if other.workspace in backend.running]
        busy = tuple((other.values["text"][0], other.resources.cpu) for other in running)
        self.notes.starts.append(
            Start(monotonic(), cluster, task.values["text"][0], task.workspace.root.name, busy)
        )

    def _overhear(self, packet):
        if SECRET in (packet.interest if isinstance(packet, Nack) else packet).wire:
            self.notes.overheard.append(packet)

    def _client(self, plan):
        machine = self.machines[plan.home]
        return machine.client(self.machines["spare"] if plan.home == "a" and self.retired() else None)

    async def _noting(self, work):
        try:
            return await asyncio.wait_for(work, 30)
        except LidcError as error:
            self.notes.refusals.append(str(error))
        except TimeoutError:
            pass  # A transfer is patient for ten minutes, and its user is not.
        return None

    async def _look(self, plan, client):
        if job := await self._noting(client.status(plan.id)):
            plan.seen.append(job)
        return job

    async def _use(self, plan):
        await asyncio.sleep(self.random.choice((self.rush_at, self.random.uniform(0, self.shape.storm_s))))
        params = {"seconds": plan.seconds, "exit": plan.exit, "text": plan.name}
        if plan.input:
            params["input"] = self.world.root / f"{plan.name}.in"
            params["input"].write_bytes(plan.input)
        client, require = self._client(plan), plan.avoids and f'TARGET.Org != "{plan.avoids}"'
        options = {
            "cpu": plan.cpu,
            "retries": plan.retries,
            "lease": self.random.choice(("2s", "2s", "10s")),
            "require": require,
        }
        if not (job := await self._noting(client.submit("work", params, **options))):
            return
        plan.id, plan.uncopied, plan.taken_at = job.id, bool(job.warning), monotonic()
        plan.seen.append(job)
        for _ in range(2):
            await asyncio.sleep(self.random.uniform(0, self.random.choice((0.3, self.shape.storm_s))))
            if self.random.random() < 0.08:
                plan.cancelled = True
                plan.seen += filter(None, [await self._noting(client.cancel(plan.id))])
            await self._look(plan, client)

    async def _calm(self, plans):
        await asyncio.gather(*map(self._see_through, plans))
        up = [machine for machine in self.machines.values() if machine.agent]
        with suppress(TimeoutError):
            await until(lambda: not any(map(_leftovers, up)), CALM_S)
        self.notes.leftovers = [f"{machine.name}: {name}" for machine in up for name in _leftovers(machine)]
        for plan in plans:
            await self._look(plan, self._client(plan))

    async def _see_through(self, plan):
        client, began = self._client(plan), monotonic()
        while monotonic() - began < CALM_S:
            job = await self._look(plan, client)
            if job and job.state in FINAL and not job.provisional:
                break
            if job is None and "has no job" in self.notes.refusals[-1] and monotonic() - began > 8:
                plan.forgotten = True
                return
            await asyncio.sleep(1 + (monotonic() - began) / 8)
        if job and job.state == "Completed":
            paths = await self._noting(client.fetch(plan.id, self.world.root / plan.name))
            plan.output = paths[0].read_bytes() if paths else None

    async def _pry(self, plans):
        """Another user of the owner's org, or of another, asks at the job's home."""
        for plan in plans:
            home = self.machines["spare" if plan.home == "a" and self.retired() else plan.home]
            client = Machine(self.world, "eve").client(home)
            for ask in (
                client.status(plan.id),
                anext(client.logs(plan.id)),
                client.fetch(plan.id, home.root / "x"),
            ):
                with suppress(LidcError):
                    self.notes.pried.append(await ask)

    def _look_at_disks(self):
        for name, machine in self.machines.items():
            folder = machine.folder
            found = b"".join(
                p.read_bytes() for top in (folder.lake, folder.work) for p in top.rglob("*") if p.is_file()
            )
            self.notes.holds[name] = [
                plan.name for plan in self.notes.plans.values() if plan.input and plan.input in found
            ]
            database = folder.database()
            for plan in self.notes.plans.values():
                query = "SELECT path FROM datasets WHERE path LIKE ? || '/%/results'"
                plan.results += [row[0] for row in database.execute(query, f"jobs/{plan.id}")]
            database.close()

    async def _welcome_newcomer(self):
        """With any one agent gone, the first included."""
        up = [name for name in ORG_OF if not (name == "a" and self.retired())]
        gone, inviter, runner = (self.machines[name] for name in self.random.sample(up, 3))
        await gone.kill()
        runner.backend.on_start = lambda task: None
        newcomer = await self.world.org("new", offers=False)
        try:
            await newcomer.join(inviter.invite())
            await until(lambda: any(peer.org.name == "new" for peer in runner.agent.overlay.view.clusters))
            await newcomer.allow(ORG_OF[runner.name])
            await runner.allow("new")
            client = newcomer.client()
            self.notes.newcomer = (await client.wait(await client.submit("work"), CALM_S)).state
        except (LidcError, TimeoutError) as error:
            self.notes.newcomer = repr(error)


def _leftovers(machine):
    work = machine.folder.work
    return [space.root.name for space in machine.backend.running] or sorted(p.name for p in work.glob("*"))
