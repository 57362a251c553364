"""docs/expressions.md tells the truth about functions and about differences from HTCondor."""

import json
import re
from pathlib import Path

import pytest

from lidc_agent.classad import ExpressionError, parse, to_json, unparse
from lidc_agent.classad.functions import FUNCTIONS
from lidc_agent.classad.nodes import LAZY_FUNCTIONS
from tests.classad.test_against_htcondor import htcondor_values

MANUAL = (Path(__file__).parents[2] / "docs" / "expressions.md").read_text(encoding="utf-8")


def section(title):
    return MANUAL.split(f"\n## {title}\n")[1].split("\n## ")[0]


DIFFERENCES = re.findall(
    r"^\|[^|]+\| `(.+?)` \| `?(.+?)`? \| `?(.+?)`? \|$", section("Differences from HTCondor"), re.MULTILINE
)


def test_the_manual_lists_every_function():
    listed = re.findall(r"`(\w+)", section("Functions"))
    assert {*FUNCTIONS, *LAZY_FUNCTIONS} - set(listed) == set()


@pytest.mark.parametrize(("text", "here"), [row[:2] for row in DIFFERENCES])
def test_a_listed_difference_has_the_value_shown_for_here(text, here):
    if here == "refused":
        with pytest.raises(ExpressionError):
            parse(text)
    else:
        assert unparse(parse(text).evaluate()) == here


def test_listed_differences_have_the_values_shown_for_htcondor():
    assert DIFFERENCES
    shown = [json.dumps(v if v == "refused" else to_json(parse(v).evaluate())) for _, _, v in DIFFERENCES]
    assert htcondor_values([text for text, _, _ in DIFFERENCES]) == shown
