"""The shell lines with which a pod keeps its program's stdout and stderr apart.

A pod's log mixes both streams, is meant for text, and loses lines when its node rotates it. So each stream also
goes through a `tee` into a file on the volume.
"""

from contextlib import suppress
from pathlib import Path

from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.local.records import LOG_CUT

# Where the pod sees `Workspace.streams`.
INSIDE = Path("/lidc-streams")
# Not every volume can hold a FIFO.
_FIFO = "/dev/shm/lidc"

# Comes before job.sh, in the same shell. job.sh leaves alone the processes that began before the program.
SPLIT = f"""\
lidc_tees=
if (PATH=$PATH:/usr/bin:/bin && command -v tee && mkfifo -m 600 {_FIFO}-stdout {_FIFO}-stderr) >/dev/null 2>&1; then
    for lidc_stream in stdout stderr; do
        (
            trap '' TERM
            PATH=$PATH:/usr/bin:/bin
            exec tee -a {INSIDE}/$lidc_stream <{_FIFO}-$lidc_stream 2>/dev/null 7>&-
        ) &
        lidc_tees="$lidc_tees $!"
    done
    exec >{_FIFO}-stdout 2>{_FIFO}-stderr
    (PATH=$PATH:/usr/bin:/bin && rm {_FIFO}-stdout {_FIFO}-stderr) 2>/dev/null
else
    (: >{INSIDE}/merged) 2>/dev/null
fi
"""

# For the shell's EXIT trap. It adds to the report of job.sh.
#
# containerd 1.6 drops the part of a pod's log that it has not read when the first process exits, which can be
# the last 128 KiB. The count of bytes includes those of the processes that we have waited for.
DRAIN = f"""\
exec >/dev/null 2>&1 8>&- 9>&-
lidc_cut=
for lidc_tee in $lidc_tees; do wait "$lidc_tee" || lidc_cut={LOG_CUT}; done
[ -z "$lidc_cut" ] || echo "$lidc_cut" >&7
while read -r lidc_counter lidc_bytes; do
    [ "$lidc_counter" = wchar: ] && [ "$lidc_bytes" -gt 8192 ] && {{ sleep 0.5 || sleep 1; }}
done </proc/self/io
"""


def mark_merged(workspace: Workspace) -> None:
    """For an attempt that has only a log. A rename needs no room on the volume."""
    with suppress(FileNotFoundError):
        (workspace.streams / "stdout").rename(workspace.streams / "merged")
