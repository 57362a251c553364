"""Expressions, ads and values as callers see them, and their passage into and out of the evaluator."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Final, TypeAlias

from cachetools import LRUCache, cached

from lidc_agent.classad.evaluation import Attributes, Datum, Evaluation, Program, Record, Settled, Slot
from lidc_agent.classad.lexer import error_at
from lidc_agent.classad.limits import MAX_LENGTH, MAX_STEPS, LimitExceeded, check_string_size
from lidc_agent.classad.parser import Parser
from lidc_agent.classad.times import AbsTime, RelTime
from lidc_agent.classad.values import ERROR, INT_MAX, INT_MIN, Special, decode, encode, key_of, truth, weight

Value: TypeAlias = "bool | int | float | str | AbsTime | RelTime | Special | tuple[Value, ...] | Ad"
Attribute: TypeAlias = "Value | Expression | Sequence[Value]"

_NO_ATTRIBUTES: Final = Attributes()

# Reading a value of up to this weight is covered by the step that the reference costs.
_FREE_WEIGHT: Final = 4


@dataclass(frozen=True, slots=True)
class Expression:
    """Compiled text, made by `parse`.

    `references` holds (scope, name) for each attribute that the text names, once, in order of
    appearance. The scope is "MY", "TARGET" or "". A computed name, as in `TARGET[x]`, is not among them.
    `functions` holds the name of each function that it calls, in lower case.
    """

    text: str
    references: tuple[tuple[str, str], ...] = field(compare=False, repr=False)
    unknown_functions: tuple[str, ...] = field(compare=False, repr=False)
    functions: frozenset[str] = field(compare=False, repr=False)
    _program: Program = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    def evaluate(self, my: "Ad | None" = None, target: "Ad | None" = None) -> Value:
        """Never raises: past a limit, the value is `ERROR`. The time is the `now` of whichever ad has one."""
        program = self._program
        state = Evaluation(
            _NO_ATTRIBUTES if my is None else my._slots,
            _NO_ATTRIBUTES if target is None else target._slots,
            program,
            (None if my is None else my.now) or (None if target is None else target.now),
        )
        try:
            value = program.code(state)
            if type(value) is bool or type(value) is int or type(value) is float:
                return value
            return _export(state.settle(value))
        except (LimitExceeded, RecursionError, MemoryError):
            # The last two need a caller that is itself nearly out of stack or memory.
            return ERROR


class Ad(Mapping[str, Attribute]):
    """Attributes by name, in any case. A `str` is a string value; source text goes through `parse`.

    `now` is the time and the local zone for the expressions that are evaluated with this ad.
    """

    __slots__ = ("_given", "_slots", "now")

    def __init__(self, attributes: Mapping[str, Attribute], now: AbsTime | None = None) -> None:
        self.now = now
        self._given: dict[bytes, Attribute] = {}
        self._slots = Attributes()
        for name, value in attributes.items():
            key = key_of(name)
            self._given[key] = tuple(value) if type(value) is list else value
            self._slots[key] = _slot(value)
            self._slots.names[key] = name

    def __getitem__(self, name: str) -> Attribute:
        try:
            return self._given[key_of(name)]
        except KeyError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots.names.values())

    def __len__(self) -> int:
        return len(self._given)

    def __repr__(self) -> str:
        return f"Ad({dict(self)!r})"


def _slot(value: Attribute) -> Slot:
    if isinstance(value, Expression):
        return value._program
    try:
        datum = _import(value)
    except LimitExceeded:
        # Only an expression that reads the oversized string should fail.
        return Program(lambda state: ERROR, MAX_STEPS + 1, 1)
    steps = weight(datum)
    return datum if steps <= _FREE_WEIGHT else Program(lambda state: datum, steps, 1)


def _import(value: Attribute) -> Datum:
    if isinstance(value, str):
        data = encode(value)
        check_string_size(len(data))
        return data
    if isinstance(value, (bool, Special, AbsTime, RelTime)):
        return value
    if isinstance(value, int):
        return int(value) if INT_MIN <= value <= INT_MAX else ERROR
    if isinstance(value, float):
        return float(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_import, value))
    if isinstance(value, Ad):
        return Record(value._slots, _NO_ATTRIBUTES)
    raise TypeError(f"an ad cannot hold a {type(value).__name__} here")


def _export(value: Settled) -> Value:
    if isinstance(value, bytes):
        return decode(value)
    if isinstance(value, tuple):
        return tuple(map(_export, value))
    if isinstance(value, dict):
        return Ad({decode(encode(name)): _export(item) for name, item in value.items()})
    return value


def is_true(value: Value) -> bool:
    """Whether a Requirements expression with this value matches: `true`, or a number other than zero."""
    return value is True or truth(value) is True


def as_rank(value: Value) -> float:
    """The value of a Rank expression as a number: `true` is 1, and what is not a number is 0."""
    return float(value) if isinstance(value, (int, float)) and not math.isnan(value) else 0.0


# The cache is bounded by characters and not by entries, since compiled code takes a few hundred times its text's size.
_CACHED_CHARACTERS: Final = 128 * 1024


@cached(
    LRUCache(_CACHED_CHARACTERS, getsizeof=lambda expression: len(expression.text) + 8), key=str, lock=Lock()
)
def parse(text: str) -> Expression:
    """Compile `text`, or raise `ExpressionError`."""
    if len(text) > MAX_LENGTH:
        raise error_at(text, MAX_LENGTH, f"it has {len(text)} characters, and the limit is {MAX_LENGTH}.")
    try:
        parser = Parser(text)
        program = parser.program()
    except RecursionError:
        raise error_at(text, 0, "nested too deep to parse here.") from None
    unknown = tuple(name for _, name in _distinct(("", name) for name in parser.unknown_functions))
    return Expression(text, _distinct(parser.references), unknown, frozenset(parser.functions), program)


def _distinct(names: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    first: dict[tuple[str, bytes], tuple[str, str]] = {}
    for scope, name in names:
        first.setdefault((scope, key_of(name)), (scope, name))
    return tuple(first.values())
