#!/bin/sh
# Unpack Debian 13's HTCondor (daemons included) into FOLDER/root, for use as a chroot. Installs nothing on the host.
# Why: conda-forge's htcondor is built without daemons, and Debian 12 has no condor package.
set -e
mkdir -p "${1:?usage: unpack.sh FOLDER}"; cd "$1"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)  # the machine's own; needs apt-get update
mkdir -p apt/lists/partial apt/cache/archives/partial apt/empty; touch apt/status
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" > apt/sources.list
O="-o DPkg::Lock::Timeout=600 -o Dir::Etc::sourcelist=$PWD/apt/sources.list -o Dir::Etc::sourceparts=$PWD/apt/empty
   -o Dir::State::lists=$PWD/apt/lists -o Dir::State::status=$PWD/apt/status -o Dir::Cache=$PWD/apt/cache"
apt-get $O -qq update
apt-get $O -qq -y --download-only --no-install-recommends install condor dash coreutils libc-bin
mkdir -p root/usr/bin root/usr/sbin root/usr/lib root/usr/lib64 root/proc root/dev root/tmp root/bench
for d in bin sbin lib lib64; do ln -sfn usr/$d root/$d; done
for deb in apt/cache/archives/*.deb; do dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C root; done
chmod 1777 root/tmp
printf 'root:x:0:0::/root:/bin/sh\nbench:x:4711:4711::/tmp:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n' > root/etc/passwd
printf 'root:x:0:\nbench:x:4711:\nnogroup:x:65534:\n' > root/etc/group
printf '127.0.0.1 localhost %s\n' "$(hostname)" > root/etc/hosts
printf 'passwd: files\ngroup: files\nhosts: files\n' > root/etc/nsswitch.conf
for d in null:3 zero:5 random:8 urandom:9; do [ -e root/dev/${d%:*} ] || mknod -m 666 root/dev/${d%:*} c 1 ${d#*:}; done
chroot root /sbin/ldconfig
