"""What waiting users cost the agents, and what a job's named files cost its home. All figures are processor time.

`waiters` has 40 clients waiting for jobs and 10 following a silent log, and then ten times as many. Each has its own
connection, as a `lidc wait` has, but they share this process. `files` compares 200 named files with 2,000.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from lidc_agent import AsyncClient
from lidc_agent.client.jobs import queries
from lidc_agent.client.session import Session
from lidc_agent.folder.layout import Folder
from tests.processes import Site, Sites, eventually

APP = """\
name = "nap"
command = ["sh", "-c", "sleep 3600", "sh", "{number}", ["{files}"]]
params.number = { type = "int" }
params.files = { type = "files", optional = true }
resources.mem = "32MiB"
"""
SLOTS, WAITERS, FOLLOWERS = 10, 40, 10
SETTLE_S, STATUSES = 3, 100


@contextmanager
def two_orgs() -> Iterator[tuple[Site, Site]]:
    with tempfile.TemporaryDirectory(prefix="lidc-bench-") as root, Sites(Path(root), forks=False) as sites:
        home = sites.org("home", apps={})
        runner = sites.org("runner", "--cpu", SLOTS, "--isolation", "none", apps={"nap.toml": APP})
        sites.connect(home, runner)
        eventually(lambda: home.sees(runner) == runner.sees(home) == "alive")
        yield home, runner


def processor_s(*sites: Site) -> float:
    return sum(sum(psutil.Process(site.process.pid).cpu_times()[:2]) for site in sites)


async def percent_of_a_core(home: Site, runner: Site, span_s: float) -> float:
    await asyncio.sleep(SETTLE_S)
    before, began = processor_s(home, runner), time.monotonic()
    await asyncio.sleep(span_s)
    return 100 * (processor_s(home, runner) - before) / (time.monotonic() - began)


async def wait_like_a_command(home: Site, job_id: str, for_log: bool) -> None:
    session = Session.of(Folder(home.dir))
    try:
        async for _ in queries.logs(session, job_id, True) if for_log else queries.changes(session, job_id):
            pass
    finally:
        await session.close()


async def submit_naps(client: AsyncClient, count: int) -> list[str]:
    jobs = await asyncio.gather(*(client.submit("nap", {"number": time.time_ns()}) for _ in range(count)))
    return [job.id for job in jobs]


async def measure_waiters(home: Site, runner: Site, span_s: float) -> None:
    async with AsyncClient(home.dir) as client:
        running = await submit_naps(client, SLOTS)
        pending = await submit_naps(client, 10 * WAITERS - SLOTS)
        try:
            for job_id in running:
                while (await client.status(job_id)).state != "Running":
                    await asyncio.sleep(0.2)
            idle = await percent_of_a_core(home, runner, span_s)
            print(f"nobody waits: both agents use {idle:.1f} % of a core")
            for times in (1, 10):
                waits = [
                    wait_like_a_command(home, job, False) for job in (running + pending)[: times * WAITERS]
                ]
                waits += [wait_like_a_command(home, job, True) for job in running[:FOLLOWERS] * times]
                tasks = [asyncio.create_task(wait) for wait in waits]
                await asyncio.sleep(times / 2)
                extra = await percent_of_a_core(home, runner, span_s) - idle
                assert not any(task.done() for task in tasks)
                print(f"{times * WAITERS} wait and {times * FOLLOWERS} follow a log: {extra:.1f} % more")
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        finally:
            for job_id in pending + running:
                await client.cancel(job_id)


async def measure_files(home: Site) -> None:
    folder = home.cwd / "many"
    folder.mkdir()
    for number in range(2000):
        (folder / f"{number}.txt").write_text(str(number))
    home.lidc("data", "put", folder, "home/many")
    async with AsyncClient(home.dir) as client:
        # These fill the runner, so that the measured jobs wait and their files stay where they are.
        blockers = await submit_naps(client, SLOTS)
        for count in (200, 2000):
            files = [f"lake:home/many/{number}.txt" for number in range(count)]
            before = processor_s(home)
            jobs = [await client.submit("nap", {"number": number, "files": files}) for number in range(3)]
            submitted = processor_s(home)
            for number in range(STATUSES):
                await client.status(jobs[number % len(jobs)])
            submit_ms = 1000 * (submitted - before) / len(jobs)
            status_ms = 1000 * (processor_s(home) - submitted) / STATUSES
            print(
                f"{count:,} named files: {submit_ms:.0f} ms for a submission, {status_ms:.1f} ms for a status"
            )
            for job in jobs:
                await client.cancel(job)
        for job_id in blockers:
            await client.cancel(job_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("waiters", "files", "both"), nargs="?", default="both")
    parser.add_argument(
        "--seconds", type=float, default=40, help="A held call lasts 20 s, so give a multiple."
    )
    given = parser.parse_args()
    with two_orgs() as (home, runner):
        if given.what != "files":
            asyncio.run(measure_waiters(home, runner, given.seconds))
        if given.what != "waiters":
            asyncio.run(measure_files(home))


if __name__ == "__main__":
    main()
