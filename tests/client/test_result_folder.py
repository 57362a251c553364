import asyncio
import json
import os
from hashlib import sha256

import pytest

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.client.batches.plan import plan
from lidc_agent.client.batches.run import BatchRun
from lidc_agent.client.jobs import submission
from lidc_agent.host.storage import Storage
from lidc_agent.protocol.request import Request
from simulator.backend import APP
from simulator.world import until
from tests.lake.scenes import MIB, REF, overwritten, traffic, tree, write
from tests.scenes import invited, pair


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


async def ended(machine, **params):
    return await machine.client().wait(await machine.client().submit("work", params))


async def run_sheet(machine, sheet, text, out):
    sheet.write_text(text)
    session = machine.session()
    run = await BatchRun.begin(session, await plan(session, Request("work"), [str(sheet)]))
    await run.check_room(out)
    await run.complete(out, lambda: None)
    return run


async def test_the_record_says_how_the_results_came_about(world, tmp_path, out):
    a, b = await pair(world)
    (b.folder.apps / "work.toml").write_text('version = "2.1"\n' + APP)
    await asyncio.sleep(3)
    job = await ended(a, text="t", input=write(tmp_path, {"in": b"reads"}) / "in")
    await a.client().fetch(job, out)
    record = json.loads((out / f".lidc-job-{job.id}.json").read_text())
    assert [record[key] for key in ("job", "app", "app_version", "cluster")] == [
        job.id,
        "work",
        "2.1",
        "b/main",
    ]
    assert record["request"]["params"]["text"] == ["t"]
    assert record["inputs"]["input"][0]["checksum"] == f"sha256:{sha256(b'reads').hexdigest()}"
    assert record["outputs"]["out.txt"]["checksum"] == f"sha256:{sha256(b'treads').hexdigest()}"


async def test_only_an_unchanged_file_of_ours_is_replaced(world, out):
    a, _ = await pair(world)
    first, second = await ended(a, text="first"), await ended(a, text="second")
    for job in (first, second):
        await a.client().fetch(job, out)
    assert sorted(os.listdir(out)) == [f".lidc-job-{second.id}.json", "out.txt"]
    write(out, {"out.txt": b"edited"})
    for job in (first, second):
        with pytest.raises(LidcError, match=r"would replace .*out\.txt.*--overwrite"):
            await a.client().fetch(job, out)
    assert tree(out) == {"out.txt": b"edited"}
    await a.client().fetch(second, out, overwrite=True)
    assert tree(out) == {"out.txt": b"second"}


async def test_a_file_of_the_users_stays_hers_though_an_output_was_once_the_same(world, out):
    a, _ = await pair(world)
    write(out, {"out.txt": b"raw"})
    await a.client().fetch(await ended(a, text="raw"), out)
    with pytest.raises(LidcError, match="would replace"):
        await a.client().fetch(await ended(a, text="other"), out)
    assert tree(out) == {"out.txt": b"raw"}


async def test_a_file_that_appears_during_the_transfer_is_not_replaced(world, tmp_path, out):
    a, _ = await pair(world)
    bob = await invited(world, a, "user", "bob")
    job = await ended(bob, input=write(tmp_path, {"in": a.host.secret(2 * MIB)}) / "in")
    world.wires.bytes_per_s = lambda sender, receiver: MIB
    moved, fetching = traffic(world), asyncio.create_task(bob.client().fetch(job, out))
    await until(lambda: moved)
    write(out, {"out.txt": b"mine"})
    with pytest.raises(LidcError, match="would replace"):
        await fetching
    assert tree(out) == {"out.txt": b"mine"}


async def test_a_clash_that_can_be_foreseen_is_refused_before_the_job_runs(world, tmp_path, out):
    a, b = await pair(world)
    write(out, {"out.txt": b"raw", "s2/out.txt": b"raw"})
    with pytest.raises(LidcError, match="the job was not submitted"):
        await submission.submit(a.session(), Request("work"), out=out)
    with pytest.raises(LidcError, match="sample s2: the outputs would replace"):
        await run_sheet(a, tmp_path / "sheet.csv", "sample,text\ns1,x\ns2,y\n", out)
    await asyncio.sleep(5)
    assert b.backend.launches == []


async def test_a_failed_samples_old_output_is_moved_aside_unless_it_was_edited(world, tmp_path, out):
    a, _ = await pair(world)
    sheet = tmp_path / "sheet.csv"
    first = await run_sheet(a, sheet, "sample,text,exit\ns1,x,0\ns2,y,0\ns3,z,0\n", out)
    sheet.write_text("sample,text,exit\ns1,x,0\ns2,y,1\ns3,z,1\n")
    await (
        second := await BatchRun.begin(a.session(), await plan(a.session(), Request("work"), [str(sheet)]))
    ).submit()
    await a.client().wait(second.tracker.batch)
    write(out, {"s3/out.txt": b"edited"})
    await a.client().fetch(second.tracker.batch, out)
    aside = f"s2/.lidc-stale-{first.jobs['s2']}/out.txt"
    assert tree(out) == {"s1/out.txt": b"x", aside: b"y", "s3/out.txt": b"edited"}


async def test_an_old_failure_does_not_move_a_newer_result(world, tmp_path, out):
    a, _ = await pair(world)
    first = await run_sheet(a, tmp_path / "sheet.csv", "sample,text,exit\ns1,x,0\ns2,y,1\n", out)
    await run_sheet(a, tmp_path / "sheet.csv", "sample,text,exit\ns1,x,0\ns2,y,0\n", out)
    await a.client().fetch(first.tracker.batch, out)
    assert tree(out) == {"s1/out.txt": b"x", "s2/out.txt": b"y"}


async def test_a_step_that_fails_leaves_the_earlier_outputs_that_it_reads(world, tmp_path, out):
    a, _ = await pair(world)
    await run_sheet(a, tmp_path / "one.csv", "sample,text\ns1,x\n", out)
    await run_sheet(a, tmp_path / "two.csv", "sample,input,exit\ns1,out/s1/out.txt,1\n", out)
    assert tree(out) == {"s1/out.txt": b"x"}


async def test_another_step_that_fails_moves_nothing(world, tmp_path, out):
    a, _ = await pair(world)
    write(tmp_path, {"step.sh": b"1", "qc.sh": b"2"})
    await run_sheet(a, tmp_path / "one.csv", "sample,input\ns1,step.sh\n", out)
    await run_sheet(a, tmp_path / "two.csv", "sample,input,exit\ns1,qc.sh,1\n", out)
    assert tree(out) == {"s1/out.txt": b"1"}


async def test_an_output_that_the_same_command_no_longer_makes_is_moved_aside(world, tmp_path, out):
    a, b = await pair(world)
    (b.folder.apps / "work.toml").write_text(APP.replace('["out.txt"]', '["*.part"]'))
    await asyncio.sleep(3)
    jobs = []
    for name, content in (("in", b"a"), ("in", b"b"), ("other", b"c")):
        made = {f"{content.decode()}.part": b"."}
        b.backend.on_start = lambda task, made=made: write(task.workspace.work, made)
        jobs.append(await ended(a, input=write(tmp_path, {name: content}) / name))
        await a.client().fetch(jobs[-1], out)
    assert sorted(tree(out)) == [f".lidc-stale-{jobs[0].id}/a.part", "b.part", "c.part"]


async def test_a_job_cannot_forge_a_record(world, out):
    a, b = await pair(world)
    (b.folder.apps / "work.toml").write_text(APP.replace('["out.txt"]', '["*", ".*"]'))
    await asyncio.sleep(3)
    b.backend.on_start = lambda task: write(task.workspace.work, {".lidc-job-forged.json": b"{}"})
    job = await ended(a)
    assert await a.client().fetch(job, out) == [out / "out.txt"]
    assert sorted(os.listdir(out)) == [f".lidc-job-{job.id}.json", "out.txt"]


async def test_each_file_is_synced_before_it_gets_its_name(world, out, monkeypatch):
    a, _ = await pair(world)
    job, synced = await ended(a, text="x"), []
    monkeypatch.setattr(
        Storage, "sync", lambda self, path: synced.append((os.stat(path).st_ino, tree(out).get("out.txt")))
    )
    await a.client().fetch(job, out)
    assert ((out / "out.txt").stat().st_ino, None) in synced
    assert (out.stat().st_ino, b"x") in synced


async def test_get_replaces_another_version_of_a_dataset_and_nothing_else(world, tmp_path, out):
    a = await world.org("a")
    for content in (b"one", b"two"):
        await datasets.put(a.session(), write(tmp_path / "in", {"x": content}), REF)
        await datasets.get(a.session(), REF, out)
        assert tree(out) == {"x": content}
    write(out, {"x": b"edited"})
    with pytest.raises(LidcError, match="--overwrite"):
        await datasets.get(a.session(), REF, out)
    assert tree(out) == {"x": b"edited"}
    await overwritten(a, out)
    assert tree(out) == {"x": b"two"}
