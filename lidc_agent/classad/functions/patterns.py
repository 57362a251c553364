"""Functions that match and replace with regular expressions."""

import re
from functools import partial
from typing import Final

from lidc_agent.classad.evaluation import Datum, Evaluation
from lidc_agent.classad.functions.signature import Function
from lidc_agent.classad.functions.string_lists import DELIMITERS, items_of
from lidc_agent.classad.functions.strings import joined
from lidc_agent.classad.regexp import compile_regexp
from lidc_agent.classad.values import ERROR, UNDEFINED, failure, weight

_GROUP_REFERENCE: Final = re.compile(rb"\\(\d)")


def _regexp(state: Evaluation, pattern: Datum, text: Datum, options: Datum = b"") -> Datum:
    if not (isinstance(pattern, bytes) and isinstance(text, bytes) and isinstance(options, bytes)):
        return failure(pattern, text, options)
    regexp = compile_regexp(state, pattern, options)
    return ERROR if regexp is None else regexp.search(state, text) is not None


def _regexp_member(state: Evaluation, pattern: Datum, items: Datum, options: Datum = b"") -> Datum:
    if not (isinstance(pattern, bytes) and isinstance(items, tuple) and isinstance(options, bytes)):
        return failure(pattern, items, options)
    regexp = compile_regexp(state, pattern, options)
    result: Datum = False
    for item in items:
        if item is UNDEFINED:
            result = UNDEFINED
        elif not isinstance(item, bytes):
            return ERROR
        # In HTCondor a bad pattern matches nothing here, though it is an error everywhere else.
        elif regexp is not None and regexp.search(state, item):
            return True
    return result


def _string_list_member(
    state: Evaluation, pattern: Datum, text: Datum, delimiters: Datum = DELIMITERS, options: Datum = b""
) -> Datum:
    if not (isinstance(pattern, bytes) and isinstance(text, bytes)):
        return ERROR
    if not (isinstance(delimiters, bytes) and isinstance(options, bytes)):
        return ERROR
    regexp = compile_regexp(state, pattern, options.lower())
    if regexp is None:
        return ERROR
    items = items_of(state, text, delimiters)
    return any(regexp.search(state, item) for item in items) if items else UNDEFINED


def _substitute(
    implied: bytes, state: Evaluation, pattern: Datum, text: Datum, template: Datum, options: Datum = b""
) -> Datum:
    """Option `f` keeps the text around a match, and `g` goes on after the first."""
    if not (
        isinstance(pattern, bytes)
        and isinstance(text, bytes)
        and isinstance(template, bytes)
        and isinstance(options, bytes)
    ):
        return failure(pattern, text, template, options)
    regexp = compile_regexp(state, pattern, options, capture=True)
    if regexp is None:
        return ERROR
    keep_rest, repeat = b"f" in implied + options, b"g" in implied + options
    state.charge(template.count(b"\\"))
    pieces = _GROUP_REFERENCE.split(template)  # text, group number, text, ...
    parts = []
    start = copied = 0
    while start <= len(text) and (found := regexp.search(state, text, start)):
        state.charge(8 + 2 * len(pieces) + regexp.groups + weight(template))
        last = max(group for group in range(regexp.groups + 1) if found.start(group) >= 0)
        if any(int(number) > last for number in pieces[1::2]):
            return ERROR
        groups = [found.group(group) or b"" for group in range(min(last, 9) + 1)]
        if keep_rest:
            parts.append(text[copied : found.start()])
        parts.append(joined(state, [groups[int(p)] if i % 2 else p for i, p in enumerate(pieces)]))
        copied = found.end()
        start = copied + (found.start() == copied)
        if not repeat:
            break
    return joined(state, [*parts, text[copied:]] if keep_rest else parts)


FUNCTIONS: Final = {
    "regexp": Function(_regexp, 2, 3),
    "regexpMember": Function(_regexp_member, 2, 3),
    "stringList_regexpMember": Function(_string_list_member, 2, 4),
    "regexps": Function(partial(_substitute, b""), 3, 4),
    "replace": Function(partial(_substitute, b"f"), 3, 4),
    "replaceAll": Function(partial(_substitute, b"fg"), 3, 4),
}
