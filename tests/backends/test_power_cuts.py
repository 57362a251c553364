"""What a backend's records say after the worst power cut. A start must stay a start, and a success have its results."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from lidc_agent.backends import endings
from lidc_agent.backends.kubernetes import records as pod_records
from lidc_agent.backends.local import records, supervisor
from lidc_agent.backends.local.backend import _spec
from lidc_agent.backends.slurm import batch
from lidc_agent.backends.slurm.limits import Route, Target
from lidc_agent.backends.wrapping import Wrapping
from simulator.durability import Durability
from tests.backends.jobs import make_task

PROGRAM = ["sh", "-c", "mkdir -p a/b; echo written >a/b/out; echo printed"]


class WorstLuck:
    """Whatever was not synced is lost."""

    def random(self):
        return 0

    def choice(self, options):
        return options[-1]


def assert_results_are_whole(workspace):
    assert (workspace.work / "a/b/out").read_text() == "written\n"
    assert (workspace.streams / "stdout").read_text() == "printed\n"


@pytest.fixture
def task(tmp_path):
    return make_task(tmp_path, PROGRAM)


@pytest.fixture
def with_sync(tmp_path, monkeypatch):
    """Puts shell lines in the place of the program `sync`."""

    def install(lines):
        (folder := tmp_path / "bin").mkdir()
        (folder / "sync").write_text(f"#!/bin/sh\n{lines}\n")
        (folder / "sync").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    return install


@pytest.fixture
def synced_while(with_sync, tmp_path):
    """Returns a function that lists what `sync` was given while a shell condition held."""
    (log := tmp_path / "synced").touch()

    def watch(condition):
        with_sync(f'if {condition}; then realpath "$@" >>{log}; fi')
        return lambda: log.read_text().splitlines()

    return watch


def prepare_for_slurm(task):
    """Returns a function that runs the batch script as slurmd would."""
    script = batch.prepare(task, Target(), Route((), None), Wrapping())[-1]
    return lambda: subprocess.run(["bash", script], cwd=task.workspace.root, check=True)


def test_a_local_success_outlasts_a_power_cut_with_its_results(task, monkeypatch):
    space, spec = task.workspace, _spec(task, Wrapping(), {})
    files = Durability(space.root, WorstLuck())

    def fsync(descriptor):
        # Once the record is in place, the kernel may write it out before anything else.
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path == space.root or not os.path.exists(records.ENDING):
            files.flush(path)

    monkeypatch.chdir(space.root)
    monkeypatch.setattr(os, "fsync", fsync)
    with space.log.open("wb") as log, closing(supervisor._open_relays(spec, log.fileno())) as relays:
        subprocess.run(PROGRAM, cwd=space.work, stdout=relays.stdout.writer, check=True)
        relays.copy()
    supervisor._record(records.Ending("exited"), spec)
    files.cut_power()
    assert records.read(records.ENDING, records.Ending) == records.Ending("exited")
    assert_results_are_whole(space)


def test_a_slurm_job_syncs_its_results_before_it_records_success(task, synced_while):
    space, run = task.workspace, prepare_for_slurm(task)
    synced = synced_while("[ -s streams/stdout ] && [ ! -e exit ]")
    files = Durability(space.root, WorstLuck())
    run()
    assert batch.ending(space, None).outcome == "succeeded"
    for path in synced():
        files.flush(path)
    files.cut_power()
    assert_results_are_whole(space)


def test_a_slurm_job_syncs_its_claim_before_it_starts(task, synced_while):
    run, synced = prepare_for_slurm(task), synced_while("[ -L claim ] && [ ! -e work/a ]")
    run()
    assert synced() == [str(task.workspace.root)]


def test_a_pod_syncs_its_start_record_before_it_starts(tmp_path, synced_while):
    (folder := tmp_path / "records").mkdir()
    synced = synced_while(f"[ -e {folder}/start ]")
    command = pod_records.RECORD_START.replace(f"{pod_records.INSIDE}", str(folder))
    assert [subprocess.run(["sh", "-c", command]).returncode == 0 for _ in range(2)] == [True, False]
    assert synced() == [str(folder)]


def end_on_slurm(task):
    prepare_for_slurm(task)()
    return batch.ending(task.workspace, None)


def end_in_a_pod(task):
    (folder := pod_records.folder(task.workspace)).mkdir()
    script = f"exec 7>message; {pod_records.RECORD_START}\n{pod_records.exit_trap('message')}"
    subprocess.run(["sh", "-c", script.replace(f"{pod_records.INSIDE}", ".")], cwd=folder, check=True)
    by_status = endings.exited("sh", 0, (folder / "message").read_text())
    assert pod_records.ending(task.workspace, "sh").reason == by_status.reason
    return by_status


@pytest.mark.parametrize("end", [end_on_slurm, end_in_a_pod])
@pytest.mark.parametrize("cause", ["Disk quota exceeded", "Input/output error", "No space left on device"])
def test_a_job_whose_results_do_not_reach_the_disk_is_no_success(task, with_sync, end, cause):
    with_sync(f"""echo "sync: error syncing 'work': {cause}" >&2; exit 1""")
    ended = end(task)
    assert ended.outcome == "lost"
    assert f"what sh wrote could not be saved: {cause};" in ended.reason


@pytest.mark.parametrize("end", [end_on_slurm, end_in_a_pod])
@pytest.mark.parametrize("cause", ["Invalid argument", "Permission denied"])
def test_a_job_succeeds_though_something_cannot_be_synced_at_all(task, with_sync, end, cause):
    with_sync(f"""echo "sync: error syncing 'work': {cause}" >&2; exit 1""")
    assert end(task).outcome == "succeeded"
