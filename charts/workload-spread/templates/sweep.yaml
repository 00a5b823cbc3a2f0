{{- $sweep := list $ "sweep" }}
{{- $name := include "spread.name" $sweep }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $controller := .Values.controller }}
{{- $kinds := include "spread.storedKinds" $ | fromJson }}
{{- /* A mesh's sidecar would keep the pod from ending. */}}
{{- $labels := merge (dict "sidecar.istio.io/inject" "false") ($controller.podLabels | default dict) }}
{{- $annotations := merge (dict "linkerd.io/inject" "disabled") ($controller.podAnnotations | default dict) -}}
# An uninstall takes the controller's rights at once. Afterwards this Job deletes the extra pods of surges,
# and the pods that wait for a node under a spread's rules, and marks our objects as not Ready. It exists only for that moment.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "spread.metadata" $sweep | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" $sweep | nindent 2 }}
  annotations: {{ toJson $hook }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, patch, delete]
  {{- include "spread.markRules" (keys $kinds | sortAlpha) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "spread.clusterMetadata" $sweep | nindent 2 }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ $name }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "spread.metadata" $sweep | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  backoffLimit: 3
  # An install whose image cannot start must not hold up its own removal for long.
  activeDeadlineSeconds: 120
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      {{- include "spread.podMetadata" (append $sweep (dict "podLabels" $labels "podAnnotations" $annotations)) | nindent 6 }}
    spec:
      {{- /* Our PriorityClass has gone by then. */}}
      {{- omit (include "spread.pod" (append $sweep $controller) | fromYaml) "priorityClassName" | toYaml | nindent 6 }}
      tolerations: {{ toJson $controller.tolerations }}
      restartPolicy: Never
      containers:
        - name: sweep
          {{- include "spread.image" $ | nindent 10 }}
          command: [spread-controller]
          args: [--sweep, {{ values $kinds | sortAlpha | join "," | print "--disabled=" | quote }}]
          resources: {{ toJson $controller.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
