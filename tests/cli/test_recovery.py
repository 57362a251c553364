"""Real agents that are paused, lose their disk, run out of it, or are started twice."""

import os
import shutil
import signal
import stat
from pathlib import Path

from tests.processes import SHELL_APP, UNISOLATED, eventually
from tests.requirements import missing

APPS = {"sh.toml": SHELL_APP}


def until_released(root):
    """Each start leaves a line in `starts`."""
    return f"script=echo >> {root}/starts; until [ -e {root}/go ]; do sleep 0.1; done; echo result > r.out"


def starts(root):
    return len((root / "starts").read_text()) if (root / "starts").exists() else 0


def result(site, job, *via):
    site.lidc("wait", job, *via)
    site.lidc("fetch", job, "--out", site.cwd / job, *via)
    return (site.cwd / job / "r.out").read_text()


def test_a_live_agent_is_backed_up_and_restored_in_place_and_on_an_empty_disk(sites):
    a, b = sites.org("a", apps={}), sites.org("b", *UNISOLATED, apps=APPS)
    sites.connect(a, b)
    job = a.lidc("submit", "sh", until_released(sites.root), "--retries", 0).stdout.strip()
    eventually(lambda: starts(sites.root))
    a.lidc("backup", "a.tar")
    assert stat.S_IMODE((sites.root / "a.tar").stat().st_mode) == 0o600
    a.lidc("restore", "a.tar")
    eventually(lambda: a.json("status", job)["state"] == "Running")
    a.stop(kill=True)
    shutil.rmtree(a.dir)
    a.lidc("restore", "a.tar")
    a.start()
    (sites.root / "go").touch()
    assert (result(a, job), starts(sites.root)) == ("result\n", 1)
    assert "restored" in a.lidc("audit").stdout


def test_a_lost_home_is_retired_at_its_standby(sites):
    a, b, spare, laptop = (
        sites.org("a", apps={}),
        sites.org("b", *UNISOLATED, apps=APPS),
        *map(sites.folder, ("spare", "laptop")),
    )
    sites.connect(a, b)
    spare.lidc("join", a.lidc("invite", "--cluster", "spare").stdout.strip(), "--listen", sites.address())
    spare.start().lidc("allow", "b")
    eventually(
        lambda: [peer["state"] for peer in a.json("peers")].count("alive") == len(a.json("peers")) >= 2
    )
    laptop.lidc("join", a.lidc("invite", "--user", "eve").stdout.strip())
    job = laptop.lidc("submit", "sh", until_released(sites.root), "--retries", 0).stdout.strip()
    eventually(lambda: starts(sites.root))
    assert "is answering, so it is not lost" in spare.lidc("retire", "main", status=1).stderr
    a.stop(kill=True)
    assert "1 from copies" in spare.lidc("retire", "main").stdout
    (sites.root / "go").touch()
    assert (result(laptop, job), starts(sites.root)) == ("result\n", 1)


def test_a_runner_that_is_stopped_and_continued_yields_one_result(sites):
    a, b = sites.org("a", *UNISOLATED, apps=APPS), sites.org("b", *UNISOLATED, apps=APPS)
    sites.connect(a, b)
    eventually(lambda: a.sees(b) == "alive")
    options = "--lease", "10s", "--rank", 'TARGET.Org == "b"'
    job = a.lidc("submit", "sh", until_released(sites.root), *options).stdout.strip()
    eventually(lambda: a.json("status", job)["state"] == "Running")
    b.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: starts(sites.root) == 2)
        (sites.root / "go").touch()
        assert result(a, job) == "result\n"
    finally:
        b.process.send_signal(signal.SIGCONT)
    eventually(lambda: not list((b.dir / "work").iterdir()))
    ended = a.json("status", job)
    assert (ended["cluster"], ended["attempts"], len(ended["outputs"])) == ("a/main", 2, 1)


def test_a_second_agent_on_the_folder_is_refused_and_disturbs_nothing(sites):
    a = sites.org("a", *UNISOLATED, apps=APPS)
    job = a.lidc("submit", "sh", until_released(sites.root)).stdout.strip()
    assert "an agent is already running" in a.lidc("agent", status=1).stderr
    (sites.root / "go").touch()
    assert (result(a, job), starts(sites.root)) == ("result\n", 1)


def test_a_job_that_ends_while_the_states_disk_is_full_completes_once_there_is_room(sites):
    if os.geteuid():
        missing("root, to mount a small disk")
    a = sites.org("a", *UNISOLATED, apps=APPS, start=False)
    state = a.dir / "state"
    state.mkdir(exist_ok=True)
    mount = 'mount -t tmpfs -o size=60m,mode=700 none "$0"; exec "$@"'
    a.prefix = ["unshare", "--mount", "sh", "-ec", mount, state]
    a.start()
    eventually(lambda: "is running" in a.log.read_text())
    a.prefix = ["nsenter", f"--mount=/proc/{a.process.pid}/ns/mnt", f"--wd={sites.root}"]
    job = a.lidc("submit", "sh", until_released(sites.root), "--retries", 0).stdout.strip()
    eventually(lambda: a.json("status", job)["state"] == "Running")
    filler = Path(f"/proc/{a.process.pid}/root{state}/filler")
    with open(filler, "wb", buffering=0) as file:
        assert file.write(bytes(2**26)) < 2**26
    (sites.root / "go").touch()
    eventually(lambda: "the disk that holds the agent's state is full" in a.log.read_text())
    assert "is full" in a.lidc("submit", "sh", "script=true", status=1).stderr
    assert a.json("status", job)["state"] == "Running"
    filler.unlink()
    assert (result(a, job), starts(sites.root)) == ("result\n", 1)
