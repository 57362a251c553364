import asyncio
from itertools import permutations

import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.errors import Unwritable
from lidc_agent.protocol.sets import Part
from simulator.world import until
from tests.scenes import ONE_SLOT, decline, drop, history, pair, pass_all, settled, unsent_grant


async def overlay(world, prices, homes="a"):
    """Clusters of one slot, with those prices, and homes that offer nothing."""
    machines = [await world.org(name, offers=False) for name in homes]
    for name, price in prices.items():
        machines.append(await world.org(name, nodes=ONE_SLOT, settings={"attributes": {"Price": price}}))
    await world.connect(*machines)
    return machines


def starts(*machines):
    return [len(machine.backend.launches) for machine in machines]


async def test_the_best_set_runs_a_part_each_and_the_outputs_come_together(world, tmp_path):
    a, b, c, d = await overlay(world, {"b": 3, "c": 1, "d": 2})
    client = a.client()
    gang = await client.submit("work", {"text": "x", "seconds": 5}, count=2, rank="-sum(Price)")
    assert (await settled(client, gang)).reason == "running on c/main, d/main"
    gang = await client.wait(gang)
    assert (gang.state, gang.attempts, starts(b, c, d)) == ("Completed", 1, [0, 1, 1])
    told = [machine.backend.launches[0][1].app.site.env for machine in (c, d)]
    assert [(env["LIDC_PART"], env["LIDC_PARTS"], env["LIDC_SIBLINGS"]) for env in told] == [
        (index, "2", "c/main,d/main") for index in "01"
    ]
    paths = await client.fetch(gang, tmp_path / "out")
    assert [(path.parent.name, path.read_text()) for path in paths] == [("0", "x"), ("1", "x")]
    assert b"".join([page async for page in client.logs(gang.parts[1])]) == b"started\nended\n"
    with pytest.raises(LidcError, match=f"each part has its own log: {gang.parts[0]}"):
        await anext(client.logs(gang))


async def test_a_gang_with_no_set_waits_says_why_and_holds_nothing(world):
    a, b, c = await overlay(world, {"b": 3, "c": 1})
    client = a.client()
    too_many = await settled(client, await client.submit("work", count=3))
    too_dear = await settled(client, await client.submit("work", count=2, such_that="sum(Price) < 4"))
    assert "waiting for 3 clusters that will take it; 2 would" in too_many.reason
    assert "among 2 clusters, there is none" in too_dear.reason
    assert (
        await client.wait(await client.submit("work", count="1..2", rank="count()"), 5)
    ).state == "Completed"
    assert starts(b, c) == [1, 1]


async def test_if_a_parts_program_fails_the_rest_are_cancelled(world):
    a, b, c = await overlay(world, {"b": 1, "c": 1})
    b.backend.speed = 100
    gang = await a.client().wait(await a.client().submit("work", {"seconds": 500, "exit": 3}, count=2), 20)
    assert (gang.state, gang.exit_code, gang.reason) == (
        "Failed",
        3,
        "part 0, on b/main: exited with status 3",
    )
    await until(lambda: not c.backend.running, 5)


@pytest.mark.parametrize(
    ("retries", "state", "expected"), [(0, "Failed", [1, 1, 0]), (1, "Completed", [1, 2, 1])]
)
async def test_if_a_cluster_fails_a_part_the_whole_gang_is_tried_again_elsewhere(
    world, retries, state, expected
):
    a, b, c, d = await overlay(world, {"b": 1, "c": 1, "d": 2})
    gang = await a.client().submit("work", {"seconds": 50}, count=2, rank="-Price", retries=retries)
    await asyncio.sleep(2)
    b.backend.lose_all()
    await asyncio.sleep(2)
    assert len(c.backend.running) == retries
    assert ((await a.client().wait(gang, 100)).state, starts(b, c, d)) == (state, expected)


async def test_a_part_that_misses_the_start_deadline_ends_the_rest(world):
    a, b, c = await overlay(world, {"b": 1, "c": 1})
    c.backend.hold(queue_places=4)
    gang = await a.client().submit("work", {"seconds": 500}, count=2, start_within="30s", retries=0)
    assert (await settled(a.client(), gang, 25)).state == "Pending"
    assert b.backend.running
    gang = await a.client().wait(gang, 10)
    assert (gang.state, "part 1, on c/main, had not started within 30s" in gang.reason) == ("Failed", True)
    await asyncio.sleep(2)
    c.backend.let_go()
    assert (b.backend.running, starts(c)) == ([], [0])


@pytest.mark.parametrize("of_part", [False, True])
async def test_cancelling_a_gang_or_a_part_ends_all_parts_also_across_a_restart(world, of_part):
    a, b, c = await overlay(world, {"b": 1, "c": 1})
    gang = await settled(a.client(), await a.client().submit("work", {"seconds": 500}, count=2))
    drop(world, "stop")
    await a.client().cancel(gang.parts[0] if of_part else gang)
    await a.kill()
    pass_all(world)
    await a.start()
    await until(lambda: not (b.backend.running or c.backend.running), 30)
    assert (await a.client().status(gang)).state == "Cancelled"


@pytest.mark.parametrize("writes", range(1, 8))
async def test_a_home_whose_disk_fails_at_any_write_grants_all_parts_or_none(world, writes):
    a, b, c = await overlay(world, {"b": 1, "c": 1})
    gang, left = await a.client().submit("work", {"seconds": 5}, count=2, retries=0), iter(range(writes - 1))

    def step(step):
        if step == "write" and next(left, None) is None:
            raise Unwritable("full")

    a.disk.on_step = step
    await asyncio.sleep(3)
    await a.kill()
    assert starts(b, c) in ([0, 0], [1, 1])
    a.disk.on_step = lambda step: None
    await a.start()
    assert ((await a.client().wait(gang, 100)).state, starts(b, c)) == ("Completed", [1, 1])


async def test_gangs_from_several_homes_that_want_overlapping_sets_all_run(world):
    machines = await overlay(world, dict.fromkeys("bcd", 1), homes="xyz")
    rtts = {pair: 5 + 13 * n % 40 for n, pair in enumerate(permutations(world.machines, 2))}
    world.wires.rtt_ms = lambda one, other: rtts.get((one, other), 0)
    gangs = [
        (
            home.client(),
            await home.client().submit("work", {"seconds": 10}, count=2, require=f'TARGET.Org != "{left}"'),
        )
        for _ in range(2)
        for home, left in zip(machines, "bcd", strict=False)
    ]
    ended = await asyncio.gather(*(client.wait(gang, 200) for client, gang in gangs))
    assert [(gang.state, gang.attempts) for gang in ended] == [("Completed", 1)] * 6


async def test_a_gang_gets_its_turn_among_a_stream_of_single_jobs(world):
    x, y, b, c = await overlay(world, {"b": 1, "c": 1}, homes="xy")
    for number in range(30):
        await x.client().submit("work", {"seconds": 17 + number % 5})
    gang = await settled(y.client(), await y.client().submit("work", count=2))
    assert "one of the 2 clusters of its set" in gang.reason
    assert (await y.client().wait(gang, 100)).state == "Completed"
    assert sum(starts(b, c)) < 14


async def test_a_gang_counts_against_quotas_and_in_usage_like_any_job(world):
    a, b, _ = await overlay(world, {"b": 1, "c": 1})
    await b.allow("a", "[accept]\nquota.jobs = 0")
    gang = await settled(a.client(), await a.client().submit("work", {"seconds": 10}, count=2), 5)
    assert gang.state == "Pending"
    await b.allow("a", "[accept]")
    await a.client().wait(gang, 100)
    assert a.folder.database().value(
        "SELECT total(cpu_s) FROM usage WHERE direction = 'received'"
    ) == pytest.approx(20)
    assert any("granted to b/main, c/main" in note for note in await history(a, gang))


async def test_a_home_cannot_make_a_gang_of_a_plain_job(world):
    a, b = await pair(world)
    grant = await unsent_grant(a)
    part = Part(grant.attempt.job, 1, 0, ("b/main",))
    assert "not for a part of the user's gang" in await decline(a, b, replace(grant, part=part))


@pytest.mark.parametrize(("full", "idle"), ["bc", "cb"])
async def test_a_gang_that_waits_for_a_long_job_leaves_its_other_cluster_mostly_to_others(
    world, seldom_probing, full, idle
):
    a, x, *_ = await overlay(world, {"b": 1, "c": 1}, homes="ax")
    await x.client().submit("work", {"seconds": 1000}, require=f'TARGET.Org == "{full}"')
    await asyncio.sleep(2)
    gang = await settled(a.client(), await a.client().submit("work", count=2), 5)
    jobs = [
        await a.client().submit("work", {"seconds": 1}, require=f'TARGET.Org == "{idle}"') for _ in range(10)
    ]
    assert (await a.client().wait(jobs[-1], 75)).state == "Completed"
    assert (await a.client().wait(gang, 1000)).state == "Completed"


async def test_a_decline_costs_a_gang_no_retry(world):
    a, *clusters = await overlay(world, {"b": 1, "c": 2, "d": 3, "e": 4})
    for machine in clusters[:2]:
        await machine.allow("a", '[accept]\nrequire = [{ expr = "false", private = true }]')
    await asyncio.sleep(2)
    gang = await a.client().wait(await a.client().submit("work", count=2, rank="-Price", retries=1), 30)
    assert (gang.reason, gang.attempts) == ("completed on d/main, e/main", 1)


async def test_a_cluster_that_failed_a_part_is_tried_again_at_once_if_the_set_needs_it(world):
    a, b, _ = await overlay(world, {"b": 1, "c": 1})
    gang = await a.client().submit("work", {"seconds": 50}, count=2)
    await asyncio.sleep(2)
    b.backend.lose_all()
    assert (await a.client().wait(gang, 60)).state == "Completed"
