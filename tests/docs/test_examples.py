"""The manual's examples work, as its pages have them, against real agents on loopback."""

import gzip
import json
import re
import shlex

import pytest

from tests.docs.pages import DOCS, blocks, filled, quoted, script, shell
from tests.isolation import isolation_by
from tests.lake.scenes import tree
from tests.processes import SHELL_APP, Sites, eventually, unpack_genomes
from tests.requirements import need_program

# Pages with shell or Python blocks. Those of policies.md, and more of admins.md, are in tables and prose.
HERE = {
    "admins",
    "apps",
    "data",
    "frameworks",
    "http",
    "overlay",
    "recovery",
    "samples",
    "scientists",
    "sets",
}
ELSEWHERE = {
    "commands": "tests/cli/test_exec.py",
    "example": "tests/cli/test_example.py",
    "snakemake": "tests/workflows/test_snakemake.py",
    "tes": "tests/tes/test_service.py",
}
LEFT_OUT = {
    "architecture": "runs these tests",
    "backends": "needs Slurm",
    "deploying": "needs Docker and a registry",
    "ndn": "needs ndn-tools and the paper's client",
}
SURVEY = """\
name = "survey"
command = ["sh", "-c", 'cat "$1"; echo $LIDC_PART', "sh", "{config}"]
stdout = "seen.txt"
params.config = { type = "file" }
"""
on_one_overlay = pytest.mark.xdist_group("manual")


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """Three large clusters, and ada of uni-a on a machine of her own. Only lab-b has BLAST."""
    with Sites(tmp_path_factory.mktemp("manual")) as sites:
        for name in ("uni-a", "lab-b", "inst-c"):
            site = sites.org(name, "--cpu", 80, "--mem", "64GiB", start=False)
            if name != "lab-b":
                (site.dir / "apps/BLAST.toml").unlink(missing_ok=True)
            (site.dir / "apps/survey.toml").write_text(SURVEY)
            (site.dir / "apps/count.toml").write_text(blocks("apps", "toml")[0])
            settings = site.dir / "lidc.toml"
            added = {"resources": "gpu = 1", "attributes": 'Region = "EU"\nPrice = 1'}
            tables = {f"\n[{table}]\n": f"\n[{table}]\n{keys}\n" for table, keys in added.items()}
            settings.write_text(filled(settings.read_text(), tables))
            site.start()
        home, *partners = sites.all
        for partner in partners:
            partner.lidc("join", home.lidc("invite").stdout.strip())
            partner.lidc("allow", home.name)
            home.lidc("allow", partner.name)
        sites.folder("ada").lidc("join", home.lidc("invite", "--user", "ada").stdout.strip())
        eventually(lambda: [peer["state"] for peer in home.json("peers")] == ["alive"] * 2)
        yield {site.name: site for site in sites.all}


def test_no_page_has_examples_that_nobody_runs():
    pages = {page.stem for page in DOCS.glob("*.md") if script(page.stem) or blocks(page.stem, "python")}
    assert pages == {*HERE, *ELSEWHERE, *LEFT_OUT}


@on_one_overlay
def test_a_scientist_runs_one_job_many_samples_and_a_program(overlay, tmp_path):
    (direct := tmp_path / "direct").mkdir()
    hits = unpack_genomes(direct)
    (tmp_path / "reads").mkdir()
    genome = (direct / "ecoli.fa").read_text().splitlines()
    for line, sample in enumerate(("rice-1", "kidney-7"), 1):
        (tmp_path / f"reads/{sample}.fa").write_text(f">{sample}\n{genome[line]}\n")
    [sheet] = [text for text in blocks("scientists", "") if text.startswith("sample,")]
    (tmp_path / "samples.csv").write_text(sheet)

    told = shell(overlay["ada"], script("scientists"), tmp_path)
    assert re.search(r"BLAST +query=FILE .* lab-b/main +Search nucleotide sequences", told)
    assert (tmp_path / "results/hits.tsv").read_bytes() == hits
    for sample in ("rice-1", "kidney-7"):
        assert (tmp_path / f"results/{sample}/hits.tsv").read_text().startswith(f"{sample}\t")

    (tmp_path / "samples.csv").write_text(blocks("samples", "")[0])
    (tmp_path / "one.fq").touch()
    assert "results/kidney-7\n" in shell(overlay["ada"], script("samples"), tmp_path)
    assert (tmp_path / "files.csv").read_text() == "reads\none.fq\n"

    (tmp_path / "results/hits.tsv").unlink()
    (tmp_path / "samples.csv").write_text(sheet)
    program = "".join(blocks("scientists", "python"))
    assert "kidney-7 Completed" in shell(overlay["ada"], f"python -c {shlex.quote(program)}", tmp_path)
    assert (tmp_path / "results/hits.tsv").read_bytes() == hits


@on_one_overlay
def test_datasets_are_put_shared_fetched_and_constrained(overlay, tmp_path):
    for name in ("ecoli-db/db.nsq", "tumours/t1.fa"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    shell(overlay["ada"], script("data"), tmp_path)
    overlay["lab-b"].lidc("data", "get", "uni-a/refs/ecoli", tmp_path / "theirs")
    assert tree(tmp_path / "copy") == tree(tmp_path / "theirs") == tree(tmp_path / "ecoli-db")
    assert 'TARGET.Region == "EU"' in [found["require"] for found in overlay["ada"].json("data", "ls")]


@on_one_overlay
def test_the_first_app_counts_and_the_named_check_checks(overlay, tmp_path):
    (tmp_path / "lambda.fa").write_text(">lambda\nGATTACA\nACGT\ngattaca\n")
    shell(overlay["ada"], script("apps"), tmp_path)
    assert (tmp_path / "results/count.txt").read_text() == "2\n"
    exec("".join(blocks("apps", "python")), checks := {})
    with pytest.raises(ValueError, match="is not a PDF"):
        checks["pdf"](tmp_path / "lambda.fa")


@on_one_overlay
def test_curl_puts_a_file_runs_a_job_and_gets_its_output(overlay, tmp_path):
    need_program("curl")
    need_program("jq")
    (tmp_path / "genome.fa").write_text(">genome\nGATTACA\n")
    shell(overlay["uni-a"], script("http"), tmp_path)
    assert gzip.decompress((tmp_path / "genome.fa.gz").read_bytes()) == b">genome\nGATTACA\n"


@on_one_overlay
def test_sets_and_groups_are_found_and_a_gang_runs(overlay, tmp_path):
    rows = (
        ",".join("" if row == column else "1" if row // 2 == column // 2 else "90" for column in range(20))
        for row in range(20)
    )
    (tmp_path / "rtts.csv").write_text("\n".join(rows))
    (tmp_path / "plan.txt").write_text("part ")
    # On a busy machine, the first round trips that the agents measure may be long.
    eventually(lambda: shell(overlay["ada"], "lidc find --count 3 --within 20ms || true"))
    # Nothing on loopback is that far apart.
    shell(overlay["ada"], filled(script("sets"), {" --apart 50ms": ""}), tmp_path)
    assert [(tmp_path / f"results/{n}/seen.txt").read_text() for n in "012"] == [f"part {n}\n" for n in "012"]
    assert len(json.loads(shell(overlay["ada"], script("overlay"), tmp_path))["groups"]) == 10


@on_one_overlay
def test_a_policy_is_checked_tried_and_obeyed(overlay, sites, tmp_path):
    need_program("blastn")
    home, site = overlay["uni-a"], sites.org("lab-d", "--cpu", 32)
    site.lidc("join", home.lidc("invite").stdout.strip())
    site.lidc("allow", "uni-a")
    terms, _, groups = blocks("policies", "toml")
    (site.dir / "policies/uni-a.toml").write_text(filled(terms, {"sha256:…": home.json("info")["key"]}))
    (home.dir / "policies/uni-a.toml").write_text(groups)
    home.lidc("allow", "lab-d")
    allow, deny, block, check, test, evaluate = quoted("policies", "Commands")
    assert "BLAST here, on up to 64 CPUs" in shell(site, filled(allow, {"ORG": "uni-a"}))
    (tmp_path / "a.fa").write_text(f">a\n{'GATTACA' * 10}\n")
    there = shlex.quote('TARGET.Org == "lab-d"')
    shell(overlay["ada"], f"lidc run BLAST query=a.fa reference=a.fa --require {there}", tmp_path)

    shell(site, filled(f"{deny}\n{block}\n{allow}", {"ORG": "uni-a"}))
    assert "No mistakes" in shell(site, check)
    assert "lab-d/main: accepts it" in shell(site, test)
    values = {"--my KEY=EXPR": "--my Cpus=8", "KEY=EXPR": "Cpus=2", "EXPR": "'MY.Cpus - TARGET.Cpus'"}
    assert shell(site, filled(evaluate, values)) == "6\n"


@on_one_overlay
def test_an_admin_opts_in_to_executors(overlay, sites):
    """The page's programs are run by tests/frameworks/test_examples.py."""
    isolation_by("bubblewrap")
    site = sites.org("lab-e", "--sandbox", start=False)
    site.lidc("join", overlay["uni-a"].lidc("invite").stdout.strip())
    # There is no terminal to answer at.
    told = shell(site, filled(script("frameworks"), {"add python": "add python --yes"}))
    assert "Its users may run python here" in told


def test_an_admin_sets_up_invites_backs_up_and_retires(sites):
    hpc, gpu, ada = map(sites.folder, ("hpc", "gpu", "ada"))
    *setting_up, start = filled(blocks("admins", "sh")[0], {"0.0.0.0:6464": sites.address()}).splitlines()
    shell(hpc, "\n".join(setting_up))
    assert start == "lidc agent"
    hpc.start()

    invite_org, init, join_org, invite_cluster, join_cluster, invite_user, join_user, *rest = quoted(
        "admins", "Joining"
    )
    lab = sites.folder("lab-b")
    shell(lab, filled(init, {"…": f"--org lab-b --cluster k8s --listen {sites.address()}"}))
    for guest, invite, join in (
        (lab, invite_org, join_org),
        (gpu, invite_cluster, f"{join_cluster} --listen {sites.address()}"),
        (ada, invite_user, join_user),
    ):
        shell(guest, filled(join, {"TOKEN": shell(hpc, invite).strip()}))
    gpu.start()
    limit, deny = (command for command in rest if re.search("--apps|deny", command))
    assert "BLAST here, on up to 16 CPUs" in shell(hpc, filled(f"{limit}\n{deny}", {"ORG": "lab-b"}))
    *usage, audit = quoted("admins", "Usage and the audit log")
    assert "backend_id" in shell(hpc, "\n".join(usage))
    events = json.loads(shell(hpc, filled(audit, {"[--since WHEN] [--json]": "--since 1h --json"})))
    assert {"invited", "certified", "policy"} <= {entry["event"] for entry in events}

    _, retire, back_up_and_restore, _ = blocks("recovery", "sh")
    assert "Restored uni-a/hpc" in shell(hpc, back_up_and_restore)
    eventually(lambda: "uni-a/hpc" in [peer["cluster"] for peer in gpu.json("peers")])
    hpc.stop()
    assert "Retired uni-a/hpc" in shell(gpu, retire)


def test_the_admins_chores(sites):
    hpc, lab = sites.org("uni-a", apps={"sh.toml": SHELL_APP}), sites.org("lab-b", apps={})
    sites.connect(hpc, lab)
    bob = sites.folder("bob")
    bob.lidc("join", lab.lidc("invite", "--user", "bob").stdout.strip())
    job = bob.lidc("submit", "sh", "script=sleep 600").stdout.strip()
    eventually(lambda: bob.json("status", job)["state"] == "Running")
    _, seeing, stopping, pausing, *_ = blocks("admins", "sh")

    assert re.search(f"{job} +lab-b +bob +sh +Running", shell(hpc, seeing))
    assert job in shell(hpc, stopping)
    eventually(lambda: "it fills /scratch" in bob.json("status", job)["reason"])
    assert [row["job"] for row in bob.json("usage", "--jobs")] == [job]
    assert "No job runs or waits here" in shell(hpc, pausing)
    with open(hpc.dir / "policies/lab-b.toml", "a") as policy:
        policy.write(blocks("admins", "toml")[0])
    warnings = hpc.lidc("policy", "check").stderr
    assert re.findall(r"\[accept.(\w+)\] in .* has no effect", warnings) == ["slurm", "kubernetes"]
    hpc.lidc("deny", "lab-b")
    told = [(e["event"], e["subject"]) for e in hpc.json("audit") if e["detail"] == "by the admin"]
    assert (told[0], told[-1]) == (("allowed", "lab-b"), ("denied", "lab-b"))
