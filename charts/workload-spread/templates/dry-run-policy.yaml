{{- $policy := list $ "dry-runs" -}}
# The controller tries pods as dry runs. RBAC cannot tell those from real creates, and this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username in {{ include "spread.users" (list $ "controller") }}
  validations:
    - expression: request.dryRun
      reason: Forbidden
      message: the controller of WorkloadSpreads may create pods only as dry runs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $policy }}
  validationActions: [Deny]
