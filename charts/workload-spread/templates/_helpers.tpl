{{/*
Each helper takes (list $ COMPONENT), unless it says otherwise. An upgrade with --reuse-values does not
see values.yaml, so a value that any earlier release lacked has its default in the templates too. An
installation that was always upgraded in that way still has only the values of its first release.
*/}}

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

{{/* The components that run, as a JSON list; takes $. */}}
{{- define "spread.components" -}}
{{- $hasOperator := or .Values.statefulGrid.enabled .Values.configSync.enabled }}
{{- list "webhook" "controller" (ternary "operator" "" $hasOperator) | compact | toJson }}
{{- end }}

{{/* The rules for serving a kind of our own; takes its resource. */}}
{{- define "spread.kindRules" -}}
- apiGroups: [workloadspread.io]
  resources: [{{ . }}]
  verbs: [list, watch, patch]
- apiGroups: [workloadspread.io]
  resources: [{{ . }}/status]
  verbs: [update]
# What hooks name, but for Secrets. A namespace grants those by binding RELEASE-hook-secrets.
- apiGroups: [""]
  resources: [configmaps, services]
  verbs: [get]
{{- end }}

{{/* The right to run the commands of hooks, if they are allowed; takes $. */}}
{{- define "spread.execRule" -}}
{{- if .Values.hooks.allowExec -}}
- apiGroups: [""]
  resources: [pods/exec]
  verbs: [create]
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

{{/* Rules that grant these verbs on every kind of workload; takes (list $ VERBS). */}}
{{- define "spread.workloadRules" -}}
{{- $verbs := last . | toJson -}}
- apiGroups: [apps]
  resources: [deployments, replicasets, statefulsets]
  verbs: {{ $verbs }}
- apiGroups: [batch]
  resources: [jobs, cronjobs]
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

{{/* "true" if SpreadPolicies are served, and otherwise nothing; takes $. */}}
{{- define "spread.hasPolicies" -}}
{{ if dig "spreadPolicy" "enabled" true .Values.AsMap }}true{{ end }}
{{- end }}

{{/* The resources of our own kinds that are enabled, as a JSON list; takes $. */}}
{{- define "spread.extensions" -}}
{{- $enabled := list }}
{{- range $value := list "rebalancer" "statefulGrid" "configSync" }}
{{- if (get $.Values $value).enabled }}
{{- $enabled = append $enabled (printf "%ss" (lower $value)) }}
{{- end }}
{{- end }}
{{- if include "spread.hasPolicies" $ }}
{{- $enabled = append $enabled "spreadpolicies" }}
{{- end }}
{{- toJson $enabled }}
{{- end }}

{{/* "true" if the controller may start the replacement of a pod, and otherwise nothing; takes $. */}}
{{- define "spread.surges" -}}
{{ if or .Values.rebalancer.enabled (dig "controller" "firstPodsSeconds" 60 .Values.AsMap | int) }}true{{ end }}
{{- end }}

{{/* Our own kinds that can have objects, as a JSON map from the resource to its name in a flag; takes $. */}}
{{- define "spread.storedKinds" -}}
{{- $enabled := include "spread.extensions" $ | fromJsonArray }}
{{- $stored := dict }}
{{- range $kind := list "Rebalancer" "StatefulGrid" "ConfigSync" }}
{{- $resource := printf "%ss" (lower $kind) }}
{{- if or (has $resource $enabled) ($.Capabilities.APIVersions.Has (print "workloadspread.io/v1alpha1/" $kind)) }}
{{- $_ := set $stored $resource (kebabcase $kind) }}
{{- end }}
{{- end }}
{{- /* Policies are on by default, so whoever turns them off may have some. */}}
{{- set $stored "spreadpolicies" "spread-policy" | toJson }}
{{- end }}

{{/* The rules for marking the objects of kinds that nothing serves; takes a list of their resources. */}}
{{- define "spread.markRules" -}}
{{- range . }}
- apiGroups: [workloadspread.io]
  resources: [{{ . }}]
  verbs: [list]
- apiGroups: [workloadspread.io]
  resources: [{{ . }}/status]
  verbs: [update]
{{- end }}
{{- end }}

{{/* The map OURS with the keys of GIVEN written over it, as JSON; takes (list OURS GIVEN). A null removes its key. */}}
{{- define "spread.over" -}}
{{- $result := first . }}
{{- range $key, $value := last . }}
{{- $result = kindIs "invalid" $value | ternary (omit $result $key) (set $result $key $value) }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{/* Labels or annotations as JSON. --set makes a boolean of "true", which Kubernetes refuses there. */}}
{{- define "spread.strings" -}}
{{- $result := dict }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $result $key (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- end }}
{{- toJson $result }}
{{- end }}
