"""A named constraint, and the sentence that says why it does not hold."""

from dataclasses import dataclass

from lidc_agent.classad import Ad, Expression, is_true, parse, unparse
from lidc_agent.errors import UsageError

_SHOWN_VALUES = 6


def expression(text: str, where: str = "") -> Expression:
    """Parse what a person wrote. An unknown function would only ever give `error`, so it is refused now."""
    try:
        parsed = parse(text)
        if parsed.unknown_functions:
            raise UsageError(f"there is no function {parsed.unknown_functions[0]}()")
    except UsageError as error:
        raise UsageError(f"{where}: {error}" if where else str(error)) from None
    return parsed


@dataclass(frozen=True)
class Rule:
    expr: Expression
    name: str = ""
    when: Expression | None = None
    message: str = ""

    def objection(self, my: Ad, target: Ad) -> str | None:
        """A rule is skipped only when `when` is plainly false: leaving an attribute out evades nothing."""
        if self.when and self.when.evaluate(my, target) in (False, 0):
            return None
        if is_true(self.expr.evaluate(my, target)):
            return None
        values = []
        for scope, name in list(dict.fromkeys(self.expr.references))[:_SHOWN_VALUES]:
            reference = f"{scope}.{name}" if scope else name
            if name.isidentifier() and name.isascii():
                values.append(f"{reference} is {unparse(parse(reference).evaluate(my, target))[:60]}")
        shown = f"{self.name!r} " if self.name else ""
        detail = self.message or f"{self.expr.text[:300]} does not hold"
        return f"{shown}says no: {detail[:500]}" + (f" ({', '.join(values)})" if values else "")
