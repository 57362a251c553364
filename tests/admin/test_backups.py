import asyncio
import shutil
import tarfile
from contextlib import suppress

import pytest

from lidc_agent import LidcError
from lidc_agent.admin import backups, keys, restore
from lidc_agent.client import datasets
from lidc_agent.protocol import lake, recovery
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.placement import AttemptId, Ending
from simulator.loop import Crash
from simulator.world import Machine, sees, until
from tests.lake.scenes import MIB, REF, blobs, orgs, run_on, share, stored
from tests.scenes import (
    ONE_SLOT,
    backed_up,
    decline,
    invited,
    is_call,
    pair,
    restored,
    settled,
    texts,
    unsent_grant,
)


async def test_a_restored_home_has_its_data_and_finds_or_places_its_jobs(world, tmp_path):
    a, b = await pair(world, nodes=ONE_SLOT)
    content, client = await stored(a, 100_000), a.client()
    done = await client.wait(await client.submit("work", {"text": "done"}))
    plans = {"running": (30, 0), "starts later": (60, 0), "waits": (1, 3), "unknown": (1, 0)}
    jobs = [await client.submit("work", {"text": t, "seconds": s}, retries=r) for t, (s, r) in plans.items()]
    await asyncio.sleep(1)
    backup = backed_up(a)
    await until(lambda: "starts later" in texts(b))
    await asyncio.sleep(1)
    await restored(a, backup)

    ended = [await client.wait(job, timeout=200) for job in jobs]

    assert [job.state for job in ended] == ["Failed", "Completed", "Completed", "Failed"]
    assert "had succeeded on b/main, but its results were lost" in ended[0].reason
    assert ended[3].reason.startswith("outcome unknown")
    assert texts(b) == ["done", "running", "starts later", "waits"]
    assert [path.read_text() for path in await client.fetch(done, tmp_path / "out")] == ["done"]
    assert [path.read_bytes() for path in await datasets.get(a.session(), REF, tmp_path / "ref")] == [content]


@pytest.mark.parametrize("skew_s", [0, 120])
async def test_a_request_from_before_the_restore_is_refused_and_a_new_one_taken(world, skew_s):
    a, b = await pair(world)
    bo = await invited(world, a, "user", "bo")
    bo.host.skew_s = skew_s
    backup, sent = backed_up(a), []
    world.wires.tap = lambda _, to, p: [sent.append(p) or p] if to == "a" and is_call(p, "compute") else [p]
    await bo.client().wait(await bo.client().submit("work", retries=0))
    await asyncio.sleep(2)
    await restored(a, backup)
    session = bo.session()
    await session.agent()
    await session._endpoint.express(sent[0])
    await asyncio.sleep(20)
    assert len(b.backend.launches) == 1
    assert any("before this agent was restored" in entry.detail for entry in a.agent.overlay.audit.entries())
    assert (await bo.client().wait(await bo.client().submit("work"))).state == "Completed"


async def test_a_runner_takes_no_grant_from_before_its_homes_restore(world):
    a, b = await pair(world)
    grant = await unsent_grant(a)
    await restored(a, backed_up(a))
    await asyncio.sleep(5)
    with pytest.raises(LidcError, match="the grant is from before that"):
        await decline(a, b, grant)
    assert not b.backend.launches


async def test_a_cluster_that_was_never_granted_a_job_cannot_say_how_it_ended(world):
    a, b, c = (
        await world.org("a", offers=False),
        await world.org("b", nodes=ONE_SLOT),
        await world.org("c", offers=False),
    )
    await world.connect(a, b, c)
    *_, job = [await a.client().submit("work", {"seconds": 20}) for _ in range(2)]

    async def lie(asked):
        return recovery.ListedAttempts(
            (recovery.ListedAttempt(AttemptId(job.id, 1), Ending("failed", "a lie", 7)),)
        )

    c.agent.overlay.rpc.serve(recovery.LIST_ATTEMPTS, lie)
    await restored(a, backed_up(a))
    assert (await a.client().wait(job, timeout=200)).state == "Completed"


async def test_a_restore_in_place_undoes_no_revocation(world):
    a = await world.org("a")
    bo, backup = await invited(world, a, "user", "bo"), backed_up(a)
    keys.revoke_user(a.folder, "bo", a.host)
    await a.kill()
    restore.stage_restore(a.folder, backup)
    await a.start()
    with pytest.raises(LidcError, match="revoked"):
        await bo.client().submit("work")


async def test_a_restore_into_a_new_folder_leaves_the_originals_state_alone(world, tmp_path):
    a = await world.org("a", settings={"folders": {"state": str(tmp_path / "local")}})
    with pytest.raises(LidcError, match="which holds an agent's"):
        restore.stage_restore(Machine(world, "trial").folder, backed_up(a))
    assert not restore.is_staged(a.folder)


async def test_peers_heed_a_runner_that_is_restored_from_before_many_restarts(world):
    a, b = await pair(world)
    backup = backed_up(b)
    for _ in range(3):
        await b.kill()
        await b.start()
    (b.folder.apps / "work.toml").unlink()
    await until(lambda: not a.agent.overlay.view.offering("work"))
    await restored(b, backup)
    await until(lambda: a.agent.overlay.view.offering("work") and sees(a, b) == "alive", 10)
    assert (await a.client().wait(await a.client().submit("work"), timeout=10)).state == "Completed"


async def test_a_restored_runner_does_not_start_again_what_it_has_forgotten(world):
    a, b = await pair(world)
    backup = backed_up(b)
    world.wires.tap = lambda sender, _, p: (
        [] if sender == "b" and (is_call(p, "report") or b.backend.launches) else [p]
    )
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 5}, retries=0), 2)
    await restored(b, backup)
    world.wires.tap = lambda *packet: [packet[2]]
    assert ((await a.client().wait(job, timeout=200)).state, len(b.backend.launches)) == ("Failed", 1)


async def test_a_restored_runner_stops_and_clears_away_the_attempts_that_it_has_no_record_of(world):
    a, b = await pair(world)
    known = await settled(a.client(), await a.client().submit("work", {"seconds": 100}))
    backup = backed_up(b)
    await settled(a.client(), await a.client().submit("work", {"seconds": 100}, retries=0))
    await b.kill()
    (b.folder.state / "agent.db").unlink()
    restore.stage_restore(b.folder, backup)
    await b.start()
    await asyncio.sleep(1)
    assert [space.root for space in b.backend.running] == list(b.folder.work.iterdir())
    assert [space.root.name for space in b.backend.running] == [f"{known.id}-1"]


async def test_the_original_stops_when_it_hears_that_it_was_restored_elsewhere(world):
    a, _ = await pair(world)
    twin = Machine(world, "twin")
    restore.stage_restore(twin.folder, backed_up(a))
    twin.folder.settings_path.write_text('listen = "twin:1"')
    await twin.start()
    assert "restored from a backup elsewhere" in await asyncio.wait_for(a.agent.ended, 60)
    assert not twin.agent.ended.done()


@pytest.mark.parametrize("steps", range(1, 30, 2))
async def test_a_restore_that_is_cut_off_leaves_the_old_state_or_the_new(world, steps):
    a = await world.org("a")
    await stored(a, 1000)
    first = await a.client().wait(await a.client().submit("work"))
    backup = backed_up(a)
    await a.kill()
    left = iter(range(steps))

    def step(step):
        if next(left, None) is None:
            raise Crash

    a.disk.on_step = step
    with suppress(Crash):
        restore.stage_restore(a.folder, backup)
        restore.finish_restore(a.folder, a.host)
    a.disk.on_step = lambda step: None
    await a.start()
    assert (await a.client().status(first)).state == "Completed"
    assert len(await datasets.get(a.session(), REF, a.root / "ref")) == 1


async def test_what_is_not_this_agents_whole_backup_changes_nothing(world, tmp_path):
    a, b = await pair(world)
    whole = backed_up(a).read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text").write_text("hello")
    page = whole.index(b"SQLite format 3") + 4096
    (tmp_path / "damaged").write_bytes(whole[:page] + bytes(4096) + whole[page + 4096 :])
    (tmp_path / "newer").write_bytes(whole.replace(b"1\n\0", b"2\n\0", 1))
    shutil.copy(backed_up(a), tmp_path / "escapes")
    with tarfile.open(tmp_path / "escapes", "a") as tar:
        tar.add(tmp_path / "text", "keys/../../escaped")
    for path, cause in {
        tmp_path / "cut": "not a whole backup",
        tmp_path / "damaged": "its database is damaged",
        tmp_path / "text": "not a whole backup",
        tmp_path / "escapes": "not a whole backup",
        tmp_path / "newer": "from a newer lidc-agent",
        backed_up(b): "of another agent, b/main",
    }.items():
        with pytest.raises(LidcError, match=cause):
            restore.stage_restore(a.folder, path)
        assert not restore.is_staged(a.folder)
    with pytest.raises(LidcError, match="exists and is not a backup"):
        backups.back_up(a.folder, tmp_path / "text")


async def test_a_backup_replaces_only_one_of_the_same_agent(world):
    a, b = await pair(world)
    before = (path := backed_up(a)).read_bytes()
    with pytest.raises(LidcError, match="is the backup of another agent"):
        backups.back_up(b.folder, path)
    assert path.read_bytes() == before
    await stored(a, 100_000)
    assert len(backed_up(a).read_bytes()) > len(before)


async def rolled_back(machine, backup):
    """In its own folder."""
    await machine.kill()
    assert not restore.stage_restore(machine.folder, backup).fresh
    await machine.start()


@pytest.mark.parametrize("change", ["private", "one reader less", "removed", "removed and put again"])
async def test_a_restore_does_not_share_again_what_was_taken_back_since_the_backup(world, tmp_path, change):
    a, b, d = await orgs(world, "a", "b", "d")
    content, untouched = await stored(a, 200), DataName("a", "untouched")
    await stored(a, 200, untouched)
    await share(a, "b", "d", public=True)
    await share(a, "d", name=untouched)
    backup = backed_up(a)
    if change == "private":
        await share(a, private=True)
    elif change == "one reader less":
        await share(a, remove=("d",), public=False)
    else:
        await a.session().call(lake.REMOVE, lake.Named(str(REF)))
    if change == "removed and put again":
        await stored(a, 200)
        await share(a, public=True)

    await rolled_back(a, backup)

    await asyncio.sleep(10)
    with pytest.raises(LidcError, match="may not read it"):
        await datasets.get(d.session(), REF, tmp_path / "refused")
    assert await datasets.get(d.session(), untouched, tmp_path / "untouched")
    reader = b if change == "one reader less" else a
    assert [path.read_bytes() for path in await datasets.get(reader.session(), REF, tmp_path / "ref")] == [
        content
    ]


async def test_a_restore_keeps_a_later_constraint_and_uses_no_version_number_twice(world):
    a = await world.org("a")
    await stored(a, 200)
    backup, later = backed_up(a), DataName("a", "later")
    await stored(a, 200)
    await stored(a, 200, later)
    await share(a, require='TARGET.Region == "EU"')

    await rolled_back(a, backup)

    await stored(a, 200)
    await stored(a, 200, later)
    now = [await share(a, name=name) for name in (REF, later)]
    assert [(one.manifest.version, one.access.require) for one in now] == [
        (3, 'TARGET.Region == "EU"'),
        (2, ""),
    ]


async def test_a_cluster_that_was_down_hears_after_a_restore_what_was_taken_back(world):
    a, b = await orgs(world, "a", "b")
    await stored(a, MIB)
    await share(a, "b")
    assert ((await run_on(b, "b")).state, blobs(b)) == ("Completed", [MIB])
    backup = backed_up(a)
    await b.kill()
    await share(a, private=True)

    await rolled_back(a, backup)

    await b.start()
    await until(lambda: not blobs(b))


async def restored_while_its_second_step_runs(world):
    """In the backup, that step still waits for the first one's output."""
    a, b = await pair(world)
    client = a.client()
    first = await client.submit("work", {"text": "first", "seconds": 5}, require='TARGET.Org == "b"')
    second = await client.submit("work", {"text": "then ", "seconds": 100, "input": first.output("out.txt")})
    backup = backed_up(a)
    await until(lambda: "then " in texts(b))
    await restored(a, backup)
    await until(lambda: a.agent.home.jobs[second.id].state == "Running")
    return a, b, second


async def test_a_step_that_is_found_running_after_a_restore_has_the_inputs_of_its_grant(world):
    a, _, second = await restored_while_its_second_step_runs(world)
    assert (await a.client().status(second)).reason == "running on b/main"
    assert (await a.client().wait(second, timeout=200)).state == "Completed"
    assert a.agent.home.jobs[second.id].inherited_require.expr == 'TARGET.Org == "b"'


async def test_a_step_that_is_found_after_a_restore_and_then_lost_waits_for_its_inputs_again(world, tmp_path):
    a, b, second = await restored_while_its_second_step_runs(world)
    await asyncio.sleep(60)
    b.backend.lose_all()
    assert (await a.client().wait(second, timeout=1000)).state == "Completed"
    [output] = await a.client().fetch(second, tmp_path / "out")
    assert output.read_text() == "then first"
