{{/*
A validation that the author has a right; takes (list WHEN WHAT VERB GROUP RESOURCE) and perhaps the
NAME of one object after those. WHAT and VERB are text, and the rest is CEL.
*/}}
{{- define "spread.needs" -}}
{{- $verb := index . 2 }}
{{- $resource := index . 4 }}
{{- $name := slice . 5 | first | default "''" -}}
- expression: >-
    !({{ first . }}) ||
    authorizer.group({{ index . 3 }}).resource({{ $resource }}.split('/')[0])
    .subresource(({{ $resource }} + '/').split('/')[1])
    .namespace(variables.ns).name({{ $name }}).check('{{ $verb }}').allowed() ||
    !variables.isEdited
  reason: Forbidden
  messageExpression: >-
    'it {{ index . 1 }}, and ' + request.userInfo.username + ' may not {{ $verb }} ' + {{ $resource }} +
    ({{ $name }} == '' ? '' : ' named ' + {{ $name }}) +
    (variables.ns == '' ? ' in every namespace' : ' in namespace ' + variables.ns) +
    '; ask for that right, or have someone who has it apply this'
{{ end }}

{{- $policy := list $ "authors" }}
{{- $resources := dict }}
{{- range .Values.customWorkloads }}
{{- $_ := set $resources (printf "%s/%s" .group .kind) .resource }}
{{- end -}}
# Our accounts act on what these objects say. So the author of one needs the rights that it uses.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps.kruise.io], apiVersions: ["*"], resources: [workloadspreads], operations: [CREATE, UPDATE]}
      - {apiGroups: [workloadspread.io], apiVersions: ["*"], resources: ["*"], operations: [CREATE, UPDATE]}
  matchConditions:
    # What they write follows from an object whose author was checked, or is a dry run.
    - name: not-by-us
      expression: >-
        has(object.spec) &&
        !(request.userInfo.username in {{ include "spread.users" (list $ "webhook" "controller" "operator" "check") }})
  # A field that is optional can be stored as null.
  variables:
    - name: kind
      expression: request.kind.kind
    - name: ns
      expression: object.metadata.?namespace.orValue('')
    - name: subsets
      expression: >-
        [oldObject, object].map(one, one == null || !has(one.spec) ? [] :
          (variables.kind == 'SpreadPolicy' ? one.spec.?template.?subsets : one.spec.?subsets).orValue([]))
    # Any field can point the object at other pods. A pause, a closure or a freeze cannot, and is for whoever is on call.
    # Ending a freeze starts the work of Rebalancers.
    - name: isEdited
      expression: >-
        oldObject == null || !has(oldObject.spec) ||
        {{- include "spread.differs" (list "oldObject.spec" "object.spec" "['paused', 'closedSubsets', 'subsets', 'template', 'rebalance']") | nindent 8 }} ||
        (oldObject.spec.?rebalance != object.spec.?rebalance && !(
          {{- include "spread.onlyFreezeDiffers" $ | nindent 10 }} &&
          object.spec.rebalance.?paused.orValue(false) == true)) ||
        (variables.kind == 'Rebalancer' && oldObject.spec.?paused.orValue(false) == true && object.spec.?paused.orValue(false) != true) ||
        (variables.kind == 'StatefulGrid' && oldObject.spec.template != object.spec.template) ||
        (variables.kind == 'SpreadPolicy' && (
          {{- include "spread.differs" (list "oldObject.spec.template" "object.spec.template" "['paused', 'subsets']") | nindent 10 }})) ||
        variables.subsets[0].map(one, one.?name) != variables.subsets[1].map(one, one.?name) ||
        variables.subsets[1].exists(new, !(new in variables.subsets[0]) && variables.subsets[0].exists(old, old.?name == new.?name && (
          {{- include "spread.differs" (list "old" "new" "['closed']") | nindent 10 }})))
    - name: target
      expression: >-
        variables.kind != 'WorkloadSpread' ? ['', '', ''] : [
          string(object.spec.?targetRef.?apiVersion.orValue('')).split('/')[0],
          string(object.spec.?targetRef.?kind.orValue('')),
          string(object.spec.?targetRef.?name.orValue(''))]
    - name: targetResource
      expression: >-
        {{ merge $resources (dict "apps/Deployment" "deployments") | toJson }}[?(variables.target[0] + '/' + variables.target[1])]
        .orValue(variables.target[1].lowerAscii() + 's')
    # Those of an audited policy are only counted.
    - name: kinds
      expression: >-
        variables.kind != 'SpreadPolicy' || object.spec.?mode.orValue('') == 'Audit' ? [] :
        has(object.spec.workloads) && object.spec.workloads != null && has(object.spec.workloads.kinds) &&
          object.spec.workloads.kinds != null ? object.spec.workloads.kinds : ['Deployment']
    - name: rebalances
      expression: size(variables.kinds) > 0 && has(object.spec.rebalance) && object.spec.rebalance != null
    - name: retired
      expression: >-
        has(object.spec.handover) && object.spec.handover != null ?
          [string(object.spec.handover.?from.?kind.orValue('')).lowerAscii() + 's/scale',
            string(object.spec.handover.?from.?name.orValue(''))] : ['', '']
    - name: hooks
      expression: >-
        [object.spec.?hook.orValue(null), object.spec.?drain.orValue(null),
          has(object.spec.rebalance) && object.spec.rebalance != null ? object.spec.rebalance.?drain.orValue(null) : dyn(null)]
        .filter(hook, hook != null)
    # Whether any step is a command, and whether any is a request.
    - name: steps
      expression: >-
        [true, false].map(isCommand, variables.hooks.exists(hook, ['steps', 'undo'].exists(list,
          list in hook && hook[list] != null && hook[list].exists(step, (has(step.exec) && step.exec != null) == isCommand))))
    - name: secrets
      expression: >-
        size(variables.hooks) == 0 ? ['', ''] :
        [variables.hooks[0].?authSecret.orValue(null),
          has(variables.hooks[0].tls) && variables.hooks[0].tls != null ? variables.hooks[0].tls.?clientSecret.orValue(null) : dyn(null)]
        .map(name, name == null ? '' : string(name))
    - name: usedHook
      expression: object.metadata.?annotations[?'workloadspread.io/drained-with'].orValue('')
  validations:
    {{- if .Values.hooks.allowExec }}
    {{- include "spread.needs" (list "variables.steps[0]" "has an exec step" "create" "''" "'pods/exec'") | trim | nindent 4 }}
    {{- else }}
    - expression: "!variables.steps[0] || !variables.isEdited"
      reason: Forbidden
      message: it has an exec step, and those are off; set hooks.allowExec in the workload-spread chart
    {{- end }}
    # The undo of the hook in that annotation is run too. Only a restore from a backup may bring one.
    - expression: >-
        variables.usedHook == '' ||
        (oldObject != null && variables.usedHook == oldObject.metadata.?annotations[?'workloadspread.io/drained-with'].orValue('')) ||
        authorizer.group('').resource('*').namespace(variables.ns).check('*').allowed()
      reason: Forbidden
      message: the annotation workloadspread.io/drained-with holds a hook, and only the controller sets it; remove it
    {{- $isSync := "variables.kind == 'ConfigSync'" }}
    {{- $isGrid := "variables.kind == 'StatefulGrid'" }}
    {{- $restarts := "object.spec.?onRestartKeys.orValue('') == 'Rollout'" }}
    {{- $edits := "changes the pods of its workloads" }}
    {{- range list
      (list "variables.kind == 'WorkloadSpread'" "changes the pods of its target" "patch" "variables.target[0]" "variables.targetResource" "variables.target[2]")
      (list "'Deployment' in variables.kinds" $edits "patch" "'apps'" "'deployments'")
      (list "'StatefulSet' in variables.kinds" $edits "patch" "'apps'" "'statefulsets'")
      (list "'CronJob' in variables.kinds" $edits "patch" "'batch'" "'cronjobs'")
      (list "'Job' in variables.kinds" $edits "patch" "'batch'" "'jobs'")
      (list "'Rollout' in variables.kinds" $edits "patch" "'argoproj.io'" "'rollouts'")
      (list "variables.rebalances || (variables.kind == 'Rebalancer' && variables.retired[0] == '')" "evicts pods" "create" "''" "'pods/eviction'")
      (list "variables.retired[0] != ''" "scales a workload to zero" "patch" "'apps'" "variables.retired[0]" "variables.retired[1]")
      (list $isGrid "runs pods" "create" "'apps'" "'statefulsets'")
      (list $isGrid "makes Services" "create" "''" "'services'")
      (list $isGrid "adopts StatefulSets" "patch" "'apps'" "'statefulsets'")
      (list $isGrid "adopts Services" "patch" "''" "'services'")
      (list $isGrid "removes units" "delete" "'apps'" "'statefulsets'")
      (list $isGrid "removes units" "delete" "''" "'services'")
      (list $isSync "sends a ConfigMap to pods" "get" "''" "'configmaps'" "object.spec.?configMap.orValue('')")
      (list $isSync "keeps a ConfigMap that pods mount" "patch" "''" "'configmaps'" "object.metadata.?name.orValue('') + '-proven'")
      (list $restarts "restarts workloads" "patch" "'apps'" "'deployments'")
      (list $restarts "restarts workloads" "patch" "'apps'" "'statefulsets'")
      (list $restarts "restarts workloads" "patch" "'apps'" "'daemonsets'")
      (list "variables.steps[1]" "sends requests to pods" "create" "''" "'pods/proxy'")
      (list "variables.secrets[0] != ''" "sends a Secret to pods" "get" "''" "'secrets'" "variables.secrets[0]")
      (list "variables.secrets[1] != ''" "presents a Secret to pods" "get" "''" "'secrets'" "variables.secrets[1]")
    }}
    {{- include "spread.needs" . | trim | nindent 4 }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "spread.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "spread.name" $policy }}
  validationActions: [Deny]
