{{- if .Values.networkPolicy.enabled }}
{{- if not (or .Values.central.enabled .Values.networkPolicy.extraEgress) }}
{{- fail "a sidecar that decides by itself must reach Postgres and the providers: list them in networkPolicy.extraEgress" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-agents
spec:
  podSelector:
    matchLabels: { sandgate/agent-of: {{ quote .Release.Name }} }
  policyTypes: [Egress]
  egress:
    - to: {{ toJson .Values.networkPolicy.dns.to }}
      ports:
        - { port: {{ .Values.networkPolicy.dns.port }}, protocol: UDP }
        - { port: {{ .Values.networkPolicy.dns.port }}, protocol: TCP }
    {{- if .Values.central.enabled }}
    - to:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: sandgate, app.kubernetes.io/instance: {{ quote .Release.Name }} }
      ports:
        - { port: 8700, protocol: TCP }
    {{- end }}
    {{- range .Values.networkPolicy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
