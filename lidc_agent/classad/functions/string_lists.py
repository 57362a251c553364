"""Functions over lists that are written in one string, such as "alice, bob"."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Final

from lidc_agent.classad.evaluation import Datum, Evaluation
from lidc_agent.classad.functions.conversions import to_int, to_real
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.limits import BYTES_PER_STEP
from lidc_agent.classad.values import ERROR, UNDEFINED, Special, failure

DELIMITERS: Final = b", "
_MEMBER_DELIMITERS: Final = b", \t\r\n"


def cut(state: Evaluation, text: bytes, delimiters: bytes) -> list[bytes]:
    """The pieces between any of the delimiters, empty ones included."""
    if not delimiters:
        return [text]
    first = delimiters[:1]
    uniform = text.translate(bytes.maketrans(delimiters, first * len(delimiters)))
    state.charge(2 + uniform.count(first) + len(text) // BYTES_PER_STEP)
    return uniform.split(first)


def items_of(state: Evaluation, text: bytes, delimiters: bytes) -> list[bytes]:
    return list(filter(None, map(bytes.strip, cut(state, text, delimiters))))


def _size(state: Evaluation, text: Datum, delimiters: Datum = DELIMITERS) -> Datum:
    if not isinstance(text, bytes) or not isinstance(delimiters, bytes):
        return ERROR
    return len(items_of(state, text, delimiters))


def _summary(
    summarize: Callable[[list[float]], float],
    if_empty: Datum,
    state: Evaluation,
    text: Datum,
    delimiters: Datum = DELIMITERS,
) -> Datum:
    if not isinstance(text, bytes) or not isinstance(delimiters, bytes):
        return ERROR
    items = items_of(state, text, delimiters)
    if not items:
        return if_empty
    numbers = []
    for item in items:
        number = to_real(state, item)
        if isinstance(number, Special):
            return ERROR
        numbers.append(number)
    all_whole = not any(item.strip(b"+-0123456789") for item in items)
    return to_int(state, summarize(numbers)) if all_whole else summarize(numbers)


def _total(numbers: list[float]) -> float:
    # From Python 3.12 `sum` compensates for rounding, and clusters would disagree.
    return reduce(add, numbers, 0.0)


def _containment(
    state: Evaluation,
    wanted: Datum,
    text: Datum,
    delimiters: Datum = UNDEFINED,
    *,
    subset: bool = False,
    fold_case: bool = False,
) -> Datum:
    both_undefined = wanted is UNDEFINED and text is UNDEFINED
    wanted = b"" if wanted is UNDEFINED else wanted
    text = b"" if text is UNDEFINED else text
    delimiters = _MEMBER_DELIMITERS if delimiters is UNDEFINED else delimiters
    if not (isinstance(wanted, bytes) and isinstance(text, bytes) and isinstance(delimiters, bytes)):
        return ERROR
    if both_undefined:
        return UNDEFINED
    if subset and not wanted:
        return True
    needed = items_of(state, wanted, delimiters) if subset else [wanted]
    present = items_of(state, text, delimiters)
    if fold_case:
        needed, present = list(map(bytes.lower, needed)), list(map(bytes.lower, present))
    return bool(needed) and set(present).issuperset(needed)


def _intersect(state: Evaluation, left: Datum, right: Datum, delimiters: Datum = DELIMITERS) -> Datum:
    if not (isinstance(left, bytes) and isinstance(right, bytes) and isinstance(delimiters, bytes)):
        return failure(left, right, delimiters)
    delimiters = delimiters or DELIMITERS
    # Alone in its family, this one keeps the white space around items.
    return any(set(cut(state, left, delimiters)).intersection(cut(state, right, delimiters)))


FUNCTIONS: Final = {
    "stringListSize": Function(_size, 1, 2),
    "stringListSum": Function(partial(_summary, _total, 0.0), 1, 2),
    "stringListAvg": Function(partial(_summary, lambda numbers: _total(numbers) / len(numbers), 0.0), 1, 2),
    "stringListMin": Function(partial(_summary, min, UNDEFINED), 1, 2),
    "stringListMax": Function(partial(_summary, max, UNDEFINED), 1, 2),
    "stringListMember": Function(_containment, 2, 3),
    "stringListIMember": Function(partial(_containment, fold_case=True), 2, 3),
    "stringListSubsetMatch": Function(partial(_containment, subset=True), 2, 3),
    "stringListISubsetMatch": Function(partial(_containment, subset=True, fold_case=True), 2, 3),
    "stringListsIntersect": Function(_intersect, 2, 3),
}
