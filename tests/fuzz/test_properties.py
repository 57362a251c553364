from functools import cache

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from lidc_agent.net.tlv import BadPacket
from lidc_agent.overlay.records import Body, Record
from tests.fuzz.damage import damaged
from tests.fuzz.targets import TARGETS, Target

each_target = pytest.mark.parametrize("name", TARGETS)


@cache
def seeds_of(name):
    return TARGETS[name].seeds()


@each_target
def test_what_is_well_formed_is_accepted_and_round_trips(name):
    assert {TARGETS[name](seed) for seed in seeds_of(name)} == {True}


def test_every_kind_of_record_has_a_seed():
    assert {type(Record(seed).body) for seed in seeds_of("records")} == set(Body.__args__)


@each_target
def test_damaged_input_is_refused_with_a_reason_or_round_trips(name):
    accepted = set()

    # Drawing costs Hypothesis more than a parse costs us, so one example is many inputs.
    @settings(max_examples=TARGETS[name].examples)
    @given(st.randoms(use_true_random=True), st.binary(max_size=16))
    def holds(random, noise):
        TARGETS[name](noise)
        for data in random.choices(seeds_of(name), k=8):
            for _ in range(3):
                data = damaged(data, random)
                try:
                    accepted.add(TARGETS[name](data))
                except Exception:
                    note(f"TARGETS[{name!r}]({data!r})")
                    raise

    holds()
    # A stream is never refused: it is closed.
    assert accepted == {True, name == "streams"}, "the damage is too light or too heavy to show anything"


def test_only_a_refusal_while_reading_is_forgiven():
    def refuse(*_):
        raise BadPacket("no")

    assert Target(list, refuse, refuse)(b"") is False
    with pytest.raises(BadPacket):
        Target(list, bytes, refuse)(b"")
    with pytest.raises(ValueError, match="invalid literal"):
        Target(list, int, refuse)(b"")
