{{- $pause := list $ "pause" -}}
# Adds to the built-in admin role, so that a namespace's admin can pause and resume its spreads.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "spread.clusterMetadata" $pause | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [apps.kruise.io]
    resources: [workloadspreads]
    verbs: [patch]
---
# RBAC cannot limit a patch to one field, and this does. Otherwise an admin could rewrite a spread that the
# platform gave them, open its closed subsets, or have it deleted or kept by its owners and finalizers.
#
# An admin can hand the right to patch on to any account, in a Role of their own. So this admission policy
# does not ask who is an admin. It confines everyone who has no further right, which an admin could not give.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $pause | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps.kruise.io], apiVersions: ["*"], resources: [workloadspreads], operations: [UPDATE]}
  # One expression may ask the authorizer only twice, so each question has a variable.
  variables:
    - name: mayUpdate
      expression: authorizer.requestResource.check('update').allowed()
    - name: mayCreate
      expression: authorizer.requestResource.check('create').allowed()
    - name: mayPatchEverywhere
      expression: authorizer.group('apps.kruise.io').resource('workloadspreads').name(request.name).check('patch').allowed()
    - name: annotations
      expression: "[oldObject, object].map(one, one.metadata.?annotations.orValue({}))"
    - name: grants
      expression: variables.annotations.map(all, string(all[?'workloadspread.io/generated'].orValue('')))
    # The plugin notes a pause for many objects in one annotation. In the other it takes a pause over from a policy.
    - name: isMoreThanAPause
      expression: >-
        {{- include "spread.differs" (list "oldObject.spec" "object.spec" "['paused']") | nindent 8 }} ||
        {{- include "spread.differs" (list "oldObject.metadata" "object.metadata" "['annotations', 'generation', 'managedFields', 'resourceVersion']") | nindent 8 }} ||
        {{- include "spread.differs" (list "variables.annotations[0]" "variables.annotations[1]" "['workloadspread.io/switched-with', 'workloadspread.io/generated']") | nindent 8 }} ||
        !(variables.grants[1] in [variables.grants[0], variables.grants[0].replace('"paused":true,', '').replace(',"paused":true', '')])
  validations:
    - expression: variables.mayUpdate || variables.mayCreate || variables.mayPatchEverywhere || !variables.isMoreThanAPause
      reason: Forbidden
      messageExpression: >-
        request.userInfo.username + ' may only pause and resume this WorkloadSpread; any other change ' +
        'takes the right to update workloadspreads in namespace ' + request.namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $pause | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $pause }}
  validationActions: [Deny]
