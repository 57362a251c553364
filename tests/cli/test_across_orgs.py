import gzip
import os
import random
import signal
import subprocess
from urllib.parse import quote

import psutil
import pytest

from tests.isolation import works
from tests.processes import LIDC, SHELL_APP, UNISOLATED, eventually, unpack_genomes
from tests.requirements import need_program


def until_exists(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


def test_blast_runs_at_another_org_and_still_does_when_their_introducer_is_killed(sites, tmp_path):
    direct = unpack_genomes(tmp_path)
    assert len(direct.splitlines()) == 8
    a, b, c = sites.org("a", apps={}), sites.org("b", apps={}), sites.org("c")
    sites.connect(a, b, c)

    job = a.json("run", "BLAST", "query=lambda.fa", "reference=ecoli.fa", "--out", "first/")
    assert (job["state"], job["cluster"], job["exit_code"], job["attempts"]) == ("Completed", "c/main", 0, 1)
    assert (tmp_path / "first/hits.tsv").read_bytes() == direct

    b.stop(kill=True)
    printed = a.lidc("run", "BLAST", "query=lambda.fa", "reference=ecoli.fa", "--out", "results/").stdout
    assert (printed, (tmp_path / "results/hits.tsv").read_bytes()) == ("results/hits.tsv\n", direct)

    reference = quote(a.lidc("data", "put", "ecoli.fa", "a/refs/ecoli.fa").stdout.strip(), safe="")
    job_id = a.lidc(
        "submit", f"/ndn/k8s/compute/mem=4&cpu=2&app=BLAST&query=lambda.fa&reference={reference}"
    ).stdout.strip()
    a.lidc("wait", job_id)
    a.lidc("fetch", job_id, "--out", "named")
    assert (tmp_path / "named/hits.tsv").read_bytes() == direct
    assert "2 CPUs, 4GiB memory" in a.lidc("why", job_id).stdout
    assert a.json("status", job_id, "--via", c.address)["state"] == "Completed"
    eventually(lambda: a.sees(b) == "dead")
    refused = a.lidc("submit", "BLAST", "query=results/hits.tsv", "reference=ecoli.fa", status=2)
    assert "FASTA" in refused.stderr
    assert len(a.json("jobs")) == 3


@pytest.mark.parametrize("kill", [False, True])
def test_a_job_outlives_both_agents_and_keeps_its_exit_code(sites, tmp_path, kill):
    a, b = sites.org("a", apps={}), sites.org("b", *UNISOLATED, apps={"sh.toml": SHELL_APP})
    sites.connect(a, b)
    script = f"cd {tmp_path}; echo start >> starts; {until_exists('go')}; echo bye; touch done; exit 7"
    job_id = a.lidc("submit", "sh", f"script={script}").stdout.strip()
    eventually((tmp_path / "starts").exists)

    assert [site.stop(kill) for site in (a, b)] == [-signal.SIGKILL * kill] * 2
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    a.start(), b.start()

    job = a.json("wait", job_id, status=1)
    assert (job["state"], job["exit_code"], job["attempts"]) == ("Failed", 7, 1)
    assert (a.lidc("logs", job_id).stdout, (tmp_path / "starts").read_text()) == ("bye\n", "start\n")


def test_logs_are_live_and_cancel_ends_the_whole_tree(partners, tmp_path):
    a, seconds = partners[0], str(10**6 + os.getpid())

    def orphans():
        return [
            found for found in psutil.process_iter(["cmdline"]) if found.info["cmdline"] == ["sleep", seconds]
        ]

    job_id = a.lidc("submit", "sh", f"script=(sleep {seconds} & echo begun); sleep 600").stdout.strip()
    with a.popen("logs", "-f", job_id, stdout=subprocess.PIPE) as logs:
        assert logs.stdout.readline() == "begun\n"
        eventually(orphans)
        assert a.json("cancel", job_id)["state"] == "Cancelled"
        assert logs.wait(timeout=60) == 0
    assert not orphans()
    assert "has no results: it is Cancelled" in a.lidc("fetch", job_id, status=1).stderr


def test_a_failed_run_shows_the_reason_and_the_end_of_the_log_as_text(partners):
    failed = partners[0].lidc("run", "sh", r"script=printf '\033[2Jbad input\n' >&2; exit 3", status=1)
    assert (failed.stdout, "\x1b" in failed.stderr) == ("", False)
    assert "bad input" in failed.stderr
    assert "status 3" in failed.stderr.splitlines()[-1]
    assert "1s" in partners[0].json("run", "sh", "script=sleep 600", "--time", "1s", status=1)["reason"]


def test_ctrl_c_leaves_the_job_and_says_how_to_get_it(sites, tmp_path):
    a = sites.org("a", *UNISOLATED, apps={"sh.toml": SHELL_APP})
    with a.popen("run", "sh", f"script={until_exists(tmp_path / 'go')}", stderr=subprocess.PIPE) as run:
        job_id = run.stderr.readline().split()[-1]
        run.send_signal(signal.SIGINT)
        told = run.stderr.read()
    assert (run.returncode, f"lidc wait {job_id}" in told, "Traceback" in told) == (1, True, False)
    (tmp_path / "go").touch()
    assert a.json("wait", job_id)["state"] == "Completed"


def test_a_file_of_many_segments_with_an_awkward_name_makes_the_round_trip(partners, tmp_path):
    content, path = os.urandom(5_000_000), tmp_path / "-my génome; $(x) @2"
    path.write_bytes(content)
    job = partners[0].json("run", "compress", f"input={path}", "--out", tmp_path / "ré sults")
    assert gzip.decompress((tmp_path / "ré sults" / f"{path.name}.gz").read_bytes()) == content
    partners[0].lidc("data", "get", job["outputs"][0], tmp_path / "again.gz")
    assert gzip.decompress((tmp_path / "again.gz").read_bytes()) == content


def test_invited_users_and_clusters_need_no_init(sites):
    a = sites.org("a", apps={"sh.toml": SHELL_APP})
    laptop, second = sites.folder("laptop"), sites.folder("second")
    token = a.lidc("invite", "--user", "bob").stdout.strip()
    laptop.lidc("join", token)
    assert "already been used" in sites.folder("thief").lidc("join", token, status=1).stderr
    assert laptop.json("run", "sh", "script=true")["cluster"] == "a/main"
    assert "a user's folder" in laptop.lidc("invite", status=1).stderr
    assert a.json("jobs") == []

    second.lidc("join", a.lidc("invite", "--cluster", "gpu").stdout.strip(), "--listen", sites.address())
    second.start()
    assert second.json("info")["key"] == a.json("info")["key"]
    assert second.json("run", "sh", "script=true")["cluster"] == "a/main"
    second.lidc("leave")
    assert "too late to stay" in second.lidc("leave", "--stay", status=1).stderr
    assert [(peer["cluster"], peer["state"]) for peer in a.json("peers")] == [("a/gpu", "left")]
    assert token not in a.log.read_text()


@pytest.mark.parametrize("app", [pytest.param("BLAST", marks=pytest.mark.long), "compress"])
def test_the_demo_runs_across_orgs_and_cleans_up(tmp_path, app):
    if app == "BLAST":
        need_program("blastn")
    (tmp_path / "tmp").mkdir()
    path = os.environ["PATH"] if app == "BLAST" else str(tmp_path)
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "PATH": path}
    shown = subprocess.run([*LIDC, "demo"], env=env, capture_output=True, text=True, check=True).stdout
    assert f"lidc submit {app}" in shown
    assert "granted to inst-c/bio: the only cluster that matches" in shown
    if app == "BLAST" and works("bubblewrap"):  # With no PATH, the demo finds no bubblewrap.
        bases = random.Random(0).choices("ACGT", k=60_000)
        assert f"wc -c'\n    {bases.count('G') + bases.count('C')}\n" in shown
    assert list((tmp_path / "tmp").iterdir()) == []


def test_without_out_the_outputs_go_to_a_new_folder_and_replace_nothing(partners):
    a, _ = partners
    (a.cwd / "mine.out").write_text("mine")
    job = a.json("run", "sh", "script=printf theirs >mine.out")
    assert [(a.cwd / folder / "mine.out").read_text() for folder in (".", job["id"])] == ["mine", "theirs"]
