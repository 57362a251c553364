# The names of a new org and its cluster. Leave them empty if joinToken is from `lidc invite --cluster`.
# They are ignored once the keys exist.
org: ""
cluster: ""
# The token from `lidc invite` at another org, or from `lidc invite --cluster NAME` at your own. It is used once.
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
# The text of each app file and each org's policy file. For example: --set-file policies.lab-b=lab-b.toml
apps: {}
policies: {}

# The agent creates its keys when it first starts, and stores them in a Secret that `helm uninstall` keeps.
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

# These apply to the agent's own pod, not to jobs.
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {cpu: "2", memory: 1Gi}
nodeSelector: {}
tolerations: []
