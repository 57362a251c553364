"""Rates that transfers have measured, in groups and in sets."""

import asyncio
import random

import pytest

from lidc_agent import LidcError
from lidc_agent.grouping.bandwidth import divided, pair_rates, wide_pairs
from lidc_agent.protocol.overview import GROUPS, Within
from lidc_agent.units import parse_mbps
from tests.lab.hosts import Internet
from tests.processes import eventually

MIB = 2**20


@pytest.mark.parametrize(
    ("text", "mbps"),
    [
        ("1Gbit/s", 1000),
        ("1 gbps", 1000),
        ("100MB/s", 800),
        ("100Mb/s", 100),
        ("1MiB/s", 8.388608),
        ("500kbit", 0.5),
    ],
)
def test_a_bandwidth_is_read_as_people_write_it(text, mbps):
    assert parse_mbps(text) == pytest.approx(mbps)


@pytest.mark.parametrize("text", ["", "100", 100, "1G", "0Mbit/s", "fast", "-1Gbps"])
def test_a_bandwidth_needs_its_unit(text):
    with pytest.raises(LidcError, match="such as 1Gbit/s"):
        parse_mbps(text)


def test_the_slower_direction_counts_and_a_measurement_outweighs_an_estimate():
    rates = pair_rates(
        {"a": {"b": 900, "c": 900, "d": 900, "gone": 1}, "b": {"c": 10}, "c": {"b": 900}, "d": {}}
    )
    assert rates == {("a", "b"): 900, ("a", "c"): 900, ("a", "d"): 900, ("b", "c"): 10}
    assert wide_pairs(rates, 100, "bcd") == {("b", "d"), ("c", "d")}


def test_a_group_parts_only_at_its_thin_links():
    group, rates = [["a", "b"], ["c", "d"], ["e"]], {("a", "c"): 10, ("c", "e"): 900}
    assert divided(group, rates, 5) == [group]
    assert divided(group, rates, 100) == [[["a", "b"]], [["c", "d"], ["e"]]]


async def test_transfers_tell_a_thin_link_from_a_wide_one_and_an_idle_overlay_sends_no_news(world, tmp_path):
    world.wires.rtt_ms = lambda one, other: 2
    world.wires.bytes_per_s = lambda *ends: 1e6 if "d" in ends else 50e6
    a, b, *_ = machines = [await world.org(name, offers=name != "a") for name in "abcd"]
    await world.connect(*machines)
    await asyncio.sleep(10)
    client = a.client()
    assert (await client.find(2, bandwidth="100Mbit/s")).verdict == "unknown"
    alone = await client.find(1, bandwidth="100Mbit/s")
    assert (alone.verdict, alone.bandwidths, alone.note) == ("optimal", None, "")

    (tmp_path / "big").write_bytes(random.Random(0).randbytes(5 * MIB))
    for org in "bcd":
        await client.wait(
            await client.submit("work", {"input": tmp_path / "big"}, require=f'TARGET.Org == "{org}"')
        )
    await asyncio.sleep(10)

    async def groups(least_mbps):
        [zone] = (await b.session().call(GROUPS, Within(None, least_mbps))).zones
        return sorted("".join(sorted(name[0] for site in group for name in site)) for group in zone)

    assert (await groups(None), await groups(100)) == (["abcd"], ["abc", "d"])
    slowest = (await b.session().call(GROUPS, Within())).links[0]
    assert "d/main" in (slowest.one, slowest.other)
    assert slowest.mbps == pytest.approx(8, rel=0.2)
    found = await client.find("1..3", bandwidth="100Mbit/s", rank="count()")
    assert found.clusters == ("b/main", "c/main")
    assert len((await client.find(3, bandwidth="5Mbit/s", within="10ms")).clusters) == 3

    before = a.agent.overlay.view.summary.everyone
    await a.kill()
    await a.start()
    await asyncio.sleep(60)
    assert (a.agent.overlay.view.summary.everyone, await groups(100)) == (before, ["abc", "d"])


async def test_loss_does_not_make_a_thin_link_seem_wider(world, tmp_path):
    world.wires.rtt_ms, world.wires.bytes_per_s = lambda one, other: 2, lambda *ends: 1e6
    a, b = await world.org("a", offers=False), await world.org("b")
    await world.connect(a, b)
    chance = random.Random(1)
    world.wires.tap = lambda one, other, packet: [packet] * (one == other or chance.random() >= 0.02)
    (tmp_path / "big").write_bytes(chance.randbytes(12 * MIB))
    await a.client().wait(await a.client().submit("work", {"input": tmp_path / "big"}))
    rates = [mbps for m in (a, b) for mbps in m.agent.overlay.rpc.rate_meter.rates_mbps.values()]
    assert len(rates) == 2 and max(rates) <= 8


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.xdist_group("hosts")
def test_real_agents_find_a_throttled_link(lab, sites, tmp_path):
    internet = Internet(lab, delay_ms=2, bytes_per_s=2_000_000)
    orgs = {}
    for number, (name, side) in enumerate({"a": 0, "b": 0, "c": 1}.items(), 1):
        options = {"prefix": internet.host(number, side)} | ({"apps": {}} if name == "a" else {})
        orgs[name] = sites.org(name, "--listen", f"10.201.0.{number}:6464", **options)
    home = orgs["a"]
    sites.connect(*orgs.values())
    for org in "bc":
        # Each gets its own, or c might fetch it from b, and that pair would be measured too.
        (tmp_path / "big").write_bytes(random.Random(org).randbytes(12 * MIB))
        home.lidc(
            "run",
            "compress",
            f"input={tmp_path}/big",
            "--require",
            f'TARGET.Org == "{org}"',
            "--no-cache",
            "--out",
            tmp_path / org,
        )

    def groups(*options):
        return sorted(map(sorted, home.json("groups", "--within", "50ms", *options)["groups"]))

    eventually(lambda: groups("--bandwidth", "40Mbit/s") == [["a/main", "b/main"], ["c/main"]])
    assert (
        "with no measured bandwidth: 1;"
        in home.lidc("groups", "--within", "50ms", "--bandwidth", "1Mbit/s").stderr
    )
    assert groups() == [["a/main", "b/main", "c/main"]]
    print(home.lidc("groups").stdout)
    assert home.json("groups")["bandwidths"][0]["mbps"] < 20
    home.lidc("find", "--count", "2", "--app", "compress", "--bandwidth", "40Mbit/s", status=1)
    assert home.json("find", "--count", "2", "--app", "compress", "--bandwidth", "1Mbit/s")["clusters"] == [
        "b/main",
        "c/main",
    ]
