"""Generated expressions have the value here that they have in HTCondor.

CLASSAD_SAMPLES sets how many of each kind are compared.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from random import Random

import pytest

from lidc_agent.classad import AbsTime, Ad, ExpressionError, parse, to_json
from lidc_agent.classad.functions import FUNCTIONS
from lidc_agent.classad.nodes import LAZY_FUNCTIONS
from tests.classad import grammar
from tests.requirements import missing

SAMPLES = int(os.environ.get("CLASSAD_SAMPLES", "2000"))
MY, TARGET = (
    Ad({name: parse(text) for name, text in ad.items()}, AbsTime(0)) for ad in (grammar.MY, grammar.TARGET)
)


def htcondor_values(expressions, zone="UTC"):
    if find_spec("htcondor2") is None:
        missing("htcondor")
    request = {"expressions": expressions}
    for side, ad in (("my", grammar.MY), ("target", grammar.TARGET)):
        request[side] = "[" + "; ".join(f"{name} = {text}" for name, text in ad.items()) + "]"
    oracle = [sys.executable, Path(__file__).with_name("oracle.py")]
    done = subprocess.run(
        oracle,
        input=json.dumps(request),
        capture_output=True,
        text=True,
        env=os.environ | {"TZ": zone},
        timeout=280,
    )
    values = done.stdout.splitlines()
    assert len(values) == len(expressions), f"HTCondor died on {expressions[len(values)]}\n{done.stderr}"
    return values


def without_fields(value):
    if value["type"] == "reltime":  # HTCondor shows only its whole seconds.
        return {"type": "reltime", "value": float(int(value["value"]))}
    if value["type"] == "list":
        return {"type": "list", "value": list(map(without_fields, value["value"]))}
    return {"type": "classad", "value": None} if value["type"] == "classad" else value


def our_value(text):
    try:
        return json.dumps(without_fields(to_json(parse(text).evaluate(MY, TARGET))))
    except ExpressionError:
        return json.dumps("refused")


def differences(expressions):
    expressions = sorted(set(expressions), key=lambda text: (len(text), text))
    pairs = zip(expressions, map(our_value, expressions), htcondor_values(expressions), strict=True)
    return [f"{text} is {ours} here, {theirs} there" for text, ours, theirs in pairs if ours != theirs]


@pytest.mark.parametrize("kind", ["bool", "number", "string", "list", "any", "flat", "timed"])
def test_generated_expressions_have_htcondors_value(kind):
    random = Random(kind)
    found = differences(grammar.generate(random, kind, random.randint(1, 4)) for _ in range(SAMPLES))
    assert not found, "\n".join([f"{len(found)} differ:", *found[:12]])


def test_the_generator_calls_every_function():
    rules = " ".join(rule for rules in grammar.RULES.values() for rule in rules)
    assert [name for name in (*FUNCTIONS, *LAZY_FUNCTIONS) if f"{name}(" not in rules] == []


def test_corners_of_the_syntax_are_read_as_htcondor_reads_them():
    corners = [
        *("1.", "1.e3", "010", "01.5", "0x10", "1e", "1e999", "4K", "--1", "1 -1", "1 2", "{1,}", "size(1,)"),
        *("[a=1;].a", "[;]", "[a=1;;b=2].b", "[a=1;A=2].a", '"a" "b"', r'"\0"', r'"\777"', r'"\x41\e\a\?"'),
        *("1 ? : 2 + 10", "-X ?: 2", "X ?: -2", "{5} ?: 1[0]", "1 ? 0 ? 2 : 3 : 4", "1 /* x", "1 # x", "is"),
        *("size(TARGET)", 'MY["Memory"]', "[a=1].Cpus", "[a=Memory].a", "MY.true"),
    ]
    assert differences(corners) == []
