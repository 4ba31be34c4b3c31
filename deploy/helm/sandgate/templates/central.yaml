{{- if .Values.central.enabled }}
{{- $shape := dict "root" . "role" "central" }}
{{- $labels := dict "app.kubernetes.io/name" "sandgate" "app.kubernetes.io/instance" .Release.Name | toJson }}
{{ include "sandgate.configMap" $shape }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  annotations: {{ toJson .Values.central.serviceAccountAnnotations }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{ $labels }}
  annotations: {{ toJson .Values.central.annotations }}
spec:
  replicas: {{ .Values.central.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ merge (fromJson $labels) .Values.central.podLabels | toJson }}
      annotations: {{ merge dict .Values.central.podAnnotations (include "sandgate.annotations" $shape | fromYaml) | toJson }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      # A Service named sandgate would otherwise fill the environment with SANDGATE_ variables.
      enableServiceLinks: false
      {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
      {{- $_ := set $spread "labelSelector" (dict "matchLabels" (fromJson $labels)) }}
      topologySpreadConstraints: {{ .Values.central.topologySpreadConstraints | default (list $spread) | toJson }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values.central $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext: {{ toJson .Values.central.podSecurityContext }}
      containers:
        - {{ include "sandgate.container" $shape | indent 10 | trim }}
      {{- include "sandgate.pod" $shape | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ $labels }}
{{- end }}
