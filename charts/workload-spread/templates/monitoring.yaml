{{- $metrics := list $ "metrics" }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: v1
kind: Service
metadata:
  {{- include "spread.metadata" $metrics | nindent 2 }}
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: {{ .Chart.Name }}
    app.kubernetes.io/instance: {{ .Release.Name }}
  ports:
    - {name: admin, port: 8080, targetPort: admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "spread.metadata" $metrics | nindent 2 }}
  {{- range $key, $value := .Values.monitoring.labels }}
    {{ $key }}: {{ quote $value }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "spread.selector" $metrics | nindent 6 }}
  endpoints:
    # The namespace label is the spread's, not ours.
    - {port: admin, honorLabels: true}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "spread.metadata" $metrics | nindent 2 }}
  {{- range $key, $value := .Values.monitoring.labels }}
    {{ $key }}: {{ quote $value }}
  {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
  {{- if has "operator" (include "spread.components" $ | fromJsonArray) }}
  {{- .Files.Get "files/operator-alerts.yaml" | trimPrefix "groups:\n" | nindent 2 }}
  {{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "spread.metadata" (list $ "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  workload-spread.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
