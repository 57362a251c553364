import asyncio
import shutil

import pytest

from lidc_agent.net.packet import Data, Interest
from lidc_agent.runner import workspace
from simulator.world import until
from tests.scenes import ONE_SLOT, drop, history, is_call, pair, pass_all, settled


@pytest.mark.parametrize("victim", ["a", "b"])
@pytest.mark.parametrize("after_ms", range(0, 100, 6))
async def test_a_crash_at_any_step_loses_no_job_and_starts_none_twice(world, tmp_path, victim, after_ms):
    a, b = await pair(world)
    (tmp_path / "in").write_bytes(b"x" * 20_000)
    client = a.client()
    job = await client.submit("work", {"input": tmp_path / "in", "seconds": 0.02}, retries=0)
    await asyncio.sleep(after_ms / 1000)
    await world.machines[victim].kill()
    await asyncio.sleep(3)
    await world.machines[victim].start()

    job = await client.wait(job, timeout=30)

    assert (job.state, job.attempts, len(b.backend.launches)) == ("Completed", 1, 1)
    assert [path.read_bytes() for path in await client.fetch(job, tmp_path / "out")] == [b"x" * 20_000]


async def test_the_waiting_queue_survives_a_restart_of_the_home(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    jobs = [await client.submit("work", {"seconds": 5}) for _ in range(3)]
    await a.kill()
    await a.start()
    assert [(await client.wait(job, timeout=30)).state for job in jobs] == ["Completed"] * 3
    assert len(b.backend.launches) == 3


async def test_a_restarted_runner_counts_the_jobs_that_still_run(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    await settled(client, await client.submit("work", {"seconds": 100}))
    await b.kill()
    await b.start()
    assert "waiting for room" in (await settled(client, await client.submit("work"), 10)).reason


async def test_duplicated_packets_start_no_second_job(world):
    a, b = await pair(world)

    def duplicate(sender, receiver, packet):
        again = packet.with_nonce(a.host.secret(4)) if isinstance(packet, Interest) else packet
        return [packet, again]

    world.wires.tap = duplicate
    client = a.client()
    assert (await client.wait(await client.submit("work", retries=0))).state == "Completed"
    assert len(b.backend.launches) == 1


async def test_a_grant_that_gets_no_answer_is_never_given_to_another_cluster(world):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c")
    await world.connect(a, b, c)

    def silence(sender, receiver, packet):
        return [] if is_call(packet, "grant", Data) or is_call(packet, "report") else [packet]

    world.wires.tap = silence
    client = a.client()
    job = await settled(client, await client.submit("work", retries=0), 8)
    assert "has not confirmed it" in job.reason
    await asyncio.sleep(120)
    pass_all(world)
    assert (await client.wait(job)).state == "Completed"
    assert len(b.backend.launches) + len(c.backend.launches) == 1


async def test_a_cancel_that_overtakes_its_grant_keeps_the_job_from_starting(world):
    a, b = await pair(world)
    delayed = []

    def delay_grants(sender, receiver, packet):
        if sender == "a" and is_call(packet, "grant"):
            delayed.append(packet)
            return []
        return [packet]

    world.wires.tap = delay_grants
    client = a.client()
    job = await client.cancel(await settled(client, await client.submit("work")))
    pass_all(world)
    next(face for face in world.wires.faces if (face.machine, face.remote) == ("a", "b")).send(delayed[0])
    assert ((await settled(client, job, 10)).state, b.backend.launches) == ("Cancelled", [])


async def test_a_short_break_in_the_network_restarts_nothing(world):
    a, b = await pair(world)
    client = a.client()
    job = await settled(client, await client.submit("work", {"seconds": 86400}))
    world.wires.cut("a", "b")
    assert "out of touch" in (await settled(client, job, 30)).reason
    world.wires.heal()
    job = await settled(client, job, 300)
    assert (job.reason, job.attempts, len(b.backend.launches)) == ("running on b/main", 1, 1)


async def test_a_job_that_ends_during_a_partition_completes_after_it(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 10}))
    world.wires.cut("a", "b")
    await asyncio.sleep(60)
    world.wires.heal()
    assert ((await a.client().wait(job)).state, len(b.backend.launches)) == ("Completed", 1)
    await until(lambda: not list(b.folder.work.iterdir()))


@pytest.mark.parametrize("victim", ["a", "b"])
@pytest.mark.parametrize("jump_s", [-4e7, 4e7])
async def test_a_clock_that_jumps_by_a_year_ends_no_job_and_removes_no_result(
    world, tmp_path, victim, jump_s
):
    a, b = await world.org("a", offers=False, settings={"lake": {"keep_results": "1d"}}), await world.org("b")
    await world.connect(a, b)
    client = a.client()
    done = await client.wait(await client.submit("work", {"text": "kept"}))
    job = await settled(client, await client.submit("work", {"seconds": 100}, retries=0))
    world.machines[victim].host.skew_s = jump_s
    await asyncio.sleep(200)
    world.machines[victim].host.skew_s = 0
    assert ((await client.wait(job, timeout=120)).state, len(b.backend.launches)) == ("Completed", 2)
    assert [path.read_text() for path in await client.fetch(done, tmp_path / "out")] == ["kept"]


@pytest.mark.parametrize("seconds", [10, 1000])
async def test_a_cancel_during_a_partition_holds_after_it(world, seconds):
    a, b = await pair(world)
    client = a.client()
    job = await settled(client, await client.submit("work", {"seconds": seconds}))
    world.wires.cut("a", "b")
    await client.cancel(job)
    await a.kill()
    await a.start()
    await asyncio.sleep(30)
    world.wires.heal()
    await until(lambda: not b.backend.running and not list(b.folder.work.iterdir()))
    job = await client.status(job)
    assert (job.state, job.outputs) == ("Cancelled", ())


async def test_a_failure_of_the_program_is_not_retried(world):
    a, b = await pair(world)
    job = await a.client().wait(await a.client().submit("work", {"exit": 3}))
    assert (job.state, job.exit_code, len(b.backend.launches)) == ("Failed", 3, 1)


@pytest.mark.parametrize(("retries", "state"), [(0, "Failed"), (1, "Completed")])
async def test_a_failure_of_the_cluster_is_retried_while_retries_last(world, retries, state):
    a, b = await pair(world)
    client = a.client()
    job = await settled(client, await client.submit("work", {"seconds": 10}, retries=retries))
    b.backend.lose_all()
    job = await client.wait(job)
    assert (job.state, job.attempts, len(b.backend.launches)) == (state, retries + 1, retries + 1)
    assert any("its node went down" in line for line in await history(a, job))


async def test_a_job_is_not_completed_until_its_results_are_home(world, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "SMALL_OUTPUT_BYTES", 0)  # Small outputs come with the report.
    a, b = await pair(world)
    drop(world, "sealed")
    client = a.client()
    job = await settled(client, await client.submit("work", {"text": "result"}), 60)
    assert (job.state, "not home yet" in job.reason) == ("Running", True)
    pass_all(world)
    await client.wait(job)
    await b.kill()
    assert [path.read_text() for path in await client.fetch(job, tmp_path / "out")] == ["result"]


async def test_outputs_that_vanish_at_the_runner_are_made_again(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"text": "x", "seconds": 10}))
    await a.kill()
    await asyncio.sleep(20)
    shutil.rmtree(b.folder.work)
    await a.start()
    job = await a.client().wait(job, timeout=120)
    assert (job.state, job.attempts) == ("Completed", 2)
    assert any("outputs were removed" in note for note in await history(a, job))
