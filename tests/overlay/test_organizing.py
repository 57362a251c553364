"""Groups, suspicion, relays and leaving, in overlays of a few agents."""

import asyncio
import random
from itertools import permutations

import pytest

from lidc_agent import LidcError
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.records import Record, announce, key_of, report_absence
from lidc_agent.protocol.admin import LEAVE, Leave
from lidc_agent.protocol.gossip import PUSH, Capacity, Position, Records
from lidc_agent.protocol.overview import GROUPS, Within
from simulator.crowd import crowd
from simulator.world import sees, until
from tests.scenes import deaths, history, pair, settled, texts


async def groups_of(machine):
    zones = (await machine.session().call(GROUPS, Within())).zones
    return sorted(sorted(name[0] for site in group for name in site) for zone in zones for group in zone)


async def two_cities(world, **options):
    cities = dict(zip("abcdef", (0, 0, 0, 60, 60, 60), strict=True))
    world.wires.rtt_ms = lambda one, other: 4 + abs(cities[one] - cities[other])
    machines = [await world.org(name, offers=name != "a") for name in cities]
    await world.connect(*machines, **options)
    await asyncio.sleep(10)
    return machines, cities


async def test_all_name_the_same_groups_which_rules_and_placement_use(world):
    machines, _ = await two_cities(world)
    assert [await groups_of(machine) for machine in machines] == [[list("abc"), list("def")]] * 6
    assert len({tuple(sorted(map(str, m.agent.overlay.view.layout.groups.items()))) for m in machines}) == 1
    client = machines[0].client()

    async def org(**options):
        return (await client.wait(await client.submit("work", **options))).cluster[0]

    assert [
        await org() in "bc",
        await org(require="TARGET.Group != MY.Group") in "def",
        await org(rank="RttMs") in "def",
    ] == [True] * 3


@pytest.mark.parametrize("jitter_s", [120, pytest.param(600, marks=pytest.mark.long)])
async def test_jitter_changes_no_announcement_and_a_new_route_regroups_within_a_minute(world, jitter_s):
    machines, cities = await two_cities(world, allow=False)
    steady, rng = world.wires.rtt_ms, random.Random(0)
    world.wires.rtt_ms = lambda one, other: steady(one, other) + rng.expovariate(1 / 4)
    before = machines[0].agent.overlay.view.summary.everyone
    await asyncio.sleep(jitter_s)
    assert machines[0].agent.overlay.view.summary.everyone == before
    cities["c"] = 60
    await asyncio.sleep(60)
    assert [await groups_of(machine) for machine in machines] == [[list("ab"), list("cdef")]] * 6


async def test_one_bad_link_evicts_nobody_and_jobs_go_around_it(world):
    machines = a, b, *_ = [await world.org(name, offers=name == "b") for name in "abcd"]
    await world.connect(*machines)
    dead = deaths(machines)
    world.wires.cut("a", "b")
    await asyncio.sleep(120)
    assert (await a.client().wait(await a.client().submit("work"), timeout=5)).state == "Completed"
    assert (dead, sees(a, b)) == ([], "alive")


async def test_an_agent_that_is_cut_off_evicts_nobody_else_and_refutes_its_absence(world):
    machines = await crowd(world, 12, 2)
    await asyncio.sleep(10)
    lonely, dead = machines[3], deaths(machines[:3] + machines[4:])
    world.wires.dark.add(lonely.name)
    await until(lambda: len(dead) == 11, 6)
    await asyncio.sleep(60)
    world.wires.dark.clear()
    await until(lambda: all(sees(*two) == "alive" for two in permutations(machines, 2)), 45)
    assert set(dead) == {lonely.agent.overlay.me}


async def test_an_agent_that_refutes_its_absence_takes_no_boot_counter_from_anothers(world):
    machines = [await world.org(name) for name in "abc"]
    await world.connect(*machines)
    await asyncio.sleep(5)
    a, b, liar = (machine.agent.overlay for machine in machines)
    highest = Record(announce(liar.credential, Capacity(), (2**52, 1)))
    capacities = liar.view.records[key_of(a.me, Capacity)], highest
    await liar.rpc.call(a.me, PUSH, Records(tuple(report_absence(liar.credential, c) for c in capacities)))
    await asyncio.sleep(5)
    assert not b.view.is_absent(a.me)


@pytest.mark.long
async def test_loss_evicts_nobody(world):
    machines, rng = await crowd(world, 12, 2), random.Random(0)
    await asyncio.sleep(10)
    dead = deaths(machines)
    world.wires.tap = lambda one, other, packet: [packet] * (one == other or rng.random() > 0.05)
    await asyncio.sleep(240)
    assert dead == []


async def test_an_agent_is_found_at_a_new_address(world):
    a, b = await pair(world)
    await b.kill()
    (b.root / "lidc.toml").write_text('listen = "b:2"')
    await b.start()
    await until(lambda: a.agent.overlay.view.clusters[b.agent.overlay.me].profile.addresses == ("b:2",), 5)
    await a.kill()
    await a.start()
    assert (await a.client().wait(await a.client().submit("work"), timeout=5)).state == "Completed"


async def leave(machine, how):
    return await machine.session("agent").call(LEAVE, Leave(how))


async def test_leaving_drains_also_across_a_restart(world):
    a, b = await world.org("a"), await world.org("b")
    await world.connect(a, b)
    there = {"require": "TARGET.Org != MY.Org"}
    guest, own = [
        await settled(m.client(), await m.client().submit("work", {"seconds": s, "text": "x"}, **there))
        for m, s in ((a, 50), (b, 100))
    ]
    assert sorted((await leave(b, "drain")).first) == sorted([guest.id, own.id])
    await b.kill()
    await b.start()
    with pytest.raises(LidcError, match="is leaving the overlay"):
        await b.client().submit("work")
    assert (
        "b/main: it is leaving"
        in (await settled(a.client(), await a.client().submit("work", **there), 70)).reason
    )
    assert ((await a.client().status(guest)).state, sees(a, b)) == ("Completed", "alive")
    await until(lambda: sees(a, b) == "left", 35)
    assert ((await b.client().status(own)).state, texts(b)) == ("Completed", ["x"])


async def test_a_leave_can_be_called_off(world):
    a, b = await pair(world)
    await settled(a.client(), await a.client().submit("work", {"seconds": 5}))
    await leave(b, "drain")
    await leave(b, "stay")
    assert (await a.client().wait(await a.client().submit("work", {"seconds": 20}))).cluster == "b/main"
    assert sees(a, b) == "alive"


async def test_a_goodbye_cannot_be_called_off_halfway(world):
    a, b, c = [await world.org(name) for name in "abc"]
    await world.connect(a, b, c)
    world.wires.dark.add("c")
    await leave(b, "drain")
    with pytest.raises(LidcError, match="too late to stay"):
        await leave(b, "stay")
    await until(lambda: len(b.agent.overlay.view.clusters) == 1, 5)
    assert sees(a, b) == "left"


async def test_a_runner_that_was_away_stops_the_jobs_of_a_home_that_left(world):
    a, b, c = [await world.org(name, offers=name == "b") for name in "abc"]
    await world.connect(a, b, c)
    await settled(a.client(), await a.client().submit("work", {"seconds": 9999}))
    world.wires.dark.add("b")
    await leave(a, "now")
    await asyncio.sleep(30)
    assert len(b.backend.running) == 1
    world.wires.dark.clear()
    await until(lambda: not b.backend.running, 60)


async def test_leaving_now_cancels_its_own_jobs_and_gives_the_others_back(world):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c")
    await world.connect(a, b, c)
    guest = await settled(
        a.client(), await a.client().submit("work", {"seconds": 500}, rank='TARGET.Org == "b"')
    )
    own = await settled(
        b.client(), await b.client().submit("work", {"seconds": 999}, require='TARGET.Org == "c"')
    )
    await leave(b, "now")
    await until(lambda: sees(a, b) == "left", 3)
    assert (await b.client().status(own)).state == "Cancelled"
    assert ((await settled(a.client(), guest)).cluster, b.backend.running, len(c.backend.running)) == (
        "c/main",
        [],
        1,
    )
    assert "b/main failed: it is leaving the overlay; trying again" in await history(a, guest)


async def test_a_cluster_that_is_silent_for_a_week_ages_out_and_takes_its_place_again_when_it_is_back(world):
    machines = [await world.org(name) for name in "abcd"]
    await world.connect(*machines)
    await asyncio.sleep(10)
    gone, *others = machines
    landmark = tag(gone.agent.overlay.me)
    await gone.kill()

    async def days_pass(days):
        for machine in machines:
            machine.host.skew_s += days * 86400
        await asyncio.sleep(30)
        return {(landmark in m.agent.overlay.view.layout.dialable, str(await groups_of(m))) for m in others}

    assert await days_pass(6) == {(True, str([list("abcd")]))}
    assert await days_pass(2) == {(False, str([list("bcd")]))}
    await gone.start()
    assert await days_pass(0) == {(True, str([list("abcd")]))}
    assert await groups_of(gone) == [list("abcd")]


async def test_a_clock_that_was_wrong_for_a_moment_ages_nobody_out(world):
    machines = [await world.org(name) for name in "abcd"]
    await world.connect(*machines)
    await asyncio.sleep(10)
    wrong = machines[0]
    for skew_s in (30 * 86400, 0):
        wrong.host.skew_s = skew_s
        await asyncio.sleep(10)
        assert [machine.agent.overlay.view.layout.aged for machine in machines] == [frozenset()] * 4
    await asyncio.sleep(60)
    seen = machines[1].agent.overlay.view.clusters[wrong.agent.overlay.me]
    assert seen.position.announced_at <= wrong.host.now()


async def test_a_cluster_that_died_before_positions_were_dated_ages_out_too(world):
    gone, *others = machines = [await world.org(name) for name in "abc"]
    await world.connect(*machines)
    await asyncio.sleep(10)
    overlay = gone.agent.overlay
    last = overlay.view.records[key_of(overlay.me, Position)]
    undated = announce(overlay.credential, Position(last.body.landmarks), (last.version[0] + 1, 1))
    await overlay.rpc.call(others[0].agent.overlay.me, PUSH, Records((undated,)))
    await gone.kill()
    for machine in others:
        machine.host.skew_s += 8 * 86400
    await asyncio.sleep(60)
    for view in (machine.agent.overlay.view for machine in others):
        assert (view.clusters[overlay.me].position.announced_at, view.layout.aged) == (0, {overlay.me})
