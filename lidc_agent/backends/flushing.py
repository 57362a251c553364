"""Has a Slurm job or a pod flush its results, since a node that loses power could leave a success without them."""

from lidc_agent.backends.local.records import UNSAVED

# A shell function. Its arguments are the working folder and the file of the standard output. If they did not reach
# the disk, it prints one line for the job's report, and fails.
#
# One flush of the whole file system is much faster than one for each file. But its error may be about another job's
# file, and BusyBox and Linux before 5.8 report none. In those cases each file is flushed again, for its own error.
# Without `find`, any error of the file system counts. It is no failure if a file does not support a flush, or if
# `sync` is missing or too old to take arguments.
FLUSH_RESULTS = f"""\
lidc_flush_results() {{
    lidc_cause=$(
        export LC_ALL=C PATH="$PATH:/usr/bin:/bin"
        if command -v find >/dev/null; then
            sync -f "$1" 2>/dev/null && case $(uname -r; sync --version) in
            [1-4].* | 5.[0-7].*) ;;
            *GNU*) exit ;;
            esac 2>/dev/null
            find "$@" -type f -exec sync {{}} +
        else
            sync "$@"
            sync -f "$1"
        fi 2>&1 | while read -r line; do
            case $line in
            *'Invalid argument' | *[Nn]'ot supported' | *'not implemented' | *'Permission denied' | *'too long') ;;
            *'No such file or directory' | *'not found' | *'ignoring all arguments' | *'invalid option'*) ;;
            sync:*) printf '%s' "${{line##*: }}" && break ;;
            esac
        done
    ) || lidc_cause='the job was stopped meanwhile'
    [ -z "$lidc_cause" ] || {{ printf '{UNSAVED} %s\\n' "$lidc_cause"; return 1; }}
}}
"""
