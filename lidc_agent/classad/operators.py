"""The operators that evaluate all their operands. Those that may skip one are in `nodes`."""

import math
import operator
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from lidc_agent.classad import times
from lidc_agent.classad.evaluation import Datum, Record
from lidc_agent.classad.times import AbsTime, RelTime
from lidc_agent.classad.values import ERROR, INT_MAX, UNDEFINED, Special, failure, truth, wrap

Binary: TypeAlias = Callable[[Datum, Datum], Datum]


def _comparison(test: Callable[[Any, Any], bool]) -> Binary:
    def compare(left: Datum, right: Datum) -> Datum:
        if type(left) is int and type(right) is int:
            return test(left, right)
        if type(left) is bytes and type(right) is bytes:
            return test(left.lower(), right.lower())
        if isinstance(left, (int, float)) and isinstance(right, (int, float)):
            if type(left) is float or type(right) is float:
                # Python compares an int with a float exactly; HTCondor rounds the int first.
                return test(float(left), float(right))
            return test(left, right)
        if isinstance(left, (AbsTime, RelTime)) and type(right) is type(left):
            return test(left.seconds, right.seconds)
        return failure(left, right)

    return compare


def identical(left: Datum, right: Datum) -> Datum:
    if type(left) is not type(right):
        return False
    return ERROR if isinstance(left, (tuple, Record)) else left == right


def _not_identical(left: Datum, right: Datum) -> Datum:
    same = identical(left, right)
    return ERROR if same is ERROR else not same


def _arithmetic(
    symbol: str,
    on_ints: Callable[[int, int], int | Special],
    on_reals: Callable[[float, float], float | Special],
) -> Binary:
    def calculate(left: Datum, right: Datum) -> Datum:
        if isinstance(left, int) and isinstance(right, int):
            whole = on_ints(left, right)
            return wrap(whole) if isinstance(whole, int) else whole
        if isinstance(left, (int, float)) and isinstance(right, (int, float)):
            real = on_reals(float(left), float(right))
            # HTCondor lets minus infinity and NaN through.
            return ERROR if real == math.inf else real
        return times.calculate(symbol, left, right)

    return calculate


def quotient(left: int, right: int) -> int:
    """Division that rounds towards zero."""
    magnitude = abs(left) // abs(right)
    return magnitude if (left < 0) == (right < 0) else -magnitude


def _divide_ints(left: int, right: int) -> int | Special:
    return min(quotient(left, right), INT_MAX) if right else ERROR


def _divide_reals(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _remainder(left: int, right: int) -> int | Special:
    return left - right * quotient(left, right) if right else ERROR


def _bitwise(on_ints: Callable[[int, int], int]) -> Binary:
    def calculate(left: Datum, right: Datum) -> Datum:
        if type(left) is int and type(right) is int:
            return wrap(on_ints(left, right))
        return failure(left, right)

    return calculate


# C leaves a shift by less than 0 or more than 63 open. These do what HTCondor does on x86-64.
def _shift_left(number: int, count: int) -> int:
    return number << count % 64


def _shift_right(number: int, count: int) -> int:
    return number >> (count % 64 if number >= 0 else max(0, min(count, 63)))


def _shift_right_unsigned(number: int, count: int) -> int:
    return number % 2**64 >> (count % 64 or (64 if number < 0 else 0))


BINARY: Final[dict[str, Binary]] = {
    "==": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "=?=": identical,
    "is": identical,
    "=!=": _not_identical,
    "isnt": _not_identical,
    "+": _arithmetic("+", operator.add, operator.add),
    "-": _arithmetic("-", operator.sub, operator.sub),
    "*": _arithmetic("*", operator.mul, operator.mul),
    "/": _arithmetic("/", _divide_ints, _divide_reals),
    "%": _arithmetic("%", _remainder, lambda left, right: ERROR),
    "&": _bitwise(operator.and_),
    "|": _bitwise(operator.or_),
    "^": _bitwise(operator.xor),
    "<<": _bitwise(_shift_left),
    ">>": _bitwise(_shift_right),
    ">>>": _bitwise(_shift_right_unsigned),
}


def _minus(value: Datum) -> Datum:
    if type(value) is int:
        return wrap(-value)
    if type(value) is RelTime:
        return times.rel_time(-value.seconds)
    return -value if type(value) is float else failure(value)


def _plus(value: Datum) -> Datum:
    return value if type(value) in (int, float, RelTime) or value is UNDEFINED else ERROR


def _not(value: Datum) -> Datum:
    condition = truth(value)
    return not condition if isinstance(condition, bool) else condition


def _complement(value: Datum) -> Datum:
    return ~value if type(value) is int else failure(value)


UNARY: Final[dict[str, Callable[[Datum], Datum]]] = {"-": _minus, "+": _plus, "!": _not, "~": _complement}
