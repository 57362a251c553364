"""Suggests the smallest change that would let a job match a cluster. Each suggestion is tested with the real match."""

import dataclasses
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from lidc_agent.classad import is_true, parse
from lidc_agent.classad.outline import clauses
from lidc_agent.matching.ads import Description, JobAd
from lidc_agent.matching.hours import format_minute, minutes_until_open
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.rules import Guard
from lidc_agent.protocol.resources import Resources
from lidc_agent.units import MIB, format_duration

# The order of priority for leaving a size as the user asked for it.
_LEAST = {"gpu": 0, "cpu": 1, "mem": 1, "disk": 0, "time": 60}
_NO_LIMIT_S = 3650 * 86400

_Amounts = dict[str, int]


def smallest_change(objection: Objection, send: Sequence[Guard]) -> str:
    """Describe the change, or return "" if only an admin can help."""
    job, seen, check = objection.job, objection.seen, objection.check
    if objection.cause in ("closed", "app", "code", "feature", "isolation", "user") or (
        check and check.rule.private
    ):
        return ""
    ways = []
    if change := _resized(job, seen, send) or _loosened(job, seen, send):
        ways.append(f"{change} would fit {seen.cluster}")
    if check and check.windows:
        minutes = minutes_until_open(check.windows, seen.minute)
        ways.append(
            f"its hours begin in {format_duration(60 * minutes)}, at {format_minute(seen.minute + minutes)}"
        )
    return "; ".join(ways)[:2000]


def _resized(job: JobAd, seen: Description, send: Sequence[Guard]) -> str:
    size = job.resources
    asked = {"gpu": size.gpu, "cpu": size.cpu, "mem": size.memory_mib, "disk": size.disk_mib}
    asked["time"] = job.runtime_s or _NO_LIMIT_S

    def matches(amounts: _Amounts) -> bool:
        if not (amounts["cpu"] and amounts["mem"]):
            return False
        resources = Resources(amounts["cpu"], amounts["mem"], amounts["disk"], amounts["gpu"])
        runtime_s = job.runtime_s if amounts["time"] == asked["time"] else amounts["time"]
        tried = dataclasses.replace(job, resources=resources, runtime_s=runtime_s)
        return not isinstance(match(tried, seen, send), Objection)

    def nearest(amounts: _Amounts, key: str) -> _Amounts:
        return amounts | {key: _towards(amounts[key], asked[key], lambda n: matches(amounts | {key: n}))}

    def kept(amounts: _Amounts) -> float:
        return min(
            (min(n, asked[key]) + 1) / (max(n, asked[key]) + 1)
            for key, n in amounts.items()
            if asked[key] != _NO_LIMIT_S
        )

    starts = [(key, min(least, asked[key])) for key, least in _LEAST.items()]
    # Some rules are for large jobs only.
    for largest in (nodes[0].size for nodes in seen.alternatives_for(job.app) if nodes):
        starts += [("cpu", largest.cpu), ("mem", largest.memory_mib), ("gpu", largest.gpu)]
    single = [nearest(asked | {key: n}, key) for key, n in starts if matches(asked | {key: n})]
    found = max(single, key=kept, default=dict(starts[: len(_LEAST)]))
    if not single:
        if not matches(found):
            return ""
        for key in _LEAST:
            found = nearest(found, key)
    changed = (key for key in _LEAST if found[key] != asked[key])
    return " and ".join(f"{key} {_typed(key, asked[key])} to {_typed(key, found[key])}" for key in changed)


def _towards(good: int, wish: int, matches: Callable[[int], bool]) -> int:
    if matches(wish):
        return wish
    while abs(wish - good) > 1:
        middle = (good + wish) // 2
        good, wish = (middle, wish) if matches(middle) else (good, middle)
    return good


def _typed(key: str, amount: int) -> str:
    """Format an amount without rounding, so that typing it gives the amount that was tested."""
    if key == "time":
        units = (("d", 86400, _NO_LIMIT_S), ("h", 3600, 24), ("m", 60, 60), ("s", 1, 60))
        parts = [f"{count}{unit}" for unit, each, most in units if (count := amount // each % most)]
        return "unlimited" if amount == _NO_LIMIT_S else "".join(parts)
    if key in ("mem", "disk"):
        unit, each = next(pair for pair in (("TiB", MIB), ("GiB", 1024), ("MiB", 1)) if not amount % pair[1])
        return f"{amount // each}{unit}" if amount else "0B"
    return str(amount)


def _loosened(job: JobAd, seen: Description, send: Sequence[Guard]) -> str:
    """Drops the clauses of --require that fail there, and resizes the job if that is needed too."""
    if not job.request.require:
        return ""
    free = dataclasses.replace(job, request=replace(job.request, require=""))
    node = match(free, seen, send)
    if isinstance(node, Objection):
        resized = _resized(free, seen, send)
        return resized and f"{resized}, without --require,"
    failing = [
        part for part in clauses(job.request.require) if not is_true(parse(part).evaluate(job.ad, node.ad))
    ]
    return f"dropping {' and '.join(failing)[:1000]} from --require"
