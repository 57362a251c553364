"""The batch script. It is the same for every job, and reads its commands from the files that `batch` writes."""

from lidc_agent.backends import counters
from lidc_agent.backends.flushing import FLUSH_RESULTS

_BODY = """\
load() {
    command=()
    while IFS= read -r -d '' word; do command+=("$word"); done <"$1"
}
# Into the block that the agent reserved, since the disk may be full by now. The job cannot write to `exit`.
finish() {
    echo "$1" 1<>exit.new && mv exit.new exit
    [ "$(type -t end_nodes)" != function ] || end_nodes
    exit "$2"
}
# Waits for these processes, but only for some seconds.
await() {
    for ((tries = 0; tries < 500; tries++)); do
        while [ "$1" ] && ! kill -0 "$1" 2>/dev/null; do shift; done
        [ "$1" ] && sleep 0.01 || break
    done
}
works() {
    load "$1.trial" && "${command[@]}" </dev/null
}
link_alias() {
    if read -r alias <alias; then
        ln -sn "$PWD" "$alias" && linked=$alias
    fi
}
# A cgroup is the job's own only if Slurm has made one for the script's step inside it.
note_counters() {
    local number controllers path folders=()
    while IFS=: read -r number controllers path; do
        [[ $path != */step_batch* ]] || folders+=("/sys/fs/cgroup/$controllers${path%%/step_batch*}")
    done </proc/self/cgroup
    lidc_print_counters "${folders[@]}" >counters
}
add_ticks() {
    local stat child
    read -r stat <"/proc/$1/stat" || return
    set -- "$1" ${stat##*") "}
    ticks=$((ticks + ${13} + ${14} + ${15} + ${16}))
    for child in $(cat "/proc/$1/task/"*/children); do add_ticks "$child"; done
}
# This also runs when Slurm stops the job. The program is then still there, and job.sh has not reported its CPU time.
clean_up() {
    [ -z "$has_run" ] || note_counters
    if [ "$has_run" ] && [ -z "$status" ] && [ -e "/proc/$$/task/$$/children" ]; then
        ticks=0
        add_ticks $$
        echo "cpu-ticks $ticks" >>counters
    fi
    [ -z "$linked" ] || rm -f "$linked"
}
linked= has_run= status=
trap 'clean_up 2>/dev/null' EXIT
# With an argument, this is one of the other nodes of an MPI job.
if [ "$1" = flush ]; then
    lidc_flush_results work streams/stdout
    exit
fi
if [ "$1" ]; then
    works "$1" || { echo lidc-unfit; exit 1; }
    link_alias
    load "$1.serve"
    HOME=$PWD/tmp "${command[@]}" 2>&1 7>/dev/null
    exit
fi
[ -e command ] && ln -s job claim || exit
sync . 2>/dev/null
# Use the first mechanism that works on this node.
chosen=
for mechanism in $(<command); do
    works "$mechanism" && chosen=$mechanism && break
done
[ "$chosen" ] || finish "unfit $SLURMD_NODENAME" 1
link_alias
[ ! -e nodes.sh ] || . ./nodes.sh
load "$chosen.command"
has_run=1
# Through pipes, or a program that opens /dev/stdout by name would empty the log.
# If the log cannot be written, the rest is dropped and the program goes on.
relay() {
    trap '' TERM
    tee -a "streams/$1" >>log 2>/dev/null || { echo log-cut >>report; exec cat >/dev/null; }
}
exec 3> >(relay stdout)
stdout_relay=$!
exec 4> >(exec 3>&-; relay stderr)
stderr_relay=$!
HOME=$PWD/tmp "${command[@]}" >&3 2>&4 3>&- 4>&- 7>>report </dev/null
status=$?
exec 3>&- 4>&-
# A daemon from a setup line may keep a pipe open for ever.
await $stdout_relay $stderr_relay
[ $status != 0 ] || lidc_flush_results work streams/stdout >>report || status=1
[ $status != 0 ] || [ ! -e nodes.sh ] || flush_nodes >>report || status=1
finish $status $status
"""
SCRIPT = f"#!/bin/bash\n{counters.PRINT_COUNTERS}{FLUSH_RESULTS}{_BODY}"
