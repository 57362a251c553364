# Process 1 of a Slurm with three nodes, four partitions and an accounting database. Its files are in $D.
[ $$ = 1 ]
. "$(dirname "$0")/cgroups.sh"
hostname node
ip address replace 127.0.0.2/8 dev lo  # Without a second address, Slurm resolves nothing.
ip link add nodes type bridge
ip address add 10.201.0.1/24 dev nodes
ip link set nodes up
printf '127.0.0.1 localhost\n10.201.0.1 node\n10.201.0.2 node2\n10.201.0.3 fat\n' >"$D/hosts"
mount --bind "$D/hosts" /etc/hosts
mkdir -p "$D/state" "$D/database"
mungekey --create --keyfile "$D/munge.key"
munged --force --key-file "$D/munge.key" --socket "$D/munge.sock" --pid-file "$D/munge.pid" \
  --log-file "$D/munge.log" --seed-file "$D/munge.seed"

mount -t tmpfs tmpfs "$D/database"
database=(--no-defaults --user=root --datadir="$D/database" --innodb-log-file-size=16M --innodb-use-native-aio=0)
mariadb-install-db "${database[@]}" --skip-test-db >"$D/database.log"
mariadbd "${database[@]}" --socket="$D/database/socket" --skip-grant-tables --bind-address=127.0.0.1 \
  2>>"$D/database.log" &
cat >"$D/slurmdbd.conf" <<END
AuthInfo=socket=$D/munge.sock
DbdHost=node
SlurmUser=root
PidFile=$D/slurmdbd.pid
LogFile=$D/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
END
chmod 600 "$D/slurmdbd.conf"
printf 'CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n' >"$D/cgroup.conf"
cat >"$D/slurm.conf" <<END
ClusterName=lab
SlurmctldHost=node(10.201.0.1)
AuthInfo=socket=$D/munge.sock
SlurmUser=root
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool-%n
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/slurmd-%n.pid
SlurmctldLogFile=$D/slurmctld.log
SlurmdLogFile=$D/slurmd-%n.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=10.201.0.1
AccountingStoragePass=$D/munge.sock
AccountingStorageEnforce=limits,qos
MessageTimeout=4
KillWait=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MpiDefault=none
GresTypes=gpu
NodeName=node NodeAddr=10.201.0.1 CPUs=4 RealMemory=8192 Gres=gpu:2
NodeName=node2 NodeAddr=10.201.0.2 CPUs=4 RealMemory=8192
NodeName=fat NodeAddr=10.201.0.3 CPUs=16 RealMemory=16384
PartitionName=single Nodes=node Default=YES MaxTime=2-00:00:00
PartitionName=main Nodes=node,node2 MaxTime=2-00:00:00
PartitionName=short Nodes=node MaxTime=30
PartitionName=big Nodes=fat MaxTime=1-00:00:00
END
printf 'NodeName=node Name=gpu File=/dev/%s\n' zero full >"$D/gres.conf"
export SLURM_CONF=$D/slurm.conf

until [ -S "$D/database/socket" ]; do sleep 0.1; done
slurmdbd
until sacctmgr show cluster >/dev/null 2>&1; do sleep 0.1; done
sacctmgr -i add cluster lab
sacctmgr -i add qos low MaxWall=10
sacctmgr -i add qos wide MinTRESPerJob=cpu=4
sacctmgr -i add qos staff
for account in guests physics; do
  sacctmgr -i add account $account
  sacctmgr -i add user root account=$account
done
sacctmgr -i add user nobody account=guests
sacctmgr -i modify user root set qos=normal,low,wide
slurmctld

# The other nodes have a network and a host name of their own.
start_node() {
  unshare --net --uts sh -ec "
    hostname $1
    ip link add eth0 type veth peer name to-$1 netns 1
    nsenter -t 1 -n ip link set to-$1 master nodes up
    ip address add $2/24 dev eth0
    ip link set eth0 up
    ip link set lo up
    slurmd"
}
slurmd
start_node node2 10.201.0.2
start_node fat 10.201.0.3
touch "$D/started"
sleep infinity &
wait
