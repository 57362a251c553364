"""Two HTCondor pools, one flocking to the other. It runs inside the chroot, and prints its samples as JSON."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

WORK = Path(tempfile.mkdtemp(dir="/bench"))
JOB = {
    "executable": "/bin/date",
    "arguments": "+%s.%N",
    "should_transfer_files": "NO",
    "transfer_executable": "false",
    "request_memory": "32",
    "request_disk": "1024",
}


def configure(name: str, port: int, daemons: str, more: str) -> str:
    for part in ("log", "lock", "spool", "execute", "keys"):
        (WORK / name / part).mkdir(parents=True)
    text = Path(__file__).with_name("condor_config").read_text()
    (path := WORK / name / "config").write_text(
        text.format(dir=WORK / name, name=name, port=port, daemons=daemons) + more
    )
    return str(path)


def start(config: str) -> None:
    subprocess.Popen(["condor_master", "-f"], env=os.environ | {"CONDOR_CONFIG": config}, stdout=sys.stderr)


def wait_for(probe: Callable[[], object]) -> None:
    for _ in range(600):
        with suppress(Exception):
            if probe():
                return
        time.sleep(0.2)
    sys.exit("a pool did not come up")


def submit(count: int, typed: bool = False, **more: str) -> tuple[float, Path]:
    log = Path(tempfile.mkstemp(dir=WORK)[1])
    job, began = htcondor.Submit(JOB | {"output": f"{log}.$(Process)", "log": str(log)} | more), time.time()
    if typed:
        subprocess.run(
            ["condor_submit"],
            input=f"{job}\nqueue {count}\n",
            text=True,
            check=True,
            stdout=subprocess.DEVNULL,
        )
    else:
        schedd.submit(job, count=count)
    return began, log


def finish(log: Path, count: int) -> list[float]:
    """When each process ran."""
    events, done, limit = htcondor.JobEventLog(str(log)), 0, time.time() + 900
    while done < count:
        assert time.time() < limit, "the jobs did not end"
        time.sleep(0.02)
        done += sum(event.type == htcondor.JobEventType.JOB_TERMINATED for event in events.events(0))
    return [float(Path(f"{log}.{number}").read_text()) for number in range(count)]


def latencies(runs: int, typed: bool = False, **more: str) -> list[float]:
    samples = []
    for _ in range(runs + 1):
        began, log = submit(1, typed, **more)
        samples.append(finish(log, 1)[0] - began)
        time.sleep(random.uniform(1, 3))
    return samples[1:]


def rate(jobs: int) -> float:
    began, log = submit(jobs)
    finish(log, jobs)
    return jobs / (time.time() - began)


def resident_mb(config: str) -> float:
    daemons = (p for p in Path("/proc").glob("[0-9]*") if (p / "comm").read_text().startswith("condor_"))
    ours = (p for p in daemons if config.encode() in (p / "environ").read_bytes())
    return sum(int((p / "statm").read_text().split()[1]) for p in ours) * os.sysconf("SC_PAGESIZE") / 1e6


if __name__ == "__main__":
    runs, jobs, rounds = map(int, sys.argv[1:])
    os.chdir(WORK)
    home = os.environ["CONDOR_CONFIG"] = configure(
        "a", 9618, "SCHEDD", "FLOCK_TO = 127.0.0.1:9619\nSTART = false\n"
    )
    partner = configure("b", 9619, "SCHEDD STARTD", "FLOCK_FROM = *\n")
    import htcondor  # It reads CONDOR_CONFIG now.

    start(home)
    wait_for(lambda: htcondor.Schedd().query() is not None)
    schedd, found = htcondor.Schedd(), {}
    _, first = submit(1)
    time.sleep(5)
    began = time.time()
    start(partner)
    found["join_s"] = finish(first, 1)[0] - began
    time.sleep(5)
    found["resident_mb"] = resident_mb(partner)
    found["unclaimed_s"] = latencies(min(8, runs))
    found["start_s"] = latencies(runs, keep_claim_idle="600")
    found["typed_s"] = latencies(runs, typed=True, keep_claim_idle="600")
    found["jobs_per_s"] = statistics.median(rate(jobs) for _ in range(rounds))
    print(json.dumps(found))
