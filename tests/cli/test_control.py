"""Policies, keys and accounts, from the command line with real agents."""

import csv
import grp
import io
import os
import pwd

import pytest

from tests.processes import AS_NOBODY, SHELL_APP, UNISOLATED, eventually
from tests.requirements import missing

NIGHTS = """
show = { Memory = "4GiB", Licence = "matlab" }
[[accept.require]]
name = "weekends"
when = "TARGET.RequestCpus > 2"
hours = "Sat-Sun"
message = "Large jobs at the weekend"
[[accept.require]]
expr = 'TARGET.Project =!= "secret"'
private = true
"""


def add_terms(site, org, text):
    with open(site.dir / f"policies/{org}.toml", "a") as file:
        file.write(text)


@pytest.fixture
def pair(sites):
    a, b = sites.org("a", apps={}), sites.org("b", apps={"sh.toml": SHELL_APP})
    sites.connect(a, b)
    return a, b


def test_dry_run_and_why_give_the_change_that_then_works_and_only_the_owner_checks_a_private_rule(pair):
    a, b = pair
    add_terms(b, "a", NIGHTS)
    b.lidc("allow", "a")
    dry_run = "submit", "sh", "script=true", "--dry-run"
    eventually(lambda: "private rules" in a.lidc(*dry_run, status=None).stdout)
    a.lidc(*dry_run)
    [tried] = a.json("submit", "sh", "script=true", "--mem", "6GiB", "--dry-run", status=1)["clusters"]
    assert (tried["side"], tried["change"], a.json("jobs")) == (
        "cluster",
        "mem 6GiB to 4GiB would fit b/main",
        [],
    )
    stuck = a.lidc("submit", "sh", "script=true", "--mem", "6GiB").stdout.strip()
    assert eventually(lambda: a.json("why", stuck)["clusters"]) == [tried]
    ran = a.lidc(
        "run",
        "sh",
        "script=true",
        "--mem",
        "6GiB",
        "--or",
        "CPU=2, mem = 4 GiB",
        "--require",
        'TARGET.Licence != "x"',
    )
    assert "warning" not in ran.stderr

    secret = a.lidc("submit", "sh", "script=true", "--attr", "Project=secret").stdout.strip()
    assert "Project" not in eventually(
        lambda: "private [accept] rule" in (told := a.lidc("why", secret).stdout) and told
    )
    warned = a.lidc(
        "submit", "sh", "script=true", "--require", "TARGET.Licnce == 1", "--dry-run", status=1
    ).stderr
    assert "no cluster declares the attribute Licnce. Did you mean 'Licence'?" in warned
    for site, words in ((a, "largest node has"), (b, "private [accept] rule")):
        eventually(
            lambda site=site, words=words: any(
                words in e["detail"] for e in site.json("audit") if e["event"] == "refused"
            )
        )
    assert {"policy", "introduced", "accepted"} <= {entry["event"] for entry in b.json("audit")}
    assert {"invited", "granted"} <= {entry["event"] for entry in a.json("audit", "--since", "1h")}


def test_policy_test_and_check_need_no_agent(pair):
    a, b = pair
    a.stop(), b.stop()
    add_terms(b, "a", NIGHTS)
    b.lidc("policy", "check")
    [told] = b.json("policy", "test", "bo@a", "sh", "--cpu", 3, "--at", "fri 23:00", status=1)["clusters"]
    assert (told["rule"], told["change"]) == (
        "weekends",
        "cpu 3 to 2 would fit b/main; its hours begin in 1h, at Sat 00:00",
    )
    assert (
        "b/main: accepts it" in b.lidc("policy", "test", "bo@a", "sh", "--cpu", 3, "--at", "Sat 0:00").stdout
    )
    assert "Project" in b.lidc("policy", "test", "bo@a", "sh", "--attr", "Project=secret", status=1).stdout

    (a.dir / "policies/_all.toml").write_text("\n[[send.require]]\nexpr = 'TARGET.Region == \"EU\"'")
    (b.dir / "policies/_all.toml").write_text("accept.apps = ['shh']")
    assert "the app shh, which is not in apps/. Did you mean 'sh'?" in b.lidc("policy", "check").stderr
    [problem] = a.json("policy", "check", status=1)["problems"]
    assert problem.endswith("_all.toml:3: send.require[0].expr: no cluster declares the attribute Region")
    assert "our [send] rule says no" in a.lidc("policy", "test", "ada", "sh", status=1).stdout


def test_the_sites_time_zone_is_its_setting(sites):
    site = sites.org("a", apps={"sh.toml": SHELL_APP}, start=False)
    (site.dir / "policies/a.toml").write_text("[[accept.require]]\nexpr = 'LocalHour < 0'")
    settings, hours = (site.dir / "lidc.toml").read_text(), []
    for zone in ("Etc/GMT-5", "etc/gmt+1", "Etc/GMT-5"):
        (site.dir / "lidc.toml").write_text(f'timezone = "{zone}"\n{settings}')
        hours += map(
            int, site.json("policy", "test", "ada", "sh", status=1)["clusters"][0]["values"].values()
        )
    assert 6 in ((hours[0] - hours[1]) % 24, (hours[2] - hours[1]) % 24)
    (site.dir / "lidc.toml").write_text(f'timezone = "Europe/Berln"\n{settings}')
    assert "Did you mean 'Europe/Berlin'?" in site.lidc("agent", status=1).stderr


def test_usage_leaves_out_the_time_that_the_agent_was_down_and_names_stay_text(sites, tmp_path):
    site = sites.org("1e5", *UNISOLATED, apps={"sh.toml": SHELL_APP})
    job = site.lidc(
        "submit",
        "sh",
        f"script=cd {tmp_path}; date +%s.%N >began; until [ -e go ]; do sleep 0.05; done; date +%s.%N >ended",
        "--cpu",
        2,
    ).stdout.strip()
    eventually((tmp_path / "began").exists)
    site.stop(kill=True)
    site.lidc("audit")
    (tmp_path / "go").touch()
    eventually(lambda: (site.dir / f"work/{job}-1/exit.json").exists())
    most_s = (site.dir / f"work/{job}-1/exit.json").stat().st_mtime - (
        site.dir / f"work/{job}-1/plan.json"
    ).stat().st_mtime
    site.start().lidc("wait", job)
    least_s = float((tmp_path / "ended").read_text()) - float((tmp_path / "began").read_text())
    rows = site.json("usage")
    assert [row["direction"] for row in rows] == ["given", "received"]
    assert all(least_s / 2 <= row["cpu_hours"] * 3600 / 2 <= most_s + 1e-6 for row in rows), (
        least_s,
        most_s,
        rows,
    )
    cells = list(csv.DictReader(io.StringIO(site.lidc("usage", "--csv", "--by", "Org, app").stdout)))
    assert [(row["org"], row["app"], row["jobs"]) for row in cells] == [("'1e5", "sh", "1")] * 2
    attempts = csv.DictReader(io.StringIO(site.lidc("usage", "--jobs", "--csv").stdout))
    assert {row["job"] for row in attempts} == {job["id"] for job in site.json("jobs")}
    assert site.json("usage", "--until", "2020-01-01") == []


def test_revoking_ends_an_open_connection_and_the_users_job(pair, sites):
    a, _ = pair
    laptop = sites.folder("laptop")
    laptop.lidc("join", a.lidc("invite", "--user", "bo").stdout.strip())
    job = laptop.lidc("submit", "sh", "script=echo begun; sleep 600").stdout.strip()
    with laptop.popen("logs", "-f", job, stdout=-1, stderr=-1) as following:
        assert following.stdout.readline() == "begun\n"
        assert "Did you mean 'bo'?" in a.lidc("revoke", "--user", "Bo", status=1).stderr
        a.lidc("revoke", "--user", "bo@a")
        assert ("bo@a was revoked" in following.communicate()[1], following.returncode) == (True, 1)
    eventually(lambda: not list((sites.root / "b/work").iterdir()))


def test_a_unix_group_is_enrolled_each_account_as_its_own_user(sites, tmp_path, tmp_path_factory):
    if os.geteuid():
        missing("root, to act as another account")
    site, nobody = sites.org("a", apps={"sh.toml": SHELL_APP}, start=False), pwd.getpwnam("nobody")
    (tmp_path / "homes").mkdir()
    (tmp_path / "homes").chmod(0o777)
    socket = str(tmp_path_factory.mktemp("run") / "s")
    with open(site.dir / "lidc.toml", "a") as file:
        file.write(f'[login]\nsocket = "{socket}"\ngroups = ["{grp.getgrgid(nobody.pw_gid).gr_name}"]')
    theirs = site.start().lidc("submit", "sh", "script=true").stdout.strip()

    assert "root is not in the group" in sites.folder("outsider").lidc("join", socket, status=1).stderr
    member = sites.folder("homes/nobody")
    member.prefix, member.env["USER"], member.env["LOGNAME"] = AS_NOBODY, "root", "root"
    assert "You are nobody@a" in member.lidc("join", socket).stderr
    member.lidc("wait", member.lidc("submit", "sh", "script=true").stdout.strip())
    assert "has no job" in member.lidc("status", theirs, status=1).stderr

    site.lidc("revoke", "--user", "nobody")
    again = sites.folder("homes/again")
    again.prefix = AS_NOBODY
    assert "has been revoked" in again.lidc("join", socket, status=1).stderr
