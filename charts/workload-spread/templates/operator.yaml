{{- if has "operator" (include "spread.components" $ | fromJsonArray) }}
{{- $operator := list $ "operator" }}
{{- $controller := include "spread.name" (list $ "controller") -}}
# StatefulGrids and ConfigSyncs have a process of their own, so that no fault of theirs stops a spread.
{{ include "spread.account" $operator }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" $operator | nindent 2 }}
rules:
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  {{- include "spread.execRule" $ | nindent 2 }}
  {{- if .Values.statefulGrid.enabled }}
  {{- include "spread.kindRules" "statefulgrids" | nindent 2 }}
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, delete]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, patch]
  # To keep pods from a template that names a missing object. Whoever makes StatefulSets can mount any Secret.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  {{- end }}
  {{- if .Values.configSync.enabled }}
  {{- include "spread.kindRules" "configsyncs" | nindent 2 }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  # To keep the proven copies. An admission policy confines it to those.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, update]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, create, delete]
  # For onRestartKeys: Rollout.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [get, patch]
  {{- end }}
---
{{ include "spread.role" $operator }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "spread.name" $operator }}]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $controller }}]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
{{ include "spread.deployment" $operator }}
        - {{ include "spread.container" $operator | indent 10 | trim }}
            - --lease={{ include "spread.name" $operator }}
            - --beside={{ $controller }}
            {{- with .Values.controller.nodeWaitSeconds }}
            - --node-wait={{ int . }}
            {{- end }}
            {{- if .Values.statefulGrid.enabled }}
            - --enable=stateful-grid
            {{- end }}
            {{- if .Values.configSync.enabled }}
            - --enable=config-sync
            {{- end }}
            {{- include "spread.hookArgs" $operator | nindent 12 }}
          ports:
            - {name: admin, containerPort: {{ .Values.controller.adminPort }}}
{{- end }}
