"""Real agents with default settings, on machines that have bubblewrap, only Landlock, or neither."""

import shutil
import subprocess

import pytest

from lidc_agent.folder.layout import Folder
from tests.isolation import isolation_by, without
from tests.processes import LIDC, SHELL_APP, eventually

NEITHER = without("userns", "landlock")


@pytest.mark.parametrize(("mechanism", "prefix"), [("bubblewrap", ()), ("Landlock", without("userns"))])
def test_a_partners_job_cannot_read_the_keys_and_every_command_says_how(sites, mechanism, prefix):
    isolation_by(mechanism.lower())
    a, b = sites.org("a", apps={}), sites.org("b", apps={"sh.toml": SHELL_APP}, prefix=prefix)
    sites.connect(a, b)
    failed = a.lidc("run", "sh", f"script=grep -h . {b.dir}/keys/root.key >key.out", status=1)
    assert ("PRIVATE KEY" in failed.stdout + failed.stderr, "`binds`" in failed.stderr) == (False, True)
    a.lidc("run", "sh", "script=echo fine >fine.out")
    fresh = sites.folder("c")
    fresh.prefix = prefix
    told = [
        fresh.lidc("init", "--org", "c", "--cluster", "main").stderr,
        b.lidc("allow", "a").stderr,
        b.lidc("doctor").stdout,
        b.log.read_text().splitlines()[0],
    ]
    assert [text for text in told if f"jobs are isolated with {mechanism}" not in text] == []
    added = b.lidc("apps", "add", "script", "--yes", status=0 if mechanism == "bubblewrap" else 1)
    assert ("needs bubblewrap" in added.stderr) == (mechanism == "Landlock")


def test_without_isolation_only_the_folders_own_user_runs_jobs_until_the_admin_says_otherwise(sites):
    a, b = sites.org("a", apps={}), sites.org("b", apps={"sh.toml": SHELL_APP}, prefix=NEITHER)
    sites.connect(a, b)
    b.lidc("run", "sh", "script=echo mine >mine.out")
    assert ("install bubblewrap" in b.log.read_text().splitlines()[0]) == (not shutil.which("bwrap"))
    colleague = sites.folder("colleague")
    colleague.lidc("join", b.lidc("invite", "--user", "colleague").stdout.strip())
    jobs = {site: site.lidc("submit", "sh", "script=echo >x.out").stdout.strip() for site in (a, colleague)}
    for site, job in jobs.items():
        eventually(lambda site=site, job=job: 'isolation = "none"' in site.lidc("why", job).stdout)
        assert site.json("status", job)["state"] == "Pending"
    b.stop()
    settings = b.dir / "lidc.toml"
    settings.write_text(settings.read_text().replace('isolation = "auto"', 'isolation = "none"'))
    b.start()
    for site, job in jobs.items():
        site.lidc("wait", job)


def test_allow_and_doctor_do_not_call_jobs_isolated_until_the_agent_has_restarted(sites):
    isolation_by("bubblewrap")
    a, b = sites.org("a", apps={}), sites.org("b", "--isolation", "none", apps={})
    sites.connect(a, b)
    settings = b.dir / "lidc.toml"
    settings.write_text(settings.read_text().replace('isolation = "none"', 'isolation = "auto"'))
    for told in (b.lidc("allow", "a").stderr, b.lidc("doctor").stdout):
        assert "in the running agent, jobs are not isolated" in " ".join(told.split())
    b.stop()
    b.start()
    assert "Isolation: jobs are isolated with bubblewrap." in b.lidc("allow", "a").stderr


def test_the_demo_runs_where_no_isolation_exists():
    done = subprocess.run([*NEITHER, *LIDC, "demo"], capture_output=True, text=True)
    assert (done.returncode, "cannot isolate jobs" in done.stdout) == (0, True), done.stderr


def test_a_job_that_began_without_isolation_is_followed_to_its_end_with_it(sites, tmp_path):
    site = sites.org("a", "--isolation", "none", apps={"sh.toml": SHELL_APP})
    script = f"script=touch {tmp_path}/begun; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo >x.out"
    job = site.lidc("submit", "sh", script, "--retries", 0).stdout.strip()
    eventually((tmp_path / "begun").exists)
    site.stop()
    settings = site.dir / "lidc.toml"
    settings.write_text(settings.read_text().replace('isolation = "none"', "sandbox = false"))
    site.start()
    (tmp_path / "go").touch()
    site.lidc("wait", job)


@pytest.mark.parametrize(
    ("text", "isolation"),
    [
        ("", "auto"),
        ("format = 1\nsandbox = false", "auto"),
        ("format = 1\nsandbox = true", "bubblewrap"),
        ('format = 1\nsandbox = false\nisolation = "none"', "none"),
        ('format = 2\nisolation = "auto"\nsandbox = true', "bubblewrap"),
    ],
)
def test_the_old_sandbox_setting_is_read_as_isolation_and_the_file_stays(tmp_path, text, isolation):
    (tmp_path / "lidc.toml").write_text(text)
    assert (Folder(tmp_path).settings.isolation, (tmp_path / "lidc.toml").read_text()) == (isolation, text)
