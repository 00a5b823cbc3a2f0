{{- $policy := list $ "creates" -}}
# The controller tries pods as dry runs, and starts the replacements of a surge. RBAC cannot tell those
# from any other pod, and this does.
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
    {{- if include "spread.surges" $ }}
    # The webhook adds the label once it has placed the pod, and compared it with its ReplicaSet's template.
    - expression: >-
        request.dryRun || (
          'workloadspread.io/replaces' in object.metadata.?annotations.orValue({}) &&
          ['pod-template-hash', 'workloadspread.io/checked'].all(key, key in object.metadata.?labels.orValue({})) &&
          object.metadata.?ownerReferences.orValue([]).exists(owner,
            owner.apiVersion == 'apps/v1' && owner.kind == 'Deployment' && owner.?controller.orValue(false)) &&
          !(request.namespace in {{ list .Release.Namespace "kube-system" | toJson }}))
      reason: Forbidden
      message: the controller of WorkloadSpreads may create only a replacement for a Deployment's pod, which the webhook has placed
    {{- else }}
    - expression: request.dryRun
      reason: Forbidden
      message: the controller of WorkloadSpreads may create pods only as dry runs
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $policy }}
  validationActions: [Deny]
