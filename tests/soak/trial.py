"""One seed: random jobs in a storm of faults, then a calm. It only takes notes; `checkers` judges them."""

import asyncio
import logging
import math
import random
import shutil
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from unittest.mock import patch

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.net.packet import Nack
from lidc_agent.protocol import control
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.data import JOBS, RESULTS
from lidc_agent.protocol.jobs import FINAL
from simulator.world import Machine, simulate, until
from tests.soak.faults import Faults, WillNotStart
from tests.soak.overlay import ORG_OF, SHAPES, Terms, start_overlay

CALM_S = 200
# Turns of the event loop at one instant.
SPINNING_TURNS = 10_000
SECRET = b"secret of "
# The text of a chain's second step, whose program writes that and then the first step's output.
NEXT = "after "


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
    input: bytes = field(repr=False)
    # The plan whose output it reads, and the one that it is a retry of.
    after: "Plan | None" = field(default=None, repr=False)
    retry_of: "Plan | None" = field(default=None, repr=False)
    # The rest is what became of it, as its owner saw it.
    id: str | None = None
    # It was submitted to the standby after its home was retired, so the loss of that home excuses nothing.
    after_takeover: bool = False
    # Its id came back with a warning that the standby has no copy.
    uncopied: bool = False
    taken_at: float = 0.0
    # When its owner first heard that it had ended.
    ended_by: float = math.inf
    forgotten: bool = False
    seen: list = field(default_factory=list)
    cancelled: bool = False
    retried: bool = False
    refusal: str = ""
    output: bytes | None = field(default=None, repr=False)
    # By cluster, the names of its results in that cluster's lake.
    results: dict = field(default_factory=dict)


_REQUEST = ("name", "home", "cpu", "seconds", "exit", "retries", "avoids", "input")


@dataclass(frozen=True)
class Start:
    at: float
    cluster: str
    name: str
    attempt: str
    # The CPUs then in use there, this job's among them, by the name of each job.
    busy: tuple
    # The backend chose the moment, and not the agent.
    was_queued: bool

    @property
    def job(self):
        return self.attempt.rpartition("-")[0]


@dataclass(frozen=True)
class Closed:
    """A time in which a cluster's admin had its word that it would not start this job, or with None any job."""

    cluster: str
    job: str | None
    since: float
    until: float = math.inf


@dataclass
class Notes:
    terms: Terms
    plans: dict = field(default_factory=dict)
    starts: list = field(default_factory=list)
    closed: list = field(default_factory=list)
    # The jobs that an admin has tried to cancel.
    barred: set = field(default_factory=set)
    refusals: list = field(default_factory=list)
    overheard: list = field(default_factory=list)
    pried: list = field(default_factory=list)
    # By cluster, the jobs whose input is on its disk at the end.
    holds: dict = field(default_factory=dict)
    leftovers: list = field(default_factory=list)
    unstartable: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    newcomer: str | None = None
    recovered: dict = field(default_factory=dict)
    recovered_until: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    calls: dict = field(default_factory=dict)

    def may_run(self, plan, cluster):
        within = plan.cpu <= self.terms.most_cpus(cluster, ORG_OF[plan.home])
        return self.terms.allow(plan.home, cluster) and ORG_OF[cluster] != plan.avoids and within


class _Errors(logging.Handler):
    def __init__(self, errors):
        super().__init__(logging.ERROR)
        self._errors = errors

    def emit(self, record):
        self._errors.append(self.format(record))


def run_trial(seed, templates, root, only=None, shape=None):
    """`only` lists the kinds of fault, in place of all."""
    chance, shape = random.Random(seed), shape or SHAPES[seed % len(SHAPES)]
    notes = Notes(Terms(shape, chance))
    logging.getLogger().addHandler(handler := _Errors(notes.errors))
    try:
        # Leases shorter than a user may set run out in many more of the seeds.
        # And no home here is fickle, so the limit on that would only hide a runner that guesses wrong for ever.
        with (
            patch("lidc_agent.protocol.request.LEAST_LEASE_S", 1),
            patch("lidc_agent.runner.capacity.fair_share.MOST_TURNS_DECLINED", math.inf),
            # A batch's id depends on the user's working folder, and a seed must replay from any checkout.
            chdir("/"),
        ):
            simulate(lambda world: Trial(world, shape, notes, chance).run(templates, only), root, seed)
    except* WillNotStart as errors:
        notes.unstartable += map(str, errors.exceptions)
    finally:
        logging.getLogger().removeHandler(handler)
        shutil.rmtree(root, ignore_errors=True)
    return notes


class Trial:
    def __init__(self, world, shape, notes, chance):
        self.world, self.shape, self.notes, self.random = world, shape, notes, chance
        # Half of the jobs come at one instant, so that they contend.
        self.rush_at = chance.uniform(0, shape.storm_s / 2)
        self._names, self._to_resume = {}, []

    async def run(self, templates, only):
        world, notes = self.world, self.notes
        asyncio.get_running_loop().take_for_spinning(SPINNING_TURNS)
        rtts = {frozenset((x, y)): self.random.choice((1, 20, 150)) for x in ORG_OF for y in ORG_OF}
        world.wires.rtt_ms = lambda x, y: rtts.get(frozenset((x, y)), 10) * (x != y)
        self.machines = await start_overlay(world, templates, self.shape, notes.terms)
        for name, machine in self.machines.items():
            machine.backend.on_start = lambda task, name=name: self._started(name, task)
        faults = self._faults = Faults(world, self.machines, self.random, self._overhear)
        notes.recovered, notes.recovered_until = faults.recovered, faults.recovered_until
        notes.faults = faults.counts
        self.retired = lambda: bool(faults.counts["retire"])
        self.counts = faults.counts
        users = [self._submit() for _ in range(self.random.randint(*self.shape.submissions))]
        admins = [self._pause(name) for name in self.machines if self.random.random() < self.shape.pause_odds]
        admins += [self._cancel_here() for _ in range(self.random.randint(0, self.shape.faults[0] // 2))]
        await asyncio.gather(faults.storm(self.shape, only), *users, *admins)
        plans = [plan for plan in notes.plans.values() if plan.id]
        await self._calm(plans)
        await self._pry([plan for plan in plans if plan.output is not None][:1])
        self._look_at_disks()
        notes.calls = faults.calls()
        if self.shape.has_newcomer:
            await self._welcome_newcomer()

    def _plan(self, like=None):
        """The samples of a batch are `like` each other in all but their parameters."""
        choice, name = self.random.choice, f"job{len(self.notes.plans):03}"
        home = choice(("a", *self.shape.orgs))
        plan = Plan(
            name,
            home,
            choice((1, 1, 2, 3)),
            self.random.uniform(0, self.shape.storm_s * choice((0.02, 0.02, 0.2, 1))),
            choice((0, 0, 0, 0, 3)),
            choice((0, 0, 1, 3)),
            choice((None, ORG_OF[home], ORG_OF[home], choice(self.shape.orgs))),
            choice((b"", SECRET + name.encode() + b"." * choice((1, 20_000)))),
        )
        lasting = set(self.shape.clusters) - {"a"} if "spare" in self.shape.clusters else self.shape.clusters
        if not any(self.notes.may_run(plan, cluster) for cluster in lasting):
            plan.avoids = None
        if like:
            plan = replace(plan, home=like.home, cpu=like.cpu, retries=like.retries, avoids=like.avoids)
            plan.after_takeover = like.after_takeover
        self.notes.plans[name] = plan
        return plan

    def _started(self, cluster, task):
        backend = self.machines[cluster].backend
        running = [other for _, other in backend.launches if other.workspace in backend.running]
        busy = tuple((self._name_of(other), other.resources.cpu) for other in running)
        self.notes.starts.append(
            Start(
                monotonic(),
                cluster,
                self._name_of(task),
                task.workspace.root.name,
                busy,
                task.workspace in backend.ever_queued,
            )
        )

    def _name_of(self, task):
        """The jobs of a second step have the same parameters, and differ only in their input."""
        if task.workspace not in self._names:
            name = task.values["text"][0]
            if name == NEXT:
                [path] = (path for path in task.workspace.inputs.rglob("*") if path.is_file())
                name += path.read_bytes()[: len("job000")].decode()
            self._names[task.workspace] = name
        return self._names[task.workspace]

    def _overhear(self, packet):
        if SECRET in (packet.interest if isinstance(packet, Nack) else packet).wire:
            self.notes.overheard.append(packet)

    def _is_taken_over(self, plan):
        return plan.home == "a" and self.retired()

    def _client(self, plan):
        return self.machines[plan.home].client(self.machines["spare"] if self._is_taken_over(plan) else None)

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
            self._saw(plan, job)
        else:
            plan.refusal = "".join(self.notes.refusals[-1:])
        return job

    def _saw(self, plan, job):
        plan.seen.append(job)
        if job.state in FINAL and not job.provisional and plan.ended_by == math.inf:
            plan.ended_by = monotonic()
            self._faults.told(plan.home)

    def _params(self, plan):
        params = {"seconds": plan.seconds, "exit": plan.exit, "text": plan.name}
        if plan.input:
            params["input"] = self.world.root / f"{plan.name}.in"
            params["input"].write_bytes(plan.input)
        return params

    async def _submit(self):
        random, plan = self.random, self._plan()
        await asyncio.sleep(random.choice((self.rush_at, random.uniform(0, self.shape.storm_s))))
        options = {
            "cpu": plan.cpu,
            "retries": plan.retries,
            "lease": random.choice(("2s", "2s", "10s")),
            "require": plan.avoids and f'TARGET.Org != "{plan.avoids}"',
        }
        client, plan.after_takeover = self._client(plan), self._is_taken_over(plan)
        if random.random() < 0.3:
            await self._submit_batch(
                [plan, *(self._plan(plan) for _ in range(random.randint(1, 5)))], options
            )
        elif job := await self._noting(client.submit("work", self._params(plan), **options)):
            await self._follow(plan, job, bool(job.warning), monotonic())

    async def _submit_batch(self, plans, options):
        client, rows = self._client(plans[0]), {plan.name: self._params(plan) for plan in plans}
        if not (first := await self._noting(client.submit("work", each=rows, **options))):
            return
        self.counts["batches"] += 1
        following = asyncio.create_task(self._follow_batch(first, {plan.name: plan for plan in plans}))
        if self.random.random() < 0.5:
            steps = {
                plan.name: Plan(
                    NEXT + plan.name, plan.home, plan.cpu, 0, 0, plan.retries, plan.avoids, plan.input, plan
                )
                for plan in plans
            }
            for step in steps.values():
                step.after_takeover = step.after.after_takeover
            self.notes.plans |= {step.name: step for step in steps.values()}
            await asyncio.sleep(self.random.uniform(0, 2))
            each = f"input={first.output('*/out.txt')}"
            if second := await self._noting(client.submit("work", {"text": NEXT}, each=each, **options)):
                self.counts["chains"] += 1
                await self._follow_batch(second, steps)
        await following

    async def _follow_batch(self, batch, plans):
        """A batch's id stands for the ids of all its samples."""
        taken_at, first, jobs = monotonic(), next(iter(plans.values())), None
        while monotonic() - taken_at < CALM_S / 4:
            if jobs := await self._noting(self._client(first).samples(batch)):
                break
            await asyncio.sleep(2)
        async with asyncio.TaskGroup() as group:
            for sample, plan in plans.items():
                if job := (jobs or {}).get(sample):
                    group.create_task(self._follow(plan, job, bool(batch.warning), taken_at))
                else:
                    plan.id, plan.uncopied, plan.taken_at = (
                        f"{batch.id}/{sample}",
                        bool(batch.warning),
                        taken_at,
                    )
                    plan.seen.append(replace(batch, state="Pending"))

    async def _follow(self, plan, job, uncopied, taken_at):
        plan.id, plan.uncopied, plan.taken_at = job.id, uncopied, taken_at
        # A batch lists its samples without their outputs.
        plan.seen.append(
            replace(job, state="Pending") if job.state == "Completed" and not job.outputs else job
        )
        client = self._client(plan)
        waiting = asyncio.create_task(self._wait(plan, client)) if self.shape.users_wait else None
        for _ in range(2):
            await asyncio.sleep(self.random.uniform(0, self.random.choice((0.3, self.shape.storm_s))))
            if self.random.random() < 0.05:
                plan.cancelled = True
                plan.seen += filter(None, [await self._noting(client.cancel(plan.id))])
            await self._look(plan, client)
        if waiting:
            await waiting
        if plan.seen[-1].state in ("Failed", "Cancelled") and not (plan.retry_of or plan.after):
            await self._retry(plan, client)

    async def _wait(self, plan, client):
        if job := await self._noting(client.wait(plan.id, self.shape.storm_s)):
            self._saw(plan, job)

    async def _retry(self, plan, client):
        plan.retried = True
        again = Plan(
            *(getattr(plan, name) for name in _REQUEST), retry_of=plan, after_takeover=plan.after_takeover
        )
        self.notes.plans[f"{plan.name} again"] = again
        for job in await self._noting(client.retry(plan.id)) or ():
            self.counts["retries"] += 1
            await self._follow(again, job, bool(job.warning), monotonic())

    async def _as_admin(self, name, call, body):
        return await self._noting(self.machines[name].session("agent").call(call, body))

    async def _pause(self, name):
        await asyncio.sleep(self.random.uniform(0, self.shape.storm_s))
        paused, since = await self._as_admin(name, control.PAUSE, control.Pause()), monotonic()
        await asyncio.sleep(self.random.uniform(0, self.shape.storm_s))
        if paused:
            self.counts["pauses"] += 1
            self.notes.closed.append(Closed(name, None, since, monotonic()))
        # Again at the end, since a restore may bring the pause back.
        self._to_resume.append(name)
        await self._as_admin(name, control.RESUME, Nothing())

    async def _cancel_here(self):
        await asyncio.sleep(self.random.uniform(0, self.shape.storm_s))
        running = [(name, space.name) for name, one in self.machines.items() for space in one.backend.running]
        if not running:
            return
        name, attempt = self.random.choice(running)
        self.notes.barred.add(job := attempt.rpartition("-")[0])
        order = control.CancelHere(control.HereFilter((job,)))
        if (ended := await self._as_admin(name, control.CANCEL_HERE, order)) and ended.attempts:
            self.counts["admin's cancels"] += 1
            self.notes.closed.append(Closed(name, job, monotonic()))

    async def _calm(self, plans):
        for name in self._to_resume:
            await self._as_admin(name, control.RESUME, Nothing())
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
            # It waits for another cluster, and there may be none.
            if job and job.id in self.notes.barred and await self._waits_on_a_bar(job, client):
                plan.cancelled = True
                await self._noting(client.cancel(plan.id))
            if job is None and "has no " in plan.refusal and monotonic() - began > 8:
                plan.forgotten = True
                return
            await asyncio.sleep(1 + (monotonic() - began) / 8)
        if job and job.state == "Completed":
            paths = await self._noting(client.fetch(plan.id, self.world.root / "out" / job.id))
            plan.output = paths[0].read_bytes() if paths else None

    async def _waits_on_a_bar(self, job, client):
        """A status names only some of the clusters, so it takes `why`."""
        why = await self._noting(client.why(job)) if job.state == "Pending" else None
        return why and any("admin cancelled" in text for text in (job.reason, *dict(why.clusters).values()))

    async def _pry(self, plans):
        """Another user of the owner's org, or of another, asks at the job's home."""
        for plan in plans:
            home = self.machines["spare" if self._is_taken_over(plan) else plan.home]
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
                query = "SELECT path FROM versions WHERE path LIKE ?"
                if rows := list(database.execute(query, f"{JOBS}/{plan.id}/%/{RESULTS}")):
                    plan.results[name] = [row[0] for row in rows]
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
