# 30% on on-demand nodes, the rest on spot, and on-demand for those too when spot runs out.
apiVersion: apps.kruise.io/v1alpha1
kind: WorkloadSpread
metadata:
  name: worker
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  scheduleStrategy:
    type: Adaptive
    adaptive:
      # Long enough for an autoscaler to add a node.
      rescheduleCriticalSeconds: 180
      unschedulableSeconds: 600
  subsets:
    - name: on-demand
      minReplicas: 1
      maxReplicas: 30%
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: pool, operator: In, values: [on-demand]}
    - name: spot
      interruptible: true
      fallback: [on-demand]
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: pool, operator: In, values: [spot]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 4
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      containers:
        - name: main
          image: nginx
