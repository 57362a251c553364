"""Says when a finished batch asked for far more than its jobs used. Smaller jobs start sooner, and use less quota.

The advice goes by the job that used the most, and leaves a margin. If one job's use is unknown, there is none.
"""

import math
from typing import NamedTuple

from lidc_agent.home.job import JobRecord
from lidc_agent.units import MIB, format_duration, format_size

MARGIN = 1.5
# Run times vary between clusters, and a job that reaches its limit loses all its work.
TIME_MARGIN = 3
LEAST_MEMORY_MIB, LEAST_TIME_S = 256, 600
# Smaller savings are not worth a hint.
WORTH_MIB, WORTH_S = 1024, 3600


class Use(NamedTuple):
    """What a job asked for, and what it used. For a batch, the least that any asked for and the most that any used."""

    memory_mib: int
    cpu: int
    runtime_s: int
    peak_mib: float
    busy_cpus: float
    ran_s: float


def use_of(job: JobRecord) -> Use | None:
    """None unless it ran to an end of its own. What was not measured counts as used in full."""
    if not (job.state in ("Completed", "Failed") and job.attempt):
        return None
    size = job.attempt.size
    memory_mib, cpu = size.resources.memory_mib, size.resources.cpu
    ran_s = job.ended_at - job.started_at if job.ended_at and job.started_at else 0.0
    # A job that failed may have stopped before it reached its peak, so it can only count against the advice.
    peak_mib: float = memory_mib
    if job.peak_memory_bytes is not None and not job.out_of_memory:
        peak_mib = job.peak_memory_bytes / MIB
    busy_cpus = job.cpu_seconds / ran_s if job.cpu_seconds is not None and ran_s else cpu
    return Use(memory_mib, cpu, job.request.runtime_s or 0, peak_mib, busy_cpus, ran_s)


def advice(use: Use) -> str:
    facts, options = [], []
    memory_mib = 2 ** math.ceil(math.log2(max(MARGIN * use.peak_mib, LEAST_MEMORY_MIB)))
    if 2 * memory_mib <= use.memory_mib and use.memory_mib - memory_mib >= WORTH_MIB:
        facts.append(
            f"{format_size(round(use.peak_mib * MIB))} of {format_size(use.memory_mib * MIB)} of memory"
        )
        options.append(f"--mem {format_size(memory_mib * MIB)}")
    cpu = max(1, round(MARGIN * use.busy_cpus))
    if 4 * cpu <= use.cpu:
        facts.append(f"{use.busy_cpus:.1f} of {use.cpu} CPUs on average")
        options.append(f"--cpu {cpu}")
    runtime_s = LEAST_TIME_S * max(1, math.ceil(TIME_MARGIN * use.ran_s / LEAST_TIME_S))
    if 4 * runtime_s <= use.runtime_s and use.runtime_s - runtime_s >= WORTH_S:
        facts.append(f"{format_duration(use.ran_s)} of {format_duration(use.runtime_s)}")
        options.append(f"--time {format_duration(runtime_s)}")
    if not facts:
        return ""
    return f"its jobs used at most {', '.join(facts)}; with {' '.join(options)}, such jobs may start sooner"
