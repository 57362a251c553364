"""A home with ever more jobs waiting: its memory, its answer to `status`, and its processor time for each job.

The shorter queue is the baseline. At each length the partner is let run jobs for a while, and then shut again.
"""

import argparse
import asyncio
import statistics
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.overlay import LIDC, lidc, two_orgs
from lidc_agent import AsyncClient

APP = 'name = "nop"\ncommand = ["true", "{n}"]\nparams.n.type = "int"\n[resources]\nmem = "64MiB"\n'
MEASURED, RUN, AT_ONCE = 2000, 300, 16


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def measure(home: Path, agent: psutil.Process, lengths: list[int]) -> str:
    ids: list[str] = []
    done = 0

    async def submit(count: int) -> None:
        numbers = iter(range(len(ids), len(ids) + count))

        async def in_turn() -> None:
            for number in numbers:
                ids.append((await client.submit("nop", {"n": number}, cpu=1 + number % 2)).id)

        await asyncio.gather(*(in_turn() for _ in range(AT_ONCE)))

    lidc(home, "deny", "runner")
    print("waiting   ms to take a job   ms to see one through   status ms: median, most   resident MB")
    async with AsyncClient(home) as client:
        for length in lengths:
            await submit(length - MEASURED - len(ids) + done)
            before_s = cpu_s(agent)
            await submit(MEASURED)
            take_ms, answers_ms = 1000 * (cpu_s(agent) - before_s) / MEASURED, []
            for job in ids[done :: len(ids) // 200] + ids[-20:]:
                began = time.perf_counter()
                assert (await client.status(job)).state == "Pending"
                answers_ms.append(1000 * (time.perf_counter() - began))
            before_s = cpu_s(agent)
            lidc(home, "allow", "runner")
            await client.wait(ids[done + RUN])
            lidc(home, "deny", "runner")
            spent_s, ran = cpu_s(agent) - before_s, 0
            for job in ids[done : done + 4 * RUN]:
                ran += (await client.cancel(job)).attempts
            done += 4 * RUN
            print(
                f"{length:>7,} {take_ms:>18.2f} {1000 * spent_s / ran:>23.2f} "
                f"{statistics.median(answers_ms):>19.1f}, {max(answers_ms):.1f} {agent.memory_info().rss / 1e6:>13.0f}",
                flush=True,
            )
    return ids[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[10_000, 100_000])
    lengths = parser.parse_args().lengths
    with two_orgs(APP) as (home, pids):
        agent = psutil.Process(pids[0])
        last = asyncio.run(measure(home, agent, lengths))
        agent.kill()
        began = time.perf_counter()
        with subprocess.Popen([*LIDC, "--dir", home, "agent"], stderr=subprocess.DEVNULL) as again:
            try:
                lidc(home, "status", last)
                resident_mb = psutil.Process(again.pid).memory_info().rss / 1e6
                print(
                    f"After kill -9 it answers in {time.perf_counter() - began:.1f} s, with {resident_mb:.0f} MB."
                )
            finally:
                again.terminate()


if __name__ == "__main__":
    main()
