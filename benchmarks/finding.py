"""`lidc jobs` with filters, and short ids, at a home with 100,000 jobs: the whole command's time.

The jobs are copies of a real one, written as release 0.1.0 left them: with no row in `job_summaries`.
"""

import argparse
import json
import random
import statistics
import time
from base64 import b32encode
from contextlib import closing
from pathlib import Path

import psutil
from msgspec.structs import replace

from benchmarks.overlay import Overlay, lidc
from lidc_agent.folder.layout import Folder
from lidc_agent.home.job import JobRecord
from lidc_agent.protocol.codec import decode, encode

APP = 'name = "nop"\ncommand = ["true", "{input}"]\nparams.input.type = "file"\n'
REPEATS = 5


def fill(home: Path, count: int) -> str:
    """One job in a thousand has failed, and each run of a hundred has a name and a label. Returns the oldest id."""
    chance, now = random.Random(1), time.time()
    with closing(Folder(home).database()) as database, database.transaction():
        job = decode(database.value("SELECT body FROM jobs"), JobRecord)
        for number in range(1, count):
            copy = replace(
                job,
                id=job.id[:7] + b32encode(chance.randbytes(10)).decode().lower(),
                state="Failed" if number % 1000 == 1 else "Completed",
                submitted_at=now - 36 * (count - number),
                request=replace(
                    job.request, name=f"align-{number // 100}", labels={"run": str(number // 100)}
                ),
            )
            row = copy.id, copy.owner.uid, copy.state, encode(copy)
            database.execute("INSERT INTO jobs VALUES (NULL, ?, ?, 1, ?, 0, ?)", *row)
        database.execute("DELETE FROM job_summaries")
    return job.id


def timed(home: Path, *words: str) -> tuple[float, str]:
    began = time.perf_counter()
    printed = lidc(home, *words)
    return time.perf_counter() - began, printed


def cpu_s(agent: psutil.Process) -> float:
    """Of the agent, and of the commands that have ended."""
    return sum(agent.cpu_times()[:2]) + sum(psutil.Process().cpu_times()[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    count = parser.parse_args().jobs
    with Overlay() as overlay:
        agent = overlay.start(home := overlay.org("home", APP))
        (home.parent / "input").write_text("ACGT")
        lidc(home, "wait", lidc(home, "submit", "nop", f"input={home.parent / 'input'}"))
        overlay.stop(agent)
        oldest = fill(home, count)
        process = psutil.Process(overlay.start(home).pid)
        print(
            f"The first start, which fills in the summaries, takes {timed(home, 'status', oldest)[0]:.1f} s."
        )
        print(f"{'command':44} {'jobs':>6}   seconds: median, most   processor seconds")
        for command in (
            f"status {oldest}",
            f"status {oldest[7:15]}",
            "jobs --limit 20",
            "jobs --state Failed",
            "jobs --state Failed --json",
            "jobs --label run=5",
            "jobs --since 1h",
            "jobs --app nop --state Running",
            "jobs --name align-5?",
        ):
            before_s = cpu_s(process)
            runs = [timed(home, *command.split()) for _ in range(REPEATS)]
            seconds, printed = [took_s for took_s, _ in runs], runs[0][1]
            spent_s = (cpu_s(process) - before_s) / REPEATS
            found = len(json.loads(printed)) if "--json" in command else printed.count("\n")
            shown = found if command.startswith("jobs") else 1
            print(
                f"{command:44} {shown:6,}   {statistics.median(seconds):.2f}, {max(seconds):.2f} {spent_s:28.2f}"
            )


if __name__ == "__main__":
    main()
