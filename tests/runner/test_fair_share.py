"""Quotas, what is shown, and fair turns, with real agents on virtual time."""

import asyncio
import math
from collections import Counter
from contextlib import closing

import pytest

from benchmarks.fair_share import CASES, split
from lidc_agent.backends.interface import Exit
from lidc_agent.client.jobs.request import build_request
from lidc_agent.client.jobs.submission import dry_run
from lidc_agent.home.scheduler.decide import Scheduler
from lidc_agent.matching.store import UsageStore
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.control import UsageQuery
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.overview import OVERVIEW
from lidc_agent.protocol.placement import CALL_BACK, Room, Wanted
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner.capacity import fair_share
from lidc_agent.runner.capacity.ledger import Ledger
from simulator.world import until
from tests.scenes import ONE_SLOT, decline, invited, pair, record, settled, texts, unsent_grant


async def second_home(world, first):
    other = await invited(world, first, "cluster", f"{first.name}2")
    await other.start()
    return other


async def flood(machine, count, text, seconds, **options):
    client = machine.client()
    return [await client.submit("work", {"seconds": seconds, "text": text}, **options) for _ in range(count)]


def served(machine, until_s, amount=lambda task: task.resources.cpu):
    """Amount times seconds, by the jobs' text, counted from outside the agents."""
    found = Counter()
    for at, task in machine.backend.launches:
        found[task.values["text"][0]] += amount(task) * min(
            float(task.values["seconds"][0]), max(0, until_s - at)
        )
    return found


async def peak(machine, seconds, amount=lambda task: 1):
    most = 0
    for _ in range(seconds * 5):
        running = [task for _, task in machine.backend.launches if task.workspace in machine.backend.running]
        most = max(most, sum(map(amount, running)))
        await asyncio.sleep(0.2)
    return most


@pytest.mark.parametrize("case", [*(pytest.param(c, marks=pytest.mark.long) for c in CASES[:3]), *CASES[3:]])
async def test_two_saturating_orgs_split_by_their_shares_also_from_several_homes(world, seldom_probing, case):
    ratio, used = await split(world, *case)
    assert (ratio, used > 0.7) == (pytest.approx(3, rel=0.1), True)


async def test_shares_are_of_the_dominant_resource(world, seldom_probing):
    a, b = await world.org("a", offers=False), await world.org("b", offers=False)
    c = await world.org("c", nodes=(Resources(9, 18 * 1024),))
    await world.connect(a, b, c)
    await asyncio.gather(flood(a, 70, "a", 50, cpu=1, mem="4GiB"), flood(b, 70, "b", 50, cpu=3, mem="1GiB"))
    await asyncio.sleep(1000)
    used = served(
        c,
        asyncio.get_running_loop().time(),
        lambda t: max(t.resources.cpu / 9, t.resources.memory_mib / 18432),
    )
    assert [used[org] / 1000 for org in "ab"] == pytest.approx([2 / 3, 2 / 3], rel=0.1)


async def test_use_of_an_idle_cluster_is_not_held_against_an_org(world, seldom_probing):
    a, b, c = await world.org("a", offers=False), await world.org("b", offers=False), await world.org("c")
    await world.connect(a, b, c)
    await flood(a, 200, "a", 20)
    await asyncio.sleep(610)
    before = len(c.backend.launches)
    await flood(b, 40, "b", 20)
    await asyncio.sleep(200)
    assert texts(c)[before:].count("a") == pytest.approx(20, abs=4)


async def test_an_org_that_has_never_waited_is_charged_by_its_own_share(world, seldom_probing):
    a, b, c = await world.org("a", offers=False), await world.org("b", offers=False), await world.org("c")
    await world.connect(a, b, c)
    await c.allow("a", "[accept]\nshare = 20")
    for _ in range(4):
        await flood(a, 1, "first", 400)
        await asyncio.sleep(1)
    await flood(b, 60, "b", 20)
    await asyncio.sleep(390)
    await flood(a, 60, "a", 20)
    await asyncio.sleep(300)
    assert texts(c).count("a") > 4 * texts(c).count("b")


@pytest.mark.parametrize("cpu", [1, 2])
async def test_users_of_one_home_share_equally_whoever_came_first(world, seldom_probing, cpu):
    a, b = await pair(world)
    bo = await invited(world, a, "user", "bo")
    await flood(a, 120, "ada", 20)
    await flood(bo, 80, "bo", 30, cpu=cpu)
    await asyncio.sleep(900)
    used = served(b, asyncio.get_running_loop().time())
    assert used["bo"] / used["ada"] == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("same_home", [True, False])
async def test_a_large_job_is_not_starved_by_a_stream_of_small_ones(world, same_home):
    a, b, c = await world.org("a", offers=False), await world.org("b", offers=False), await world.org("c")
    await world.connect(a, b, c)

    async def stream():
        for _ in range(200):
            await flood(a, 1, "small", 10)
            await asyncio.sleep(3)

    small = asyncio.create_task(stream())
    await asyncio.sleep(20)
    await flood(a if same_home else b, 1, "large", 10, cpu=4)
    await until(lambda: "large" in texts(c), 40)
    small.cancel()


@pytest.mark.parametrize("same_home", [True, False])
@pytest.mark.parametrize("terms", ["quota.cpu = 4", "user_quota.cpu = 4", "show.Cpus = 4"])
async def test_small_jobs_that_keep_a_quota_full_do_not_starve_a_large_one(world, terms, same_home):
    a, b = await pair(world, nodes=(Resources(16, 65536),))
    a2 = await second_home(world, a)
    await a2.allow("b")
    await b.allow("a", f"[accept]\n{terms}")

    async def stream():
        for _ in range(200):
            await flood(a, 1, "small", 10)
            await asyncio.sleep(3)

    small = asyncio.create_task(stream())
    await asyncio.sleep(20)
    await flood(a if same_home else a2, 1, "large", 10, cpu=4)
    await until(lambda: "large" in texts(b), 40)
    await until(lambda: texts(b)[-1] == "small", 15)
    small.cancel()


@pytest.mark.parametrize("terms", ["quota.gpu = 1", "user_quota.gpu = 1"])
async def test_a_full_quota_holds_back_no_job_that_does_not_count_against_it(world, seldom_probing, terms):
    a, b = await pair(world, nodes=(Resources(4, 65536, 0, 4),))
    await b.allow("a", f"[accept]\n{terms}")
    await flood(a, 20, "gpu", 15, gpu=1)
    await flood(a, 70, "cpu", 10)
    await asyncio.sleep(200)
    assert texts(b).count("cpu") > 0.9 * 3 * 20


@pytest.mark.parametrize("cpus", [4, 16])
async def test_a_large_job_that_waits_for_a_long_one_blocks_nobody_and_then_runs(world, seldom_probing, cpus):
    a, b = await pair(world, nodes=(Resources(cpus, 65536),))
    if cpus > 4:
        await b.allow("a", "[accept]\nquota.cpu = 4")
    await flood(a, 1, "long", 1000)
    await flood(a, 1, "large", 10, cpu=4)
    await asyncio.sleep(1)
    await flood(a, 400, "small", 10)
    await asyncio.sleep(900)
    assert texts(b).count("small") > 0.9 * 3 * 90
    await until(lambda: "large" in texts(b), 130)


async def test_quotas_hold_for_two_homes_at_once_and_across_a_restart(world):
    a, b = await pair(world, nodes=(Resources(16, 65536),))
    a2, bo = await second_home(world, a), await invited(world, a, "user", "bo")
    await a2.allow("b")
    await b.allow("a", "[accept]\nquota.cpu = 5\nuser_quota.jobs = 3")
    grants = record(world, "grant")
    jobs = await asyncio.gather(flood(a, 6, "ada", 20), flood(a2, 6, "ada", 20))
    assert await peak(b, 5) == 3
    assert "ada@a is using a user's quota of 3 jobs" in (await a.client().status(jobs[0][-1])).reason
    assert len(grants) == 3
    await flood(bo, 6, "bo", 20)
    await b.kill()
    await b.start()
    assert (await peak(b, 60), await peak(b, 60, lambda task: task.owner == "ada@a")) == (5, 3)
    await until(lambda: len(texts(b)) == 18)


async def test_cpu_hours_count_running_jobs_to_their_limit_survive_a_restart_and_come_back(
    world, seldom_probing
):
    a, b = await pair(world)
    await b.allow("a", "[accept]\nquota = { cpu_hours = 0.1, per = '30m' }")
    assert "give --time" in (await settled(a.client(), await a.client().submit("work"))).reason
    jobs = await flood(a, 5, "x", 100, time="150s")
    assert await peak(b, 50) == 2
    await asyncio.sleep(300)
    await b.kill()
    await b.start()
    assert "quota of 0.1 CPU-hours in 30m" in (await settled(a.client(), jobs[-1], 1000)).reason
    assert len(texts(b)) == 3
    await until(lambda: len(texts(b)) == 5, 700)


async def test_an_org_sees_and_gets_only_what_it_is_shown(world):
    a, b = await world.org("a", offers=False), await world.org("b", offers=False)
    c = await world.org("c", nodes=(Resources(8, 8192, 0, 4),), settings={"attributes": {"Tier": "gold"}})
    await world.connect(a, b, c)
    (c.folder.policies / "_all.toml").write_text("[accept]\nshow = { Cpus = 2, Gpus = 0, Tier = 'tin' }")
    await c.allow("b", "[accept]\nshow = { Gpus = 1, Licence = 'matlab' }")
    await asyncio.sleep(2)
    gossiped = a.agent.overlay.view.clusters[c.agent.overlay.me]
    assert (gossiped.profile.attributes["Tier"], gossiped.capacity.shapes[0].size) == (
        "tin",
        Resources(2, 8192),
    )
    assert b"matlab" not in b"".join(found.wire for found in a.agent.overlay.view.records.values())
    seen = await b.session().call(OVERVIEW, Nothing())
    assert [view.size for view in seen.clusters if view.apps] == [Resources(2, 8192, 0, 1)]

    special = {"gpu": 1, "require": 'TARGET.Licence == "matlab"'}
    assert "no GPU" in (await settled(a.client(), await a.client().submit("work", **special))).reason
    [told] = (await dry_run(b.session(), build_request("work", {}, {"gpu": "1"}, "", None, {}, ()))).clusters
    assert told.text == "matches, and tells whether it has room only when asked for it"
    await flood(b, 2, "b", 5, **special)
    await flood(a, 5, "a", 5)
    assert await peak(c, 20) == 3
    assert Counter(texts(c)) == {"a": 5, "b": 2}


async def test_an_edit_that_changes_only_the_type_of_what_is_shown_takes_effect(world):
    a, b = await pair(world)
    for shown, state in (("1", "Pending"), ("true", "Running")):
        await b.allow("a", f"[accept]\nshow = {{ Secure = {shown} }}")
        job = await a.client().submit("work", {"seconds": 99}, require="TARGET.Secure =?= true")
        assert (await settled(a.client(), job)).state == state


async def test_users_see_which_partner_takes_none_of_their_jobs(world):
    a, b = await pair(world)
    for policy, shut in (("[accept]", []), ("[send]", ["b/main"])):
        await b.allow("a", policy)
        await asyncio.sleep(2)
        seen = await a.session().call(OVERVIEW, Nothing())
        assert [str(view.cluster) for view in seen.clusters if view.shut] == shut


async def test_a_home_that_ignores_what_it_was_shown_is_declined(world):
    a, b = await pair(world)
    await b.allow("a", "[accept]\nshow.Cpus = 2")
    assert "largest node has 2 CPUs" in await decline(a, b, await unsent_grant(a, cpu=3))


async def test_a_job_takes_the_first_of_its_sizes_that_has_room(world):
    a, b = await pair(world, nodes=(Resources(12, 65536),))
    options = {"cpu": 8, "mem": "16GiB", "alternatives": [{"cpu": 4, "mem": "32GiB"}]}
    await flood(a, 3, "x", 50, **options)
    await until(lambda: len(texts(b)) == 3)
    sizes = [(task.resources.cpu, task.resources.memory_mib // 1024) for _, task in b.backend.launches]
    assert (sizes, b.backend.launches[1][0] - b.backend.launches[0][0] < 1) == (
        [(8, 16), (4, 32), (8, 16)],
        True,
    )
    await b.allow("a", "[accept]\nshow = [{ Cpus = 8, Memory = '8GiB' }, { Cpus = 4 }]")
    await a.client().wait(*await flood(a, 1, "x", 0, **options))
    assert b.backend.launches[-1][1].resources.cpu == 4


async def test_usage_agrees_on_both_sides_and_counts_failed_and_cancelled_jobs(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    await client.wait(await client.submit("WORK", {"seconds": 360, "exit": 1}, mem="2GiB"))
    await client.cancel(await settled(client, await client.submit("work", {"seconds": 999}, mem="1GiB"), 180))
    for machine, direction, org in ((a, "received", "b"), (b, "given", "a")):
        with closing(machine.folder.database()) as database:
            [row] = UsageStore(database, machine.host).report(UsageQuery(("org", "user", "app")))
        assert (row.direction, row.group["org"], row.group["user"], row.jobs) == (direction, org, "ada@a", 2)
        assert (row.cpu_hours, row.memory_gib_hours) == pytest.approx((0.15, 0.25), rel=0.01)


@pytest.mark.parametrize("claimed_s", [11, 9000])
async def test_a_home_counts_no_more_than_the_whole_seconds_that_have_passed(world, claimed_s):
    a, b = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    job = await client.submit("work", {"seconds": 999})
    await asyncio.sleep(10.3)
    [workspace] = b.backend.running
    b.backend._ends[workspace].set_result(Exit("failed", "", 1, ran_s=claimed_s, is_billed=True))
    await client.wait(job)
    with closing(a.folder.database()) as database:
        [row] = UsageStore(database, a.host).report(UsageQuery(("org",)))
    assert row.cpu_hours * 3600 == pytest.approx(11)


async def test_a_job_that_suits_a_later_alternative_is_called_back(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    await b.allow("a", "[accept]\nshow = [{ Tier = 1, MaxRuntime = '1h' }, { Tier = 2, MaxRuntime = '2h' }]")
    await flood(a, 5, "x", 5, require="TARGET.Tier == 2")
    await until(lambda: len(texts(b)) == 5, 25)


async def test_a_home_that_prefers_another_job_to_the_one_that_room_was_kept_for_gets_its_way(
    world, seldom_probing, monkeypatch
):
    monkeypatch.setattr(fair_share, "MOST_TURNS_DECLINED", math.inf)
    a, b, c = await world.org("a", offers=False), await world.org("b", offers=False), await world.org("c")
    await world.connect(a, b, c)
    await c.allow("a", "[accept]\nshare = 100")
    await flood(b, 1, "first", 10, cpu=4)
    await asyncio.sleep(1)
    for number, cpu in enumerate((3, 2, 3)):
        await flood(a, 1, f"a{number}", 10, cpu=cpu)
        await asyncio.sleep(1)
    await flood(b, 20, "small", 9)
    await until(lambda: "a2" in texts(c), 40)
    assert [text for text in texts(c) if text.startswith("a")] == ["a0", "a1", "a2"]


async def test_a_home_that_keeps_naming_another_job_and_takes_no_slot_loses_its_turn(
    world, seldom_probing, monkeypatch
):
    a, _ = await pair(world)
    await flood(a, 1, "first", 10, cpu=4)
    await asyncio.sleep(1)
    for cpu in (3, 4):
        await flood(a, 1, "waits", 1, cpu=cpu)
    calls = []

    def fickle(self, cluster, call, now):
        calls.append(call)
        return Wanted(0, next((room for room in call.now if room != call.room), None), (1,) * len(call.now))

    monkeypatch.setattr(Scheduler, "called_back", fickle)
    await asyncio.sleep(15)
    assert fair_share.MOST_TURNS_DECLINED < len(calls) < 3 * fair_share.MOST_TURNS_DECLINED


def test_offers_that_were_under_way_together_count_as_one_declined_turn():
    arbiter = fair_share.Arbiter(Ledger(lambda *_: 0, lambda *_: None), lambda org: None)
    home = Principal(Org("a", "sha256:" + "0" * 64), "agent", "main")
    offered, named = rooms = Room("work", Resources(1, 1)), Room("work", Resources(2, 1))
    for room in rooms:
        arbiter.wait(home, room, 1, 0, 60)
    for asked_at in [arbiter.mark() for _ in range(3 * fair_share.MOST_TURNS_DECLINED)]:
        arbiter.answered(fair_share.Turn(home, offered, rooms, ()), Wanted(0, named, (1, 1)), 1, asked_at, 60)
    assert arbiter.waits(home, named)


async def test_two_offers_that_a_home_keeps_declining_do_not_keep_it_from_the_room_of_both(
    world, seldom_probing, monkeypatch
):
    a, _ = await pair(world, nodes=(Resources(3, 16384),))
    await flood(a, 1, "first", 10, cpu=3)
    await asyncio.sleep(1)
    for cpu in (2, 3, 1):
        await flood(a, 1, "waits", 1, cpu=cpu)
    offered, rooms = [], {}

    def wants_the_largest(self, cluster, call, now):
        rooms.update({room.resources.cpu: room for room in call.now})
        offered.append(call.room.resources.cpu)
        return Wanted(0, rooms[3] if rooms[3] in call.now else rooms[2], (1,) * len(call.now))

    monkeypatch.setattr(Scheduler, "called_back", wants_the_largest)
    await asyncio.sleep(15)
    assert offered[:2] == [2, 1]
    assert 3 in offered[:8]


async def test_a_home_that_is_offered_one_slot_at_a_time_keeps_its_share(world, seldom_probing, monkeypatch):
    a, b = await world.org("a", offers=False), await world.org("b", offers=False)
    c = await world.org("c", nodes=(Resources(16, 10**6),))
    await world.connect(a, b, c)
    await c.allow("a", "[accept]\nshare = 100")
    await flood(b, 1, "first", 60, cpu=16)
    await asyncio.sleep(1)
    for cpu in (1, 2):
        await flood(a, 20, "a", 1000, cpu=cpu)
    await flood(b, 20, "b", 1000)
    call, offers = c.agent.overlay.rpc.call, []

    async def declines_at_first(peer, verb, body, *more, **options):
        if verb is CALL_BACK and peer == a.agent.overlay.me:
            offers.append(body)
            if len(offers) <= fair_share.CAREFUL_AFTER_DECLINED:
                return Wanted(0, next(room for room in body.now if room != body.room), (20,) * len(body.now))
            await asyncio.sleep(1)
        return await call(peer, verb, body, *more, **options)

    monkeypatch.setattr(c.agent.overlay.rpc, "call", declines_at_first)
    await until(lambda: len(offers) > fair_share.CAREFUL_AFTER_DECLINED, 100)
    await flood(b, 1, "new", 1000, cpu=14)
    await asyncio.sleep(30)
    assert sum(task.resources.cpu for _, task in c.backend.launches if task.values["text"][0][0] == "a") >= 14
