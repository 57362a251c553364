"""Rounding and powers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Final

from lidc_agent.classad.evaluation import Datum, Evaluation
from lidc_agent.classad.functions.conversions import to_real
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.operators import quotient
from lidc_agent.classad.values import ERROR, INT_MAX, INT_MIN, Special, wrap

# HTCondor takes a smaller quantum for none at all.
_SMALLEST_QUANTUM: Final = 1e-8


def _rounded(rounding: Callable[[float], int], state: Evaluation, value: Datum) -> Datum:
    if type(value) is int:
        return value
    real = to_real(state, value)
    return rounding(real) if isinstance(real, float) and INT_MIN <= real <= INT_MAX else ERROR


def _pow(state: Evaluation, base: Datum, exponent: Datum) -> Datum:
    if type(base) is int and type(exponent) is int and exponent >= 0:
        if abs(base) <= 1:
            return int(base ** (exponent and 2 - exponent % 2))
        if (abs(base).bit_length() - 1) * exponent > 63:
            return ERROR
        power: int = base**exponent
        return power if INT_MIN <= power <= INT_MAX else ERROR
    x, y = to_real(state, base), to_real(state, exponent)
    if isinstance(x, Special) or isinstance(y, Special):
        return ERROR
    try:
        return math.pow(x, y)
    except (OverflowError, ValueError):
        # Python raises where C returns NaN or an infinity.
        if x < 0 and not y.is_integer():
            return math.nan
        return math.copysign(math.inf, x) if y % 2 == 1 else math.inf


def _quantize(state: Evaluation, value: Datum, quantum: Datum) -> Datum:
    real = to_real(state, value)
    if isinstance(real, Special):
        return ERROR
    if isinstance(quantum, tuple):
        state.charge(len(quantum))
        for candidate in quantum:
            size = to_real(state, candidate)
            if isinstance(size, Special):
                return ERROR
            if size >= real:
                return candidate
        quantum = quantum[-1] if quantum else 0
    size = to_real(state, quantum)
    if isinstance(size, Special):
        return ERROR
    if abs(size) <= _SMALLEST_QUANTUM:
        return value
    if type(value) is int and type(quantum) is int:
        return wrap(quotient(wrap(value + quantum - 1), quantum) * quantum)
    count = real / size
    return (math.copysign(math.ceil(count), count) if math.isfinite(count) else count) * size


FUNCTIONS: Final = {
    "floor": Function(partial(_rounded, math.floor), 1, 1),
    "ceiling": Function(partial(_rounded, math.ceil), 1, 1),
    "ceil": Function(partial(_rounded, math.ceil), 1, 1),
    "round": Function(partial(_rounded, round), 1, 1),
    "pow": Function(_pow, 2, 2),
    "quantize": Function(_quantize, 2, 2),
}
