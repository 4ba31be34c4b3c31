# Behind an Ingress, with single sign-on, a signed policy bundle, the spool, and the Prometheus Operator.
policies:
  configMap: sandgate-bundle

securityContext: { runAsUser: null, runAsGroup: null }

central:
  replicas: 3
  publicUrl: https://sandgate.example.com
  tlsSecret: sandgate-tls
  admin: true
  ingress:
    agents:
      hosts: [sandgate.example.com, "*.sandboxes.example.com"]
      className: nginx
      tlsSecret: sandgate-tls
      annotations: { nginx.ingress.kubernetes.io/backend-protocol: HTTPS }
    admin:
      hosts: [sandgate-admin.example.com]
      className: nginx
      tlsSecret: sandgate-tls
      annotations: { nginx.ingress.kubernetes.io/backend-protocol: HTTPS }
  serviceMonitor: { enabled: true }
  extraEnv:
    - { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector.monitoring:4317" }
    - { name: OTEL_EXPORTER_OTLP_PROTOCOL, value: grpc }
  extraVolumes:
    - { name: sign-in, secret: { secretName: sandgate-sign-in } }
  extraVolumeMounts:
    - { name: sign-in, mountPath: /run/secrets/sign-in, readOnly: true }
  nodeSelector: { kubernetes.io/os: linux }
  podLabels: { team: security }

config: |
  sandbox_domain = "sandboxes.example.com"
  proxies.forwarded_for = ["10.0.0.0/8"]
  audit.on_outage = "spool"
  audit.spool_mib = 512

  [policies]
  bundle = "/etc/sandgate-policies/policies.bundle"
  bundle_keys = ["ed25519:YOUR-KEY"]

  [providers.e2b]
  api_key = { file = "/run/secrets/sandgate/e2b" }

  [admin]
  listen = "0.0.0.0:8702"
  public_url = "https://sandgate-admin.example.com"

  [admin.oidc]
  issuer = "https://login.example.com"
  client_id = "sandgate"
  client_secret = { file = "/run/secrets/sign-in/client-secret" }
  groups = { "Security Team" = ["admin"] }
