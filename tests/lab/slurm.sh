# Process 1 of a one-node Slurm, whose files are in $D.
[ $$ = 1 ]
. "$(dirname "$0")/cgroups.sh"
hostname node
ip address replace 127.0.0.2/8 dev lo  # Without a second address, Slurm resolves nothing.
mkdir -p "$D/state" "$D/spool"
mungekey --create --keyfile "$D/munge.key"
munged --force --key-file "$D/munge.key" --socket "$D/munge.sock" --pid-file "$D/munge.pid" \
  --log-file "$D/munge.log" --seed-file "$D/munge.seed"
printf 'CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n' >"$D/cgroup.conf"
cat >"$D/slurm.conf" <<END
ClusterName=lab
SlurmctldHost=node(127.0.0.1)
AuthInfo=socket=$D/munge.sock
SlurmUser=root
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/slurmd.pid
SlurmctldLogFile=$D/slurmctld.log
SlurmdLogFile=$D/slurmd.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
KillWait=2
MpiDefault=none
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 CPUs=4 RealMemory=8192 Gres=gpu:2
PartitionName=main Nodes=node Default=YES MaxTime=2-00:00:00
PartitionName=short Nodes=node MaxTime=30
END
printf 'Name=gpu File=/dev/%s\n' zero full >"$D/gres.conf"
export SLURM_CONF=$D/slurm.conf
slurmctld
slurmd
sleep infinity &
wait
