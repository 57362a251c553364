"""Branch and bound over the sizes of a set.

For each size, the rank and the conditions are weighed into one *guide*, which every good set must satisfy and which
orders the search. The first rounds look only for sets that come close to the bound, among the few clusters that can.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from lidc_agent.sets.pairs import Pairs
from lidc_agent.sets.relaxation import multipliers
from lidc_agent.sets.rows import ROUNDING, Indices, Row, consistent
from lidc_agent.sets.tree import Tree

Verdict = Literal["optimal", "found", "impossible", "unknown"]
WIDER_BY, FIRST_SPARES, MANY_TIED = 1.5, 4, 4


class Search:
    """One search for the best set, which can be stopped at any time."""

    def __init__(self, conditions: Sequence[Row], rank: Row, pairs: Pairs | None) -> None:
        self._conditions, self._pairs = conditions, pairs
        # Its floor is what a set needs to beat the best so far.
        self._rank = replace(rank, floor=-np.inf)
        self._step = rank.step()
        self._best: list[int] = []

    def run(self, sizes: range, goes_on: Callable[[], bool]) -> tuple[list[int], Verdict]:
        """Search the sizes in turns, the most promising first, so that a hard size does not hide an easy one's
        answer.
        """
        everyone = np.arange(len(self._rank.weights))
        sizes = range(sizes.start, min(sizes.stop, len(everyone) + 1))
        turns = [(0, -self._rank.most(everyone, size), size, self._of_size(size)) for size in sizes]
        heapq.heapify(turns)
        while turns:
            turn, negated_bound, size, steps = heapq.heappop(turns)
            if -negated_bound < self._rank.floor:
                continue
            if not goes_on():
                return self._best, "found" if self._best else "unknown"
            for bound in steps:
                heapq.heappush(
                    turns,
                    (turn + 1, negated_bound, size, steps) if bound is None else (turn, -bound, size, steps),
                )
                break
        return self._best, "optimal" if self._best else "impossible"

    def _of_size(self, size: int) -> Iterator[float | None]:
        """Yields a better bound on the rank, or None after a share of the work."""
        rank = self._rank
        if len(pool := self._shrunk([rank], np.arange(len(rank.weights)), size)) < size:
            return
        if not (varying := _varying((rank, *self._conditions), pool)):
            yield from self._explore(None, self._pairs.by_groups(pool) if self._pairs else pool, size)
            return
        guide, offset = _weighed(varying, pool, size)
        pool = _ordered(pool, guide)
        if offset is None or varying[0] is not rank:
            yield from self._explore(guide, pool, size)
            return
        yield (bound := guide.most(pool, size) - offset)
        ordered = guide.weights[pool]
        worst = -rank.negated().most(pool, size)
        gap = max(ordered[size - 1] - ordered[: size + FIRST_SPARES][-1], self._step, (bound - worst) / 1e5)
        while True:
            wanted = max(bound - gap, self._rank.floor)
            yield from self._explore(replace(guide, floor=offset + wanted), pool, size, offset)
            if wanted <= max(self._rank.floor, worst):
                return
            gap *= WIDER_BY

    def _explore(
        self, guide: Row | None, pool: Indices, size: int, offset: float = -np.inf
    ) -> Iterator[None]:
        """With an `offset`, the guide's floor rises with the rank's."""
        guides = [guide] if guide else []
        if len(pool := self._shrunk([*guides, self._rank], pool, size)) < size:
            return
        # A coarse rank, such as a number of GPUs, leaves many tied. The conditions then guide among those.
        tied = guide and len(np.unique(guide.weights[pool])) * MANY_TIED < len(pool)
        if tied and (varying := _varying(self._conditions, pool)):
            guides.insert(0, _weighed([*varying, *_varying(guides, pool)], pool, size)[0])
            pool = _ordered(pool, guides[0])
        compatible = self._pairs.compatible(pool) if self._pairs else None
        tree = Tree([*guides, *self._conditions, self._rank], pool, size, compatible, bool(guide))
        bound = self._rank.most(pool, size)
        for found in tree.sets():
            if found is None:
                yield None
            elif all(row.value(found) >= row.floor for row in (self._rank, *self._conditions)):
                self._best = found.tolist()
                self._rank = replace(self._rank, floor=self._rank.value(found) + self._step)
            if bound < self._rank.floor:
                return
            tree.floors[-1] = self._rank.floor
            if guides:
                tree.floors[len(guides) - 1] = max(tree.floors[len(guides) - 1], offset + self._rank.floor)

    def _shrunk(self, rows: Sequence[Row], pool: Indices, size: int) -> Indices:
        pool = consistent([*rows, *self._conditions], pool, size)
        return self._pairs.core(pool, size) if self._pairs else pool


def _varying(rows: Sequence[Row], pool: Indices) -> list[Row]:
    return [row for row in rows if np.ptp(row.weights[pool])]


def _ordered(pool: Indices, guide: Row) -> Indices:
    return pool[np.argsort(-guide.weights[pool], kind="stable")]


def _weighed(rows: Sequence[Row], pool: Indices, size: int) -> tuple[Row, float | None]:
    """One row that follows from them all, and what its floor adds to the first's: None if the others cannot hold."""
    lead, others = rows[0], rows[1:]
    weights = np.array([row.weights for row in others]).reshape(len(others), len(lead.weights))
    floors = np.array([row.floor - row.upper_bound(pool) for row in others])
    possible, worth = multipliers(lead.weights[pool], weights[:, pool], floors, size)
    guide = Row(lead.weights * possible + worth @ weights)
    offset = float(worth @ floors) - lead.upper_bound(pool) * possible - ROUNDING * size * guide.scale
    return (
        (replace(guide, floor=offset + lead.floor), offset)
        if possible
        else (replace(guide, floor=offset), None)
    )
