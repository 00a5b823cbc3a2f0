# For every Deployment and CronJob in the namespaces labelled tier=apps: 30% on on-demand nodes and at
# least two, the rest on spot, on-demand when spot runs out, and even over the zones.
apiVersion: workloadspread.io/v1alpha1
kind: SpreadPolicy
metadata:
  name: stateless
spec:
  namespaceSelector:
    matchLabels: {tier: apps}
  workloads:
    kinds: [Deployment, CronJob]
  template:
    balanceAcross: {topologyKey: topology.kubernetes.io/zone}
    subsets:
      - name: on-demand
        minReplicas: 2
        maxReplicas: 30%
        requiredNodeSelectorTerm:
          matchExpressions: [{key: pool, operator: In, values: [on-demand]}]
      - name: spot
        interruptible: true
        fallback: [on-demand]
        requiredNodeSelectorTerm:
          matchExpressions: [{key: pool, operator: In, values: [spot]}]
