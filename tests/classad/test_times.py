"""The clock, zones and written times; and the limits on `eval`."""

import json
import time

import pytest

from lidc_agent.classad import ERROR, UNDEFINED, AbsTime, Ad, ExpressionError, parse, to_json, unparse
from tests.classad.test_against_htcondor import htcondor_values

# 2030-06-30 23:30 UTC, which is 1 July in India.
INDIA = Ad({}, AbsTime(1909092600, 19800))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("time()", "1909092600"),
        ("CurrentTime", "1909092600"),
        ("currentTime()", 'absTime("2030-07-01T05:00:00+05:30")'),
        ("dayTime()", 'relTime("05:00:00")'),
        ("formatTime()", '"Mon Jul  1 05:00:00 2030"'),
        ('currentTime() < absTime("2030-07-01")', "false"),
        ('currentTime() < absTime("2030-07-01Z")', "true"),
        ('absTime("2030-07-01Z") - absTime()', 'relTime("30:00")'),
    ],
)
def test_the_time_and_the_zone_are_those_of_either_ad(text, value):
    assert unparse(parse(text).evaluate(INDIA, Ad({"CurrentTime": 0}))) == value
    assert unparse(parse(text).evaluate(Ad({"CurrentTime": 0}), INDIA)) == value


def test_with_no_clock_the_time_is_undefined():
    assert parse("{time(), currentTime(), dayTime(), formatTime()}").evaluate() == (UNDEFINED,) * 4


def test_local_times_and_written_lengths_are_read_as_htcondor_reads_them():
    lengths = ("5", "1:05", "1:02:03", "-1+02:03:04", "1d 2h 3m 4s", "90m", "1D2H", "1+", "2h4", "1+2:3", "")
    texts = [
        *('absTime("2030-07-01")', "absTime(5)", "timeZoneOffset()", "string(splitTime(5))", "formatTime(5)"),
        *("getHours(absTime(0, 0))", 'getDayOfMonth(absTime("2030-06-30T23:00Z"))'),
        *(f'real(relTime("{length}"))' for length in lengths),
    ]
    ours = [json.dumps(to_json(parse(text).evaluate(INDIA))) for text in texts]
    began = int(time.time())
    *theirs, now = htcondor_values([*texts, "CurrentTime"], zone="IST-5:30")
    assert ours == theirs
    assert json.loads(now)["value"] >= began


@pytest.mark.parametrize("text", ['absTime("30 June")', 'absTime("2030-06-31")', 'relTime("1.5h")'])
def test_a_mistyped_time_is_refused_with_an_example(text):
    with pytest.raises(ExpressionError, match="Write it like"):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "absTime(1e18)",
        'absTime(real("nan"))',
        "absTime(0, 1e9)",
        "relTime(1e300)",
        "absTime(0) + relTime(1e15)",
    ],
)
def test_a_time_out_of_range_is_an_error(text):
    assert parse(text).evaluate() is ERROR


@pytest.mark.parametrize(
    "source",
    [
        "eval(Source)",
        "eval(Source) + eval(Source)",
        "size(" * 30 + "eval(Source)" + ")" * 30,
        "+".join(["eval(Long)"] * 9),
    ],
)
def test_eval_stops_at_the_limits_and_that_cannot_be_caught(source):
    ad = Ad({"Source": source, "Long": "+".join("1" * 1000)})
    assert parse("eval(Long)").evaluate(ad) == 1000
    assert parse("isError(eval(Source))").evaluate(ad) is ERROR
