import pytest

from tests.isolation import isolation_by
from tests.processes import SHELL_APP, eventually


def test_a_partners_app_is_shown_then_copied_without_its_site_table(sites):
    private = SHELL_APP + '# ask Room 12\n[site]\nenv = { LICENCE = "hunter2" }\n'
    a, b, stranger = (
        sites.org("a", apps={}),
        sites.org("b", apps={"x.toml": private}),
        sites.org("c", apps={}),
    )
    sites.connect(a, b)
    stranger.lidc("join", b.lidc("invite").stdout.strip())
    eventually(lambda: a.json("apps") and stranger.json("apps"))

    shown = a.lidc("apps", "add", "SH", status=1)
    assert ('["sh", "-c", "{script}"]' in shown.stdout, list((a.dir / "apps").iterdir())) == (True, [])
    a.lidc("apps", "add", "sh", "--yes")
    copied = (a.dir / "apps/sh.toml").read_text()
    assert (copied, "hunter2" in copied, "Room" in copied) == (shown.stdout, False, False)
    [same] = a.json("apps")
    assert sorted(same["clusters"]) == ["a/main", "b/main"]
    assert "already has the same" in a.lidc("apps", "add", "sh").stderr

    (a.dir / "apps/sh.toml").write_text(copied.replace("*.out", "*.txt"))
    assert "defines sh differently" in a.lidc("apps", "add", "sh", "--yes", status=1).stderr
    assert "only to orgs that its admin" in stranger.lidc("apps", "add", "sh", "--from", "b", status=1).stderr


def test_users_own_code_needs_the_sandbox_and_its_name_in_the_policy_and_cannot_read_the_keys(
    sites, tmp_path
):
    isolation_by("bubblewrap")
    a, b = sites.org("a", "--isolation", "none", apps={}), sites.org("b")
    sites.connect(a, b)
    assert "script" not in [app["name"] for app in b.json("apps")]
    assert 'isolation = "auto"' in a.lidc("apps", "add", "script", "--yes", status=1).stderr
    b.lidc("apps", "add", "script", "--yes")

    (tmp_path / "mine.sh").write_text(f"ls -d {b.dir}/* /etc/passwd >seen; true")
    job = a.lidc("submit", "script", "script=mine.sh").stdout.strip()
    eventually(lambda: "do not name it" in a.json("status", job)["reason"])
    b.lidc("allow", "a", "--apps", "script")
    a.lidc("wait", job)
    a.lidc("fetch", job, "--out", "out")
    assert (tmp_path / "out/seen").read_text() == "/etc/passwd\n"


@pytest.mark.parametrize(("name", "words"), [("blats", "BLAST"), ("../x", "the shipped apps are")])
def test_an_unknown_app_lists_the_known(sites, name, words):
    assert words in sites.org("a", start=False).lidc("apps", "add", name, status=1).stderr
