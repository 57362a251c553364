"""An overlay with zones and super-peers: three regions of eight agents, with the size of a flat one lowered."""

import asyncio
import time
from itertools import permutations

import pytest
from msgspec.structs import replace

from lidc_agent.admin import keys
from lidc_agent.client.peers import sharing, standing
from lidc_agent.overlay import layout
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.gossip import SUMMARIES, SUMMARY, Capacity, Summaries, Summary
from lidc_agent.protocol.overview import OVERVIEW
from lidc_agent.protocol.placement import Reserve, Reserved
from lidc_agent.protocol.request import demand_name
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import TERMS
from simulator.backend import APP
from simulator.crowd import allow_all, crowd
from simulator.world import Machine, sees, until
from tests.scenes import deaths, history, record, settled


@pytest.fixture(autouse=True)
def small_zones(monkeypatch):
    monkeypatch.setattr(layout, "FLAT_UP_TO", 12)


def region(name):
    return int(name[1:]) % 3


async def regions(world, far_ms=150):
    """Only m2 and m5, in the third region, offer `rare`. m0 is in the first."""
    world.wires.rtt_ms = lambda one, other: 4 if region(one) == region(other) else far_ms
    machines = await crowd(world, 24, 2, lambda n: ["work", *["rare"] * (n in (2, 5))])
    await asyncio.sleep(10)
    return machines


def me(machine):
    return machine.folder.keystore.identity("agent").principal


def head_of(machine, machines):
    view = machine.agent.overlay.view
    return next(m for m in machines if me(m) == view.super_peer(view.layout.zone_of(view.me)))


async def crash(world, machine):
    world.wires.dark.add(machine.name)
    await machine.kill()


async def runs_at(machine, app="rare", within_s=3, **options):
    client = machine.client()
    return (await client.wait(await client.submit(app, **options), timeout=within_s)).cluster.partition("/")[
        2
    ]


async def test_capacity_stays_in_its_zone_and_a_job_is_referred_to_the_far_cluster_with_room(world):
    machines = await regions(world)
    for machine in machines:
        held = {
            r.origin.name for r in machine.agent.overlay.view.records.values() if isinstance(r.body, Capacity)
        }
        assert held == {m.name for m in machines if region(m.name) == region(machine.name)}
    for full, other in ((machines[2], "m5"), (machines[5], "m2")):
        own = await settled(full.client(), await full.client().submit("rare", {"seconds": 20}, cpu=4), 5)
        job = await machines[0].client().wait(await machines[0].client().submit("rare"), timeout=3)
        assert f"/{other}: its zone's super-peer found room there" in (await history(machines[0], job))[1]
        await full.client().wait(own)
    assert region(await runs_at(machines[0], "work", rank="TARGET.RttMs")) != 0
    seen = await machines[0].session().call(OVERVIEW, Nothing())
    assert {(view.state, 100 < view.rtt_ms < 200) for view in seen.clusters if region(view.cluster.name)} == {
        ("alive", True)
    }
    far = [view for view in seen.clusters if region(view.cluster.name)]
    assert {standing(view, 0) for view in far} == {"far"}
    assert {standing(replace(view, shut=True), 0) for view in far} == {"closed"}
    assert sharing(replace(far[0], refusals=None), 0) == "send (if it takes ours), accept"


async def test_a_far_cluster_that_is_full_calls_back(world):
    machines = await regions(world)
    for full in (machines[2], machines[5]):
        await settled(full.client(), await full.client().submit("rare", {"seconds": 12}, cpu=4))
    job = await settled(machines[0].client(), await machines[0].client().submit("rare"), 5)
    assert "waiting for room" in job.reason
    await machines[0].client().wait(job, timeout=8)


@pytest.mark.parametrize("whose", [0, 2])
async def test_a_backup_takes_over_from_a_super_peer_that_dies_and_no_job_is_lost_meanwhile(world, whose):
    machines = await regions(world)
    head = head_of(machines[whose], machines)
    home = next(m for m in machines if region(m.name) == 0 and m is not head)
    zone = [m for m in machines if region(m.name) == whose and m is not head]
    await crash(world, head)
    job = asyncio.create_task(runs_at(home, within_s=10))
    await until(lambda: all(head_of(m, machines) is not head for m in zone), 6)
    assert (len({head_of(m, machines) for m in zone}), await job in ("m2", "m5")) == (1, True)
    await asyncio.sleep(10)
    (zone[0].folder.apps / "new.toml").write_text(APP.replace('"work"\n', '"new"\n', 1))
    await until(lambda: all(m.agent.overlay.view.offering("new") for m in machines if m.agent), 3)


async def test_a_super_peer_that_lies_only_delays_a_job(world):
    machines = await regions(world)
    liar = head_of(machines[0], machines)
    home = next(m for m in machines if region(m.name) == 0 and m is not liar)

    async def nothing(asked):
        return Reserved()

    async def itself(asked):
        name = demand_name("work", Resources(1, 512))
        return await liar.agent.overlay.rpc.call(
            me(liar), placement.RESERVE, Reserve(asked.body.demand, 0), name
        )

    for lie in (nothing, itself):
        liar.agent.overlay.rpc.serve(placement.REFER, lie)
        assert region(await runs_at(home, "work", 15, require="TARGET.RttMs > 100")) != 0
    assert liar.backend.launches == []


async def test_a_summary_counts_only_for_its_senders_zone(world):
    machines = await regions(world)
    ours, liar = head_of(machines[0], machines), head_of(machines[1], machines)
    view = ours.agent.overlay.view
    for head in (liar, head_of(machines[2], machines)):
        others = tuple(
            key for key, peer in view.layout.by_tag.items() if region(peer.name) != region(head.name)
        )
        await head.agent.overlay.rpc.call(me(ours), SUMMARY, Summary(down=others))
    assert await machines[0].agent.overlay.super_peer.reported_liveness() == {}


async def test_the_longest_summaries_do_not_stall_an_agent(world):
    machines = await regions(world)
    liar, tags = head_of(machines[0], machines), tuple(f"{n:016x}" for n in range(2 * 8192))
    home = next(m for m in machines[::3] if m is not liar)

    async def longest(asked):
        return Summaries((Summary(tags[::2], tags[1::2]),) * 6)

    liar.agent.overlay.rpc.serve(SUMMARIES, longest)
    began = time.process_time()
    assert len(await home.agent.overlay.super_peer.reported_liveness()) == len(tags)
    assert time.process_time() - began < 3


async def test_two_clusters_that_only_dial_out_work_together_across_zones(world):
    machines, hidden = await regions(world), []
    for name in ("m24", "m26"):
        machine = Machine(world, name)
        await machine.join(machines[0].invite("cluster", name))
        (machine.root / "lidc.toml").write_text("")
        (machine.folder.apps / "own.toml").write_text(APP.replace('"work"\n', f'"{name}"\n', 1))
        allow_all(machine, [me(machines[1])])
        await machine.start()
        hidden.append(machine)
    await asyncio.sleep(100)
    assert [await runs_at(one, other.name, 5) for one, other in permutations(hidden)] == ["m26", "m24"]
    view = hidden[1].agent.overlay.view
    assert view.layout.groups[view.me] == view.layout.groups[me(machines[2])]
    first_relay = next(view.layout.zone_of(view.me).after(view.me, dialable=True))
    await crash(world, world.machines[first_relay.name])
    await asyncio.sleep(6)
    assert await runs_at(hidden[0], "m26", 15) == "m26"


async def test_halves_merge_unaided_and_learn_what_each_missed(world):
    machines = await regions(world)
    left, right = machines[:12], machines[12:]
    for one in left:
        for other in right:
            world.wires.cut(one.name, other.name)
    await asyncio.sleep(60)
    for machine in (left[1], right[1]):
        (machine.folder.apps / "new.toml").write_text(APP.replace('"work"\n', '"new"\n', 1))
    await asyncio.sleep(60)
    assert await runs_at(right[0], "new", 10) == right[1].name
    world.wires.heal()
    views = [machine.agent.overlay.view for machine in machines]
    await until(
        lambda: all(len(v.offering("new")) == 2 and all(map(v.is_usable, v.clusters)) for v in views), 90
    )


async def test_a_restart_is_no_news_outside_its_zone_and_a_revocation_is_everywhere_at_once(world):
    machines = await regions(world)
    quiet = next(m for m in machines[3::3] if m is not head_of(m, machines))
    before = machines[1].agent.overlay.view.summary.everyone
    await quiet.kill()
    await quiet.start()
    await asyncio.sleep(20)
    assert machines[1].agent.overlay.view.summary.everyone == before
    pushes = record(world, "push")
    keys.revoke_user(machines[0].folder, "bo", machines[0].host, force=True)
    await machines[0].reload()
    await until(lambda: all(machine.agent.overlay.view.revocations for machine in machines), 1)
    assert len(pushes) < 4 * len(machines)


async def test_a_goodbye_is_heard_although_the_super_peer_has_just_died(world):
    machines = await regions(world)
    head = head_of(machines[0], machines)
    leaver = next(m for m in machines[3::3] if m is not head)
    await crash(world, head)
    await leaver.agent.overlay.leave()
    others = [m for m in machines if m not in (head, leaver)]
    await until(lambda: all(m.agent.overlay.view.has_gone(me(leaver)) for m in others), 60)


async def test_a_crash_is_known_as_soon_when_the_super_peer_crashes_too(world):
    machines = await regions(world)
    head = head_of(machines[0], machines)
    zone = [m for m in machines[::3] if m is not head]
    victim = zone.pop(2)
    for machine in (head, victim):
        await crash(world, machine)
    await until(lambda: not any(m.agent.overlay.view.is_usable(me(victim)) for m in zone), 6)


async def test_a_far_cluster_is_not_taken_for_dead_while_dials_to_it_fail_for_a_few_seconds(world):
    machines = await regions(world)
    one, far = machines[0], machines[5]
    dead = deaths([one])
    for other in machines[::3]:
        for there in machines[2::3]:
            world.wires.cut(other.name, there.name)
    one.agent.home.jobs.active.runners = lambda: {me(far)}
    await asyncio.sleep(7)
    assert sees(one, far) == "suspect"
    world.wires.heal()
    await until(lambda: sees(one, far) == "alive", 10)
    assert dead == []


async def test_a_far_cluster_is_reached_through_its_relays_when_our_link_to_it_fails(world):
    machines = await regions(world)
    one, far = machines[0], machines[5]
    one.agent.home.jobs.active.runners = lambda: {me(far)}
    await asyncio.sleep(5)
    dead = deaths([one])
    world.wires.cut(one.name, far.name)
    await asyncio.sleep(40)
    assert (dead, await runs_at(one, within_s=15, require='TARGET.Cluster == "org1/m5"')) == ([], "m5")


async def test_the_first_reservation_of_a_very_distant_cluster_is_used(world):
    machines = await regions(world, far_ms=450)
    await asyncio.sleep(30)
    home = next(m for m in machines[::3] if m is not head_of(m, machines))
    for runner in (machines[2], machines[5]):
        home.agent.overlay._links.drop(me(runner))
    releases = record(world, "release")
    job = await home.client().wait(await home.client().submit("rare"), timeout=6)
    assert ("super-peer found room there" in (await history(home, job))[1], releases) == (True, [])


async def test_a_far_zone_that_is_wholly_down_is_shown_so(world):
    machines = await regions(world)
    for machine in machines[2::3]:
        await crash(world, machine)
    await asyncio.sleep(70)
    seen = await machines[0].session().call(OVERVIEW, Nothing())
    assert {(region(view.cluster.name), view.state) for view in seen.clusters} == {
        (0, "alive"),
        (1, "alive"),
        (2, "dead"),
    }


async def test_a_super_peer_that_cannot_be_dialled_still_serves(world):
    machines = await regions(world)
    head = head_of(machines[2], machines)
    await head.kill()
    (head.root / "lidc.toml").write_text(f'listen = "{head.name}:9"\naddresses = ["{head.name}:8"]')
    await head.start()
    await asyncio.sleep(60)
    assert head_of(machines[2], machines) is head
    assert await runs_at(machines[0]) in ("m2", "m5")


async def test_a_cluster_that_moves_is_taken_into_a_group_that_had_measured_it_as_far(world):
    machines = await regions(world)
    views = [machine.agent.overlay.view for machine in machines]
    mover = next(m for m in machines[3::3] if layout.tag(me(m)) not in views[0].layout.dialable[:7])
    regions_now = {m.name: 1 if m is mover else region(m.name) for m in machines}
    world.wires.rtt_ms = lambda one, other: 4 if regions_now[one] == regions_now[other] else 150
    await until(
        lambda: all(v.layout.groups[me(mover)] == v.layout.groups[me(machines[1])] for v in views), 60
    )


async def test_a_landmark_that_leaves_is_replaced(world):
    machines = await regions(world)
    view = machines[0].agent.overlay.view
    key = next(key for key in view.layout.dialable if view.layout.by_tag[key] != view.me)
    gone = world.machines[view.layout.by_tag[key].name]
    assert all(key in place.landmarks for place in view.layout.places.values())
    await gone.agent.overlay.leave()
    await until(lambda: all(len(p.landmarks.keys() - {key}) == 7 for p in view.layout.places.values()), 30)


async def test_a_lone_far_cluster_is_reached_though_it_is_farther_than_it_seems(world):
    """It has no neighbour that could relay, so the call must wait for the dial."""
    far_ms = 200
    world.wires.rtt_ms = lambda one, other: far_ms if "m23" in (one, other) else 4
    *near, lone = await crowd(world, 24, 2)
    await asyncio.sleep(10)
    caller = next(m.agent.overlay for m in near if not m.agent.overlay._links.is_direct(me(lone)))
    assert caller.view.layout.zone_of(me(lone)).ring == (me(lone),)

    far_ms = 450
    assert await caller.rpc.call(me(lone), TERMS, Nothing())


async def test_a_super_peer_and_landmark_that_is_gone_for_a_week_is_neither_any_more(world):
    machines = await regions(world)
    first = machines[0].agent.overlay.view.layout
    gone = next(m for m in machines if me(m) == first.by_tag[first.dialable[0]])
    assert gone is head_of(gone, machines)
    await crash(world, gone)
    for machine in machines:
        machine.host.skew_s += 8 * 86400
    await asyncio.sleep(40)
    for view in (machine.agent.overlay.view for machine in machines if machine is not gone):
        assert me(gone) not in view.layout.zone_of(me(gone)).heads
        assert layout.tag(me(gone)) not in view.clusters[view.me].position.landmarks
