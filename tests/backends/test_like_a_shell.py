"""What works in a shell works as a job, on every backend."""

import asyncio
import dataclasses
import gzip
import os
import random
import sys

import psutil
import pytest

from lidc_agent.apps.catalog import shipped
from lidc_agent.apps.definition import read_app
from lidc_agent.backends.local import leftovers
from lidc_agent.lake.steps import at_once
from lidc_agent.runner import workspace as folders
from tests.backends.benches import UNTIL_RELEASED, bench_of_kind, every, logged, only, soak_every_but
from tests.backends.jobs import until

# Background processes are watched by the supervisor, by job.sh on a node, or by job.sh in a container. The first
# test of them runs on every kind of bench. The slow ones run once for each of these three.
each_watcher = soak_every_but("sandbox", "slurm", "apptainer")


@pytest.fixture
def bench(request, tmp_path):
    return bench_of_kind(request, tmp_path)


@pytest.fixture
def patience(monkeypatch):
    def set_patience(**periods_s):
        monkeypatch.setattr(leftovers, "PATIENCE", leftovers.Patience(**periods_s))

    return set_patience


def succeed(bench, task):
    ended = bench.run(task).exit
    assert ended.outcome == "succeeded", (ended, logged(task))
    return ended


def written(task, name):
    return (task.workspace.work / name).read_text()


def running(*command):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == list(command)]


@only("local", "sandbox", "slurm", "slurm-sandbox")
def test_a_process_substitution_finishes_its_file(bench):
    task = bench.task(["bash", "-c", "seq 500000 > >(sort -r | gzip > n.gz)"])
    assert succeed(bench, task).note == ""
    assert len(gzip.decompress((task.workspace.work / "n.gz").read_bytes()).split()) == 500_000


@every
def test_helpers_that_sleep_or_wait_on_a_pipe_finish_and_an_idle_sleep_holds_nothing(bench, patience):
    patience(idle_s=600, holding_s=600)
    seconds = str(random.randrange(10**6, 10**7))
    script = f"""
        (sleep 1; echo slept >slept; echo to the log >&2; echo last) &
        (sleep 1; seq 3) | (sort -r >"$TMPDIR/sorted"; cp "$TMPDIR/sorted" piped) &
        (setsid env -i PATH="$PATH" sh -c 'sleep 2; echo detached >detached' >/dev/null 2>&1 &)
        (sleep {seconds} &) | (cat; echo ended >after-sleep) &
        sleep {seconds} &
        echo first
    """
    task = bench.task(script, 'stdout = "out"')
    assert succeed(bench, task).note == ""
    assert {path.name: path.read_text() for path in task.workspace.work.iterdir()} == {
        "slept": "slept\n",
        "piped": "3\n2\n1\n",
        "detached": "detached\n",
        "after-sleep": "ended\n",
        "out": "first\nlast\n",
    }
    assert (logged(task), running("sleep", seconds)) == ("to the log\n", [])


@soak_every_but("local", "apptainer")
def test_a_helper_that_computes_or_has_set_its_alarm_outlasts_the_patience_for_idle_ones(bench, patience):
    patience(idle_s=2)
    compute = (
        "read s _ </proc/uptime; while read n _ </proc/uptime; [ ${n%.*} -lt $((${s%.*} + 6)) ]; do :; done"
    )
    for helper in (compute, "sleep 6"):
        task = bench.task(f"({helper}; echo done >result) &")
        assert (succeed(bench, task).note, written(task, "result")) == ("", "done\n")


@each_watcher
def test_an_idle_daemon_is_stopped_and_the_user_is_told(bench, patience):
    patience(idle_s=1)
    name = f"watched-{random.randrange(10**9)}"
    task = bench.task(f": >{name}; tail -f {name} &")
    assert (
        succeed(bench, task).note == "a background process (tail) was idle after sh exited, and was stopped"
    )
    assert running("tail", "-f", name) == []


@each_watcher
@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("(echo begun; sleep 600; echo rest) >result &", ""),
        ("(sleep 600; echo rest) &", 'stdout = "out"'),
        ("while :; do echo more >>result; sleep 0.2; done &", ""),
    ],
    ids=["holds a file", "holds stdout", "never stops writing"],
)
def test_a_job_whose_output_is_cut_short_fails(bench, patience, script, more):
    patience(idle_s=2, holding_s=2, working_s=6 if "while" in script else 600)
    ended = bench.run(bench.task(script, more)).exit
    assert (ended.outcome, "did not finish, so the outputs may be incomplete" in ended.reason) == (
        "failed",
        True,
    )


@each_watcher
def test_a_failed_program_keeps_its_status_and_its_helpers_last_words(bench, patience):
    patience(idle_s=600, holding_s=600)
    task = bench.task("(sleep 0.1; echo why >&2) & (sleep 600; :) >result & exit 3")
    assert (bench.run(task).exit.exit_code, logged(task)) == (3, "why\n")


@each_watcher
def test_a_job_can_be_cancelled_while_its_helpers_are_waited_for(bench, patience):
    patience(idle_s=600, holding_s=600)
    wait_for_parent = "while kill -0 $$ 2>/dev/null; do sleep 0.1; done"
    task = bench.task(f"({wait_for_parent}; echo alone; {UNTIL_RELEASED}) &")

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: logged(task))
            await job.backend.cancel(task.workspace)
            return await job.end

    assert asyncio.run(scenario()).outcome == "cancelled"


@only("local", "kubernetes")
def test_a_helper_that_is_stopped_at_the_time_limit_fails_the_job(bench):
    ended = bench.run(bench.task("(sleep 600; echo rest) >result &", runtime_s=8)).exit
    assert (ended.outcome, "time limit of 8s" in ended.reason) == ("failed", True), ended


@every
@pytest.mark.parametrize("more", ["", 'stdout = "out"', 'stdout = "out"\nsite.setup = ["true"]'])
def test_writing_to_the_standard_streams_by_name_loses_nothing(bench, more):
    script = "echo one >&2; echo two >/dev/stderr; echo header; seq 3 | sort -r -o /dev/stdout; echo footer"
    lines = 100_000 if more else 10_000
    task = bench.task(f"{script}; seq {lines} >/dev/stdout", more)
    succeed(bench, task)
    printed = "header\n3\n2\n1\nfooter\n" + "".join(f"{n}\n" for n in range(1, lines + 1))
    if more:
        assert (logged(task), written(task, "out")) == ("one\ntwo\n", printed)
    else:
        # A pod's log has each stream in order, and not the two together.
        assert logged(task).replace("one\n", "").replace("two\n", "") == printed
        assert "one\n" in logged(task) and "two\n" in logged(task)


@only("local", "slurm")
def test_standard_output_that_cannot_be_saved_is_no_success(bench):
    task = bench.task("echo result", 'stdout = "out"')
    (task.workspace.work / "out").symlink_to("/dev/full")
    ended = bench.run(task).exit
    assert (ended.outcome, "could not be saved" in ended.reason) == ("lost", True), ended


@every
def test_the_program_gets_only_the_three_streams_and_no_ignored_signal(bench):
    task = bench.task("ls /proc/$$/fd; grep SigIgn /proc/self/status; true", 'stdout = "out"')
    succeed(bench, task)
    *fds, _, ignored = written(task, "out").split()
    assert (fds, int(ignored, 16) & 0x7FFFFFFF) == (["0", "1", "2"], 0)


@every
def test_links_are_read_as_the_job_saw_them(bench, tmp_path):
    (tmp_path / "genome.fa").write_text("ACGT")
    script = (
        'ln -s "$1" ref.fa; echo index >ref.fa.fai; ln -s "$PWD/ref.fa.fai" latest; ln -s /etc/passwd users'
    )
    more = 'params.input.type = "file"'
    task = bench.task(["sh", "-ec", script, "sh", "{input}"], more, files={"input": tmp_path / "genome.fa"})
    ending = at_once(folders.describe(task.workspace, ["*"], succeed(bench, task)))
    assert [(entry.path, entry.size_bytes) for entry in ending.outputs.entries] == [
        ("latest", 6),
        ("ref.fa.fai", 6),
    ]
    assert ending.note == (
        "left out of the outputs: ref.fa (a link to an input), users (a link out of the working folder)"
    )


@only("local", "sandbox", "slurm")
def test_the_temporary_folder_has_room_for_a_socket_however_long_the_workspace_is(bench):
    bench.folder /= "a-long-org-name-" * 8
    code = """
import multiprocessing, os, sys
with multiprocessing.Manager() as manager:
    assert manager.list([1])[0] == 1
assert sys.argv[1] == os.environ["TMPDIR"] and not os.path.islink(sys.argv[1])
open(sys.argv[1] + "/kept", "w")
print(sys.argv[1])
"""
    task = bench.task(["{python}", "-c", code, "{tmp}"])
    succeed(bench, task)
    assert ((task.workspace.tmp / "kept").exists(), os.path.lexists(logged(task).strip())) == (True, False)


def script_task(bench, tmp_path, app, text):
    [path] = [path for path in shipped() if path.stem == app]
    (tmp_path / "my script").write_bytes(text.encode())
    (tmp_path / "an input").touch()
    more = 'params = { script.type = "file", input.type = "files" }'
    task = bench.task("true", more, files={"script": tmp_path / "my script", "input": tmp_path / "an input"})
    return dataclasses.replace(task, app=dataclasses.replace(task.app, command=read_app(path).command))


@every
@pytest.mark.parametrize("app", ["script", "container"])
def test_a_script_is_run_by_the_program_on_its_first_line(bench, tmp_path, app):
    awk = "/bin/awk" if bench.image else "/usr/bin/awk"
    task = script_task(
        bench, tmp_path, app, f'#! {awk}  -f \nBEGIN {{ print ARGC, ARGV[1] ~ "an input$" }}\n'
    )
    succeed(bench, task)
    assert logged(task) == "2 1\n"


@only("sandbox")
@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("#!/bin/bash\nfor k in {11..15..2}; do echo $k; done", 0, "11\n13\n15\n"),
        ("#!/usr/bin/env bash\necho {1..2} ${1##*/}", 0, "1 2 an input\n"),
        ("\ufeff#!/bin/bash\necho {1..2}", 0, "1 2\n"),
        ("#!/bin/bash -e\nfalse\necho went on", 1, ""),
        ("echo $# ${0##*/}", 0, "1 my script\n"),
        ("#!\necho plain", 0, "plain\n"),
        ("#!/home/ada/bin/python\n", 127, "try #!/usr/bin/env python\n"),
        ("#!/bin/bash\r\necho\r\n", 126, "Windows line endings; convert it with dos2unix\n"),
    ],
)
def test_the_first_line_of_a_script_is_read_as_the_kernel_reads_it(bench, tmp_path, text, status, words):
    task = script_task(bench, tmp_path, "script", text)
    assert bench.run(task).exit.exit_code == status
    assert logged(task).endswith(words)


@only("local", "sandbox")
@pytest.mark.skipif(sys.platform != "linux", reason="needs vfork")
def test_memory_counts_once_while_a_large_process_spawns_a_child(bench):
    # The child cannot exec until the FIFO has a writer, so it shares its parent's memory for a second.
    code = """
import os, subprocess
data = b"x" * 150_000_000
os.mkfifo("gate")
subprocess.Popen("sleep 1; : >gate", shell=True)
os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)])
for _ in range(500):
    subprocess.run("true")
"""
    succeed(bench, bench.task(["{python}", "-c", code], memory_mib=220))
