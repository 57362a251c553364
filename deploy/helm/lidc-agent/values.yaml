# For a new org. Not needed with a token from `lidc invite --cluster`, and not read once the keys exist.
org: ""
cluster: ""
# From `lidc invite` at another org, or `lidc invite --cluster NAME` at our own. It is spent once.
joinToken: ""

# Build it from deploy/Dockerfile, and push it where the cluster can pull it.
image:
  repository: ""
  tag: ""  # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

service:
  type: NodePort  # NodePort, LoadBalancer, or None to only dial out.
  port: 6464
  nodePort: null
  annotations: {}
# Where peers reach us, as HOST:PORT. By default, the node's or the load balancer's address.
addresses: []

# The tables [resources], [attributes] and [kubernetes] of lidc.toml; see docs/backends.md.
offer: {}  # cpu: 64, mem: 256GiB, time: 48h
attributes: {}  # Region: EU
jobs: {}  # node_selector, tolerations, priority_class, pull_secrets, queue, scales_to

# For the hours in policies, such as Europe/Berlin.
timezone: UTC
# text, or json for a log collector.
logFormat: text
shippedApps: [BLAST, compress]
# The text of each file, by app and by org: --set-file policies.lab-b=lab-b.toml
apps: {}
policies: {}

# The keys are made at the first start, and kept in a Secret that outlasts the release.
keys:
  existingSecret: ""

# The database. It needs a block volume: NFS is refused.
state:
  size: 5Gi
  storageClass: null
  existingClaim: ""
# Datasets, and the jobs' folders. With ReadWriteOnce, jobs run only on the agent's node.
lake:
  size: 100Gi
  storageClass: null
  accessMode: ReadWriteOnce
  existingClaim: ""

rbac:
  # Lets the agent see nodes and all pods, to know what is free. Without it, the quota or `offer` counts.
  clusterWide: true

networkPolicy:
  enabled: true
  # What even an app with `network = true` may not reach: the cluster, the site, and cloud metadata.
  closed: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]

# Of the agent's own pod.
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {cpu: "2", memory: 1Gi}
nodeSelector: {}
tolerations: []
