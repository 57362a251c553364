# Makes process 1 a Kubernetes node called $NODE, at the address $IP, whose pods get addresses in $PODS. Its files are
# in $D, and the cluster's keys in $KEYS. $KUBELET has further settings. Images are imported, unless a test serves one.
[ $$ = 1 ]
. "$(dirname "$0")/cgroups.sh"
hostname "$NODE"
mkdir -p "$D"/{log,lib,cni,sysctl}
mount -t tmpfs tmpfs /run
mount --bind "$D/lib" /var/lib
mount --bind "$D/log" /var/log
# The kubelet rewrites these for the whole machine, so it gets copies.
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max{keys,bytes}; do
  cat /proc/sys/$name >"$D/sysctl/${name//\//.}"
  mount --bind "$D/sysctl/${name//\//.}" /proc/sys/$name
done
mount --make-rshared /  # unshare made every mount private, so nothing spreads outside.

: >"$D/resolv.conf"
cat >"$D/containerd.toml" <<END
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$(dirname "$(readlink -f "$(command -v kubelet)")")/../lib/cni"
conf_dir = "$D/cni"
END
cat >"$D/cni/10-bridge.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
 "hairpinMode": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": "$PODS"}]], "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >"$D/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $IP
readOnlyPort: 0
tlsCertFile: $KEYS/server.crt
tlsPrivateKeyFile: $KEYS/server.key
authentication: {x509: {clientCAFile: $KEYS/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
oomScoreAdj: 0
resolvConf: $D/resolv.conf
clusterDNS: [$IP]
clusterDomain: cluster.local
volumePluginDir: /var/lib/kubelet-flex
# A deadline is checked this often.
syncFrequency: 5s
# An imported image cannot be pulled again, and the disk is shared with much else.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 200Mi, imagefs.available: 200Mi}
${KUBELET:-}
END

start() { "$@" >"$D/log/$1.log" 2>&1 & }
start containerd --config "$D/containerd.toml"
start_kubelet() {
  # It exits if containerd does not answer.
  until [ -S /run/containerd/containerd.sock ] && ctr version >/dev/null 2>&1; do sleep 0.1; done
  start kubelet --config="$D/kubelet.yaml" --kubeconfig="$KEYS/$NODE.conf" --node-ip="$IP"
}
