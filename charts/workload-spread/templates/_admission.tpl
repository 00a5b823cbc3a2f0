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

{{/* CEL: the user names of some of our accounts, as a list; takes (list $ COMPONENT...). */}}
{{- define "spread.users" -}}
{{- $root := first . }}
{{- $names := list }}
{{- range rest . }}
{{- $names = append $names (printf "system:serviceaccount:%s:%s" $root.Release.Namespace (include "spread.name" (list $root .))) }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/*
The pods that the admission policies judge; takes $. It ends with the terms on their labels, so that an
admission policy can add a term.
*/}}
{{- define "spread.uncheckedPods" -}}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  namespaceSelector:
    {{- include "spread.namespaceSelector" . | nindent 4 }}
  # The webhook puts this label on the pods that it places, and on the few others that need it.
  objectSelector:
    matchExpressions:
      - {key: workloadspread.io/checked, operator: DoesNotExist}
{{- end }}

{{/* CEL: whether an owner makes its pods itself; takes the name of the owner's variable. A pod that names
a Deployment as its controller is another program's, and the webhook does not place it. */}}
{{- define "spread.makesPods" -}}
!({{ . }}.apiVersion.split('/')[0] + '/' + {{ . }}.kind in ['apps/Deployment', 'argoproj.io/Rollout', 'batch/CronJob'])
{{- end }}

{{/*
CEL: whether a switch for an outage is on; takes (list $ NAME), and may take CEL for the namespace of
the switch after that. outage.yaml says how the switches work.
*/}}
{{- define "spread.switch" -}}
{{- $ours := squote (first .).Release.Namespace -}}
authorizer.serviceAccount({{ slice . 2 | first | default $ours }}, 'outage.{{ index . 1 }}')
.group('workloadspread.io').resource('outages').namespace({{ $ours }}).check('declare').allowed()
{{- end }}

{{/*
CEL: whether the pod is never held; takes $. The webhook may need such a pod to come back: the network,
DNS or a node autoscaler. As a match condition it would cost a further evaluation for each spread.
*/}}
{{- define "spread.isCritical" -}}
object.spec.?priorityClassName.orValue('') in ['system-cluster-critical', 'system-node-critical']
{{- end }}

{{/* CEL: whether the controller has lifted the hold for this pod's namespace; takes $. */}}
{{- define "spread.isLifted" -}}
({{ include "spread.switch" (list $ "release-all") }} ||
{{ include "spread.switch" (list $ "release" "request.namespace") }})
{{- end }}

{{/*
A match condition that stops the calls to a webhook that hangs; takes $. We never turn the switch
"never" on. If it is on all the same, the cluster allows every account everything, so "skip-calls"
means nothing and the calls go on.
*/}}
{{- define "spread.notHung" -}}
name: not-hung
expression: >-
  !{{ include "spread.switch" (list $ "skip-calls") | indent 2 | trim }} ||
  {{- include "spread.switch" (list $ "never") | nindent 2 }}
{{- end }}

{{/* The labels and annotations of a webhook configuration; takes $. */}}
{{- define "spread.configurationMetadata" -}}
{{- $labels := include "spread.labels" (list $ "webhook") | fromYaml }}
{{- $annotations := .Values.webhook.annotations | default dict | deepCopy }}
{{- if include "spread.suppliedSecret" $ }}
{{- /* During a rollout, old replicas may still manage their own certificate. This tells them not to restore its Secret. */}}
{{- $_ := set $annotations "workloadspread.io/certificate" "supplied" }}
{{- end -}}
labels: {{ include "spread.strings" (merge $labels (.Values.webhook.labels | default dict)) }}
{{- with $annotations }}
annotations: {{ include "spread.strings" . }}
{{- end }}
{{- end }}

{{/* In base64, the CA that was supplied with a Secret, if any; takes $. It may be given in base64. */}}
{{- define "spread.suppliedCA" -}}
{{- $tls := .Values.tls }}
{{- if and $tls.secretName $tls.caBundle (not $tls.certManager.enabled) }}
{{- hasPrefix "LS0tLS1" $tls.caBundle | ternary (nospace $tls.caBundle) (b64enc $tls.caBundle) }}
{{- end }}
{{- end }}

{{/*
The caBundle to render, if any; takes $.

The webhook keeps that field, so that it trusts the old and the new replicas of a rollout. Helm would
overwrite it, or remove it once it is no longer rendered. So it is rendered only where nothing can be
looked up, as by `helm template`, and for entries that replace the supplied-ca ones of version 0.1.0.
*/}}
{{- define "spread.firstCA" -}}
{{- with include "spread.suppliedCA" $ }}
{{- $found := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "" }}
{{- if or (not $found) (toJson $found | contains "\"supplied-ca.probe.workloadspread.io\"") }}{{ . }}{{ end }}
{{- end }}
{{- end }}

{{/* A webhook's name, and how the API server calls it; takes (list $ NAME PATH CA). */}}
{{- define "spread.call" -}}
{{- $root := first . -}}
name: {{ index . 1 }}.workloadspread.io
admissionReviewVersions: [v1]
clientConfig:
  service:
    namespace: {{ $root.Release.Namespace }}
    name: {{ include "spread.name" (list $root "webhook") }}
    port: {{ $root.Values.webhook.servicePort }}
    path: {{ index . 2 }}
  {{- with last . }}
  caBundle: {{ . }}
  {{- end }}
{{- end }}

{{/* CEL: whether two maps differ in any key but some; takes (list OLD NEW KEYS), each as CEL. */}}
{{- define "spread.differs" -}}
{{- $old := first . }}
{{- $new := index . 1 -}}
{{ $old }}.exists(key, !(key in {{ last . }} || key in {{ $new }})) ||
{{ $new }}.exists(key, !(key in {{ last . }} || (key in {{ $old }} && {{ $new }}[key] == {{ $old }}[key])))
{{- end }}

{{/* CEL: whether a policy has a spec.rebalance before and after, in which nothing but paused may differ. */}}
{{- define "spread.onlyFreezeDiffers" -}}
[oldObject, object].all(one, has(one.spec.rebalance) && one.spec.rebalance != null) && !(
  {{- include "spread.differs" (list "oldObject.spec.rebalance" "object.spec.rebalance" "['paused']") | nindent 2 }})
{{- end }}

{{/* A match condition that lets a pause or a freeze begin and end while the webhook is down. */}}
{{- define "spread.notOnlyPaused" -}}
name: not-only-paused
expression: >-
  oldObject == null || !has(object.spec) || !has(oldObject.spec) ||
  (object.spec.?paused.orValue(false) == oldObject.spec.?paused.orValue(false) &&
    oldObject.spec.?rebalance == object.spec.?rebalance) ||
  (oldObject.spec.?rebalance != object.spec.?rebalance && !(
    {{- include "spread.onlyFreezeDiffers" . | nindent 4 }})) ||
  {{- include "spread.differs" (list "oldObject.spec" "object.spec" "['paused', 'rebalance']") | nindent 2 }}
{{- end }}

{{/* The Secret to mount, or nothing if the webhook manages its own; takes $. */}}
{{- define "spread.suppliedSecret" -}}
{{- if .Values.tls.certManager.enabled -}}
{{ .Values.tls.secretName | default (include "spread.name" (list $ "cert-manager")) }}
{{- else -}}
{{ .Values.tls.secretName }}
{{- end -}}
{{- end }}
