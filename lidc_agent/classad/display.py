"""Values written out: in ClassAd syntax for people, and as JSON for programs."""

import math
from collections.abc import Sequence

from lidc_agent.classad.expression import Ad, Attribute, Expression
from lidc_agent.classad.lexer import is_name
from lidc_agent.classad.times import AbsTime, RelTime
from lidc_agent.classad.values import Special, encode, escape


def unparse(value: Attribute) -> str:
    """Control characters in strings are escaped, so a peer's string cannot drive a terminal."""
    if isinstance(value, Special):
        return value.value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and not math.isfinite(value):
        return f'real("{value}")'
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, AbsTime):
        # A date's text has the zone only to the minute.
        return f"absTime({value.seconds}, {value.offset_s})" if value.offset_s % 60 else f'absTime("{value}")'
    if isinstance(value, RelTime):
        return f'relTime("{value}")' if value.seconds.is_integer() else f"relTime({value.seconds})"
    if isinstance(value, Ad):
        fields = (f"{name if is_name(name) else _quoted(name)} = {unparse(value[name])}" for name in value)
        return "[" + "; ".join(fields) + "]"
    if isinstance(value, Sequence):
        return "{" + ", ".join(map(unparse, value)) + "}"
    return str(value)


def _quoted(text: str) -> str:
    return (
        '"' + "".join(c if c.isprintable() and c not in '"\\' else escape(c, encode(c)) for c in text) + '"'
    )


def to_json(value: Attribute) -> dict[str, object]:
    """`{"type": ..., "value": ...}`. JSON has no infinity or NaN: they are "inf", "-inf" and "nan"."""
    if isinstance(value, Special):
        return {"type": value.value, "value": None}
    if isinstance(value, bool):
        return {"type": "bool", "value": value}
    if isinstance(value, int):
        return {"type": "int", "value": value}
    if isinstance(value, float):
        return {"type": "real", "value": value if math.isfinite(value) else str(value)}
    if isinstance(value, str):
        return {"type": "string", "value": value}
    if isinstance(value, AbsTime):
        return {"type": "abstime", "value": str(value)}
    if isinstance(value, RelTime):
        return {"type": "reltime", "value": value.seconds}
    if isinstance(value, Expression):
        return {"type": "expression", "value": value.text}
    if isinstance(value, Ad):
        return {"type": "classad", "value": {name: to_json(item) for name, item in value.items()}}
    return {"type": "list", "value": list(map(to_json, value))}
