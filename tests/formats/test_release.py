"""Release 0.1.0, taken from git's history, beside this code: real processes on loopback."""

import compileall
import os
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

from lidc_agent.protocol.versions import FEATURES
from tests.formats.archive import unpack
from tests.interop.forwarders import Forwarder
from tests.interop.programs import configure
from tests.processes import SHELL_APP, UNISOLATED, eventually

RELEASE = "87e36fd"
# For jobs that share files with the test.
NO_ISOLATION = 'isolation = "none"\n'
# What the release's admin is told, and what ours is.
UPGRADE_HERE = "speaks protocol 2, and this lidc-agent speaks protocol 1; upgrade lidc-agent here"
UPGRADE_THERE = "speaks protocol 1, and this lidc-agent speaks protocol 2; its admin must upgrade lidc-agent"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    command = ["git", "archive", RELEASE, "lidc_agent"]
    try:
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this clone lacks the commit of release 0.1.0, {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    (folder / "release.tar").write_bytes(archive.stdout)
    unpack(folder / "release.tar", folder)
    compileall.compile_dir(
        folder, quiet=1
    )  # As an install would. Otherwise each command may compile it again.
    return folder


def install(site, release=None):
    """From now on the site's commands run the release, or else this code."""
    site.env.pop("PYTHONPATH", None)
    if path := release or os.environ.get("PYTHONPATH"):
        site.env["PYTHONPATH"] = str(path)
    return site


def org(sites, name, release=None, listens=True):
    site = install(sites.folder(name), release)
    options = ("--cpu", 1, "--mem", "1GiB", *(() if release else UNISOLATED))
    site.lidc("init", "--org", name, "--cluster", "main", "--listen", sites.address(), *options)
    if not listens:
        settings = site.dir / "lidc.toml"
        settings.write_text("addresses = []\n" + settings.read_text())
    for path in (site.dir / "apps").iterdir():
        path.unlink()
    (site.dir / "apps/sh.toml").write_text(SHELL_APP)
    return site.start()


def upgrade(site, settings=""):
    site.stop()
    path = site.dir / "lidc.toml"
    path.write_text(settings + path.read_text())
    install(site).start()


def submit(site, runner, script):
    return site.lidc(
        "submit", "sh", f"script={script}", "--require", f'TARGET.Org == "{runner.name}"'
    ).stdout.strip()


def caution(site):
    [peer] = site.json("peers")
    return peer["caution"] or ""


def test_a_join_across_versions_tells_both_admins_and_spends_no_invitation(sites, release):
    old, new = org(sites, "old", release), org(sites, "new")
    token = new.lidc("invite").stdout.strip()

    assert UPGRADE_HERE in old.lidc("join", token, status=1).stderr
    eventually(lambda: UPGRADE_THERE in new.lidc("audit").stdout)
    assert UPGRADE_THERE in new.lidc("join", old.lidc("invite").stdout.strip(), status=1).stderr
    eventually(lambda: "upgrade the older lidc-agent" in old.lidc("audit").stdout)

    upgrade(old)
    old.lidc("join", token)
    eventually(lambda: new.sees(old) == "alive")


def test_a_join_across_versions_through_nfd_says_who_must_upgrade(sites, release):
    old, new = org(sites, "old", release), org(sites, "new")
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        nfd = Forwarder(Path(folder), False).start()
        try:
            for site in (old, new):
                site.stop()
                configure(site, {"nfd": f"unix://{nfd.path}"}, listen=None).start()
                eventually(lambda site=site: "attached to NFD" in site.log.read_text())

            assert UPGRADE_HERE in old.lidc("join", new.lidc("invite").stdout.strip(), status=1).stderr
            assert UPGRADE_THERE in new.lidc("join", old.lidc("invite").stdout.strip(), status=1).stderr
            eventually(lambda: "upgrade the older lidc-agent" in old.lidc("audit").stdout)
        finally:
            nfd.stop()


def test_a_client_of_the_other_version_is_told_who_must_upgrade(sites, release):
    agent, user = org(sites, "a", release), install(sites.folder("eve"), release)
    user.lidc("join", agent.lidc("invite", "--user", "eve").stdout.strip())

    for site in (agent, user):  # Over the agent's socket, and over the network.
        assert UPGRADE_THERE in install(site).lidc("jobs", status=1).stderr
    upgrade(agent)
    assert agent.json("jobs") == user.json("jobs") == []
    for site in (agent, user):
        assert UPGRADE_HERE in install(site, release).lidc("jobs", status=1).stderr


@pytest.mark.parametrize("upgraded", ["listener", "dialler"])
def test_both_admins_are_told_when_only_one_side_can_dial(sites, release, upgraded):
    listener, dialler = org(sites, "a", release), org(sites, "b", release, listens=False)
    sites.connect(listener, dialler)
    eventually(lambda: listener.sees(dialler) == "alive")

    if upgraded == "listener":
        upgrade(listener)
        eventually(lambda: UPGRADE_THERE in caution(listener))
        eventually(lambda: UPGRADE_HERE in caution(dialler))
    else:
        upgrade(dialler)
        eventually(lambda: UPGRADE_THERE in caution(dialler))
        # In `peers`, the release shows only the answers to its own dials.
        eventually(lambda: "upgrade the older lidc-agent" in listener.lidc("audit").stdout)


@pytest.mark.parametrize("first", ["home", "runner"])
def test_both_ends_are_upgraded_under_a_running_and_a_waiting_job(sites, release, tmp_path, first):
    home, runner = org(sites, "home", release), org(sites, "runner", release)
    sites.connect(home, runner)
    starts, go = tmp_path / "starts", tmp_path / "go"
    wait = f"until [ -e {go} ] || [ ! -e {starts} ]; do sleep 0.1; done"
    running = submit(home, runner, f"echo running >>{starts}; {wait}; echo ran >running.out")
    try:
        eventually(lambda: home.json("status", running)["state"] == "Running" and starts.exists())
        waiting = submit(home, runner, f"echo waiting >>{starts}; echo waited >waiting.out")
        new, old = (home, runner) if first == "home" else (runner, home)

        upgrade(new, NO_ISOLATION)

        for site, advice in ((new, UPGRADE_THERE), (old, UPGRADE_HERE)):
            eventually(lambda site=site, advice=advice: advice in caution(site))
            assert advice in site.lidc("peers").stdout
            assert advice in site.lidc("doctor", status=1).stdout
        # The release says only "it is not answering" of a job that has no runner yet.
        for job in (running, waiting) if home is new else (running,):
            advice = UPGRADE_THERE if home is new else UPGRADE_HERE
            eventually(lambda job=job, advice=advice: advice in home.lidc("why", job).stdout)

        upgrade(old, NO_ISOLATION)
    finally:
        go.touch()

    for job in (running, waiting):
        eventually(lambda job=job: home.json("status", job)["state"] == "Completed")
        home.lidc("fetch", job, "--out", tmp_path / "out")
    assert {path.name: path.read_text() for path in (tmp_path / "out").glob("*.out")} == {
        "running.out": "ran\n",
        "waiting.out": "waited\n",
    }
    assert starts.read_text().split() == ["running", "waiting"]
    [peer] = home.json("peers")
    assert (peer["state"], peer["caution"]) == ("alive", None)
    assert peer["version"] == metadata.version("lidc-agent")
    assert set(peer["features"]) >= set(FEATURES)
    assert ",".join(FEATURES) in home.lidc("peers").stdout


def test_the_new_lidc_leaves_a_running_releases_database_alone_and_backs_it_up_as_it_is(
    sites, release, tmp_path
):
    site, backup = org(sites, "a", release), tmp_path / "backup.tar"
    first = submit(site, site, "true")
    site.lidc("wait", first)

    install(site)
    for _ in range(2):
        site.lidc("backup", backup)
    for command in (["audit"], ["usage"], ["invite"], ["restore", backup]):
        assert "another version of lidc-agent is running" in site.lidc(*command, status=1).stderr

    install(site, release)
    site.lidc("wait", submit(site, site, "echo later"))
    site.stop()
    site.lidc("restore", backup)
    assert site.start().json("status", first)["state"] == "Completed"
