"""What is told of jobs that are held up."""

import asyncio

from lidc_agent.home.result_cache import ResultCache
from lidc_agent.protocol.resources import Resources
from simulator.world import until


def pending_reasons(machine):
    return {
        one.cause: (one.jobs, set(map(str, one.clusters))) for one in machine.agent.home.pending_reasons()
    }


async def test_each_cause_is_told_as_it_comes_and_goes(world):
    home, runner = await world.org("a", offers=False), await world.org("b")
    await world.connect(home, runner, allow=False)
    client = home.client()
    jobs = [await client.submit("work", {"seconds": 9000 + n}, cpu=4) for n in range(3)]

    async def told(**expected):
        await until(
            lambda: pending_reasons(home) == {cause: (n, {"b/main"}) for cause, n in expected.items()}
        )

    await told(send=3)
    await home.allow("b")
    await told(accept=3)
    await runner.allow("a")
    await told(busy=2)
    await runner.cut_power()
    await told(silent=1, down=2)
    await home.kill()
    await home.start()
    await told(silent=1, down=2)
    for job in jobs:
        await client.cancel(job)
    assert (pending_reasons(home), home.agent.home.jobs.active.count_by_runner()) == ({}, {})


async def test_a_job_in_a_clusters_queue_is_counted_once_and_one_whose_app_has_gone_is_stuck(world):
    home = await world.org("a")
    home.backend.hold(1)
    await asyncio.sleep(2)
    await home.client().submit("work", {"seconds": 1})
    await until(lambda: pending_reasons(home) == {"queued": (1, {"a/main"})})
    await home.client().submit("work", {"seconds": 2})
    (home.folder.apps / "work.toml").unlink()
    await until(lambda: pending_reasons(home) == {"queued": (1, {"a/main"}), "no-cluster": (1, set())})


async def test_a_user_is_given_only_her_own_jobs_ids_and_a_dead_cluster_that_could_never_match_is_not_blamed(
    world,
):
    home, runner = await world.org("a", offers=False), await world.org("b")
    await world.connect(home, runner)
    job = await home.client().submit("work", {"seconds": 1}, require='TARGET.Org == "c"')
    await until(lambda: pending_reasons(home) == {"job": (1, {"b/main"})})
    await runner.cut_power()
    await asyncio.sleep(120)
    assert pending_reasons(home) == {"job": (1, {"b/main"})}
    reasons = home.agent.home.pending_reasons
    [own], [others] = reasons(home.agent.home.jobs[job.id].owner), reasons(home.agent.overlay.view.me)
    assert (own.own_ids, 'TARGET.Org == "c"' in own.examples["job"]) == ((job.id,), True)
    assert (others.jobs, others.own_ids, others.examples) == (1, (), {})
    assert reasons(home.agent.overlay.view.me, only_own=True) == []


async def test_an_impossible_requirement_comes_before_the_size_of_another_clusters_nodes(world):
    home, small = await world.org("a"), await world.org("b", nodes=(Resources(1, 1024),))
    await world.connect(home, small)
    await home.client().submit("work", {"seconds": 1}, cpu=2, require='TARGET.Org == "c"')
    await asyncio.sleep(5)
    [one] = home.agent.home.pending_reasons()
    told = [(cause, set(map(str, clusters))) for cause, clusters in one.causes.items()]
    assert told == [("job", {"a/main"}), ("size", {"b/main"})]


async def test_the_answer_to_a_submission_has_a_reason_though_the_job_was_granted_meanwhile(
    world, monkeypatch
):
    async def slowly_checked(self, job):
        await asyncio.sleep(0.5)
        return job

    monkeypatch.setattr(ResultCache, "checked", slowly_checked)
    home = await world.org("a")
    await asyncio.sleep(2)
    job = await home.client().submit("work", {"seconds": 60})
    assert (len(home.backend.launches), job.reason) == (1, "looking for a cluster")
