"""Rules, compiled for matching."""

from collections.abc import Iterable
from functools import lru_cache

from lidc_agent.classad import Ad, Expression, is_true, parse
from lidc_agent.errors import UsageError
from lidc_agent.matching.hours import minutes_until_open, read_windows
from lidc_agent.protocol.terms import ANY_APP, Gate, Rule


def expression(text: str, where: str = "") -> Expression:
    """Parse what a person wrote. An unknown function would only ever give `error`, so it is refused now."""
    try:
        parsed = parse(text)
        if parsed.unknown_functions:
            raise UsageError(f"there is no function {parsed.unknown_functions[0]}()")
    except UsageError as error:
        raise UsageError(f"{where}: {error}" if where else str(error)) from None
    return parsed


def all_of(texts: Iterable[str]) -> str:
    """Join expressions with `&&`. If the result would be too long, return an expression that is always false."""
    distinct = list(dict.fromkeys(filter(None, texts)))
    closed = (f"({text}\n)" if "//" in text else f"({text})" for text in distinct)  # It may end in a comment.
    joined = distinct[0] if len(distinct) == 1 else " && ".join(closed)
    return joined if len(joined) <= 4096 else "false"


class Check:
    """One rule, compiled."""

    __slots__ = ("expr", "rule", "when", "windows")

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.windows = read_windows(rule.hours)
        self.expr = None if self.windows else parse(rule.expr)
        self.when = parse(rule.when) if rule.when else None

    def holds(self, my: Ad, target: Ad, minute: int) -> bool:
        """A rule is skipped only if its `when` is false, not undefined, so a job cannot evade it by omitting an
        attribute.
        """
        if self.when is not None and self.when.evaluate(my, target) in (False, 0):
            return True
        if self.expr is None:
            return not minutes_until_open(self.windows, minute)
        value = self.expr.evaluate(my, target)
        return value is True or (value is not False and is_true(value))


class Guard:
    """A gate, compiled. Names are compared without regard to case."""

    __slots__ = ("apps", "barred", "checks", "gate", "groups", "named_apps", "personal", "users")

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.named_apps = frozenset(map(str.lower, gate.apps or ()))
        self.apps = None if gate.apps is None or ANY_APP in gate.apps else self.named_apps
        self.personal = gate.users is not None or gate.groups is not None or bool(gate.barred)
        self.users, self.groups, self.barred = (
            frozenset(map(str.lower, names or ())) for names in (gate.users, gate.groups, gate.barred)
        )
        self.checks = tuple(map(Check, gate.rules))

    def admits(self, user: str, groups: tuple[str, ...]) -> bool:
        if user.lower() in self.barred:
            return False
        if self.gate.users is None and self.gate.groups is None:
            return True
        return user.lower() in self.users or not self.groups.isdisjoint(map(str.lower, groups))


@lru_cache(maxsize=256)
def guard_of(gate: Gate) -> Guard:
    return Guard(gate)
