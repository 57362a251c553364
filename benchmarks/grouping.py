"""How well each method finds the pairs that are close, on a matrix of real round-trip times.

Precision is the part of the pairs in one group that are close; recall, the part of the close pairs in one group.
Hosts are renamed for each trial, which changes the landmarks and the order of arrival.
"""

import argparse
import statistics
import time
from itertools import combinations
from pathlib import Path

from lidc_agent.grouping import methods
from lidc_agent.grouping.matrix import Matrix, read_matrix
from lidc_agent.grouping.survey import estimate


def score(matrix: Matrix, groups: methods.Groups, within_ms: float) -> tuple[float, float, float]:
    hosts = range(len(matrix.names))
    close = {pair for pair in combinations(hosts, 2) if (matrix.rtt_ms(*pair) or 2 * within_ms) <= within_ms}
    together = {pair for group in groups for pair in combinations(sorted(group), 2)}
    both = len(close & together)
    return (
        both / max(1, len(together)),
        both / max(1, len(close)),
        2 * both / max(1, len(close) + len(together)),
    )


def flat_auto(matrix: Matrix, within_ms: float) -> methods.Groups:
    return [[h for site in group for h in site] for zone in methods.auto(matrix, within_ms) for group in zone]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", type=Path)
    parser.add_argument("--unit", default="ms")
    parser.add_argument("--within", type=float, default=10.0, help="in ms")
    parser.add_argument("--trials", type=int, default=5)
    given = parser.parse_args()
    read = read_matrix(given.matrix, given.unit)
    trials = [Matrix([name + "'" * n for name in read.names], read.times_ms) for n in range(given.trials)]
    ways = {
        "auto": flat_auto,
        "landmark": methods.by_landmarks,
        "relative": methods.by_relative,
        "markov": methods.by_markov,
    }
    for name, method in ways.items():
        began, matrices = time.perf_counter(), trials if name in ("auto", "landmark") else trials[:1]
        found = [method(matrix, given.within) for matrix in matrices]
        took_s = (time.perf_counter() - began) / len(found)
        precision, recall, f1 = zip(*(score(read, groups, given.within) for groups in found), strict=True)
        print(
            f"{name:<9} precision {statistics.mean(precision):.2f}  recall {statistics.mean(recall):.2f}  "
            f"F1 {statistics.mean(f1):.3f} ({min(f1):.3f} to {max(f1):.3f})  {took_s:.1f} s"
        )
    done = methods.surveyed(read.names, read.rtt_ms, given.within)
    errors = [
        abs(guess - true) / true
        for tags in combinations(done.places, 2)
        if (true := read.rtt_ms(done.rows[tags[0]], done.rows[tags[1]]))
        if (guess := estimate(tags, done.places[tags[0]], done.places[tags[1]]))
    ]
    print(f"auto probes at most {done.most_probes} hosts from each")
    print(f"its estimates of RTTs are off by a median of {statistics.median(errors):.0%}")


if __name__ == "__main__":
    main()
