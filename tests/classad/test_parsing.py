import weakref

import pytest

from lidc_agent.classad import ERROR, MAX_LENGTH, ExpressionError, parse
from lidc_agent.errors import UsageError


@pytest.mark.parametrize(
    ("text", "place", "hint"),
    [
        ('Site = "west"', "column 6", "Write == to compare"),
        ("(Cpus = 4)", "column 7", "Write == to compare"),
        ("a AND b", "column 3", "Write &&"),
        ("a or b", "column 3", "Write ||"),
        ("not Busy", "column 5", "Write !"),
        ("a is not undefined", "column 10", "isnt"),
        ("a in {1}", "column 3", "member("),
        ("Site == \u201cwest\u201d", "column 9", "straight quotes"),
        ("Site == 'west'", "column 9", "double quotes"),
        ("Memory > 4GiB", "column 10", "no unit"),
        ("Memory > 4 GiB", "column 12", "no unit"),
        ("Driver > 1.2.3", "column 10", "version in double quotes"),
        ("0x10", "column 1", "decimal"),
        ("010", "column 1", "starts with a zero"),
        ("member(1, [1, 2])", "column 12", "{1, 2}"),
        ('1 + "abc', "column 5", "no closing"),
        ("1 /* abc", "column 3", "no closing */"),
        ("(1 + 2", "column 7", "expected ')', found the end"),
        ("", "column 1", "expected a value"),
        ("1 +\n  * 2", "line 2, column 3", "found '*'"),
        ("9223372036854775808", "column 1", "64 bits"),
        ("-" + "9" * 4000, "column 2", "64 bits"),
        ('"a\0"', "column 1", "NUL"),
        ("1 \ud800", "column 3", r"'\ud800'"),
        ("\u0663", "column 1", "unexpected"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_slip_is_reported_with_its_place_and_a_hint(text, place, hint):
    with pytest.raises(UsageError) as caught:
        parse(text)
    assert isinstance(caught.value, ExpressionError)
    assert f"at {place}:" in str(caught.value)
    assert hint in str(caught.value)


def test_text_may_be_as_long_as_the_limit_and_no_longer():
    assert parse("1".ljust(MAX_LENGTH)).evaluate() == 1
    with pytest.raises(ExpressionError, match="limit is 4096"):
        parse("1".ljust(MAX_LENGTH + 1))


@pytest.mark.parametrize(
    ("before", "after"),
    [("(", ")"), ("{", "}"), ("[a=", "]"), ("f(", ")"), ("!", ""), ("", "[0]"), ("", ".a"), ("a?", ":b")],
)
def test_deep_nesting_is_refused(before, after):
    parse(before * 30 + "x" + after * 30)
    with pytest.raises(ExpressionError, match="more than 64 deep"):
        parse(before * 900 + "x" + after * 900)


def test_references_are_listed_once_in_order_as_written():
    expression = parse('target.Cpus > Need && f(my.Owner, NEED, TARGET.need) && Gpu.Mem && TARGET["a-b"]')
    assert expression.references == (
        ("TARGET", "Cpus"),
        ("", "Need"),
        ("MY", "Owner"),
        ("TARGET", "need"),
        ("", "Gpu"),
        ("TARGET", "a-b"),
    )


def test_a_nested_ads_own_names_are_not_references():
    assert parse("[a = b + c; b = TARGET.a].a + b").references == (("", "c"), ("TARGET", "a"), ("", "b"))


def test_unknown_functions_are_listed_and_evaluate_to_error():
    expression = parse("random() + SIZE(Debug(1)) + RANDOM() + ifThenElse(1, 2, 3)")
    assert expression.unknown_functions == ("random", "Debug")
    assert expression.evaluate() is ERROR


def test_a_line_comment_ends_at_the_line():
    assert parse("1 // + 10\n + 2 // + 20").evaluate() == 3


def test_the_cache_reuses_an_expression_but_does_not_keep_it_for_ever():
    assert parse("Cached + 1") is parse("Cached + 1")
    kept = weakref.ref(parse("Cached + 1")._program.code)
    for number in range(100):
        parse(str(number).ljust(MAX_LENGTH))
    assert kept() is None
