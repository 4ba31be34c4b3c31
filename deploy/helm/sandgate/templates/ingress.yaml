{{- range $port, $ingress := .Values.central.ingress }}
{{- if and $.Values.central.enabled $ingress.hosts }}
{{- if and (eq $port "admin") (not $.Values.central.admin) }}
{{- fail "central.ingress.admin needs central.admin" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}-{{ $port }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - { secretName: {{ quote . }}, hosts: {{ toJson $ingress.hosts }} }
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: {{ $.Release.Name }}, port: { name: {{ $port }} } }
    {{- end }}
{{- end }}
{{- end }}
