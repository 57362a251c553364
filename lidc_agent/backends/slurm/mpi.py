"""Lets `mpirun` in a job's sandbox start processes in sandboxes on the job's other nodes.

The job's command runs once, on its first node, as under sbatch. `srun` would need Slurm's credentials inside the
sandbox, and with those a job could submit anything as the agent. So the batch script calls `srun` itself, before the
command starts. On each other node, that starts a small shell in a sandbox like the first. `mpirun` is given a
launcher in place of ssh, which sends its command through a FIFO to that shell.
"""

from dataclasses import replace
from pathlib import Path

from lidc_agent.backends import environment
from lidc_agent.backends.interface import Task, Workspace
from lidc_agent.backends.local.records import UNSAVED

# The batch script's part. It is run before the job's command, and leaves with status 1 if a node is unfit.
START_NODES = """\
# Slurm would kill a step that outlives the script, and then keep its node for seconds while it looks for the srun.
end_nodes() {
    for commands in "${fifos[@]}"; do printf '\\nlidc-end\\n' >&$commands & done
    await "${steps[@]}"
}
# Each node has its own cache of what its ranks wrote. Like `lidc_flush_results`, this prints the cause of a failure.
flush_nodes() {
    local said list=${others//$'\\n'/,}
    # Before Slurm 22.05, a step waits for the memory and GPUs that another holds.
    end_nodes
    said=$(srun --quiet --overlap --mpi=none --nodes=${#steps[@]} --ntasks=${#steps[@]} --nodelist="$list" \\
        --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" /bin/bash job.sh flush </dev/null) && return
    grep -m 1 "^$unsaved " <<<"$said" || echo "$unsaved one of its other nodes did not confirm the flush"
    return 1
}
mkdir tmp/.nodes
printf '%s slots=%s\\n' "$HOSTNAME" "$slots" >tmp/.nodes/hostfile
exec 4>>tmp/.nodes/replies
others=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME")
for node in $others; do
    printf '%s slots=%s\\n' "${node%%.*}" "$slots" >>tmp/.nodes/hostfile
    mkfifo "tmp/.nodes/to-${node%%.*}"
    # Opened here, before the job can put anything else at these paths. We keep it open so that it never ends.
    exec {commands}<>"tmp/.nodes/to-${node%%.*}"
    { srun --quiet --unbuffered --overlap --mpi=none --nodes=1 --ntasks=1 --nodelist="$node" --export=ALL \\
        --cpus-per-task="$SLURM_CPUS_PER_TASK" /bin/bash job.sh "$chosen" <&$commands; echo lidc-gone; } |
        while IFS= read -r line; do
            case $line in
            *lidc-reply\\ *) echo "${line##*lidc-reply }" >&4 && : >launched ;;
            lidc-ready | lidc-unfit | lidc-gone) [ -e "$node.state" ] || echo "$line" >"$node.state" ;;
            *) printf '%s\\n' "$line" >>log; printf '%s\\n' "$line" >>streams/stderr ;;
            esac
        done &
    fifos+=("$commands") steps+=($!)
done
exec 4>&-
for node in $others; do
    until [ -s "$node.state" ]; do sleep 0.1; done
    case $(<"$node.state") in
    lidc-unfit) finish "unfit $node" 1 ;;
    lidc-gone) finish "unstarted $node" 1 ;;
    esac
done
"""
# What runs in the sandbox on each other node. A line is a number and a command.
_SERVE = """\
echo lidc-ready
while read -r number command && [ "$number" != lidc-end ]; do
    [ "$number" ] || continue
    { sh -c "$command" </dev/null 2>&1; echo "lidc-reply $number $?"; } &
done
"""
# Like `ssh NODE COMMAND`, but the command's output goes to the job's log.
_LAUNCHER = """\
#!/bin/sh
folder=${LIDC_HOSTFILE%/*}
while case $1 in -*) true ;; *) false ;; esac; do shift; done
node=${1%%.*} number=$$.$(date +%s)
shift
[ -p "$folder/to-$node" ] || { echo "lidc: $node is not one of this job's other nodes" >&2; exit 255; }
printf '%s %s\\n' "$number" "$*" >"$folder/to-$node"
until reply=$(grep "^$number " "$folder/replies"); do sleep 0.2; done
exit "${reply#* }"
"""
_LAUNCHER_NAME, _SERVE_NAME = ".launcher", ".serve.sh"


def install(task: Task) -> None:
    """The job's scripts go among the inputs, which it cannot change."""
    workspace = task.workspace
    (workspace.inputs / _SERVE_NAME).write_text(_SERVE)
    (workspace.inputs / _LAUNCHER_NAME).write_text(_LAUNCHER)
    (workspace.inputs / _LAUNCHER_NAME).chmod(0o755)
    # Not SLURM_CPUS_PER_TASK, which Slurm raises to meet MaxMemPerCPU.
    (workspace.root / "nodes.sh").write_text(f"slots={task.resources.cpu} unsaved={UNSAVED}\n{START_NODES}")
    (workspace.root / "progress.nodes").write_text("\n")


def on_first_node(task: Task, seen: Workspace) -> Task:
    """The task with the nodes' network, and with the variables that point Open MPI at our launcher.

    `seen` is the workspace as the job sees it.
    """
    launcher, hostfile = str(seen.inputs / _LAUNCHER_NAME), str(seen.tmp / ".nodes/hostfile")
    variables = {
        # mpirun starts a rank for each CPU.
        **dict.fromkeys(environment.THREAD_COUNTS, "1"),
        "LIDC_NODES": str(task.nodes),
        "LIDC_HOSTFILE": hostfile,
        # Open MPI 4, and then 5.
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_plm_rsh_agent": launcher,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_plm_ssh_agent": launcher,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        **{f"{tool}_MCA_{part}": "^slurm" for tool in ("OMPI", "PRTE") for part in ("plm", "ras", "ess")},
    }
    site = replace(task.app.site, env={**variables, **task.app.site.env})
    return replace(task, app=replace(task.app, network=True, site=site))


def on_other_nodes(first: Task, seen: Workspace) -> Task:
    return replace(
        first, app=replace(first.app, command=("/bin/sh", str(seen.inputs / _SERVE_NAME)), stdout=None)
    )


def has_launched(root: Path) -> bool:
    return (root / "launched").exists()
