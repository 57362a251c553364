import asyncio

import pytest

from simulator.loop import Spinning, Stalled
from simulator.world import simulate
from tests.scenes import ONE_SLOT


async def busy_overlay(world):
    machines = [await world.org(name, offers=name != "a", nodes=ONE_SLOT) for name in "abcd"]
    await world.connect(*machines)
    client = machines[0].client()
    jobs = [await client.submit("work", {"seconds": 1 + n % 3}) for n in range(12)]
    await machines[1].kill()
    await machines[1].start()
    ended = [await client.wait(job) for job in jobs]
    return ended, [[at for at, _ in machine.backend.launches] for machine in machines]


def test_a_run_follows_from_its_seed(tmp_path):
    first, again, other = (
        simulate(busy_overlay, tmp_path / str(n), seed) for n, seed in enumerate((1, 1, 2))
    )
    assert first == again != other


def test_a_hang_is_an_error_and_not_a_wait(tmp_path):
    with pytest.raises(Stalled):
        simulate(lambda world: asyncio.Event().wait(), tmp_path)


def test_endless_work_at_one_instant_is_an_error_and_not_a_wait(tmp_path):
    async def spin(world):
        asyncio.get_running_loop().take_for_spinning(100)
        while True:
            await asyncio.sleep(0)

    with pytest.raises(Spinning):
        simulate(spin, tmp_path)
