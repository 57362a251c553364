"""Recorded cases: the expressions are model-written, the values are HTCondor 25.14's."""

import json
from pathlib import Path

import pytest

from lidc_agent.classad import Ad, parse, to_json

LINES = Path(__file__).with_name("classad-cases.jsonl").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("case", list(map(json.loads, LINES)), ids=lambda case: case["expr"])
def test_value_is_the_one_recorded_from_htcondor(case):
    my, target = (Ad({name: parse(text) for name, text in case[side].items()}) for side in ("my", "target"))
    value = to_json(parse(case["expr"]).evaluate(my, target))
    # As text, because in Python 1 == 1.0 == True.
    assert json.dumps(value) == json.dumps({"type": case["type"], "value": case["value"]})
