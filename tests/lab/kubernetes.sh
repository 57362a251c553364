# Process 1 of Kubernetes' control plane and first node at the address $IP, whose files are in $D.
NODE=node KEYS=$D PODS=10.244.0.0/24 SERVICES=10.96.0.0/16
. "$(dirname "$0")/kubernetes-node.sh"
ip route add $SERVICES dev eth0

certify() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -keyout "$D/$1.key" -out "$D/$1.crt" -subj "$2" "${@:3}" 2>/dev/null
}
certify ca /CN=ca -addext keyUsage=critical,keyCertSign
leaf=(-CA "$D/ca.crt" -CAkey "$D/ca.key" -addext basicConstraints=CA:FALSE)
certify server /CN=server "${leaf[@]}" -addext "subjectAltName=IP:$IP,IP:$SECOND_IP,IP:10.96.0.1,IP:127.0.0.1"
certify client /O=system:masters/CN=apiserver "${leaf[@]}"
openssl ecparam -name prime256v1 -genkey -noout -out "$D/sa.key"
user() {
  token=$(openssl rand -hex 16)
  echo "$token,$2,$2${3:+,$3}" >>"$D/tokens.csv"
  cat >"$D/$1.conf" <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "c",
 "clusters": [{"name": "c", "cluster": {"server": "https://$IP:6443", "certificate-authority": "$D/ca.crt"}}],
 "users": [{"name": "u", "user": {"token": "$token"}}],
 "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]}
END
}
user admin admin system:masters
user controller system:kube-controller-manager
user scheduler system:kube-scheduler
user node system:node:node system:nodes
user second system:node:second system:nodes
user proxy system:kube-proxy

printf 'cluster.local:53 {\n bind %s\n kubernetes cluster.local {\n  kubeconfig %s c\n }\n}\n' "$IP" "$D/admin.conf" >"$D/Corefile"

etcd=http://127.0.0.1
start etcd --data-dir /run/etcd --listen-client-urls $etcd:2379 --advertise-client-urls $etcd:2379 \
  --listen-peer-urls $etcd:2380 --initial-advertise-peer-urls $etcd:2380 --initial-cluster default=$etcd:2380
start kube-apiserver --etcd-servers=$etcd:2379 --bind-address="$IP" --advertise-address="$IP" \
  --tls-cert-file="$D/server.crt" --tls-private-key-file="$D/server.key" --client-ca-file="$D/ca.crt" \
  --token-auth-file="$D/tokens.csv" --authorization-mode=Node,RBAC --service-cluster-ip-range=$SERVICES \
  --service-account-issuer=https://kubernetes.default.svc --service-account-key-file="$D/sa.key" \
  --service-account-signing-key-file="$D/sa.key" --kubelet-client-certificate="$D/client.crt" \
  --kubelet-client-key="$D/client.key" --kubelet-certificate-authority="$D/ca.crt" \
  --kubelet-preferred-address-types=InternalIP
until kubectl --kubeconfig "$D/admin.conf" --cache-dir /run/kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.3; done
start kube-controller-manager --kubeconfig="$D/controller.conf" --leader-elect=false --secure-port=0 \
  --use-service-account-credentials --service-account-private-key-file="$D/sa.key" --root-ca-file="$D/ca.crt" \
  --flex-volume-plugin-dir=/var/lib/kubelet-flex --pvclaimbinder-sync-period=1s
start kube-scheduler --kubeconfig="$D/scheduler.conf" --leader-elect=false --secure-port=0
start_kubelet
start coredns -conf "$D/Corefile"
start kube-proxy --kubeconfig="$D/proxy.conf" --proxy-mode=iptables --cluster-cidr=$PODS --conntrack-max-per-core=0 \
  --oom-score-adj=0 --healthz-bind-address=127.0.0.1:10256
sleep infinity &
wait
