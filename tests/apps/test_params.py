import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lidc_agent.apps import checks
from lidc_agent.apps.params import check_file, check_request, find_param
from lidc_agent.apps.values import TYPES
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer, Param
from lidc_agent.protocol.resources import Resources
from tests.backends.jobs import make_app


def offer(**params):
    return Offer("app", "", bytes(32), params, Resources(1, 1))


def test_names_are_matched_in_any_case_and_defaults_filled_in():
    app = offer(wordSize=Param("int"), mode=Param(default="fast"), extra=Param(optional=True))
    assert check_request(app, {"WORDSIZE": ("7",)}) == {"wordSize": ("7",), "mode": ("fast",)}
    assert (find_param(app, "wordsize"), find_param(app, "size")) == ("wordSize", None)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"qeury": ("a",)}, "no parameter 'qeury'; it takes query, n. Did you mean 'query'"),
        ({}, "needs the parameter 'query'; add query=FILE"),
        ({"query": ("a", "b")}, "given 2 times"),
        ({"query": ("a",), "QUERY": ("a",)}, "given 2 times"),
    ],
)
def test_unknown_missing_and_repeated_parameters_are_named(values, cause):
    with pytest.raises(UsageError, match=cause):
        check_request(offer(query=Param("file"), n=Param(optional=True)), values)


@pytest.mark.parametrize(
    ("param", "typed", "normal"),
    [
        (Param("int", min=-5), "-005", "-5"),
        (Param("float"), "1E-5", "1e-05"),
        (Param("float", max=10), "10.0", "10"),
        (Param("bool"), "YES", "true"),
        (Param(allow_dash=True), "-v", "-v"),
        (Param(pattern="a|ab"), "ab", "ab"),
        (Param(check="sra"), "ERR1234567", "ERR1234567"),
        (Param(check="only-the-peer-has-it"), "x", "x"),
        (Param("file"), "-séq 1.fa", "-séq 1.fa"),
    ],
)
def test_a_good_value_gets_its_normal_spelling(param, typed, normal):
    assert check_request(offer(p=param), {"p": (typed,)}) == {"p": (normal,)}


@pytest.mark.parametrize(
    ("param", "typed", "cause"),
    [
        (Param("int"), ["1.0"], "not a whole number"),
        (Param("int"), ["1_000"], "not a whole number"),
        (Param("int", min=1), ["0"], "at least 1"),
        (Param("int", max=9), ["9" * 400], "at most 9"),
        (Param("float"), ["nan"], "not a number"),
        (Param("float"), ["0,5"], "not a number"),
        (Param("float"), ["1e999"], "beyond the range"),
        (Param("float"), ["1e-999"], "beyond the range"),
        (Param("bool"), ["maybe"], "not true or false"),
        (Param(), ["-remote"], "begins with '-'"),
        (Param(), ["a\0b"], "NUL"),
        (Param(), ["\udcff"], "UTF-8"),
        (Param(), ["a" * 5000], "longer than"),
        (Param(choices=("a", "b")), ["c"], "not one of 'a', 'b'"),
        (Param(pattern="[a-z]+"), ["abc\n"], "does not match"),
        (Param(pattern="(a+)+b"), ["a" * 4000], "does not match"),
        (Param(check="sra"), ["SRR12"], "not an SRA run accession"),
        (Param(check="sra"), ["srr1237994"], "write it as SRR1237994"),
        (Param(check="sra"), ["PRJNA12345"], "one of its SRA runs"),
        (Param("file"), ["../x"], "not a plain file name"),
        (Param("dir"), [".."], "not a plain file name"),
        (Param("file"), ["a\nb"], "control character"),
        (Param("file"), ["é" * 200], "255 bytes"),
        (Param("file", pattern=r".*\.bam"), ["a.sam"], "does not match"),
        (Param(pattern="("), ["x"], "not valid RE2"),
        (Param("tensor"), ["x"], "unknown to this release"),
    ],
)
def test_a_bad_value_is_refused_with_its_parameter_and_cause(param, typed, cause, capfd):
    with pytest.raises(UsageError, match="parameter 'p'") as caught:
        check_request(offer(p=param), {"p": tuple(typed)})
    assert cause in str(caught.value)
    assert len(str(caught.value)) < 400
    assert capfd.readouterr().err == ""


def test_an_offer_cannot_name_a_local_file_by_default():
    with pytest.raises(UsageError, match="not the name of a dataset"):
        check_request(offer(p=Param("file", default="id_rsa")), {})


@given(
    st.builds(
        Param,
        type=st.sampled_from(TYPES),
        min=st.none() | st.floats(),
        pattern=st.none() | st.text(),
        check=st.sampled_from([None, "sra", "fasta"]),
    ),
    st.text() | st.floats().map(str) | st.integers().map(str),
)
def test_any_value_is_refused_cleanly_or_passes_again_unchanged(param, text):
    checked = None
    with suppress(UsageError):
        checked = check_request(offer(p=param), {"p": (text,)})
    assert checked is None or check_request(offer(p=param), checked) == checked


def test_a_file_that_cannot_be_read_is_refused(tmp_path):
    app = offer(p=Param("file", check="fasta"))
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("gone", "cannot be read"), ("pipe", "not a regular file")):
        with pytest.raises(UsageError, match=cause):
            check_file(app, "p", name, tmp_path / name)


PLUGIN = """
def short(value):
    if len(value if isinstance(value, str) else value.read_text()) > 3:
        raise ValueError("is too long")

def buggy(value):
    raise KeyError(value)
"""


def test_another_package_can_add_checks(tmp_path, monkeypatch, request):
    (tmp_path / "lab_checks.py").write_text(PLUGIN)
    info = tmp_path / "lab_checks-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: lab-checks\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[lidc_agent.checks]\nshort = lab_checks:short\nbuggy = lab_checks:buggy\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(checks._added.cache_clear)
    params = '[params]\ns = { check = "short" }\nf = { type = "file", check = "short", optional = true }'
    app = make_app(tmp_path, ["true"], params).offer

    assert check_request(app, {"s": ("abc",)})
    with pytest.raises(UsageError, match="'abcd' is too long"):
        check_request(app, {"s": ("abcd",)})
    with pytest.raises(UsageError, match="'mine' is too long"):
        check_file(app, "f", "mine", tmp_path / "lab_checks.py")
    with pytest.raises(UsageError, match="the check 'buggy' failed"):
        check_request(offer(p=Param(check="buggy")), {"p": ("x",)})
