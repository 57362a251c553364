import asyncio
from dataclasses import replace

import pytest

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.lake.access import withdrawals
from lidc_agent.protocol import lake
from lidc_agent.protocol.data import DataName
from simulator.world import sees, until
from tests.lake.scenes import MIB, REF, blobs, mibs, orgs, run_on, share, stored, traffic
from tests.scenes import drop, pass_all

FIRST, OTHER = replace(REF, version=1), DataName("a", "other")


async def remove(machine, name=REF):
    await machine.session().call(lake.REMOVE, lake.Named(str(name)))


async def copied(world):
    """`a` keeps the dataset, `d` has run a job on it, and so `b` has a copy."""
    a, b, d = await orgs(world, "a", "b", "d")
    content = await stored(a, MIB)
    await share(a, "d", "b")
    assert (await run_on(d, "b")).state == "Completed"
    assert blobs(b) == [MIB]
    return a, b, d, content


async def killed(machine, seen_by):
    await machine.kill()
    await until(lambda: sees(seen_by, machine) == "dead")


@pytest.mark.parametrize("reader", ["d", "ada@d"])
async def test_a_name_without_a_version_waits_for_its_origin_and_then_reads_the_newest(
    world, tmp_path, reader, seldom_probing
):
    a, _, d = await orgs(world, "a", "b", "d")
    await stored(a, 200)
    await share(a, reader)
    await run_on(d, "b")
    newest = await stored(a, 200)
    world.wires.dark.add("a")
    with pytest.raises(LidcError, match=r"was found is version 1; to use it, write a/refs/ecoli@1"):
        await datasets.get(d.session(), REF, tmp_path / "copy")
    job = await d.client().submit("work", {"input": f"lake:{REF.short}"})
    await asyncio.sleep(900)
    await d.kill()
    await d.start()
    job = await d.client().status(job)
    assert job.state == "Pending" and "a/main, which keeps a/refs/ecoli, does not answer" in job.reason
    world.wires.dark.clear()
    [output] = await d.client().fetch(await d.client().wait(job, 600), tmp_path / "out")
    assert output.read_bytes() == newest


async def test_a_job_that_waited_fails_when_the_origin_comes_back_and_refuses(world):
    a, b, d, _ = await copied(world)
    drop(world, "find")
    await share(a, private=True)
    job = await d.client().submit("work", {"input": f"lake:{REF.short}"})
    pass_all(world)
    job = await d.client().wait(job, 300)
    assert (job.state, "may not read it" in job.reason, len(b.backend.launches)) == ("Failed", True, 1)


async def test_a_pinned_copy_is_read_by_its_name_while_the_origin_is_down(world, tmp_path):
    a, _, d, content = await copied(world)
    await datasets.pin(d.session(), REF)
    await share(a, remove=("b",))
    await asyncio.sleep(2)
    await killed(a, d)
    await datasets.get(d.session(), REF, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content
    assert (await run_on(d, "d")).state == "Completed"


@pytest.mark.parametrize("how", ["private", "without", "removed", "constrained"])
@pytest.mark.parametrize("down", [False, True])
async def test_a_withdrawal_deletes_copies_also_at_a_holder_that_was_down(world, tmp_path, how, down):
    a, b, d, _ = await copied(world)
    if down:
        await b.kill()
    changes = {
        "private": {"private": True},
        "without": {"remove": ("d",)},
        "constrained": {"require": "false"},
    }
    await (remove(a) if how == "removed" else share(a, **changes[how]))
    if down:
        await asyncio.sleep(30)
        await b.start()
    await until(lambda: blobs(b) == [], 20)
    await killed(a, d)
    with pytest.raises(LidcError, match="only it can say whether ada@d may still read that"):
        await datasets.get(d.session(), FIRST, tmp_path / "copy")


async def test_a_pinned_copy_goes_when_its_user_may_no_longer_read_it(world):
    a, b, d, _ = await copied(world)
    for machine in (b, d):
        await datasets.pin(machine.session(), REF)
    await share(a, remove=("d",))
    await until(lambda: blobs(d) == [], 20)
    assert [[found.copy for found in await datasets.listed(m.session())].count(True) for m in (b, d)] == [
        1,
        0,
    ]
    assert blobs(b) == [MIB]


async def test_a_waiting_jobs_old_permit_does_not_open_a_copy_that_another_reader_keeps(world):
    a, b, d, _ = await copied(world)
    await datasets.pin(b.session(), REF)
    await b.allow("d", "")
    job = await d.client().submit(
        "work", {"input": f"lake:{REF.short}"}, require='TARGET.Org == "b"', retries=0
    )
    await share(a, remove=("d",))
    await b.allow("d", "[accept]")
    assert ((await d.client().wait(job, 900)).state, len(b.backend.launches)) == ("Failed", 1)


@pytest.mark.parametrize("keeper", ["a", "b"])
async def test_a_job_that_waited_does_not_take_a_dataset_where_a_later_constraint_forbids(world, keeper):
    a, b = await orgs(world, "a", "b")
    owner, name = (a if keeper == "a" else b), DataName(keeper, "tumours")
    await stored(owner, MIB, name)
    await share(owner, public=True, name=name)
    await b.allow("a", "")
    job = await a.client().submit("work", {"input": f"lake:{name.short}"})
    await share(owner, require='TARGET.Org != "b"', name=name)
    await b.allow("a", "[accept]")
    job = await a.client().wait(job, 3600)
    assert (job.state, b.backend.launches) == ("Failed", [])
    assert "has a new --require" in job.reason


async def test_withdrawing_one_dataset_or_sharing_it_further_leaves_other_copies(world):
    a, _, d, _ = await copied(world)
    await stored(a, 200, OTHER)
    await remove(a, OTHER)
    await share(a, public=True)
    await asyncio.sleep(130)
    await killed(a, d)
    moved = traffic(world)
    assert ((await run_on(d, "b", f"lake:{FIRST.short}")).state, mibs(moved)) == ("Completed", {})


async def test_removing_a_result_or_an_upload_deletes_the_runners_copy(world, tmp_path):
    a, b = await orgs(world, "a", "b")
    (tmp_path / "in").write_bytes(a.host.secret(MIB))
    await a.client().wait(await a.client().submit("work", {"input": tmp_path / "in", "text": "x"}))
    assert blobs(b) == [MIB, MIB + 1]
    for found in await datasets.listed(a.session()):
        await remove(a, replace(found.manifest.name, version=None))
    await until(lambda: blobs(b) == [], 20)


async def test_an_origin_with_endless_withdrawals_costs_its_copies_and_no_disk(world, monkeypatch):
    monkeypatch.setattr(withdrawals, "MAX_KEPT", 2)
    a, b, _, _ = await copied(world)
    for number in range(3):
        await stored(a, 10, name := DataName("a", str(number)))
        await remove(a, name)
    await until(lambda: blobs(b) == [], 20)
    assert b.folder.database().value("SELECT count(*) FROM withdrawals") == 1
