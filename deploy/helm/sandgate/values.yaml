image:
  # Build it from deploy/Dockerfile, and push it to your registry.
  repository: sandgate
  # The chart's appVersion, if empty.
  tag: ""
  pullSecrets: []

# A Secret of yours, mounted at /run/secrets/sandgate: `database-url`, `keys`, and whatever `config` names.
secret: sandgate

# Any keys of sandgate.toml. They are merged over those that the other values make.
config: |
  [providers.e2b]
  api_key = { file = "/run/secrets/sandgate/e2b" }

policies:
  # The policy directory, by file name. A change takes effect with no restart.
  files:
    packs.toml: |
      packs = ["default"]
  # A ConfigMap of yours, in place of `files`. It is mounted at /etc/sandgate-policies, and can hold a signed bundle.
  configMap: ""
  shadow: false

# The Workload API gives the gateway its certificate and its trust bundles, and a sidecar its agent's identity.
spire:
  enabled: true
  socket: spire-agent.sock
  volume:
    csi: { driver: csi.spiffe.io, readOnly: true }
  # A directory on the node, in place of `volume`.
  hostPath: ""

otlpUrl: ""

# The volume at /var/lib/sandgate, which holds the spool. By default an emptyDir, which outlives a container but not its pod.
stateVolume: {}

# Of Sandgate's containers. On OpenShift, set runAsUser and runAsGroup to null.
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }

shutdown:
  # Unready but still serving, while endpoints catch up.
  noticeSeconds: 5
  graceSeconds: 30

central:
  # If false, each sidecar decides by itself, and its pod holds the secret.
  enabled: true
  replicas: 2
  # Where agents reach it. The Service's address, if empty.
  publicUrl: ""
  # Its SPIFFE ID, by which sidecars know it. With tlsSecret they check its host name instead.
  spiffeId: ""
  # A kubernetes.io/tls Secret to serve with, in place of the SVID.
  tlsSecret: ""
  # Serves with no TLS, for when a mesh encrypts.
  plaintext: false
  service:
    type: ClusterIP
    annotations: {}
    sourceRanges: []
  # Each makes an Ingress if it has hosts. Tell your controller by annotations that the gateway speaks TLS.
  ingress:
    # Add the wildcard under `sandbox_domain`, for sandboxes' ports.
    agents: { hosts: [], className: "", tlsSecret: "", annotations: {} }
    admin: { hosts: [], className: "", tlsSecret: "", annotations: {} }
  # For the Prometheus Operator.
  serviceMonitor: { enabled: false, interval: 30s, labels: {} }
  # Adds port 8702 to the Service. `config` needs [admin] with listen = "0.0.0.0:8702".
  admin: false
  # A Service on port 8701 for the provider's sandboxes. `config` needs [egress] with listen = "0.0.0.0:8701".
  egress:
    enabled: false
    type: LoadBalancer
    annotations: {}
    # A load balancer needs them: your provider's ranges, or 0.0.0.0/0.
    sourceRanges: []
  resources:
    requests: { cpu: 250m, memory: 128Mi }
    limits: { memory: 1Gi }
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  podSecurityContext: {}
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # By default, replicas prefer different nodes.
  topologySpreadConstraints: []

sidecar:
  resources:
    requests: { cpu: 25m, memory: 32Mi }
    limits: { memory: 256Mi }
  # Keys of sandgate.toml for sidecars alone. One that forwards gets none of `config`.
  config: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Agents to run with a sidecar, by name. Each gets a Deployment and a ServiceAccount.
#   coder:
#     replicas: 1
#     container: { image: registry.example.com/coder:1 }
agents: {}

# For those agents, and any other pod here with the label sandgate/agent-of: RELEASE.
networkPolicy:
  enabled: true
  # The cluster's DNS. With NodeLocal DNS, add its address as an ipBlock.
  dns:
    port: 53
    to:
      - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: kube-system } }
        podSelector: { matchLabels: { k8s-app: kube-dns } }
  # What they may reach besides the gateway and the cluster's DNS: their model's API, for one.
  extraEgress: []
