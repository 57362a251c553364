"""Quotas, the cache, retention and pins."""

import asyncio

import pytest

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.protocol import lake
from lidc_agent.protocol.data import DataName
from tests.lake.scenes import MIB, REF, blobs, mibs, orgs, run_on, share, stored, traffic
from tests.scenes import invited, settled

NAMES = [DataName("a", f"refs/{number}") for number in range(3)]


async def three_references(a):
    for number, name in enumerate(NAMES):
        await stored(a, MIB + number, name)


async def use(a, *numbers):
    for number in numbers:
        assert (await run_on(a, "b", str(NAMES[number]))).state == "Completed"
        await asyncio.sleep(61)


async def test_a_put_over_the_orgs_or_the_users_quota_is_refused_until_room_is_made(world):
    a = await world.org("a")
    (a.folder.policies / "a.toml").write_text('[accept]\nquota.storage = "3MiB"\nuser_quota.storage = "2MiB"')
    bob = await invited(world, a, "user", "bob")
    await stored(a, 2 * MIB)
    await a.kill()
    await a.start()
    with pytest.raises(LidcError, match="take ada@a over its storage quota of 2MiB"):
        await stored(a, 1, NAMES[0])
    with pytest.raises(LidcError, match="take a over its storage quota of 3MiB"):
        await stored(bob, 2 * MIB, NAMES[0])
    await a.session().call(lake.REMOVE, lake.Named(str(REF)))
    await stored(bob, 2 * MIB, NAMES[0])
    assert blobs(a) == [2 * MIB]


@pytest.mark.parametrize("limit", ["cache", "quota"])
async def test_the_copy_that_was_used_least_recently_makes_room(world, limit):
    a, b = await orgs(world, "a", "b", b={"lake": {"cache": "2.5MiB"}} if limit == "cache" else None)
    if limit == "quota":
        await b.allow("a", '[accept]\nquota.storage = "3MiB"')
    await three_references(a)
    await use(a, 0, 1, 0, 2)
    assert blobs(b) == [MIB, MIB + 2]


async def test_a_job_whose_input_is_over_the_quota_goes_elsewhere_or_says_so(world):
    a, b, _ = await orgs(world, "a", "b", "c")
    await b.allow("a", '[accept]\nquota.storage = "1MiB"')
    await stored(a, 2 * MIB)
    client = a.client()
    job = await client.wait(
        await client.submit("read", {"data": str(REF)}, rank='TARGET.Org == "b"', retries=0)
    )
    held = await settled(client, await client.submit("read", {"data": str(REF)}, require='TARGET.Org == "b"'))
    assert (job.state, job.cluster, blobs(b)) == ("Completed", "c/main", [])
    assert "over its storage quota of 1MiB at b/main" in held.reason


async def test_a_pinned_copy_is_never_evicted_and_jobs_there_need_no_transfer(world):
    a, b = await orgs(world, "a", "b", b={"lake": {"cache": "1.5MiB"}})
    await three_references(a)
    await share(a, "b", name=NAMES[0])
    await datasets.pin(b.session(), NAMES[0])
    await use(a, 1, 2)
    moved = traffic(world)
    await use(a, 0)
    assert (blobs(b), mibs(moved)) == ([MIB, MIB + 2], {})
    assert [(found.manifest.path, found.copy) for found in await datasets.listed(b.session())] == [
        ("refs/0", True)
    ]
    with pytest.raises(LidcError, match="lidc data unpin a/refs/0"):
        await b.session().call(lake.REMOVE, lake.Named(str(NAMES[0])))
    await datasets.pin(b.session(), NAMES[0], pinned=False)
    await asyncio.sleep(61)
    assert len(blobs(b)) == 1


async def test_pinning_a_copy_that_a_partners_job_brought_counts_against_our_own_quota(world):
    a, b = await orgs(world, "a", "b")
    await b.allow("a", '[accept]\nquota.storage = "1.5MiB"')
    (b.folder.policies / "b.toml").write_text('[accept]\nuser_quota.storage = "1.5MiB"')
    await three_references(a)
    for name in NAMES:
        await share(a, "b", name=name)
    await use(a, 0)
    await datasets.pin(b.session(), NAMES[0])
    await use(a, 1)
    with pytest.raises(LidcError, match="ada@b over its storage quota"):
        await datasets.pin(b.session(), NAMES[1])


async def test_results_expire_unless_they_are_pinned_or_awaited_and_datasets_never(
    world, seldom_probing, tmp_path
):
    a, _ = await orgs(world, "a", "b", a={"lake": {"keep_results": "2m"}})
    await stored(a, 100)
    client = a.client()
    plain, pinned, awaited = [
        await client.wait(await client.submit("work", {"text": text})) for text in "xyz"
    ]
    kept = DataName.parse(pinned.outputs[0].removesuffix("/out.txt"))
    await datasets.pin(a.session(), kept)
    await client.submit("work", {"input": f"job:{awaited.id}/out.txt"}, require="false")
    await asyncio.sleep(200)
    paths = {found.manifest.path for found in await datasets.listed(a.session())}
    assert paths == {REF.path, kept.path, f"jobs/{awaited.id}/1/out"}
    with pytest.raises(LidcError, match="may have expired or been removed"):
        await client.fetch(plain, tmp_path / "out")
    with pytest.raises(LidcError, match="is pinned"):
        await a.session().call(lake.REMOVE, lake.Named(str(kept)))


async def test_a_short_log_is_erased_when_results_expire_also_behind_a_job_that_runs_on(
    world, seldom_probing
):
    a, _ = await orgs(world, "a", "b", a={"lake": {"keep_results": "2m"}})
    client, records = a.client(), a.agent.home.jobs
    slow = await client.submit("work", {"seconds": 400})
    quick = await client.wait(await client.submit("work"))
    await asyncio.sleep(100)
    assert await anext(client.logs(quick)) == b"started\nended\n"
    await client.wait(slow)
    assert [records[job.id].log_text for job in (quick, slow)] == [b"", b"started\nended\n"]
    await asyncio.sleep(200)
    assert records[slow.id].log_text == b""
    with pytest.raises(LidcError, match="has been removed"):
        await anext(client.logs(slow))


async def test_a_version_number_is_not_used_again_after_a_removal(world):
    a = await world.org("a")
    await stored(a, 100)
    await a.session().call(lake.REMOVE, lake.Named(str(REF)))
    await stored(a, 100)
    assert [found.manifest.version for found in await datasets.listed(a.session())] == [2]
