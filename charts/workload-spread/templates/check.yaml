{{- $check := list $ "check" }}
{{- $controller := include "spread.name" (list $ "controller") }}

{{/* A pod that ends once the release works, and runs where the webhook can; takes (list $ SECONDS). */}}
{{- define "spread.checkPod" -}}
{{- $root := first . }}
{{- $webhook := $root.Values.webhook -}}
{{ include "spread.pod" (list $root "check" $webhook) }}
tolerations: {{ toJson $webhook.tolerations }}
affinity: {{ pick ($webhook.affinity | default dict) "nodeAffinity" | toJson }}
restartPolicy: Never
containers:
  - name: check
    {{- include "spread.image" $root | nindent 4 }}
    command: [spread-controller]
    env:
      - {name: POD_NAMESPACE, value: {{ quote $root.Release.Namespace }}}
    args:
      - --check={{ last . }}
      - --lease={{ if $root.Values.controller.replicas }}{{ include "spread.name" (list $root "controller") }}{{ end }}
    resources: {{ toJson $webhook.resources }}
    terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- /* A mesh's sidecar would keep the pod from ending. */}}
{{- $labels := merge (dict "sidecar.istio.io/inject" "false") (.Values.webhook.podLabels | default dict) }}
{{- $annotations := merge (dict "linkerd.io/inject" "disabled") (.Values.webhook.podAnnotations | default dict) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "spread.metadata" $check | nindent 2 }}
---
{{ include "spread.role" $check }}
rules:
  # For dry runs. A spread in this namespace would place nothing.
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $controller }}]
    verbs: [get]
{{- if and .Values.webhook.replicas (dig "installCheck" "enabled" true .Values.AsMap) }}
---
# Not after an upgrade, which must work while the webhook is down.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "spread.metadata" $check | nindent 2 }}
  annotations:
    helm.sh/hook: post-install
    # Argo CD cannot tell an install from an upgrade, and would run it after every sync.
    argocd.argoproj.io/hook: Skip
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      {{- include "spread.podMetadata" (append $check (dict "podLabels" $labels "podAnnotations" $annotations)) | nindent 6 }}
    spec:
      {{- include "spread.checkPod" (list $ 600) | nindent 6 }}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  namespace: {{ .Release.Namespace }}
  name: {{ include "spread.name" (list $ "test") }}
  {{- $annotations = merge (dict "helm.sh/hook" "test") $annotations }}
  {{- include "spread.podMetadata" (append $check (dict "podLabels" $labels "podAnnotations" $annotations)) | nindent 2 }}
spec:
  {{- include "spread.checkPod" (list $ 30) | nindent 2 }}
