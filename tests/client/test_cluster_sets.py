import asyncio

import pytest

from lidc_agent import LidcError
from lidc_agent.protocol.resources import Resources
from simulator.crowd import crowd
from simulator.world import until


async def test_only_clusters_that_would_accept_the_user_count_with_what_they_show(world):
    a = await world.org("a", offers=False)
    nodes = (Resources(64, 65536),) * 2
    b, c, d, e = [
        await world.org(name, nodes=nodes, settings={"attributes": {"Price": 1}}) for name in "bcde"
    ]
    await world.connect(a, b, c, d, e)
    await b.allow("a", "[accept]\nshow = { Cpus = 8, Price = 0.5 }")
    await c.allow("a", '[accept]\nusers = ["bo"]')
    await d.allow("a", "[accept]\nquota.cpu = 100")
    await a.allow("e", "")
    await asyncio.sleep(1)
    client = a.client()
    found = await client.find("1..5", rank="sum(TotalCpus) - sum(Price)")
    assert (found.clusters, found.verdict, found.rank, found.rtts) == (
        ("b/main", "d/main"),
        "optimal",
        114.5,
        None,
    )
    assert (await client.find("1..5", such_that="sum(Cpus) >= 9")).clusters == ("d/main",)
    assert (await client.find(1, require="TARGET.Price < 1", app="work")).clusters == ("b/main",)
    none = await client.find(3)
    assert (none.clusters, none.verdict, "only 2 would take" in none.note) == ((), "impossible", True)
    with pytest.raises(LidcError, match="no cluster offers the app"):
        await client.find(1, app="wrok")


async def test_sets_span_zones_and_say_whether_their_round_trips_were_measured(world):
    def rtt_ms(one, other):
        return 2 + 100 * abs(int(one[1:]) % 3 - int(other[1:]) % 3)

    world.wires.rtt_ms = lambda one, other: 0 if one == other else rtt_ms(one, other)
    machines = await crowd(world, 54, 3)
    assert len(machines[0].agent.overlay.view.layout.zones) > 1
    client = machines[0].client()
    await until(lambda: all(c.usable for c in machines[0].agent.overlay.view.clusters.values()))

    def sites(found):
        return sorted(int(name.partition("/m")[2]) % 3 for name in found.clusters)

    assert sites(await client.find(3, apart="50ms")) == [0, 1, 2]
    assert (await client.find(4, apart="50ms")).verdict == "impossible"
    close = await client.find("2..30", within="20ms", rank="count()")
    assert (len(close.clusters), len(set(sites(close))), close.verdict) == (18, 1, "optimal")
    everyone = await client.find(54, within="1s")
    assert (len(everyone.clusters), everyone.rtts) == (54, "estimated")
    gang = await client.wait(await client.submit("work", count=3, apart="50ms"), 60)
    assert sorted(n % 3 for n, machine in enumerate(machines) if machine.backend.launches) == [0, 1, 2], gang
