{{/* The parts of a pod that runs Sandgate. Each takes what sandgate.config does. */}}

{{- define "sandgate.annotations" -}}
checksum/config: {{ include "sandgate.config" . | sha256sum | quote }}
prometheus.io/scrape: "true"
prometheus.io/port: "8703"
{{- end }}

{{- define "sandgate.container" -}}
{{- $values := .root.Values -}}
{{- $own := eq .role "central" | ternary $values.central $values.sidecar -}}
name: sandgate
image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
env:
  - { name: SANDGATE_CONFIG, value: /etc/sandgate/sandgate.toml }
  {{- range $own.extraEnv }}
  - {{ toJson . }}
  {{- end }}
ports:
  - { name: telemetry, containerPort: 8703 }
{{- /* An agent starts only once its sidecar is ready. A central replica has two minutes to find its store. */}}
startupProbe:
  httpGet: { path: {{ eq .role "central" | ternary "/healthz" "/readyz" }}, port: 8703 }
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: { path: /readyz, port: 8703 }
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: { path: /healthz, port: 8703 }
  timeoutSeconds: 5
resources: {{ toJson $own.resources }}
securityContext: {{ toJson $values.securityContext }}
volumeMounts:
  - { name: sandgate-config, mountPath: /etc/sandgate, readOnly: true }
  {{- if $values.spire.enabled }}
  - { name: sandgate-spire, mountPath: /run/spire, readOnly: true }
  {{- end }}
  {{- if ne .role "relay" }}
  - { name: sandgate-policies, mountPath: /etc/sandgate-policies, readOnly: true }
  - { name: sandgate-secret, mountPath: /run/secrets/sandgate, readOnly: true }
  - { name: sandgate-state, mountPath: /var/lib/sandgate }
  {{- end }}
  {{- if and (eq .role "central") $values.central.tlsSecret }}
  - { name: sandgate-tls, mountPath: /run/secrets/tls, readOnly: true }
  {{- end }}
  {{- range $own.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Ends in the list of volumes, so that more can follow. */}}
{{- define "sandgate.pod" -}}
{{- $values := .root.Values -}}
terminationGracePeriodSeconds: {{ add $values.shutdown.noticeSeconds $values.shutdown.graceSeconds 10 }}
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
volumes:
  - name: sandgate-config
    configMap: { name: {{ .root.Release.Name }}-{{ .role }} }
  {{- if $values.spire.enabled }}
  - name: sandgate-spire
    {{- if $values.spire.hostPath }}
    hostPath: { path: {{ quote $values.spire.hostPath }}, type: Directory }
    {{- else }}
    {{- toYaml $values.spire.volume | nindent 4 }}
    {{- end }}
  {{- end }}
  {{- if ne .role "relay" }}
  - name: sandgate-policies
    configMap: { name: {{ $values.policies.configMap | default (printf "%s-policies" .root.Release.Name) | quote }} }
  - name: sandgate-secret
    secret: { secretName: {{ quote $values.secret }} }
  - name: sandgate-state
    {{- $values.stateVolume | default (dict "emptyDir" dict) | toYaml | nindent 4 }}
  {{- end }}
  {{- if and (eq .role "central") $values.central.tlsSecret }}
  - name: sandgate-tls
    secret: { secretName: {{ quote $values.central.tlsSecret }} }
  {{- end }}
  {{- range (eq .role "central" | ternary $values.central $values.sidecar).extraVolumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Points each SDK at the sidecar. The keys are filler, as the sidecar holds the identity. */}}
{{- define "sandgate.sdkEnv" -}}
- { name: SANDGATE_URL, value: "http://127.0.0.1:8700" }
- { name: E2B_API_KEY, value: sidecar }
- { name: E2B_VALIDATE_API_KEY, value: "false" }
- { name: E2B_API_URL, value: "http://127.0.0.1:8700" }
- { name: E2B_SANDBOX_URL, value: "http://127.0.0.1:8700" }
- { name: E2B_VOLUME_API_URL, value: "http://127.0.0.1:8700" }
- { name: E2B_DOMAIN, value: "localhost:8700" }
- { name: DAYTONA_API_KEY, value: sidecar }
- { name: DAYTONA_API_URL, value: "http://127.0.0.1:8700/daytona/v0" }
- { name: DAYTONA_V0_API_URL, value: "http://127.0.0.1:8700/daytona/v0" }
- { name: DAYTONA_V2_API_URL, value: "http://127.0.0.1:8700/daytona/v2" }
- { name: DAYTONA_SANDBOX_EVENTS, value: "0" }
- { name: DAYTONA_USE_DEPRECATED_POLLING, value: "true" }
- { name: MODAL_SERVER_URL, value: "http://127.0.0.1:8700" }
- { name: MODAL_TOKEN_ID, value: sandgate }
- { name: MODAL_TOKEN_SECRET, value: sidecar }
{{- end }}
