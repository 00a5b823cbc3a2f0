{{- if .Values.strict }}
{{- $policy := list $ "hold" }}
{{- $early := list $ "hold-early" }}
{{- $awaiting := list $ "hold-awaiting" }}
{{- $webhook := include "spread.name" (list $ "webhook") }}
{{- $unseen := printf "' places this pod, but its webhook did not see it; check the Deployment %s in %s'" $webhook .Release.Namespace -}}
# Refuses a pod that belongs to a WorkloadSpread's target and that the webhook did not see. The
# controller lifts that hold in a long outage, except for spreads that have `type: Fixed` written.
#
# This admission policy and the next know a target's pod by its owner's name. If either is changed to
# hold more pods, `resembles` in core/src/outage/label.rs must accept those pods too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  # With Fail, a missing CRD would block every pod in the cluster. Denials work either way.
  failurePolicy: Ignore
  paramKind:
    apiVersion: apps.kruise.io/v1alpha1
    kind: WorkloadSpread
  {{- include "spread.uncheckedPods" $ | nindent 2 }}
  variables:
    - name: target
      expression: params.spec.targetRef
    - name: hash
      expression: >-
        variables.target.kind == 'Deployment' ? object.metadata.?labels[?'pod-template-hash'].orValue('') :
        variables.target.kind == 'Rollout' ? object.metadata.?labels[?'rollouts-pod-template-hash'].orValue('') : ''
  validations:
    - expression: >-
        has(params.metadata.deletionTimestamp) || params.spec.?paused.orValue(false) ||
        !object.metadata.?ownerReferences.orValue([]).exists(owner,
          has(owner.controller) && owner.controller && (
            (owner.kind == variables.target.kind && owner.name == variables.target.name &&
              {{ include "spread.makesPods" "owner" }} &&
              owner.apiVersion.split('/')[0] == variables.target.apiVersion.split('/')[0]) ||
            (owner.kind == 'Job' && variables.target.kind == 'CronJob' && owner.name.matches('-[0-9]{8}$') &&
              owner.name.substring(0, size(owner.name) - 9) == variables.target.name) ||
            (owner.kind == 'ReplicaSet' && variables.hash != '' &&
              owner.name == variables.target.name + '-' + variables.hash))) ||
        {{ include "spread.isCritical" $ }} ||
        (params.spec.?scheduleStrategy.?type.orValue('') != 'Fixed' &&
          {{- include "spread.isLifted" $ | nindent 10 }})
      reason: Forbidden
      messageExpression: >-
        'WorkloadSpread ' + params.metadata.name + {{ $unseen }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $policy }}
  validationActions: [Deny]
  paramRef:
    # This admission policy runs once for each spread, and a SpreadPolicy can make hundreds in a
    # namespace. The pods of those spreads are left to the next, which runs once for 32 of them.
    selector:
      matchExpressions:
        - {key: workloadspread.io/policy, operator: DoesNotExist}
    parameterNotFoundAction: Allow
---
# Holds the same pods from the moment that an API server starts. It may take half a minute to load an
# admission policy whose parameters are custom resources, so the controller lists each namespace's targets
# on Roles without rules. A line counts while its spread and the binding above are among the Role's owners.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $early | nindent 2 }}
spec:
  failurePolicy: Ignore
  paramKind:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
  {{- include "spread.uncheckedPods" $ | nindent 2 }}
  variables:
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([]).filter(o, has(o.controller) && o.controller)
    # A ReplicaSet is named after its own owner and the pod's hash, and a Job after its CronJob and a minute.
    - name: parents
      expression: >-
        [['pod-template-hash', 'apps/Deployment/'], ['rollouts-pod-template-hash', 'argoproj.io/Rollout/']]
        .filter(kind, variables.owners.exists(o, o.kind == 'ReplicaSet' &&
          o.name.endsWith('-' + object.metadata.?labels[?kind[0]].orValue(''))))
        .map(kind, kind[1] + variables.owners[0].name.substring(0, variables.owners[0].name.lastIndexOf('-'))) +
        variables.owners.filter(o, o.kind == 'Job' && o.name.matches('-[0-9]{8}$'))
        .map(o, 'batch/CronJob/' + o.name.substring(0, size(o.name) - 9))
    - name: spreads
      expression: >-
        (variables.owners.filter(o, {{ include "spread.makesPods" "o" }})
        .map(o, o.apiVersion.split('/')[0] + '/' + o.kind + '/' + o.name) + variables.parents)
        .map(target, params.metadata.annotations['workloadspread.io/targets'].split('\n' + target + '=', 2))
        .filter(parts, size(parts) == 2)
        .map(parts, parts[1].split('\n', 2)[0])
        .filter(name, params.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'WorkloadSpread' && o.name == name))
  validations:
    - expression: >-
        size(variables.spreads) == 0 ||
        !params.metadata.ownerReferences.exists(o, o.kind == 'ValidatingAdmissionPolicyBinding') ||
        {{ include "spread.isCritical" $ }} ||
        (!params.metadata.annotations[?'workloadspread.io/fixed'].orValue('').contains('\n' + variables.spreads[0] + '\n') &&
          {{- include "spread.isLifted" $ | nindent 10 }})
      reason: Forbidden
      messageExpression: >-
        'WorkloadSpread ' + variables.spreads[0] + {{ $unseen }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $early | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $early }}
  validationActions: [Deny]
  paramRef:
    # From Kubernetes 1.37, a name would cost a read for each pod of a namespace that has no such Role.
    selector:
      matchLabels:
        workloadspread.io/hold: {{ include "spread.name" $policy }}
    parameterNotFoundAction: Allow
---
# Refuses a pod that awaits a spread and that the webhook did not see. Its namespace may have no spread and
# no Role yet, and then neither admission policy above is evaluated at all.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $awaiting | nindent 2 }}
spec:
  failurePolicy: Ignore
  {{- include "spread.uncheckedPods" $ | nindent 2 }}
        - {key: workloadspread.io/await-spread, operator: In, values: ["true"]}
  validations:
    - expression: >-
        !object.metadata.?ownerReferences.orValue([]).exists(o, has(o.controller) && o.controller) ||
        {{ include "spread.isCritical" $ }} ||
        {{- include "spread.isLifted" $ | nindent 8 }}
      reason: Forbidden
      message: >-
        this pod awaits a WorkloadSpread, but its webhook did not see it; check the Deployment
        {{ $webhook }} in {{ .Release.Namespace }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $awaiting | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $awaiting }}
  validationActions: [Deny]
{{- end }}
