"""What every backend must do, each on the real thing."""

import asyncio
import os
import random
import time

import psutil
import pytest

from lidc_agent.backends.slurm import batch
from tests.backends.benches import UNTIL_RELEASED, bench_of_kind, every, logged, only, soak_every_but
from tests.backends.jobs import until

AWKWARD = """a "b" 'c' $(touch x) `d` $HOME $(HOME) $$ \\n ; * é {tmp}\nsecond line """


@pytest.fixture
def bench(request, tmp_path):
    return bench_of_kind(request, tmp_path)


@every
def test_inputs_and_parameters_arrive_unchanged_and_outputs_and_log_come_back(bench, tmp_path):
    (tmp_path / "my génome").write_bytes(bytes(range(256)))
    script = (
        'cat "$1"; printf %s "$2" >text; echo "$DB $OMP_NUM_THREADS $READY" >&2; : >"$TMPDIR/a"; : >"$HOME/b"'
    )
    more = """stdout = "sub/copy"
    params = { input = { type = "file" }, text = {} }
    site = { env = { DB = "$(x) y" }, setup = ["export READY=yes APPTAINERENV_READY=yes"] }"""
    command = ["sh", "-ec", script, "sh", "{input}", "{text}"]
    task = bench.task(command, more, values={"text": (AWKWARD,)}, files={"input": tmp_path / "my génome"})
    ran, work = bench.run(task), task.workspace.work
    assert (ran.exit.outcome, ran.exit.exit_code, ran.starts) == ("succeeded", 0, [1]), (
        ran.exit,
        logged(task),
    )
    assert ((work / "sub/copy").read_bytes(), (work / "text").read_text()) == (bytes(range(256)), AWKWARD)
    assert (logged(task), sorted(path.name for path in work.iterdir())) == ("$(x) y 1 yes\n", ["sub", "text"])


@every
def test_a_failing_program_is_failed_with_its_code_and_its_log(bench):
    task = bench.task("echo first; printf last; exit 3")
    ended = bench.run(task).exit
    assert (ended.outcome, ended.exit_code, logged(task)) == ("failed", 3, "first\nlast")
    assert "status 3" in ended.reason


@every
def test_stdout_and_stderr_are_kept_apart_byte_for_byte(bench, tmp_path):
    content = random.Random(1).randbytes(300_000) + b"\r\n\0no newline"
    (tmp_path / "binary").write_bytes(content)
    more = 'params.input.type = "file"\nsite.setup = ["echo loading"]'
    script = 'echo one >&2; cat "$1" - >/dev/stdout; printf two >/dev/stderr'
    task = bench.task(["sh", "-ec", script, "sh", "{input}"], more, files={"input": tmp_path / "binary"})
    ended = bench.run(task).exit
    assert (ended.outcome, ended.is_log_cut) == ("succeeded", False), ended
    assert (task.workspace.streams / "stdout").read_bytes() == content
    assert (task.workspace.streams / "stderr").read_bytes().removeprefix(b"loading\n") == b"one\ntwo"
    # A pod's log does not keep a carriage return before a newline.
    merged = task.workspace.log.read_bytes().replace(b"\r", b"")
    assert sorted(merged) == sorted(content.replace(b"\r", b"") + b"loading\none\ntwo")


# The shell holds 30 MB in a variable, and then counts until it has used a third of a second.
HUNGRY = """held=$(head -c 30000000 /dev/zero | tr '\\0' x)
until read -r line </proc/$$/stat; set -- $line; [ $((${14} + ${15})) -ge 33 ]; do :; done"""


@soak_every_but("sandbox", "slurm-sandbox", "apptainer", "kubernetes")
def test_peak_memory_and_cpu_time_are_measured(bench):
    ended = bench.run(bench.task(f"{HUNGRY}; exit 3", memory_mib=512)).exit
    assert (ended.exit_code, ended.out_of_memory) == (3, False), ended
    assert 30e6 < ended.used.peak_memory_bytes < 300e6
    assert 0.3 < ended.used.cpu_seconds < 10


@only("sandbox", "slurm-sandbox", "kubernetes", long=["local", "slurm"])
def test_a_job_that_is_stopped_is_measured_too(bench):
    task = bench.task(f"{HUNGRY}; sleep 1; echo fed; sleep 1000", memory_mib=512)

    async def scenario():
        async with bench.following(task) as follower:
            await until(lambda: "fed" in logged(task))
            await follower.backend.cancel(task.workspace)
            return await follower.end

    ended = asyncio.run(scenario())
    assert ended.outcome == "cancelled"
    assert ended.used.peak_memory_bytes > 30e6 and ended.used.cpu_seconds > 0.3


@every
def test_a_missing_program_is_the_clusters_failure(bench):
    ended = bench.run(bench.task(["no-such-program"])).exit
    assert (ended.outcome, "no-such-program" in ended.reason) == ("lost", True), ended


@every
def test_the_log_is_live_and_cancel_leaves_no_process(bench):
    seconds = str(random.randrange(10**6, 10**7))
    task = bench.task(f"(setsid sleep {seconds} &); echo begun; sleep {seconds}; true")

    def sleepers():
        return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", seconds]]

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: logged(task) == "begun\n" and job.starts and len(sleepers()) == 2)
            await job.backend.cancel(task.workspace)
            assert ((await job.end).outcome, sleepers()) == ("cancelled", [])
            await job.backend.cancel(task.workspace)
            await job.backend.forget(task.workspace)

    asyncio.run(scenario())
    assert logged(task).startswith("begun\n")


@every
def test_a_restarted_agent_adopts_the_attempt_and_cannot_withdraw_it(bench):
    task = bench.task(f"echo once >>starts; echo before; {UNTIL_RELEASED}; echo after; exit 7")

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: job.starts and logged(task))
        async with bench.following(task, launch=False) as job:
            await job.backend.cancel(task.workspace, unless_started=True)
            await until(lambda: job.starts)
            (task.workspace.work / "release").touch()
            return await job.end

    assert asyncio.run(scenario()).exit_code == 7
    assert (logged(task), (task.workspace.work / "starts").read_text()) == ("before\nafter\n", "once\n")
    assert bench.run(task, launch=False).exit.exit_code == 7
    assert logged(task) == "before\nafter\n"


@only("local", "slurm", "kubernetes")
def test_the_run_time_comes_from_the_clusters_records(bench):
    task, began = bench.task("sleep 3"), time.time()
    first = bench.run(task).exit.ran_s
    assert 1 <= first <= time.time() - began + 1
    assert bench.run(task, launch=False).exit.ran_s == first


@only("local", "slurm", "kubernetes")
def test_an_attempt_that_was_never_launched_is_lost(bench):
    ran = bench.run(bench.task("true"), launch=False)
    assert (ran.exit.outcome, ran.starts) == ("lost", [])


@every
def test_running_out_of_memory_is_named_with_the_limit(bench):
    ended = bench.run(
        bench.task(["awk", 'BEGIN { s = "x"; for (n = 0; n < 29; n++) s = s s; system("sleep 60") }'])
    ).exit
    assert (ended.outcome, ended.reason) == (
        "failed",
        "killed for using more than its 128MiB of memory; ask for more with --mem",
    )


@only("local", "sandbox", "kubernetes", long=["slurm"])
def test_running_out_of_time_is_named_and_keeps_the_log(bench):
    task = bench.task("echo begun; sleep 600", runtime_s=8)
    ended = bench.run(task).exit
    limit = "1m" if batch.job_id(task.workspace) else "8s"  # Slurm rounds up to whole minutes.
    assert (ended.outcome, f"time limit of {limit}" in ended.reason) == ("failed", True), ended
    assert logged(task).startswith("begun\n")


@only("slurm")
def test_slurms_word_that_the_time_ran_out_is_understood(bench):
    """Slurm takes over a minute to end a job itself, so this one writes Slurm's line, and then dies as it would."""
    line = "slurmstepd: error: *** JOB 1 ON node CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
    task = bench.task(f"echo '{line}' >>../slurm.out; exit 143", runtime_s=8)
    bench.run(task)
    ended = batch.ending(task.workspace, None)
    assert (ended.outcome, "time limit of 8s" in ended.reason) == ("failed", True), ended


@only("local", "slurm", "kubernetes")
def test_the_supply_has_a_node_with_room_and_the_checkup_is_clean(bench):
    async def scenario():
        async with bench.opened() as backend:
            await until(lambda: any(node.free.cpu for node in backend.supply().nodes))
            assert (backend.supply().problem, backend.attributes()["OpSys"]) == (None, "LINUX")
            assert {finding.level for finding in await backend.examine()} == {"ok"}

    asyncio.run(scenario())


@only("sandbox", "apptainer", "kubernetes")
def test_an_isolated_job_sees_its_own_files_and_nothing_else(bench, tmp_path):
    other = bench.task("true")
    (other.workspace.work / "secret-of-another").touch()
    (tmp_path / "input").write_text("mine")
    script = """
    find / -path /proc -prune -o -path /sys -prune -o -path /usr -prune -o -name 'secret-of-*' -print 2>/dev/null
    (echo changed >"$1") 2>/dev/null && echo wrote its input
    grep -v 0000000000000000 /proc/self/status | grep CapEff
    ls /job; cat "$1"
    """
    command = ["sh", "-c", script, "sh", "{input}"]
    task = bench.task(
        command, 'user_code = true\nparams.input.type = "file"', files={"input": tmp_path / "input"}
    )
    assert bench.make().why_not(task.app) is None
    bench.run(task)
    assert [word for word in logged(task).split() if word != "setup.fifo"] == [
        "inputs",
        "tmp",
        "work",
        "mine",
    ]


@only("local", "slurm")
def test_the_users_own_code_is_refused_where_it_could_read_the_keys(bench):
    assert "could read the agent's keys" in bench.make().why_not(bench.task("true", "user_code = true").app)


@only("sandbox", "apptainer")
@pytest.mark.parametrize("network", [False, True])
def test_there_is_no_network_unless_the_app_says_so(bench, network):
    task = bench.task("readlink /proc/self/ns/net", f"network = {str(network).lower()}")
    bench.run(task)
    ours = os.readlink("/proc/thread-self/ns/net")
    assert (logged(task).startswith("net:"), logged(task).strip() == ours) == (True, network)
