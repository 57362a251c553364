"""Which clusters may be in one set, by the round trips between them. A set of clusters is the bits of an integer."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lidc_agent.grouping.survey import Place
from lidc_agent.sets.rows import Indices, Numbers

Flags = NDArray[np.bool_]


class Pairs:
    """For each cluster, the others that it may share a set with."""

    def __init__(self, rtts_ms: Numbers, within_ms: float | None, apart_ms: float | None) -> None:
        """A pair whose round trip is unknown (NaN) counts as neither close nor far."""
        self._close = within_ms is not None
        self._allowed = rtts_ms <= within_ms if within_ms is not None else rtts_ms > (apart_ms or 0)
        np.fill_diagonal(self._allowed, False)
        self._compatible = _bits(self._allowed)

    def compatible(self, pool: Indices) -> list[int]:
        """For each cluster of the pool, the compatible ones, by their places in the pool."""
        return _bits(self._allowed[pool].take(pool, axis=1))

    def core(self, pool: Indices, size: int) -> Indices:
        """Return the clusters that are compatible with enough of the rest."""
        kept = pool.tolist()
        before = -1
        while len(kept) != before:
            before = len(kept)
            among = sum(1 << member for member in kept)
            kept = [member for member in kept if (self._compatible[member] & among).bit_count() >= size - 1]
        return np.array(kept, np.intp)

    def by_groups(self, pool: Indices) -> Indices:
        """Groups are formed at the query's own bound. Close sets are looked for in one group after another, the
        largest first, and sets that are far apart among one of each group, the smallest first.
        """
        pool = pool[
            np.argsort([-self._compatible[member].bit_count() for member in pool.tolist()], kind="stable")
        ]
        near = [others if self._close else ~others for others in self.compatible(pool)]
        groups = []
        left = (1 << len(pool)) - 1
        while left:
            groups.append(list(_clique(left, near)))
            left -= sum(1 << place for place in groups[-1])
        groups.sort(key=len, reverse=self._close)
        places = [(0 if self._close else turn, place) for group in groups for turn, place in enumerate(group)]
        return pool[[place for _, place in sorted(places, key=lambda item: item[0])]]


def beyond_cliques(candidates: int, compatible: list[int], count: int) -> int:
    """Greedily remove `count` groups of mutually incompatible clusters, and return the rest. A set has at most one
    cluster of each group, so a larger set needs one of the rest.
    """
    for _ in range(count):
        band = candidates
        while band:
            bit = band & -band
            candidates ^= bit
            band &= ~(compatible[bit.bit_length() - 1] | bit)
    return candidates


def estimates(tags: Sequence[str], places: Sequence[Place | None]) -> tuple[Numbers, Flags]:
    """`survey.estimate` for all pairs at once, with which of them were measured."""
    columns = {tag: column for column, tag in enumerate(tags)}
    known = [{**place.landmarks, **place.others} if place else {} for place in places]
    for tag in (tag for times in known for tag in times):
        columns.setdefault(tag, len(columns))
    measured, found = np.full((len(columns), len(tags)), np.nan), np.full((len(tags), len(tags)), np.nan)
    for row, times in enumerate(known):
        measured[[columns[tag] for tag in times], row] = list(times.values())
    for row, times in enumerate(known):
        if times:
            mine = np.array(list(times.values()))[:, None]
            theirs = measured[[columns[tag] for tag in times], row:]
            gaps = np.sort(np.nan_to_num(np.abs(theirs - mine), nan=-1), axis=0)
            least = np.where((gaps >= 0).sum(axis=0) > 3, gaps[max(-2, -len(gaps))], gaps[-1])
            found[row, row:] = found[row:, row] = np.minimum(np.fmin.reduce(theirs + mine), 1.5 * least + 1)
    direct = np.fmax(measured[: len(tags)], measured[: len(tags)].T)
    return np.where(np.isnan(direct), found, direct), ~np.isnan(direct)


def only_between(rtts_ms: Numbers | None, tags: Sequence[str], pairs: Iterable[tuple[str, str]]) -> Numbers:
    """The round trips of these pairs, or 0 for each if there are none. No other pair can be in a set."""
    rows, kept = {tag: row for row, tag in enumerate(tags)}, np.full((len(tags), len(tags)), np.nan)
    for one, other in pairs:
        kept[rows[one], rows[other]] = kept[rows[other], rows[one]] = 0
    return kept if rtts_ms is None else kept + rtts_ms


def _clique(among: int, near: list[int]) -> Iterator[int]:
    while among:
        yield (place := (among & -among).bit_length() - 1)
        among &= near[place] & ~(1 << place)


def _bits(flags: Flags) -> list[int]:
    return [
        int.from_bytes(row, "little") for row in map(bytes, np.packbits(flags, axis=1, bitorder="little"))
    ]
