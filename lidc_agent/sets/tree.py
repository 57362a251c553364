"""The depth-first search for sets of one size, among clusters in a given order."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import add, or_

import numpy as np

from lidc_agent.sets.pairs import beyond_cliques
from lidc_agent.sets.rows import Indices, Numbers, Row

NODES_AT_ONCE = 1000


class _ThresholdIndex:
    """Finds in one look-up the clusters whose value is at least a threshold."""

    def __init__(self, numbers: Numbers, size: int) -> None:
        order = np.argsort(numbers, kind="stable").tolist()
        self.numbers: list[float] = numbers.tolist()
        self.rungs: list[float] = numbers[order].tolist()
        self.above = list(accumulate((1 << place for place in reversed(order)), or_, initial=0))[::-1]
        # The sums of the largest few.
        self.tops = list(accumulate(self.rungs[: -size - 1 : -1], initial=0.0))


class Tree:
    """The search tree for one size."""

    def __init__(
        self, rows: Sequence[Row], pool: Indices, size: int, compatible: list[int] | None, guided: bool
    ) -> None:
        """If `guided`, the pool is in falling order of the first row's weights."""
        # The caller may raise these as it goes.
        self.floors = [row.floor for row in rows]
        self._pool, self._size, self._compatible, self._guided = pool, size, compatible, guided
        self._ladders = [_ThresholdIndex(row.weights[pool], size) for row in rows]
        self._minima = [[(c > 0, _ThresholdIndex(c * x[pool], 1)) for c, x in row.minima] for row in rows]

    def sets(self) -> Iterator[Indices | None]:
        """Each set that may satisfy the rows, and now and then None, so that the caller can stop."""
        size = self._size
        compatible = self._compatible
        count = len(self._pool)
        floors = self.floors
        weights = list(zip(*(ladder.numbers for ladder in self._ladders), strict=True))
        before = list(accumulate(self._ladders[0].numbers, initial=0.0))
        totals = [0.0] * len(floors)
        chosen = list[int]()
        nodes = 0
        candidates, branches = self._narrowed((1 << count) - 1, totals, chosen)
        stack: list[tuple[int, int, list[float]]] = []
        while branches or stack:
            if not branches:
                candidates, branches, totals = stack.pop()
                chosen.pop()
                continue
            bit = branches & -branches
            place, left = bit.bit_length() - 1, size - len(chosen)
            candidates, branches = candidates ^ bit, branches ^ bit
            if self._guided and (
                place + left > count or totals[0] + before[place + left] - before[place] < floors[0]
            ):
                branches = 0
            elif left == 1:
                yield self._pool[[*chosen, place]]
            else:
                stack.append((candidates, branches, totals))
                chosen.append(place)
                totals = list(map(add, totals, weights[place]))
                candidates, branches = self._narrowed(
                    candidates & compatible[place] if compatible else candidates, totals, chosen
                )
            if not (nodes := nodes + 1) % NODES_AT_ONCE:
                yield None

    def _narrowed(self, candidates: int, totals: list[float], chosen: list[int]) -> tuple[int, int]:
        """Those that can still join `chosen`, and those of them of which any set must have one."""
        left = self._size - len(chosen)
        for ladder, minima, floor, total in zip(
            self._ladders, self._minima, self.floors, totals, strict=True
        ):
            lacking = floor - total
            if minima:
                upper_bounds = [
                    min((term.numbers[place] for place in chosen if falls), default=term.tops[1])
                    for falls, term in minima
                ]
                lacking -= sum(upper_bounds)
                for (falls, term), upper_bound in zip(minima, upper_bounds, strict=True):
                    if falls:
                        candidates &= term.above[
                            bisect_left(term.rungs, lacking + upper_bound - ladder.tops[left])
                        ]
            candidates &= ladder.above[bisect_left(ladder.rungs, lacking - ladder.tops[left - 1])]
        if candidates.bit_count() < left:
            return 0, 0
        needed = beyond_cliques(candidates, self._compatible, left - 1) if self._compatible else candidates
        return candidates, candidates if needed and self._guided else needed
