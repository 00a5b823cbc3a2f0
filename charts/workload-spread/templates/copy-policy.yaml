{{- if .Values.configSync.enabled }}
{{- $policy := list $ "copies" -}}
# The operator keeps a ConfigMap with each ConfigSync's proven version. It may write no other.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username in {{ include "spread.users" (list $ "operator") }}
  validations:
    - expression: >-
        [object, oldObject].all(one, one == null ||
          one.metadata.name == one.metadata.?labels[?'workloadspread.io/config-sync'].orValue('') + '-proven')
      reason: Forbidden
      message: the operator may write only the ConfigMaps that hold a ConfigSync's proven version
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $policy }}
  validationActions: [Deny]
{{- end }}
