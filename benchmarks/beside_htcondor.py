"""Ours beside HTCondor's flocking, tuned: two orgs, eight slots, and `date` as the job. Run it as root, on Debian.

HyperQueue, which trusts its own workers and syncs nothing, shows what the machine could do. Each system is measured
while the others are not running.
"""

import argparse
import compileall
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import lidc_agent
from benchmarks import job_rate
from benchmarks.overlay import Overlay, lidc
from lidc_agent import Client, Job

APP = 'name = "now"\ncommand = ["date", "+%s.%N"]\n[resources]\nmem = "32MiB"\n'
HTCONDOR = Path(__file__).with_name("htcondor")
ACCOUNT, PEERS, IDLE_S = 4711, 10, 60


def theirs(folder: Path, runs: int, jobs: int, rounds: int) -> dict[str, Any]:
    """In namespaces of its own, so that it reaches nothing and no daemon outlives it."""
    if not (root := folder.absolute() / "root").joinpath("dev/null").exists():
        subprocess.run(["sh", HTCONDOR / "unpack.sh", folder], check=True)
    os.chown(root / "bench", ACCOUNT, ACCOUNT)
    shutil.copytree(HTCONDOR, root / "tmp/bench", dirs_exist_ok=True)
    enter = f"chroot --userspec={ACCOUNT}:{ACCOUNT} $0 env -i PATH=/usr/bin:/usr/sbin HOME=/tmp"
    pools = f"python3 /tmp/bench/pools.py {runs} {jobs} {rounds}"
    script = f"ip link set lo up; mount -t proc proc $0/proc; exec {enter} {pools}"
    return json.loads(subprocess.check_output(["unshare", "-nmp", "--kill-child", "sh", "-c", script, root]))


def ran_at(client: Client, job: Job | str) -> float:
    """The program prints the instant at which it really ran."""
    job = client.wait(job)
    assert (job.state, job.cluster) == ("Completed", "runner/c"), job
    return float(b"".join(client.logs(job)))


def latencies(client: Client, runs: int, submit: Callable[[], Job | str]) -> list[float]:
    samples = []
    for _ in range(runs + 1):
        began = time.time()
        samples.append(ran_at(client, submit()) - began)
        time.sleep(random.uniform(1, 3))
    return samples[1:]


def hyperqueue(jobs: int, rounds: int) -> float:
    """In namespaces of its own, since its server listens on every address and goes by the host's name."""
    script = 'ip link set lo up; hostname localhost; exec "$0" -m benchmarks.hyperqueue_rate "$1" "$2"'
    command = ["unshare", "-nu", "sh", "-ec", script, sys.executable, str(jobs), str(rounds)]
    return float(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1])


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def resident_mb(agent: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in (agent, *agent.children(recursive=True))) / 1e6


def command(folder: Path, *words: str) -> str:
    program, env = Path(sys.executable).with_name("lidc"), os.environ | {"LIDC_DIR": str(folder)}
    return subprocess.run([program, *words], env=env, check=True, capture_output=True, text=True).stdout


def command_s(folder: Path, *words: str) -> float:
    samples = []
    for _ in range(21):
        began = time.perf_counter()
        command(folder, *words)
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def ours(runs: int) -> dict[str, Any]:
    with Overlay() as overlay:
        home, runner = overlay.org("home"), overlay.org("runner", APP, {"isolation": "none"})
        agents = [overlay.start(home), overlay.start(runner)]
        overlay.connect(home, runner)
        with Client(home) as client:
            # As on the other side, the cluster is set up and known to its partner, and a job waits.
            client.cancel(client.submit("now", require="false"))
            overlay.stop(agents.pop())
            first = client.submit("now")
            time.sleep(5)
            began = time.time()
            agents.append(overlay.start(runner))
            found = {
                "join_s": ran_at(client, first) - began,
                "start_s": latencies(client, runs, lambda: client.submit("now")),
                "typed_s": latencies(client, runs, lambda: command(home, "submit", "now").strip()),
            }
        found |= {"status_s": command_s(home, "status", first.id), "help_s": command_s(home, "--help")}
    return found


def idle() -> dict[str, Any]:
    with Overlay() as overlay:
        folders = [overlay.org(f"org{number}", APP, {"isolation": "none"}) for number in range(PEERS + 1)]
        agent = psutil.Process(overlay.start(folders[0]).pid)
        for folder in folders[1:]:
            overlay.start(folder)
            overlay.connect(folders[0], folder)
        time.sleep(20)
        before = cpu_s(agent)
        time.sleep(IDLE_S)
        busy = (cpu_s(agent) - before) / IDLE_S
        assert [peer["state"] for peer in json.loads(lidc(folders[0], "peers", "--json"))] == [
            "alive"
        ] * PEERS
        found = {"busy": busy, "resident_mb": resident_mb(agent)}
        with Client(folders[1]) as client:
            began = time.time()
            job = client.wait(client.submit("now", require='TARGET.Org == "org0"'))
            found["cold_s"] = float(b"".join(client.logs(job))) - began
        time.sleep(5)
        return found | {"after_job_mb": resident_mb(agent)}


def spread(samples_s: list[float]) -> str:
    cuts = statistics.quantiles(samples_s, n=100, method="inclusive")
    return f"{1000 * cuts[49]:.1f} ms (p99 {1000 * cuts[98]:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path(".tools/htcondor"), help="where HTCondor is unpacked"
    )
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(given.folder.absolute())  # Both sides write to one disk.
    compileall.compile_dir(lidc_agent.__path__[0], quiet=1)  # As pip does.
    other = theirs(given.folder, given.runs, given.jobs, given.rounds)
    bare, isolated = (job_rate.rate(given.jobs, given.rounds, 8, isolation) for isolation in ("none", "auto"))
    hyperqueue_per_s = hyperqueue(given.jobs, given.rounds)
    own, quiet = ours(given.runs), idle()

    def against_theirs(jobs_per_s: float) -> str:
        return f"{jobs_per_s:.1f}, {jobs_per_s / other['jobs_per_s']:.2f} times"

    rows = (
        ("", "HTCondor, tuned", "lidc-agent"),
        ("Submit to process started", spread(other["start_s"]), spread(own["start_s"])),
        ("  from the command line", spread(other["typed_s"]), spread(own["typed_s"])),
        (
            "  no kept claim; first job",
            f"{1000 * statistics.median(other['unclaimed_s']):.0f} ms",
            f"{1000 * quiet['cold_s']:.0f} ms",
        ),
        ("Jobs a second", f"{other['jobs_per_s']:.1f}", against_theirs(bare.jobs_per_s)),
        ("  with default isolation", "", against_theirs(isolated.jobs_per_s)),
        ("  HyperQueue", "", against_theirs(hyperqueue_per_s)),
        ("Started to its first job", *(f"{side['join_s']:.2f} s" for side in (other, own))),
        ("Resident, 5 s after a job", f"{other['resident_mb']:.0f} MB", f"{quiet['after_job_mb']:.0f} MB"),
        ("Idle, resident", "", f"{quiet['resident_mb']:.0f} MB"),
        ("Idle, of a core", "", f"{quiet['busy']:.2%}"),
        ("lidc status ID", "", f"{1000 * own['status_s']:.0f} ms"),
        ("lidc --help", "", f"{1000 * own['help_s']:.0f} ms"),
    )
    for row in rows:
        print("{:<28}{:<26}{}".format(*row))
    print(f"Ours with no isolation: {bare}\nOurs isolated: {isolated}")


if __name__ == "__main__":
    main()
