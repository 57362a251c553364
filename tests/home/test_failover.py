"""A home that is lost for good, with and without a standby."""

import asyncio
from contextlib import closing

import pytest

from lidc_agent import LidcError
from lidc_agent.admin import keys, restore, retirement
from lidc_agent.client.jobs import queries
from lidc_agent.home.events import ShortLogDropped
from lidc_agent.home.store.replicas import ReplicaStore
from lidc_agent.net.packet import Data
from simulator.world import sees, until
from tests.scenes import (
    ONE_SLOT,
    backed_up,
    drop,
    history,
    hold_back_gossip,
    invited,
    is_call,
    is_clear,
    pair,
    pass_all,
    restored,
    settled,
    texts,
)


async def with_standby(world, **runner):
    a, b = await pair(world, **runner)
    spare = await invited(world, a, "cluster", "spare")
    for app in spare.folder.apps.iterdir():
        app.unlink()
    await spare.start()
    await until(lambda: sees(spare, b) == sees(b, spare) == sees(a, spare) == "alive")
    await spare.allow("b")
    return a, spare, b


async def retire(spare):
    retirement.retire(spare.folder, retirement.lost_cluster(spare.folder, "main", spare.host)[0], spare.host)
    await spare.reload()


async def text_of(client, job, out):
    return [path.read_text() for path in await client.fetch(job, out)]


async def test_the_owner_gets_status_log_and_results_through_another_orgs_agent(world, tmp_path):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c", offers=False)
    await world.connect(a, b, c)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 60, "text": "found"}))
    await a.kill()
    client = a.client(via=c)
    running = await settled(client, job, 20)
    assert (running.state, running.provisional) == ("Running", True)
    assert b"".join([part async for part in client.logs(job)]) == b"started\n"
    assert (await settled(client, job, 120)).state == "Completed"
    assert await text_of(client, job, tmp_path / "out") == ["found"]
    for ask in (c.client().status(job), c.client().fetch(job, tmp_path), anext(c.client().logs(job))):
        with pytest.raises(LidcError):
            await ask


async def test_a_job_and_its_upload_are_at_the_standby_when_its_id_is_returned(world, tmp_path):
    a, spare, b = await with_standby(world)
    await a.allow("b", "")
    (tmp_path / "in").write_text("x" * 3_000_000)
    job = await a.client().submit("work", {"input": tmp_path / "in"})
    await a.cut_power()
    client = a.client(via=spare)
    copy = await settled(client, job, 20)
    assert (job.warning, copy.state, copy.provisional, b.backend.launches) == ("", "Pending", True, [])
    with pytest.raises(LidcError, match="is not answering"):
        await client.cancel(job)
    await retire(spare)
    assert (await client.wait(job, timeout=60)).state == "Completed"
    assert await text_of(client, job, tmp_path / "out") == ["x" * 3_000_000]


async def test_a_batch_that_the_standby_lacks_says_so_too(world):
    a, spare, _ = await with_standby(world)
    await spare.kill()
    batch = await a.client().submit("work", each={"x": {"seconds": 900}})
    assert "its standby a/spare has none" in batch.warning


async def test_with_the_standby_down_submitting_works_says_so_and_is_copied_later(world):
    a, spare, _ = await with_standby(world)
    await a.allow("b", "")
    await spare.kill()
    job = await a.client().submit("work")
    assert "its standby a/spare has none" in job.warning
    await spare.start()
    await asyncio.sleep(20)
    await a.kill()
    await retire(spare)
    assert (await a.client(via=spare).wait(job, timeout=60)).state == "Completed"


async def test_after_a_retirement_jobs_are_found_or_placed_again_and_none_starts_twice(world, tmp_path):
    a, spare, b = await with_standby(world, nodes=ONE_SLOT)
    plans = {"running": (60, 0), "waiting": (1, 3), "waiting with no retries": (1, 0)}
    jobs = [
        await a.client().submit("work", {"text": text, "seconds": seconds}, retries=retries)
        for text, (seconds, retries) in plans.items()
    ]
    await a.kill()
    await retire(spare)
    client = a.client(via=spare)
    ended = [await client.wait(job, timeout=200) for job in jobs]
    assert [job.state for job in ended] == ["Completed", "Completed", "Failed"]
    assert ended[2].reason.startswith("outcome unknown")
    assert texts(b) == ["running", "waiting"]
    assert await text_of(client, jobs[0], tmp_path / "out") == ["running"]


async def test_a_job_that_was_never_copied_is_made_anew_from_its_grant(world):
    a, spare, b = await with_standby(world)
    drop(world, "copy")
    job = await a.client().submit("work", {"seconds": 60}, retries=0)
    await a.kill()
    pass_all(world)
    await retire(spare)
    await asyncio.sleep(10)
    assert [found.id for found in await queries.all_jobs(a.session(via=spare))] == [job.id]
    assert ((await a.client(via=spare).wait(job)).state, len(b.backend.launches)) == ("Completed", 1)


async def test_a_successor_knows_a_lost_homes_short_ids_and_retries(world):
    a, spare, b = await with_standby(world)
    b.backend.needed_mib = 2048
    batch = await a.client().wait(await a.client().submit("work", each={"x": {}}, mem="512MiB", name="n"))
    [second] = await a.client().retry(batch, mem="1GiB")
    await settled(a.client(), second, 10)
    await a.kill()
    await retire(spare)
    client = a.client(via=spare)
    await client.submit("work")
    await asyncio.sleep(10)
    assert (await client.status(f"{batch.id[7:13]}/x")).id == second.id
    [third] = await client.retry(name="n", mem="2GiB")
    assert (third.retry_of, (await client.wait(batch, 60)).state) == (second.id, "Completed")


async def test_a_retired_home_that_was_only_cut_off_never_grants_again(world):
    a, spare, b = await with_standby(world, nodes=ONE_SLOT)
    jobs = [await a.client().submit("work", {"text": str(n), "seconds": 30}) for n in range(3)]
    world.wires.dark.add("a")
    await retire(spare)
    await asyncio.sleep(10)
    world.wires.dark.clear()
    ended = [await a.client(via=spare).wait(job, timeout=300) for job in jobs]
    assert ([job.state for job in ended], texts(b)) == (["Completed"] * 3, ["0", "1", "2"])
    await a.kill()
    await a.start()
    with pytest.raises(LidcError, match="it was retired, and a/spare took over its jobs"):
        await a.client().submit("work")


async def running_at_the_cluster_to_retire(world, seconds):
    """The job is of the partner `b`, which has no cluster to run it but `a`."""
    a, b = await world.org("a"), await world.org("b", offers=False)
    await world.connect(a, b)
    spare = await invited(world, a, "cluster", "spare")
    await spare.start()
    await until(lambda: sees(spare, b) == sees(b, spare) == sees(a, spare) == "alive")
    job = await b.client().submit("work", {"seconds": seconds, "exit": 3, "text": "private"}, retries=0)
    assert (await settled(b.client(), job, 5)).state == "Running"
    return a, spare, b, job


async def test_a_retired_cluster_declines_the_grant_of_a_home_that_has_not_heard(world):
    a, spare, b, _ = await running_at_the_cluster_to_retire(world, 10)
    hold_back_gossip(world, "b")
    world.wires.cut("spare", "b")
    await retire(spare)
    await until(lambda: a.agent.overlay.view.has_barred(a.agent.overlay.me))
    job = await settled(b.client(), await b.client().submit("work", retries=0), 5)
    assert (job.state, job.attempts, len(a.backend.launches)) == ("Pending", 0, 1)
    assert any("declined: it was retired" in note for note in await history(b, job))


async def test_a_retired_cluster_can_be_revoked_by_its_successor(world):
    a, spare, b = await with_standby(world)
    await a.kill()
    await retire(spare)
    assert keys.revoke_cluster(spare.folder, "main", spare.host) == []
    await spare.reload()
    await until(lambda: b.agent.overlay.view.revocations.against(a.folder.keystore.identity("agent")))


async def test_a_retired_cluster_stops_the_jobs_that_it_runs(world):
    a, spare, b, job = await running_at_the_cluster_to_retire(world, 9000)
    await retire(spare)
    await until(lambda: is_clear(a), 250)
    ended = await b.client().status(job)
    assert (ended.state, "it was retired" in ended.reason) == ("Failed", True)


async def test_a_job_that_the_successor_gave_up_without_knowing_of_its_attempt_is_stopped(world):
    a, spare, b = await with_standby(world)
    await a.allow("b", "")
    job = await a.client().submit("work", {"seconds": 9000}, retries=0, lease="60s")
    drop(world, "copy")
    await a.allow("b", "[send]\n")
    assert (await settled(a.client(), job, 10)).state == "Running"
    world.wires.dark.add("b")
    await a.kill()
    pass_all(world)
    await retire(spare)
    assert (await settled(a.client(via=spare), job, 200)).state == "Failed"
    world.wires.dark.clear()
    await until(lambda: is_clear(b), 250)


async def test_a_cancelled_jobs_files_do_not_stay_at_a_runner_that_was_retired(world):
    a, spare, b, job = await running_at_the_cluster_to_retire(world, 10)
    world.wires.dark.add("a")
    await b.client().cancel(job)
    await asyncio.sleep(20)
    await retire(spare)
    await asyncio.sleep(5)
    assert list(a.folder.work.rglob("out.txt"))
    world.wires.dark.clear()
    await until(lambda: is_clear(a))
    assert (await b.client().status(job)).state == "Cancelled"
    assert b"".join([part async for part in b.client().logs(job)]) == b"started\nended\n"


async def test_a_long_log_that_stayed_at_a_retired_runner_is_said_to_be_missing(world):
    a, spare, b, job = await running_at_the_cluster_to_retire(world, 10)
    [workspace] = a.backend.running
    for path in (workspace.log, workspace.streams / "stdout"):
        path.write_text("x" * 100_000)
    world.wires.dark.add("a")
    await b.client().cancel(job)
    await retire(spare)
    await asyncio.sleep(20)
    world.wires.dark.clear()
    await until(lambda: is_clear(a))
    assert "it was retired" in b.agent.home.jobs[job.id].latest_log.cut


async def test_a_runner_that_has_heard_of_no_retirement_learns_it_from_the_successor(world):
    a, spare, b = await with_standby(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 30}, retries=0))
    await a.kill()
    await b.kill()
    await retire(spare)
    await asyncio.sleep(120)
    await b.start()
    assert ((await a.client(via=spare).wait(job, timeout=120)).state, len(b.backend.launches)) == (
        "Completed",
        1,
    )


async def test_only_another_cluster_of_ours_can_be_retired_and_only_once(world):
    a, spare, _ = await with_standby(world)
    for name, cause in {"spare": "this very cluster", "mian": "Did you mean 'main'"}.items():
        with pytest.raises(LidcError, match=cause):
            retirement.lost_cluster(spare.folder, name, spare.host)
    await a.kill()
    await retire(spare)
    with pytest.raises(LidcError, match="it was retired"):
        await retire(spare)
    with pytest.raises(LidcError, match="choose another"):
        spare.invite("cluster", "main")


async def test_a_home_that_has_lost_its_database_goes_on_copying(world):
    a, spare, _ = await with_standby(world)
    await a.allow("b", "")
    earlier = [await a.client().submit("work") for _ in range(3)]
    await a.kill()
    (a.folder.state / "agent.db").unlink()
    restore.stage_empty(a.folder)
    await a.start()
    await until(lambda: a.agent.overlay.view.offering("work") and sees(a, spare) == "alive")
    job = await a.client().submit("work")
    await a.kill()
    await retire(spare)
    for each in (job, *earlier):
        assert (await a.client(via=spare).wait(each, timeout=60)).state == "Completed"


async def test_a_restored_home_takes_back_from_its_standby_the_jobs_that_came_after_the_backup(
    world, tmp_path
):
    a, _, _ = await with_standby(world)
    backup = backed_up(a)
    await a.allow("b", "")
    (tmp_path / "in").write_text("uploaded")
    job = await a.client().submit("work", {"input": tmp_path / "in"})
    await restored(a, backup)
    await asyncio.sleep(10)
    assert (await a.client().wait(job, timeout=60)).state == "Completed"
    assert await text_of(a.client(), job, tmp_path / "out") == ["uploaded"]


async def test_a_home_that_is_lost_in_mid_submission_still_gives_the_id(world):
    a, _, b = await with_standby(world)
    client = (await invited(world, a, "user", "bo")).client()
    world.wires.tap = lambda _, to, packet: (
        [] if to == "bo" and is_call(packet, "compute", Data) else [packet]
    )
    submitting = asyncio.create_task(client.submit("work", {"seconds": 60}))
    await until(lambda: b.backend.launches)
    await a.kill()
    with pytest.raises(LidcError, match=f"its id is {b.backend.running[0].name[:-2]}"):
        await submitting


async def test_of_two_clusters_that_retire_each_other_the_first_stays(world):
    a, spare, b = await with_standby(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 100}, retries=0))
    for other in "ab":
        world.wires.cut("spare", other)
    await retire(spare)
    await asyncio.sleep(5)
    retirement.retire(a.folder, retirement.lost_cluster(a.folder, "spare", a.host)[0], a.host)
    await a.reload()
    world.wires.heal()
    assert ((await a.client(via=spare).wait(job, timeout=300)).state, len(b.backend.launches)) == (
        "Completed",
        1,
    )
    with pytest.raises(LidcError, match="it was retired"):
        await a.client().submit("work")


async def test_the_standbys_copy_of_a_short_log_is_erased_with_the_homes(world):
    def copied_log():
        with closing(spare.folder.database()) as database:
            return ReplicaStore(database).get(job.id).log_text

    a, spare, _ = await with_standby(world)
    job = await a.client().wait(await a.client().submit("work"))
    await asyncio.sleep(5)
    assert copied_log() == b"started\nended\n"
    a.agent.home.jobs.apply(job.id, ShortLogDropped(f"jobs/{job.id}/1.log"))
    await asyncio.sleep(5)
    assert copied_log() == b""
