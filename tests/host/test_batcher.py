import asyncio

import pytest

from lidc_agent.host.batcher import OVERLAP_AFTER_S, Batcher
from lidc_agent.host.clock import monotonic


def doubling(takes_s=0.0, **limits):
    """A batcher, and the time and content of each batch that it sends."""
    sent, began = [], monotonic()

    async def send(key, numbers):
        sent.append((round(monotonic() - began, 4), key, numbers))
        await asyncio.sleep(takes_s)
        if min(numbers) < 0:
            raise ValueError("negative")
        return [2 * number for number in numbers]

    return Batcher(send, **{"most_items": 100} | limits), sent


async def test_what_is_ready_goes_at_once_in_one_batch_for_each_key(world):
    batcher, sent = doubling()
    answers = await asyncio.gather(*(batcher.submit(number % 2, number) for number in range(5)))
    assert answers == [0, 2, 4, 6, 8]
    assert sent == [(0, 0, [0, 2, 4]), (0, 1, [1, 3])]


@pytest.mark.parametrize(("takes_s", "second_at"), [(0.004, 0.004), (0.1, OVERLAP_AFTER_S)])
async def test_a_batch_waits_for_a_quick_one_before_it_but_not_for_a_slow_one(world, takes_s, second_at):
    batcher, sent = doubling(takes_s)

    async def after(delay_s, number):
        await asyncio.sleep(delay_s)
        return await batcher.submit("key", number)

    await asyncio.gather(after(0, 1), after(0.001, 2), after(0.002, 3))
    assert sent == [(0, "key", [1]), (second_at, "key", [2, 3])]


async def test_batches_are_cut_by_count_and_by_size(world):
    batcher, sent = doubling(most_items=3, most_bytes=10)
    await asyncio.gather(*(batcher.submit("key", size, size) for size in (1, 1, 1, 1, 50, 5, 5)))
    assert [numbers for _, _, numbers in sent] == [[1, 1, 1], [1], [50], [5, 5]]


async def test_a_failure_reaches_its_whole_batch_and_no_later_one(world):
    batcher, _ = doubling()
    failed = await asyncio.gather(batcher.submit("key", 1), batcher.submit("key", -1), return_exceptions=True)
    assert [type(error) for error in failed] == [ValueError] * 2
    assert await batcher.submit("key", 4) == 8
