"""Tests of a value's type, and conversions between types."""

import math
import re
from functools import partial
from typing import Final

from lidc_agent.classad.evaluation import Datum, Evaluation, Record, Settled
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.limits import check_string_size
from lidc_agent.classad.times import AbsTime, RelTime
from lidc_agent.classad.values import (
    ERROR,
    INT_MAX,
    INT_MIN,
    UNDEFINED,
    Special,
    encode,
    escape,
    failure,
    truth,
)

# What C's strtod reads: a number at the start, whatever follows.
_LEADING_NUMBER: Final = re.compile(
    rb"""\s*+ (?:
        (?P<hex> [-+]? 0x (?: [\da-f]++ \.? [\da-f]*+ | \.[\da-f]++ ) (?: p[-+]?\d++ )? )
      | (?P<decimal> [-+]? (?: (?: \d++ \.? \d*+ | \.\d++ ) (?: e[-+]?\d++ )? | inf | nan ) )
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_IN_QUOTES: Final = [
    chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else escape(chr(byte), bytes([byte]))
    for byte in range(256)
]


def to_real(state: Evaluation, value: Datum) -> float | Special:
    if isinstance(value, (int, float)):
        return float(value)
    if isinstance(value, (AbsTime, RelTime)):
        return float(int(value.seconds))
    if not isinstance(value, bytes):
        return failure(value)
    state.charge(3 + len(value) // 8)
    found = _LEADING_NUMBER.match(value)
    if found is None:
        return ERROR
    if found["decimal"]:
        return float(found["decimal"])
    try:
        return float.fromhex(found["hex"].decode())
    except OverflowError:
        return -math.inf if found["hex"].startswith(b"-") else math.inf


def to_int(state: Evaluation, value: Datum) -> int | Special:
    if isinstance(value, int):
        return int(value)
    real = to_real(state, value)
    if isinstance(real, Special):
        return real
    return int(real) if INT_MIN <= real <= INT_MAX else ERROR


def to_string(state: Evaluation, value: Datum) -> bytes | Special:
    if isinstance(value, (bytes, Special)):
        return value
    if isinstance(value, (AbsTime, RelTime)):
        state.charge(12)
        return str(value).encode()
    return _written(state, state.settle(value))


def _written(state: Evaluation, value: Settled) -> bytes:
    """The exact text that HTCondor makes of a value, which expressions can observe."""
    if isinstance(value, bytes):
        state.charge(len(value) // 4)
        text = b'"%s"' % value.decode("latin-1").translate(_IN_QUOTES).encode()
    elif isinstance(value, tuple):
        text = b"{ %s }" % b",".join([_written(state, item) for item in value])
    elif isinstance(value, dict):
        names = sorted(value, key=lambda name: (len(name), name.lower()))
        text = b"[ %s ]" % b"; ".join(
            [encode(name) + b" = " + _written(state, value[name]) for name in names]
        )
    elif isinstance(value, Special):
        text = value.value.encode()
    elif isinstance(value, (AbsTime, RelTime)):
        state.charge(12)
        text = f'{"absTime" if isinstance(value, AbsTime) else "relTime"}("{value}")'.encode()
    elif isinstance(value, float):
        text = _written_real(value)
    else:
        text = str(value).lower().encode()
    check_string_size(len(text))
    state.charge(3 + len(text) // 16)
    return text


def _written_real(real: float) -> bytes:
    if math.isnan(real):
        return b'real("NaN")'
    if math.isinf(real):
        return b'real("INF")' if real > 0 else b'real("-INF")'
    return (b"%.15E" if real else b"%.1f") % real


def _to_bool(state: Evaluation, value: Datum) -> Datum:
    if isinstance(value, bytes):
        return {b"true": True, b"false": False}.get(value.lower(), UNDEFINED)
    return value.seconds != 0 if isinstance(value, RelTime) else truth(value)


def _has_type(kind: type, state: Evaluation, value: Datum) -> bool:
    return type(value) is kind


FUNCTIONS: Final = {
    "isUndefined": Function(lambda state, value: value is UNDEFINED, 1, 1),
    "isError": Function(lambda state, value: value is ERROR, 1, 1),
    "isBoolean": Function(partial(_has_type, bool), 1, 1),
    "isInteger": Function(partial(_has_type, int), 1, 1),
    "isReal": Function(partial(_has_type, float), 1, 1),
    "isString": Function(partial(_has_type, bytes), 1, 1),
    "isList": Function(partial(_has_type, tuple), 1, 1),
    "isClassAd": Function(partial(_has_type, Record), 1, 1),
    "isAbstime": Function(partial(_has_type, AbsTime), 1, 1),
    "isReltime": Function(partial(_has_type, RelTime), 1, 1),
    "bool": Function(_to_bool, 1, 1),
    "int": Function(to_int, 1, 1),
    "real": Function(to_real, 1, 1),
    "string": Function(to_string, 1, 1),
}
