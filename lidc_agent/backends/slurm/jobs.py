"""Asks Slurm about our own jobs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from lidc_agent.backends.slurm import commands

JOB_PREFIX = "lidc-"
_FINAL = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"),
)


@dataclass(frozen=True)
class Listed:
    """One of our jobs, as squeue or sacct shows it."""

    id: str
    state: str
    # While the job waits, this lists every partition that it was submitted to, with commas.
    partition: str
    reason: str = ""
    # Without the time for which it was suspended.
    used_s: int = field(default=0, compare=False)
    limit_s: int | None = field(default=None, compare=False)
    # Until it has ended, this is when its limit will end it.
    ends_at: int | None = field(default=None, compare=False)

    @property
    def final(self) -> bool:
        return self.state in _FINAL


async def ours() -> dict[str, Listed]:
    """Our jobs, by workspace name. Slurm goes on listing an ended job for some minutes."""
    out = await commands.run(
        *("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=all"),
        "--format=%j|%i|%T|%P|%M|%l|%e|%r",
    )
    return _read(out)


async def accounted(ids: Sequence[str]) -> dict[str, Listed]:
    """Like `ours`, from the accounting database, for jobs that squeue no longer lists."""
    out = await commands.run(
        *("sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={','.join(ids)}"),
        "--format=JobName,JobID,State,Partition,Elapsed,Timelimit,End,Reason",
    )
    return _read(out)


def _read(out: str) -> dict[str, Listed]:
    jobs: dict[str, Listed] = {}
    for fields in (line.split("|", 7) for line in out.splitlines()):
        if len(fields) == 8 and fields[0].startswith(JOB_PREFIX):
            name, job_id, state, partition, used, limit, end, reason = fields
            times = commands.seconds(used) or 0, commands.seconds(limit), commands.number(end)
            name = name.removeprefix(JOB_PREFIX)
            if name not in jobs or jobs[name].final:
                # sacct writes "CANCELLED by 1000".
                jobs[name] = Listed(job_id, state.partition(" ")[0], partition, reason, *times)
    return jobs
