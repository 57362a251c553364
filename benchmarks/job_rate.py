"""How many trivial jobs a second `lidc run --each` gets through at another org, from start to exit of the command.

`distance` compares 64 slots at 100 ms with the same at 0 ms, and needs root and wirefilter. `growth` shows the cost of
a job in a batch ten times as large. beside_htcondor.py has the comparison with other systems.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.lab.hosts import Internet
from tests.lab.namespaces import Lab
from tests.processes import Site, Sites, eventually

APP = """\
name = "now"
command = ["date", "+%s.%N {number}"]
params.number = { type = "int" }
resources.mem = "32MiB"
"""


class Rate(NamedTuple):
    jobs_per_s: float
    # Milliseconds of processor time for each job.
    home_ms: float
    runner_ms: float
    client_ms: float
    rest_ms: float

    def __str__(self) -> str:
        return (
            f"{self.jobs_per_s:.1f} jobs a second; processor ms a job: home {self.home_ms:.1f}, "
            f"runner {self.runner_ms:.1f}, client {self.client_ms:.1f}, the rest {self.rest_ms:.1f}"
        )


@contextmanager
def two_orgs(slots: int, isolation: str, rtt_ms: int | None = None) -> Iterator[tuple[Site, Site]]:
    """On loopback, or with `rtt_ms` in two network namespaces."""
    with ExitStack() as running:
        root = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="lidc-bench-")))
        internet = None if rtt_ms is None else Internet(running.enter_context(Lab()), rtt_ms)
        sites = running.enter_context(Sites(root, forks=False))
        home = sites.org("home", apps={}, start=False)
        options = "--cpu", slots, "--isolation", isolation
        runner = sites.org("runner", *options, apps={"now.toml": APP}, start=False)
        for number, site in enumerate((home, runner), 1) if internet else ():
            site.prefix = internet.host(number, number - 1)
            settings = site.dir / "lidc.toml"
            settings.write_text(settings.read_text().replace(site.address, f"10.201.0.{number}:6464"))
        runner.env["PATH"] = (
            "/usr/bin:/usr/sbin"  # As HTCondor's side has. A sandbox mounts each folder on it.
        )
        sites.connect(home.start(), runner.start())
        eventually(lambda: home.sees(runner) == runner.sees(home) == "alive")
        home.lidc("run", "now", "number=0")
        yield home, runner


def measure(home: Site, runner: Site, jobs: int) -> Rate:
    def processor_s() -> list[float]:
        agents = (psutil.Process(site.process.pid).cpu_times() for site in (home, runner))
        ours, machine = psutil.Process().cpu_times(), psutil.cpu_times()
        busy_s = machine.user + machine.nice + machine.system + machine.irq + machine.softirq
        return [*(one.user + one.system for one in agents), ours.children_user + ours.children_system, busy_s]

    first = time.monotonic_ns()
    (home.cwd / "sheet.csv").write_text(
        "sample,number\n" + "".join(f"s{n},{first + n}\n" for n in range(jobs))
    )
    before, began = processor_s(), time.monotonic()
    done = home.lidc("run", "now", "--each", "sheet.csv", "--out", "out")
    took_s = time.monotonic() - began
    assert f"{jobs:,} completed" in done.stderr.lower(), done.stderr
    *parts, total = (1000 * (now - then) / jobs for now, then in zip(processor_s(), before, strict=True))
    return Rate(jobs / took_s, *parts, total - sum(parts))


def rate(jobs: int, rounds: int, slots: int, isolation: str, rtt_ms: int | None = None) -> Rate:
    """The median of several rounds."""
    with two_orgs(slots, isolation, rtt_ms) as (home, runner):
        return statistics.median_low(measure(home, runner, jobs) for _ in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("near", "distance", "growth"), nargs="?", default="near")
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isolation", default="none")
    given = parser.parse_args()
    if given.what == "near":
        print(rate(given.jobs, given.rounds, 8, given.isolation))
    elif given.what == "growth":
        for jobs in (given.jobs, 10 * given.jobs):
            print(f"{jobs:,} jobs: {rate(jobs, 1, 8, given.isolation)}")
    else:
        near, far = (rate(given.jobs, given.rounds, 64, given.isolation, rtt_ms) for rtt_ms in (0, 100))
        print(f"0 ms: {near}\n100 ms: {far}\nratio {far.jobs_per_s / near.jobs_per_s:.2f}")


if __name__ == "__main__":
    main()
