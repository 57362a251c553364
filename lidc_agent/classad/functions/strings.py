"""Functions that join, cut, split and compare strings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from lidc_agent.classad.evaluation import Datum, Evaluation
from lidc_agent.classad.functions.conversions import to_int, to_string
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.functions.string_lists import cut
from lidc_agent.classad.limits import BYTES_PER_STEP, MAX_LENGTH, check_string_size
from lidc_agent.classad.values import ERROR, UNDEFINED, Special, weight


def joined(state: Evaluation, parts: Sequence[bytes], separator: bytes = b"") -> bytes:
    """`separator.join(parts)`, checked and paid for before it is built."""
    size_bytes = sum(map(len, parts)) + len(separator) * max(0, len(parts) - 1)
    check_string_size(size_bytes)
    state.charge(len(parts) + size_bytes // BYTES_PER_STEP)
    return separator.join(parts)


def _strcat(state: Evaluation, *values: Datum) -> Datum:
    parts = []
    for value in values:
        text = to_string(state, value)
        if isinstance(text, Special):
            return text
        parts.append(text)
    return joined(state, parts)


def _join(state: Evaluation, *values: Datum) -> Datum:
    match values:
        case []:
            return b""
        case [tuple(items)]:
            values = (b"", *items)
        case [first, tuple(items)]:
            values = (first, *items)
    state.charge(len(values))
    texts = [to_string(state, value) for value in values]
    if ERROR in texts:
        return ERROR
    parts = [text for text in texts[1:] if isinstance(text, bytes)]
    if not parts and UNDEFINED in texts:
        return UNDEFINED
    # HTCondor writes no separator until it has written something else.
    start = next((index for index, part in enumerate(parts) if part), len(parts))
    return joined(state, parts[start:], texts[0] if isinstance(texts[0], bytes) else b"")


def _change_case(change: Callable[[bytes], bytes], state: Evaluation, value: Datum) -> Datum:
    text = to_string(state, value)
    state.charge(weight(text))
    return change(text) if isinstance(text, bytes) else text


def _substr(state: Evaluation, text: Datum, offset: Datum, length: "Datum | None" = None) -> Datum:
    if UNDEFINED in (text, offset, length):
        return UNDEFINED
    if type(text) is not bytes or type(offset) is not int:
        return ERROR
    state.charge(weight(text))
    if length is None:
        return text[offset:]
    return text[offset:][:length] if type(length) is int else ERROR


def _compare(fold: Callable[[bytes], bytes], state: Evaluation, left: Datum, right: Datum) -> Datum:
    if UNDEFINED in (left, right):
        return UNDEFINED
    first, second = to_string(state, left), to_string(state, right)
    if isinstance(first, Special) or isinstance(second, Special):
        return ERROR
    first, second = fold(first), fold(second)
    return (first > second) - (first < second)


def _split(state: Evaluation, text: Datum, separators: Datum = b", \t") -> Datum:
    if not isinstance(text, bytes) or not isinstance(separators, bytes):
        return ERROR
    pieces = cut(state, text, separators)
    state.charge(len(pieces))
    items = []
    end, previous = -1, b""
    for piece in pieces:
        end += len(piece) + 1
        separator = text[end : end + 1]
        # An empty item counts only where a separator other than white space repeats, as in "a,,b".
        if piece or (separator and separator == previous):
            items.append(piece)
        if not separator.isspace():
            previous = separator
    return tuple(items)


def _split_at_sign(bare_name_first: bool, state: Evaluation, text: Datum) -> Datum:
    if not isinstance(text, bytes):
        return ERROR
    state.charge(weight(text))
    before, sign, after = text.partition(b"@")
    return (before, after) if sign or bare_name_first else (b"", before)


def _interval(state: Evaluation, value: Datum) -> Datum:
    total_s = to_int(state, value)
    if isinstance(total_s, Special):
        return ERROR
    minutes, seconds = divmod(abs(total_s), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    text = (b"%d+%02d:%02d:%02d" % (days, hours, minutes, seconds)).lstrip(b"0+:") or b"0"
    return b"-" + text if total_s < 0 else text


FUNCTIONS: Final = {
    "strcat": Function(_strcat, 0, MAX_LENGTH),
    "join": Function(_join, 0, MAX_LENGTH),
    "toLower": Function(partial(_change_case, bytes.lower), 1, 1),
    "toUpper": Function(partial(_change_case, bytes.upper), 1, 1),
    "substr": Function(_substr, 2, 3),
    "strcmp": Function(partial(_compare, bytes), 2, 2),
    "stricmp": Function(partial(_compare, bytes.lower), 2, 2),
    "split": Function(_split, 1, 2),
    "splitUserName": Function(partial(_split_at_sign, True), 1, 1),
    "splitSlotName": Function(partial(_split_at_sign, False), 1, 1),
    "interval": Function(_interval, 1, 1),
}
