"""Version order: as text, except that runs of digits compare as numbers."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Final

from lidc_agent.classad.evaluation import Datum, Evaluation
from lidc_agent.classad.functions.conversions import to_string
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.values import ERROR, UNDEFINED

_DIGITS: Final = re.compile(rb"\d*")


def _order(state: Evaluation, left: Datum, right: Datum) -> int | None:
    """Negative, zero or positive; None if a side has no text."""
    first, second = to_string(state, left), to_string(state, right)
    if not isinstance(first, bytes) or not isinstance(second, bytes):
        return None
    state.charge(8 + (len(first) + len(second)) // 8)
    pairs = zip(first + b"\0", second + b"\0", strict=False)
    fork = next((index for index, (a, b) in enumerate(pairs) if a != b), None)
    if fork is None:
        return len(first) - len(second)
    start = len(first[:fork].rstrip(b"0123456789"))
    number, other = _number_at(first, start), _number_at(second, start)
    by_text = _signed_byte(first, fork) - _signed_byte(second, fork)
    if not number or not other:
        return by_text
    # Leading zeros make a number a fraction: the more of them, the smaller.
    zeros, other_zeros = _leading_zeros(number), _leading_zeros(other)
    if zeros or other_zeros:
        return other_zeros - zeros or by_text
    return len(number) - len(other) or by_text


def _number_at(text: bytes, start: int) -> bytes:
    found = _DIGITS.match(text, start)
    return found[0] if found else b""


def _leading_zeros(number: bytes) -> int:
    return len(number) - max(1, len(number.lstrip(b"0")))


def _signed_byte(text: bytes, index: int) -> int:
    return int.from_bytes(text[index : index + 1], signed=True)


def _compare(verdict: Callable[[int, int], Datum], state: Evaluation, left: Datum, right: Datum) -> Datum:
    if UNDEFINED in (left, right):
        return UNDEFINED
    order = _order(state, left, right)
    return ERROR if order is None else verdict(order, 0)


def _in_range(state: Evaluation, version: Datum, lowest: Datum, highest: Datum) -> Datum:
    if UNDEFINED in (lowest, highest):
        return UNDEFINED
    below, above = _order(state, lowest, version), _order(state, version, highest)
    return ERROR if below is None or above is None else below <= 0 and above <= 0


FUNCTIONS: Final = {
    "versioncmp": Function(partial(_compare, operator.sub), 2, 2),
    "versionLT": Function(partial(_compare, operator.lt), 2, 2),
    "versionLE": Function(partial(_compare, operator.le), 2, 2),
    "versionEQ": Function(partial(_compare, operator.eq), 2, 2),
    "versionGE": Function(partial(_compare, operator.ge), 2, 2),
    "versionGT": Function(partial(_compare, operator.gt), 2, 2),
    "version_in_range": Function(_in_range, 3, 3),
}
