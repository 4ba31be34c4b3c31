{{/* The Service's address. */}}
{{- define "sandgate.url" -}}
http{{ if not .Values.central.plaintext }}s{{ end }}://{{ .Release.Name }}.{{ .Release.Namespace }}.svc:8700
{{- end }}

{{/* sandgate.toml. Takes `root`, and `role`: central, relay (a sidecar that forwards) or alone (one that decides). */}}
{{- define "sandgate.config" -}}
{{- $config := include "sandgate.usualConfig" . | fromToml }}
{{- $shared := eq .role "relay" | ternary "" .root.Values.config }}
{{- $own := eq .role "central" | ternary "" .root.Values.sidecar.config }}
{{- range $text := list $shared $own }}
{{- $given := fromToml $text }}
{{- with $given.Error }}{{ fail (printf "config is not valid TOML: %s" .) }}{{ end }}
{{- /* A secret has one source, and policies have one. */}}
{{- range $key := list "database" "keys" }}{{ if hasKey $given $key }}{{ $_ := unset $config $key }}{{ end }}{{ end }}
{{- if dig "policies" "bundle" "" $given }}{{ $_ := unset $config.policies "dir" }}{{ end }}
{{- $_ := mergeOverwrite $config $given }}
{{- end }}
{{- toToml $config }}
{{- end }}

{{/* What the other values come to. */}}
{{- define "sandgate.usualConfig" -}}
{{- $values := .root.Values -}}
{{- if eq .role "central" -}}
listen = "0.0.0.0:8700"
public_url = {{ $values.central.publicUrl | default (include "sandgate.url" .root) | quote }}
{{- else -}}
listen = "127.0.0.1:8700"
{{- end }}
{{- if ne .role "relay" }}
database = { file = "/run/secrets/sandgate/database-url" }
keys = { file = "/run/secrets/sandgate/keys" }
{{- end }}
{{ if and (eq .role "central") $values.central.plaintext }}
allow_plaintext = true
{{- else if eq .role "central" }}
[tls]
{{- if $values.central.tlsSecret }}
certificate = "/run/secrets/tls/tls.crt"
key = "/run/secrets/tls/tls.key"
{{- else if not $values.spire.enabled }}
{{- fail "without spire.enabled, the gateway needs central.tlsSecret, or central.plaintext behind a mesh" }}
{{- end }}
{{- else }}
{{- if not $values.spire.enabled }}
{{- fail "a sidecar gets its agent's identity from the Workload API, so agents need spire.enabled" }}
{{- end }}
[sidecar]
{{- end }}
{{- if eq .role "relay" }}
{{- if $values.central.plaintext }}
{{- fail "a sidecar reaches the gateway by mutual TLS, which central.plaintext turns off" }}
{{- else if $values.central.tlsSecret }}
central = {{ $values.central.publicUrl | default (include "sandgate.url" .root) | quote }}
{{- else }}
central = {{ include "sandgate.url" .root | quote }}
central_id = {{ required "sidecars know the gateway by central.spiffeId, so set it" $values.central.spiffeId | quote }}
{{- end }}
{{- end }}
{{- if $values.spire.enabled }}

[identity]
workload_api = {{ printf "unix:///run/spire/%s" $values.spire.socket | quote }}
{{- end }}

[telemetry]
listen = "0.0.0.0:8703"
{{- with $values.otlpUrl }}
otlp_url = {{ quote . }}
{{- end }}

[shutdown]
notice = "{{ if eq .role "central" }}{{ int $values.shutdown.noticeSeconds }}{{ else }}0{{ end }}s"
grace = "{{ int $values.shutdown.graceSeconds }}s"
{{- if ne .role "relay" }}

[policies]
dir = "/etc/sandgate-policies"
shadow = {{ $values.policies.shadow }}

[audit]
spool_file = "/var/lib/sandgate/spool.db"
{{- end }}
{{- end }}

{{- define "sandgate.configMap" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .root.Release.Name }}-{{ .role }}
data:
  sandgate.toml: |
    {{- include "sandgate.config" . | nindent 4 }}
{{- end }}
