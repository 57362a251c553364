"""Prints how many trivial tasks a second HyperQueue runs through eight slots. beside_htcondor.py starts this."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def rate(cluster: LocalCluster, folder: Path, tasks: int) -> float:
    client, job, began = cluster.client(), Job(default_workdir=folder), time.time()
    for number in range(tasks):
        job.program(["date", "+%s.%N"], stdout=str(folder / f"{number}.out"), stderr=None)
    client.wait_for_jobs([client.submit(job)])
    # Its client looks for the end only once a second, so this goes by the time that the last task printed.
    last_at = max(float((folder / f"{number}.out").read_text()) for number in range(tasks))
    return tasks / (last_at - began)


if __name__ == "__main__":
    tasks, rounds = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as root, LocalCluster(root, WorkerConfig(cores=8)) as cluster:
        print(
            statistics.median(rate(cluster, Path(tempfile.mkdtemp(dir=root)), tasks) for _ in range(rounds))
        )
