# Ten pods on your own nodes, and the overflow on virtual nodes that are billed by the second.
apiVersion: apps.kruise.io/v1alpha1
kind: WorkloadSpread
metadata:
  name: shop
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: shop}
  scheduleStrategy:
    type: Adaptive
    adaptive:
      # Overflow early too, if the fixed nodes are full of other things.
      rescheduleCriticalSeconds: 30
  subsets:
    - name: fixed
      maxReplicas: 10
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: type, operator: NotIn, values: [virtual-kubelet]}
    - name: elastic
      requiredNodeSelectorTerm:
        matchExpressions:
          - {key: type, operator: In, values: [virtual-kubelet]}
      tolerations:
        - {key: virtual-kubelet.io/provider, operator: Exists}
      patch:
        spec:
          containers:
            - name: main
              resources:
                # Both, or a LimitRange could give the pod a limit below its request.
                requests: {cpu: 500m, memory: 512Mi}
                limits: {cpu: 500m, memory: 512Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 4
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
        - name: main
          image: nginx
