import pytest

from lidc_agent import LidcError
from simulator.world import sees, until
from tests.scenes import invited, pair, settled


async def read(pages):
    return b"".join([page async for page in pages])


async def test_the_log_is_live_while_the_job_runs_and_kept_after_its_runner_has_gone(world):
    a, b = await pair(world)
    client = a.client()
    job = await settled(client, await client.submit("work", {"seconds": 10}))
    assert await read(client.logs(job)) == b"started\n"
    assert await read(client.logs(job, follow=True)) == b"started\nended\n"
    await b.kill()
    assert await read(client.logs(job)) == b"started\nended\n"


async def test_cancel_ends_a_running_job_and_keeps_its_log(world):
    a, b = await pair(world)
    client = a.client()
    job = await client.cancel(await settled(client, await client.submit("work", {"seconds": 100})))
    assert (job.state, b.backend.running) == ("Cancelled", [])
    assert await read(client.logs(job, follow=True)) == b"started\n"


async def test_cancel_takes_a_job_out_of_the_queue_and_leaves_an_ended_one_alone(world):
    a, b = await pair(world)
    client = a.client()
    first = await client.submit("work", {"seconds": 5}, cpu=4)
    second = await client.cancel(await client.submit("work", cpu=4))
    await client.wait(first)
    assert (await client.cancel(first)).state == "Completed"
    assert ((await settled(client, second, 5)).state, len(b.backend.launches)) == ("Cancelled", 1)


async def test_the_owner_can_ask_through_an_agent_of_any_org(world, tmp_path):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c", offers=False)
    await world.connect(a, b, c)
    job = await a.client().submit("work", {"seconds": 5, "text": "result"})
    elsewhere = a.client(via=c)

    job = await elsewhere.wait(job)

    assert (job.state, job.provisional) == ("Completed", False)
    assert await read(elsewhere.logs(job)) == b"started\nended\n"
    assert [path.read_text() for path in await elsewhere.fetch(job, tmp_path)] == ["result"]
    with pytest.raises(LidcError, match="another org's agent"):
        await elsewhere.submit("work")


async def test_the_same_user_sees_the_job_from_another_cluster_of_the_org(world):
    a, _ = await pair(world)
    second = await invited(world, a, "cluster", "second")
    await second.start()
    await until(lambda: sees(second, a) == "alive")
    job = await a.client().submit("work")
    assert (await second.client().wait(job)).state == "Completed"


async def test_with_the_home_down_the_runners_answer_is_marked_provisional(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 100}))
    await a.kill()
    await until(lambda: sees(b, a) == "dead")
    job = await a.client(via=b).status(job)
    assert (job.state, job.provisional) == ("Running", True)
    assert "its home a/main is out of touch" in job.reason


@pytest.mark.parametrize("who", ["colleague", "runner's user", "runner's user at the home"])
async def test_nobody_else_can_see_read_or_cancel_a_job(world, tmp_path, who):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 100}))
    colleague = await invited(world, a, "user", "bob")
    other = {"colleague": colleague.client(), "runner's user": b.client()}.get(who) or b.client(via=a)
    for ask in (other.status(job), other.cancel(job), read(other.logs(job)), other.fetch(job, tmp_path)):
        with pytest.raises(LidcError, match="has no job"):
            await ask
    assert (await a.client().status(job)).state == "Running"
