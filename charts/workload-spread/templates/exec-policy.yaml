{{- with include "spread.extensions" $ | fromJsonArray }}
{{- $policy := list $ "exec" }}
# Our accounts run a hook's commands, so its author must be allowed to run them too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [workloadspread.io]
        apiVersions: ["*"]
        resources: ["*"]
        operations: [CREATE, UPDATE]
  variables:
    # A field that is optional can be stored as null.
    - name: hasExec
      expression: >-
        has(object.spec) &&
        [object.spec, object.spec.?rebalance.orValue(null)].exists(parent, parent != null &&
          ['hook', 'drain'].exists(hook, hook in parent && parent[hook] != null &&
            ['steps', 'undo'].exists(list, list in parent[hook] &&
              parent[hook][list].exists(step, has(step.exec) && step.exec != null))))
    # Any other field can point the commands at other pods.
    - name: isEdited
      expression: >-
        oldObject == null || !has(oldObject.spec) ||
        {{- include "spread.differsBeyondPaused" $ | nindent 8 }}
    {{- if $.Values.hooks.allowExec }}
    - name: mayExec
      expression: >-
        authorizer.group('').resource('pods').subresource('exec')
        .namespace(object.metadata.?namespace.orValue('')).check('create').allowed()
    - name: usedHook
      expression: object.metadata.?annotations[?'workloadspread.io/drained-with'].orValue('')
  validations:
    - expression: "!variables.hasExec || !variables.isEdited || variables.mayExec"
      reason: Forbidden
      messageExpression: >-
        'it has an exec step, and ' + request.userInfo.username + ' may not create pods/exec in ' +
        (has(object.metadata.namespace) ? 'namespace ' + object.metadata.namespace : 'every namespace') +
        '; ask for that right, or have someone who has it apply this'
    # The undo of the hook in that annotation is run too.
    - expression: >-
        variables.usedHook == '' ||
        (oldObject != null && variables.usedHook == oldObject.metadata.?annotations[?'workloadspread.io/drained-with'].orValue('')) ||
        variables.mayExec
      reason: Forbidden
      message: the annotation workloadspread.io/drained-with holds a hook, and only the controller sets it; remove it
    {{- else }}
  validations:
    - expression: "!variables.hasExec || !variables.isEdited"
      reason: Forbidden
      message: it has an exec step, and those are off; set hooks.allowExec in the workload-spread chart
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $policy }}
  validationActions: [Deny]
{{- end }}
