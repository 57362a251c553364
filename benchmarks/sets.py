"""Queries for sets of clusters: on distances beside plain tree search, and on aggregates beside OR-Tools' CP-SAT."""

import argparse
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np

from lidc_agent.classad import Ad
from lidc_agent.grouping.matrix import read_matrix
from lidc_agent.protocol.sets import SetQuery
from lidc_agent.sets.choosing import Choice, choose

BOUNDS_MS = {"within_ms": (5, 10, 20, 50, 100), "apart_ms": (20, 50, 100, 150, 200)}


def timed(query: SetQuery, ads: list[Ad], rtts_ms: np.ndarray | None, limit_s: float) -> tuple[Choice, float]:
    began = time.perf_counter()
    choice = choose(query, ads, rtts_ms, lambda: time.perf_counter() - began < limit_s)
    return choice, time.perf_counter() - began


def tree_search(allowed: list[list[bool]], size: int, limit_s: float) -> tuple[bool | None, float]:
    """Adds any host that suits all chosen so far, and backs up when there is none."""
    began = time.perf_counter()

    def extend(chosen: list[int], start: int) -> bool:
        if time.perf_counter() - began > limit_s:
            raise TimeoutError
        return len(chosen) == size or any(
            all(allowed[host][other] for other in chosen) and extend([*chosen, host], host + 1)
            for host in range(start, len(allowed))
        )

    try:
        return extend([], 0), time.perf_counter() - began
    except TimeoutError:
        return None, np.inf


def report(label: str, times_s: list[float]) -> None:
    cuts = np.percentile(np.array(times_s) * 1000, (50, 70, 90, 100), method="inverted_cdf")
    shown = ("over the limit" if cut == np.inf else f"{cut:,.1f} ms" for cut in cuts)
    print("{:<22} median {}, 70 % in {}, 90 % in {}, all in {}".format(label, *shown))


def distances(path: Path, limit_s: float) -> None:
    rtts_ms = read_matrix(path).rtts_ms()
    ads, ours, theirs, verdicts = [Ad({})] * len(rtts_ms), [], [], Counter[str]()
    for kind, bounds in BOUNDS_MS.items():
        for bound in bounds:
            allowed = (rtts_ms <= bound if kind == "within_ms" else rtts_ms > bound).tolist()
            for size in range(3, 21):
                choice, took_s = timed(SetQuery(size, size, **{kind: bound}), ads, rtts_ms, limit_s)
                exists, plain_s = tree_search(allowed, size, limit_s)
                assert all(allowed[a][b] for a in choice.members for b in choice.members if a != b)
                assert choice.verdict == "unknown" or exists in (None, bool(choice.members))
                verdicts[choice.verdict] += 1
                ours.append(np.inf if choice.verdict == "unknown" else took_s)
                theirs.append(plain_s)
    print(f"{len(ours)} queries, each given {limit_s:g} s: {dict(verdicts)}")
    report("lidc-agent", ours)
    report("plain tree search", theirs)
    print(f"plain tree search answered {sum(took_s < np.inf for took_s in theirs)}")


def aggregates(queries: int, limit_s: float, seed: int) -> None:
    from ortools.sat.python import cp_model

    chance, ours, theirs, unproven = random.Random(seed), [], [], 0
    for _ in range(queries):
        cpus = [chance.randint(4, 128) for _ in range(1000)]
        columns = {
            "Cpus": cpus,
            "Memory": [n * chance.choice((2, 4, 8)) * 1024 for n in cpus],
            "Gpus": [chance.choice((0, 0, 0, 1, 4, 8)) for _ in cpus],
            "Cents": [round(n * chance.uniform(1, 4)) + 5 for n in cpus],
        }
        least = chance.randint(3, 15)
        most = least + chance.choice((0, 0, 5))
        ranked, *others = chance.sample(list(columns), chance.randint(2, 4))
        # Positive where more is better.
        signs = {name: -1 if name == "Cents" else 1 for name in columns}
        floors = {
            name: signs[name] * round(least * np.mean(columns[name]) * chance.uniform(0.6, 1.5))
            for name in others
        }
        such_that = " && ".join(f"{signs[name]} * sum({name}) >= {floor}" for name, floor in floors.items())
        ads = [Ad(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
        choice, took_s = timed(
            SetQuery(least, most, such_that, f"{signs[ranked]} * sum({ranked})"), ads, None, limit_s
        )

        model = cp_model.CpModel()
        taken = [model.new_bool_var(str(number)) for number in range(1000)]
        totals = {
            name: signs[name] * cp_model.LinearExpr.weighted_sum(taken, columns[name]) for name in columns
        }
        model.add_linear_constraint(cp_model.LinearExpr.sum(taken), least, most)
        for name, floor in floors.items():
            model.add(totals[name] >= floor)
        model.maximize(totals[ranked])
        solver = cp_model.CpSolver()
        solver.parameters.max_time_in_seconds = limit_s
        began = time.perf_counter()
        status = solver.solve(model)
        proven = status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)
        theirs.append(time.perf_counter() - began if proven else np.inf)
        ours.append(took_s if choice.verdict in ("optimal", "impossible") else np.inf)
        if proven and ours[-1] < np.inf:
            assert choice.rank == (round(solver.objective_value) if status == cp_model.OPTIMAL else None)
        else:
            unproven += 1
            told = f"{solver.status_name(status)}, {solver.objective_value}"
            print(f"  not proven by both: ours {choice.verdict}, {choice.rank}; CP-SAT {told}")
    print(
        f"{queries} queries over 1,000 clusters; the {queries - unproven} that both proved have the same rank"
    )
    report("lidc-agent", ours)
    report("CP-SAT, solving alone", theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", type=Path, nargs="?", help="for distances; without it, aggregates")
    parser.add_argument("--queries", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--limit", type=float, help="seconds for each query")
    given = parser.parse_args()
    if given.matrix:
        distances(given.matrix, given.limit or 1)
    else:
        aggregates(given.queries, given.limit or 5, given.seed)


if __name__ == "__main__":
    main()
