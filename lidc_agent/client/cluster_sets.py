"""Finds a set of clusters. The agent says which clusters would take the user's job, and the client searches."""

import asyncio
import time
from dataclasses import dataclass
from itertools import combinations
from math import comb

from msgspec.structs import replace

from lidc_agent.classad import Ad, is_true
from lidc_agent.client.jobs.request import build_request
from lidc_agent.client.jobs.submission import check_limits
from lidc_agent.client.session import Session
from lidc_agent.grouping.bandwidth import HOW_MEASURED, pair_rates, wide_pairs
from lidc_agent.grouping.matrix import Matrix
from lidc_agent.grouping.survey import Place, tag_of
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.rules import expression
from lidc_agent.protocol.jobs import MATCHING_CLUSTERS, DryRun
from lidc_agent.protocol.sets import SetQuery

TERMS_WAIT_S = 10.0
_UNPROVEN = {"optimal": "found", "impossible": "unknown"}


@dataclass(frozen=True, kw_only=True)
class Found:
    """The result of a search for a set of clusters."""

    clusters: tuple[str, ...]
    verdict: str
    """optimal; found, the best in the time allowed; impossible; or unknown, if none was found in that time."""
    rank: float | None
    rtts: str | None
    """For a query on distances: measured, or estimated if any pair's time is."""
    note: str
    """Which clusters were left out, and why."""
    bandwidths: str | None = None
    """For a set with a least bandwidth: measured, or estimated if any pair's is."""


def dry_run_of(app: str | None, require: str | None) -> DryRun:
    """The job that each cluster of the set must take."""
    check_limits(request := build_request(app or "any", None, {}, require, None, None))
    return DryRun(request, any_app=not app)


async def find(
    session: Session, query: SetQuery, trial: DryRun, timeout_s: float, least_mbps: float | None = None
) -> Found:
    from lidc_agent.sets.choosing import choose
    from lidc_agent.sets.pairs import estimates, only_between

    began = monotonic()
    while (
        takers := await session.call(MATCHING_CLUSTERS, trial)
    ).awaited and monotonic() - began < TERMS_WAIT_S:
        await asyncio.sleep(0.3)
    pool = sorted(takers.clusters, key=lambda seen: str(seen.cluster))

    def search() -> Found:
        places = [
            Place(seen.position.landmarks, seen.position.others) if seen.position else None for seen in pool
        ]
        tags = [tag_of(seen.cluster.uid) for seen in pool]
        rtts_ms, measured = estimates(tags, places) if query.is_spatial else (None, None)
        rates = pair_rates(
            {tag: s.position.rates_mbps if s.position else {} for tag, s in zip(tags, pool, strict=True)}
            | takers.other_rates
        )
        asked, unmeasured = query, 0
        if least_mbps:
            wide = wide_pairs(rates, least_mbps, tags)
            rtts_ms = only_between(rtts_ms, tags, wide)
            asked = query if query.is_spatial else replace(query, within_ms=1)
            judged = wide.union(filter(set(tags).issuperset, rates))
            unmeasured = comb(len(tags), 2) - len(judged) if query.most > 1 else 0
        ends = time.monotonic() + timeout_s
        choice = choose(
            asked, [Ad(seen.attributes) for seen in pool], rtts_ms, lambda: time.monotonic() < ends
        )
        unplaced = query.is_spatial and len(pool) > 1 and places.count(None)
        notes = (
            choice.note,
            len(pool) < query.least and f"only {len(pool)} would take such a job of yours; see `lidc peers`",
            takers.awaited and f"{takers.awaited} did not tell their terms in time",
            unmeasured and f"pairs left out for lack of a measurement: {unmeasured:,}; {HOW_MEASURED}",
            unplaced and f"{unplaced} have not yet measured where they are",
        )
        rtts = None
        if measured is not None:
            pairs = combinations(choice.members or range(len(pool)), 2)
            rtts = "measured" if all(measured[pair] for pair in pairs) else "estimated"
        bandwidths = None
        if least_mbps and len(choice.members) > 1:
            members = sorted(tags[place] for place in choice.members)
            bandwidths = (
                "measured" if all(pair in rates for pair in combinations(members, 2)) else "estimated"
            )
        return Found(
            bandwidths=bandwidths,
            clusters=tuple(str(pool[place].cluster) for place in choice.members),
            verdict=_UNPROVEN.get(choice.verdict, choice.verdict)
            if takers.awaited or unplaced or unmeasured
            else choice.verdict,
            rank=choice.rank,
            rtts=rtts,
            note="; ".join(note for note in notes if note),
        )

    return await asyncio.to_thread(search)


def find_in_matrix(matrix: Matrix, query: SetQuery, require: str, timeout_s: float) -> Found:
    """Search a matrix of round-trip times. Each host in it has one attribute, `Cluster`, which is its name."""
    from lidc_agent.sets.choosing import choose

    ads, wanted = [Ad({"Cluster": name}) for name in matrix.names], expression(require or "true", "--require")
    kept = [row for row, ad in enumerate(ads) if is_true(wanted.evaluate(None, ad))]
    rtts_ms, ends = matrix.rtts_ms()[kept][:, kept], time.monotonic() + timeout_s
    choice = choose(query, [ads[row] for row in kept], rtts_ms, lambda: time.monotonic() < ends)
    return Found(
        clusters=tuple(matrix.names[kept[place]] for place in choice.members),
        verdict=choice.verdict,
        rank=choice.rank,
        rtts="measured" if query.is_spatial else None,
        note=choice.note,
    )
