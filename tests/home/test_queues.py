"""Jobs in a runner's own queue, as on a batch cluster that never has a free node."""

import asyncio

from simulator.world import until
from tests.scenes import ONE_SLOT, drop, history, pair, pass_all, settled, texts


async def busy_and_batch(world, places=4):
    """`a` has no apps, `slot` runs a first job for 100 s, and `batch` is full of other people's work."""
    a = await world.org("a", offers=False)
    slot, batch = await world.org("slot", nodes=ONE_SLOT), await world.org("batch")
    batch.backend.hold(places)
    await world.connect(a, slot, batch)
    client = a.client()
    assert (
        await settled(client, await client.submit("work", {"text": "first", "seconds": 100}))
    ).cluster == "slot/main"
    return a, slot, batch, client


async def test_a_job_waits_in_the_queue_with_its_reason_and_runs_there(world, seldom_probing):
    a, b = await pair(world)
    b.backend.hold(2)
    client = a.client()
    jobs = [await settled(client, await client.submit("work", {"text": n})) for n in "123"]
    assert [job.reason for job in jobs[:2]] == ["in the queue of b/main: its nodes are full"] * 2
    assert "all 2 places in its queue are taken" in jobs[2].reason
    await asyncio.sleep(4000)
    b.backend.let_go()
    ended = [await client.wait(job) for job in jobs]
    assert [(job.state, job.attempts) for job in ended] == [("Completed", 1)] * 3
    await asyncio.sleep(1)
    assert 4000 < a.agent.overlay.view.clusters[b.agent.overlay.me].capacity.queue_wait_s < 4010


async def test_a_queued_job_moves_to_room_elsewhere_at_no_cost_in_retries(world):
    a, slot, batch, client = await busy_and_batch(world)
    job = await settled(client, await client.submit("work", {"text": "second"}, retries=0))
    assert (job.state, job.cluster) == ("Pending", "batch/main")
    job = await client.wait(job, timeout=102)
    batch.backend.let_go()
    assert (job.state, job.cluster, job.attempts) == ("Completed", "slot/main", 1)
    assert (texts(slot), texts(batch)) == (["first", "second"], [])
    assert any("batch/main handed it back unstarted" in note for note in await history(a, job))


async def test_a_job_does_not_move_until_its_withdrawal_is_confirmed(world):
    _, slot, batch, client = await busy_and_batch(world)
    job = await settled(client, await client.submit("work", {"text": "second"}, retries=0))
    drop(world, "report")
    assert (await settled(client, job, 600)).cluster == "batch/main"
    assert texts(slot) == ["first"]
    pass_all(world)
    assert (await client.wait(job)).cluster == "slot/main"
    assert texts(slot) + texts(batch) == ["first", "second"]


async def test_a_job_that_started_unheard_is_not_withdrawn(world):
    _, slot, batch, client = await busy_and_batch(world)
    job = await settled(client, await client.submit("work", {"text": "second", "seconds": 500}))
    drop(world, "report")
    batch.backend.let_go()
    await asyncio.sleep(300)
    pass_all(world)
    assert (await client.wait(job)).cluster == "batch/main"
    assert (texts(slot), texts(batch)) == (["first"], ["second"])


async def test_jobs_at_home_get_free_room_before_queued_ones_move(world):
    _, slot, _, client = await busy_and_batch(world, places=1)
    for text in ("queued", "home 1", "home 2"):
        await settled(client, await client.submit("work", {"text": text, "seconds": 10}))
    await until(lambda: len(texts(slot)) == 4, 200)
    assert texts(slot) == ["first", "home 1", "home 2", "queued"]


async def test_a_queued_job_survives_restarts_and_can_be_cancelled(world):
    a, b = await pair(world)
    b.backend.hold(2)
    kept, dropped = [await settled(a.client(), await a.client().submit("work", {"text": n})) for n in "12"]
    for machine in (a, b):
        await machine.kill()
        await machine.start()
    await asyncio.sleep(5)
    assert (await a.client().cancel(dropped)).state == "Cancelled"
    b.backend.let_go()
    assert (await a.client().wait(kept)).state == "Completed"
    assert texts(b) == ["1"]


async def test_the_queue_with_the_shorter_wait_is_chosen(world, seldom_probing):
    a, slow, quick = await world.org("a", offers=False), await world.org("slow"), await world.org("quick")
    await world.connect(a, slow, quick)
    client = a.client()
    for machine, wait_s in ((slow, 900), (quick, 60)):
        machine.backend.hold(8)
        job = await client.submit("work", require=f'TARGET.Org == "{machine.name}"')
        await asyncio.sleep(wait_s)
        machine.backend.let_go()
        await client.wait(job)
        machine.backend.hold(8)
    await asyncio.sleep(1)
    assert {(await settled(client, await client.submit("work"))).cluster for _ in range(6)} == {"quick/main"}
