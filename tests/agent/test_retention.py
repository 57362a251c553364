"""`keep_jobs`. Most tests sweep at once with a time in the future, where the agent would wait an hour."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from lidc_agent import LidcError
from lidc_agent.admin import backups, restore
from lidc_agent.client.jobs import submission
from lidc_agent.folder import settings
from lidc_agent.matching.store import UsageStore
from lidc_agent.protocol.control import UsageQuery
from lidc_agent.protocol.placement import AttemptId, Grant
from lidc_agent.protocol.request import Request
from simulator.world import until
from tests.client.test_batches import begun
from tests.home.test_failover import retire, with_standby
from tests.scenes import backed_up, decline, pair, restored, unsent_grant

REMOVED = "has ended, and its record has since been removed"


async def sweep(*machines, results=True):
    await asyncio.sleep(2)
    for machine in machines:
        if results:
            await machine.agent._lake.catalog.expire(0)
        await machine.agent.retention.sweep(machine.host.now())
    await asyncio.sleep(2)


def rows(machine, table):
    with closing(machine.folder.database()) as database:
        return database.value(f"SELECT count(*) FROM {table}")


def usage(machine, org):
    with closing(machine.folder.database()) as database:
        store = UsageStore(database, machine.host)
        return (
            [store.report(UsageQuery(by)) for by in ((), ("org", "user", "app", "cluster"))],
            store.over_time(0, 3600, None),
            [store.spent_cpu_s(org, user, 86400) for user in ("", "ada")],
        )


async def keyed(machine, key=b"k" * 32):
    """As an HTTP idempotency key does, or a stock client that signs its request again."""
    return await submission.send(machine.session(), Request("work"), request_id=key)


async def submitted(machine, sheet):
    await (await begun(machine, sheet)).submit()
    with closing(machine.folder.database()) as database:
        return database.value("SELECT id FROM batches")


async def test_the_setting_removes_old_records_and_keeps_young_and_unfinished_ones(
    world, seldom_probing, monkeypatch
):
    monkeypatch.setattr(settings, "SHORTEST_KEEP_JOBS_S", 60)
    a = await world.org("a", settings={"lake": {"keep_jobs": "150s", "keep_results": "1m"}})
    client = a.client()
    slow = await client.submit("work", {"seconds": 100})
    waiting = await client.submit("work", require="false")
    old = await client.wait(await client.submit("work", {"text": "x"}))
    await asyncio.sleep(200)
    with pytest.raises(LidcError, match=REMOVED):
        await client.status(old)
    with pytest.raises(LidcError, match=REMOVED):
        await client.submit("work", {"input": f"job:{old.id}/out.txt"})
    assert [(await client.status(job)).state for job in (slow, waiting)] == ["Completed", "Pending"]
    assert rows(a, "attempts") == 1


async def test_a_short_period_is_refused(world):
    with pytest.raises(LidcError, match="at least 1h"):
        await world.org("a", settings={"lake": {"keep_jobs": "5m"}})


async def test_usage_and_quotas_are_the_same_after_folding_and_after_a_restore(world):
    a, b = await pair(world)
    client, org = a.client(), a.agent.overlay.me.org
    for job in [await client.submit("work", {"seconds": seconds}) for seconds in (1, 2, 4)]:
        await client.wait(job)
    await asyncio.sleep(2)
    before, backup = [usage(machine, org) for machine in (a, b)], backed_up(b)
    assert before[1][0][0][0].jobs == 3
    await sweep(a, b)
    assert [rows(m, table) for m in (a, b) for table in ("jobs", "attempts", "usage", "results")] == [0] * 8
    assert rows(b, "audit WHERE event = 'accepted'") == rows(a, "audit WHERE event = 'granted'") == 0
    assert repr([usage(machine, org) for machine in (a, b)]) == repr(before)
    await b.kill()
    restore.stage_restore(b.folder, backup)
    await b.start()
    assert repr(usage(b, org)) == repr(before[1])


async def test_a_backup_replaces_one_from_before_the_removal(world):
    a = await world.org("a")
    await a.client().wait(await a.client().submit("work", {"seconds": 1}))
    path = backed_up(a)
    await sweep(a)
    assert rows(a, "jobs") == rows(a, "job_summaries") == 0
    earlier = path.read_bytes()
    backups.back_up(a.folder, path)
    assert path.read_bytes() != earlier


async def test_a_removed_jobs_request_and_grant_start_nothing(world):
    a, b = await pair(world)
    job = await keyed(a)
    await a.client().wait(job.id)
    record = a.agent.home.jobs[job.id]
    [size] = record.sizes
    await sweep(a, b)
    for machine in (a, b):
        await machine.kill()
        await machine.start()
    await asyncio.sleep(5)
    with pytest.raises(LidcError, match=REMOVED):
        await keyed(a)
    grant = Grant(AttemptId(job.id, 1), bytes(16), record.proof, size.resources, size.runtime_s)
    assert await decline(a, b, grant) is None
    await asyncio.sleep(5)
    assert (len(b.backend.launches), rows(b, "attempts")) == (1, 0)


async def test_a_declined_grant_stays_declined(world):
    a, b = await pair(world)
    grant = await unsent_grant(a)
    await b.allow("a", "")
    assert await decline(a, b, grant)
    await b.allow("a")
    await sweep(b)
    assert "declined this grant earlier" in await decline(a, b, grant)


async def test_a_job_stays_while_its_results_are_in_the_lake_or_awaited(world, tmp_path):
    a = await world.org("a")
    client = a.client()
    first = await client.wait(await client.submit("work", {"text": "kept"}))
    await sweep(a, results=False)
    assert [path.read_text() for path in await client.fetch(first, tmp_path)] == ["kept"]
    second = await client.submit("work", {"input": f"job:{first.id}/out.txt"}, require="false")
    await sweep(a)
    assert (await client.status(first)).state == "Completed"
    await client.cancel(second)
    await sweep(a)
    assert rows(a, "jobs") == 0


async def test_a_batch_goes_as_a_whole_once_it_has_ended(world, tmp_path):
    a = await world.org("a")
    (sheet := tmp_path / "sheet.csv").write_text("sample,seconds\nquick,1\nslow,30\n")
    client = a.client()
    batch = await submitted(a, sheet)
    await asyncio.sleep(5)
    await sweep(a)
    assert rows(a, "jobs") == 2
    assert (await client.wait(batch)).state == "Completed"
    await sweep(a)
    assert [rows(a, table) for table in ("jobs", "batches", "samples")] == [0, 0, 0]
    with pytest.raises(LidcError, match=REMOVED):
        await client.status(batch)
    assert (await client.wait(await submitted(a, sheet))).state == "Completed"


async def test_the_standby_drops_its_copy_goes_on_copying_and_remembers_the_removal(world):
    a, spare, _ = await with_standby(world)
    backup = backed_up(a)
    job = await keyed(a)
    await a.client().wait(job.id)
    await sweep(a)
    await until(lambda: rows(spare, "copies WHERE length(body)") == 0, 10)
    await a.client().submit("work", require="false")
    await until(lambda: rows(spare, "copies WHERE length(body)") == 1, 10)
    await restored(a, backup)
    await until(lambda: a.agent.home.jobs.was_removed(job.id), 60)
    with pytest.raises(LidcError, match=REMOVED):
        await keyed(a)
    await a.kill()
    await retire(spare)
    await until(lambda: spare.agent.home.jobs.was_removed(job.id), 60)


async def test_the_file_shrinks_also_if_it_was_made_without_that_ability(world):
    a = await world.org("a", settings={"lake": {"keep_jobs": "1h"}})
    await a.kill()
    with closing(sqlite3.connect(a.folder.database_path, isolation_level=None)) as old:
        old.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    await a.start()
    client, empty = a.client(), a.folder.database_path.stat().st_size
    for job in [await client.submit("work") for _ in range(40)]:
        await client.wait(job)
    await a.agent.retention.sweep(0)
    full = a.folder.database_path.stat().st_size
    await sweep(a)
    assert a.folder.database_path.stat().st_size - empty < (full - empty) / 4


async def test_a_restore_over_the_present_database_keeps_its_removals(world):
    a = await world.org("a")
    await a.client().submit("work", require="false")
    backup = backed_up(a)
    await a.client().wait((job := await keyed(a)).id)
    await sweep(a)
    await a.kill()
    restore.stage_restore(a.folder, backup)
    await a.start()
    with pytest.raises(LidcError, match=REMOVED):
        await keyed(a)
    assert a.agent.home.jobs.was_removed(job.id)
    assert (rows(a, "removed_attempts"), len(a.backend.launches)) == (1, 1)


async def test_a_gang_goes_with_its_parts(world):
    a, b = await world.org("a"), await world.org("b")
    await world.connect(a, b)
    client = a.client()
    gang = await client.wait(await client.submit("work", {"text": "x"}, count=2))
    await sweep(a, results=False)
    assert (gang.state, rows(a, "jobs")) == ("Completed", 3)
    await sweep(a)
    await sweep(a)
    assert rows(a, "jobs") == 0
