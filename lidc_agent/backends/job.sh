# Runs a job's program on a Slurm node or in a pod, where a POSIX shell is all that we can count on.
#
#   sh job.sh MARK STDOUT FIFO IDLE_S HOLDING_S WORKING_S PROGRAM [ARGUMENT...]
#
# It does two things that the local backend's supervisor does in Python. If STDOUT names a file, the program
# writes to a pipe that is copied there (local/relay.py), made for a moment at the path FIFO. And it waits for
# the processes that the program leaves running (local/leftovers.py has the rules, and the three periods).
#
# MARK is empty in a sandbox or container. Elsewhere it is a unique text, put in the program's environment.
# It starts in the working folder, and reports on descriptor 7 (local/records.py has the words).
# Names begin with lidc_ until the program has run, so that none of its variables is changed.

set +eu
lidc_mark=$1 lidc_stdout=$2 lidc_fifo=$3 lidc_idle_s=$4 lidc_holding_s=$5 lidc_working_s=$6
shift 6

# Calls the function $1 for each process of the job that began after the program did. Its arguments are
# the fields of /proc/PID/stat from the state on.
lidc_for_each_process() {
    lidc_visit=$1 lidc_marked=
    if [ "$lidc_mark" ]; then
        lidc_marked=$(command -p grep -lsF -e "LIDC_MARK=$lidc_mark" -e "/job_$SLURM_JOB_ID/step_batch" \
            /proc/[0-9]*/environ /proc/[0-9]*/cgroup)
    fi
    for lidc_proc in /proc/[0-9]*; do
        [ -O "$lidc_proc" ] && read -r lidc_stat <"$lidc_proc/stat" || continue
        lidc_pid=${lidc_proc#/proc/}
        set -- ${lidc_stat##*") "}
        # A process with no parent is the container's first, or comes from `kubectl exec`.
        [ $# -ge 20 ] && [ "$2" != 0 ] || continue
        case $lidc_earlier in *" $lidc_pid@${20} "*) continue ;; esac
        case $lidc_marked in
        *"$lidc_proc/"*) ;;
        *) [ "$3" = "$lidc_group" ] || { [ -z "$lidc_mark" ] && [ "$lidc_proc/ns/mnt" -ef /proc/self/ns/mnt ]; } ||
            continue ;;
        esac
        "$lidc_visit" "$@"
    done
}

lidc_note_earlier() {
    lidc_earlier="$lidc_earlier $lidc_pid@${20} "
}

lidc_read_clock() {
    read -r lidc_now lidc_rest </proc/uptime
    lidc_now=${lidc_now%.*}
}

# Notes a timed sleep of the program named $1. $2 tells it from other sleeps, and $3 is its seconds, or 0 if unknown.
note_sleep() {
    since=$lidc_now
    case $was_asleep in *" $2="*)
        since=${was_asleep#*" $2="}
        since=${since%% *}
        ;;
    esac
    asleep="$asleep $2=$since"
    length_s=$((lidc_now - since > $3 ? lidc_now - since : $3))
    if [ "$length_s" -gt 60 ]; then
        long_sleeper=$1
    elif [ "$length_s" -gt "$sleep_s" ]; then
        sleep_s=$length_s
    fi
}

note_sleep_command() {
    argument=
    read -r argument <"/proc/$1/cmdline"
    argument=${argument##*sleep}
    number=${argument%[smhd]}
    number=${number%.*}
    case $number in
    inf*) return ;;
    "" | 0* | *[!0-9]* | ?????????????*) number=0 ;;
    esac
    case $argument in *m) unit_s=60 ;; *h) unit_s=3600 ;; *d) unit_s=86400 ;; *) unit_s=1 ;; esac
    note_sleep sleep "$1" $((number * unit_s))
}

note_sleeping_threads() {
    for thread in "$lidc_proc"/task/*; do
        kernel_function= descriptors=
        read -r kernel_function <"$thread/wchan"
        case $kernel_function in
        *nanosleep*) ;;
        do_select* | poll_schedule_timeout*)
            read -r rest descriptors rest rest rest timeout rest <"$thread/syscall"
            [ "$descriptors" = 0x0 ] && [ "$timeout" != 0x0 ] || continue
            ;;
        *) continue ;;
        esac
        while read -r counter switches; do
            [ "$counter" != voluntary_ctxt_switches: ] || note_sleep "$program" "${thread##*/}+$switches" 0
        done <"$thread/status"
    done
}

note_process() {
    # A zombie with one thread has ended. With more, only its first thread has.
    [ "$1" = Z ] && [ "${18}" -le 1 ] && return
    pids="$pids $lidc_pid "
    program=${lidc_stat#*"("}
    program=${program%")"*}
    if [ "$program" = sleep ]; then
        sleeps="$sleeps $lidc_pid:$2"
        return
    fi
    name=${name:-$program}
    ticks=$((ticks + ${12} + ${13} + ${14} + ${15}))
    case $1 in R | D) runnable=1 ;; esac
    note_sleeping_threads
    [ "$writer" ] && return
    while read -r mode file; do
        case "$mode $file" in
        l?w*" -> $stdout_link") writer=$program ;;
        *" (deleted)") ;;
        l?w*" -> $work/"*) writer=$program ;;
        esac
    done <<END
$(ls -ln "$lidc_proc/fd")
END
}

look() {
    pids= sleeps= name= writer= runnable= ticks=0
    was_asleep=$asleep asleep= long_sleeper=
    lidc_read_clock
    lidc_for_each_process note_process
    for sleeper in $sleeps; do
        case $pids in
        *" ${sleeper#*:} "*) note_sleep_command "${sleeper%:*}" ;;
        *) kill -KILL "${sleeper%:*}" ;;
        esac
    done
}

# Sets `verdict` if it stops waiting while some are left.
wait_for_leftovers() {
    lidc_read_clock
    ran_s=$((lidc_now - lidc_began))
    deadline=$((lidc_now + (ran_s > lidc_working_s ? ran_s : lidc_working_s)))
    [ "$status" = 0 ] || deadline=$((lidc_now + 2))
    worked_at=$lidc_now sleep_s=0 asleep= looks=0 last_ticks=0 last_runnable= last_folder=
    while [ -z "$lidc_stopped" ]; do
        look
        # One look can miss a process that forks and exits meanwhile.
        [ "$pids" ] || look
        [ "$pids" ] || return
        folder=$(ls -lRAn "$work")
        # Looks are a second apart, so ten ticks are a tenth of a CPU.
        if [ $((ticks - last_ticks)) -gt 10 ] || [ "$runnable$last_runnable" = 11 ] ||
            [ "$folder" != "$last_folder" ]; then
            worked_at=$lidc_now
        fi
        last_ticks=$ticks last_runnable=$runnable last_folder=$folder
        quiet_s=$((lidc_now - worked_at - sleep_s))
        if [ "$lidc_now" -ge "$deadline" ] || { [ "$writer" ] && [ "$quiet_s" -gt "$lidc_holding_s" ]; }; then
            verdict="unfinished ${writer:-$name}"
            return
        elif [ -z "$writer" ] && [ "$quiet_s" -gt "$lidc_idle_s" ]; then
            verdict="idle $name"
            [ -z "$long_sleeper" ] || verdict="unfinished $long_sleeper"
            return
        fi
        # Most helpers end within moments. Not every `sleep` takes a fraction.
        looks=$((looks + 1))
        { [ "$looks" -le 5 ] && sleep 0.05; } || sleep 1
    done
}

end_leftovers() {
    for signal in TERM KILL KILL; do
        [ "$pids" ] || return
        # A shell that outlives its child even briefly runs its next command. So all are frozen until all are signalled.
        kill -STOP $pids
        kill -"$signal" $pids
        kill -CONT $pids
        sleep 1
        look
    done
}

report_cpu_time() {
    read -r lidc_stat </proc/self/stat || return
    set -- ${lidc_stat##*") "}
    echo "cpu-ticks $((${14} + ${15}))" >&7
}

# From here on only the program and the relay write to the log.
exec 8>&2 2>/dev/null
lidc_relay= lidc_earlier= lidc_stopped=
if [ "$lidc_stdout" ]; then
    if ! (PATH=$PATH:/usr/bin:/bin && mkfifo -m 600 "$lidc_fifo") 2>&8; then
        echo "unsaved no pipe could be made for it" >&7
        exit 1
    fi
    (trap '' TERM && PATH=$PATH:/usr/bin:/bin && exec cat <"$lidc_fifo" >"$lidc_stdout" 2>&8) &
    lidc_relay=$!
    exec 9>"$lidc_fifo"
    (PATH=$PATH:/usr/bin:/bin && rm "$lidc_fifo")
else
    exec 9>&1
fi
# Processes that the cluster stops have not finished, whatever their exit status.
trap 'lidc_stopped=1' TERM
lidc_note_group() {
    read -r lidc_stat </proc/self/stat
    set -- ${lidc_stat##*") "}
    lidc_group=$3
}
lidc_note_group
lidc_for_each_process lidc_note_earlier
lidc_read_clock
lidc_began=$lidc_now

(
    [ -z "$lidc_mark" ] || export LIDC_MARK="$lidc_mark"
    # Only a failed `exec` gets to report. The braces keep descriptor 7 for that, and from the program.
    lidc_start='{ exec "$@"; } >&9 2>&8 7>&- 8>&- 9>&-'
    if [ "$BASH_VERSION" ]; then
        # bash goes on after a failed `exec` only if it is not a subshell.
        exec "$BASH" -c "shopt -s execfail; $lidc_start; echo no-program >&7; exit 127" lidc-job "$@"
    fi
    trap 'echo no-program >&7' EXIT
    eval "$lidc_start"
)
status=$?

PATH=$PATH:/usr/bin:/bin
work=$(pwd -P) verdict= pids= stdout_link=none
if [ "$lidc_relay" ]; then
    stdout_link=$(ls -ln /proc/self/fd/9)
    stdout_link=${stdout_link#*" -> "}
fi
wait_for_leftovers
end_leftovers
exec 9>&-
report_cpu_time
[ -z "$lidc_stopped" ] || exit 143
if [ "$lidc_relay" ] && ! wait "$lidc_relay"; then
    verdict="unsaved its log may say why"
elif [ "$status" != 0 ]; then
    exit "$status"
fi
[ -z "$verdict" ] || printf '%s\n' "$verdict" >&7
case $verdict in unfinished* | unsaved*) exit 1 ;; esac
