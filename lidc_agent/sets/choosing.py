"""From a query and the clusters' attributes to the best set of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lidc_agent.classad import Ad, is_true
from lidc_agent.protocol.sets import SetQuery
from lidc_agent.sets.formulas import Aggregate, read_conditions, read_rank
from lidc_agent.sets.pairs import Pairs
from lidc_agent.sets.rows import Numbers, condition_row, row_of
from lidc_agent.sets.search import Search, Verdict


@dataclass(frozen=True)
class Choice:
    # Their places among the clusters that were given, in order.
    members: list[int]
    verdict: Verdict
    rank: float | None = None
    # Which clusters could not be judged, and why.
    note: str = ""


def choose(
    query: SetQuery, ads: Sequence[Ad], rtts_ms: Numbers | None, goes_on: Callable[[], bool]
) -> Choice:
    """`rtts_ms` is needed only for a query on distances."""
    conditions = read_conditions(query.such_that)
    rank = read_rank(query.rank)
    aggregates = dict.fromkeys(key for f in (rank, *(c.formula for c in conditions)) for key in f.factors)
    values = {aggregate: _values(aggregate, ads) for aggregate in aggregates}
    lacking = {aggregate: ~(np.abs(numbers) < 1e18) for aggregate, numbers in values.items()}
    kept = np.flatnonzero(~np.any([np.zeros(len(ads), bool), *lacking.values()], axis=0))
    values = {aggregate: numbers[kept] for aggregate, numbers in values.items()}
    pairs = None
    if query.is_spatial:
        assert rtts_ms is not None
        among = rtts_ms if len(kept) == len(ads) else rtts_ms[kept].take(kept, axis=1)
        pairs = Pairs(among, query.within_ms, query.apart_ms)
    ranking = row_of(rank, values, len(kept))
    search = Search([condition_row(condition, values, len(kept)) for condition in conditions], ranking, pairs)
    members, verdict = search.run(range(query.least, query.most + 1), goes_on)
    notes = dict.fromkeys(
        f"{aggregate.of.text[:100]} is not a number at {flags.sum()} of {len(ads)} clusters, which were left out"
        for aggregate, flags in lacking.items()
        if flags.any()
    )
    value = ranking.value(members) + rank.constant if members and query.rank else None
    return Choice(sorted(kept[members].tolist()), verdict, value, "; ".join(notes))


def _values(aggregate: Aggregate, ads: Sequence[Ad]) -> Numbers:
    """NaN where it is not a number."""
    found = (aggregate.of.evaluate(None, ad) for ad in ads)
    if aggregate.kind == "count":
        return np.array([is_true(value) for value in found], float)
    return np.array([value if isinstance(value, int | float) else np.nan for value in found], float)
