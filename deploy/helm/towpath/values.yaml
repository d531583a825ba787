# docs/deployment.md explains these. A size is a whole number and a binary unit, like 16Gi or 16GiB.

image:
  # Build deploy/Dockerfile, and push it to a registry of your own.
  repository: towpath
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

# The Secret with ca.pem, cert.pem and key.pem, from `towpath credentials create`.
credentialsSecret: towpath

# Each node's memory tier. The pod's request and limit follow from it.
memory: 16Gi
# What the pod gets beside the tier and the tiers' indexes.
extraMemory: 1Gi
# The request. There is no limit, since a throttled node would miss its heartbeats.
cpu: "2"

# The host's folder for the socket that engines connect to. The chart changes its owner, so it must
# be for this release alone.
socketFolder: /run/towpath

# How long a stopping node may take to hand over its blocks. The grace period follows from it.
drainSeconds: 30
# How long a new node must have been ready before an update stops the next.
minReadySeconds: 10

nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: amd.com/gpu, operator: Exists}
  - {key: sku, operator: Equal, value: gpu}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# An existing account, for example one that has a role for S3.
serviceAccountName: ""
hostNetwork: false
# Set it where pods have an IPv6 address as their first.
ipv6: false

disk:
  # Folders that every host has, one for each drive. The node keeps a subfolder in each.
  paths: []
  # The most that a node takes in all of them together.
  size: ""

s3:
  # Like s3://BUCKET/PREFIX.
  url: ""
  size: 100Gi
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, unless the account has a role.
  keysSecret: ""

rdma:
  # The node then runs as root, with IPC_LOCK as its only capability.
  enabled: false
  # What your device plugin offers, like {rdma/hca_shared_devices_a: 1}.
  resources: {}

# Each tenant's limit on each node, by tier, like {memory: {default: 4Gi, tenants: {search: 8Gi}}}.
quotas: {}

# Any other key of docs/configuration.md. A list repeats the flag, and null removes it.
settings:
  http_hide_tenants: true
  log_format: json
  socket_mode: "660"

# For the files and variables that those settings need.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

networkPolicy:
  enabled: false
  # Who may use the cache. Engines read other nodes' blocks over the network, so they must be here.
  clients:
    - podSelector:
        matchLabels: {towpath/client: "true"}
  # Who may read the page and the metrics.
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# The first two need the Prometheus Operator. Give them the labels that your Prometheus selects.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
