# docs/kubernetes-install.md explains these values.

image:
  repository: tidecell
  tag: ""  # The chart's appVersion by default.
  digest: ""  # sha256:..., which overrules the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Tidecell's configuration documents, such as {kind: Tenant, name: lab, namespaces: [lab]}.
# Or the text of a file of them, as from `--set-file configuration=tenants.yaml`.
configuration: []

# Where the server, the gateway and the agents listen. "::" for a cluster with only IPv6.
bindAddress: 0.0.0.0

server:
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # More variables, as in a container. Take secrets from `valueFrom` or `envFrom`.
  env: []
  envFrom: []
  podAnnotations: {}
  nodeSelector: {}
  # Beside those for dedicated, GPU and control-plane nodes.
  tolerations: []

state:
  size: 20Gi  # Most of it is for the logs of jobs.
  storageClassName: ""  # The cluster's default class if empty.

# Two servers on PostgreSQL. The Secret has the keys `database` and `token`.
standby:
  enabled: false
  secretName: tidecell-server

# The API and the console.
api:
  # Names by which they are reached, beside the Service's own.
  hosts: []
  # A Secret of the type kubernetes.io/tls. Without it, the server's pod signs its own certificate.
  tlsSecretName: ""
  # Serve plain HTTP, to a proxy or a mesh that adds TLS.
  behindProxy: false
  service:
    type: ClusterIP
    annotations: {}

# A headless Service reaches every port of the gateway. Those listed here get a Service of `type`.
gateway:
  service:
    ports: []
    udpPorts: []
    type: ClusterIP
    annotations: {}

agent:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "1", memory: 512Mi}
  # `nvidia`, where NVIDIA's is not the default runtime.
  runtimeClassName: ""
  nodeSelector: {}

# Who may connect, as in a NetworkPolicy's `from`. An empty list admits nobody.
networkPolicy:
  enabled: true
  api: [{namespaceSelector: {}}]
  gateway: [{namespaceSelector: {}}]
  # Beside the server's pods. For a server outside the cluster, give its address as an ipBlock.
  agent: []

monitoring:
  # On each of the three objects, for whatever selects them.
  labels: {}
  serviceMonitor:
    enabled: false
    # With the keys `token`, a viewer's, and `ca.crt`, which signed the API's certificate.
    secretName: tidecell-metrics
    serverName: tidecell.tidecell.svc
    interval: 30s
  prometheusRule:
    enabled: false
  dashboard:
    enabled: false
