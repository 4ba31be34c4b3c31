{{- with .Values.central }}
{{- if .enabled }}
{{- $labels := dict "app.kubernetes.io/name" "sandgate" "app.kubernetes.io/instance" $.Release.Name }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}
  annotations: {{ toJson .service.annotations }}
spec:
  type: {{ .service.type }}
  {{- with .service.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{ toJson $labels }}
  ports:
    - { name: agents, port: 8700 }
    {{- if .admin }}
    - { name: admin, port: 8702 }
    {{- end }}
{{- if .egress.enabled }}
{{- if and (eq .egress.type "LoadBalancer") (not .egress.sourceRanges) }}
{{- fail "list your provider's ranges in central.egress.sourceRanges, or 0.0.0.0/0 to open the proxy to the internet" }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-egress
  annotations: {{ toJson .egress.annotations }}
spec:
  type: {{ .egress.type }}
  {{- with .egress.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{ toJson $labels }}
  ports:
    - { name: egress, port: 8701 }
{{- end }}
{{- if .serviceMonitor.enabled }}
{{- $scraped := merge (dict "app.kubernetes.io/component" "telemetry") $labels }}
---
# A Service of its own, since the port asks for no sign-in and the first may be a load balancer.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-telemetry
  labels: {{ toJson $scraped }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ toJson $labels }}
  ports:
    - { name: telemetry, port: 8703 }
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $.Release.Name }}
  labels: {{ toJson .serviceMonitor.labels }}
spec:
  # The alert rules look for the job `sandgate`.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{ toJson $scraped }}
  endpoints:
    - { port: telemetry, interval: {{ quote .serviceMonitor.interval }} }
{{- end }}
{{- end }}
{{- end }}
