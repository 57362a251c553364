"""The start record and the exit record that a pod leaves on the volume.

Kubernetes may delete a finished Job or its pod while the agent is down, and a node that is out of touch cannot say
that a pod has ended. The exit record still tells how the program ended.

Kubernetes may also run a Job's program twice, for example when the Job is suspended and resumed. So a pod starts the
program only if it is the one to create the start record. By creating that first, the agent stops any pod from starting.

The job can write to these files, so they are read with care. They block, so run them in a thread.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lidc_agent.backends import counters, endings
from lidc_agent.backends.containers import INSIDE as JOB
from lidc_agent.backends.flushing import FLUSH_RESULTS
from lidc_agent.backends.interface import Exit, Used, Workspace
from lidc_agent.backends.kubernetes import streams
from lidc_agent.backends.local.records import CPU_TICKS, LOG_CUT, sync

# Where the pod sees them.
INSIDE = Path("/lidc")
_START, _EXIT, _COUNTERS = "start", "exit", "counters"
# Says that the image has `sync`. It is written before the flush, so that it reaches the disk with the results.
_CAN_FLUSH = "can-flush"
_BY_THE_AGENT = b"forbidden"
_LONGEST_BYTES = 4096
_SYNC = f"PATH=$PATH:/usr/bin:/bin sync {INSIDE}"

# Shell commands. The first fails if the start record exists, and creating it is atomic even on NFS.
RECORD_START = f"(set -C; echo started >{INSIDE / _START} && {{ {_SYNC} || :; }}) 2>/dev/null"
HAS_START = f"[ -e {INSIDE / _START} ]"


def exit_trap(report: str, is_last: bool = True) -> str:
    """The shell's EXIT trap for job.sh, whose report is in that file. A program that was stopped leaves no record.

    A step before the last leaves a record only if it fails.
    """
    return f"""\
lidc_status=$? lidc_report=
{streams.DRAIN}{counters.PRINT_COUNTERS}{FLUSH_RESULTS}\
lidc_print_counters /sys/fs/cgroup /sys/fs/cgroup/memory /sys/fs/cgroup/cpuacct >>{INSIDE / _COUNTERS}
if [ -z "$lidc_stopped" ]{"" if is_last else ' && [ "$lidc_status" != 0 ]'}; then
    if [ "$lidc_status" = 0 ]; then
        (PATH=$PATH:/usr/bin:/bin && command -v sync >/dev/null && : >{INSIDE / _CAN_FLUSH})
        lidc_flush_results {JOB.work} {streams.INSIDE}/stdout >&7 || lidc_status=1
    fi
    while read -r lidc_line; do
        case $lidc_line in {CPU_TICKS}* | {LOG_CUT}) ;; *) lidc_report=$lidc_line ;; esac
    done <{report}
    echo "$lidc_status $lidc_report${{lidc_cut:+;$lidc_cut}}" >{INSIDE / _EXIT}
fi
exit "$lidc_status"
"""


def folder(workspace: Workspace) -> Path:
    return workspace.root / "records"


def has_started(workspace: Workspace) -> bool:
    start = _read(folder(workspace) / _START)
    return start is not None and start[0] != _BY_THE_AGENT


def forbid_start(workspace: Workspace) -> bool:
    """Whether the program never started, and now never will. Only for a pod that keeps records."""
    path = folder(workspace) / _START
    with suppress(OSError):
        with path.open("xb") as file:
            file.write(_BY_THE_AGENT)
        sync(str(path.parent))
    return is_forbidden(workspace)


def is_forbidden(workspace: Workspace) -> bool:
    start = _read(folder(workspace) / _START)
    return start is not None and start[0] == _BY_THE_AGENT


def ending(workspace: Workspace, program: str) -> Exit | None:
    """None unless the program ran to its own end."""
    start, end = _read(folder(workspace) / _START), _read(folder(workspace) / _EXIT)
    if not (start and end):
        return None
    (_, started_at), (text, ended_at) = start, end
    whole = re.fullmatch(rf"([0-9]{{1,3}}) (.*?)(?:;({LOG_CUT}))?\n", text.decode(errors="replace"))
    if whole is None:
        return None
    return replace(
        endings.exited(program, int(whole[1]), f"{whole[2]}\n{whole[3] or ''}"),
        ran_s=max(0.0, ended_at - started_at),
        ended_at=ended_at,
    )


def has_flushed(workspace: Workspace) -> bool:
    """Whether a pod that succeeded has flushed its results by itself."""
    return _read(folder(workspace) / _CAN_FLUSH) is not None


def used(workspace: Workspace) -> Used:
    text, _ = _read(folder(workspace) / _COUNTERS) or (b"", 0)
    return counters.used(text.decode(errors="replace"))


def _read(path: Path) -> tuple[bytes, float] | None:
    """A record's content, and when it was written. The job may have put a link or a FIFO in its place."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return os.read(descriptor, _LONGEST_BYTES), os.fstat(descriptor).st_mtime
        finally:
            os.close(descriptor)
    return None
