"""Tells a rule that only keeps a job waiting for certain hours from one that will never let it through."""

from collections.abc import Sequence

from lidc_agent.classad import AbsTime
from lidc_agent.matching.ads import Description, JobAd
from lidc_agent.matching.hours import WEEK
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.rules import Check, Guard

CLOCK_FUNCTIONS = frozenset({"time", "currenttime", "daytime", "abstime", "formattime", "eval"})
_CLOCK_ATTRIBUTES = frozenset({"localhour", "localweekday", "currenttime"})


def opens_within_a_week(job: JobAd, objection: Objection, send: Sequence[Guard]) -> bool:
    """Whether the job would match when one of the objecting rule's windows opens, or at the start of some hour."""
    check, seen = objection.check, objection.seen
    if check is None or not reads_the_clock(check):
        return False
    openings = [(opens - seen.minute) % WEEK for opens, _ in check.windows]
    for minutes in (*openings, *range(-seen.minute % 60, WEEK, 60)):
        then = AbsTime(seen.time.seconds + 60 * minutes, seen.time.offset_s)
        later = Description(seen.cluster, seen.terms, (), then, seen.rtt_ms, seen.group, seen.features)
        if not isinstance(match(job, later, send), Objection):
            return True
    return False


def reads_the_clock(check: Check) -> bool:
    return bool(check.windows) or any(
        expression.functions & CLOCK_FUNCTIONS
        or any(name.lower() in _CLOCK_ATTRIBUTES for _, name in expression.references)
        for expression in (check.expr, check.when)
        if expression is not None
    )
