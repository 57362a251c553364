"""A workflow of 200 short steps with Snakemake's local executor, in turn with `--executor lidc`.

Each time is that of the whole command, in a new folder. With lidc the steps run at another org, under bubblewrap,
and their outputs come back. Both get the same `--jobs`, and the partner has as many CPUs.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.workflows.projects import Project, home_with_partners

SNAKEFILE = """
rule all:
    input: expand("out/{{n}}.txt", n=range({samples}))

rule first:
    output: "between/{{n}}.txt"
    resources: mem_mb=100
    shell: "echo {{wildcards.n}} > {{output}}"

rule second:
    input: "between/{{n}}.txt"
    output: "out/{{n}}.txt"
    resources: mem_mb=100
    shell: "cat {{input}} {{input}} > {{output}}"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=50)
    given = parser.parse_args()
    samples, load = given.steps // 2, os.getloadavg()[0]
    times: dict[str, list[float]] = {"local": [], "lidc": []}
    with (
        tempfile.TemporaryDirectory(prefix="lidc-bench-") as root,
        home_with_partners(Path(root), "lab", options=("--cpu", given.jobs), forks=False) as home,
    ):
        for number in range(given.rounds):
            for executor, found in times.items():
                files = {"Snakefile": SNAKEFILE.format(samples=samples)}
                project = Project(Path(root, f"{executor}-{number}"), home, files)
                began = time.perf_counter()
                project.snakemake("--executor", executor, "--jobs", str(given.jobs))
                found.append(time.perf_counter() - began)
                assert all(project.text(f"out/{n}.txt") == f"{n}\n{n}\n" for n in range(samples))
    for executor, found in times.items():
        print(
            f"{executor}: median {statistics.median(found):.2f} s, from {min(found):.2f} to {max(found):.2f}"
        )
    print(
        f"lidc takes {statistics.median(times['lidc']) / statistics.median(times['local']):.2f} times as long"
    )
    print(f"the load was {load:.1f} before, and {os.getloadavg()[0]:.1f} after")


if __name__ == "__main__":
    main()
