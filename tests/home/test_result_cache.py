"""The result cache, and jobs that take other jobs' outputs."""

import asyncio
import os

import pytest

from lidc_agent import LidcError
from lidc_agent.apps.definition import read_app
from lidc_agent.home import result_cache
from lidc_agent.protocol import lake
from lidc_agent.protocol.installations import INSTALLATION, InstallationQuery
from simulator.backend import APP
from tests.scenes import history, hold_back_gossip, invited, pair, record, settled

CACHED = APP.replace("outputs =", "cache = true\noutputs =")


async def caching(world, *others, **home):
    machines = [await world.org("a", offers=False, settings=home)]
    for name in ("b", *others):
        machines.append(await world.org(name, offers=False, settings={"attributes": {"Site": name}}))
        (machines[-1].folder.apps / "work.toml").write_text(CACHED)
    await world.connect(*machines)
    return machines


async def run(machine, params=None, **options):
    return await machine.client().wait(await machine.client().submit("work", params, **options), timeout=600)


async def test_a_repeat_is_reused_whatever_its_size_and_spelling_also_after_a_restart(world, tmp_path):
    a, b = await caching(world)
    (tmp_path / "in").write_text("data")
    first = await run(a, {"text": "x", "seconds": 30, "input": tmp_path / "in"})
    await b.kill()
    await a.kill()
    await a.start()
    again = await run(a, {"TEXT": "x", "seconds": "30.0", "exit": 0, "input": tmp_path / "in"}, cpu=3)
    assert (first.cached, again.cached, again.state, again.cluster, again.attempts) == (
        False,
        True,
        "Completed",
        "b/main",
        0,
    )
    assert (await a.client().fetch(again, tmp_path / "out"))[0].read_text() == "xdata"
    assert [page async for page in a.client().logs(again)] == [b"started\nended\n"]


async def test_it_runs_again_if_anything_that_decides_the_result_differs_or_on_request(world, tmp_path):
    a, b = await caching(world)
    params = {"input": tmp_path / "in"}
    (tmp_path / "in").write_text("one")
    jobs = [await run(a, params), await run(a, params | {"text": "x"}), await run(a, params, cache=False)]
    (tmp_path / "in").write_text("two")
    jobs.append(await run(a, params))
    await a.session().call(lake.REMOVE, lake.Named(jobs[-1].outputs[0].removesuffix("/out.txt")))
    jobs += [await run(a, params), await run(a, {"exit": 1}), await run(a, {"exit": 1})]
    for changed in ('version = "2"\n' + CACHED, APP, APP):
        (b.folder.apps / "work.toml").write_text(changed)
        await asyncio.sleep(3)
        jobs.append(await run(a, params))
    assert ({job.cached for job in jobs}, len(b.backend.launches)) == ({False}, len(jobs))


async def test_a_result_of_an_older_version_does_not_answer_a_job_that_would_run_the_newer(world):
    a, b = await caching(world)
    for version in "12":
        (b.folder.apps / "work.toml").unlink(missing_ok=True)
        (b.folder.apps / f"work-{version}.toml").write_text(f'version = "{version}"\n{CACHED}')
        await asyncio.sleep(3)
        assert [(await run(a)).cached for _ in "12"] == [False, True]
    assert (await a.client().submit("work@1")).cached


async def test_a_definition_that_only_an_excluded_cluster_still_has_answers_nothing(world):
    a, b, _ = await caching(world, "c")
    await run(a, require='TARGET.Site == "b"')
    (b.folder.apps / "work.toml").write_text('version = "2"\n' + CACHED)
    await asyncio.sleep(3)
    assert not (await run(a, require='TARGET.Site == "b"')).cached


async def test_a_new_program_or_site_table_misses_at_once_though_no_announcement_comes(world):
    a, b = await caching(world)
    hold_back_gossip(world, a)
    assert [(await run(a)).cached for _ in "12"] == [False, True]
    b.backend.software = "2"
    assert [(await run(a)).cached for _ in "12"] == [False, True]
    (b.folder.apps / "work.toml").write_text(CACHED + '[site]\nenv = { MODE = "fast" }\n')
    assert [(await run(a)).cached for _ in "12"] == [False, True]
    assert b.backend.launches[-1][1].app.site.env == {"MODE": "fast"}
    (b.folder.apps / "work-2.toml").write_text('version = "2"\n' + CACHED)
    assert not (await run(a)).cached


@pytest.mark.parametrize("software", ["2", None])
async def test_a_result_is_not_kept_if_its_program_changed_while_it_ran_or_is_unknown(world, software):
    a, b = await caching(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 60}))
    b.backend.software = software
    await a.client().wait(job)
    b.backend.software = "1"
    assert not (await run(a, {"seconds": 60})).cached


async def test_a_result_is_kept_though_its_runner_restarted_while_it_ran(world):
    a, b = await caching(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 60}))
    await b.kill()
    await b.start()
    await a.client().wait(job)
    assert (await run(a, {"seconds": 60})).cached


async def test_many_jobs_share_the_question_and_wait_for_a_slow_answer(world):
    a, b = await caching(world)
    await run(a)
    b.backend.identifies_in_s, calls = 5, record(world, "installation")
    job = await a.client().submit("work")
    assert job.reason == "asking b/main whether a cached result still holds"
    jobs = await asyncio.gather(*(run(a) for _ in range(100)))
    assert all(job.cached for job in jobs) and 0 < len(calls) < 50


async def test_a_job_whose_result_is_from_a_cluster_that_is_down_runs_at_another(world):
    a, b, _ = await caching(world, "c")
    await run(a, require='TARGET.Site == "b"')
    await b.kill()
    again = await run(a)
    assert (again.cached, again.cluster) == (False, "c/main")


async def test_a_cluster_that_is_restarting_for_an_upgrade_is_waited_for(world):
    a, b = await caching(world)
    await run(a)
    await b.kill()
    b.backend.software = "2"
    job = await settled(a.client(), await a.client().submit("work"))
    await b.start()
    assert not (await a.client().wait(job)).cached


async def test_a_result_known_to_be_outdated_is_not_used_when_its_cluster_is_down(world):
    a, b = await caching(world)
    await run(a, {"text": "old"})
    b.backend.software = "2"
    await run(a, {"text": "new"})
    await b.kill()
    old = await a.client().submit("work", {"text": "old"})
    assert (await run(a, {"text": "new"})).cached
    assert (await settled(a.client(), old, 30)).state == "Pending"
    await b.start()
    assert not (await a.client().wait(old)).cached


async def test_an_installation_digest_tells_nothing_of_the_site_table_and_is_only_for_partners(world):
    a, b, c = await caching(world, "c")

    async def ask(machine):
        query = InstallationQuery(read_app(b.folder.apps / "work.toml").offer.digest, os.urandom(16))
        return (await a.agent.overlay.rpc.call(machine.agent.overlay.me, INSTALLATION, query)).installation

    await asyncio.sleep(3)
    assert await ask(b) == await ask(b) != await ask(c)
    await b.allow("a", "")
    with pytest.raises(LidcError, match="takes no jobs from a"):
        await ask(b)


async def test_a_job_of_an_app_that_is_not_cached_has_nothing_examined(world, monkeypatch):
    a, b = await pair(world)
    monkeypatch.setattr(b.backend, "identify", lambda app: pytest.fail("it was examined"))
    calls = record(world, "installation")
    assert ([(await run(a)).state for _ in "12"], calls) == (["Completed"] * 2, [])


async def test_a_job_that_was_not_launched_before_its_app_changed_loses_no_retry(world, tmp_path):
    a, b = await caching(world)
    b.backend.identifies_in_s = 30
    job = await settled(a.client(), await a.client().submit("work", retries=0), 5)
    await b.kill()
    (b.folder.apps / "work.toml").write_text('description = "corrected"\n' + APP)
    await b.start()
    assert ((await a.client().wait(job)).state, len(b.backend.launches)) == ("Completed", 1)


async def test_identical_requests_in_flight_run_once(world):
    a, b, c = await caching(world, "c")
    jobs = await asyncio.gather(*(run(a, {"seconds": 60}, cpu=cpu) for cpu in (1, 1, 1, 2, 3)))
    assert (sorted(job.cached for job in jobs), len(b.backend.launches + c.backend.launches)) == (
        [False, *[True] * 4],
        1,
    )


async def test_forced_runs_do_not_look_at_each_other(world, monkeypatch):
    a, _ = await caching(world)
    update, twins = result_cache._Twins.update, []
    monkeypatch.setattr(result_cache._Twins, "update", lambda *both: twins.append(update(*both)) or twins[-1])
    await asyncio.gather(*(run(a, {"seconds": 9}, cache=False, cpu=4) for _ in range(6)))
    assert twins and not any(twins)


async def test_a_twin_runs_by_itself_when_the_first_is_cancelled_or_stuck(world):
    a, b = await caching(world)
    client = a.client()
    stuck = await client.submit("work", {"seconds": 60}, cpu=1000)
    first, second = [await settled(client, await client.submit("work", {"seconds": 60})) for _ in "12"]
    assert (first.state, second.reason) == (
        "Running",
        f"waiting for the result of job {first.id}, which is the same, on b/main",
    )
    await client.cancel(first)
    assert [(await client.wait(job)).cached for job in (second, stuck)] == [False, True]
    assert len(b.backend.launches) == 2


async def test_a_hit_counts_only_if_its_cluster_passes_this_jobs_constraints(world):
    a, _, _ = await caching(world, "c")
    on_b, on_c = await asyncio.gather(
        *(run(a, {"seconds": 9}, require=f'TARGET.Site == "{site}"') for site in "bc")
    )
    assert [(job.cluster, job.cached) for job in (on_b, on_c)] == [("b/main", False), ("c/main", False)]
    await a.allow("b", "")
    again = await run(a, {"seconds": 9})
    assert (again.cluster, again.cached) == ("c/main", True)


@pytest.mark.parametrize("shared", [False, True])
async def test_another_users_result_is_used_only_if_the_org_shares_them_and_never_names_them(
    world, tmp_path, shared
):
    a, _ = await caching(world, lake={"share_results": shared})
    bob = await invited(world, a, "user", "bob")
    (tmp_path / "in").write_text("data")
    first, second = [await run(user, {"input": tmp_path / "in"}) for user in (a, bob)]
    assert second.cached == shared
    assert first.id not in repr(second) + repr(await history(bob, second))
    assert (await bob.client().fetch(second, tmp_path / "out"))[0].read_text() == "data"
    with pytest.raises(LidcError, match="may not read it"):
        await bob.client().submit("work", {"input": first.outputs[0]})


async def test_a_chain_of_jobs_runs_with_no_user_there_and_through_a_restart(world, tmp_path):
    a, _ = await pair(world)
    client = a.client()
    one, two = [await client.submit("work", {"text": text, "seconds": 50}) for text in "12"]
    middle = await client.submit("work", {"text": "m", "input": f"job:{one.id}/out.txt"})
    (tmp_path / "own").write_text("o")
    last = await client.submit("work", {"input": [tmp_path / "own", f"job:{middle.id}/out.txt"]})
    assert last.reason == f"waiting for the outputs of {middle.id}"
    await asyncio.sleep(1)
    await client.close()
    await a.kill()
    await asyncio.sleep(60)
    await a.start()
    await asyncio.sleep(30)
    assert (await a.client().fetch(last, tmp_path / "out"))[0].read_text() == "m1o"
    assert (await a.client().status(two)).state == "Completed"


@pytest.mark.parametrize(
    ("params", "file", "cause"),
    [
        ({"exit": 3}, "/out.txt", "is Failed, and has no outputs"),
        ({}, "/other", "has no output 'other'; it has out.txt"),
        ({}, "", "takes a file, not a folder"),
    ],
)
async def test_a_job_whose_input_will_never_come_fails_and_says_why(world, params, file, cause):
    a, b = await pair(world)
    first = await a.client().submit("work", params | {"seconds": 5})
    job = await run(a, {"input": f"job:{first.id}{file}"})
    assert (job.state, cause in job.reason, len(b.backend.launches)) == ("Failed", True, 1)
    with pytest.raises(LidcError, match=cause):
        await a.client().submit("work", {"input": f"job:{first.id}{file}"})


async def test_nobody_can_wait_for_another_users_job(world):
    a, _ = await pair(world)
    job, bob = await a.client().submit("work", {"seconds": 5}), await invited(world, a, "user", "bob")
    with pytest.raises(LidcError, match="has no job"):
        await bob.client().submit("work", {"input": f"job:{job.id}/out.txt"})
