import json
import math

import pytest

from lidc_agent.classad import ERROR, UNDEFINED, Ad, as_rank, is_true, parse, to_json, unparse


def value_of(text, **attributes):
    return parse(text).evaluate(Ad(attributes))


def test_a_python_string_is_a_value_and_an_expression_is_evaluated():
    assert value_of("{a, b}", a="1 + 1", b=parse("1 + 1")) == ("1 + 1", 2)


def test_the_later_of_two_spellings_wins():
    ad = Ad({"cpus": 1, "CPUS": 2})
    assert parse("Cpus").evaluate(ad) == ad["Cpus"] == 2
    assert list(ad) == ["CPUS"]


def test_an_ad_does_not_follow_changes_to_what_it_was_made_from():
    source = {"Apps": ["blast"]}
    ad = Ad(source)
    source["Apps"].append("other")
    source["New"] = 1
    assert parse("{Apps, New}").evaluate(ad) == (("blast",), UNDEFINED)
    assert dict(ad) == {"Apps": ("blast",)}


def test_an_attribute_cannot_take_the_place_of_a_scope():
    my = Ad({"target": parse("[Cpus = 99]")})
    assert parse("{TARGET.Cpus, MY.target.Cpus}").evaluate(my, Ad({"Cpus": 1})) == (1, 99)


def test_an_integer_beyond_64_bits_is_an_error():
    assert value_of("{a, b}", a=2**63 - 1, b=2**63) == (2**63 - 1, ERROR)


def test_a_result_is_always_text_that_can_be_encoded():
    assert value_of('substr("é", 1)') == "\ufffd"
    assert set(value_of("s", s="\ud800")) == {"\ufffd"}


def test_a_nested_ad_comes_back_evaluated():
    assert value_of("[Half = n / 2; In = [x = Half]]", n=8) == Ad({"Half": 4, "In": Ad({"x": 4})})


def test_an_attribute_given_to_countmatches_is_evaluated_in_each_ad():
    my = Ad({"Want": parse("Mem >= Least"), "Least": 50})
    target = Ad({"Gpus": parse("{[Mem = 40], [Mem = 80], [Mem = 96]}")})
    assert parse("countMatches(MY.Want, TARGET.Gpus)").evaluate(my, target) == 2


@pytest.mark.parametrize(
    ("value", "matches", "rank"),
    [
        (True, True, 1.0),
        (False, False, 0.0),
        (-3, True, -3.0),
        (0.0, False, 0.0),
        (math.nan, True, 0.0),
        ("true", False, 0.0),
        ("5", False, 0.0),
        ((1,), False, 0.0),
        (UNDEFINED, False, 0.0),
        (ERROR, False, 0.0),
    ],
)
def test_only_booleans_and_numbers_count_for_requirements_and_rank(value, matches, rank):
    assert is_true(value) is matches
    assert repr(as_rank(value)) == repr(rank)


@pytest.mark.parametrize(
    "text",
    [
        "{1, 2.0, 1e+100, true, undefined, error, {}}",
        r'"é \"q\" \\ \n \033[2J \342\200\256"',
        '[Gpu = [Mem = 80]; n = real("-inf")]',
    ],
)
def test_a_value_is_written_as_the_text_that_gives_it(text):
    assert unparse(parse(text).evaluate()) == text


def test_json_is_valid_for_infinities_and_nested_ads():
    value = parse('[a = {real("inf"), real("nan")}]').evaluate()
    reals = [{"type": "real", "value": "inf"}, {"type": "real", "value": "nan"}]
    expected = {"type": "classad", "value": {"a": {"type": "list", "value": reals}}}
    assert json.loads(json.dumps(to_json(value), allow_nan=False)) == expected
