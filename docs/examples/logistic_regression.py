"""Logistic regression: on executors that keep their points in memory, and as one job per iteration."""

import argparse
import json
import math
import random
import tempfile
import time
from functools import partial
from pathlib import Path

from lidc_agent import Client, Framework, Offer

FEATURES, SHARDS, POINTS = 8, 4, 2500


def load(shard):
    chance, truth = random.Random(shard), range(-4, 4)
    rows = [[chance.gauss(0, 1) for _ in range(FEATURES)] for _ in range(POINTS)]
    return [(x, math.copysign(1, math.fsum(map(float.__mul__, x, truth)) + chance.gauss(0, 1))) for x in rows]


def gradient(points, weights):
    scales = [y / (1 + math.exp(y * math.fsum(map(float.__mul__, x, weights)))) for x, y in points]
    return [math.fsum(s * x[i] for s, (x, _) in zip(scales, points, strict=True)) for i in range(FEATURES)]


def descend(gradients_at, iterations):
    weights = [0.0] * FEATURES
    for _ in range(iterations):
        sums = map(math.fsum, zip(*gradients_at(weights), strict=True))
        weights = [w + 2 * g / (SHARDS * POINTS) for w, g in zip(weights, sums, strict=True)]
    return weights


class Executor:
    def __init__(self):
        self.points = {}

    def __call__(self, task):
        shard, weights = task
        if shard not in self.points:
            self.points[shard] = load(shard)
        return gradient(self.points[shard], weights)


class Scheduler:
    """Sends each shard to the executor that has it in memory, and elsewhere only if that one is gone."""

    def __init__(self, framework):
        self.framework, self.idle, self.holders = framework, [], {}

    def gradients_at(self, weights):
        wanted, found = set(range(SHARDS)), {}
        while len(found) < SHARDS:
            self.idle = [offer for offer in self.idle if not self.use(offer, wanted, weights)]
            event = self.framework.next()
            if isinstance(event, Offer):
                self.idle.append(event)
            elif event.state == "finished":
                found[event.task[0]] = event.result
            elif event.state == "lost":
                wanted.add(event.task[0])
                del self.holders[event.task[0]]
            elif event.state == "failed":
                raise event.error
        return found.values()

    def use(self, offer, wanted, weights):
        shards = [shard for shard in wanted if self.holders.get(shard) == offer.executor]
        shards = shards or sorted(wanted - self.holders.keys())[:1]
        if shards:
            wanted.difference_update(shards)
            self.holders.update(dict.fromkeys(shards, offer.executor))
            self.framework.accept(offer, [(shard, weights) for shard in shards])
        return bool(shards)


def as_a_job(client, weights):
    """The job has to load the points again."""
    functions = Path(__file__).read_text().partition("\nclass Executor")[0].replace("from lidc_agent", "#")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "step.py")
        last = f"print(json.dumps([gradient(load(shard), {weights}) for shard in range(SHARDS)]))"
        program.write_text(f"{functions}\n{last}\n")
        job = client.wait(client.submit("python", {"program": program}, mem="256MiB"))
    return json.loads(b"".join(client.logs(job)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=30)
    iterations = parser.parse_args().iterations
    began = time.monotonic()
    with Framework(Executor(), slots=SHARDS, mem="256MiB") as framework:
        warm = descend(Scheduler(framework).gradients_at, iterations)
    middle = time.monotonic()
    with Client() as client:
        cold = descend(partial(as_a_job, client), iterations)
    print(f"warm executors       {middle - began:5.1f} s  {json.dumps(warm)}")
    print(f"a job per iteration  {time.monotonic() - middle:5.1f} s  {json.dumps(cold)}")
