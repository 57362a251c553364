"""Attempts that a home finds at their runners after it was restored from a backup."""

import asyncio

from simulator.world import until
from tests.home.test_result_cache import CACHED
from tests.scenes import backed_up, restored, texts


async def test_its_result_is_not_put_down_to_inputs_that_it_never_read(world, seldom_probing, tmp_path):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c")
    for runner in (b, c):
        (runner.folder.apps / "step.toml").write_text(CACHED.replace('name = "work"', 'name = "step"'))
    await world.connect(a, b, c)
    first = await a.client().submit("work", {"text": "old", "seconds": 5}, require='TARGET.Org == "c"')
    params = {"text": "then ", "seconds": 300, "input": first.output("out.txt")}
    second = await a.client().submit("step", params, require="true", lease="30s", rank='TARGET.Org == "b"')
    backup = backed_up(a)
    await until(lambda: "then " in texts(b))

    def first_step_differs(task):
        if task.values["text"][0] == "old":
            task.values["text"] = ("new",)

    c.backend.on_start = first_step_differs
    await restored(a, backup)
    await until(lambda: a.agent.home.jobs[second.id].state == "Running")
    await a.client().wait(first, timeout=200)
    # The second step is tried again with the new input, but its found attempt ends first.
    await b.kill()
    await until(lambda: "then " in texts(c), 2900)
    await b.start()
    await a.client().wait(second, timeout=4000)
    again = await a.client().wait(await a.client().submit("step", params, require="true"), timeout=4000)
    outputs = [(await a.client().fetch(job, tmp_path / job.id))[0].read_text() for job in (second, again)]
    assert outputs == ["then old", "then new"]
    [old], [new] = (a.agent.home.jobs[job.id].rights for job in (second, again))
    assert old.manifest.digest != new.manifest.digest


async def test_one_that_waits_in_a_runners_queue_still_moves_to_free_room(world):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c")
    await world.connect(a, b, c)
    await c.kill()
    await asyncio.sleep(30)
    b.backend.hold(5)
    job = await a.client().submit("work")
    await until(lambda: a.agent.home.jobs[job.id].queued, 60)
    await restored(a, backed_up(a))
    await asyncio.sleep(30)
    await c.start()
    assert (await a.client().wait(job, timeout=600)).cluster == "c/main"
