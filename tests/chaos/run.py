"""A chaos run: jobs are submitted through a storm of faults, and then must all end in the calm.

The seed fixes the jobs and the faults. How they interleave is up to the machine.
"""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from random import Random

from lidc_agent import AsyncClient, LidcError
from lidc_agent.client.session import Session
from lidc_agent.errors import Unreachable
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol.jobs import WHY, OfJob
from tests.chaos.faults import ORGS, Overlay
from tests.chaos.jobs import Start, Tracked, read_starts
from tests.chaos.promises import violations

JOBS_PER_S = 8
# With no bound, a slow machine would soon do little but answer those who wait.
MOST_UNFINISHED = 80
# A submission that gives an error is replaced by a new job, at a home drawn anew.
MOST_SUBMISSIONS = 30
# For a job to end while submissions are held back, and for all to end in the calm.
PATIENCE_S = 120


@dataclass
class Report:
    jobs: list[Tracked]
    starts: dict[str, list[Start]]
    faults: Counter
    violations: list[str]
    seconds: float

    @property
    def taken(self):
        return [job for job in self.jobs if job.id]

    @property
    def states(self):
        return Counter(job.answers[0].state if job.answers else "unfinished" for job in self.taken)

    @property
    def away(self):
        """How many ended at another cluster than their home."""
        return sum(job.answers[0].cluster != f"{job.home}/main" for job in self.jobs if job.answers)

    @property
    def overtaken(self):
        """How many have the result of an earlier attempt than the last that started."""
        return sum(
            output.attempt < start.attempt
            for job in self.taken
            for output in job.outputs
            for start in self.starts.get(job.token, [])[-1:]
        )

    def told(self, words):
        return sum(words in job.history for job in self.taken)

    def __str__(self):
        leased = sum(bool(job.options["lease"]) for job in self.taken)
        started = [len(starts) for starts in self.starts.values()]
        once = sum(job.options["retries"] == 0 for job in self.taken)
        unanswered = [job for job in self.jobs if not job.id]
        lines = (
            f"jobs: {len(self.taken)}, {once} with retries=0, {leased} with a short lease, {self.away} away from home",
            f"submissions with no id: {len(unanswered)}, {sum(j.token in self.starts for j in unanswered)} ran",
            f"states: {_listed(self.states)}",
            f"starts: {sum(started)}, {sum(n > 1 for n in started)} jobs more than once",
            f"leases that ran out: {self.told('may have failed')} jobs with a spare, "
            f"{self.overtaken} won by an earlier start, {self.told('outcome unknown')} with the outcome unknown",
            f"faults: {_listed(self.faults)}",
            f"seconds: {self.seconds:.0f}",
            f"violations: {len(self.violations)}",
        )
        return "\n".join((*lines, *self.violations))


class Users:
    """Each org's user, with a Python client of their own agent."""

    def __init__(self, root, clients):
        self.jobs, self.violations = [], []
        self.starts = root / "starts"
        self.starts.touch()
        self._root, self._clients = root, clients

    async def submit(self, number, random):
        for turn in range(MOST_SUBMISSIONS):
            job = Tracked.draw(random, f"job-{number}-{turn}", list(ORGS))
            self.jobs.append(job)
            with self._noting_errors(job), suppress(Unreachable):
                params = {"script": job.script(self.starts)}
                job.id = (await self._clients[job.home].submit("sh", params, **job.options)).id
                return job
        raise AssertionError(f"no home took job {number}: {self.violations[-1:]}")

    async def wait(self, job):
        with self._noting_errors(job):
            job.saw(await _patiently(self._clients[job.home].wait, job.id))

    async def ask(self, job):
        with self._noting_errors(job):
            job.saw(await _patiently(self._clients[job.home].status, job.id))

    async def collect(self, job):
        client = self._clients[job.home]
        with self._noting_errors(job):
            found = await _patiently(client.status, job.id)
            job.saw(found)
            if not job.answers:
                self.violations.append(f"{job.token} is still {found.state}: {found.reason}")
            elif found.state == "Completed":
                paths = await client.fetch(job.id, self._root / "outputs" / job.token)
                job.outputs = [Start.parse(path.read_text().strip(), self._root) for path in paths]

    async def read_histories(self, home):
        session = Session.of(Folder(self._root / home))
        try:
            for job in self.jobs:
                if job.id and job.home == home:
                    with self._noting_errors(job):
                        told = await session.call_home(job.id, WHY, OfJob(job.id))
                        job.history = "\n".join(note.text for note in told.history)
        finally:
            await session.close()

    @contextmanager
    def _noting_errors(self, job):
        try:
            yield
        except LidcError as error:
            self.violations.append(f"{job.token} ({job.id} at {job.home}): {error}")


def chaos(root, jobs, seed):
    began, root = time.monotonic(), root.resolve()
    with Overlay(root) as overlay:
        overlay.start()
        users = asyncio.run(_storm_and_calm(root, overlay, jobs, seed))
    starts = read_starts(users.starts, root)
    logs = {name: site.log.read_text() for name, site in overlay.sites.items()}
    found = [*violations(users.jobs, starts, logs), *users.violations, *overlay.violations]
    return Report(users.jobs, starts, overlay.faults, found, time.monotonic() - began)


async def _storm_and_calm(root, overlay, jobs, seed):
    async with AsyncExitStack() as stack:
        clients = {name: AsyncClient(site.dir) for name, site in overlay.sites.items()}
        for client in clients.values():
            stack.push_async_callback(client.close)
        users, room = Users(root, clients), asyncio.Semaphore(MOST_UNFINISHED)

        async def live(number):
            random = Random(f"{seed} job {number}")
            job = await users.submit(number, random)
            await users.wait(job)
            room.release()
            await asyncio.sleep(random.uniform(0, 2))
            await users.ask(job)

        try:
            async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as group:
                storm = group.create_task(overlay.storm(Random(f"{seed} faults")))
                for number in range(jobs):
                    await room.acquire()
                    deadline.reschedule(asyncio.get_running_loop().time() + PATIENCE_S)
                    group.create_task(live(number))
                    await asyncio.sleep(1 / JOBS_PER_S)
                await overlay.had_a_round.wait()
                storm.cancel()
        except TimeoutError:
            users.violations.append(f"jobs were still awaited {PATIENCE_S} s after the last submission")

        # The last answers and the outputs must come from the disk.
        with ExitStack() as down:
            for site in overlay.sites.values():
                down.enter_context(overlay.killed(site))
        for job in users.jobs:
            if job.id:
                await users.collect(job)
        for home in clients:
            await users.read_histories(home)
    return users


async def _patiently(ask, job_id):
    for _ in range(20):
        with suppress(Unreachable):
            return await ask(job_id)
        await asyncio.sleep(0.5)
    return await ask(job_id)


def _listed(counts):
    return ", ".join(f"{number} {what}" for what, number in sorted(counts.items()))
