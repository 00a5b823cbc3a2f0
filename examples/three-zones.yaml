# A third of the pods in each zone, at every size and through every scale-down.
apiVersion: apps.kruise.io/v1alpha1
kind: WorkloadSpread
metadata:
  name: api
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: api}
  # Without a strategy, the pods of a lost zone wait for it as long as any other pod is available.
  # With `scheduleStrategy: {type: Adaptive}` they always move on to the other zones.
  subsets:
    - name: zone-a
      maxReplicas: 34%
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: topology.kubernetes.io/zone, operator: In, values: [zone-a]}
    - name: zone-b
      maxReplicas: 33%
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: topology.kubernetes.io/zone, operator: In, values: [zone-b]}
    - name: zone-c
      maxReplicas: 33%
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: topology.kubernetes.io/zone, operator: In, values: [zone-c]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 6
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
    spec:
      containers:
        - name: main
          image: nginx
