"""What a job can and cannot reach under bubblewrap and Landlock, and what a Slurm node without them does."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from dataclasses import replace

import pytest

from lidc_agent.backends.isolation import Isolation
from lidc_agent.backends.options import SlurmOptions
from lidc_agent.backends.slurm.backend import SlurmBackend
from lidc_agent.backends.slurm.unfit_nodes import FIRST_REST_S, UnfitNodes
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.protocol.resources import UNLIMITED
from tests.backends.benches import Bench, bench_of_kind, logged, on_slurm, only
from tests.isolation import break_bubblewrap, isolation_by, without

confined = only("sandbox", "landlock")
CONNECT = """
import socket, sys
for family, kind, address in eval(sys.argv[1]):
    try:
        with socket.socket(family, kind) as end:
            end.connect(address)
            end.send(b"x")
        print("reached", address)
    except OSError:
        pass
"""


@pytest.fixture
def bench(request, tmp_path):
    return bench_of_kind(request, tmp_path)


def write(path, text="secret", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def printed(bench, command, more=""):
    task = bench.task(command, more)
    ended = bench.run(task).exit
    assert ended.outcome == "succeeded", (ended, logged(task))
    return logged(task)


def readable(bench, paths, more=""):
    script = 'for path; do if cat "$path" >/dev/null 2>&1; then echo "$path"; fi; done'
    return printed(bench, ["sh", "-c", script, "sh", *map(str, paths)], more).splitlines()


@only("sandbox", "landlock", "slurm-sandbox", "slurm-landlock")
def test_a_job_reads_nothing_of_the_agent_and_writes_only_in_its_own_folders(bench, tmp_path):
    other_job = write(bench.task("true").workspace.work / "result")
    paths = [write(bench.folder / "keys/root.key"), other_job, f"/proc/{os.getpid()}/environ", "/etc/shadow"]
    assert readable(bench, [*paths, "/etc/passwd"]) == ["/etc/passwd"]
    printed(bench, f'touch {tmp_path}/escaped ../escaped; touch mine "$TMPDIR/mine"')
    assert list(tmp_path.rglob("escaped")) == []


@only("sandbox")
def test_the_kernels_settings_are_read_only_even_for_the_job_of_an_agent_that_is_root(bench):
    script = "cd /proc/sys/kernel; test -r core_pattern && test ! -w core_pattern && echo read-only"
    assert printed(bench, script) == "read-only\n"


@confined
def test_a_job_reaches_no_socket_of_the_machine(bench, tmp_path):
    kinds = [
        (socket.AF_UNIX, socket.SOCK_STREAM, str(tmp_path / "s")),
        (socket.AF_UNIX, socket.SOCK_STREAM, f"\0lidc-test-{os.getpid()}"),
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
    ]
    listeners = [socket.socket(family, kind) for family, kind, _ in kinds]
    for listener, (_, kind, address) in zip(listeners, kinds, strict=True):
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen()
    targets = [(int(end.family), int(end.type), end.getsockname()) for end in listeners]
    printed(bench, ["{python}", "-c", CONNECT, repr(targets)])
    for listener in listeners:
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept() if listener.type == socket.SOCK_STREAM else listener.recv(1)
    reached = printed(bench, ["{python}", "-c", CONNECT, repr([targets[0], *targets[2:]])], "network = true")
    assert (reached.count("127.0.0.1"), str(tmp_path) in reached) == (2, False)
    for listener in listeners:
        listener.close()


def test_on_a_kernel_with_no_rule_for_unix_sockets_a_job_cannot_create_one(tmp_path):
    isolation_by("landlock")
    script = f"""
import os, socket
from lidc_agent.backends.local import landlock
landlock.filter_calls(abi=1, network=False)
socket.socketpair()
for call in (lambda: socket.socket(socket.AF_UNIX), socket.socket, lambda: os.truncate({str(tmp_path)!r}, 0)):
    try:
        call()
    except PermissionError:
        print("refused")
"""
    done = subprocess.run([*without(), sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * 3, done.stderr


@only("slurm-landlock")
def test_a_node_that_falls_back_to_landlock_copies_the_linked_inputs(bench, tmp_path):
    task = bench.task("true")
    os.link(blob := write(tmp_path / "blob"), task.workspace.inputs / "file")
    assert bench.run(task).exit.outcome == "succeeded"
    assert ((task.workspace.inputs / "file").read_text(), blob.stat().st_nlink) == ("secret", 1)


@confined
def test_programs_on_the_path_work_without_showing_the_home_folder(bench, tmp_path, monkeypatch):
    home = tmp_path / "real home"
    (tmp_path / "home").symlink_to(home)
    conda, venv = home / "conda/envs/tools", home / "project/venv"
    write(conda / "conda-meta/history")
    write(conda / "opt/table", "from conda\n")
    write(conda / "bin/aligner", '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../opt/table"', 0o755)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    write(next(venv.glob("lib/*/site-packages")) / "counter.py", "print('from a venv')")
    python = tmp_path / "home/project/venv/bin/python"
    write(home / "bin/count", f"#!{python}\nimport counter", 0o755)
    (home / "bin/align").symlink_to("../conda/envs/tools/bin/aligner")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{tmp_path}/home/bin:{home}:{home}/.local/bin:/usr/bin:/bin")
    assert printed(bench, ["align"]) == "from conda\n"
    assert printed(bench, "count; align") == "from a venv\nfrom conda\n"
    write(home / ".local/bin/other", "", 0o755)
    private = [".ssh/id", "notes", "project/data", ".local/share/keyring", "share/data"]
    assert readable(bench, [write(home / name) for name in private]) == []


@confined
def test_agents_folders_and_backups_stay_hidden_inside_a_bind_and_a_prefix(bench, tmp_path, monkeypatch):
    write(tmp_path / "conda-meta/history")
    write(tmp_path / "bin/tool", "", 0o755)
    shown, own = write(tmp_path / "db/table"), write(bench.folder / "lake/blob")
    write(tmp_path / "site/other/lidc.toml")
    other = write(tmp_path / "site/other/lake/blob")
    with tarfile.open(tmp_path / "site/backup.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("lidc-backup"))
    paths = [shown, own, other, tmp_path / "site/backup.tar"]
    assert readable(bench, paths, f'site.binds = ["{tmp_path}"]') == [str(shown)]
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    assert readable(bench, paths) == [str(shown)]


@confined
def test_a_folder_of_keys_that_appears_while_the_agent_runs_is_hidden_from_the_next_job(bench, tmp_path):
    backend, more = bench.make(), f'site.binds = ["{tmp_path / "data"}"]'
    write(tmp_path / "data/table")
    script = f"cat {tmp_path}/data/keys/root.key"
    assert backend.why_not(bench.task(script, more).app) is None
    write(tmp_path / "data/keys/root.key")
    assert Bench(bench.folder, lambda: backend).run(bench.task(script, more)).exit.outcome == "failed"


@only("sandbox", "landlock", "slurm-sandbox")
def test_a_database_outside_the_sandbox_has_a_reason_that_names_binds(bench, tmp_path):
    table = write(tmp_path / "db/table")
    quiet = f"grep -qs secret {table}"
    assert "`binds`" in bench.run(bench.task(quiet)).exit.reason
    assert "`binds`" in bench.run(bench.task(f"cd {tmp_path.parent} && cat */db/table")).exit.reason
    assert "`binds`" not in bench.run(bench.task("exit 3")).exit.reason
    printed(bench, quiet, f'site.binds = ["{table.parent}"]')


@confined
def test_a_program_that_setup_lines_find_outside_the_sandbox_is_not_offered(bench, tmp_path):
    write(tmp_path / "sw/tool", "#!/bin/sh", 0o755)
    setup = f'site.setup = ["PATH={tmp_path}/sw:$PATH"]\n'
    assert "`binds`" in bench.make().why_not(bench.task(["tool"], setup).app)
    assert bench.make().why_not(bench.task(["tool"], f'{setup}site.binds = ["{tmp_path}/sw"]').app) is None


@on_slurm
def test_a_node_that_cannot_isolate_hands_the_job_back_and_gets_no_other(slurm, tmp_path, monkeypatch):
    isolation_by("bubblewrap")
    # The agent found that bubblewrap works. On the node neither it nor Landlock does.
    sbatch = f"""#!/bin/bash
printf '#!/bin/sh\\nexec {" ".join(without("userns", "landlock"))} bash job.sh\\n' >{tmp_path}/script
exec {shutil.which("sbatch")} "${{@:1:$#-1}}" {tmp_path}/script
"""
    monkeypatch.setenv("PATH", f"{write(tmp_path / 'bin/sbatch', sbatch, 0o755).parent}:{os.environ['PATH']}")
    wrapping = Wrapping((), Isolation("auto", "bubblewrap"))
    bench = Bench(tmp_path, lambda: SlurmBackend(SlurmOptions(poll="1s"), UNLIMITED, wrapping))
    task = bench.task("touch ran")

    async def scenario():
        async with bench.following(task) as follower:
            ended = await follower.end
            assert (ended.outcome, follower.starts) == ("withdrawn", []), ended
            assert "its node node cannot isolate jobs" in ended.reason
            assert follower.backend.unisolated([task.app]).apps == ("test",)
            assert follower.backend.supply().nodes == ()

    asyncio.run(scenario())
    assert list(tmp_path.rglob("ran")) == []


@only("slurm-sandbox")
def test_users_own_code_never_falls_back_to_landlock(bench, tmp_path, monkeypatch):
    break_bubblewrap(tmp_path, monkeypatch)
    wrapping = Wrapping((), replace(isolation_by("bubblewrap"), setting="auto"))
    bench.make = lambda: SlurmBackend(SlurmOptions(poll="1s"), UNLIMITED, wrapping)
    assert bench.run(bench.task("true", "user_code = true")).exit.outcome == "withdrawn"
    assert bench.run(bench.task("true")).exit.outcome == "succeeded"


def test_a_node_that_keeps_handing_jobs_back_is_avoided_for_longer_each_time():
    nodes = UnfitNodes()
    nodes.failed("n1", ["bubblewrap"], 0)
    assert (nodes.lacking(["bubblewrap"], 1), nodes.lacking(["bubblewrap", "landlock"], 1)) == ({"n1"}, set())
    assert nodes.lacking(["bubblewrap"], FIRST_REST_S) == set()
    nodes.failed("n1", ["bubblewrap"], FIRST_REST_S)
    assert nodes.lacking(["bubblewrap"], 2.5 * FIRST_REST_S) == {"n1"}
