"""A batch's follower asks for the changes after the last one that it has seen, and must miss none."""

import asyncio

import pytest

from lidc_agent.client.jobs import queries
from simulator.world import until
from tests.client.test_batches import begun
from tests.home.test_failover import retire, with_standby
from tests.scenes import invited, pair

SAMPLES = 4


@pytest.fixture
def sheet(tmp_path):
    path = tmp_path / "sheet.csv"
    path.write_text("sample,text,seconds\n" + "".join(f"s{n},{n},30\n" for n in range(SAMPLES)))
    return path


async def test_a_follower_misses_no_change_after_a_power_cut_of_the_home(world, sheet):
    a, b = await pair(world)
    a.may_lose_power()
    run = await begun(a, sheet)
    await run.submit()
    await until(lambda: a.agent.home.jobs.count("Running") == SAMPLES)
    await run.tracker.update()
    await a.cut_power()
    await b.kill()  # Or its news would use up the same numbers again.
    await a.start()
    # A real machine that is back resets the connections that it has forgotten.
    for face in [face for face in world.wires.faces if face.other.closed]:
        face.close()
    await queries.cancel(a.session(), run.tracker.batch)
    await run.tracker.update()
    assert {entry.job.state for entry in run.tracker.samples.values()} == {"Cancelled"}


async def test_a_follower_sees_the_end_after_a_takeover(world, sheet):
    a, spare, _ = await with_standby(world)
    run = await begun(await invited(world, a, "user", "bob"), sheet)
    completing = asyncio.create_task(run.complete(sheet.parent / "out", lambda: None))
    await until(lambda: run.counts["Running"] == SAMPLES)
    await a.kill()
    await asyncio.sleep(60)
    await retire(spare)
    assert len(await asyncio.wait_for(completing, 300)) == SAMPLES
