"""Real tools on real genomes, at another org, give what they give here; and the user's files stay hers."""

import gzip
import json
import subprocess
import threading
from pathlib import Path

import pytest

from tests.lake.scenes import tree, write
from tests.processes import SHELL_APP, Sites, eventually, unpack_genomes
from tests.requirements import missing, need_program

READS = Path("/usr/share/doc/bowtie2/examples/reads")
ALIGN = 'bowtie2 --no-head -x "$1/lambda" -1 "$2" -2 "$3" -S out.sam'
SORT = (
    'samtools faidx "$1" --fai-idx ref.fai; '
    'samtools view -u --no-PG -t ref.fai "$2" | samtools sort --no-PG -o out.bam; samtools index out.bam'
)
APPS = {
    "sh.toml": SHELL_APP,
    "align.toml": f"""
        name = "align"
        command = ["sh", "-c", '{ALIGN}', "sh", "{{index}}", "{{reads}}"]
        outputs = ["out.sam"]
        params = {{ index.type = "dir", reads.type = "files" }}
    """,
    "sort.toml": f"""
        name = "sort"
        command = ["sh", "-ec", '{SORT}', "sh", "{{reference}}", "{{sam}}"]
        outputs = ["out.bam*"]
        params = {{ reference.type = "file", sam.type = "file" }}
        resources.mem = "1GiB"
    """,
    "many.toml": """
        name = "many"
        command = ["cat", "{parts}"]
        stdout = "all.txt"
        params.parts.type = "files"
    """,
}
pytestmark = pytest.mark.xdist_group("right results")


@pytest.fixture(scope="module")
def orgs(tmp_path_factory):
    with Sites(tmp_path_factory.mktemp("orgs")) as sites:
        a, b = sites.org("a", apps={}), sites.org("b", start=False)
        for name, text in APPS.items():
            (b.dir / "apps" / name).write_text(text)
        sites.connect(a, b.start())
        eventually(lambda: a.sees(b) == "alive")
        yield a, b


@pytest.fixture
def ada(orgs, tmp_path, monkeypatch):
    monkeypatch.setattr(orgs[0], "cwd", tmp_path)
    return orgs[0]


def locally(folder, script, *arguments):
    folder.mkdir(parents=True, exist_ok=True)
    command = ["sh", "-ec", script, "sh", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout


def test_bowtie2_from_a_pattern_and_then_samtools_from_a_sheet_equal_local_runs(ada, tmp_path):
    for program in ("bowtie2", "samtools"):
        need_program(program)
    if not READS.exists():
        missing(f"{READS} (from Debian's bowtie2-examples)")
    unpack_genomes(tmp_path)
    locally(tmp_path / "index", "bowtie2-build -q ../lambda.fa lambda")
    for mate in (1, 2):
        lines = gzip.decompress((READS / f"reads_{mate}.fq.gz").read_bytes()).splitlines(keepends=True)
        for replicate in (1, 2):
            part = lines[4000 * (replicate - 1) : 4000 * replicate]
            (tmp_path / f"wt_R{replicate}_{mate}.fq").write_bytes(b"".join(part))

    refusal = ada.lidc("run", "align", "index=index", "--each", "reads=*.fq", status=2).stderr
    assert "'reads=*_{1,2}.fq'" in refusal
    each = ["align", "index=index", "--each", "reads=*_{1,2}.fq"]
    grouping = ["wt_R1  reads=wt_R1_1.fq wt_R1_2.fq", "wt_R2  reads=wt_R2_1.fq wt_R2_2.fq"]
    assert ada.lidc("submit", *each, "--dry-run").stdout.splitlines()[:2] == grouping
    aligned = ada.lidc("run", *each, "--out", "results")
    assert all(line in aligned.stderr for line in grouping)
    assert "overall alignment rate" in aligned.stderr
    (tmp_path / "step2.csv").write_text(
        "BioSample;file\r\n" + "".join(f"wt_R{n};results/wt_R{n}/out.sam\r\n" for n in "12")
    )
    columns = ["--column", "sample=BioSample", "--column", "sam=file"]
    ada.lidc("run", "sort", "reference=lambda.fa", "--each", "step2.csv", *columns, "--out", "results")

    for sample in ("wt_R1", "wt_R2"):
        here, there = tmp_path / "local" / sample, tmp_path / "results" / sample
        locally(here, ALIGN, tmp_path / "index", *(tmp_path / f"{sample}_{mate}.fq" for mate in "12"))
        locally(here, SORT, tmp_path / "lambda.fa", "out.sam")
        (here / "ref.fai").unlink()
        assert tree(there) == tree(here)
        assert (there / "out.bam.bai").stat().st_mtime_ns >= (there / "out.bam").stat().st_mtime_ns


def test_blast_from_a_pattern_equals_local_runs_and_never_takes_a_query_for_the_reference(ada, tmp_path):
    unpack_genomes(tmp_path)
    genome = (tmp_path / "ecoli.fa").read_text().splitlines()
    write(
        tmp_path,
        {
            f"genes/gene_{n}.fa": "\n".join([f">g{n}", *genome[900 * n : 900 * n + 20], ""]).encode()
            for n in (1, 2)
        },
    )
    ada.lidc("run", "BLAST", "--each", "genes/*.fa", status=2)
    ada.lidc("run", "BLAST", "--each", "genes/*.fa", "reference=ecoli.fa", "--out", "results")
    for gene in ("gene_1", "gene_2"):
        hits = locally(tmp_path, f"blastn -query genes/{gene}.fa -subject ecoli.fa -outfmt 6")
        assert hits and (tmp_path / "results" / gene / "hits.tsv").read_bytes() == hits


def test_out_spares_a_raw_file_and_names_the_way_on(ada, tmp_path):
    write(tmp_path, {"all.txt": b"raw\n", "x.out": b"mine\n"})
    assert "not submitted" in ada.lidc("run", "many", "parts=all.txt", "--out", ".", status=1).stderr
    refusal = ada.lidc("run", "sh", "script=echo theirs >x.out", "--out", ".", status=1).stderr
    assert tree(tmp_path) == {"all.txt": b"raw\n", "x.out": b"mine\n"}
    job = refusal.split("`lidc fetch ")[1].split()[0]
    assert ada.lidc("fetch", job, "--out", ".", "--overwrite").stdout == "x.out\n"
    assert (tmp_path / "x.out").read_text() == "theirs\n"


def test_a_partly_failed_batch_exits_1_and_only_paths_that_exist_are_printed(ada, tmp_path):
    (tmp_path / "s.csv").write_text("sample,script\ngood,echo >x.out\nempty,true\nbad,false\n")
    ran = ada.lidc("run", "sh", "--each", "s.csv", "--out", "r", status=1)
    assert ran.stdout == "r/good\n"
    assert "Completed with no outputs: empty" in ran.stderr
    batch = ran.stderr.split("Batch ")[1].split(":")[0]
    assert ada.lidc("fetch", batch, "--out", "again", status=1).stdout == "again/good/x.out\n"
    alone = ada.lidc("run", "sh", "script=true")
    assert (alone.stdout, alone.stderr.splitlines()[-1]) == ("", "The job made no outputs.")


def test_times_empty_folders_and_notes_on_links_reach_the_user(ada, tmp_path):
    script = "mkdir -p d.out/empty; touch -d @1000 d.out/old; ln -s /etc/hostname d.out/link"
    (tmp_path / "s.csv").write_text(f"sample,script\none,{script}\n")
    for words, folder in ((["--each", "s.csv"], "r/one"), ([f"script={script}"], "r")):
        assert "d.out/link" in ada.lidc("run", "sh", *words, "--out", "r").stderr
        assert sorted(path.name for path in (tmp_path / folder / "d.out").iterdir()) == ["empty", "old"]
        assert (tmp_path / folder / "d.out/old").stat().st_mtime == 1000
    assert ada.lidc("run", "sh", "script=mkdir only.out", "--out", "r").stdout == "r/only.out\n"


def test_a_sheet_is_run_again_in_full_after_the_program_behind_its_app_is_replaced(ada, orgs, tmp_path):
    (program := tmp_path / "bin/tool").parent.mkdir()
    program.write_text('#!/bin/sh\necho v1 "$1"\n')
    program.chmod(0o755)
    app = f'name = "tool"\ncommand = ["{program}", "{{text}}"]\nstdout = "o"\ncache = true\nparams.text.type = "string"'
    (orgs[1].dir / "apps/tool.toml").write_text(app)
    eventually(lambda: "tool" in ada.lidc("apps").stdout)
    (tmp_path / "s.csv").write_text("sample,text\na,a\n")
    first = ada.json("run", "tool", "--each", "s.csv", "--out", "r")["id"]
    program.write_text('#!/bin/sh\necho v2 "$1"\n')
    (tmp_path / "s.csv").write_text("sample,text\na,a\nb,b\n")
    assert (
        "The program behind tool has changed"
        in ada.lidc("run", "tool", "--each", "s.csv", "--out", "r").stderr
    )
    assert tree(tmp_path / "r") == {"a/o": b"v2 a\n", "b/o": b"v2 b\n"}
    assert "2 had completed before" in ada.lidc("run", "tool", "--each", "s.csv", "--out", "r").stderr
    ada.lidc("fetch", first, "--out", "first")
    assert tree(tmp_path / "first") == {"a/o": b"v1 a\n"}


def test_a_column_whose_limit_ends_a_job_is_named(ada, tmp_path):
    (tmp_path / "s.csv").write_text("sample,script,Time\nday1,sleep 60,1s\n")
    told = ada.lidc("run", "sh", "--each", "s.csv", status=1).stderr
    assert "the sheet's column 'Time' set that limit" in told
    ignored = ada.lidc("submit", "sh", "--each", "s.csv", "--column", "time=", "--dry-run", "--json").stdout
    assert json.loads(ignored)["samples"] == {"day1": {"script": ["sleep 60"]}}


def test_a_small_file_that_is_still_being_written_is_refused(ada, tmp_path):
    done = threading.Event()

    def grow():
        while not done.wait(0.01):
            with open(tmp_path / "reads.fq", "a") as file:
                file.write("ACGT\n")

    (writer := threading.Thread(target=grow)).start()
    try:
        eventually((tmp_path / "reads.fq").exists)
        assert "reads.fq changed while" in ada.lidc("run", "many", "parts=reads.fq", status=1).stderr
    finally:
        done.set()
        writer.join()


@pytest.mark.parametrize(("count", "repeats"), [(300, 5), pytest.param(2000, 1, marks=pytest.mark.long)])
def test_one_parameter_takes_very_many_files(ada, tmp_path, count, repeats):
    """In both cases the names alone come to more than 64 KiB."""
    stem = "a_rather_long_name_as_sequencers_write_them_" * repeats
    parts = {f"in/{stem}{n:04}.txt": b"%d\n" % n for n in range(count)}
    write(tmp_path, parts)
    ada.lidc("run", "many", *(f"parts={path}" for path in parts), "--out", "r")
    assert (tmp_path / "r/all.txt").read_bytes() == b"".join(parts.values())


def test_a_failure_can_be_looked_into(ada, tmp_path):
    script = "echo working; echo detail >tool.log; echo 'no such' sample >&2; exit 3"
    *_, error, last = ada.lidc("run", "sh", f"script={script}", status=1).stderr.splitlines()
    job = last.split()[2]
    assert error == "  | no such sample"
    assert f"`lidc logs {job}`" in last and f"`lidc fetch {job} --partial`" in last
    assert ada.lidc("logs", job, "--stdout", "--attempt", "1").stdout == "working\n"
    assert ada.lidc("logs", job, "--stderr").stdout == "no such sample\n"
    assert ada.lidc("fetch", job, "--partial").stdout == f"{job}.partial/tool.log\n"
    assert (tmp_path / f"{job}.partial/tool.log").read_text() == "detail\n"
    status = ada.json("status", job)
    assert status["peak_memory_bytes"] > 2**20 and 0 < status["cpu_seconds"] < 10
    assert "peak memory" in ada.lidc("status", job).stdout


def test_a_batchs_failed_samples_can_be_looked_into(ada, tmp_path):
    (tmp_path / "s.csv").write_text("sample,script\ngood,touch a.out\nbad,touch log; echo oops >&2; false\n")
    ran = ada.lidc("run", "sh", "--each", "s.csv", "--json", status=1)
    batch = json.loads(ran.stdout)["id"]
    assert "  bad | oops\n" in ran.stderr and f"`lidc fetch {batch} --partial`" in ran.stderr
    assert ada.lidc("fetch", batch, "--partial", "--out", "left").stdout == "left/bad/log\n"
