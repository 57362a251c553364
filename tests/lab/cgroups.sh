# Mounts this machine's own view of the cgroups, so that nothing above them can be touched.
controllers=$(ls /sys/fs/cgroup)
mount -t tmpfs tmpfs /sys/fs/cgroup
for name in cpu cpuacct cpuset memory devices freezer blkio pids systemd unified; do
  grep -qx $name <<<"$controllers" || continue
  mkdir /sys/fs/cgroup/$name
  case $name in
    systemd) mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/$name ;;
    unified) mount -t cgroup2 cgroup /sys/fs/cgroup/$name ;;
    *) mount -t cgroup -o $name cgroup /sys/fs/cgroup/$name ;;
  esac
done
