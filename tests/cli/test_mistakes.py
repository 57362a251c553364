"""Each mistake gets a sentence that names the cause, and the right exit status."""

import re
import socket

import pytest

from tests.processes import SHELL_APP, eventually


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["run", "compres", "input=x"], 1, "the known apps are compress, sh. Did you mean 'compress'?"),
        (["run", "nothing"], 1, "the known apps are compress, sh"),
        (["run", "compress"], 2, "needs the parameter 'input'"),
        (["run", "compress", "inptu=x"], 2, "Did you mean 'input'?"),
        (["run", "compress", "input=absent.fa"], 1, "there is no file 'absent.fa'"),
        (["run", "compress", "input=."], 2, "is a folder"),
        (["run", "compress", "input=lake:b/secret"], 1, "may not read it"),
        (["run", "compress", "absent.fa"], 2, "is not KEY=VALUE"),
        (["run", "sh", "script=-x"], 2, "'-'"),
        (["run", "sh", "script=true", "--mem", "4"], 2, "mem: the size '4' needs a unit"),
        (["run", "sh", "script=true", "--time", "soon"], 2, "time: 'soon' is not a time"),
        (["run", "sh", "script=true", "--require", "Cpus >"], 2, "--require: "),
        (["run", "sh", "script=true", "--rank", "nope(1)"], 2, "--rank: there is no function nope()"),
        (["run", "sh", "script=true", "--attr", "org=b"], 2, "Org is built in"),
        (["run", "sh", "script=true", "--attr", "a b=1"], 2, "attributes named by"),
        (["run", "sh", "script=true", "--lease", "0s"], 2, "lease: the time '0s' must be between 10s and"),
        (["run", "sh", "script=true", "--retry-failed", "--retries", "0"], 2, "give --retries 1 or more"),
        (["run", "sh", "--script", "true"], 2, "is written script=VALUE"),
        (["run", "sh", "script=true", "--dry-run"], 2, "`lidc submit` has it"),
        (["run", "compress", "samples.csv"], 2, "goes after --each"),
        (["run", "sh", "script=true", "--out", "a/lidc.toml/results"], 1, "lidc.toml: it is a file"),
        (["version"], 2, "Did you mean '--version'?"),
        (["status", "42"], 2, "not a job id"),
        (["status", "aaaaaa-aaaaaaaaaaaaaaaa"], 1, "has no job"),
        (["join", "hello"], 2, "not a token"),
        (["allow", "bb"], 1, "the members are b"),
        (["allow", "b", "--key", "sha256:" + "0" * 64], 1, "but the key that you gave is"),
        (["deny", "bb"], 1, "the orgs that are allowed are: b"),
        (["init", "--org", "x", "--cluster", "y"], 1, "already set up"),
        (["agent"], 1, "already running"),
        (["statsu"], 2, "Did you mean 'status'?"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_queued(partners, words, status, cause):
    a, _ = partners
    before = len(a.json("jobs")) if words[0] == "run" else None
    done = a.lidc(*words, status=status)
    assert (done.stdout, cause in done.stderr) == ("", True), done.stderr
    assert before is None or len(a.json("jobs")) == before


def test_a_sheet_that_lacks_a_parameter_is_told_which_column_was_ignored(partners, tmp_path):
    (sheet := tmp_path / "samples.csv").write_text("sample,fasta\none,one.fa\n")
    told = partners[0].lidc("run", "compress", "--each", sheet, status=2).stderr
    assert re.search(r"warning: .*fasta.*\n.*needs the parameter 'input'", told), told


def test_a_folder_that_is_not_ready_says_what_to_do(sites):
    assert "run `lidc init`" in sites.folder("empty").lidc("peers", status=1).stderr
    assert (
        "name of an org"
        in sites.folder("bad").lidc("init", "--org", "a/b", "--cluster", "c", status=2).stderr
    )
    assert not (sites.root / "bad").exists()
    a = sites.org("a", start=False)
    assert "start one with `lidc agent`" in a.lidc("peers", status=1).stderr
    with socket.create_server(("127.0.0.1", int(a.address.split(":")[1]))):
        assert f"cannot listen on {a.address}: address already in use" in a.lidc("agent", status=1).stderr
        assert "address already in use; change `listen`" in a.lidc("doctor", status=1).stdout
    token = a.lidc("invite").stdout.strip()
    assert "this token invites a whole org" in sites.folder("new").lidc("join", token, status=1).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('format = 1\nlisen = "x:1"', "lidc.toml:2: lisen: unknown key. Did you mean 'listen'?"),
        ('listen = "6464"', "lidc.toml:1: listen: '6464' is not an address"),
        ('[resources]\n\nmem = "4"', "lidc.toml:3: resources.mem: the size '4' needs a unit"),
        (
            '[attributes]\nCluster = "other"',
            "lidc.toml:2: attributes.Cluster: the attribute Cluster is built in",
        ),
        ("[attributes]\nSince = 2020-01-01", "lidc.toml:2: attributes.Since: an attribute"),
        ("[attributes]\nsandbox = true", "lidc.toml:2: attributes.sandbox: this is a setting; move it above"),
        ('backend = "k8s"', "lidc.toml:1: backend: 'k8s' is not one of local, kubernetes, slurm"),
        ('sandbox = "true"', "lidc.toml:1: sandbox: write isolation = "),
        ("[resources]\nmem = 64", "lidc.toml:2: resources.mem: expected str, got int; write it in quotes"),
        ('addresses = "x:1"', "lidc.toml:1: addresses: expected array, got str; put it in [brackets]"),
        ("listen = 127.0.0.1:1", "lidc.toml:1: not valid TOML"),
        ("format = 99\nnovelty = 1", "from a newer lidc-agent"),
    ],
)
def test_a_bad_settings_file_is_placed_by_line(sites, text, cause):
    a = sites.org("a", start=False)
    (a.dir / "lidc.toml").write_text(text)
    assert cause in a.lidc("agent", status=1).stderr


def test_a_folder_too_deep_for_a_unix_socket_works(sites):
    site = sites.folder("deep/" * 25)
    site.log = sites.root / "deep.log"
    site.lidc("init", "--org", "a", "--cluster", "c", "--listen", sites.address())
    assert site.start().json("peers") == []


def test_allow_narrows_and_deny_closes_and_neither_loses_the_admins_rules(sites):
    a, b = sites.org("a", apps={}), sites.org("b", apps={"sh.toml": SHELL_APP})
    sites.connect(a, b)
    policy = b.dir / "policies/a.toml"
    policy.write_text(policy.read_text() + "\n# Agreed by mail.\n[[accept.require]]\nexpr = 'true'\n")
    opened = b.lidc(
        "allow", "a", "--accept", "--apps", "sh,BLAST", "--cpu", 2, "--key", a.json("info")["key"]
    )
    assert "may not go to a" in opened.stdout
    assert "sh, BLAST here, on up to 2 CPUs" in opened.stdout
    assert re.findall(r"names the app (\w+), which is not in apps/", opened.stderr) == ["BLAST"]

    assert "`lidc cancel --here --org a` ends them" in b.lidc("deny", "a").stderr
    job_id = a.lidc("submit", "sh", "script=true").stdout.strip()
    eventually(lambda: "does not accept jobs from a" in a.json("status", job_id)["reason"])

    assert "up to 2 CPUs" in b.lidc("allow", "a").stdout
    assert "# Agreed by mail." in policy.read_text()
    a.lidc("wait", job_id)
    policy.write_text(policy.read_text().replace("'true'", "'1 +'"))
    assert "a.toml:" in b.lidc("policy", "check", status=1).stdout


def test_eval_needs_no_agent_and_any_value_is_a_success(sites):
    site = sites.folder("nowhere")
    found = site.json("policy", "eval", "-TARGET.Price * N", "--my", "N=1+1", "--target", "Price=1.5")
    assert found == {"type": "real", "value": -3.0}
    assert site.lidc("policy", "eval", "1/0").stdout == "error\n"
    assert "column" in site.lidc("policy", "eval", "1 +", status=2).stderr
