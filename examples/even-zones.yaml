# No pools at all: the pods stay even over the zones, on a scale-in too.
apiVersion: apps.kruise.io/v1alpha1
kind: WorkloadSpread
metadata:
  name: cache
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: cache}
  balanceAcross: {topologyKey: topology.kubernetes.io/zone}
  subsets:
    - name: all
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cache
spec:
  replicas: 6
  selector:
    matchLabels: {app: cache}
  template:
    metadata:
      labels: {app: cache}
    spec:
      containers:
        - name: main
          image: nginx
