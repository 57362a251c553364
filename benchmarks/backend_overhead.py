"""What the overlay adds to a bare Job or sbatch, up to the process running. Needs what the cluster tests need.

Ours goes from `Client.submit` at one org to another org's cluster. The bare one is the very same Job, posted
over an open connection, or `sbatch --wrap`. They take turns, and the program prints the instant at which it ran.
Slurm's scheduler runs once a second, so the wait for it, which its log gives, is taken out of both.
"""

import argparse
import asyncio
import os
import random
import re
import statistics
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.overlay import two_orgs
from benchmarks.samples import summary
from lidc_agent import Client
from lidc_agent.backends.kubernetes import manifest
from lidc_agent.backends.kubernetes.api import Api
from lidc_agent.backends.kubernetes.limits import PodLimits
from lidc_agent.backends.kubernetes.objects import Part
from lidc_agent.backends.options import KubernetesOptions
from lidc_agent.runner import workspace
from tests.backends.benches import kubernetes_bench
from tests.lab import images
from tests.lab.clusters import Kubernetes, Slurm
from tests.lab.namespaces import Lab
from tests.processes import eventually

COMMAND = ["/usr/bin/date", "+%s.%N"]
IMAGE = "localhost/date:1"
WARM_UP = 3
APP = f'name = "now"\ncommand = {COMMAND}\nimage = "{IMAGE}"\nresources.mem = "128MiB"\n'


def compare(
    name: str,
    runs: int,
    settings: dict[str, Any],
    bare: Callable[[], float],
    idle: Callable[[], float] = float,
) -> None:
    with two_orgs(APP, settings) as (home, _), Client(home) as client:

        def ours() -> float:
            began = time.time()
            job = client.wait(client.submit("now"))
            assert job.state == "Completed", job
            return float(b"".join(client.logs(job))) - began

        samples: dict[Callable[[], float], list[float]] = {ours: [], bare: []}
        for _ in range(WARM_UP + runs):
            for measure, taken in samples.items():
                # Lets the last job's remains go, and falls at any point of the cluster's one-second cycles.
                time.sleep(random.uniform(2, 3))
                taken.append(measure() - idle())
    mine, theirs = (taken[WARM_UP:] for taken in samples.values())
    gaps_ms = sorted(
        1000
        * (
            statistics.median(random.choices(mine, k=runs))
            - statistics.median(random.choices(theirs, k=runs))
        )
        for _ in range(1000)
    )
    gap_ms = 1000 * (statistics.median(mine) - statistics.median(theirs))
    print(summary(f"{name}, through the overlay", mine), summary(f"{name}, bare", theirs), sep="\n")
    print(
        f"overhead {gap_ms:.0f} ms; 95 % bootstrap interval {gaps_ms[25]:.0f} to {gaps_ms[974]:.0f} ms, {runs} runs"
    )


def on_slurm(lab: Lab, runs: int) -> None:
    slurm, out = Slurm(lab), lab.root / "bare.out"
    os.environ.update(slurm.env)

    def bare() -> float:
        out.write_text("")
        began = time.time()
        slurm.run("sbatch", "--mem=128M", f"--output={out}", f"--wrap={' '.join(COMMAND)}")
        return float(eventually(out.read_text)) - began

    def in_queue() -> float:
        log = (lab.root / "slurm/slurmctld.log").read_text()
        taken, placed = (
            datetime.fromisoformat(re.findall(rf"^\[(\S+)\] {words}", log, re.MULTILINE)[-1])
            for words in ("_slurm_rpc_submit_batch_job", "(?:sched: Allocate|sched/backfill: _start_job)")
        )
        return (placed - taken).total_seconds()

    with lab.inside():
        compare("Slurm", runs, {"backend": "slurm"}, bare, in_queue)


def on_kubernetes(lab: Lab, runs: int) -> None:
    def with_date(root: Path) -> Path:
        images.add_program(root, COMMAND[0], COMMAND[0].lstrip("/"))
        return root

    cluster = Kubernetes(lab)
    with lab.inside(), asyncio.Runner() as loop:
        cluster.load(IMAGE, with_date)
        space = cluster.space()
        options = {"kubeconfig": str(cluster.kubeconfig), "namespace": space.name}
        api = Api(KubernetesOptions(**options))

        def bare() -> float:
            task = kubernetes_bench(space).task(COMMAND, image=IMAGE)
            job, name = (
                manifest.job(
                    task, KubernetesOptions(), "bare", space.lake, PodLimits((), ""), has_shell=False
                ),
                manifest.job_name(task.workspace),
            )
            began = time.time()
            loop.run(api.call("POST", api.path("jobs"), Part, job))
            time.sleep(2)  # So that kubectl does not compete with the pod's start.
            space.kubectl("wait", f"job/{name}", "--for=condition=Complete")
            ran = float(space.kubectl("logs", f"job/{name}"))
            space.kubectl("delete", "job", name)
            workspace.remove(task.workspace)
            return ran - began

        settings = {"backend": "kubernetes", "kubernetes": options, "folders": {"work": str(space.lake)}}
        compare("Kubernetes", runs, settings, bare)
        loop.run(api.close())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cluster", choices=["kubernetes", "slurm"])
    parser.add_argument("--runs", type=int, default=30)
    arguments = parser.parse_args()
    with Lab() as lab:
        (on_slurm if arguments.cluster == "slurm" else on_kubernetes)(lab, arguments.runs)


if __name__ == "__main__":
    main()
