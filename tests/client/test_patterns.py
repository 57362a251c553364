import gzip
import re
import shlex
import subprocess
import tempfile
from contextlib import chdir, suppress
from itertools import product
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from lidc_agent.client.samples.sample import Sample
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Param
from tests.client.sample_files import (
    BLAST,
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


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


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
        [("a", "a_R1_val_1.fq a_R2_val_2.fq"), ("b", "b_1_val_1.fq.gz b_2_val_2.fq.gz")],
        [("a", " ".join(f"a_S1_L00{lane}_R{n}_001_val_{n}.fq" for lane in "12" for n in "12"))],
        [("a", "a_R1.fq a_R2.fq"), ("a_val", "a_R1_val_1.fq a_R2_val_2.fq")],
        [("a", " ".join(f"a_S1_L001_R{n}_00{chunk}.fq" for chunk in "12" for n in "12"))],
        [("a", "a-r1.fq a-r2.fq"), ("b", "b.read1.fq b.read2.fq"), ("c", "c_fwd.fq c_rev.fq")],
        [("a", "a_1P.fq a_2P.fq"), ("b_trimmed", "b_1_trimmed.fq b_2_trimmed.fq")],
        [(f"wt_{n}", f"wt_{n}_R1.fq wt_{n}_R2.fq") for n in "12"],
        [(f"wt_rep_{n}", f"wt_rep_{n}_1.fq wt_rep_{n}_2.fq") for n in "12"],
        [(f"wt_R{n}", f"wt_R{n}_1.fq wt_R{n}_2.fq") for n in "123"],
        [(f"wt_{n}", f"wt_R1_{n}.fq wt_R2_{n}.fq") for n in "123"],
        [(f"wt_R{n}", f"wt_R{n}_S{n}_L001_R1_001.fq wt_R{n}_S{n}_L001_R2_001.fq") for n in "12"],
        [("atac", " ".join(f"atac_S1_L001_R{n}_001.fq" for n in "123"))],
        [("SRR123", "SRR123_1.fasta SRR123_2.fasta"), ("SRR124", "SRR124_1.fq SRR124_2.fq SRR124_3.fq")],
        [("s_1_val", "s_1_val_1.fq s_1_val_2.fq"), ("s_2_val", "s_2_val_1.fq s_2_val_2.fq")],
        [("CRR1", "CRR1_f1.fq CRR1_r2.fq"), ("mnase_2U", "mnase_2U_R1.fq mnase_2U_R2.fq")],
        [("a_L001", "a_L001_R1.fq a_L001_R2.fq a_L002_R1.fq a_L002_R2.fq"), ("a", "a_R1.fq a_R2.fq")],
        [(f"wt_R{n}", f"wt_R{n}.fq") for n in range(1, 7)],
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
    assert warnings == [f"warning: files that are not of a pair run by themselves: 1, such as {here}/b.fq"]


def test_mates_for_one_file_run_apart_with_a_warning():
    touch("a_R1.fq a_R2.fq")
    warnings = []
    assert brief(read("*.fq", warn=warnings.append)) == [("a_R1", "a_R1.fq"), ("a_R2", "a_R2.fq")]
    assert warnings == [
        "warning: the matches for 'query' look like paired reads, but it takes one file, so each runs by itself"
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


def proposals(told):
    """The values of `--each` for each reading that a refusal offers."""
    return [shlex.split(words)[1::2] for words in re.findall(r"go together, write (.*)", told)]


def groups(samples):
    return {" ".join(files) for _, *files in brief(samples)}


@pytest.mark.parametrize(
    ("files", "readings"),
    [
        (
            "wt_R1_1.fq wt_R1_2.fq wt_R2_1.fq wt_R2_2.fq",
            [
                {"wt_R1_1.fq wt_R1_2.fq", "wt_R2_1.fq wt_R2_2.fq"},
                {"wt_R1_1.fq wt_R2_1.fq", "wt_R1_2.fq wt_R2_2.fq"},
            ],
        ),
        (
            "s_1_1.fq s_1_2.fq s_2_1.fq s_2_2.fq k_R1.fq k_R2.fq",
            [
                {"s_1_1.fq s_1_2.fq", "s_2_1.fq s_2_2.fq", "k_R1.fq k_R2.fq"},
                {"s_1_1.fq s_2_1.fq", "s_1_2.fq s_2_2.fq", "k_R1.fq k_R2.fq"},
            ],
        ),
        (
            "rna_R1.fq rna_R2.fq atac_R1.fq atac_R2.fq atac_R3.fq",
            [
                {"rna_R1.fq rna_R2.fq", "atac_R1.fq atac_R2.fq"},
                {"rna_R1.fq rna_R2.fq", "atac_R1.fq atac_R2.fq atac_R3.fq"},
            ],
        ),
        ("wt_R1_1.fq wt_R2_1.fq", [{"wt_R1_1.fq wt_R2_1.fq"}]),
        ("wt_1.fq wt_2.fq wt_3.fq ko_1.fq ko_2.fq", [{"wt_1.fq", "wt_2.fq", "wt_3.fq", "ko_1.fq ko_2.fq"}]),
        ("gene_1.fa gene_2.fa", [{"gene_1.fa gene_2.fa"}]),
        ("mouse_1_liver.fq mouse_2_liver.fq", [{"mouse_1_liver.fq mouse_2_liver.fq"}]),
        ("wt_rep_1.fq wt_rep_2.fq", [{"wt_rep_1.fq wt_rep_2.fq"}]),
        ("wtR1.fq wtR2.fq k-1.fq k-2.fq", [{"wtR1.fq wtR2.fq", "k-1.fq k-2.fq"}]),
        ("a_F.fq a_R.fq", [{"a_F.fq a_R.fq"}]),
    ],
)
def test_names_that_can_be_read_two_ways_are_refused_with_patterns_that_settle_it(files, readings):
    touch(files)
    told = refusal(read, "reads=*.f?", offer=READS)
    assert [groups(read(*each, offer=READS, warn=ignore)) for each in proposals(told)] == readings


def test_the_refusal_says_which_files_each_pattern_puts_together():
    touch("wt_R1_1.fq wt_R1_2.fq wt_R2_1.fq wt_R2_2.fq")
    assert refusal(read, "reads=*.fq", offer=READS).splitlines()[1:3] == [
        "if wt_R1_1.fq and wt_R1_2.fq go together, write --each 'reads=*_{1,2}.fq'",
        "if wt_R1_1.fq and wt_R2_1.fq go together, write --each 'reads=*_R{1,2}_*.fq'",
    ]


def test_the_refusal_says_how_to_run_each_file_by_itself():
    touch("wt_1.bam wt_2.bam")
    (command,) = re.findall("`(.*)`", refusal(read, "*.bam", offer=READS))
    subprocess.run(["sh", "-c", command], check=True)
    assert brief(read("files.csv", offer=READS)) == [("wt_1", "wt_1.bam"), ("wt_2", "wt_2.bam")]


def test_a_proposed_pattern_matches_no_more_than_the_users_own():
    touch("r/wt-1.fq r/wt-2.fq r/ko-1.fq r/ko-2.fq")
    assert proposals(refusal(read, "reads=r/wt*", offer=READS)) == [["reads=r/wt*-{1,2}.fq"]]


@pytest.mark.parametrize(
    ("each", "offer"),
    [
        (["*_[12].fq"], READS),
        (["reads=*_1.fq", "reads=*_2.fq"], READS),
        (["*_{1,2}.fq"], MATES),
        (["r1=*_1.fq", "r2=*_2.fq"], MATES),
        (["r1=*_1.fq", "r2=*_2.fq"], MATE_LISTS),
    ],
)
def test_a_pattern_may_say_where_the_mark_is(each, offer):
    touch("wt_R1_1.fq wt_R1_2.fq wt_R2_1.fq wt_R2_2.fq")
    samples = read(*each, offer=offer)
    assert [sample.name for sample in samples] == ["wt_R1", "wt_R2"]
    assert groups(samples) == {"wt_R1_1.fq wt_R1_2.fq", "wt_R2_1.fq wt_R2_2.fq"}


def test_braces_that_pick_samples_do_not_pair_them():
    touch(" ".join(f"wt_{sample}_R{n}.fq" for sample in "123" for n in "12"))
    assert groups(read("wt_{1,2}_R?.fq", offer=READS)) == {"wt_1_R1.fq wt_1_R2.fq", "wt_2_R1.fq wt_2_R2.fq"}


NAMES = st.builds(
    str.__add__,
    st.sampled_from(["wt", "KO", "liver.v2", "S1", "a-b", "TLR2", "é"]),
    st.sampled_from(
        ["", "_1", "_2", "_3", "_R1", "_R2", "_R3", "_rep1", "_rep_2", "-1", "-2", ".1", ".2", "_10"]
    ),
)


class ReadNumber(str):
    """Formats as itself, or with `{n:FW/RV}` as the word for it."""

    def __format__(self, words):
        return words.split("/")[int(self) - 1] if words else str(self)


MARKS = [
    "_R{n}", "_r{n}", ".R{n}", "-R{n}", "_{n}", ".{n}", "-{n}", "_read{n}", "_R{n}_001", "_R{n}.trim", "_{n}.clean",
    "_R{n}_val_{n}", "_{n}_val_{n}", "_S3_L00{lane}_R{n}_001", "_S3_L00{lane}_R{n}_001_val_{n}", "_R{n}_1", "_{n}P",
    "_val_{n}", "_R{n}trimmed", "Read{n}", "read{n}", "_R0{n}", "R{n}", "R{n}trim", "_0{n}", "_{n}trimmed", "_mate{n}x",
    "_{n:FW/RV}", "_{n:for/rev}", ".{n:forw/reverse}", "{n:Fwd/Rev}", "_{n:L/R}", "_{n:fwd/rev}Paired",
]  # fmt: skip


@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    names=st.lists(NAMES, min_size=1, max_size=6, unique=True),
    replicates=st.sampled_from([[""], ["_1", "_2"], ["_R1", "_R2"], ["_1", "_2", "_3"]]),
    mark=st.sampled_from(MARKS),
    extension=st.sampled_from([".fq", ".fastq.gz", ".FASTQ"]),
    offer=st.sampled_from([READS, MATE_LISTS]),
)
@example(names=["wt"], replicates=["_R1", "_R2"], mark="_{n}", extension=".fq", offer=READS)
def test_paired_reads_are_grouped_rightly_or_refused_with_a_pattern_that_groups_them_rightly(
    names, replicates, mark, extension, offer
):
    order = list(product("12", "12"))
    if offer is MATE_LISTS:
        order = [(lane, n) for n, lane in order]
    truth = {
        " ".join(
            dict.fromkeys(
                name + replicate + mark.format(n=ReadNumber(n), lane=lane) + extension for lane, n in order
            )
        )
        for name, replicate in product(names, replicates)
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        touch(" ".join(truth))
        try:
            outcomes = [read(f"*{extension}", offer=offer)]
        except UsageError as error:
            outcomes = [read(*each, offer=offer) for each in proposals(str(error))]
        else:
            if offer is MATE_LISTS:
                assert [list(sample.params) for sample in outcomes[0]] == [["r1", "r2"]] * len(truth)
        assert truth in [groups(samples) for samples in outcomes]


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(marks=st.dictionaries(NAMES, st.sampled_from(MARKS), min_size=1, max_size=5), keyed=st.booleans())
def test_pairs_from_several_sources_in_one_folder_are_grouped_rightly_or_refused(marks, keyed):
    pairs = {
        tuple(f"{name}{mark.format(n=ReadNumber(n), lane=1)}.fq" for n in "12")
        for name, mark in marks.items()
    }
    files = [file for pair in pairs for file in pair]
    assume(len(set(files)) == len(files))
    each = [f"r{n}={file}" for pair in pairs for n, file in enumerate(pair, 1)] if keyed else ["*.fq"]
    with tempfile.TemporaryDirectory() as folder, chdir(folder), suppress(UsageError):
        touch(" ".join(files))
        assert groups(read(*each, offer=MATES if keyed else READS, warn=ignore)) == set(map(" ".join, pairs))


def test_index_reads_follow_the_pairs_or_are_left_out_of_them():
    files = [f"a_S1_L00{lane}_{kind}{n}_001.fq" for kind in "RI" for lane in "12" for n in "12"]
    touch(" ".join(files))
    warnings = []
    assert brief(read("*.fq", offer=READS, warn=warnings.append)) == [("a", " ".join(files))]
    assert brief(read("*.fq", offer=MATE_LISTS, warn=warnings.append)) == [
        ("a", " ".join(files[0:4:2]), " ".join(files[1:4:2]))
    ]
    assert ["index reads" in line for line in warnings] == [True, True]


def test_reads_that_lost_their_mates_in_trimming_are_not_paired():
    touch("a_R1_unpaired.fq a_R2_unpaired.fq")
    assert groups(read("*.fq", offer=READS)) == {"a_R1_unpaired.fq", "a_R2_unpaired.fq"}


@pytest.mark.parametrize("files", ["gene_1.fa gene_2.fa", "a_R1.fq a_R2.fq"])
def test_unrelated_parameters_never_get_the_halves_of_a_pair(files):
    touch(files)
    assert refusal(read, "*.f?", given=()) == (
        "--each '*.f?' does not say which parameter it is for; write 'query=*.f?' or 'reference=*.f?'; "
        "app still needs 'query' and 'reference'"
    )


def test_numbered_parameters_take_mates_only_of_fastq():
    touch("gene_1.fa gene_2.fa a_1.fq a_2.fq")
    offer = app(in2=Param("file"), in1=Param("file"))
    assert "does not say which parameter" in refusal(read, "*.fa", offer=offer)
    (sample,) = read("*.fq", offer=offer)
    assert [Path(sample.params[key][0]).name for key in ("in1", "in2")] == ["a_1.fq", "a_2.fq"]


@pytest.mark.parametrize(
    ("files", "each", "offer", "cause"),
    [
        ("a_R1.fq", ["r1=*_R1.fq", "r2=*_R1.fq"], MATES, "a file cannot be its own mate"),
        ("a_R1.fq a_R2.fq", ["r1=*.fq", "r2=*.fq"], MATE_LISTS, "a file cannot be its own mate"),
        ("a_R1.fq", ["query=*_R1.fq", "reference=a*"], BLAST, "a file cannot be its own mate"),
        ("a_R1.fq a_R2.fq", ["r1=*.fq"], MATE_LISTS, "hold both reads of a pair"),
        ("a_FW.fq a_RV.fq", ["r1=*_{FW,RV}.fq"], MATE_LISTS, "hold both reads of a pair"),
        ("a_R1.fq b_R2.fq", ["*.fq"], READS, "neither has a mate"),
        ("fwd/a_1.fq rev/a_2.fq", ["*/*.fq"], READS, "neither has a mate"),
        ("a_R1.fq a_R1.fq.gz a_R2.fq", ["*.fq*"], READS, "the same read of one sample"),
        ("a_R1.fq a_R1.fq.gz", ["*.fq*"], READS, "the same read of one sample"),
        ("a_R1.fq a_R2.fq a_1.fq a_2.fq", ["*.fq"], READS, "the same read of one sample"),
        ("SRR1.fq SRR1_1.fq SRR1_2.fq", ["*.fq"], READS, "end the pattern with '*_{1,2}.fq'"),
        ("a_1_cut_1.fq a_2_cut_2.fq", ["*.fq"], READS, "neither has a mate"),
        ("a_S1_R1_001.fq a_S1_R2_001.fq a_S1_R3_001.fq", ["*.fq"], MATES, "is read 3 of its sample"),
        ("s_1.fa s_2.fa s_1.gb s_3.gb", ["query=*.fa", "reference=*.gb"], BLAST, "s_2.fa and no match"),
        (
            "a_L001_R1.fq a_L001_R2.fq a_L002_R1.fq a_L003_R2.fq",
            ["r1=*_R1.fq", "r2=*_R2.fq"],
            MATE_LISTS,
            "a_L002_R1.fq and a_L003_R2.fq would be mates",
        ),
    ],
)
def test_files_that_would_make_a_wrong_job_are_refused(files, each, offer, cause):
    touch(files)
    assert cause in refusal(read, *each, offer=offer)


def test_one_file_on_the_command_line_is_not_the_mate_of_every_sample():
    touch("a_R1.fq b_R1.fq")
    assert "would have the same mate" in refusal(read, "r1=*_R1.fq", offer=MATES, given=["r2"])


def test_a_third_pattern_joins_by_the_samples_name():
    touch("s_1_R1.fq s_1_R3.fq s_1.fa s_2_R1.fq s_2_R3.fq s_2.fa")
    offer = app(r1=Param("file"), r2=Param("file"), genome=Param("file"))
    assert brief(read("r1=*_R1.fq", "r2=*_R3.fq", "genome=*.fa", offer=offer)) == [
        (name, f"{name}_R1.fq", f"{name}_R3.fq", f"{name}.fa") for name in ("s_1", "s_2")
    ]


def test_a_folder_keeps_its_dots_unless_they_give_its_format():
    touch("liver.ctrl/x liver.drug/x slide.zarr/x")
    assert [s.name for s in read("*", offer=app(run=Param("dir")))] == ["liver.ctrl", "liver.drug", "slide"]


def test_two_stars_skip_hidden_files_and_links_that_lead_back():
    touch("r/a.fa r/.b.fa r/.cache/c.fa")
    Path("r/up").symlink_to("..")
    assert brief(read("**/*.fa")) == [("a", "r/a.fa")]


def test_a_column_option_is_refused_with_patterns():
    assert refusal(read, "*.fa", columns=["sample=x"]).startswith("--column names a column of a sheet")


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("names", [["a"], ["a", "KO"], ["wt_R1", "wt_R2"], ["s_1", "s_2"]])
def test_no_naming_of_mates_runs_them_apart(mark, names):
    truth = {" ".join(f"{name}{mark.format(n=ReadNumber(n), lane=1)}.fq" for n in "12") for name in names}
    touch(" ".join(truth))
    try:
        outcomes = [read("reads=*.fq", offer=READS)]
    except UsageError as error:
        outcomes = [read(*each, offer=READS) for each in proposals(str(error))]
    assert truth in map(groups, outcomes)


@pytest.mark.parametrize(
    "files",
    [
        "sample1.fq sample2.fq",
        "wt_rep1.fq wt_rep2.fq ko_rep1.fq ko_rep2.fq",
        "liver1.fq liver2.fq",
        "wt_1h.fq wt_2h.fq wt_1week.fq wt_2week.fq",
        "mouse_F.fq mouse_M.fq wt_A.fq wt_B.fq",
        "s_01.fq s_02.fq s_03.fq",
        "SRR1.fq SRR2.fq SRR0000001.fq SRR0000002.fq",
        "a_R1.fq a_input.fq",
    ],
)
def test_ordinary_single_end_names_run_by_themselves(files):
    touch(files)
    assert groups(read("*.fq", offer=READS)) == set(files.split())


def write_read(name, header, bases):
    text = f"@{header}\n{bases}\n+\n{'I' * len(bases)}\n".encode()
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


@pytest.mark.parametrize("extension", [".fq", ".fq.gz"])
@pytest.mark.parametrize(
    "headers",
    [("M1:7:FC:1:11:5:9 1:N:0:AC", "M1:7:FC:1:11:5:9 2:N:0:AC"), ("r/1", "r/2"), ("SRR5.1 1", "SRR5.1 1")],
)
def test_mates_under_any_names_are_known_by_their_first_reads(extension, headers):
    files = [f"a_hin{extension}", f"a_zurueck{extension}"]
    for file, header, bases in zip(files, headers, ["ACGT", "GGCA"], strict=True):
        write_read(file, header, bases)
    told = refusal(read, "reads=a_*", offer=READS)
    assert "begin with reads of the same name" in told and "sample,reads,reads" in told
    assert groups(sheet(f"sample,reads,reads\na,{','.join(files)}", offer=READS)) == {" ".join(files)}
    subprocess.run(["sh", "-c", *re.findall("`(.*)`", told)], check=True)
    assert groups(read("files.csv", offer=READS)) == set(files)


@pytest.mark.parametrize("offer", [READS, MATES])
@pytest.mark.parametrize("files", [("wt_1.fq", "wt_2.fq"), ("wt_R1.fq.gz", "wt_R2.fq.gz")])
@pytest.mark.parametrize(
    ("first", "mate", "replicate"),
    [
        ("M1:7:FC:1:11:5:9 1:N:0:AC", "M1:7:FC:1:11:5:9 2:N:0:AC", "M1:7:FC:1:11:5:93 1:N:0:GT"),
        ("HWI-1:6:73:941:1973#0/1", "HWI-1:6:73:941:1973#0/2", "HWI-1:7:73:941:1973#0/1"),
        ("SRR5.1.1 1", "SRR5.1.2 1", "SRR6.1.1 1"),
    ],
)
def test_replicates_that_are_named_as_a_pair_are_known_by_their_first_reads(
    offer, files, first, mate, replicate
):
    write_read(files[0], first, "ACGT")
    write_read(files[1], mate, "GGCA")
    assert len(read("wt_*", offer=offer)) == 1
    write_read(files[1], replicate, "GGCA")
    assert "begin with reads of different fragments" in refusal(read, "wt_*", offer=offer)


def test_simulated_reads_trimmed_copies_and_damaged_files_are_not_taken_for_mates():
    write_read("wt.fq", "r1", "ACGT")
    write_read("ko.fq", "r1", "GGCA")
    write_read("raw.fq", "SRR5.1", "ACGTAA")
    write_read("cut.fq", "SRR5.1", "ACGT")
    Path("bad.fq.gz").write_text("not gzip")
    assert len(read("*.fq*", offer=READS)) == 5


def test_a_lone_second_read_is_not_run_apart_from_a_file_that_may_be_its_first():
    touch("a_one.fq a_rev.fq")
    assert "a_one.fq may be its first" in refusal(read, "*.fq", offer=READS)


@pytest.mark.parametrize("offer", [MATES, MATE_LISTS])
def test_swapped_patterns_are_refused(offer):
    touch("a_R1.fq a_R2.fq")
    assert "'r1' has the second read, a_R2.fq" in refusal(read, "r1=*_R2.fq", "r2=*_R1.fq", offer=offer)
