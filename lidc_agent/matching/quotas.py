"""Whether an amount is within a quota."""

import math
from collections.abc import Iterator

from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.protocol.terms import DEFAULT_PERIOD_S, Quota
from lidc_agent.units import MIB, format_duration, format_size

NO_QUOTA = Quota()


def period_s(quota: Quota) -> int:
    return quota.period_s or DEFAULT_PERIOD_S


def exceeded(quota: Quota, held: Resources, jobs: int, cpu_s: float) -> str | None:
    """Describe the first limit of the quota that these amounts exceed, if any."""
    return next(_passed(quota, held, jobs, cpu_s), None)


def bounds(quota: Quota) -> list[str]:
    stored = [] if quota.storage_mib is None else [f"{format_size(quota.storage_mib * MIB)} of storage"]
    return [*_passed(quota, UNLIMITED * 2**10, 2**60, math.inf), *stored]


def _passed(quota: Quota, held: Resources, jobs: int, cpu_s: float) -> Iterator[str]:
    for most, amount, word in (
        (quota.cpu, held.cpu, "CPU"),
        (quota.gpu, held.gpu, "GPU"),
        (quota.jobs, jobs, "job"),
    ):
        if most is not None and amount > most:
            yield f"{most} {word}{'' if most == 1 else 's'}"
    if quota.memory_mib is not None and held.memory_mib > quota.memory_mib:
        yield f"{format_size(quota.memory_mib * MIB)} of memory"
    if quota.cpu_s is not None and cpu_s > quota.cpu_s:
        yield f"{quota.cpu_s / 3600:g} CPU-hours in {format_duration(period_s(quota))}"
