"""Real agents whose database or lake is damaged, and login nodes that share one folder."""

import os
import subprocess

from tests.processes import SHELL_APP, eventually
from tests.requirements import missing

APPS = {"sh.toml": SHELL_APP.replace("outputs =", "cache = true\noutputs =")}


def test_every_command_names_restore_and_an_admin_with_no_backup_can_go_on(sites):
    a = sites.org("a", apps=APPS)
    a.lidc("run", "sh", "script=echo result > r.out", "--out", "first")
    a.lidc("backup", "a.tar")
    a.stop()
    good, database = (sites.root / "a.tar").read_bytes(), a.dir / "state/agent.db"
    database.write_bytes(b"")
    for words in (["agent"], ["doctor"], ["backup", "a.tar"], ["audit"], ["invite"]):
        done = a.lidc(*words, status=1)
        assert "lidc restore FILE" in done.stdout + done.stderr
    assert database.read_bytes() == b""

    assert "set-aside" in a.lidc("restore", "--empty").stderr
    assert "a.tar was left as it is" in a.lidc("backup", "a.tar", status=1).stderr
    assert (sites.root / "a.tar").read_bytes() == good
    a.lidc("restore", "a.tar")
    assert len(a.start().json("jobs")) == 1

    database.unlink()
    assert a.process.wait(timeout=60) == 1
    assert "was removed while the agent was running" in a.log.read_text()


def test_a_damaged_result_is_left_out_of_a_backup_and_made_again(sites):
    a, script = sites.org("a", apps=APPS), "script=echo result > r.out"
    a.lidc("run", "sh", script, "--out", "first")
    [blob] = (path for path in (a.dir / "lake/blobs").iterdir() if path.read_bytes() == b"result\n")
    blob.chmod(0o600)
    blob.write_bytes(b"XXXXlt\n")
    assert "lacks 1 of the lake's files" in a.lidc("backup", "a.tar", status=1).stderr
    a.lidc("run", "sh", script, "--out", "second")
    assert (sites.root / "second/r.out").read_text() == "result\n"
    a.lidc("backup", "a.tar")


def test_a_login_node_with_its_own_state_disk_cannot_run_a_second_agent(sites):
    namespace = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        missing("a way to make mount namespaces")
    first, second = sites.org("a", apps=APPS, start=False), sites.folder("a")
    (sites.root / "local").mkdir()
    with open(first.dir / "lidc.toml", "a") as settings:
        settings.write(f'\n[folders]\nstate = "{sites.root}/local/state"\n')
    for node, disk in ((first, sites.root / "disk1"), (second, sites.root / "disk2")):
        disk.mkdir()
        mount = 'mount --bind "$0" "$1"; shift; exec "$@"'
        node.prefix = [*namespace, "sh", "-ec", mount, disk, sites.root / "local"]
    first.start()
    eventually(lambda: "is running" in first.log.read_text())
    first.lidc("backup", "a.tar")

    for words in (["agent"], ["restore", "a.tar"], ["restore", "--empty"]):
        assert "already running" in second.lidc(*words, status=1).stderr
    first.stop()
    assert "on another machine that shares this folder" in second.lidc("agent", status=1).stderr
    assert not (sites.root / "disk2/state/agent.db").exists()

    second.lidc("restore", "a.tar")
    assert "is not the one that this folder was last used with" in first.lidc("agent", status=1).stderr
    assert second.start().json("jobs") == []
