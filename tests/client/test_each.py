from pathlib import Path

import pytest

from lidc_agent.client.each import read_samples
from lidc_agent.client.sample import Sample
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer, Param
from lidc_agent.protocol.resources import Resources


def app(**params: Param) -> Offer:
    return Offer("app", "", bytes(32), params, Resources(1, 1))


BLAST = app(query=Param("file"), reference=Param("file"), eValue=Param("float", optional=True))
READS = app(reads=Param("files"))
MATES = app(r1=Param("file"), r2=Param("file"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def touch(names):
    for path in map(Path, names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def read(*each, offer=BLAST, given=("REFERENCE",), warn=pytest.fail):
    return read_samples(each, offer, given, warn)


def sheet(content, **options):
    Path("s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read("s.csv", **options)


def refusal(reader, *args, **options):
    with pytest.raises(UsageError) as caught:
        reader(*args, **options)
    return str(caught.value).replace(f"{Path.cwd()}/", "")


def brief(samples):
    return [
        (s.name, *(" ".join(values).replace(f"{Path.cwd()}/", "") for values in s.params.values()))
        for s in samples
    ]


def test_a_row_gives_parameters_and_settings_and_leaves_out_empty_cells(here):
    assert sheet("sample,query,evalue,cpu,mem\nrice,a.fa,1e-5,2,4GiB\n\noat,b.fa\n") == [
        Sample(
            "rice",
            "s.csv, line 2 (rice)",
            {"query": (f"{here}/a.fa",), "eValue": ("1e-5",)},
            {"cpu": "2", "mem": "4GiB"},
        ),
        Sample("oat", "s.csv, line 4 (oat)", {"query": (f"{here}/b.fa",)}, {}),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffsample,query\r\na,a.fa\r\nb,b.fa\r\n",
        "sample;query\ra;a.fa\rb;b.fa",
        " Sample \t QUERY\na\ta.fa\nb\tb.fa\n",
        "sep=|\nsample|query\na|a.fa\nb|b.fa\n",
        '"sample", "query"\n"a" , "a.fa"\n"b","b.fa"\n',
        ",,,\n,sample,query,\n,a,a.fa,\n,,,\n\n,b,b.fa,\n",
        "sample,query\na,a.fa,\nb,b.fa,\n",
        "Run 7, March\n# sample, query, and so on\nsample;query\na;a.fa\nb;b.fa\n",
        "#sample\tquery\na\ta.fa\nb\tb.fa\n",
        "sample,query\na,a.fa\nsample,query\nb,b.fa\n",
        "query\na.fa\nb.fa\n",
        "```csv\nquery\na.fa\nb.fa\n```\n",
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(content):
    assert brief(sheet(content)) == [("a", "a.fa"), ("b", "b.fa")]


def test_notes_are_ignored_with_one_warning_and_may_span_lines():
    warnings = []
    samples = sheet(',sample,tissue,timepoint\n0,a,"leaf,\nyoung",1\n1,b,root,2\n', warn=warnings.append)
    assert [s.place for s in samples] == ["s.csv, line 2 (a)", "s.csv, line 4 (b)"]
    assert warnings == ["s.csv: ignoring the columns that app does not take: column 1, 'tissue', 'timepoint'"]


def test_a_commented_row_is_skipped_with_a_warning():
    warnings = []
    assert brief(sheet("sample\n#a\nb\n", warn=warnings.append)) == [("b",)]
    assert warnings == ["s.csv: skipping the rows that begin with '#': 1, from line 2"]


@pytest.mark.parametrize(
    ("title", "meant"),
    [
        ("memory", "mem"),
        ("CPUs", "cpu"),
        ("mem (GB)", "mem"),
        ("refrence", "reference"),
        ("sample_id", "sample"),
    ],
)
def test_a_near_miss_of_a_column_is_refused(title, meant):
    assert refusal(sheet, f"query,{title}\na.fa,1\n") == (
        f"s.csv, line 1: app takes no column '{title}'; correct or rename it. Did you mean '{meant}'?"
    )


def test_a_whole_number_loses_the_point_that_a_data_frame_gave_it():
    samples = sheet("sample,hits,cpu\na,10.0,4.0\nb,1.000,\n", offer=app(hits=Param("int")))
    assert (brief(samples), samples[0].settings) == ([("a", "10"), ("b", "1.000")], {"cpu": "4"})


def test_a_last_row_named_total_is_kept_with_a_warning():
    warnings = []
    assert brief(sheet("sample\na\nTotal\n", warn=warnings.append)) == [("a",), ("Total",)]
    assert warnings == ["s.csv, line 3 (Total) is read as a sample; if it is a row of totals, delete it"]


def test_a_decimal_comma_becomes_a_point():
    (sample,) = sheet("sample;evalue;mem;time\na;0,001;1,5 GiB;2,25h\n")
    assert (sample.params, sample.settings) == ({"eValue": ("0.001",)}, {"mem": "1.5 GiB", "time": "2.25h"})


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("sample\né\n".encode("cp1252"), "s.csv: not UTF-8 text; save it as CSV UTF-8"),
        ("sample\na\n".encode("utf-16-le"), "s.csv: not UTF-8 text; save it as CSV UTF-8"),
        (b"PK\3\4\x14\0", "s.csv: not UTF-8 text; save it as CSV UTF-8"),
        ("", "s.csv: no row names 'sample' or a parameter of app (query, reference, eValue)"),
        ("sample,query\n,\n", "s.csv: no rows below the header on line 1"),
        ("query,Query\na,b\n", "s.csv, line 1: the column 'Query' is repeated"),
        ("sample,evalue\na,0,5\n", "s.csv, line 2: it has 3 cells and the header has 2"),
        ("sample,evalue,cpu\na,0,5,\nb,1,\n", "s.csv, line 2: it has 4 cells and the header has 3"),
        ('sample,query\na,"a.fa\nb,"b.fa"\n', "s.csv, line 2: a quote is not closed"),
        (
            "sample;mem\na;1,024MiB\n",
            "s.csv, line 2: mem: the comma in '1,024MiB' may mark decimals or thousands",
        ),
        ("sample,query\n,a.fa\n", "s.csv, line 2: it has no sample name"),
        ("sample\na\nA\n", "s.csv, line 3: the sample name 'A' is also that of line 2; change it"),
        (
            "query\nx/a.fa\ny/a.fq\n",
            "s.csv, line 3: the sample name 'a' is also that of line 2; add a 'sample'",
        ),
        ("sample\n..\n", "s.csv, line 2: the sample name '..' is not a plain folder name"),
        ("sample\na/b\n", "s.csv, line 2: the sample name 'a/b' is not a plain folder name"),
        ('sample\n"a\nb"\n', "s.csv, line 2: the sample name 'a\\nb' has a control character"),
        ("sample\n.lidc-x\n", "s.csv, line 2: the sample name '.lidc-x' begins with '.lidc-'"),
        ("sample\n" + "é" * 128, f"s.csv, line 2: the sample name '{'é' * 100}...' is longer than 255 bytes"),
        pytest.param("sample\n" + "a\n" * 10_001, "s.csv, line 10002: over the limit of 10,000", id="rows"),
        pytest.param(b"a" * (2**24 + 1), "s.csv: larger than a sheet's limit of 16 MiB", id="bytes"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_line_and_cause(content, start):
    assert refusal(sheet, content)[: len(start)] == start


def test_ten_bad_rows_are_named_and_the_rest_counted():
    lines = refusal(sheet, "sample\n" + "a/b\n" * 13).splitlines()
    assert [line.partition(":")[0] for line in lines] == [f"s.csv, line {n}" for n in range(2, 12)] + [
        "and 3 more"
    ]


@pytest.mark.parametrize(
    ("cell", "name", "value"),
    [
        ("../rice.v2.fastq.gz", "rice.v2", "rice.v2.fastq.gz"),
        ("reads\\a.fa", "a", "sub/reads/a.fa"),
        ("~/a.fa", "a", "/home/ann/a.fa"),
        ("lake:uni-a/refs/ecoli.fa@3", "ecoli", "lake:uni-a/refs/ecoli.fa@3"),
        ("job:abc/hits.tsv", "hits", "job:abc/hits.tsv"),
        ("/ndn/k8s/data/uni-a/x", "x", "/ndn/k8s/data/uni-a/x"),
    ],
)
def test_a_file_is_relative_to_the_sheet_and_names_its_row(cell, name, value, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    touch("sub/s.csv")
    Path("sub/s.csv").write_text(f"evalue,query\n1,{cell}\n")
    assert brief(read("sub/s.csv")) == [(name, "1", value)]


def test_a_row_without_files_is_named_by_its_first_value():
    assert brief(sheet("evalue\n0.5\n")) == [("0.5", "0.5")]


def test_an_accession_stays_as_it_is_unless_it_is_a_file(here):
    touch("SRR222")
    offer = app(reads=Param("files", accession=("lake:a/sra/{accession}.fa",)))
    samples = sheet("reads\nSRR111\nSRR222\nx/SRR333\n", offer=offer)
    assert [s.params["reads"] for s in samples] == [("SRR111",), (f"{here}/SRR222",), (f"{here}/x/SRR333",)]


def test_columns_and_globs_add_up_for_a_parameter_of_many_files():
    touch("r/a_10.fq r/a_2.fq r/b_1.fq")
    assert brief(sheet("sample,reads,reads\na,r/a_*.fq,x.fq\n", offer=READS)) == [
        ("a", "r/a_2.fq r/a_10.fq x.fq")
    ]
    assert refusal(sheet, "reads\nr/c*\n", offer=READS).startswith("s.csv, line 2: no file matches 'r/c*'")


@pytest.mark.parametrize(
    ("files", "pattern", "expected"),
    [
        ("s10.fa s2.fa.gz d.fa/x", "*.fa*", [("s2", "s2.fa.gz"), ("s10", "s10.fa")]),
        ("a.fa x/y/b.fq c.txt", "QUERY=**/*.{fa,fq}", [("a", "a.fa"), ("b", "x/y/b.fq")]),
        ("r/a/q/x.fq r/b/q/x.fq", "r/*/q/x.fq", [("a", "r/a/q/x.fq"), ("b", "r/b/q/x.fq")]),
        ("r/a/x.fq", "r/*/x.fq", [("a", "r/a/x.fq")]),
        ("s_1.fa s_2.fa", "*.fa", [("s_1", "s_1.fa"), ("s_2", "s_2.fa")]),
    ],
)
def test_each_match_for_one_file_is_a_sample(files, pattern, expected):
    touch(files)
    assert brief(read(pattern)) == expected


def test_a_folder_parameter_matches_only_folders(here):
    touch("r/a/x r/notes")
    assert read("r/*", offer=app(run=Param("dir"))) == [
        Sample("a", "sample a", {"run": (f"{here}/r/a",)}, {})
    ]


@pytest.mark.parametrize(
    "expected",
    [
        [("a", "a_R1.fq.gz a_R2.fq.gz"), ("b", "b_1.fq b_2.fq"), ("c", "c.1.fq c.2.fq")],
        [("a", " ".join(f"a_S1_L00{lane}_R{n}_001.fastq.gz" for lane in "12" for n in "12"))],
        [("a", "a_S1_R1_001.fq a_S1_R2_001.fq"), ("p_S1", "p_S1_R1.fq p_S1_R2.fq")],
        [("a", "a_S1_L001_R1_001.fq a_S1_L002_R1_001.fq")],
        [("a.trim", "a_R1.trim.fq a_R2.trim.fq")],
        [("a", "a/R1.fq a/R2.fq"), ("b", "b/R1.fq b/R2.fq")],
        [(f"s_{n}", f"s_{n}_1.fq s_{n}_2.fq") for n in (1, 2, 3)],
        [(f"sample_{n}", f"sample_{n}.fa") for n in range(1, 13)],
        [("a_1", "a_1.fa"), ("b_2", "b_2.fa")],
    ],
)
def test_mates_and_lanes_stay_together_and_numbered_samples_apart(expected):
    touch(" ".join(files for _, files in expected))
    assert brief(read("**/*.f*", offer=READS)) == expected


@pytest.mark.parametrize("mark", ["_R{}", "_{}", "_S1_L001_R{}_001"])
@pytest.mark.parametrize("keyed", [True, False])
def test_mates_go_to_two_parameters(mark, keyed):
    one, two = (mark.format(n) + ".fq" for n in "12")
    touch(f"a{one} a{two} b{one} b{two}")
    samples = read(*([f"r1=*{one}", f"r2=*{two}"] if keyed else ["*.fq"]), offer=MATES)
    assert brief(samples) == [(name, name + one, name + two) for name in "ab"]
    assert list(samples[0].params) == ["r1", "r2"]


def test_an_unmarked_file_among_pairs_runs_alone_with_a_warning(here):
    touch("a_1.fq a_2.fq b.fq")
    warnings = []
    assert brief(read("*.fq", offer=READS, warn=warnings.append)) == [("a", "a_1.fq a_2.fq"), ("b", "b.fq")]
    assert warnings == [f"files that are not of a pair run by themselves: 1, such as {here}/b.fq"]


def test_mates_for_one_file_run_apart_with_a_warning():
    touch("a_R1.fq a_R2.fq")
    warnings = []
    assert brief(read("*.fq", warn=warnings.append)) == [("a_R1", "a_R1.fq"), ("a_R2", "a_R2.fq")]
    assert warnings == [
        "the matches for 'query' look like paired reads, but it takes one file, so each runs by itself"
    ]


@pytest.mark.parametrize(
    ("each", "offer", "start"),
    [
        (["*.fq"], READS, "b_R1.fq has no mate, though other samples are paired"),
        (["*.fq"], MATES, "b_R1.fq has no mate, though other samples are paired"),
        (["r1=*_R1.fq", "r2=*_R2.fq"], MATES, "sample b has b_R1.fq and no match for 'r2'"),
        (
            ["*.fa"],
            MATES,
            "--each '*.fa' does not say which parameter it is for; write 'r1=*.fa' or 'r2=*.fa'",
        ),
        (["c.*"], BLAST, "c.fna: the sample name 'c' is also that of c.fa"),
        (["*.bam"], BLAST, "no file matches '*.bam'"),
        (
            ["qery=*.fa"],
            BLAST,
            "--each: app has no file parameter 'qery'; it has query, reference. Did you mean",
        ),
        (["gone.csv"], BLAST, "--each: there is no file 'gone.csv'"),
        (
            ["s.csv", "query=*.fa"],
            BLAST,
            "--each 's.csv' is read as a sheet, which goes with no other --each",
        ),
        (["{a,b}" * 14], BLAST, f"the braces of '{'{a,b}' * 14}' make over 10,000 patterns"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_cause(each, offer, start):
    touch("a_R1.fq a_R2.fq b_R1.fq c.fa c.fna s.csv")
    assert refusal(read, *each, offer=offer)[: len(start)] == start
