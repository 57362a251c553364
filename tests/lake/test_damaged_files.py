"""Files that were changed or lost in the home's lake: in results, logs, uploads, datasets and backups."""

import os
import tarfile
from pathlib import Path

import pytest

from lidc_agent import LidcError
from lidc_agent.admin import backups, restore
from lidc_agent.client import datasets
from lidc_agent.lake import blobs
from lidc_agent.protocol.data import DataName
from lidc_agent.runner import log_files
from tests.client.test_batches import completed
from tests.home.test_result_cache import caching, run
from tests.lake.scenes import MIB, REF, orgs, run_on, stored, tree
from tests.scenes import backed_up, pair, restored, texts


def blob_with(machine, content):
    [path] = (path for path in (machine.folder.lake / "blobs").iterdir() if path.read_bytes() == content)
    return path


def overwrite(path):
    """Its size and modification time stay."""
    before = path.stat()
    path.chmod(0o600)
    with open(path, "r+b") as file:
        file.write(b"XXXX")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def extend(path):
    path.chmod(0o600)
    path.write_bytes(path.read_bytes() + b"more")


@pytest.mark.parametrize("damage", [overwrite, extend, Path.unlink])
@pytest.mark.parametrize("size", [10, 2 * MIB])
async def test_a_damaged_result_is_made_again_by_the_next_run(world, tmp_path, damage, size):
    a, _ = await caching(world)
    (tmp_path / "in").write_bytes(content := a.host.secret(size))
    params = {"text": "result ", "input": tmp_path / "in"}
    assert [(await run(a, params)).cached for _ in "12"] == [False, True]
    damage(blob_with(a, b"result " + content))
    job = await run(a, params)
    assert (job.cached, (await run(a, params)).cached) == (False, True)
    assert (await a.client().fetch(job, tmp_path / "out"))[0].read_bytes() == b"result " + content


async def test_a_large_result_that_is_untouched_is_not_read_for_a_cache_hit(world, tmp_path, monkeypatch):
    a, _ = await caching(world)
    (tmp_path / "in").write_bytes(a.host.secret(MIB))
    await run(a, params := {"text": "result ", "input": tmp_path / "in"})
    sizes, is_sound = [], blobs.Blobs._is_sound
    monkeypatch.setattr(
        blobs.Blobs, "_is_sound", lambda self, e: sizes.append(e.size_bytes) or is_sound(self, e)
    )
    assert (await run(a, params)).cached and max(sizes, default=0) < MIB


@pytest.mark.parametrize("read_first", [False, True])
async def test_a_damaged_log_is_not_shown_and_is_made_again(world, read_first, monkeypatch):
    monkeypatch.setattr(log_files, "SHORT_LOG_BYTES", 0)  # A short log is not a file.
    a, _ = await caching(world)
    job = await run(a)
    overwrite(blob_with(a, b"started\nended\n"))
    if read_first:
        with pytest.raises(LidcError, match="Run the job again"):
            await anext(a.client().logs(job))
    again = await run(a)
    assert (again.cached, await anext(a.client().logs(again))) == (False, b"started\nended\n")


@pytest.mark.parametrize("reader", ["fetch", "job"])
async def test_whoever_reads_a_damaged_result_is_told_to_run_it_again(world, tmp_path, reader):
    a, _ = await caching(world)
    job = await run(a, {"text": "result"})
    overwrite(blob_with(a, b"result"))
    with pytest.raises(LidcError, match=r"is damaged in the lake of a/main.*Run the job again"):
        if reader == "fetch":
            await a.client().fetch(job, tmp_path / "out")
        else:
            await a.client().submit("work", {"input": f"job:{job.id}/out.txt"})
    assert not (await run(a, {"text": "result"})).cached


async def test_damage_that_leaves_no_trace_in_the_files_times_is_reported_by_its_reader(
    world, tmp_path, monkeypatch
):
    monkeypatch.setattr(blobs.Blobs, "_stamp", lambda self, entry: 0)
    a, _ = await orgs(world, "a", "b")
    overwrite(blob_with(a, await stored(a, MIB)))
    failed = await run_on(a, "b", retries=0)
    assert (failed.state, "uploading it again" in failed.reason) == ("Failed", True)


async def test_a_batch_runs_only_the_sample_whose_result_is_damaged(world, tmp_path):
    a, b = await pair(world)
    (sheet := tmp_path / "samples.csv").write_text("sample,text\none,first\ntwo,second\n")
    await completed(a, sheet)
    overwrite(blob_with(a, b"second"))
    (tmp_path / "out/two/out.txt").unlink()
    assert (await completed(a, sheet)).state == "Completed"
    assert sorted(texts(b)) == ["first", "second", "second"]
    assert tree(tmp_path / "out") == {"one/out.txt": b"first", "two/out.txt": b"second"}


async def test_a_resubmission_mends_its_upload(world, tmp_path):
    a = await world.org("a")
    (tmp_path / "in").write_bytes(b"uploaded")
    await run(a, {"text": "1", "input": tmp_path / "in"})
    overwrite(blob_with(a, b"uploaded"))
    job = await run(a, {"text": "2", "input": tmp_path / "in"}, retries=0)
    assert (await a.client().fetch(job, tmp_path / "out"))[0].read_bytes() == b"2uploaded"


async def test_a_damaged_dataset_keeps_its_name_and_its_owner_is_told_to_put_it_again(world, tmp_path):
    a = await world.org("a")
    overwrite(blob_with(a, await stored(a, 1000)))
    with pytest.raises(LidcError, match="uploading it again"):
        await datasets.get(a.session(), REF, tmp_path / "ref")
    assert len(await datasets.listed(a.session())) == 1


@pytest.mark.parametrize("damage", [overwrite, Path.unlink])
async def test_a_backup_that_lacks_a_file_goes_beside_the_good_one(world, tmp_path, damage):
    a, other = await world.org("a"), DataName("a", "refs/other")
    content = await stored(a, 1000)
    good = (path := backed_up(a)).read_bytes()
    await stored(a, 2000, other)
    damage(blob_with(a, content))
    for _ in range(2):
        made = backups.back_up(a.folder, path)
        assert (made.path.name, made.damaged_datasets, path.read_bytes()) == ("a.tar.new", [REF.short], good)
    await restored(a, made.path)
    assert len(await datasets.get(a.session(), other, tmp_path / "other")) == 1


async def test_a_backup_of_an_emptier_database_goes_beside_the_good_one(world):
    a = await world.org("a")
    await run(a)
    good = (path := backed_up(a)).read_bytes()
    await a.kill()
    a.folder.database_path.unlink()
    restore.stage_empty(a.folder)
    await a.start()
    made = backups.back_up(a.folder, path)
    assert ("it has jobs" in made.kept_because, path.read_bytes()) == (True, good)
    await restored(a, path)
    assert backups.back_up(a.folder, path).path == path


async def test_a_restore_mends_the_lake_and_never_damages_it(world, tmp_path):
    a = await world.org("a")
    content, good = await stored(a, 1000), backed_up(a)
    (bad := tmp_path / "bad.tar").write_bytes(good.read_bytes().replace(content, b"XXXX" + content[4:]))
    await a.kill()
    assert restore.stage_restore(a.folder, bad) == restore.Staged(False, 1, [])
    restore.finish_restore(a.folder, a.host)
    overwrite(blob_with(a, content))
    assert restore.stage_restore(a.folder, bad).damaged_datasets == [REF.short]
    restore.stage_restore(a.folder, good)
    await a.start()
    assert (await datasets.get(a.session(), REF, tmp_path / "ref"))[0].read_bytes() == content


async def test_a_changed_byte_in_a_backups_settings_or_database_is_noticed(world, tmp_path):
    a = await world.org("a")
    await stored(a, 1000)
    whole = backed_up(a).read_bytes()
    for old, new in ((b'listen = "a:1"', b'listen = "a:2"'), (b"agent key", b"agent kez")):
        (tmp_path / "bad.tar").write_bytes(whole.replace(old, new))
        with pytest.raises(LidcError, match="is damaged"):
            restore.stage_restore(a.folder, tmp_path / "bad.tar")


async def test_a_backup_carries_the_history_of_shipped_apps(world):
    a = await world.org("a")
    (path := a.folder.state / "shipped/compress/0123.toml").parent.mkdir(parents=True)
    path.write_text("earlier")
    os.utime(path, (1000, 1000))
    with tarfile.open(backup := backed_up(a)) as tar:
        assert "state/shipped/compress/0123.toml" in tar.getnames()
    await restored(a, backup)
    assert (path.read_text(), path.stat().st_mtime) == ("earlier", 1000)
