{{- /* An upgrade with --reuse-values has no such value. */}}
{{- if dig "flowControl" "enabled" true .Values.AsMap }}
{{- $controller := include "spread.name" (list $ "controller") -}}
# A create holds its seat in the API server while it waits for the webhook, and so for the webhook's
# own requests. Those must not queue behind it, nor behind the controller's writes to pods.
{{- range $component, $shares := dict "webhook" 20 "controller" 10 }}
{{- $own := list $ $component }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  {{- include "spread.clusterMetadata" $own | nindent 2 }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ $shares }}
    lendablePercent: 50
    limitResponse:
      type: Queue
      queuing: {queues: 16, handSize: 4, queueLengthLimit: 250}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "spread.clusterMetadata" $own | nindent 2 }}
spec:
  matchingPrecedence: 1000
  priorityLevelConfiguration:
    name: {{ include "spread.name" $own }}
  distinguisherMethod:
    type: ByNamespace
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {namespace: {{ $.Release.Namespace | quote }}, name: {{ include "spread.name" $own }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
---
{{- end }}
# The Lease is renewed where Kubernetes renews its own.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "spread.clusterMetadata" (list $ "lease") | nindent 2 }}
spec:
  matchingPrecedence: 990
  priorityLevelConfiguration:
    name: leader-election
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {namespace: {{ .Release.Namespace | quote }}, name: {{ $controller }}}
        - kind: ServiceAccount
          serviceAccount: {namespace: {{ .Release.Namespace | quote }}, name: {{ include "spread.name" (list $ "operator") }}}
      resourceRules:
        - verbs: [get, update]
          apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: [{{ .Release.Namespace | quote }}]
{{- end }}
