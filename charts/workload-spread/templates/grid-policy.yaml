{{- if .Values.statefulGrid.enabled }}
{{- $policy := list $ "unit-size" -}}
# Refuses an edit that resizes or renumbers a grid's unit, if that would remove pods undrained or delete claims.
# The webhook does the same for the scale subresource, which has no labels.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [statefulsets], operations: [UPDATE]}
    objectSelector:
      matchLabels: {workloadspread.io/guarded: "true"}
  variables:
    - name: grids
      expression: oldObject.metadata.?ownerReferences.orValue([]).filter(o, o.kind == 'StatefulGrid')
  validations:
    - expression: >-
        (object.?spec.?replicas.orValue(0) == oldObject.?spec.?replicas.orValue(0) &&
          object.?spec.?ordinals.?start.orValue(0) == oldObject.?spec.?ordinals.?start.orValue(0)) ||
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
{{- end }}
