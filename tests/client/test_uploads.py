import asyncio
import os
import shutil

import pytest

from lidc_agent import LidcError
from lidc_agent.apps.catalog import shipped
from lidc_agent.client import datasets
from lidc_agent.client.jobs import queries
from simulator.backend import APP
from simulator.world import until
from tests.lake.scenes import MIB, REF, blobs, mibs, traffic, tree, write
from tests.scenes import invited, pair


async def with_folder_app(world):
    a, b = await pair(world)
    (b.folder.apps / "work.toml").write_text(
        APP.replace('"files"', '"dir"') + 'more = { type = "file", optional = true }'
    )
    await asyncio.sleep(3)
    return a, b


def seen_times(machine):
    """Grows by the inputs' modification times whenever a job starts."""
    seen = []

    def note(task):
        inputs = sorted(task.workspace.inputs.rglob("*"))
        seen.append({path.name: path.stat().st_mtime if path.is_file() else None for path in inputs})

    machine.backend.on_start = note
    return seen


async def test_a_job_sees_its_inputs_times_and_empty_folders_also_after_a_touch(world, tmp_path):
    a, b = await with_folder_app(world)
    data, seen = (
        write(tmp_path / "data", {"x.bam": a.host.secret(MIB), "x.bai": b"i", "same": b"i"}),
        seen_times(b),
    )
    (data / "empty").mkdir()
    for index_time in (1000, 3000):
        for name, time in (("x.bam", 2000), ("x.bai", index_time), ("same", 5)):
            os.utime(data / name, (time, time))
        moved = traffic(world)
        await a.client().wait(await a.client().submit("work", {"input": data}))
        assert seen[-1] == {
            "input": None,
            "data": None,
            "empty": None,
            "x.bam": 2000,
            "x.bai": index_time,
            "same": 5,
        }
    assert set(mibs(moved)) == {("b", "a")}  # Only the result crossed, the second time.


async def test_a_second_command_sends_only_the_files_that_changed(world, tmp_path, monkeypatch):
    a, b = await pair(world)
    monkeypatch.setattr(b.backend, "why_not", lambda app: None)
    shutil.copy(next(path for path in shipped() if path.stem == "command"), b.folder.apps)
    await b.allow("a", '[accept]\napps = ["command"]')
    await asyncio.sleep(3)
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"data/big": a.host.secret(3 * MIB)})
    for sent_mib in (4, 1):
        write(tmp_path, {"data/changing": a.host.secret(MIB)})
        moved, client = traffic(world), a.client()
        assert (await client.wait(await client.exec(["true"], inputs=["data"]))).state == "Completed"
        assert (round(moved["a", "a"] / MIB), mibs(moved)) == (sent_mib, {("a", "b"): sent_mib})


async def test_a_dataset_comes_back_with_its_times_and_empty_folders_and_a_touch_makes_no_version(
    world, tmp_path
):
    a = await world.org("a")
    data = write(tmp_path / "data", {"sub/x": b"x"})
    (data / "sub/empty/inner").mkdir(parents=True)
    for time in (1000, 2000):
        os.utime(data / "sub/x", (time, time))
        assert (await datasets.put(a.session(), data, REF)).version == 1
        await datasets.get(a.session(), REF, tmp_path / "copy")
        assert (tmp_path / "copy/sub/x").stat().st_mtime == time
    assert (tmp_path / "copy/sub/empty/inner").is_dir()


async def test_a_file_that_grows_while_it_is_sent_is_refused_by_name(world, tmp_path):
    a, _ = await pair(world)
    bob, reads = await invited(world, a, "user", "bob"), tmp_path / "reads.fq"
    reads.write_bytes(a.host.secret(8 * MIB))
    world.wires.bytes_per_s = lambda sender, receiver: MIB if sender == "bob" else 1e9
    moved, submitting = traffic(world), asyncio.create_task(bob.client().submit("work", {"input": reads}))
    await until(lambda: moved["bob", "a"])
    with open(reads, "ab") as file:
        file.write(b"more")
    with pytest.raises(LidcError, match=r"reads\.fq changed while it was read or sent"):
        await submitting
    assert await queries.all_jobs(bob.session()) == []


async def test_nothing_is_uploaded_for_a_job_whose_folder_holds_a_secret(world, tmp_path):
    a, _ = await with_folder_app(world)
    write(tmp_path, {"data/.env": b"TOKEN=1", "data/reads": b"reads", "more": b"x" * 100})
    params = {"more": tmp_path / "more", "input": tmp_path / "data"}
    with pytest.raises(LidcError, match=r"--exclude \.env"):
        await a.client().submit("work", params)
    assert blobs(a) == []
    await a.client().fetch(
        await a.client().wait(await a.client().submit("work", params, exclude=".env")), tmp_path / "out"
    )
    assert tree(tmp_path / "out") == {"out.txt": b"reads"}


async def test_a_path_through_a_link_means_what_it_means_to_the_shell(world, tmp_path):
    a, _ = await pair(world)
    write(tmp_path, {"ref.txt": b"wrong", "far/ref.txt": b"right", "far/run/x": b""})
    (tmp_path / "run").symlink_to("far/run")
    job = await a.client().wait(await a.client().submit("work", {"input": tmp_path / "run/../ref.txt"}))
    assert [path.read_bytes() for path in await a.client().fetch(job, tmp_path / "out")] == [b"right"]


@pytest.mark.parametrize("counts", [(2001, 0), (2000, 1)])
async def test_too_many_files_are_refused_before_any_is_uploaded(world, tmp_path, counts):
    a, b = await pair(world)
    (b.folder.apps / "work.toml").write_text(APP + 'more = { type = "files", optional = true }')
    await asyncio.sleep(3)
    write(tmp_path / "in", {str(n): b"%d" % n for n in range(2001)})
    paths = sorted((tmp_path / "in").iterdir())
    with pytest.raises(LidcError, match=r"may name 2,000 files, and .* 2,001"):
        await a.client().submit("work", {"input": paths[: counts[0]], "more": paths[counts[0] :]})
    assert tree(a.folder.lake / "blobs") == {}
