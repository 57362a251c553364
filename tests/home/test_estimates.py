"""Placement by the earliest expected finish."""

import asyncio
import re

import pytest

from lidc_agent.protocol.jobs import WHY, OfJob
from lidc_agent.protocol.resources import Resources
from tests.lake.scenes import MIB, REF, orgs, run_on, stored
from tests.scenes import ONE_SLOT, history, pair, settled


async def slow_and_fast(world, nodes=ONE_SLOT):
    """The slow one is nearer. Both have run a job of 100 seconds twice."""
    world.wires.rtt_ms = lambda one, other: 80 if "fast" in (one, other) else 5
    a, slow, fast = (
        await world.org("a", offers=False),
        await world.org("slow", nodes=nodes),
        await world.org("fast", nodes=nodes),
    )
    fast.backend.speed = 5
    await world.connect(a, slow, fast)
    assert [(await finish(a)).cluster for _ in range(3)] == ["slow/main", "fast/main", "fast/main"]
    return a


async def finish(home, seconds=100, **options):
    return await home.client().wait(await home.client().submit("work", {"seconds": seconds}, **options))


async def test_each_cluster_is_tried_and_then_the_fastest_is_kept_also_after_a_restart(world):
    a = await slow_and_fast(world)
    await a.kill()
    await a.start()
    await asyncio.sleep(5)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 100}), 5)
    assert job.estimate == "on fast/main, 20s to run, by 3 earlier runs"
    assert job.expected_at - a.host.now() == pytest.approx(15, abs=1.5)
    assert "the earliest expected finish; 20s to run" in (await history(a, job))[1]
    assert (await finish(a, rank='TARGET.Org == "slow"')).cluster == "slow/main"


async def test_a_job_waits_for_a_fast_cluster_only_while_that_ends_it_sooner(world):
    a = await slow_and_fast(world)
    client = a.client()
    few = [await settled(client, await client.submit("work", {"seconds": 100})) for _ in range(3)]
    told = await a.session().call_home(few[2].id, WHY, OfJob(few[2].id))
    assert "slow/main: it has room, but fast/main should finish the job sooner" in told.job.reason
    assert [verdict.estimate[:11] for verdict in told.clusters] == ["37s to wait", "1m40s to ru"]
    assert [(await client.wait(job)).cluster for job in few] == ["fast/main"] * 3
    many = [await client.submit("work", {"seconds": 100}) for _ in range(8)]
    assert [(await client.wait(job)).cluster for job in many].count("slow/main") == 1


async def test_nothing_waits_without_end_for_a_job_that_overruns(world):
    a = await slow_and_fast(world)
    await a.client().submit("work", {"seconds": 100_000})
    job = await a.client().wait(await a.client().submit("work", {"seconds": 100}), timeout=250)
    assert job.cluster == "slow/main"


async def test_a_job_goes_to_its_data_when_fetching_it_would_take_longer(world):
    world.wires.rtt_ms = lambda one, other: 80 if "far" in (one, other) else 5
    a, _, _ = await orgs(world, "a", "near", "far")
    await stored(a, 4 * MIB)
    world.wires.bytes_per_s = lambda sender, receiver: 200_000
    await run_on(a, "far")
    client = a.client()
    assert (await client.wait(await client.submit("read", {"data": str(REF)}))).cluster == "far/main"
    assert (await finish(a, 0)).cluster == "near/main"
    job = await settled(
        client, await client.submit("read", {"data": str(REF)}, require='TARGET.Org == "near"')
    )
    said_s = int(re.match(r"on near/main, (\d+)s to fetch 4MiB", job.estimate)[1])
    assert said_s == pytest.approx(4 * MIB / 200_000, rel=0.15)


@pytest.mark.parametrize(("with_four_s", "advised"), [(99.5, True), (55, False)])
async def test_it_says_when_more_cpus_have_not_helped(world, with_four_s, advised):
    a, _ = await pair(world, nodes=(Resources(8, 8192),))
    await finish(a, 100, cpu=2)
    await finish(a, with_four_s, cpu=4)
    few, many = [await a.client().submit("work", cpu=cpu, require="false") for cpu in (2, 8)]
    assert few.advice == ""
    assert (
        many.advice.startswith("more CPUs have not helped work: in 2 earlier runs, 4 CPUs took 0.9")
        == advised
    )
