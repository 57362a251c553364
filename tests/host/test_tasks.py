import asyncio

import pytest

from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, concurrently


async def test_work_side_by_side_outlives_a_failure_and_ends_with_its_block(world):
    async def fail():
        raise ValueError

    async with concurrently([fail(), asyncio.sleep(1, "quick"), asyncio.sleep(100)]) as (failed, quick, slow):
        assert await quick == "quick"
    assert slow.cancelled()
    with pytest.raises(ValueError):
        failed.result()


async def test_a_wait_for_news_ends_at_its_own_subjects_or_when_the_time_is_up(world):
    changes, later, began = Changes(), asyncio.get_running_loop().call_later, monotonic()
    later(1, changes.notify, "other")
    later(2, changes.notify, "ours")
    await changes.next("ours")
    assert monotonic() - began == pytest.approx(2)
    await changes.next("ours", 5)
    assert monotonic() - began == pytest.approx(7)
