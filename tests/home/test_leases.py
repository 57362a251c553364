"""Runners that fall silent, and clusters that keep failing."""

import asyncio

import pytest

from lidc_agent.home import events
from lidc_agent.home.scheduler import circuit_breaker
from lidc_agent.protocol.request import DEFAULT_LEASE_S
from simulator.world import until
from tests.scenes import drop, history, pair, pass_all, settled

PREFER_B = 'TARGET.Org == "b"'


async def running_on_b(world, seconds, **options):
    """`c` would take the job too."""
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c")
    await world.connect(a, b, c)
    job = await a.client().submit("work", {"seconds": seconds, "text": "x"}, rank=PREFER_B, **options)
    assert (await settled(a.client(), job)).cluster == "b/main"
    return a, b, c, job


def cut_off(world, name):
    for other in world.machines.keys() - {name}:
        world.wires.cut(name, other)


async def test_by_default_a_runner_has_an_hour(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 2 * DEFAULT_LEASE_S}))
    await b.kill()
    assert (await settled(a.client(), job, DEFAULT_LEASE_S - 60)).state == "Running"
    assert (await settled(a.client(), job, 180)).state == "Pending"
    await b.start()
    job = await settled(a.client(), job, 30)
    assert (job.state, len(b.backend.launches)) == ("Running", 1)


@pytest.mark.parametrize(("speed", "winner", "loser"), [(1, "b", "c"), (20, "c", "b")])
async def test_after_the_lease_the_first_result_wins_and_the_other_attempt_is_stopped(
    world, speed, winner, loser
):
    a, b, c, job = await running_on_b(world, 200, lease="30s")
    c.backend.speed = speed
    cut_off(world, "b")
    await asyncio.sleep(28)
    assert not c.backend.launches
    await until(lambda: c.backend.launches, 20)
    assert b.backend.running
    world.wires.heal()
    job = await a.client().wait(job)
    assert (job.state, job.cluster, job.attempts, len(job.outputs)) == ("Completed", f"{winner}/main", 2, 1)
    await until(lambda: not list(world.machines[loser].folder.work.iterdir()), 30)
    assert not world.machines[loser].backend.running


async def test_with_no_retries_the_end_of_the_lease_is_an_unknown_outcome_and_no_second_start(world):
    a, b, c, job = await running_on_b(world, 200, lease="30s", retries=0)
    cut_off(world, "b")
    job = await a.client().wait(job)
    assert (job.state, "outcome unknown" in job.reason, c.backend.launches) == ("Failed", True, [])
    world.wires.heal()
    await until(lambda: not b.backend.running, 60)


async def test_a_node_that_is_not_ready_is_named_at_once_and_costs_nothing_if_it_returns(world):
    a, b, c, job = await running_on_b(world, 1000)
    b.backend.silence(b.backend.running)
    assert "b/main, where its node is not ready" in (await settled(a.client(), job, 1)).reason
    for machine in (a, b):
        await machine.kill()
        await machine.start()
    assert "its node is not ready" in (await settled(a.client(), job, 200)).reason
    b.backend.silence([])
    assert (await settled(a.client(), job, 1)).reason == "running on b/main"
    assert ((await a.client().wait(job)).attempts, c.backend.launches) == (1, [])


@pytest.mark.parametrize("returns", [False, True])
async def test_a_node_that_is_not_ready_for_the_lease_is_like_a_silent_runner(world, returns):
    a, b, c, job = await running_on_b(world, 200, lease="30s")
    c.backend.speed = 1 if returns else 20
    b.backend.silence(b.backend.running)
    await asyncio.sleep(28)
    assert not c.backend.launches
    await until(lambda: c.backend.launches, 20)
    assert b.backend.running
    if returns:
        b.backend.silence([])
    job = await a.client().wait(job)
    assert (job.state, job.cluster, job.attempts) == ("Completed", "b/main" if returns else "c/main", 2)
    await until(lambda: not (b.backend.running or c.backend.running), 30)


async def test_the_only_cluster_tries_again_on_another_node_after_the_lease(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 5000}, lease="30s"))
    b.backend.speed = 1000
    b.backend.silence(b.backend.running)
    job = await settled(a.client(), job, 60)
    assert (job.state, job.attempts, b.backend.running) == ("Completed", 2, [])


async def test_with_no_retries_a_node_that_is_not_ready_leads_to_no_second_start(world):
    a, b, c, job = await running_on_b(world, 200, lease="30s", retries=0)
    b.backend.silence(b.backend.running)
    job = await a.client().wait(job)
    assert (job.state, "outcome unknown at b/main: its node was not ready" in job.reason) == ("Failed", True)
    await until(lambda: not b.backend.running, 10)
    assert (len(b.backend.launches), c.backend.launches) == (1, [])


async def test_a_home_that_stood_still_does_not_blame_its_runner(world):
    a, _, c, job = await running_on_b(world, 120, lease="30s")
    a.process.pause()
    await asyncio.sleep(100)
    a.process.resume()
    assert ((await a.client().wait(job)).attempts, c.backend.launches) == (1, [])


async def test_a_runner_that_is_up_but_has_lost_its_state_is_found_out(world):
    a, b, _, job = await running_on_b(world, 1000)
    await b.kill()
    b.folder.database().execute("DELETE FROM attempts").connection.close()
    await b.start()
    assert (await settled(a.client(), job, 90)).attempts == 2
    assert any("no longer has the attempt" in note for note in await history(a, job))


async def test_a_grant_that_is_never_confirmed_runs_out_like_a_lease(world):
    a, b = await pair(world)
    drop(world, "grant")
    job = await settled(a.client(), await a.client().submit("work", lease="10s", retries=0), 30)
    assert (job.state, "has not confirmed the grant" in job.reason) == ("Failed", True)
    pass_all(world)
    await asyncio.sleep(30)
    assert not b.backend.launches


async def test_a_failure_of_the_cluster_is_retried_elsewhere(world):
    a, b, _, job = await running_on_b(world, 10)
    b.backend.lose_all()
    assert (await a.client().wait(job)).cluster == "c/main"


async def test_a_failure_of_the_program_is_retried_on_request(world):
    a, b = await pair(world)
    job = await a.client().wait(await a.client().submit("work", {"exit": 3}, retries=2, retry_failed=True))
    assert (job.state, job.exit_code, len(b.backend.launches)) == ("Failed", 3, 3)


async def test_a_spare_whose_program_fails_does_not_end_the_last_retry(world):
    a, _, c, job = await running_on_b(world, 60, lease="10s", retries=1, retry_failed=True)
    cut_off(world, "b")
    await until(lambda: c.backend.running)
    a.agent.home.jobs.apply(job.id, events.Ended(1, "failed", "exited with status 1", 1))
    assert (await a.client().wait(job)).state == "Completed"


async def test_a_cluster_that_keeps_failing_is_avoided_for_a_while(world):
    a, b, _, first = await running_on_b(world, 0.5)
    client = a.client()
    await client.wait(first)
    b.backend.on_start = lambda task: b.backend.lose_all()

    async def attempts():
        return (await client.wait(await client.submit("work", {"seconds": 0.5}, rank=PREFER_B))).attempts

    assert [await attempts() for _ in range(5)] == [2, 2, 2, 1, 1]
    waiting = await settled(client, await client.submit("work", require=PREFER_B))
    assert "has failed several such jobs in a row" in waiting.reason
    b.backend.on_start = lambda task: None
    assert (await client.wait(waiting, timeout=2 * circuit_breaker.FIRST_PAUSE_S)).cluster == "b/main"
