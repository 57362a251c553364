"""What the rates of transfers say about pairs of hosts, and how they divide a group. Rates are in Mbit/s."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from lidc_agent.grouping.hierarchy import Group

# By the two tags in ascending order.
Rates = dict[tuple[str, str], float]
HOW_MEASURED = "a pair is measured when a transfer between the two has 4 MiB or more and lasts 20 round trips"


def pair_rates(received: Mapping[str, Mapping[str, float]]) -> Rates:
    """`received` has each host's rates from others. If both directions have been measured, the slower counts."""
    rates: Rates = {}
    for tag, sources in received.items():
        for other, mbps in sources.items():
            if other in received and other != tag:
                pair = (min(tag, other), max(tag, other))
                rates[pair] = min(mbps, rates.get(pair, mbps))
    return rates


def wide_pairs(rates: Rates, least_mbps: float, among: Sequence[str]) -> set[tuple[str, str]]:
    """The pairs with such a rate. One that is not measured counts if both hosts have that rate to a third."""
    wanted, neighbours = set(among), dict[str, list[str]]()
    wide = {pair for pair, mbps in rates.items() if mbps >= least_mbps}
    for one, other in wide:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    likely = {
        pair for near in neighbours.values() for pair in combinations(sorted(wanted.intersection(near)), 2)
    }
    return {pair for pair in wide if wanted.issuperset(pair)} | (likely - rates.keys())


def divided(group: Group, rates: Rates, least_mbps: float) -> list[Group]:
    """Divide a group so that no part has a pair that was measured to be slower.

    Hosts are joined along the fastest links first. One that has measured nothing then stays with its site if it can.
    """
    tags = [tag for site in group for tag in site]
    parts = {tag: {tag} for tag in tags}
    inside = {pair: mbps for pair, mbps in rates.items() if pair[0] in parts and pair[1] in parts}
    if not (thin := [pair for pair, mbps in inside.items() if mbps < least_mbps]):
        return [group]
    fastest_first = sorted(inside, key=lambda pair: (-inside[pair], pair))
    in_sites = (pair for site in group for pair in combinations(site, 2))
    for one, other in (*fastest_first, *in_sites, *combinations(tags, 2)):
        if parts[one] is not parts[other]:
            joined = parts[one] | parts[other]
            if not any(map(joined.issuperset, thin)):
                parts |= dict.fromkeys(joined, joined)
    return [
        [kept for site in group if (kept := [tag for tag in site if tag in part])]
        for part in dict.fromkeys(frozenset(parts[tag]) for tag in tags)
    ]
