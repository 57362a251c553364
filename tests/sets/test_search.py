import math
import operator
import random
from itertools import combinations

import numpy as np
import pytest

from lidc_agent.classad import Ad
from lidc_agent.errors import UsageError
from lidc_agent.grouping.survey import Place, estimate
from lidc_agent.protocol.sets import SetQuery
from lidc_agent.sets.choosing import choose
from lidc_agent.sets.pairs import estimates

COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt, "==": operator.eq}
# In hundredths, so that brute force is exact.
AGGREGATES = {
    "sum(Cpus)": lambda found: 100 * sum(c["Cpus"] for c in found),
    "sum(Price)": lambda found: sum(c["Cents"] for c in found),
    "sum(TARGET.Gain)": lambda found: 100 * sum(c["Gain"] for c in found),
    "min(Cpus)": lambda found: 100 * min(c["Cpus"] for c in found),
    "max(Price)": lambda found: max(c["Cents"] for c in found),
    "MIN(Gain)": lambda found: 100 * min(c["Gain"] for c in found),
    "count()": lambda found: 100 * len(found),
    "count(Cpus > 8)": lambda found: 100 * sum(c["Cpus"] > 8 for c in found),
}


def formula(chance):
    terms = {
        name: chance.choice((1, 1, -1, 2, -3))
        for name in chance.sample(list(AGGREGATES), chance.choice((1, 1, 2, 3)))
    }
    text = " + ".join(f"{factor} * {name}" for name, factor in terms.items())
    return text, lambda found: sum(factor * AGGREGATES[name](found) for name, factor in terms.items())


def case(chance):
    count = chance.randint(1, 11)
    cents = [chance.choice((10, 20, 30, chance.randint(1, 300))) for _ in range(count)]
    clusters = [
        {"Cpus": chance.randint(1, 16), "Cents": n, "Price": n / 100, "Gain": chance.randint(-5, 5)}
        for n in cents
    ]
    rtts = np.zeros((count, count))
    for one, other in combinations(range(count), 2):
        rtts[one, other] = rtts[other, one] = chance.choice((math.nan, *range(1, 20)))
    conditions = []
    for _ in range(chance.choice((0, 1, 2, 3))):
        text, value = formula(chance)
        symbol, bound = (
            chance.choice(list(COMPARISONS)),
            value(chance.sample(clusters, chance.randint(1, count))),
        )
        conditions.append((f"{text} {symbol} {bound / 100}", value, COMPARISONS[symbol], bound))
    rank = chance.choice((formula(chance), formula(chance), ("", lambda found: -len(found))))
    least, distance = chance.randint(1, 5), chance.choice(({}, {"within_ms": 14}, {"apart_ms": 5}))
    query = SetQuery(
        least, least + chance.choice((0, 0, 2, 9)), " && ".join(c[0] for c in conditions), rank[0], **distance
    )

    def value(members):
        found, times = [clusters[n] for n in members], [rtts[pair] for pair in combinations(members, 2)]
        placed = all(ms <= 14 if query.within_ms else ms > 5 for ms in times if distance)
        holds = placed and all(compare(of(found), bound) for _, of, compare, bound in conditions)
        return rank[1](found) if holds and query.least <= len(members) <= query.most else None

    return query, clusters, rtts, value


@pytest.mark.parametrize("seed", range(6))
def test_the_answer_is_that_of_brute_force(seed, monkeypatch):
    if seed % 2:  # Few of so few clusters are ever tied.
        monkeypatch.setattr("lidc_agent.sets.search.MANY_TIED", 0)
    chance, verdicts = random.Random(seed), set()
    for _ in range(250):
        query, clusters, rtts, value = case(chance)
        every = (
            found
            for size in range(query.least, query.most + 1)
            for found in combinations(range(len(clusters)), size)
        )
        best = max((n for n in map(value, every) if n is not None), default=None)
        choice = choose(query, list(map(Ad, clusters)), rtts, lambda: True)
        assert choice.verdict == ("impossible" if best is None else "optimal"), (query, clusters)
        assert best is None or value(choice.members) == best, (query, clusters)
        verdicts.add(choice.verdict)
    assert verdicts == {"impossible", "optimal"}


def test_a_search_that_is_cut_short_says_so_and_what_it_has_found_holds():
    chance = random.Random(1)
    cpus = [2 * chance.randint(1000, 9000) for _ in range(200)]
    ads = [Ad({"Cpus": n}) for n in cpus]

    def within(turns, such_that):
        left = iter(range(turns))
        return choose(SetQuery(10, 10, such_that, "Cpus"), ads, None, lambda: next(left, None) is not None)

    assert within(20, "sum(Cpus) == 100001").verdict == "unknown"
    found = within(20, "sum(Cpus) <= 100001")
    assert (found.verdict, sum(cpus[n] for n in found.members) <= 100001) == ("found", True)


def test_a_cluster_that_lacks_the_attribute_is_left_out_and_counted():
    choice = choose(
        SetQuery(1, 3, "", "-sum(Price)"),
        [Ad({}), Ad({"Price": 2}), Ad({"Price": "low"})],
        None,
        lambda: True,
    )
    assert (choice.members, choice.rank) == ([1], -2)
    assert choice.note == "Price is not a number at 2 of 3 clusters, which were left out"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Cpus >= 200", "use sum, min, max or count"),
        ("sum(Cpus)", "compare aggregates"),
        ("sum(Cpus) > 1 || count() > 1", "join the comparisons by &&"),
        ("sum(Cpus) != 1", "compare aggregates"),
        ("sum(Cpus) * sum(Price) > 1", "only be multiplied or divided by a number"),
        ("sum(Cpus) / 0 > 1", "other than 0"),
        ("avg(Cpus) > 1", r"sum\(X\) >= 8 \* count\(\)"),
        ("total(Cpus) > 1", "no function total"),
        ("sum() > 1", "needs an attribute|argument"),
        ("sum(Cpus > 1", "Bad expression"),
        ("sum(Cpus) > 1e300", "too large"),
    ],
)
def test_a_condition_that_cannot_be_searched_for_names_its_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        choose(SetQuery(1, 1, text), [Ad({"Cpus": 1})], None, lambda: True)


def test_estimates_for_all_pairs_are_those_for_each():
    chance, tags = random.Random(1), [f"t{number}" for number in range(30)]

    def place(tag):
        times = [
            (other, chance.uniform(1, 99))
            for other in chance.sample(tags, chance.randint(0, 12))
            if other != tag
        ]
        return Place(dict(times[:3]), dict(times[3:]))

    places = list(map(place, tags[:20]))
    rtts, measured = estimates(tags[:20], places)
    for one, other in combinations(range(20), 2):
        expected = estimate((tags[one], tags[other]), places[one], places[other])
        assert rtts[other, one] == pytest.approx(math.nan if expected is None else expected, nan_ok=True)
        assert measured[one, other] == bool(
            places[one].rtt_ms(tags[other]) or places[other].rtt_ms(tags[one])
        )


def test_a_coarse_rank_under_two_opposed_conditions_is_proven_in_few_steps():
    chance, turns = random.Random(1), iter(range(200))
    cpus = [chance.randint(4, 128) for _ in range(1000)]
    ads = [
        Ad(
            {
                "Gb": n * chance.choice((2, 4, 8)),
                "Cents": round(n * chance.uniform(1, 4)),
                "Gpus": chance.choice((0, 8)),
            }
        )
        for n in cpus
    ]
    query = SetQuery(12, 12, "sum(Gb) >= 3000 && sum(Cents) <= 500", "sum(Gpus)")
    choice = choose(query, ads, None, lambda: next(turns, None) is not None)
    assert (choice.verdict, choice.rank) == ("optimal", 96)


@pytest.mark.parametrize(
    ("such_that", "rank", "member"),
    [
        ("sum(Price) <= 5", "sum(Cpus)", 1),
        ("max(Price) < 5", "sum(Cpus)", 1),
        ("", "min(Disk) - sum(Price)", 1),
        ("sum(Price) > 5.5", "sum(Cpus)", 2),
    ],
)
def test_one_huge_number_blurs_no_other(such_that, rank, member):
    ads = [
        Ad({"Price": price, "Cpus": cpus, "Disk": 2**34}) for price, cpus in ((5.5, 9), (4.75, 1), (1e12, 1))
    ]
    choice = choose(SetQuery(1, 1, such_that, rank), ads, None, lambda: True)
    assert (choice.members, choice.verdict) == ([member], "optimal")
