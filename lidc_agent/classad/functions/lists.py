"""Functions over lists: size, membership, comparison and summaries."""

from collections.abc import Callable
from functools import partial
from typing import Final

from lidc_agent.classad.evaluation import Datum, Evaluation, Record
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.operators import BINARY, identical
from lidc_agent.classad.times import AbsTime, RelTime
from lidc_agent.classad.values import ERROR, UNDEFINED, failure, weight

_COMPARISONS: Final = {
    name.encode(): BINARY[name] for name in ("<", "<=", "==", "!=", ">=", ">", "is", "isnt")
}
_EQUAL: Final = BINARY["=="]


def _size(state: Evaluation, value: Datum) -> Datum:
    if isinstance(value, Record):
        return len(value.attributes)
    return len(value) if isinstance(value, (bytes, tuple)) else failure(value)


def _member(state: Evaluation, wanted: Datum, items: Datum) -> Datum:
    if wanted is UNDEFINED or items is UNDEFINED:
        return UNDEFINED
    if not isinstance(items, tuple):
        return ERROR
    if isinstance(wanted, bytes):
        return wanted.lower() in [item.lower() for item in items if type(item) is bytes]
    if isinstance(wanted, (int, float, AbsTime, RelTime)):
        state.charge(len(items))
        return any(_EQUAL(item, wanted) is True for item in items)
    return ERROR


def _identical_member(state: Evaluation, wanted: Datum, items: Datum) -> Datum:
    if not isinstance(items, tuple):
        return failure(items)
    if isinstance(wanted, (tuple, Record)):
        return ERROR
    return any(identical(item, wanted) for item in items)


def _compare_each(decisive: bool, state: Evaluation, symbol: Datum, items: Datum, other: Datum) -> Datum:
    if not isinstance(symbol, bytes) or symbol not in _COMPARISONS:
        return failure(symbol)
    if not isinstance(items, tuple):
        return failure(items)
    state.charge(len(items) * (1 + weight(other) if isinstance(other, bytes) else 2))
    compare = _COMPARISONS[symbol]
    for item in items:
        outcome = compare(item, other)
        if outcome is UNDEFINED:
            # HTCondor gives up here, even in `anyCompare` with a later item that would match.
            return False
        if outcome is decisive or outcome is ERROR:
            return outcome
    return not decisive


def _summary(summarize: Callable[[list[float]], Datum], state: Evaluation, items: Datum) -> Datum:
    if not isinstance(items, tuple):
        return failure(items)
    state.charge(2 * len(items))
    numbers = [item for item in items if isinstance(item, (int, float))]
    return summarize(numbers) if len(numbers) + items.count(UNDEFINED) == len(items) else ERROR


def _sum(numbers: list[float]) -> Datum:
    total: Datum = numbers[0] if numbers else 0
    for number in numbers[1:]:
        total = BINARY["+"](total, number)
    return total


def _average(numbers: list[float]) -> Datum:
    return BINARY["/"](_sum(numbers), float(len(numbers))) if numbers else 0


def _extreme(choose: Callable[[list[float]], float], numbers: list[float]) -> Datum:
    if len(numbers) < 2:
        return numbers[0] if numbers else UNDEFINED
    if any(isinstance(number, float) for number in numbers):
        return float(choose(numbers))
    return int(choose(numbers))


FUNCTIONS: Final = {
    "size": Function(_size, 1, 1),
    "member": Function(_member, 2, 2),
    "identicalMember": Function(_identical_member, 2, 2),
    "anyCompare": Function(partial(_compare_each, True), 3, 3),
    "allCompare": Function(partial(_compare_each, False), 3, 3),
    "sum": Function(partial(_summary, _sum), 1, 1),
    "avg": Function(partial(_summary, _average), 1, 1),
    "min": Function(partial(_summary, partial(_extreme, min)), 1, 1),
    "max": Function(partial(_summary, partial(_extreme, max)), 1, 1),
}
