"""Attempts that their home has written off without being able to say so."""

import asyncio
import shutil

import pytest

from lidc_agent.admin import membership, partners
from lidc_agent.protocol.placement import REPORT
from simulator.world import until
from tests.scenes import backed_up, is_clear, pair, record, restored, settled


async def set_blocked(machine, org, is_blocked):
    view = membership.stored_view(machine.folder, machine.host)
    partners.set_blocked(machine.folder, partners.find_org(machine.folder, view, org, None), is_blocked)
    await machine.reload()


async def running(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 9000}, retries=0), 5)
    assert job.state == "Running"
    return a, b, job


async def test_an_attempt_that_its_home_asks_after_sends_no_report(world):
    _, b, _ = await running(world)
    reports = record(world, REPORT.verb)
    await asyncio.sleep(600)
    assert (reports, len(b.backend.running)) == ([], 1)


async def test_an_attempt_outlasts_its_homes_long_absence(world):
    a, b, job = await running(world)
    await a.kill()
    await asyncio.sleep(600)
    await a.start()
    assert ((await settled(a.client(), job, 300)).state, len(b.backend.running)) == ("Running", 1)


async def test_a_job_that_a_snapshot_of_its_home_lacks_runs_on_until_a_restore_finds_it(world, tmp_path):
    a, b = await pair(world)
    await a.kill()
    shutil.copytree(a.root, tmp_path / "snapshot")
    await a.start()
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 9000}, retries=0), 10)
    await a.kill()
    shutil.rmtree(a.root)
    shutil.copytree(tmp_path / "snapshot", a.root)
    await a.start()
    await asyncio.sleep(300)
    await restored(a, backed_up(a))
    assert ((await settled(a.client(), job, 20)).state, len(b.backend.running)) == ("Running", 1)


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_an_attempt_that_ended_for_its_home_during_a_block_is_stopped_after_it(world, is_cancelled):
    a, b, job = await running(world)
    if is_cancelled:
        world.wires.dark.add("b")
        await a.client().cancel(job)
    await set_blocked(a, "b", True)
    world.wires.dark.clear()
    assert (await settled(a.client(), job, 300)).state == ("Cancelled" if is_cancelled else "Failed")
    assert b.backend.running
    await set_blocked(a, "b", False)
    await until(lambda: is_clear(b), 300)


async def test_a_home_stops_calling_a_runner_that_has_blocked_it(world):
    """`lidc leave` waits for every job to be settled."""
    a, b, job = await running(world)
    await set_blocked(b, "a", True)
    await a.client().cancel(job)
    await until(lambda: is_clear(b) and not a.agent.home.jobs.unsettled_ids(), 300)
