{{- $controller := list $ "controller" }}
{{- $disabled := include "spread.storedKinds" $ | fromJson }}
{{- range include "spread.extensions" $ | fromJsonArray }}
{{- $_ := unset $disabled . }}
{{- end }}
{{- $outage := include "spread.name" (list $ "outage") -}}
{{ include "spread.account" $controller }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" $controller | nindent 2 }}
rules:
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads]
    verbs: [get, list, watch]
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads/status]
    verbs: [update]
  # To notice that Kruise's CRD, which drops our conditions, has been replaced.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [workloadspreads.apps.kruise.io]
    verbs: [list, watch]
  # Patch to adopt, to rank and to have a replacement join; delete to reschedule.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch, delete]
  # For dry runs, and for the replacements of a surge. An admission policy allows nothing else.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
  {{- if include "spread.surges" $ }}
  # So that a move respects disruption budgets and autoscalers.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list]
  {{- end }}
  # To say on the objects of a disabled kind that nothing acts on them.
  {{- include "spread.markRules" (keys $disabled | sortAlpha) | nindent 2 }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # To tell where a pod can run.
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  # To learn why an owner's pods are refused, and who evicts them.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # To tell whether admission skips a namespace.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list, watch]
  {{- include "spread.workloadRules" (list $ (list "get" "list" "watch")) | nindent 2 }}
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  {{- if include "spread.hasPolicies" $ }}
  # To keep the spreads of policies, and to skip a workload whose patched pods would be refused.
  - apiGroups: [workloadspread.io]
    resources: [spreadpolicies]
    verbs: [get, list, watch]
  - apiGroups: [workloadspread.io]
    resources: [spreadpolicies/status]
    verbs: [update]
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads]
    verbs: [create, update, delete]
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get, list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  # An Argo Rollout may take its pod template from one of these.
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [get, list]
  {{- end }}
  # To make owners that have backed off retry their pods.
  - apiGroups: [apps]
    resources: [replicasets, statefulsets]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [patch]
  - apiGroups: [apps.kruise.io]
    resources: [clonesets, statefulsets]
    verbs: [patch]
  {{- if .Values.strict }}
  # To list each namespace's targets for the second admission policy, on Roles without rules.
  {{- $hold := include "spread.name" (list $ "hold") }}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles]
    verbs: [list, watch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles]
    resourceNames: [{{ $hold }}{{ range untilStep 2 129 1 }}, {{ $hold }}-{{ . }}{{ end }}]
    verbs: [create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicybindings]
    resourceNames: [{{ include "spread.name" (list $ "hold") }}]
    verbs: [list, watch]
  {{- end }}
---
{{ include "spread.role" $controller }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "spread.name" $controller }}]
    verbs: [get, update]
  # A create cannot be limited by name. A dry run of one probes the webhook.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # To set the switches for an outage of the webhook.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [{{ $outage }}]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles]
    resourceNames: [{{ $outage }}]
    verbs: [bind]
---
{{ include "spread.deployment" $controller }}
        - {{ include "spread.container" $controller | indent 10 | trim }}
            - --lease={{ include "spread.name" $controller }}
            {{- with .Values.controller.nodeWaitSeconds }}
            - --node-wait={{ int . }}
            {{- end }}
            - --first-pods={{ dig "controller" "firstPodsSeconds" 60 .Values.AsMap | int }}
            {{- with values $disabled }}
            - --disabled={{ sortAlpha . | join "," }}
            {{- end }}
            - --max-hold={{ dig "holdSeconds" 30 .Values.AsMap | int }}
            - --outage-binding={{ $outage }}
            - --hold-binding={{ if .Values.strict }}{{ include "spread.name" (list $ "hold") }}{{ end }}
            {{- if include "spread.hasPolicies" $ }}
            - --enable=spread-policy
            {{- end }}
            {{- if .Values.rebalancer.enabled }}
            - --enable=rebalancer
            {{- with .Values.rebalancer.maxMoves }}
            - --max-moves={{ int . }}
            {{- end }}
            {{- if hasKey .Values.rebalancer "terminationTaints" }}
            - --termination-taints={{ join "," .Values.rebalancer.terminationTaints }}
            {{- end }}
            {{- include "spread.hookArgs" $controller | nindent 12 }}
            {{- end }}
          ports:
            - {name: admin, containerPort: {{ .Values.controller.adminPort }}}
