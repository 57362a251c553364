"""A dry run is answered once, so it must not miss terms that are only a moment away."""

import asyncio

from lidc_agent.client.jobs.submission import dry_run
from lidc_agent.protocol.request import Request
from tests.scenes import drop, pass_all


async def verdicts(home):
    told = await dry_run(home.session(), Request("work"))
    return {verdict.cluster: verdict.text for verdict in told.clusters}


async def test_it_has_the_terms_that_changed_while_it_waited_for_another_cluster(world):
    world.wires.rtt_ms = lambda one, other: 600 if one != other and "far" in (one, other) else 2
    home = await world.org("home", offers=False)
    near, far = await world.org("near"), await world.org("far")
    await world.connect(home, near, far)
    await asyncio.sleep(30)
    asking = asyncio.create_task(verdicts(home))
    await asyncio.sleep(0.05)
    await near.allow("home", "[accept]\nrequire = [{ expr = 'false' }]")
    told = await asking
    assert told["near/main"] == "its [accept] rule says no"
    assert told["far/main"] == "matches, and has room now"


async def test_it_waits_for_a_cluster_that_failed_to_tell_its_terms_and_has_changed_since(world):
    home, lab = await world.org("home", offers=False), await world.org("lab")
    await world.connect(home, lab)
    drop(world, "terms")
    assert await verdicts(home) == {"lab/main": "it is slow to tell its terms"}
    await asyncio.sleep(60)
    pass_all(world)
    await lab.allow("home", "[accept]\nshow = { Licence = 'matlab' }")
    await asyncio.sleep(5)
    assert await verdicts(home) == {"lab/main": "matches, and has room now"}
