"""From `Client.submit` to the process running on another org's agent, beside a bare spawn of it.

The program is `date +%s.%N`, whose output is the instant at which it really ran.
"""

import argparse
import statistics
import subprocess
import time

from benchmarks.overlay import two_orgs
from lidc_agent import Client

APP = 'name = "now"\ncommand = ["date", "+%s.%N"]\n[resources]\nmem = "64MiB"\n'
WARM_UP = 3


def summary(label: str, samples_s: list[float]) -> str:
    cuts = statistics.quantiles([sample * 1000 for sample in samples_s], n=100, method="inclusive")
    return f"{label:<34} median {cuts[49]:7.1f} ms   p90 {cuts[89]:7.1f} ms   p99 {cuts[98]:7.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    runs = parser.parse_args().runs
    ours, bare = [], []
    with two_orgs(APP) as (home, _), Client(home) as client:
        for _ in range(WARM_UP + runs):
            began = time.time()
            job = client.wait(client.submit("now"))
            assert (job.state, job.cluster) == ("Completed", "runner/c"), job
            ours.append(float(b"".join(client.logs(job))) - began)
            began = time.time()
            bare.append(float(subprocess.check_output(["date", "+%s.%N"])) - began)
    print(f"{runs} runs, one after another, after {WARM_UP} to warm up")
    print(summary("submit to started, at another org", ours[WARM_UP:]))
    print(summary("a bare spawn", bare[WARM_UP:]))


if __name__ == "__main__":
    main()
