{{/* The parts of our pods. Each helper takes (list $ COMPONENT), unless it says otherwise. */}}

{{/* The operator is the controller's program, and has its values. */}}
{{- define "spread.program" -}}
{{ last . | replace "operator" "controller" }}
{{- end }}

{{/* A Deployment, up to its list of containers. */}}
{{- define "spread.deployment" -}}
{{- $values := get (first .).Values (include "spread.program" .) }}
{{- $selector := dict "matchLabels" (include "spread.selector" . | fromYaml) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "spread.metadata" . | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  {{- if $values.hostNetwork }}
  # A new pod may need the ports that an old one holds.
  strategy:
    rollingUpdate: {maxUnavailable: 1}
  {{- end }}
  selector: {{ toJson $selector }}
  template:
    metadata:
      {{- include "spread.podMetadata" (append . $values) | nindent 6 }}
    spec:
      {{- include "spread.pod" (append . $values) | nindent 6 }}
      {{- /* This is anti-affinity, because a topology spread constraint has no effect where nodes have no zone. */}}
      {{- $apart := list }}
      {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
      {{- $term := dict "topologyKey" . "labelSelector" $selector "matchLabelKeys" (list "pod-template-hash") }}
      {{- $apart = append $apart (dict "weight" 100 "podAffinityTerm" $term) }}
      {{- end }}
      {{- $affinity := dict "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $apart) }}
      {{- $given := $values.affinity | default dict }}
      {{- $nodes := include "spread.over" (list (include "spread.notSpot" . | fromYaml) $given.nodeAffinity) }}
      {{- $_ := set $affinity "nodeAffinity" (fromJson $nodes) }}
      affinity: {{ include "spread.over" (list $affinity (omit $given "nodeAffinity")) }}
      {{- /* The first toleration that matches counts, so the user's come first. Without ours, Kubernetes would add two of 300 s. */}}
      {{- $tolerations := $values.tolerations | default list }}
      {{- range list "not-ready" "unreachable" }}
      {{- $key := print "node.kubernetes.io/" . }}
      {{- $tolerations = append $tolerations (dict "key" $key "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 30) }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      containers:
{{- end }}

{{/* A node affinity that prefers the nodes which Karpenter, EKS, GKE and AKS do not label as spot. */}}
{{- define "spread.notSpot" -}}
preferredDuringSchedulingIgnoredDuringExecution:
  - weight: 100
    preference:
      matchExpressions:
        - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
        - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
        - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
        - {key: cloud.google.com/gke-preemptible, operator: NotIn, values: ["true"]}
        - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
{{- end }}

{{/* Takes (list $ COMPONENT VALUES). */}}
{{- define "spread.podMetadata" -}}
{{- $labels := include "spread.labels" (initial .) | fromYaml -}}
labels: {{ include "spread.strings" (merge $labels ((last .).podLabels | default dict)) }}
{{- with (last .).podAnnotations }}
annotations: {{ include "spread.strings" . }}
{{- end }}
{{- end }}

{{/* What the specs of all pods share; takes (list $ COMPONENT VALUES). */}}
{{- define "spread.pod" -}}
{{- $root := first . -}}
serviceAccountName: {{ include "spread.name" (initial .) }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
priorityClassName: {{ $root.Values.priorityClassName | default (include "spread.name" (list $root "priority")) }}
{{- if (last .).hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
nodeSelector: {{ toJson (last .).nodeSelector }}
{{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $given := dig "podSecurityContext" (dict "runAsUser" 65532 "runAsGroup" 65532) $root.Values.AsMap }}
securityContext: {{ include "spread.over" (list $restricted $given) }}
{{- end }}

{{/* What all containers share; takes $. */}}
{{- define "spread.image" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- $restricted := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
securityContext: {{ include "spread.over" (list $restricted .Values.securityContext) }}
{{- end }}

{{/* A server's container. It ends with the arguments, so that more can follow. */}}
{{- define "spread.container" -}}
{{- $root := first . }}
{{- $values := get $root.Values (include "spread.program" .) -}}
name: {{ last . }}
{{ include "spread.image" $root }}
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
args:
  - --admin-listen={{ $values.bindAddress }}:{{ $values.adminPort }}
  - --log-level={{ $root.Values.logLevel }}
  - --log-format={{ $root.Values.logFormat }}
{{- end }}

{{/* The flags of a component that runs hooks; takes (list $ COMPONENT). */}}
{{- define "spread.hookArgs" -}}
{{- $root := first . -}}
- --cluster-domain={{ $root.Values.hooks.clusterDomain }}
- --secrets-role={{ include "spread.name" (list $root "hook-secrets") }}
- --account={{ $root.Release.Namespace }}:{{ include "spread.name" . }}
{{- if $root.Values.hooks.allowExec }}
- --allow-exec-hooks
{{- end }}
{{- if $root.Values.hooks.allowLoopback }}
- --allow-loopback-hooks
{{- end }}
{{- end }}
