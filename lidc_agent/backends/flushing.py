"""Has a Slurm job or a pod flush its results, since a node that loses power could leave a success without them."""

from lidc_agent.backends.local.records import UNSAVED

# A shell function. Its arguments are the working folder and the file of the standard output. If they did not reach
# the disk, it prints one line for the job's report, and fails.
#
# One flush of the whole file system is much faster than one for each file. But its error may be about another
# job's file, so after an error each of this job's files is flushed by itself. It is no failure if a file does not
# support that, or if the image lacks `sync` or `find`.
FLUSH_RESULTS = f"""\
lidc_flush_results() {{
    lidc_cause=$(
        export LC_ALL=C PATH="$PATH:/usr/bin:/bin"
        sync -f "$1" 2>/dev/null || find "$@" -type f -exec sync {{}} + 2>&1 | while read -r line; do
            case $line in
            *'Invalid argument' | *'not supported' | *'not implemented' | *'Permission denied') ;;
            *'No such file or directory' | *'not found' | *'ignoring all arguments') ;;
            *) printf '%s' "${{line##*: }}" && break ;;
            esac
        done
    ) || lidc_cause='the job was stopped meanwhile'
    [ -z "$lidc_cause" ] || {{ printf '{UNSAVED} %s\\n' "$lidc_cause"; return 1; }}
}}
"""
