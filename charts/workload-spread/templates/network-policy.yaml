{{- if .Values.networkPolicy.enabled }}
{{- range $component := include "spread.components" $ | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "spread.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "spread.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: admin}]
      from: {{ toJson $.Values.networkPolicy.metricsFrom }}
    {{- if eq $component "webhook" }}
    # The API server is not a pod, and its address is not the chart's to know.
    - ports: [{port: https}]
    {{- end }}
{{- end }}
{{- end }}
