# Process 1 of a further node, which joins the cluster that kubernetes.sh runs.
. "$(dirname "$0")/kubernetes-node.sh"
start_kubelet
sleep infinity &
wait
