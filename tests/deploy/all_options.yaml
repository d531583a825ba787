# Every value that can be on at once. hostNetwork rules out the network policy.
image: {repository: registry.example.com/towpath, tag: "1.2", pullPolicy: Always, pullSecrets: [registry]}
credentialsSecret: cluster-credentials
memory: 8Gi
extraMemory: 2GiB
cpu: 1.5
socketFolder: /run/towpath-all
drainSeconds: 100
minReadySeconds: 0
nodeSelector: {pool: gpu}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: retired, operator: DoesNotExist}]}]
tolerations: [{operator: Exists}]
priorityClassName: system-node-critical
podLabels: {team: inference}
podAnnotations: {k8s.v1.cni.cncf.io/networks: roce}
serviceAccountName: default
ipv6: true
disk: {paths: [/mnt/nvme0, "/mnt/nvme 1"], size: 1Ti}
s3: {url: "s3://cache/kv", size: 512Gi, endpoint: "http://127.0.0.1:9000", region: eu-west-1, keysSecret: s3-keys}
rdma: {enabled: true, resources: {rdma/hca: 1}}
quotas:
  memory: {default: 2Mi, tenants: {"team.a, $(POD_IP)": 4Mi}}
  disk: {default: 8Mi}
  s3: {tenants: {search: 1Gi}}
settings:
  ttl: 1h
  policy: lru
  disk_direct: false
  client_write_limit: 300000000
  transport_settings: [first=1, second=2]
extraEnv: [{name: AWS_EC2_METADATA_DISABLED, value: "true"}]
extraVolumes: [{name: models, hostPath: {path: /mnt/models, type: Directory}}]
extraVolumeMounts: [{name: models, mountPath: /models, readOnly: true}]
networkPolicy: {enabled: true, clients: [{ipBlock: {cidr: 10.1.0.0/16}}]}
podMonitor: {enabled: true, interval: 15s, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
