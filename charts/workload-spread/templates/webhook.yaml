{{- $webhook := list $ "webhook" }}
{{- $name := include "spread.name" $webhook }}
{{- $secret := include "spread.suppliedSecret" $ -}}
{{ include "spread.account" $webhook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" $webhook | nindent 2 }}
rules:
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads]
    verbs: [get, list, watch]
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads/status]
    verbs: [update]
  # To find an evicted pod, and to check the ledger.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  # To learn how many pods an owner wants, and to try a patch on its template.
  {{- include "spread.workloadRules" (list $ (list "get")) | nindent 2 }}
  # To keep a pod with its volumes, and to warn of a subset that has no node.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get, list, watch]
  # To warn of a patch that a LimitRange would refuse.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list]
  # To refuse the deletion of a CRD that has objects, and a second Rebalancer for a workload.
  {{- with include "spread.extensions" $ | fromJsonArray }}
  - apiGroups: [workloadspread.io]
    resources: {{ toJson . }}
    verbs: [list]
  {{- end }}
  {{- if .Values.rebalancer.enabled }}
  # To tell the controller of an eviction that is deferred.
  - apiGroups: [workloadspread.io]
    resources: [rebalancers/status]
    verbs: [patch]
  {{- end }}
  {{- if include "spread.hasPolicies" $ }}
  # To make a workload's spread for its first pod, and to reach the namespaces that policies select.
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads]
    verbs: [create]
  - apiGroups: [workloadspread.io]
    resources: [spreadpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # To skip a workload whose patched pods would be refused.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get]
  # An Argo Rollout may take its pod template from one of these.
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [get]
  {{- end }}
  # To keep the scope and the caBundle of its own two configurations.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [00-{{ $name }}, {{ $name }}]
    verbs: [get, list, watch, patch]
---
{{ include "spread.binding" (list $ "recovery" (list "webhook")) }}
rules:
  # To end an outage for which no controller is left.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [{{ include "spread.name" (list $ "outage") }}]
    verbs: [delete]
  {{- if .Values.rebalancer.enabled }}
  # To defer no eviction while the controller is down.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "spread.name" (list $ "controller") }}]
    verbs: [get]
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "spread.metadata" $webhook | nindent 2 }}
spec:
  selector:
    {{- include "spread.selector" $webhook | nindent 4 }}
  ports:
    - name: https
      port: {{ .Values.webhook.servicePort }}
      targetPort: https
---
{{ include "spread.deployment" $webhook }}
        - {{ include "spread.container" $webhook | indent 10 | trim }}
            {{- /* A flag is left out where the value is the program's own default. */}}
            {{- $listen := print .Values.webhook.bindAddress ":" (int .Values.webhook.port) }}
            {{- if ne $listen "[::]:9443" }}
            - --listen={{ $listen }}
            {{- end }}
            {{- if ne (int .Values.webhook.shutdownDelaySeconds) 5 }}
            - --shutdown-delay={{ .Values.webhook.shutdownDelaySeconds }}
            {{- end }}
            - --service={{ $name }}
            - --outage-binding={{ include "spread.name" (list $ "outage") }}
            - --controller-lease={{ if .Values.rebalancer.enabled }}{{ include "spread.name" (list $ "controller") }}{{ end }}
            {{- if ne (.Values.webhook.scope | default "Auto") "All" }}
            - --scope=auto
            {{- end }}
            {{- if include "spread.hasPolicies" $ }}
            - --enable=spread-policy
            {{- end }}
            {{- if $secret }}
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            - --keep-ca-bundle={{ include "spread.suppliedCA" $ }}
            {{- else if ne (int .Values.tls.lifetimeSeconds) 31536000 }}
            - --tls-lifetime={{ int .Values.tls.lifetimeSeconds }}
            {{- end }}
            {{- if .Values.tls.clientCASecretName }}
            - --tls-client-ca=/etc/client-ca/ca.crt
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.webhook.port }}}
            - {name: admin, containerPort: {{ .Values.webhook.adminPort }}}
          {{- $mounts := dict }}
          {{- with $secret }}{{ $_ := set $mounts "tls" . }}{{ end }}
          {{- with .Values.tls.clientCASecretName }}{{ $_ := set $mounts "client-ca" . }}{{ end }}
          {{- if $mounts }}
          volumeMounts:
            {{- range $volume, $_ := $mounts }}
            - {name: {{ $volume }}, mountPath: /etc/{{ $volume }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $volume, $secretName := $mounts }}
        - {name: {{ $volume }}, secret: {secretName: {{ $secretName }}}}
        {{- end }}
          {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.webhook.shutdownDelaySeconds 15 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "spread.metadata" $webhook | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "spread.selector" $webhook | nindent 6 }}
