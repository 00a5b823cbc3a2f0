# For Karpenter, on EKS or elsewhere. In the namespaces labelled spot=enabled, each workload keeps
# 30% of its pods on on-demand nodes, and at least two. The rest run on amd64 spot nodes.
apiVersion: workloadspread.io/v1alpha1
kind: SpreadPolicy
metadata:
  name: spot
spec:
  namespaceSelector: {matchLabels: {spot: enabled}}
  workloads:
    kinds: [Deployment, CronJob]
  overridable: [on-demand]
  template:
    balanceAcross: {topologyKey: topology.kubernetes.io/zone}
    subsets:
      - name: on-demand
        minReplicas: 2
        maxReplicas: 30%
        requiredNodeSelectorTerm:
          matchExpressions:
            - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
      - name: spot
        interruptible: true
        fallback: [on-demand]
        requiredNodeSelectorTerm:
          matchExpressions:
            - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
            - {key: kubernetes.io/arch, operator: In, values: [amd64]}
---
# The same for the workloads labelled multi-arch=true, which may use arm64 spot nodes too.
apiVersion: workloadspread.io/v1alpha1
kind: SpreadPolicy
metadata:
  name: spot-multi-arch
spec:
  priority: 1
  namespaceSelector: {matchLabels: {spot: enabled}}
  workloads:
    kinds: [Deployment, CronJob]
    selector: {matchLabels: {multi-arch: "true"}}
  overridable: [on-demand]
  template:
    balanceAcross: {topologyKey: topology.kubernetes.io/zone}
    subsets:
      - name: on-demand
        minReplicas: 2
        maxReplicas: 30%
        requiredNodeSelectorTerm:
          matchExpressions:
            - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
      - name: spot
        interruptible: true
        fallback: [on-demand]
        requiredNodeSelectorTerm:
          matchExpressions:
            - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
