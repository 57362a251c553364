"""Fetching what a failed or cancelled job left in its working folder."""

import asyncio

import pytest

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.errors import InTheWay, NoRoom
from lidc_agent.lake import catalog
from lidc_agent.lake.contents import Contents
from lidc_agent.lake.service import TIDY_EVERY_S
from lidc_agent.protocol.data import DataName
from lidc_agent.runner import partial_outputs, unchanged
from simulator.disk import SimStorage
from tests.scenes import invited, pair, settled


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if not p.is_dir()}


async def running(world, **options):
    a, b = await pair(world)
    client = a.client()
    job = await client.submit("work", {"seconds": 100, "exit": 1, "text": "half"}, **options)
    return a, client, await settled(client, job), b.backend.launches[0][1].workspace


async def kept(a):
    return [d.manifest.path for d in await datasets.listed(a.session()) if "partial" in d.manifest.path]


async def test_a_failed_job_leaves_its_files_but_no_links_or_unchanged_inputs_or_the_sites_own(
    world, tmp_path
):
    _, client, job, workspace = await running(world)
    for name in ("input.log", "edited.log"):
        (workspace.work / name).write_text("as sent")
    unchanged.record(workspace, SimStorage())
    (workspace.work / "edited.log").write_text("changed by the job")
    (workspace.work / "logs").mkdir()
    (workspace.work / "logs/tool.log").write_text("out of luck")
    (workspace.work / "licence.key").write_text("the site's own")
    (workspace.work / "catalog.db").write_text("the site's own")
    (workspace.work / "link").symlink_to(workspace.log)
    (workspace.work / "outside").symlink_to(workspace.root)
    with pytest.raises(LidcError, match="only after it has ended"):
        await client.fetch(job, tmp_path / "left", partial=True)
    job = await client.wait(job)
    assert (job.state, job.outputs, job.peak_memory_bytes, job.cpu_seconds) == ("Failed", (), 2**20, 0.5)
    await client.fetch(job, tmp_path / "left", partial=True)
    left = {"edited.log": b"changed by the job", "logs/tool.log": b"out of luck", "out.txt": b"half"}
    assert files_in(tmp_path / "left") == left


async def test_the_files_of_a_job_that_was_just_cancelled_are_waited_for(world, tmp_path):
    _, client, job, workspace = await running(world)
    (workspace.work / "tool.log").write_text("so far")
    await client.cancel(job)
    await client.fetch(job, tmp_path / "left", partial=True)
    assert files_in(tmp_path / "left") == {"tool.log": b"so far"}


async def test_small_files_are_kept_first_and_the_rest_is_named(world, tmp_path, monkeypatch):
    monkeypatch.setattr(partial_outputs, "MAX_PARTIAL_BYTES", 100)
    a, client, job, workspace = await running(world)
    for name, size in {"a.err": 95, "huge.log": 1000, "tool.log": 20, "bad\n.log": 1}.items():
        (workspace.work / name).write_bytes(bytes(size))
    await client.fetch(await client.wait(job), tmp_path / "left", partial=True)
    assert files_in(tmp_path / "left").keys() == {"out.txt", "tool.log"}
    assert a.agent.home.jobs[job.id].partial_note.startswith("not kept: huge.log, a.err, bad\\n.log;")


async def test_they_never_pass_for_results(world, tmp_path):
    _, client, job, _ = await running(world)
    await client.wait(job)
    with pytest.raises(LidcError, match=r"has no results.*--partial"):
        await client.fetch(job, tmp_path / "out")
    with pytest.raises(LidcError, match="Failed"):
        await client.submit("work", {"input": f"job:{job.id}/out.txt"})
    good = await client.wait(await client.submit("work", {"text": "whole"}))
    with pytest.raises(LidcError, match="has completed"):
        await client.fetch(good, tmp_path / "out", partial=True)
    await client.fetch(good, tmp_path / "out")
    with pytest.raises(InTheWay):
        await client.fetch(job, tmp_path / "out", partial=True)
    assert (tmp_path / "out/out.txt").read_text() == "whole"


async def test_only_the_last_attempt_leaves_files_and_only_its_owner_reads_them(world, tmp_path):
    a, client, job, _ = await running(world, retries=1, retry_failed=True)
    await client.wait(job)
    path = f"jobs/{job.id}/2.partial"
    assert await kept(a) == [path]
    colleague = await invited(world, a, "user", "bob")
    with pytest.raises(LidcError, match="may not read it"):
        await datasets.get(colleague.session(), DataName("a", path), tmp_path / "theirs")


@pytest.mark.parametrize("limit", ["KEEP_PARTIAL_S", "PARTIAL_BYTES_PER_USER"])
async def test_the_oldest_go_by_age_and_by_size(world, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(catalog, limit, 3 * TIDY_EVERY_S if limit == "KEEP_PARTIAL_S" else 6)
    a, client, old, _ = await running(world)
    await client.wait(old)
    await asyncio.sleep(2.5 * TIDY_EVERY_S)
    assert len(await kept(a)) == 1
    new = await client.wait(await client.submit("work", {"exit": 1, "text": "other"}))
    await asyncio.sleep(2 * TIDY_EVERY_S)
    assert await kept(a) == [f"jobs/{new.id}/1.partial"]
    with pytest.raises(LidcError, match="has expired"):
        await client.fetch(old, tmp_path / "left", partial=True)


async def test_a_job_ends_although_there_is_no_room_for_its_files(world, tmp_path, monkeypatch):
    async def refuse(*arguments, **options):
        raise NoRoom("over its storage quota")

    a, client, job, _ = await running(world)
    monkeypatch.setattr(Contents, "receive", refuse)
    assert (await client.wait(job)).exit_code == 1
    assert await client.fetch(job, tmp_path / "left", partial=True) == []
    assert "over its storage quota" in a.agent.home.jobs[job.id].partial_note
