"""HTCondor's ClassAd expression language, safe to run on what a peer sends. See docs/expressions.md."""

from lidc_agent.classad.display import to_json, unparse
from lidc_agent.classad.expression import Ad, Expression, Value, as_rank, is_true, parse
from lidc_agent.classad.lexer import ExpressionError
from lidc_agent.classad.limits import MAX_LENGTH
from lidc_agent.classad.times import AbsTime, RelTime
from lidc_agent.classad.values import ERROR, UNDEFINED

__all__ = [
    "ERROR",
    "MAX_LENGTH",
    "UNDEFINED",
    "AbsTime",
    "Ad",
    "Expression",
    "ExpressionError",
    "RelTime",
    "Value",
    "as_rank",
    "is_true",
    "parse",
    "to_json",
    "unparse",
]
