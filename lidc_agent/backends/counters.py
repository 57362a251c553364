"""Measures a Slurm job or a pod by the kernel's counters for its cgroup, which a shell can read as the job ends.

This needs neither Slurm's accounting nor a metrics server. The peak counts the files that the kernel caches for the
job, since the kernel keeps no peak without them.
"""

import re

from lidc_agent.backends.interface import Used
from lidc_agent.backends.local.records import CPU_TICKS

# /proc counts in these on every Linux.
_TICKS_PER_S = 100

# A shell function. Its arguments are the folders of the job's cgroup: one in version 2, and several in version 1.
PRINT_COUNTERS = """\
lidc_print_counters() {
    for lidc_folder; do
        for lidc_counter in memory.peak memory.max_usage_in_bytes cpuacct.usage cpu.stat; do
            read -r lidc_line <"$lidc_folder/$lidc_counter" && echo "$lidc_counter $lidc_line"
        done
    done 2>/dev/null
}
"""


def used(text: str) -> Used:
    """Read what that function printed, and the report of job.sh. A job may have written either.

    A job with steps has a count for each container.
    """
    found: dict[str, list[int]] = {}
    for name, number in re.findall(r"^(.+) ([0-9]{1,18})$", text, re.MULTILINE):
        found.setdefault(name, []).append(int(number))
    # Without a cgroup that counts CPU time, we have that of the processes which job.sh has waited for.
    per_s = {"cpu.stat usage_usec": 10**6, "cpuacct.usage": 10**9, CPU_TICKS: _TICKS_PER_S}
    return Used(
        max(found.get("memory.peak") or found.get("memory.max_usage_in_bytes", []), default=None),
        next((sum(found[name]) / unit for name, unit in per_s.items() if name in found), None),
    )
