"""How long an app's job will run, from its earlier runs. No I/O.

The logarithm of run time is fitted as a line in the logarithms of each input's size and of the resources, with a
factor for each cluster. Slopes start from what is usual, and move as far as the runs show otherwise.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.resources import Resources

# Time grows with each input's size, and CPUs help somewhat.
_USUAL = {"cpu": -0.5, "mem": 0.0, "gpu": 0.0}
_USUAL_FOR_SIZE, _STIFFNESS = 1.0, 0.01
MAX_SIZES = 6
# Below these, start-up is most of a run, and a size tells nothing.
_LEAST_S, _LEAST_BYTES = 0.05, 1024
# The expected spread of clusters' speeds, as a logarithm. Against it, noisy runs move a cluster's factor less.
_SPREAD_OF_CLUSTERS = 0.5
# A cluster that has not run the app is assumed a little faster than the best, so that each is tried once.
UNTRIED = 0.85
# Twice the CPUs must save a tenth of the time to count as help.
_HELPING_SLOPE = math.log2(0.9)


class Run(Model, frozen=True):
    """One earlier run of the app."""

    cluster: str
    # By parameter.
    sizes: dict[str, int]
    resources: Resources
    ran_s: float


class Forecast:
    """The fitted model for one app."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = len(runs)
        self._params = sorted({param for run in runs for param in run.sizes})[:MAX_SIZES]
        self._cpus = sorted({run.resources.cpu for run in runs})
        usual = [*_USUAL.values(), *[_USUAL_FOR_SIZE] * len(self._params)]
        by_cluster: dict[str, list[list[float]]] = defaultdict(list)
        for run in runs:
            by_cluster[run.cluster].append(
                [*self._features(run.sizes, run.resources), math.log(max(run.ran_s, _LEAST_S))]
            )
        # Runs are compared within each cluster, so that a fast one does not pass for a small input.
        rows = [row for own in by_cluster.values() for row in _centred(own)]
        self._slopes, doubts = _ridge(rows, usual)
        self._cpu_doubt = doubts[0]
        levels = {name: [row[-1] - self._line(row) for row in own] for name, own in by_cluster.items()}
        spare = len(rows) - len(levels)
        variance = sum((row[-1] - self._line(row)) ** 2 for row in rows) / spare if spare else 0.0
        # Whether the fit is good enough to hold a job back for a faster cluster.
        self.is_sure = spare > 0 and variance < 0.5**2
        mean = fmean(level for own in levels.values() for level in own)
        self._levels = {
            name: mean + (fmean(own) - mean) * len(own) / (len(own) + variance / _SPREAD_OF_CLUSTERS**2)
            for name, own in levels.items()
        }
        self._untried = min(self._levels.values()) + math.log(UNTRIED)
        self._longest_s = max(run.ran_s for run in runs)

    def has_tried(self, cluster: str) -> bool:
        return cluster in self._levels

    def run_s(self, cluster: str, sizes: Mapping[str, int], resources: Resources) -> float:
        level = self._levels.get(cluster, self._untried)
        return math.exp(min(level + self._line(self._features(sizes, resources)), math.log(2**32)))

    def advice(self, app: str, cpu: int) -> str:
        least, most, slope = self._cpus[0], self._cpus[-1], self._slopes[0]
        shown = self._cpu_doubt < 0.1 / _STIFFNESS and self._longest_s >= 1 and self.is_sure
        if not (shown and cpu > least and slope > _HELPING_SLOPE):
            return ""
        return (
            f"more CPUs have not helped {app}: in {self.runs} earlier runs, {most} CPUs took "
            f"{(most / least) ** slope:.2f} times as long as {least}; --cpu {least} would wait less"
        )

    def _features(self, sizes: Mapping[str, int], resources: Resources) -> list[float]:
        amounts = resources.cpu, resources.memory_mib, resources.gpu + 1
        return [
            *(math.log(max(amount, 1)) for amount in amounts),
            *(math.log(max(sizes.get(param, 0), _LEAST_BYTES)) for param in self._params),
        ]

    def _line(self, features: Sequence[float]) -> float:
        return sum(slope * value for slope, value in zip(self._slopes, features, strict=False))


def _centred(rows: list[list[float]]) -> list[list[float]]:
    means = [fmean(column) for column in zip(*rows, strict=True)]
    return [[value - mean for value, mean in zip(row, means, strict=True)] for row in rows]


def _ridge(rows: list[list[float]], usual: list[float]) -> tuple[list[float], list[float]]:
    """Ridge regression: the slopes, and the uncertainty of each. It avoids numpy, which would double an agent's
    memory.
    """
    count = len(usual)
    table = [
        [
            sum(row[i] * row[j] for row in rows) + _STIFFNESS * (usual[i] if j == count else i == j)
            for j in range(count + 1)
        ]
        + [float(i == j) for j in range(count)]
        for i in range(count)
    ]
    for i in range(count):
        pivot = table[i] = [value / table[i][i] for value in table[i]]
        for other, row in enumerate(table):
            if other != i:
                table[other] = [value - row[i] * by for value, by in zip(row, pivot, strict=True)]
    return [row[count] for row in table], [row[count + 1 + i] for i, row in enumerate(table)]
