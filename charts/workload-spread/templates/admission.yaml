{{- $webhook := list $ "webhook" }}
{{- $name := include "spread.name" $webhook }}
{{- $ca := include "spread.firstCA" $ }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Webhooks run in order of name, and Kruise's SidecarSet should see the subset's labels.
  name: 00-{{ $name }}
  {{- include "spread.configurationMetadata" $ | nindent 2 }}
webhooks:
  - {{ include "spread.call" (list $ "create.pod" "/mutate-pod" $ca) | indent 4 | trim }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    # Our outage must never block another workload. The admission policy holds our own.
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    # So that a patch can apply to a container that a later webhook injects.
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      {{- include "spread.namespaceSelector" $ | nindent 6 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - {{ include "spread.notHung" $ | indent 8 | trim }}
    {{- if ne (.Values.webhook.scope | default "Auto") "All" }}
      # While this condition is here, the webhook adds a condition that lists the namespaces with spreads,
      # both here and in the entry for deletions.
      - {name: workloadspread.io/may-narrow, expression: "true"}
    {{- end }}
  # The controller learns from a dry run of such a Lease whether the API server can call the webhook.
  - {{ include "spread.call" (list $ "probe" "/validate-workloadspread" $ca) | indent 4 | trim }}
    # Shorter than the controller waits for an answer, so that it hears the cause.
    timeoutSeconds: 5
    failurePolicy: Fail
    sideEffects: None
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    objectSelector:
      matchLabels: {workloadspread.io/probe: "true"}
    rules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE]}
  {{- if include "spread.hasPolicies" $ }}
  # When a team makes a generated object its own, the object must not be deleted with its former policy.
  # If this call fails, the controller removes the owner reference later.
  - {{ include "spread.call" (list $ "release" "/release" $ca) | indent 4 | trim }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    failurePolicy: Ignore
    sideEffects: None
    objectSelector:
      matchExpressions:
        - {key: workloadspread.io/policy, operator: Exists}
    rules:
      - {apiGroups: [apps.kruise.io], apiVersions: ["*"], resources: [workloadspreads], operations: [UPDATE]}
      - {apiGroups: [workloadspread.io], apiVersions: ["*"], resources: [rebalancers], operations: [UPDATE]}
    matchConditions:
      - name: generated-and-not-by-us
        expression: >-
          'workloadspread.io/generated' in oldObject.metadata.?annotations.orValue({}) &&
          !(request.userInfo.username in {{ include "spread.users" (list $ "controller") }})
      - {{ include "spread.notHung" $ | indent 8 | trim }}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $name }}
  {{- include "spread.configurationMetadata" $ | nindent 2 }}
webhooks:
  - {{ include "spread.call" (list $ "delete.pod" "/validate-pod" $ca) | indent 4 | trim }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    namespaceSelector:
      {{- include "spread.namespaceSelector" $ | nindent 6 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
    matchConditions:
      - {{ include "spread.notHung" $ | indent 8 | trim }}
      # An eviction says nothing about its pod, so all of them come to us.
      - name: eviction-or-placed-pod
        expression: >-
          oldObject == null || (
            !has(oldObject.metadata.deletionTimestamp) &&
            has(oldObject.metadata.annotations) &&
            'apps.kruise.io/matched-workloadspread' in oldObject.metadata.annotations)
      # These delete by the hundred, and leave no slot that anyone wants filled.
      - name: not-a-scale-in
        expression: >-
          !(request.userInfo.username in [
            'system:serviceaccount:kube-system:replicaset-controller',
            'system:serviceaccount:kube-system:namespace-controller',
            'system:serviceaccount:kube-system:generic-garbage-collector'])
  - {{ include "spread.call" (list $ "validate" "/validate-workloadspread" $ca) | indent 4 | trim }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    rules:
      - apiGroups: [apps.kruise.io]
        apiVersions: ["*"]
        resources: [workloadspreads]
        operations: [CREATE, UPDATE]
    matchConditions:
      # A deleted spread's finalizers must be removable while the webhook is down.
      - name: not-being-deleted
        expression: oldObject == null || !has(oldObject.metadata.deletionTimestamp)
      - {{ include "spread.notOnlyPaused" $ | indent 8 | trim }}
      {{- if include "spread.hasPolicies" $ }}
      # We generate a spread only from a policy that was validated, and have checked it against its target.
      - name: not-generated
        expression: >-
          !(request.userInfo.username in {{ include "spread.users" (list $ "webhook" "controller") }})
      {{- end }}
  {{- with include "spread.extensions" $ | fromJsonArray }}
  - {{ include "spread.call" (list $ "extensions" "/validate-extension" $ca) | indent 4 | trim }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    rules:
      {{- range . }}
      - {apiGroups: [workloadspread.io], apiVersions: ["*"], resources: [{{ . }}], operations: [CREATE, UPDATE]}
      {{- end }}
    matchConditions:
      # A finalizer must come and go while the webhook is down.
      - name: new-spec
        expression: oldObject == null || object.spec != oldObject.spec
      - {{ include "spread.notOnlyPaused" $ | indent 8 | trim }}
  {{- end }}
  # Helm and kubectl delete a CRD along with the rest of a release, and all its objects would go with it.
  - {{ include "spread.call" (list $ "keep-objects" "/guard" $ca) | indent 4 | trim }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    failurePolicy: Fail
    sideEffects: None
    rules:
      - {apiGroups: [apiextensions.k8s.io], apiVersions: [v1], resources: [customresourcedefinitions], operations: [DELETE]}
    matchConditions:
      {{- $definitions := list "workloadspreads.apps.kruise.io" }}
      {{- range include "spread.extensions" $ | fromJsonArray }}
      {{- $definitions = append $definitions (printf "%s.workloadspread.io" .) }}
      {{- end }}
      - name: ours-and-not-allowed
        expression: >-
          oldObject.metadata.name in {{ toJson $definitions }} &&
          !has(oldObject.metadata.deletionTimestamp) &&
          oldObject.metadata.?annotations[?'workloadspread.io/allow-deletion'].orValue('') != 'true'
  {{- if .Values.statefulGrid.enabled }}
  - {{ include "spread.call" (list $ "unit-scale" "/guard" $ca) | indent 4 | trim }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    failurePolicy: Fail
    sideEffects: None
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [statefulsets/scale], operations: [UPDATE]}
    matchConditions:
      - name: resizes-a-unit
        expression: >-
          oldObject.?status.?selector.orValue('').contains('workloadspread.io/grid=') &&
          object.?spec.?replicas.orValue(0) != oldObject.?spec.?replicas.orValue(0)
  {{- end }}
