"""A background process that sleeps before it writes is waited for, or else the job fails."""

import subprocess
import sys
from pathlib import Path

import pytest

from lidc_agent.backends import job_script
from lidc_agent.backends.endings import exited
from lidc_agent.backends.local import leftovers
from lidc_agent.backends.local.leftovers import Look, Patience, Sleep, Wait
from tests.backends.jobs import make_task, run
from tests.requirements import need_program

PATIENCE = Patience(idle_s=3)


@pytest.fixture(params=["supervisor", "sh", "bash", "busybox sh"])
def job(request, tmp_path, monkeypatch):
    """Runs a script under the local supervisor, or under job.sh in a shell. Returns its ending and its folder."""
    monkeypatch.setattr(leftovers, "PATIENCE", PATIENCE)
    if request.param != "supervisor":
        need_program(request.param.split()[0])

    def run_script(script):
        task = make_task(tmp_path, ["bash", "-c", script.replace("PYTHON", f"{sys.executable} -IS")])
        work = task.workspace.work
        if request.param == "supervisor":
            return run(task), work
        job_script.install(task.workspace)
        words = [*request.param.split(), *job_script.on_host(task.app, task.workspace), *task.app.command]
        command = ["sh", "-c", 'exec "$@" 7>../report', "sh", *words]
        status = subprocess.run(command, cwd=work, start_new_session=True).returncode
        return exited("bash", status, Path(work, "../report").read_text()), work

    return run_script


@pytest.mark.parametrize("sleep", ["time.sleep(8)", "select.select([], [], [], 8)"])
def test_a_helper_that_sleeps_by_itself_finishes(job, sleep):
    code = f'import select, sys, time; text = sys.stdin.read(); {sleep}; open("r.txt", "w").write(text)'
    ended, work = job(f"seq 2 > >(PYTHON -c '{code}')")
    assert (ended.outcome, ended.note, (work / "r.txt").read_text()) == ("succeeded", "", "1\n2\n")


def test_a_helper_that_is_stopped_in_a_long_sleep_fails_the_job(job):
    ended, _ = job("(sleep 2m; echo >f) &")
    assert (ended.outcome, "`wait` for it, or `kill` it" in ended.reason) == ("failed", True)


def test_loops_and_processes_that_are_blocked_for_good_let_the_job_complete(job):
    ended, _ = job("""
        sleep 77 &
        (sleep infinity; :) &
        while :; do sleep .9; done &
        PYTHON -c 'while True: __import__("time").sleep(1)' &
        PYTHON -c 'import select; select.select([], [], [])' &
    """)
    assert (ended.outcome, "was idle" in ended.note) == ("succeeded", True)


@pytest.mark.parametrize(
    ("wakes_at", "ending"),
    [
        ([], (70, "unfinished python")),
        ([5], (70, "unfinished python")),
        (range(0, 600, 2), (11, "idle python")),
        (range(0, 600, 60), (69, "idle python")),
    ],
)
def test_a_sleep_of_unknown_length_is_waited_for_up_to_a_minute(wakes_at, ending):
    wait = Wait(Patience(), 0, 0)
    for now in range(600):
        sleep = Sleep("python", 1, switches=sum(moment <= now for moment in wakes_at))
        if verdict := wait.verdict(Look("python", sleeps=(sleep,)), now):
            break
    assert (now, verdict) == ending


def test_a_leftover_shell_does_not_run_its_next_command_when_its_child_is_stopped(tmp_path):
    task = make_task(tmp_path, ["sh", "-c", "(tail -f /dev/null; echo >ran-on) & exit 1"])
    job_script.install(task.workspace)
    # The worst case: the youngest process is signalled first, and its parent has time to notice.
    slow_kill = (
        '() { for p in $(printf "%s\\n" "${@:2}" | sort -rn); do builtin kill $1 $p; sleep .2; done; }'
    )
    words = ["bash", *job_script.on_host(task.app, task.workspace), *task.app.command]
    command = ["env", f"BASH_FUNC_kill%%={slow_kill}", *words]
    status = subprocess.run(command, cwd=task.workspace.work, start_new_session=True).returncode
    assert (status, (task.workspace.work / "ran-on").exists()) == (1, False)
