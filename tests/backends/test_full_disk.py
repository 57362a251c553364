"""Jobs on a small real file system that is completely full."""

import asyncio
import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from lidc_agent.backends.local import records, supervisor
from tests.backends.benches import UNTIL_RELEASED, local_bench, slurm_bench
from tests.backends.jobs import until
from tests.lab.clusters import Slurm
from tests.lab.namespaces import Lab, sh
from tests.requirements import missing, need_program

_CLONE_NEWNS = 0x20000


@pytest.fixture(params=["local", "slurm"])
def on_small_disk(request, tmp_path):
    """Calls a function with a bench, in a thread that has mounts of its own. Slurm must start in it too."""
    need_program("mount")

    def call(function):
        if ctypes.CDLL(None).unshare(_CLONE_NEWNS) != 0:
            missing("the right to make a mount namespace")
        sh("mount", "--make-rprivate", "/")
        sh("mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=200", "none", tmp_path)
        if request.param == "local":
            return function(local_bench(tmp_path))
        with Lab() as lab, lab.inside(), pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", Slurm(lab).env["SLURM_CONF"])
            return function(slurm_bench(tmp_path))

    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *arguments: thread.submit(
            call, lambda bench: function(bench, *arguments)
        ).result()


def fill(bench):
    """Leaves neither a block nor an inode."""
    with suppress(OSError), open(bench.folder / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    with suppress(OSError):
        for number in range(1000):
            (bench.folder / f"filler-{number}").touch()


def run_on_full_disk(bench, script, more="", cancel=False):
    """The disk fills while the job runs, and a restarted agent follows it to its end."""
    task = bench.task(f": >begun; {UNTIL_RELEASED}; {script}", more)
    work = task.workspace.work

    async def scenario():
        async with bench.following(task):
            await until((work / "begun").exists)
            fill(bench)
        async with bench.following(task, launch=False) as follower:
            if cancel:
                await follower.backend.cancel(task.workspace)
            else:
                (work / "begun").rename(work / "release")
            return await follower.end

    return asyncio.run(scenario())


def test_a_job_that_fails_on_a_full_disk_has_its_status_recorded(on_small_disk):
    ended = on_small_disk(run_on_full_disk, "cat /dev/zero >big || exit 3")
    assert (ended.outcome, ended.exit_code) == ("failed", 3), ended


def test_a_job_whose_log_cannot_be_written_succeeds_with_a_note(on_small_disk):
    ended = on_small_disk(run_on_full_disk, "seq 100000")
    assert (ended.outcome, "log is missing" in ended.note) == ("succeeded", True), ended


def test_a_job_whose_stdout_output_is_cut_does_not_succeed(on_small_disk):
    ended = on_small_disk(run_on_full_disk, "seq 100000; true", 'stdout = "out"')
    assert (ended.outcome, "could not be saved" in ended.reason) == ("lost", True), ended


def test_cancel_works_on_a_full_disk(on_small_disk):
    assert on_small_disk(partial(run_on_full_disk, cancel=True), "true").outcome == "cancelled"


def test_a_launch_on_a_full_disk_costs_no_retry(on_small_disk):
    def launch(bench):
        task = bench.task("true")
        fill(bench)
        return bench.run(task).exit

    ended = on_small_disk(launch)
    assert (ended.outcome, "No space left" in ended.reason) == ("withdrawn", True), ended


def test_every_folder_on_the_way_to_an_output_is_synced(tmp_path, monkeypatch):
    (tmp_path / "d/e").mkdir(parents=True)
    (tmp_path / "d/e/f").touch()
    synced = []
    monkeypatch.setattr(records, "sync", lambda path: synced.append(os.path.relpath(path, tmp_path)))
    supervisor._sync_results(str(tmp_path))
    assert sorted(synced) == [".", "d", "d/e", "d/e/f"]
