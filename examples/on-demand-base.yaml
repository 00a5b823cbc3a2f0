# Three pods on on-demand nodes and the rest on spot nodes, which are given up first.
apiVersion: apps.kruise.io/v1alpha1
kind: WorkloadSpread
metadata:
  name: web
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  subsets:
    - name: on-demand
      maxReplicas: 3
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: pool, operator: In, values: [on-demand]}
    - name: spot
      interruptible: true
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: pool, operator: In, values: [spot]}
      tolerations:
        - {key: spot, operator: Exists}
      patch:
        spec:
          containers:
            - name: main
              env:
                - {name: PREEMPTIBLE, value: "true"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: main
          image: nginx
