import re
import shlex
from pathlib import Path
from unicodedata import normalize

import pytest

from lidc_agent.client.samples.sample import Sample
from lidc_agent.protocol.offer import Param
from tests.client.sample_files import (
    MATE_LISTS,
    MATES,
    READS,
    app,
    brief,
    ignore,
    read,
    refusal,
    sheet,
    touch,
)

BOTH = ("query", "reference")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def proposed_columns(told):
    return [shlex.split(word)[0] for word in re.findall(r"--column ('[^']*'|[^\s,]+)", told)]


def test_a_row_gives_parameters_and_settings_and_leaves_out_empty_cells(here):
    assert sheet("sample,query,evalue,cpu,mem\nrice,a.fa,1e-5,2,4GiB\n\noat,b.fa\n") == [
        Sample(
            "rice",
            "s.csv, line 2 (rice)",
            {"query": (f"{here}/a.fa",), "eValue": ("1e-5",)},
            {"cpu": "2", "mem": "4GiB"},
            {"cpu": "cpu", "mem": "mem"},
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
        "Reference,hg38\nSample name,see below\nsample,query,cpu\na,a.fa,\nb,b.fa,\n",
        "Sample_ID,query\na,a.fa\nb,b.fa\n",
        "[Header]\nQuery,all\n[Reads]\n151\n[Data]\nSample_ID,query\na,a.fa\nb,b.fa\n[Cloud_Data]\nx,y\n",
        "```csv\nquery\na.fa\nb.fa\n```\n",
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(content):
    assert brief(sheet(content)) == [("a", "a.fa"), ("b", "b.fa")]


def test_notes_are_ignored_with_one_warning_and_may_span_lines():
    warnings = []
    samples = sheet(',query,tissue,timepoint\n0,a,"leaf,\nyoung",1\n1,b,root,2\n', warn=warnings.append)
    assert [s.place for s in samples] == ["s.csv, line 2 (a)", "s.csv, line 4 (b)"]
    assert warnings == [
        "warning: s.csv: ignoring the columns that app does not take: column 1, 'tissue', 'timepoint'"
    ]


def test_a_commented_row_is_skipped_with_a_warning():
    warnings = []
    assert brief(sheet("query\n#a\nb\n", warn=warnings.append)) == [("b", "b")]
    assert warnings == ["warning: s.csv: skipping the rows that begin with '#': 1, from line 2"]


@pytest.mark.parametrize(
    ("title", "meant"),
    [
        ("memory", "mem"),
        ("CPUs", "cpu"),
        ("mem (GB)", "mem"),
        ("refrence", "reference"),
        ("Reference_File", "reference"),
        ("e-value", "eValue"),
        ("Time limit", "time"),
    ],
)
def test_a_near_miss_of_a_column_is_refused_with_the_options_that_settle_it(title, meant):
    cell = {"mem": "1GiB", "time": "1h"}.get(meant, "1")
    content = f"query,{title}\na.fa,{cell}\n"
    told = refusal(sheet, content)
    assert told.startswith(f"s.csv, line 1: app takes no column '{title}'; if you meant '{meant}', add")
    assert proposed_columns(told) == [f"{meant}={title}", f"{meant}="]
    for column in proposed_columns(told):
        (sample,) = sheet(content, columns=[column], warn=ignore)
        assert (meant in sample.params | sample.settings) == column.endswith(title)


def test_a_whole_number_loses_the_point_that_a_data_frame_gave_it():
    samples = sheet("sample,hits,cpu\na,10.0,4.0\nb,1.000,\n", offer=app(hits=Param("int")))
    assert (brief(samples), samples[0].settings) == ([("a", "10"), ("b", "1.000")], {"cpu": "4"})


def test_a_round_number_is_read_as_r_writes_it_but_not_as_excel_rounds_it():
    samples = sheet("sample,hits\na,1e+05\nb,1.23E+11\n", offer=app(hits=Param("int")))
    assert brief(samples) == [("a", "100000"), ("b", "1.23E+11")]


def test_a_last_row_named_total_is_kept_with_a_warning():
    warnings = []
    assert brief(sheet("sample,query\na,x\nTotal,\n", warn=warnings.append)) == [("a", "x"), ("Total",)]
    assert warnings == [
        "warning: s.csv, line 3 (Total) is read as a sample; if it is a row of totals, delete it"
    ]


def test_a_decimal_comma_becomes_a_point():
    (sample,) = sheet("sample;evalue;mem;time\na;0,001;1,5 GiB;2,25h\n", given=BOTH)
    assert (sample.params, sample.settings) == ({"eValue": ("0.001",)}, {"mem": "1.5 GiB", "time": "2.25h"})


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("sample\na\n".encode("utf-16-le"), "s.csv: neither text nor an .xlsx workbook"),
        (b"PK\3\4\x14\0", "s.csv: neither text nor an .xlsx workbook"),
        ("", "s.csv: the sheet is empty"),
        ("sample,query\n,\n", "s.csv: no rows below the header on line 1"),
        ("query,Query\na,b\n", "s.csv, line 1: the column 'Query' is repeated"),
        ("sample,evalue\na,0,5\n", "s.csv, line 2: it has 3 cells and the header has 2"),
        ("sample,evalue,cpu\na,0,5,\nb,1,\n", "s.csv, line 2: it has 4 cells and the header has 3"),
        ('sample,query\na,"a.fa\nb,"b.fa"\n', "s.csv, line 2: a quote is not closed"),
        (
            "query;mem\na;1,024MiB\n",
            "s.csv, line 2: mem: the comma in '1,024MiB' may mark decimals or thousands",
        ),
        ("sample,query\n,a.fa\n", "s.csv, line 2: it has no sample name"),
        ("sample,query\na,x\nA,y\n", "s.csv, line 3: the sample name 'A' is also that of line 2; change it"),
        (
            "query\nx/a.fa\ny/a.fq\n",
            "s.csv, line 3: the sample name 'a' is also that of line 2; add a 'sample'",
        ),
        ("sample,query\n..,x\n", "s.csv, line 2: the sample name '..' is not a plain folder name"),
        ("sample,query\na/b,x\n", "s.csv, line 2: the sample name 'a/b' is not a plain folder name"),
        ('sample,query\n"a\nb",x\n', "s.csv, line 2: the sample name 'a\\nb' has a control character"),
        ("sample,query\n.lidc-x,x\n", "s.csv, line 2: the sample name '.lidc-x' begins with '.lidc-'"),
        (
            "query,sample\nx," + "é" * 128,
            f"s.csv, line 2: the sample name '{'é' * 100}...' is longer than 255 bytes",
        ),
        pytest.param(
            "query\n" + "\n".join(map(str, range(10_001))),
            "s.csv, line 10002: over the limit of 10,000",
            id="rows",
        ),
        pytest.param(b"a" * (2**24 + 1), "s.csv: larger than a sheet's limit of 16 MiB", id="bytes"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_line_and_cause(content, start):
    assert refusal(sheet, content, given=BOTH)[: len(start)] == start


def test_ten_bad_rows_are_named_and_the_rest_counted():
    lines = refusal(sheet, "sample,query\n" + "a/b,x\n" * 13).splitlines()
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
    assert brief(sheet("evalue\n0.5\n", given=BOTH)) == [("0.5", "0.5")]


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "Müller µ", "œuf €5", "ÿ"])
def test_text_is_read_in_each_encoding_that_excel_writes(encoding, name):
    assert brief(sheet(f"sample\tquery\r\n{name}\t{name}.fa\r\n".encode(encoding))) == [(name, f"{name}.fa")]


@pytest.mark.parametrize(("on_disk", "typed"), [("NFC", "NFD"), ("NFD", "NFC")])
@pytest.mark.parametrize("cell", ["été/rené.fq", "été/rené*", "ét?/ren?.fq", "**/*é.fq"])
def test_an_accent_matches_whether_it_is_composed_or_not(on_disk, typed, cell):
    touch(file := normalize(on_disk, "été/rené.fq"))
    ((name, found),) = brief(sheet(normalize(typed, f"reads\n{cell}\n"), offer=READS))
    assert name == "rené" and Path(found).samefile(file)


@pytest.mark.parametrize("cell", ["run/../ref.txt", "run/../ref*", "r?n/../ref.txt"])
def test_two_dots_after_a_link_lead_where_they_do_in_a_shell(cell):
    touch("ref.txt disk/ref.txt disk/run7/x")
    Path("run").symlink_to("disk/run7")
    assert brief(sheet(f"reads\n{cell}\n", offer=READS)) == [("ref", "disk/ref.txt")]


def test_two_dots_do_not_undo_a_folder_that_is_missing():
    touch("ref.txt")
    assert brief(sheet("query\ngone/../ref.txt\n")) == [("ref", "gone/../ref.txt")]


def test_a_link_keeps_its_own_name():
    touch("store/0a1b")
    Path("liver.fa").symlink_to("store/0a1b")
    assert brief(sheet("query\nstore/../liver.fa\n")) == [("liver", "liver.fa")]


def test_folders_that_differ_after_a_dot_are_two_samples():
    samples = sheet("run\nliver.ctrl\nliver.drug/\n", offer=app(run=Param("dir")))
    assert [sample.name for sample in samples] == ["liver.ctrl", "liver.drug"]


@pytest.mark.parametrize(
    ("offer", "expected"),
    [
        (READS, [("a", "a1_R1.fq a1_R2.fq a2_R1.fq a2_R2.fq"), ("b", "b.fq")]),
        (MATE_LISTS, [("a", "a1_R1.fq a2_R1.fq", "a1_R2.fq a2_R2.fq"), ("b", "b.fq")]),
    ],
)
@pytest.mark.parametrize("header", ["sample,lane,fastq_1,fastq_2", "sample_name,unit_name,fq1,fq2"])
def test_a_pipelines_sheet_runs_with_the_options_that_its_refusal_gives(offer, expected, header):
    content = f"{header}\na,1,a1_R1.fq,a1_R2.fq\nb,1,b.fq,\na,2,a2_R1.fq,a2_R2.fq\n"
    columns = proposed_columns(refusal(sheet, content, offer=offer))
    samples = sheet(content, offer=offer, columns=columns, warn=ignore)
    assert brief(samples) == expected
    assert samples[0].place == "s.csv, lines 2, 4 (a)"


def test_headers_that_resemble_sample_are_neither_ignored_nor_guessed_at():
    content = "Run,BioSample,BioSampleModel,Sample Name,SRA Study\nSRR000001,SAMN01,x,leaf,SRP1\n"
    options = {"offer": app(sra=Param("string")), "warn": ignore}
    columns = proposed_columns(refusal(sheet, content, columns=["sra=Run"], **options))
    assert columns == ["sample=BioSample", "sample=Sample Name", "sample="]
    names = [sheet(content, columns=["sra=run", column], **options)[0].name for column in columns]
    assert names == ["SAMN01", "leaf", "SRR000001"]


@pytest.mark.parametrize("title", ["BioSample", "sample_alias", "Samples", "smaple", "Sample #"])
def test_a_header_like_sample_is_not_passed_over_for_file_names(title):
    assert f"sample={title}" in proposed_columns(refusal(sheet, f"{title},query\na,x.fa\n"))


def test_a_column_may_be_read_under_another_name():
    offer = app(query=Param("file"), hours=Param("string"))
    (sample,) = sheet(
        "Plate 7\nid,fasta,time,RAM\na,x.fa,2h,1GiB\n",
        offer=offer,
        columns=["SAMPLE=ID", "query=fasta", "hours=time", "mem=RAM"],
    )
    assert brief([sample]) == [("a", "x.fa", "2h")]
    assert (sample.settings, sample.headers) == ({"mem": "1GiB"}, {"mem": "RAM"})


def test_the_column_that_names_the_samples_still_sets_its_parameter():
    assert brief(sheet("query,evalue\nx.fa,5\n", columns=["sample=evalue"])) == [("5", "x.fa", "5")]


def test_a_second_column_of_reads_is_not_dropped():
    content = "reads,reads2\na.fq,b.fq\n"
    columns = proposed_columns(refusal(sheet, content, offer=READS))
    assert columns == ["reads=reads", "reads=reads2", "reads=reads"]
    assert brief(sheet(content, offer=READS, columns=columns[:2])) == [("a", "a.fq b.fq")]


@pytest.mark.parametrize(
    ("columns", "start"),
    [
        (["query"], "--column 'query' is not NAME=HEADER"),
        (
            ["fasta=query"],
            "--column 'fasta=query': app has no 'fasta'; before the '=' goes one of sample, query",
        ),
        (
            ["query=fast"],
            "s.csv, line 1: --column query=fast names no column; the headers are 'sample', 'fasta'",
        ),
        (["query=fasta", "QUERY=sample"], "--column is given twice for 'query'"),
        (["query=fasta", "query="], "--column is given twice for 'query'"),
    ],
)
def test_a_bad_column_option_is_refused(columns, start):
    assert refusal(sheet, "sample,fasta\na,a.fa\n", columns=columns).startswith(start)


@pytest.mark.parametrize(
    "content",
    ["sample\na\nb\n", "sample,fasta\na,a.fa\n", "sample,query\na,\nb,\n", "sample,cpu\na,1\n", "x\ny\n"],
)
def test_a_sheet_that_sets_no_parameter_is_refused(content):
    told = refusal(sheet, content, given=BOTH)
    assert told.startswith("s.csv: no column sets a parameter of app") and "--column" in told


def test_the_columns_that_set_sizes_are_named():
    lines = []
    (sample,) = sheet("query,Time,gpu\na.fa,1-00:00:00,\n", warn=lines.append)
    assert (sample.settings, sample.headers) == ({"time": "1-00:00:00"}, {"time": "Time"})
    assert lines == [
        "s.csv: the column 'Time' sets each job's limit on run time; if it means something else, add --column time="
    ]


@pytest.mark.parametrize(("name", "cell"), [("time", "24"), ("mem", "8")])
def test_a_bare_number_gets_no_unit_and_its_column_can_be_turned_off(name, cell):
    content = f"query,{name}\na.fa,{cell}\n"
    assert sheet(content)[0].settings == {name: cell}
    assert sheet(content, columns=[f"{name}="], warn=ignore)[0].settings == {}


def test_lanes_share_the_values_and_files_that_every_row_repeats():
    offer = app(reads=Param("files"), index=Param("files"), k=Param("int"))
    (sample,) = sheet("sample,reads,index,k,mem\na,1.fq,x.idx,3,\na,2.fq,x.idx,3,1G\n", offer=offer)
    assert (brief([sample]), sample.settings) == ([("a", "1.fq 2.fq", "x.idx", "3")], {"mem": "1G"})


def test_patterns_in_two_columns_keep_the_mates_in_step():
    touch("a_L1_R1.fq a_L1_R2.fq a_L2_R1.fq a_L2_R2.fq")
    assert brief(sheet("sample,reads,reads\na,a_*R1.fq,a_*R2.fq\n", offer=READS)) == [
        ("a", "a_L1_R1.fq a_L1_R2.fq a_L2_R1.fq a_L2_R2.fq")
    ]


@pytest.mark.parametrize(
    ("offer", "content", "cause"),
    [
        (MATES, "sample,r1,r2\na,1.fq,2.fq\na,3.fq,4.fq", "the sample name 'a' is also that of line 2"),
        (READS, "reads\nx/a.fq\ny/a.fq", "the sample name 'a' is also that of line 2"),
        (READS, "sample,reads\na,1.fq\nA,2.fq", "the sample name 'A' is also that of line 2"),
        (READS, "sample,reads,time\na,1.fq,2h\na,2.fq,4h", "the rows differ in 'time'"),
        (READS, "patient,sample,reads\np,normal,1.fq\nq,normal,2.fq", "the rows differ in 'patient'"),
        (app(reads=Param("files"), k=Param("int")), "sample,reads,k\na,1.fq,3\na,2.fq,", "differ in 'k'"),
        (READS, "sample,reads,reads\na,1.fq,2.fq\na,3.fq,", "'reads' is empty on line 3"),
        (MATE_LISTS, "sample,r1,r2\na,1.fq,\na,3.fq,4.fq", "'r2' is empty on line 2"),
        (READS, "sample,reads\na,1.fq\na,1.fq", "'reads' has the same file, 1.fq"),
        (MATE_LISTS, "sample,r1,r2\na,1.fq,2.fq\na,1.fq,4.fq", "'r1' has the same file, 1.fq"),
        (READS, "sample,reads,reads\na,1.fq,./1.fq", "'reads' has the same file, 1.fq"),
        (MATES, "sample,r1,r2\na,1.fq,1.fq", "a file cannot be its own mate"),
        (MATES, "sample,r1,r2\na,L1_R1.fq,link.fq", "under two names, L1_R1.fq and link.fq"),
        (MATE_LISTS, "sample,r1,r2\na,*_R1.fq,L1_R2.fq", "the mates would be out of step"),
        (MATE_LISTS, "sample,r1,r2\na,*_R1.fq,*_R2.fq", "L2_R1.fq and L3_R2.fq would be mates"),
        (READS, "sample,reads,reads\na,*_R1.fq,*_R2.fq", "L2_R1.fq and L3_R2.fq would be mates"),
    ],
)
def test_rows_that_would_make_a_wrong_job_are_refused(offer, content, cause):
    touch("L1_R1.fq L1_R2.fq L2_R1.fq L3_R2.fq")
    Path("link.fq").symlink_to("L1_R1.fq")
    assert cause in refusal(sheet, content, offer=offer)


def test_a_file_may_be_searched_against_itself():
    assert brief(sheet("query,reference\na.fa,a.fa\n")) == [("a", "a.fa", "a.fa")]


@pytest.mark.parametrize(
    ("offer", "header"), [(MATES, "r1,r2"), (MATE_LISTS, "r1,r2"), (READS, "reads,reads")]
)
@pytest.mark.parametrize(
    "naming",
    ["{s}_R{n}.fq", "{s}_{n}.fq.gz", "{s}/R{n}.fq", "r{n}/{s}_R{n}.fq", "{s}Read{n}.fq", "{s}_R{n}_1.fq"],
)
def test_a_read_whose_mate_is_in_another_row_is_refused(offer, header, naming):
    def content(mates, names="ab"):
        rows = zip(names, "ab", mates, strict=True)
        return f"sample,{header}\n" + "".join(
            f"{name},{naming.format(s=own, n=1)},{naming.format(s=other, n=2)}\n" for name, own, other in rows
        )

    assert "its mate by name is" in refusal(sheet, content("ba"), offer=offer)
    assert "its own mate" in refusal(sheet, content("aa"), offer=offer)
    assert "s.csv, line" in refusal(sheet, content("ba", names="xx"), offer=offer)
    assert len(sheet(content("ab"), offer=offer)) == 2


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a,a.fq,m.fq\nb,b.fq,m.fq", "m.fq is the mate of b.fq, and also of a.fq"),
        ("a,a_R2.fq,a_R1.fq", "swap them"),
        ("a,a_R1.fq,b_R1.fq\nb,a_R2.fq,b_R2.fq", "its mate by name is a_R2.fq, in s.csv, line 3 (b)"),
        ("a,s_1_R1.fq,s_2_R2.fq\nb,s_2_R1.fq,s_1_R2.fq", "its mate by name is s_1_R2.fq"),
    ],
)
def test_other_wrong_mates_are_refused(rows, cause):
    assert cause in refusal(sheet, f"sample,r1,r2\n{rows}", offer=MATES)


@pytest.mark.parametrize(
    "content",
    [
        "sample,r1,r2,k\na,a_R1.fq,a_R2.fq,21\nb,a_R1.fq,a_R2.fq,31",
        "sample,r1,r2,ref\na,a_R1.fq,a_R2.fq,chr_1.fa\nb,b_R1.fq,b_R2.fq,chr_1.fa",
        "sample,r1,r2\na,x_1.fq,y_1.fq\nb,x_2.fq,y_2.fq",
        "sample,r1,r2\na,wt_R1_1.fq,wt_R1_2.fq\nb,wt_R2_1.fq,wt_R2_2.fq",
        "sample,r1,r2\na,a_R1.fq,a_R2.fq\nb,a_R1.fq,a_R3.fq",
        "sample,reads\na,wt_R1.fq\nb,wt_R2.fq",
        "sample,reads,reads\na,wt_R1_L1.fq,wt_R1_L2.fq\nb,wt_R2_L1.fq,wt_R2_L2.fq",
    ],
)
def test_rows_may_share_files_and_number_their_samples(content):
    file = Param("file", optional=True)
    offer = app(
        r1=file, r2=file, ref=file, reads=Param("files", optional=True), k=Param("int", optional=True)
    )
    assert [sample.name for sample in sheet(content, offer=offer)] == ["a", "b"]


@pytest.mark.parametrize(
    "title", ["status", "group", "antibody", "library_type", "Tumor size", "it's\nnew", ""]
)
def test_lanes_that_differ_in_an_unknown_column_are_joined_only_once_it_is_said_not_to_matter(title):
    content = f'sample,"{title}",reads\na,tumor,x.fq\na,normal,y.fq\n'
    told = refusal(sheet, content, offer=READS)
    columns = shlex.split(told.partition("one sample, add ")[2])[1::2]
    assert brief(sheet(content, offer=READS, columns=columns)) == [("a", "x.fq y.fq")]


@pytest.mark.parametrize(
    "title",
    ["Lane", "run_accession", "unit_name", "FlowcellID", "LibraryName", "md5_1", "File size (MB)", "index2"],
)
def test_lanes_may_differ_in_how_they_were_sequenced(title):
    content = f",sample,reads,{title},status\n0,a,x.fq,1,tumor\n1,a,y.fq,2,\n"
    assert brief(sheet(content, offer=READS, warn=ignore)) == [("a", "x.fq y.fq")]


def test_rows_that_differ_only_in_an_ignored_column_are_refused_with_the_options_that_settle_it():
    options = {"offer": app(script=Param("file"), input=Param("file", optional=True))}
    content = "sample,script,fastq\nx,s.sh,p1\ny,s.sh,p2\n"
    columns = proposed_columns(refusal(sheet, content, **options))
    assert [brief(sheet(content, columns=[column], **options)) for column in columns] == [
        [("x", "p1", "s.sh"), ("y", "p2", "s.sh")],
        [("x", "s.sh"), ("y", "s.sh")],
    ]


def test_replicates_may_differ_only_in_their_names():
    assert len(sheet("sample,query,note\nx,q.fa,same\ny,q.fa,same\n", warn=ignore)) == 2
