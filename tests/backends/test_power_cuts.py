"""What a backend's records say after the worst power cut. A start must stay a start, and a success have its results."""

import os
import shlex
import subprocess
from contextlib import closing

import pytest

from lidc_agent.backends import endings
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.kubernetes import records as pod_records
from lidc_agent.backends.kubernetes import streams
from lidc_agent.backends.local import records, supervisor
from lidc_agent.backends.local.backend import _spec
from lidc_agent.backends.slurm import batch
from lidc_agent.backends.slurm.limits import Route, Target
from lidc_agent.backends.wrapping import Wrapping
from simulator.durability import Durability
from tests.backends.jobs import make_task
from tests.power import WorstLuck, opened_path
from tests.requirements import need_program

PROGRAM = ["sh", "-c", "mkdir -p a/b; echo written >a/b/out; echo printed"]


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
        with_sync(f'if {condition}; then echo "$@" >>{log}; fi')
        return lambda: log.read_text().splitlines()

    return watch


def prepare_for_slurm(task):
    """Returns a function that runs the batch script as slurmd would. A job ends all that is left in its group."""
    script = batch.prepare(task, Target(), Route((), None), Wrapping())[-1]
    return lambda: subprocess.run(["bash", script], cwd=task.workspace.root, start_new_session=True)


def test_a_local_success_outlasts_a_power_cut_with_its_results(task, monkeypatch):
    space, spec = task.workspace, _spec(task, Wrapping(), {})
    files = Durability(space.root, WorstLuck())

    def fsync(descriptor):
        # Once the record is in place, the kernel may write it out before anything else.
        path = opened_path(descriptor)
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
    assert (space.work / "a/b/out").read_text() == "written\n"
    assert (space.streams / "stdout").read_text() == "printed\n"


def test_a_slurm_job_syncs_its_claim_before_it_starts(task, synced_while):
    run, synced = prepare_for_slurm(task), synced_while("[ -L claim ] && [ ! -e work/a ]")
    run()
    assert synced() == ["."]


def test_a_pod_syncs_its_start_record_before_it_starts(tmp_path, synced_while):
    (folder := tmp_path / "records").mkdir()
    synced = synced_while(f"[ -e {folder}/start ]")
    command = pod_records.RECORD_START.replace(f"{pod_records.INSIDE}", str(folder))
    assert [subprocess.run(["sh", "-c", command]).returncode == 0 for _ in range(2)] == [True, False]
    assert synced() == [str(folder)]


@pytest.mark.parametrize(
    ("forbid", "record"), [(batch.forestall, "claim"), (pod_records.forbid_start, "records/start")]
)
def test_the_agent_syncs_the_record_with_which_it_forbids_a_start(task, forbid, record, monkeypatch):
    pod_records.folder(task.workspace).mkdir()
    path, synced = task.workspace.root / record, []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((opened_path(fd), os.path.lexists(path))))
    assert forbid(task.workspace)
    assert (path.parent, True) in synced


def end_on_slurm(task):
    prepare_for_slurm(task)()
    return batch.ending(task.workspace, None)


def end_in_a_pod(task, shell=("sh",)):
    """Runs the pod's shell lines here, with the workspace in the place of its mounts."""
    space = task.workspace
    space.create_streams()
    pod_records.folder(space).mkdir()
    program = f"(cd work && {shlex.join(PROGRAM)}) >streams/stdout"
    script = f"exec 7>message; trap : TERM; {pod_records.RECORD_START}; {program}\n{pod_records.exit_trap('message')}"
    for inside, here in {
        INSIDE.work: "work",
        streams.INSIDE: "streams",
        pod_records.INSIDE: "records",
    }.items():
        script = script.replace(str(inside), here)
    status = subprocess.run([*shell, "-c", script], cwd=space.root, start_new_session=True).returncode
    by_status = endings.exited("sh", status, (space.root / "message").read_text())
    assert pod_records.ending(space, "sh").reason == by_status.reason
    return by_status


each_way_to_end = pytest.mark.parametrize("end", [end_on_slurm, end_in_a_pod])


@each_way_to_end
def test_a_job_syncs_its_results_before_it_records_success(task, synced_while, end):
    synced = synced_while("[ -s streams/stdout ] && [ ! -e exit ] && [ ! -e records/exit ]")
    assert end(task).outcome == "succeeded"
    assert synced() == ["-f work", "--version", "work/a/b/out streams/stdout"]


def failing_for(name, cause):
    """Like GNU's `sync` on a file system that cannot write that file."""
    complaint = f"sync: error syncing '{name}': {cause}"
    return f'case " $* " in *" -f "* | *" {name} "*) echo "{complaint}" >&2; exit 1 ;; esac'


@each_way_to_end
@pytest.mark.parametrize(
    ("name", "cause"), [("work/a/b/out", "Disk quota exceeded"), ("streams/stdout", "Stale file handle")]
)
def test_a_job_whose_results_do_not_reach_the_disk_is_no_success(task, with_sync, end, name, cause):
    with_sync(failing_for(name, cause))
    ended = end(task)
    assert ended.outcome == "lost"
    assert f"what sh wrote could not be saved: {cause};" in ended.reason


@each_way_to_end
@pytest.mark.parametrize(
    ("linux", "maker", "looks_at_each_file"),
    [
        ("6.1.0", "BusyBox", True),
        ("4.18.0-553.el8", "GNU", True),
        ("5.4.0", "GNU", True),
        ("5.14.0", "GNU", False),
    ],
)
def test_each_file_is_synced_if_the_sync_of_a_file_system_could_hide_a_refusal(
    task, with_sync, tmp_path, end, linux, maker, looks_at_each_file
):
    refusal = failing_for("work/a/b/out", "Input/output error")
    with_sync(f"case $1 in -f) ;; --version) echo {maker} ;; *) {refusal} ;; esac")
    (tmp_path / "bin/uname").write_text(f"#!/bin/sh\necho {linux}\n")
    (tmp_path / "bin/uname").chmod(0o755)
    assert ("could not be saved: Input/output error;" in end(task).reason) == looks_at_each_file


@each_way_to_end
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("work/a/b/out", "Invalid argument"),
        ("work/a/b/out", "Permission denied"),
        ("work/a/b/out", "Not supported"),
        ("work/a/b/out", "File name too long"),
        ("streams/stderr", "Input/output error"),
        ("/another/job", "Disk quota exceeded"),
    ],
)
def test_a_failed_sync_that_harms_no_result_leaves_the_success(task, with_sync, end, name, cause):
    with_sync(failing_for(name, cause))
    assert end(task).outcome == "succeeded"


@each_way_to_end
def test_a_warning_of_the_loader_is_no_refusal(task, with_sync, end):
    with_sync("echo 'ERROR: ld.so: object x.so cannot be preloaded: ignored.' >&2")
    assert end(task).outcome == "succeeded"


def test_a_pod_that_is_stopped_while_it_syncs_is_no_success(task, with_sync):
    with_sync('[ "$1" != -f ] || kill -TERM 0')
    assert end_in_a_pod(task).outcome == "lost"


def test_a_pod_whose_shell_is_busybox_succeeds(task):
    assert end_in_a_pod(task, (need_program("busybox"), "sh")).outcome == "succeeded"


def lacking(program):
    """A shell to which the program seems to be missing."""
    hide = f'command() {{ [ "$2" != {program} ] && builtin command "$@"; }}; {program}() {{ return 127; }}; eval "$2"'
    return "bash", "-c", hide, "bash"


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        ("sync: error syncing 'work': No space left on device", "lost"),
        ("sync: invalid option -- 'f'\nTry 'sync --help' for more information.", "succeeded"),
    ],
)
def test_a_pod_without_find_goes_by_the_sync_of_the_file_system(task, with_sync, said, outcome):
    with_sync(f'[ "$1" != -f ] || {{ echo "{said}" >&2; exit 1; }}')
    assert end_in_a_pod(task, lacking("find")).outcome == outcome


@pytest.mark.parametrize(("missing", "has_flushed"), [("find", True), ("sync", False)])
def test_a_pod_says_whether_it_could_flush(task, missing, has_flushed):
    assert end_in_a_pod(task, lacking(missing)).outcome == "succeeded"
    assert pod_records.has_flushed(task.workspace) == has_flushed
