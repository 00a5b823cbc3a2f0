{{- $enabled := include "spread.extensions" $ | fromJsonArray }}
{{- range $enabled }}
---
{{ $.Files.Get (printf "files/%s.yaml" .) }}
{{- end }}
{{- if without $enabled "spreadpolicies" }}
---
# Bound to nobody. A namespace whose hooks name a Secret binds it, as their status then says.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" (list $ "hook-secrets") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
{{- end }}
{{- if .Values.rebalancer.enabled }}
{{- $role := list $ "extensions" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "spread.clusterMetadata" $role | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "spread.name" $role }}
subjects:
  - kind: ServiceAccount
    namespace: {{ .Release.Namespace }}
    name: {{ include "spread.name" (list $ "controller") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" $role | nindent 2 }}
rules:
  {{- include "spread.kindRules" "rebalancers" | nindent 2 }}
  {{- if include "spread.hasPolicies" $ }}
  # For a policy's spec.rebalance.
  - apiGroups: [workloadspread.io]
    resources: [rebalancers]
    verbs: [create, update, delete]
  {{- end }}
  {{- include "spread.execRule" $ | nindent 2 }}
  - apiGroups: [apps]
    resources: [deployments/scale, replicasets/scale, statefulsets/scale]
    verbs: [patch]
{{- end }}
