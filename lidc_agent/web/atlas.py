"""Places groups on the dashboard's map, so that distances approximate round-trip times. No I/O."""

from collections.abc import Callable

import numpy as np

# Times are taken only to this many of the points, so the work grows with their number and not with its square.
PIVOTS = 48
_ROUNDS = 60


def flatten(count: int, rtt_ms: Callable[[int, int], float | None]) -> list[tuple[float, float]]:
    """A point to which no time is known would bend the rest, so it is put in a corner."""
    others = range(0, count, -(-count // PIVOTS) or 1)
    known = [
        one for one in range(count) if any(rtt_ms(one, other) is not None for other in others if other != one)
    ]
    points = dict(zip(known, _scaled(len(known), lambda a, b: rtt_ms(known[a], known[b])), strict=True))
    corner = (
        max((x for x, _ in points.values()), default=0.0),
        max((y for _, y in points.values()), default=0.0),
    )
    return [points.get(one, corner) for one in range(count)]


def _scaled(count: int, rtt_ms: Callable[[int, int], float | None]) -> list[tuple[float, float]]:
    """Landmark scaling for a start, then stress majorization, in which short times weigh most."""
    if count < 2:
        return [(0.0, 0.0)] * count
    pivots, times = _survey(count, rtt_ms)
    squares = times**2
    among = (squares[:, pivots] + squares[:, pivots].T) / 2
    centring = np.eye(len(pivots)) - 1 / len(pivots)
    values, vectors = np.linalg.eigh(-centring @ among @ centring / 2)
    values, vectors = values[:-3:-1], vectors[:, :-3:-1]
    axes = vectors * np.where(values > 1e-6, 1 / np.sqrt(np.maximum(values, 1e-6)), 0)
    points = (among.mean(axis=1)[:, None] - squares).T @ axes / 2
    # An axis has no sign of its own, and the map must not flip from one look to the next.
    points *= np.where(points[0] > 0, -1, 1)
    weights = np.where(times > 0, 1 / np.maximum(times, 1), 0)[..., None]
    for _ in range(_ROUNDS):
        away = points[None] - points[pivots][:, None]
        lengths = np.maximum(np.linalg.norm(away, axis=2), 1e-9)
        wished = points[pivots][:, None] + away * (times / lengths)[..., None]
        points = (points + (wished * weights).sum(axis=0) / weights.sum(axis=0)) / 2
    return [(round(float(x), 1), round(float(y), 1)) for x, y in points]


def _survey(count: int, rtt_ms: Callable[[int, int], float | None]) -> tuple[list[int], np.ndarray]:
    """Choose the pivots, each the farthest from those before it. An unknown time is taken as the mean."""
    pivots, rows = [0], []
    while True:
        told = [0.0 if other == pivots[-1] else rtt_ms(pivots[-1], other) for other in range(count)]
        mean = float(np.mean([ms for ms in told if ms] or [10.0]))
        rows.append(
            [0.0 if at == pivots[-1] else max(mean if ms is None else ms, 0.1) for at, ms in enumerate(told)]
        )
        if len(pivots) == min(count, PIVOTS):
            return pivots, np.array(rows)
        pivots.append(int(np.min(rows, axis=0).argmax()))
