"""What `lidc peers` and the dashboard say of a partner."""

import asyncio
from contextlib import closing

from lidc_agent.client.peers import sharing, standing
from lidc_agent.home import allowances
from lidc_agent.matching import store
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW
from lidc_agent.protocol.resources import Resources
from tests.scenes import pair, settled


async def partner(home):
    await asyncio.sleep(3)
    seen = await home.session().call(OVERVIEW, Nothing())
    [view] = [view for view in seen.clusters if view.cluster != seen.agent]
    return view


async def occupy(home, **size):
    job = await home.client().submit("work", {"seconds": 9000}, **size)
    assert (await settled(home.client(), job)).state == "Running"


async def test_a_node_with_idle_cpus_and_no_memory_does_not_hide_the_room_on_another(world):
    a, _ = await pair(world, nodes=(Resources(16, 8192), Resources(4, 4096)))
    await occupy(a, cpu=1, mem="8GiB")
    view = await partner(a)
    assert (standing(view, 0), view.free.cpu, view.free.memory_mib) == ("busy", 4, 4096)
    await occupy(a, cpu=1, mem="4GiB")
    assert standing(await partner(a), 0) == "full"


async def test_a_shown_size_that_is_used_up_does_not_hide_the_room_in_another(world):
    a, b = await pair(world, nodes=(Resources(16, 8192),))
    await b.allow("a", "[accept]\nshow = [{ Cpus = 8, Memory = 1024 }, { Cpus = 4, Memory = 4096 }]")
    await asyncio.sleep(2)
    await occupy(a, cpu=1, mem="1GiB")
    view = await partner(a)
    assert (standing(view, 0), view.free.cpu) == ("busy", 3)


async def test_a_neighbour_with_no_nodes_is_not_said_to_be_in_another_zone(world):
    a, _ = await pair(world, nodes=())
    assert standing(await partner(a), 0) == "full"


async def test_a_partner_that_took_none_of_our_jobs_is_still_said_to_when_it_is_down(world):
    a, b = await pair(world)
    await b.allow("a", "[send]")
    assert sharing(await partner(a), 0) == "send (it takes none), accept"
    await b.cut_power()
    await asyncio.sleep(120)
    view = await partner(a)
    assert (standing(view, 0), sharing(view, 0)) == ("down", "send (it takes none), accept")


async def test_a_late_answer_does_not_turn_a_used_quota_into_room(world, monkeypatch):
    a, b = await pair(world)
    await b.allow("a", "[accept]\nquota = { jobs = 1 }")
    await occupy(a)
    assert standing(await partner(a), 0) == "quota"
    monkeypatch.setattr(allowances, "TIMEOUT_S", 1e-6)
    assert [standing(await partner(a), 0) for _ in range(2)] == ["quota", "quota"]


async def test_questions_about_ever_new_users_do_not_fill_the_memory(world, monkeypatch):
    machine = await world.org("a")
    monkeypatch.setattr(store, "MAX_CACHED_SUMS", 5)
    with closing(machine.folder.database()) as database:
        usage = store.UsageStore(database, machine.host)
        for number in range(20):
            assert usage.spent_cpu_s(machine.agent.overlay.me.org, f"user{number}", 3600) == 0
        assert len(usage._sums) <= 5
