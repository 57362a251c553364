"""What a peer's expression can cost, and that nothing it holds raises."""

import contextlib
import inspect
import json
import subprocess
import sys
import tracemalloc
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lidc_agent.classad import ERROR, Ad, ExpressionError, parse, to_json, unparse
from lidc_agent.classad.functions import FUNCTIONS
from lidc_agent.classad.nodes import LAZY_FUNCTIONS

LARGE = {
    "Text": "a" * 60_000,
    "Commas": "ab," * 20_000,
    "Digits": "1" * 60_000,
    "Numbers": list(range(20_000)),
    "Words": ["ab"] * 2000,
    "Oversized": "a" * 70_000,
}


def ladder(first, step, count):
    """A0 is `first`, and each of A1... is `step` with `@` standing for the one before."""
    steps = {f"A{n}": parse(step.replace("@", f"A{n - 1}")) for n in range(1, count + 1)}
    return Ad({**LARGE, "A0": parse(first), **steps})


def test_long_flat_chains_work():
    ad = Ad({"s": "n299", "n": 299})
    assert parse("||".join(f's=="n{n}"' for n in range(300))).evaluate(ad) is True
    assert parse("".join(f"n=={n}?{n}:" for n in range(300)) + "0").evaluate(ad) == 299
    assert parse("+".join(["n"] * 2000)).evaluate(ad) == 598_000
    assert parse("x?:" * 1000 + "n").evaluate(ad) == 299
    assert parse("||".join(f'regexp("^n{n}$",s)' for n in range(100, 300))).evaluate(ad) is True


@pytest.mark.parametrize(
    ("first", "step", "fine", "too_many"),
    [
        ("1", "@ + @", 10, 60),
        ("1", "@", 50, 2000),
        ("1", "-" * 60 + "@", 2, 5),
        ('"ab"', "strcat(@, @)", 10, 16),
        ('"a"', 'replaceAll(".", @, "\\\\0\\\\0\\\\0\\\\0")', 4, 9),
        ('"\\""', "string({@})", 8, 17),
        ("{}", "{@, @}", 8, 60),
        ("1", "[x = @; y = @]", 6, 60),
    ],
)
def test_growth_through_attributes_ends_in_an_error_that_cannot_be_caught(first, step, fine, too_many):
    ad = ladder(first, step, too_many)
    assert parse(f"isError(string(A{fine}))").evaluate(ad) is False
    assert parse(f"isError(string(A{too_many})) || true").evaluate(ad) is ERROR


@pytest.mark.parametrize(
    "work",
    [
        "Text == Text",
        "toUpper(Text)",
        "split(Commas)",
        'stringListMember("x", Commas)',
        "real(Digits)",
        "versioncmp(Digits, Digits)",
        "sum(Numbers)",
        "member(-1, Numbers)",
        "Numbers.x",
        'regexp("a.{9}c", Text)',
        'regexp("a{0,1000}", "")',
        'regexpMember("x", Words)',
    ],
)
def test_work_on_large_values_is_paid_for_by_size(work):
    ad = Ad({**LARGE, "Work": parse(work)})
    assert parse("isError(Work)").evaluate(ad) is False
    tracemalloc.start()
    try:
        assert parse("size({" + "Work," * 100 + "1})").evaluate(ad) is ERROR
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "work",
    [
        "Oversized",
        "strcat(Text, Text)",
        "join(Text, Words)",
        'replaceAll("a", Text, Text)',
        'anyCompare("==", Words, Text)',
        'regexp("[ab]*a[ab]{900}c", Text)',
        'regexps("' + "(.*)" * 200 + '", substr(Text, 0, 2000), "")',
        'regexp("' + "(?:(?:a{0,10}){0,10}){0,10}" * 20 + '", "")',
        'regexp(Text, "")',
        "string([a = MY])",
    ],
    ids=lambda work: work[:30],
)
def test_one_call_that_is_too_costly_fails_the_whole_evaluation_quietly(work, capfd):
    assert parse(f"isError({work}) || true").evaluate(Ad(LARGE)) is ERROR
    assert capfd.readouterr() == ("", "")


def test_a_pattern_that_would_backtrack_for_ever_gets_its_answer():
    assert parse('regexp("^(a+)+$", s)').evaluate(Ad({"s": "a" * 5000 + "b"})) is False


def test_a_bad_pattern_is_an_ordinary_error_and_logs_nothing(capfd):
    assert parse('isError(regexp("(unclosed", ""))').evaluate() is True
    assert capfd.readouterr() == ("", "")


def test_re2_is_not_imported_until_a_pattern_is_matched():
    program = (
        'import sys; from lidc_agent.classad import parse; e = parse(\'regexp("a", "a")\');'
        "print('re2' in sys.modules, e.evaluate(), 're2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False True True\n"


def test_a_caller_with_little_stack_left_gets_no_recursion_error():
    expression, ad = parse("A90"), ladder("1", "@", 90)
    assert expression.evaluate(ad) == 1
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 60)
    try:
        value = expression.evaluate(ad)
        with pytest.raises(ExpressionError):
            parse("(" * 59 + "Fresh" + ")" * 59)
    finally:
        sys.setrecursionlimit(limit)
    assert value is ERROR


def evaluate_and_show(text, ad):
    value = parse(text).evaluate(ad, ad)
    json.dumps(to_json(value), allow_nan=False, ensure_ascii=False).encode()
    unparse(value).encode()


AWKWARD = [
    *("undefined", "error", "true", "0", "-1", "3", "9223372036854775807", "-9223372036854775808", "-0.0"),
    *("1e308", "-1e308", "5e-324", "-2.5", "1e999", "-1e999", 'real("nan")', "{}", "{1e999, -1e999, {}}"),
    *('{"a", 1}', "{[a = 1], MY}", "[a = a]", "MY", "Nul", "Surrogate", '""', '"a"', '"=="', '"(a)|\\\\"'),
    *('"\\377"', '"0x1p99999"', '"1e999,-1e999"', '"' + "9" * 400 + '"', '"\\\\9"', '"gx"', '"(?P<\\377>a)"'),
]
AWKWARD_AD = Ad({"Nul": "a\0b", "Surrogate": "\ud800", "\udfff": 1})


@pytest.mark.parametrize("name", [*FUNCTIONS, *LAZY_FUNCTIONS])
def test_no_arguments_make_a_function_raise(name):
    random = Random(name)
    strings = [text for text in AWKWARD if text[0] in '"NS']
    # The parser refuses a literal that is no time, so these are computed.
    form = "(true ? {} : 0)" if name in ("absTime", "relTime") else "{}"
    for count in range(6):
        for pool in [AWKWARD] * 100 + [strings] * 30:
            evaluate_and_show(
                f"{name}({', '.join(map(form.format, random.choices(pool, k=count)))})", AWKWARD_AD
            )


@pytest.mark.parametrize(
    "form",
    [
        *(f"@ {symbol} #" for symbol in ("+", "-", "*", "/", "%", "<<", ">>", ">>>", "<", "=?=", "&&")),
        *("(@)[#]", "pow(@, #)", "quantize(@, #)"),
    ],
)
def test_no_operands_make_arithmetic_raise(form):
    for left in AWKWARD:
        for right in AWKWARD:
            evaluate_and_show(form.replace("@", left).replace("#", right), AWKWARD_AD)


FRAGMENTS = [*AWKWARD, *'()[]{},;.?:=!-+*/"\\ \n\0', "\ud800", "a", "is", "size(", "TARGET", "/*", "||"]


@settings(derandomize=True, database=None, deadline=None, max_examples=1000)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.characters(), max_size=8).map("".join))
def test_any_text_is_an_expression_or_an_expression_error(text):
    with contextlib.suppress(ExpressionError):
        evaluate_and_show(text, AWKWARD_AD)
