{{- if .Values.statefulGrid.enabled }}
{{- /* A Scale has no labels, so the second policy finds its StatefulSet among its parameters. */}}
{{- range $name, $set := dict "unit-size" "oldObject" "unit-scale" "params" }}
{{- $policy := list $ $name }}
{{- $isScale := eq $set "params" }}
---
# Refuses to resize a grid's unit by hand, if that would remove pods undrained or delete claims.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  failurePolicy: Ignore
  {{- if $isScale }}
  paramKind: {apiVersion: apps/v1, kind: StatefulSet}
  {{- end }}
  matchConstraints:
    resourceRules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [statefulsets{{ if $isScale }}/scale{{ end }}]
        operations: [UPDATE]
    {{- if not $isScale }}
    objectSelector:
      matchLabels: {workloadspread.io/guarded: "true"}
    {{- end }}
  variables:
    - name: grids
      expression: {{ $set }}.metadata.?ownerReferences.orValue([]).filter(o, o.kind == 'StatefulGrid')
  validations:
    - expression: >-
        {{ $set }}.metadata.name != request.name ||
        object.?spec.?replicas.orValue(0) == oldObject.?spec.?replicas.orValue(0) ||
        size(variables.grids) == 0 ||
        request.options.?fieldManager.orValue('') == 'workloadspread-grid'
      reason: Forbidden
      messageExpression: >-
        'StatefulGrid ' + variables.grids[0].name + ' sets the size of ' + request.name +
        ', so that no data is lost; change replicas in the grid, and remove any autoscaler of this StatefulSet'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $policy }}
  validationActions: [Deny]
  {{- if $isScale }}
  paramRef:
    selector:
      matchLabels: {workloadspread.io/guarded: "true"}
    parameterNotFoundAction: Allow
  {{- end }}
{{- end }}
{{- end }}
