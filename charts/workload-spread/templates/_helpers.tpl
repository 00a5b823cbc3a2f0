{{/* Each helper takes (list $ COMPONENT), unless it says otherwise. */}}

{{- define "spread.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "spread.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "spread.labels" -}}
{{ include "spread.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "spread.clusterMetadata" -}}
name: {{ include "spread.name" . }}
labels:
  {{- include "spread.labels" . | nindent 2 }}
{{- end }}

{{- define "spread.metadata" -}}
namespace: {{ (first .).Release.Namespace }}
{{ include "spread.clusterMetadata" . }}
{{- end }}

{{/* A service account, bound to the ClusterRole of its name. */}}
{{- define "spread.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "spread.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "spread.clusterMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "spread.name" . }}
subjects:
  - kind: ServiceAccount
    namespace: {{ (first .).Release.Namespace }}
    name: {{ include "spread.name" . }}
{{- end }}

{{/* The operator is the controller's program, and has its values. */}}
{{- define "spread.program" -}}
{{ last . | replace "operator" "controller" }}
{{- end }}

{{/* The components that run, as a JSON list; takes $. */}}
{{- define "spread.components" -}}
{{- $hasOperator := or .Values.statefulGrid.enabled .Values.configSync.enabled }}
{{- list "webhook" "controller" (ternary "operator" "" $hasOperator) | compact | toJson }}
{{- end }}

{{/* The flags of a component that runs hooks; takes $. */}}
{{- define "spread.hookArgs" -}}
- --cluster-domain={{ .Values.hooks.clusterDomain }}
{{- if .Values.hooks.allowLoopback }}
- --allow-loopback-hooks
{{- end }}
{{- end }}

{{/* The rules for serving a kind of our own; takes its resource. */}}
{{- define "spread.kindRules" -}}
- apiGroups: [workloadspread.io]
  resources: [{{ . }}]
  verbs: [list, watch, patch]
- apiGroups: [workloadspread.io]
  resources: [{{ . }}/status]
  verbs: [update]
# What hooks name. Secrets are never listed or watched.
- apiGroups: [""]
  resources: [secrets, configmaps, services]
  verbs: [get]
{{- end }}

{{- define "spread.pod" -}}
serviceAccountName: {{ include "spread.name" . }}
{{- $values := get (first .).Values (include "spread.program" .) }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with (first .).Values.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{/* What all containers share. It ends with the arguments, so that more can follow. */}}
{{- define "spread.container" -}}
{{- $root := first . }}
{{- $values := get $root.Values (include "spread.program" .) -}}
name: {{ last . }}
image: {{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
command: [spread-{{ include "spread.program" . }}]
env:
  - name: POD_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
livenessProbe:
  httpGet: {path: /healthz, port: admin}
readinessProbe:
  httpGet: {path: /readyz, port: admin}
  periodSeconds: 2
resources:
  {{- toYaml $values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
args:
  - --admin-listen={{ $values.bindAddress }}:{{ $values.adminPort }}
  - --log-level={{ $root.Values.logLevel }}
  - --log-format={{ $root.Values.logFormat }}
{{- end }}

{{/*
The namespaces whose pods we touch; takes $. Leaving out our own lets the webhook's pods start
while it is down.
*/}}
{{- define "spread.namespaceSelector" -}}
matchExpressions:
  - key: kubernetes.io/metadata.name
    operator: NotIn
    values: {{ list .Release.Namespace "kube-system" | uniq | toJson }}
  - key: control-plane
    operator: DoesNotExist
{{- end }}

{{/* The pods that the admission policies judge; takes $. */}}
{{- define "spread.uncheckedPods" -}}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  namespaceSelector:
    {{- include "spread.namespaceSelector" . | nindent 4 }}
  # The first policy runs once per spread in the namespace. The webhook's label spares a pod that.
  objectSelector:
    matchExpressions:
      - {key: workloadspread.io/checked, operator: DoesNotExist}
{{- end }}

{{/* How the API server calls the webhook; takes (list $ PATH BASE64_CA). */}}
{{- define "spread.call" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
clientConfig:
  service:
    namespace: {{ $root.Release.Namespace }}
    name: {{ include "spread.name" (list $root "webhook") }}
    port: {{ $root.Values.webhook.servicePort }}
    path: {{ index . 1 }}
  {{- with last . }}
  caBundle: {{ . }}
  {{- end }}
{{- end }}

{{/* A Role of the component's name, bound to its account. Its rules follow. */}}
{{- define "spread.role" -}}
{{ include "spread.binding" (append . (list (last .))) }}
{{- end }}

{{/* The same for the accounts of several components; takes (list $ NAME COMPONENTS). */}}
{{- define "spread.binding" -}}
{{- $root := first . }}
{{- $role := initial . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "spread.metadata" $role | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "spread.name" $role }}
subjects:
  {{- range last . }}
  - kind: ServiceAccount
    namespace: {{ $root.Release.Namespace }}
    name: {{ include "spread.name" (list $root .) }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "spread.metadata" $role | nindent 2 }}
{{- end }}

{{/* The Secret to mount, or nothing if the webhook manages its own; takes $. */}}
{{- define "spread.suppliedSecret" -}}
{{- if .Values.tls.certManager.enabled -}}
{{ .Values.tls.secretName | default (include "spread.name" (list $ "cert-manager")) }}
{{- else -}}
{{ .Values.tls.secretName }}
{{- end -}}
{{- end }}

{{/* Asks cert-manager for a configuration's caBundle; takes $. */}}
{{- define "spread.injectCA" -}}
{{- if .Values.tls.certManager.enabled -}}
annotations:
  cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ include "spread.name" (list $ "webhook") }}
{{- end -}}
{{- end }}

{{/* Rules that grant these verbs on every kind of workload; takes (list $ VERBS). */}}
{{- define "spread.workloadRules" -}}
{{- $verbs := last . | toJson -}}
- apiGroups: [apps]
  resources: [deployments, replicasets, statefulsets]
  verbs: {{ $verbs }}
- apiGroups: [batch]
  resources: [jobs]
  verbs: {{ $verbs }}
- apiGroups: [apps.kruise.io]
  resources: [clonesets, statefulsets]
  verbs: {{ $verbs }}
- apiGroups: [argoproj.io]
  resources: [rollouts]
  verbs: {{ $verbs }}
{{- range (first .).Values.customWorkloads }}
{{- range prepend (.subResources | default list) . }}
- apiGroups: [{{ quote .group }}]
  resources: [{{ .resource }}]
  verbs: {{ $verbs }}
{{- end }}
- apiGroups: [{{ quote .group }}]
  resources: [{{ .resource }}/scale]
  verbs: [get]
{{- end }}
{{- end }}

{{/* The enabled kinds of our own, as a JSON list; takes $. */}}
{{- define "spread.extensions" -}}
{{- $enabled := list }}
{{- range $value := list "rebalancer" "statefulGrid" "configSync" }}
{{- if (get $.Values $value).enabled }}
{{- $enabled = append $enabled (dict "flag" (kebabcase $value) "resource" (printf "%ss" (lower $value))) }}
{{- end }}
{{- end }}
{{- toJson $enabled }}
{{- end }}
