"""Computes Lagrange multipliers for the conditions, from the linear relaxation of the search.

It uses the dual simplex method with long steps. Any multipliers that are not negative give a valid bound, so a
rounding error here can slow a search but cannot change its answer.
"""

import numpy as np

from lidc_agent.sets.rows import Numbers

MAX_PIVOTS, SMALL = 100, 1e-9


def multipliers(gains: Numbers, weights: Numbers, floors: Numbers, size: int) -> tuple[bool, Numbers]:
    """For the most gain with `weights @ x >= floors`. If that cannot be, they weigh the rows so as to show it."""
    (rows, count) = weights.shape
    gain_scale = np.abs(gains).max()
    scales = np.maximum(np.abs(weights).max(axis=1), SMALL)
    table = np.hstack([np.vstack([-weights / scales[:, None], np.ones(count)]), np.eye(rows + 1)])
    right = np.append(-floors / scales, size)
    upper = np.concatenate([np.ones(count), np.full(rows, np.inf), [0]])
    costs = np.concatenate([gains / gain_scale, np.zeros(rows + 1)])
    basis = np.arange(count, count + rows + 1)
    raised = costs > 0
    for _ in range(MAX_PIVOTS):
        values = right - table @ raised
        excess = np.maximum(-values, values - upper[basis])
        if excess[row := int(excess.argmax())] <= SMALL:
            break
        slopes = table[row] * np.sign(values[row])
        helps = (np.where(raised, -slopes, slopes) > SMALL) & (upper > 0)
        helps[basis] = False
        order = np.flatnonzero(helps)
        order = order[np.argsort(np.abs(costs[order] / slopes[order]))]
        flipped = int(np.searchsorted(np.cumsum(np.abs(slopes[order]) * upper[order]), excess[row] - SMALL))
        if flipped == len(order):
            return False, np.abs(table[row, count:-1]) / scales
        entering = order[flipped]
        raised[order[:flipped]] ^= True
        raised[entering], raised[basis[row]] = False, values[row] > 0 and upper[basis[row]] == 1
        pivot = table[row] / table[row, entering]
        pivot_right = right[row] / table[row, entering]
        column = table[:, entering].copy()
        table -= np.outer(column, pivot)
        right -= column * pivot_right
        costs -= costs[entering] * pivot
        table[row], right[row], basis[row] = pivot, pivot_right, entering
    return True, np.maximum(-costs[count:-1], 0) * gain_scale / scales
