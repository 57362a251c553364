"""The shipped BLAST apps, against local runs of BLAST+ on real genomes."""

import codecs
import gzip
import os
import random
import re
import shutil
import subprocess
from itertools import count, product

import pytest

from lidc_agent.apps.catalog import shipped
from lidc_agent.apps.definition import read_app
from lidc_agent.apps.params import check_file, check_request
from lidc_agent.errors import UsageError
from tests.backends.jobs import run, stage
from tests.processes import unpack_genomes
from tests.requirements import need_program

APPS = {app.offer.name: app for app in map(read_app, shipped())}
CODONS = dict(
    zip(
        map("".join, product("TCAG", repeat=3)),
        "FFLLSSSSYY**CC*WLLLLPPPPHHQQRRRRIIIMTTTTNNKKSSRRVVVVAAAADDEEGGGG",
        strict=True,
    )
)


def fasta(**records):
    return "".join(f">{name}\n{sequence}\n" for name, sequence in records.items())


def translated(bases):
    return "".join(CODONS[bases[at : at + 3]] for at in range(0, len(bases) - 2, 3))


class Bench:
    """A folder with lambda.fa, ecoli.fa, and lambda's first gene (nu1) and second (A) as bases and protein."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, count()
        self.lambda_in_ecoli = unpack_genomes(folder).decode()
        self.bases = "".join((folder / "lambda.fa").read_text().splitlines()[1:])
        self.genes = {"nu1": self.bases[190:733], "A": self.bases[710:2633]}
        self.proteins = {name: translated(gene) for name, gene in self.genes.items()}
        self.write("genes.fa", fasta(**self.genes))
        self.write("proteins.fa", fasta(**self.proteins))

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def tool(self, *words, cwd="."):
        return subprocess.run(words, cwd=self.folder / cwd, check=True, capture_output=True, text=True).stdout

    def local(self, program, query, subject, *options):
        return self.tool(program, "-query", query, "-subject", subject, "-outfmt", "6", *options)

    def make_database(self, folder, source, name, kind="nucl", *options):
        (self.folder / folder).mkdir(exist_ok=True)
        self.tool("makeblastdb", "-in", f"../{source}", "-dbtype", kind, "-out", name, *options, cwd=folder)

    def job(self, app="BLAST", **params):
        """Returns the output, or None if the job failed, and the log."""
        files = {name: self.folder / params.pop(name) for name in ("query", "reference") if name in params}
        for name, path in files.items():
            check_file(APPS[app].offer, name, name, path)
        values = {name: (str(value),) for name, value in params.items()}
        task = stage(self.folder / f"job {next(self._numbers)}", APPS[app], values, files, cpu=2)
        if folder := params.get("database"):
            shutil.copytree(self.folder / folder, task.workspace.inputs / "database" / folder)
        succeeded = run(task).outcome == "succeeded"
        output = (task.workspace.work / APPS[app].outputs[0]).read_text() if succeeded else None
        return output, task.workspace.log.read_text()

    def refusal(self, app="BLAST", **params):
        output, log = self.job(app, **params)
        assert output is None
        return log


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("blast"))


def test_long_nucleotide_queries_give_what_blastn_gives_and_log_nothing(bench):
    assert bench.job(query="lambda.fa", reference="ecoli.fa") == (bench.lambda_in_ecoli, "")
    strict = bench.local("blastn", "lambda.fa", "ecoli.fa", "-evalue", "1e-300")
    assert bench.job(query="lambda.fa", reference="ecoli.fa", evalue="1e-300") == (strict, "")
    assert bench.lambda_in_ecoli != strict != ""


def test_all_subjects_are_reported_unless_a_limit_is_given(bench):
    bench.write("700.fa", fasta(**{f"s{n}": bench.bases[n % 50 : 600] for n in range(700)}))
    query = bench.write("piece.fa", fasta(piece=bench.bases[100:500]))
    everything = bench.local("blastn", query, "700.fa", "-max_target_seqs", "5000")
    assert len(everything.splitlines()) == 700
    assert bench.job(query=query, reference="700.fa") == (everything, "")
    bench.make_database("many", "700.fa", "db")
    assert len(bench.job(query=query, database="many")[0].splitlines()) == 700
    hits, log = bench.job(query=query, reference="700.fa", max_target_seqs=2)
    assert hits == bench.local("blastn", query, "700.fa", "-max_target_seqs", "2")
    assert "Warning: [blastn]" in log


@pytest.mark.parametrize("size", [12, 22, 30, 49])
def test_a_primer_is_found(bench, size):
    query = bench.write("primer.fa", fasta(primer=bench.bases[1000 : 1000 + size]))
    hits, log = bench.job(query=query, reference="lambda.fa")
    assert hits == bench.local("blastn", query, "lambda.fa", "-task", "blastn-short")
    assert f"\t1001\t{1000 + size}\t" in hits
    assert "task=blastn-short" in log


@pytest.mark.parametrize("layout", ["{n}{a}", "{a}\n{n}", "{a}{n}{b}N{a}"])
def test_unknown_bases_do_not_make_a_primer_long(bench, layout):
    sequence = layout.format(n="N" * 40, a=bench.bases[1000:1022], b=bench.bases[2000:2022])
    query = bench.write("padded.fa", fasta(primer=sequence))
    hits, _ = bench.job(query=query, reference="lambda.fa")
    assert hits == bench.local("blastn", query, "lambda.fa", "-task", "blastn-short")
    assert "\t1001\t1022\t" in hits


def test_short_subjects_are_found(bench):
    primers = bench.write("primers.fa", fasta(a=bench.bases[1000:1022], b="N" * 40 + bench.bases[2000:2022]))
    hits, _ = bench.job(query="lambda.fa", reference=primers)
    assert hits == bench.local("blastn", "lambda.fa", primers, "-task", "blastn-short")
    bench.make_database("primers", primers, "db")
    for found in (hits, bench.job(query="lambda.fa", database="primers")[0]):
        assert "\t1001\t1022\t" in found and "\t2001\t2022\t" in found


def test_short_subjects_among_long_ones_need_a_task_unless_they_are_few(bench):
    primer = fasta(primer=bench.bases[1000:1022])
    mixed = bench.write("some.fa", fasta(**bench.genes) + primer)
    assert "Add task=blastn-short" in bench.refusal(query="lambda.fa", reference=mixed)
    contigs = fasta(**{f"c{n}": bench.bases[n * 500 : n * 500 + 500] for n in range(20)})
    assembly = bench.write("assembly.fa", contigs + primer)
    hits, log = bench.job(query="genes.fa", reference=assembly)
    assert (hits, "may miss them" in log) == (bench.local("blastn", "genes.fa", assembly), True)


def test_a_guess_at_the_kind_that_the_other_file_does_not_share_is_refused(bench):
    peptide = bench.write("peptide.fa", fasta(peptide="GATGKGNACAYDSAATTGN"))
    inosine = bench.write("inosine.fa", fasta(primer="GCIGAYTTYGGIYTIKSIMG"))
    for query, reference in ((peptide, "proteins.fa"), ("proteins.fa", peptide), (inosine, "lambda.fa")):
        assert "Add program=" in bench.refusal(query=query, reference=reference)
    holder = bench.write("holder.fa", fasta(protein=f"{bench.proteins['nu1']}GATGKGNACAYDSAATTGN"))
    assert "\t100.000\t19\t" in bench.job(query=peptide, reference=holder, program="blastp")[0]


def test_a_degenerate_primer_is_not_taken_for_a_peptide(bench):
    query = bench.write("primer.fa", fasta(primer=f"RYSW{bench.bases[1000:1016]}KMV"))
    assert "\t1001\t1016\t" in bench.job(query=query, reference="lambda.fa")[0]


def test_short_and_long_queries_in_one_file_each_get_their_task_and_keep_their_order(bench):
    bases, expected, text = bench.bases, "", ""
    records = [("a", bases[:22]), ("b", bases[:50]), ("empty", ""), ("a", bases[900:1500])]
    records += [("none", "".join(random.Random(1).choices("ACGT", k=200))), ("c", bases[3000:3049])]
    for name, sequence in records:
        text += (record := fasta(**{name: sequence}))
        task = "blastn-short" if len(sequence) < 50 else "megablast"
        if sequence:
            expected += bench.local("blastn", bench.write("one.fa", record), "lambda.fa", "-task", task)
    hits, log = bench.job(query=bench.write("mixed.fa", text), reference="lambda.fa")
    assert hits == expected
    assert "empty: Sequence contains no data" in log
    plain = bench.local("blastn", "mixed.fa", "lambda.fa")
    assert bench.job(query="mixed.fa", reference="lambda.fa", task="megablast")[0] == plain


@pytest.mark.parametrize(
    ("program", "query", "reference"),
    [
        ("blastp", "proteins.fa", "proteins.fa"),
        ("blastx", "genes.fa", "proteins.fa"),
        ("tblastn", "proteins.fa", "lambda.fa"),
    ],
)
def test_the_program_follows_from_the_kinds_of_sequence(bench, program, query, reference):
    expected = bench.local(program, query, reference)
    hits, log = bench.job(query=query, reference=reference)
    assert (hits, f"Searched with {program}" in log) == (expected, True)
    assert bench.job(query=query, reference=reference, program=program) == (expected, "")
    assert "nu1\t" in expected


@pytest.mark.parametrize(
    ("params", "command"),
    [
        ({"program": "tblastx"}, ["tblastx"]),
        ({"task": "dc-megablast"}, ["blastn", "-task", "dc-megablast"]),
        ({"program": "blastn", "task": "blastn"}, ["blastn", "-task", "blastn"]),
    ],
)
def test_a_program_or_task_that_is_given_is_used(bench, params, command):
    expected = bench.local(command[0], "genes.fa", "lambda.fa", *command[1:])
    assert bench.job(query="genes.fa", reference="lambda.fa", **params) == (expected, "")


def test_a_peptide_is_searched_with_the_task_for_short_proteins(bench):
    query = bench.write("peptide.fa", fasta(peptide=bench.proteins["A"][20:32]))
    expected = bench.local("blastp", query, "proteins.fa", "-task", "blastp-short")
    assert bench.job(query=query, reference="proteins.fa")[0] == expected != ""


@pytest.mark.parametrize(
    ("query", "reference", "params", "words"),
    [
        ("proteins.fa", "lambda.fa", {"program": "blastn"}, "proteins.fa holds protein sequences"),
        ("genes.fa", "proteins.fa", {"task": "megablast"}, "proteins.fa holds protein sequences"),
        ("genes.fa", "proteins.fa", {"program": "blastp"}, "genes.fa holds nucleotide sequences"),
        ("genes.fa", "lambda.fa", {"program": "blastn", "task": "blastp"}, "belongs to blastp"),
        ("both.fa", "lambda.fa", {}, "both.fa seems to mix"),
        ("genes.fa", "both.fa", {}, "both.fa seems to mix"),
        ("unclear.fa", "lambda.fa", {}, "It is not clear whether"),
    ],
)
def test_sequences_of_the_wrong_or_of_no_clear_kind_are_refused(bench, query, reference, params, words):
    bench.write("both.fa", fasta(gene=bench.genes["A"], protein=bench.proteins["A"]))
    bench.write("unclear.fa", fasta(x="MKWHRSDVYK"))
    assert words in bench.refusal(query=query, reference=reference, **params)


FORMS = {
    "gzip": gzip.compress,
    "gzip in blocks": lambda text: b"".join(
        gzip.compress(text[at : at + 9000]) for at in range(0, len(text) + 9000, 9000)
    ),
    "marks": lambda text: text.replace(b">", codecs.BOM_UTF8 + b">"),
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "all at once": lambda text: gzip.compress(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n").rstrip()),
    "long headers": lambda text: re.sub(rb">.*", lambda found: found[0].ljust(10_000) + b" x>" * 5000, text),
    "unwrapped": lambda text: re.sub(rb"(?<=[ACGT]{10})\n(?=[ACGT])", b"", text),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_have_them_give_the_same_hits(bench, form):
    query = bench.write("my $query.fa", FORMS[form]((bench.folder / "genes.fa").read_bytes()))
    genomes = (bench.folder / "ecoli.fa").read_bytes()[:1_300_000] + b"\n" + fasta(l=bench.bases).encode()
    expected = bench.local("blastn", "genes.fa", bench.write("two.fa", genomes))
    reference = bench.write("-génome 1.fa", FORMS[form](genomes))
    assert bench.job(query=query, reference=reference) == (expected, "")


def test_damage_beyond_what_the_check_reads_fails_the_job(bench):
    genome = (bench.folder / "ecoli.fa").read_bytes()
    cut = bench.write("cut.fa.gz", gzip.compress(genome, 1)[:-1000])
    assert "cut.fa.gz is damaged" in bench.refusal(query="genes.fa", reference=cut)
    joined = bench.write("joined.fa", genome.rstrip() + b">second\nACGT\n")
    assert "does not begin its line: >second" in bench.refusal(query="genes.fa", reference=joined)


@pytest.mark.parametrize(
    ("content", "words"),
    [(gzip.compress(b"@read\nACGT\n+\nIIII\n"), "FASTQ"), (gzip.compress(b">a\nACGT\n")[:-9], "damaged")],
    ids=["fastq", "cut"],
)
def test_gzip_is_checked_for_what_it_holds(bench, content, words):
    with pytest.raises(UsageError, match=words):
        bench.job(query=bench.write("x.gz", content), reference="lambda.fa")


def test_a_database_in_volumes_and_a_folder_with_spaces(bench):
    bench.write("two.fa", (bench.folder / "ecoli.fa").read_text() + fasta(phage=bench.bases))
    bench.make_database("my volumes", "two.fa", "genomes.v1", "nucl", "-max_file_sz", "1MB", "-parse_seqids")
    assert (bench.folder / "my volumes/genomes.v1.01.nin").exists()
    expected = bench.tool(
        "blastn", "-query", "../lambda.fa", "-db", "genomes.v1", "-outfmt", "6", cwd="my volumes"
    )
    assert bench.job(query="lambda.fa", database="my volumes") == (expected, "")
    (bench.folder / "my volumes/genomes.v1.01.nin").unlink()
    assert "lists genomes.v1.01, which is not in" in bench.refusal(query="lambda.fa", database="my volumes")


def test_one_of_several_databases_must_be_named_unless_an_alias_joins_them(bench):
    def subjects(**params):
        hits = bench.job(query="genes.fa", database="several", **params)[0]
        return {row.split("\t")[1][:3] for row in hits.splitlines()}

    bench.make_database("several", "genes.fa", "genes", "nucl", "-blastdb_version", "4")
    bench.make_database("several", "lambda.fa", "phage", "nucl", "-blastdb_version", "4")
    for path in (bench.folder / "several").glob("phage.*"):
        path.rename(path.with_name(f"my {path.name}"))
    log = bench.refusal(query="genes.fa", database="several")
    assert "genes (nucl), my phage (nucl). Choose one with database_name=" in log
    assert "named x" in bench.refusal(query="genes.fa", database="several", database_name="x")
    bench.write("several/all.nal", 'TITLE all\nDBLIST genes "my phage"\n')
    assert (subjects(), subjects(database_name="my phage")) == ({"nu1", "A", "gi|"}, {"gi|"})
    bench.write("several/all.nal", f"TITLE all\nDBLIST {bench.folder}/several/genes\n")
    assert "which is not in its folder" in bench.refusal(query="genes.fa", database="several")


def test_a_protein_database_chooses_the_program(bench):
    bench.make_database("prot", "proteins.fa", "db", "prot")
    for program, query in (("blastp", "proteins.fa"), ("blastx", "genes.fa")):
        expected = bench.tool(program, "-query", query, "-db", "prot/db", "-outfmt", "6")
        assert bench.job(query=query, database="prot")[0] == expected != ""
    assert "has no nucl database" in bench.refusal(query="genes.fa", database="prot", program="blastn")


def test_a_folder_with_no_database_is_refused(bench):
    (bench.folder / "nothing").mkdir()
    assert "holds no BLAST database" in bench.refusal(query="genes.fa", database="nothing")


def test_it_runs_with_the_tools_of_busybox(bench, tmp_path, monkeypatch):
    for name in ("sh", "awk", "gzip", "cat", "head", "tr", "sed", "fold", "grep"):
        (tmp_path / name).symlink_to(need_program("busybox"))
    query = bench.write("mixed.fa", fasta(short=bench.bases[:22], long=bench.bases[:500]))
    packed = bench.write("mixed.gz", FORMS["all at once"]((bench.folder / query).read_bytes()))
    bench.make_database("phage", "lambda.fa", "db")
    expected = bench.job(query=query, database="phage")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert bench.job(query=packed, database="phage") == expected
    assert "short\t" in expected[0]


@pytest.mark.parametrize(
    ("app", "params", "words"),
    [
        ("BLAST", {"query": "q"}, "add reference=FILE or database=FOLDER"),
        ("BLAST", {"query": "q", "reference": "r", "database": "d"}, "only one of"),
        ("BLAST", {"query": "q", "reference": "r", "evalue": "0"}, "evalue"),
        ("BLAST", {"query": "q", "reference": "r", "program": "rm"}, "not one of"),
        ("Magic-BLAST", {"sra": "SRR1237994"}, "add reference=FILE or database=FOLDER"),
        ("Magic-BLAST", {"sra": "kidney", "reference": "r"}, "not an SRA run accession"),
    ],
)
def test_a_wrong_request_is_refused_before_it_runs(app, params, words):
    with pytest.raises(UsageError, match=words):
        check_request(APPS[app].offer, {name: (value,) for name, value in params.items()})


def test_magic_blast_is_given_a_database_or_a_reference_that_blast_can_read(bench, tmp_path, monkeypatch):
    """Magic-BLAST is not packaged and needs NCBI, so blastn takes its place, with the options that they share."""
    wrapper = tmp_path / "magicblast"
    wrapper.write_text(
        f'#!/bin/sh\nexec blastn -query {bench.folder}/genes.fa "$3" "$4" -outfmt 6 -out "$8"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    packed = bench.write("lambda.fa.gz", FORMS["all at once"]((bench.folder / "lambda.fa").read_bytes()))
    bench.make_database("for magic", "lambda.fa", "db")
    expected = bench.local("blastn", "genes.fa", "lambda.fa"), ""
    assert bench.job("Magic-BLAST", sra="SRR1237994", reference=packed) == expected
    assert bench.job("Magic-BLAST", sra="SRR1237994", database="for magic") == expected
    assert "holds proteins" in bench.refusal("Magic-BLAST", sra="SRR1237994", reference="proteins.fa")


def test_both_apps_have_the_same_functions():
    def functions(name):
        return set(re.findall(r"^\w+\(\) \{\n.*?^\}", APPS[name].command[2], re.MULTILINE | re.DOTALL))

    assert set() < functions("Magic-BLAST") < functions("BLAST")
