{{/* The parts of the webhook configurations and of the admission policies. */}}

{{/*
The namespaces whose pods we touch; takes $. Leaving out our own lets the webhook's pods start
while it is down.
*/}}
{{- define "spread.namespaceSelector" -}}
{{- $names := dig "skipNamespaces" "names" list .Values.AsMap | default list -}}
matchExpressions:
  - key: kubernetes.io/metadata.name
    operator: NotIn
    values: {{ concat (list .Release.Namespace "kube-system") $names | uniq | toJson }}
  {{- range dig "skipNamespaces" "labels" (list "control-plane") .Values.AsMap }}
  {{- $parts := splitList "=" . }}
  - key: {{ first $parts | quote }}
    {{- if rest $parts }}
    operator: NotIn
    values: {{ rest $parts | toJson }}
    {{- else }}
    operator: DoesNotExist
    {{- end }}
  {{- end }}
{{- end }}

{{/* The pods that the admission policies judge; takes $. It ends with the terms on their labels. */}}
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

{{/* CEL: whether an owner makes pods itself. The webhook leaves the others' alone. Takes the variable's name. */}}
{{- define "spread.makesPods" -}}
!({{ . }}.apiVersion.split('/')[0] + '/' + {{ . }}.kind in ['apps/Deployment', 'argoproj.io/Rollout', 'batch/CronJob'])
{{- end }}

{{/* The labels and annotations of a webhook configuration; takes $. */}}
{{- define "spread.configurationMetadata" -}}
{{- $labels := include "spread.labels" (list $ "webhook") | fromYaml }}
{{- $annotations := .Values.webhook.annotations | default dict | deepCopy }}
{{- if .Values.tls.certManager.enabled }}
{{- $certificate := printf "%s/%s" .Release.Namespace (include "spread.name" (list $ "webhook")) }}
{{- $_ := set $annotations "cert-manager.io/inject-ca-from" $certificate }}
{{- end -}}
labels: {{ include "spread.strings" (merge $labels (.Values.webhook.labels | default dict)) }}
{{- with $annotations }}
annotations: {{ include "spread.strings" . }}
{{- end }}
{{- end }}

{{/*
A webhook's name, and how the API server calls it; takes (list $ NAME PATH).

Helm 4 refuses to set a field that another has written, as the webhook and cert-manager do a
caBundle. So the entries that Helm gives a caBundle have names of their own, and a change of the
certificate's source replaces them whole.
*/}}
{{- define "spread.call" -}}
{{- $root := first . }}
{{- $tls := $root.Values.tls }}
{{- $isSupplied := and $tls.secretName $tls.caBundle (not $tls.certManager.enabled) -}}
name: {{ if $isSupplied }}supplied-ca.{{ end }}{{ index . 1 }}.workloadspread.io
admissionReviewVersions: [v1]
clientConfig:
  service:
    namespace: {{ $root.Release.Namespace }}
    name: {{ include "spread.name" (list $root "webhook") }}
    port: {{ $root.Values.webhook.servicePort }}
    path: {{ last . }}
  {{- if and $tls.caBundle (or $isSupplied $root.Release.IsInstall) }}
  {{- /* It may be PEM in base64 already, as this field has it. */}}
  caBundle: {{ hasPrefix "LS0tLS1" $tls.caBundle | ternary (nospace $tls.caBundle) (b64enc $tls.caBundle) }}
  {{- end }}
{{- end }}

{{/* CEL: whether a field of the spec other than paused differs. Both objects must have a spec. */}}
{{- define "spread.differsBeyondPaused" -}}
oldObject.spec.exists(key, key != 'paused' && !(key in object.spec)) ||
object.spec.exists(key, key != 'paused' && !(key in oldObject.spec && object.spec[key] == oldObject.spec[key]))
{{- end }}

{{/* A match condition that lets a pause begin and end while the webhook is down. */}}
{{- define "spread.notOnlyPaused" -}}
name: not-only-paused
expression: >-
  oldObject == null || !has(object.spec) || !has(oldObject.spec) ||
  object.spec.?paused.orValue(false) == oldObject.spec.?paused.orValue(false) ||
  {{- include "spread.differsBeyondPaused" . | nindent 2 }}
{{- end }}

{{/* The Secret to mount, or nothing if the webhook manages its own; takes $. */}}
{{- define "spread.suppliedSecret" -}}
{{- if .Values.tls.certManager.enabled -}}
{{ .Values.tls.secretName | default (include "spread.name" (list $ "cert-manager")) }}
{{- else -}}
{{ .Values.tls.secretName }}
{{- end -}}
{{- end }}
