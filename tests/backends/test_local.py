import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.local import tree
from lidc_agent.backends.local.backend import LocalBackend, machine_size
from lidc_agent.backends.wrapping import Wrapping
from tests.backends.jobs import SIZE, finish, is_gone, make_task, noted, opened, run, until
from tests.processes import eventually

# Three children that try to get away, and a main program that ends when told to.
FAMILY = """
sh -c 'echo $$ >plain; exec sleep 600' &
(setsid sh -c 'echo $$ >daemon; exec env -i sleep 600' &)
(sh -c 'trap "" TERM; echo $$ >stubborn; exec sleep 600' &)
echo $$ >main
until [ -e release ]; do sleep 0.02; done
"""
MEMBERS = ("plain", "daemon", "stubborn", "main")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's subreaper or /proc")


def test_a_job_runs_in_its_working_folder_and_logs_both_streams(tmp_path):
    task = make_task(tmp_path, ["sh", "-c", "echo out; echo err >&2; cat; echo made >result"])
    starts = []
    ended = run(task, lambda: starts.append(1))
    assert (ended.outcome, ended.exit_code, starts) == ("succeeded", 0, [1])
    assert task.workspace.log.read_text() == "out\nerr\n"
    assert (task.workspace.work / "result").read_text() == "made\n"


def test_stdout_can_be_an_output(tmp_path):
    task = make_task(tmp_path, ["sh", "-c", "echo out; echo err >&2"], 'stdout = "sub/out.txt"')
    run(task)
    assert (task.workspace.work / "sub/out.txt").read_text() == "out\n"
    assert task.workspace.log.read_text() == "err\n"


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [("exit 3", 3, "status 3"), ("exit 127", 127, "status 127"), ("kill 0", 143, "SIGTERM")],
)
def test_a_failing_program_is_failed_with_its_code(tmp_path, script, code, words):
    ended = run(make_task(tmp_path, ["sh", "-c", script]))
    assert (ended.outcome, ended.exit_code) == ("failed", code)
    assert words in ended.reason


@pytest.mark.parametrize("program", ["no-such-program", "/etc/passwd"])
def test_a_program_that_cannot_start_is_lost_and_never_started(tmp_path, program):
    ended = run(make_task(tmp_path, [program]), lambda: pytest.fail("started"))
    assert ended.outcome == "lost"
    assert f"{os.path.basename(program)} could not be started" in ended.reason


def test_the_environment_has_nothing_of_the_agent_but_path(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SECRET", "x")
    site = '[site]\nenv = { DB = "/db", MKL_NUM_THREADS = 1 }'
    task = make_task(tmp_path, ["env"], site, cpu=3)
    run(task)
    env = dict(line.split("=", 1) for line in task.workspace.log.read_text().splitlines())
    assert env["HOME"] == env["TMPDIR"]
    assert not os.path.lexists(os.path.dirname(env["TMPDIR"]))
    assert env["NUMBA_NUM_THREADS"] == "3"
    assert (env["OMP_NUM_THREADS"], env["MKL_NUM_THREADS"], env["DB"]) == ("3", "1", "/db")
    assert env["BLAST_USAGE_REPORT"] == "false"
    others = {name for name in env if env[name] != "3"}
    no_gpus = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
    assert (
        others == {"PATH", "HOME", "TMPDIR", "LANG", "MKL_NUM_THREADS", "BLAST_USAGE_REPORT", "DB"} | no_gpus
    )


@linux_only
def test_a_job_inherits_no_open_files_and_no_ignored_signals(tmp_path):
    task = make_task(tmp_path, ["sh", "-c", "ls /proc/$$/fd; trap; exec grep SigIgn /proc/self/status"])
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run(task)
    finally:
        signal.signal(signal.SIGHUP, before)
    *fds, _, ignored = task.workspace.log.read_text().split()
    assert fds == ["0", "1", "2"]
    assert int(ignored, 16) & 0x7FFFFFFF == 0


@linux_only
@pytest.mark.parametrize("outcome", ["cancelled", "succeeded"])
def test_the_whole_tree_ends_with_the_job(tmp_path, outcome):
    task = make_task(tmp_path, ["sh", "-c", FAMILY])

    async def scenario():
        async with opened() as backend:
            await backend.launch(task)
            family = [await noted(task, name) for name in MEMBERS]
            if outcome == "cancelled":
                await backend.cancel(task.workspace)
            else:
                (task.workspace.work / "release").touch()
            assert (await finish(backend, task)).outcome == outcome
            assert all(map(is_gone, family))

    asyncio.run(scenario())


def test_a_cancelled_program_may_clean_up_first(tmp_path):
    script = "trap 'echo bye; exit 0' TERM; echo $$ >main; while :; do sleep 0.02; done"
    task = make_task(tmp_path, ["sh", "-c", script])

    async def scenario():
        async with opened() as backend:
            await backend.launch(task)
            await noted(task, "main")
            await backend.cancel(task.workspace)
            return await finish(backend, task)

    assert asyncio.run(scenario()).outcome == "cancelled"
    assert "bye" in task.workspace.log.read_text()


def test_cancelling_an_ended_or_unknown_attempt_is_harmless(tmp_path):
    task = make_task(tmp_path, ["true"])
    first = run(task)

    async def scenario():
        async with opened() as backend:
            await backend.cancel(task.workspace)
            await backend.cancel(Workspace(tmp_path / "nowhere"))
            return await finish(backend, task)

    assert asyncio.run(scenario()) == first


def test_the_time_limit_is_named(tmp_path):
    ended = run(make_task(tmp_path, ["sleep", "600"], runtime_s=1))
    assert ended.outcome == "failed"
    assert "time limit of 1s" in ended.reason and "--time" in ended.reason


def test_memory_is_counted_over_the_whole_tree(tmp_path):
    code = "import os, time; os.fork(); os.fork(); data = b'x' * 25_000_000; time.sleep(600)"
    ended = run(make_task(tmp_path, ["{python}", "-c", code], memory_mib=64))
    assert ended.outcome == "failed"
    assert ended.reason == "killed for using more than its 64MiB of memory; ask for more with --mem"


@linux_only
def test_shared_pages_count_once_and_mapped_files_not_at_all(tmp_path):
    code = """
import mmap, os, time
with open("db", "w+b") as file:
    file.truncate(100_000_000)
    db = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
sum(db[at] for at in range(0, len(db), 4096))
data = b"x" * 25_000_000
os.fork(); os.fork(); time.sleep(600)
"""
    ended = run(make_task(tmp_path, ["{python}", "-c", code], memory_mib=64, runtime_s=2))
    assert "time limit" in ended.reason


def test_many_jobs_at_once_each_get_their_own_code_and_leak_nothing(tmp_path):
    tasks = [make_task(tmp_path / str(code), ["sh", "-c", f"exit {code}"]) for code in range(60)]

    async def scenario():
        before = psutil.Process().num_fds()
        async with opened() as backend:
            await asyncio.gather(*map(backend.launch, tasks))
            ended = await asyncio.gather(*(finish(backend, task) for task in tasks))
        assert psutil.Process().num_fds() <= before
        return [each.exit_code for each in ended]

    assert asyncio.run(scenario()) == list(range(60))


def test_started_is_told_while_the_program_runs(tmp_path):
    task = make_task(tmp_path, ["sleep", "600"])

    async def scenario():
        async with opened() as backend:
            starts = []
            await backend.launch(task)
            waiting = asyncio.create_task(backend.wait(task.workspace, lambda: starts.append(1), print))
            await until(lambda: starts)
            assert not waiting.done()
            await backend.cancel(task.workspace)
            await waiting
            assert starts == [1]

    asyncio.run(scenario())


def test_a_launch_that_fails_is_told_by_wait(tmp_path):
    task = make_task(tmp_path, ["true"])
    task.workspace.root.rename(tmp_path / "moved")
    ended = run(task)
    assert ended.outcome == "lost"
    assert "No such file or directory" in ended.reason


def test_a_recorded_id_that_now_belongs_to_another_process_is_left_alone(tmp_path):
    task = make_task(tmp_path, ["true"])
    run(task)
    (task.workspace.root / "exit.json").unlink()
    bystander = psutil.Popen(["sleep", "600"], start_new_session=True)
    try:
        leader = {"pid": bystander.pid, "create_time": bystander.create_time() - 100}
        (task.workspace.root / "leader.json").write_text(json.dumps(leader))
        assert asyncio.run(finish(LocalBackend(SIZE, Wrapping()), task)).outcome == "lost"
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()


def test_the_machine_is_one_node(tmp_path):
    size = machine_size(tmp_path / "not" / "made")
    assert size.cpu and size.memory_mib and size.disk_mib and not size.gpu
    assert LocalBackend(size, Wrapping()).supply().total.size == size
    assert set(LocalBackend(size, Wrapping()).attributes()) == {"Arch", "OpSys"}


def test_a_supervisor_takes_the_next_job_and_passes_nothing_on_from_the_last(tmp_path):
    async def told(backend, number, more=""):
        task = make_task(
            tmp_path / str(number), ["sh", "-c", f"echo $PPID $(nice) $(ls /proc/self/fd); {more}"]
        )
        await backend.launch(task)
        assert (await finish(backend, task)).outcome == "succeeded"
        parent, *inherited = task.workspace.log.read_text().split()
        return parent, inherited

    async def scenario():
        async with opened() as backend:
            runs = [await told(backend, 0)]
            # One that has not yet said that it is free is passed over.
            while len({parent for parent, _ in runs}) == len(runs) < 50:
                runs.append(await told(backend, len(runs)))
            assert len(runs) < 50
            await told(backend, "spoiler", "renice -n 19 -p $PPID >/dev/null")
            return runs + [await told(backend, f"after-{number}") for number in range(5)]

    # The fourth descriptor is that of the listing.
    assert {tuple(inherited) for _, inherited in asyncio.run(scenario())} == {(str(os.nice(0)), *"0123")}


def test_a_shell_is_ended_before_it_can_report_the_end_of_its_child(monkeypatch):
    nested = '[ "$1" = 0 ] && { echo ready; exec sleep 600; }; sh -c "$0" "$0" $(($1 - 1)); :'
    send_signal = psutil.Process.send_signal

    def send_slowly(process, number):
        """As on a crowded machine, where a signal has had all its effects before the next is sent."""
        parent = process.parent()
        send_signal(process, number)
        for affected in {process, parent} & set(family):
            eventually(lambda affected=affected: not tree._is_alive(affected))

    command = ["sh", "-c", nested, nested, "6"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as shell:
        shell.stdout.readline()
        top = psutil.Process(shell.pid)
        family = [top, *top.children(recursive=True)]
        monkeypatch.setattr(psutil.Process, "send_signal", send_slowly)
        tree.end(lambda: list(filter(tree._is_alive, reversed(family))), grace_s=600)
        assert shell.stderr.read() == b""
