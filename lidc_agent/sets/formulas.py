"""Formulas over a set, such as `sum(Memory) - 4096 * sum(Cpus)`: aggregates of expressions, added and scaled."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from lidc_agent.classad import Expression, parse
from lidc_agent.classad.lexer import error_at, tokenize
from lidc_agent.classad.outline import clauses
from lidc_agent.errors import UsageError

MAX_CONDITIONS, MAX_AGGREGATES = 16, 8
_KINDS = ("sum", "min", "max", "count")
_EXAMPLE = "sum(Cpus) >= 200 && max(Price) < 5"


@dataclass(frozen=True)
class Aggregate:
    """One term of a formula, such as `sum(Memory)`."""

    kind: str
    # Of one member.
    of: Expression


@dataclass(frozen=True)
class Formula:
    factors: dict[Aggregate, float] = field(default_factory=dict)
    constant: float = 0.0

    def __add__(self, other: "Formula") -> "Formula":
        factors: Counter[Aggregate] = Counter(self.factors)
        factors.update(other.factors)
        return Formula({key: n for key, n in factors.items() if n}, self.constant + other.constant)

    def __mul__(self, factor: float) -> "Formula":
        return Formula({key: n * factor for key, n in self.factors.items()}, self.constant * factor)


@dataclass(frozen=True)
class Condition:
    """The formula is above zero or, unless `strict`, equal to it."""

    formula: Formula
    strict: bool = False


FEWEST = Formula({Aggregate("count", parse("true")): -1.0})


def read_conditions(text: str) -> list[Condition]:
    conditions = []
    for clause in clauses(_checked(text)) if text.strip() else ():
        reader = _Reader(clause)
        left = reader.formula()
        symbol = reader.take(">=", ">", "<=", "<", "==")
        excess = left + reader.formula() * -1
        reader.take("end")
        signs = (1, -1) if symbol == "==" else (1,) if ">" in symbol else (-1,)
        conditions += [Condition(_bounded(excess * sign), "=" not in symbol) for sign in signs]
    if len(conditions) > MAX_CONDITIONS:
        raise UsageError(f"a set may have {MAX_CONDITIONS} conditions, of which == is two")
    return conditions


def read_rank(text: str) -> Formula:
    """An expression with no aggregate is summed over the members. With none at all, the smallest set is the best."""
    if not text.strip():
        return FEWEST
    tokens = list(tokenize(_checked(text)))
    if not any(a.text.lower() in (*_KINDS, "avg") and b.kind == "(" for a, b in pairwise(tokens)):
        return Formula({Aggregate("sum", parse(text)): 1.0})
    formula = (reader := _Reader(text)).formula()
    reader.take("end")
    return _bounded(formula)


def _checked(text: str) -> str:
    if unknown := [name for name in parse(text).unknown_functions if name.lower() not in _KINDS]:
        raise UsageError(f"there is no function {unknown[0]}; the aggregates are sum, min, max and count")
    return text


def _bounded(formula: Formula) -> Formula:
    if len(formula.factors) > MAX_AGGREGATES:
        raise UsageError(f"a formula may have {MAX_AGGREGATES} aggregates")
    if not all(abs(number) < 1e18 for number in (formula.constant, *formula.factors.values())):
        raise UsageError("a number in the formula is too large")
    return formula


class _Reader:
    """Parses a formula. The text is already known to be a valid expression, so its brackets match."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(tokenize(text))
        self._at = 0

    def take(self, *kinds: str) -> str:
        if (kind := self._maybe(*kinds)) is None:
            raise self._error(f"compare aggregates, and join the comparisons by &&, as in {_EXAMPLE}.")
        return kind

    def formula(self) -> Formula:
        total = self._product()
        while sign := self._maybe("+", "-"):
            total += self._product() * (1 if sign == "+" else -1)
        return total

    def _product(self) -> Formula:
        left = self._factor()
        while symbol := self._maybe("*", "/"):
            right = self._factor()
            if symbol == "*" and not left.factors:
                left, right = right, left
            if right.factors or (symbol == "/" and not right.constant):
                raise self._error("an aggregate can only be multiplied or divided by a number other than 0.")
            left *= right.constant if symbol == "*" else 1 / right.constant
        return left

    def _factor(self) -> Formula:
        if sign := self._maybe("+", "-"):
            return self._factor() * (1 if sign == "+" else -1)
        if self._maybe("("):
            inner = self.formula()
            self.take(")")
            return inner
        token = self._tokens[self._at]
        kind = token.text.lower()
        called = token.kind == "name" and self._tokens[self._at + 1].kind == "("
        if token.kind == "literal" and isinstance(token.value, int | float) and math.isfinite(token.value):
            self._at += 1
            return Formula({}, float(token.value))
        if kind == "avg":
            raise self._error("there is no avg; for a mean of at least 8, write sum(X) >= 8 * count().")
        if kind != "count" and not (called and kind in _KINDS):
            raise self._error(
                f"a set has no {token.text[:40]!r} by itself; use sum, min, max or count, as in {_EXAMPLE}."
            )
        self._at += 1
        argument = self._argument() if called else ""
        if not argument and kind != "count":
            raise self._error(f"{kind} needs an attribute, as in {kind}(Cpus).")
        return Formula({Aggregate(kind, parse(argument or "true")): 1.0})

    def _argument(self) -> str:
        start, depth = self._tokens[self._at].offset + 1, 0
        while depth := depth + {"(": 1, ")": -1}.get(self._tokens[self._at].kind, 0):
            self._at += 1
        self._at += 1
        return self._text[start : self._tokens[self._at - 1].offset].strip()

    def _maybe(self, *kinds: str) -> str | None:
        if (kind := self._tokens[self._at].kind) not in kinds:
            return None
        self._at += kind != "end"
        return kind

    def _error(self, cause: str) -> UsageError:
        return error_at(self._text, self._tokens[self._at].offset, cause)
