"""Reservations, grants and reports for many jobs at once."""

import asyncio
from collections import Counter

import pytest

from lidc_agent.client import datasets
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.protocol import lake
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.resources import Resources
from simulator.world import until
from tests.scenes import invited, is_call, pair, record, texts

SLOTS = 32
LARGE = (Resources(SLOTS, SLOTS * 1024),)


async def submit_all(machine, count, text="job", seconds=0, **options):
    client, params = machine.client(), {"seconds": seconds, "text": text}
    return await asyncio.gather(*(client.submit("work", params, **options) for _ in range(count)))


async def test_a_far_cluster_gets_many_jobs_for_each_round_trip(world):
    world.wires.rtt_ms = lambda one, other: 100
    a, b = await pair(world, nodes=LARGE)
    await a.allow("b", "")
    jobs = await submit_all(a, 4 * SLOTS)
    calls, began = record(world, "compute", "call-back", "grant", "report", "sealed"), monotonic()
    await a.allow("b")
    await until(lambda: all(a.agent.home.jobs[job.id].state == "Completed" for job in jobs))
    assert monotonic() - began < 4  # One job for each round trip would take 13 s.
    assert len(b.backend.launches) == len(jobs) > len(calls)
    assert not any(is_call(call, "sealed") for call in calls)  # No batch had to be fetched.


async def test_an_org_that_asks_a_moment_sooner_does_not_take_an_idle_cluster(world):
    world.wires.rtt_ms = lambda one, other: 40 if "a" in (one, other) else 50
    a, b = await world.org("a", offers=False), await world.org("b", offers=False)
    c = await world.org("c", nodes=LARGE)
    await world.connect(a, b, c)
    for org in "ab":
        await c.allow(org, "")
    await asyncio.gather(submit_all(a, SLOTS, "a", 1000), submit_all(b, SLOTS, "b", 1000))
    await asyncio.gather(c.allow("a"), c.allow("b"))
    await until(lambda: len(c.backend.launches) == SLOTS)
    assert min(Counter(texts(c))[org] for org in "ab") >= SLOTS / 4


async def test_slots_that_come_free_together_are_split_among_orgs_and_their_users(world):
    a, b = await world.org("a", offers=False), await world.org("b", offers=False)
    c = await world.org("c", nodes=LARGE)
    await world.connect(a, b, c)
    bob = await invited(world, a, "user", "bob")
    await submit_all(c, 1, "first", 30, cpu=SLOTS)
    await submit_all(a, SLOTS, "ada", 1000)
    await submit_all(b, SLOTS, "b", 1000)
    for _ in range(SLOTS):
        await bob.client(a).submit("work", {"seconds": 1000, "text": "bob"})
    await until(lambda: len(c.backend.launches) == 1 + SLOTS)
    assert Counter(texts(c)) == {"first": 1, "b": SLOTS / 2, "ada": SLOTS / 4, "bob": SLOTS / 4}


async def test_a_reservation_for_many_jobs_stops_at_the_quota(world):
    a, b = await pair(world, nodes=LARGE)
    await b.allow("a", "[accept]\nquota = { cpu = 5 }")
    await submit_all(a, SLOTS, seconds=1000)
    await asyncio.sleep(10)
    assert len(b.backend.launches) == 5


async def test_a_start_that_a_power_cut_wiped_from_the_record_is_learnt_again(world):
    a, b = await pair(world)
    a.may_lose_power()
    [job] = await submit_all(a, 1, seconds=1000, retries=0, lease="20s")
    await until(lambda: a.agent.home.jobs[job.id].state == "Running")
    await a.cut_power()
    await a.start()
    assert a.agent.home.jobs[job.id].attempt.phase == "granted"
    await until(lambda: a.agent.home.jobs[job.id].state == "Running")
    assert len(b.backend.launches) == 1


async def test_that_a_job_waits_in_a_runners_queue_outlasts_a_power_cut(world):
    a, b = await pair(world)
    a.may_lose_power()
    b.backend.hold(queue_places=4)
    await asyncio.sleep(5)
    [job] = await submit_all(a, 1)
    await until(lambda: a.agent.home.jobs[job.id].queued)
    await a.cut_power()
    await a.start()
    assert a.agent.home.jobs[job.id].queued


async def test_a_short_log_is_a_dataset_once_its_owner_names_it(world, tmp_path):
    a, _ = await pair(world)
    client, eve = a.client(), await invited(world, a, "user", "eve")
    job = await client.wait(await client.submit("work"))
    name = DataName("a", f"jobs/{job.id}/1.log")
    assert a.agent.home.jobs[job.id].log_text == b"started\nended\n"
    with pytest.raises(LidcError, match="may not read it"):
        await datasets.get(eve.session(via=a), name, tmp_path / "eve")

    await datasets.get(a.session(), name, tmp_path / "log")
    assert (
        (tmp_path / "log").read_bytes()
        == b"".join([part async for part in client.logs(job)])
        == b"started\nended\n"
    )

    await a.session().call(lake.REMOVE, lake.Named(str(name)))
    with pytest.raises(LidcError, match="has been removed"):
        await anext(client.logs(job))
