"""A formula as a row of numbers, with a coefficient for each cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lidc_agent.sets.formulas import Aggregate, Condition, Formula

Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]
# Sums that differ by less than this part of their terms are equal, so that 0.1 + 0.2 is not over 0.3.
ROUNDING = 1e-11


@dataclass(frozen=True)
class Row:
    """Its value for a set is the sum of `weights`, plus each factor times the least of those numbers."""

    weights: Numbers
    floor: float = -np.inf
    # A maximum is the least of the negated numbers.
    minima: tuple[tuple[float, Numbers], ...] = ()

    @property
    def scale(self) -> float:
        return float(max(np.abs(term).max(initial=0) for term in self._terms)) or 1.0

    @property
    def grain(self) -> float:
        """The usual size of its smallest kind of term, which one cluster's huge number does not change."""
        sizes = (np.sort(np.abs(term[term != 0])) for term in self._terms)
        return float(min((found[len(found) // 4] for found in sizes if len(found)), default=1.0))

    @property
    def _terms(self) -> list[Numbers]:
        return [self.weights, *(factor * numbers for factor, numbers in self.minima)]

    def value(self, members: Sequence[int] | Indices) -> float:
        return float(self.weights[members].sum() + sum(c * x[members].min() for c, x in self.minima))

    def upper_bound(self, pool: Indices) -> float:
        """An upper bound on what the minima can add."""
        return float(sum((factor * numbers[pool]).max() for factor, numbers in self.minima))

    def most(self, pool: Indices, size: int) -> float:
        return float(np.sort(self.weights[pool])[-size:].sum()) + self.upper_bound(pool)

    def negated(self) -> "Row":
        return Row(-self.weights, minima=tuple((-factor, numbers) for factor, numbers in self.minima))

    def step(self) -> float:
        """The least by which two values differ. Prices in cents leave no room between them to search."""
        terms = np.concatenate(self._terms)
        least = 100 * ROUNDING * self.grain
        for unit in (1, 0.1, 0.01, 0.001):
            if unit > least and np.allclose(terms, unit * np.rint(terms / unit), rtol=1e-14, atol=0):
                return 0.99 * unit
        return least


def row_of(formula: Formula, values: Mapping[Aggregate, Numbers], count: int) -> Row:
    weights = np.zeros(count)
    minima = []
    for aggregate, factor in formula.factors.items():
        if aggregate.kind in ("min", "max"):
            sign = 1 if aggregate.kind == "min" else -1
            minima.append((sign * factor, sign * values[aggregate]))
        else:
            weights = weights + factor * values[aggregate]
    return Row(weights, -formula.constant, tuple(minima))


def condition_row(condition: Condition, values: Mapping[Aggregate, Numbers], count: int) -> Row:
    row = row_of(condition.formula, values, count)
    margin = ROUNDING * max(10 * row.grain, abs(row.floor))
    row = replace(row, floor=row.floor + (margin if condition.strict else -margin))
    if len(row.minima) != 1 or row.weights.any():
        return row
    # By itself, a minimum says that every member passes or that some member does. Both are sums.
    [(factor, numbers)] = row.minima
    passes = (factor * numbers >= row.floor).astype(float)
    return Row(passes - 1, -ROUNDING) if factor > 0 else Row(passes, 1 - ROUNDING)


def consistent(rows: Sequence[Row], pool: Indices, size: int) -> Indices:
    """Bounds consistency: drops each cluster that would break a row even with the best of the others beside it."""
    before = len(pool) + 1
    while size <= len(pool) < before:
        before = len(pool)
        for row in rows:
            if len(pool) >= size and row.floor > -np.inf:
                weights = row.weights[pool]
                floor = row.floor - row.upper_bound(pool)
                best = np.sort(weights)[-size:]
                pool = pool[np.minimum(weights, best[0]) + best[1:].sum() >= floor]
    return pool
