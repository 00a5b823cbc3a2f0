# Adds to the built-in view role, and so to edit and admin. The only right to write is in pause.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" (list $ "view") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads, workloadspreads/status]
    verbs: [get, list, watch]
  {{- range include "spread.extensions" $ | fromJsonArray }}
  - apiGroups: [workloadspread.io]
    resources: [{{ . }}, {{ . }}/status]
    verbs: [get, list, watch]
  {{- end }}
