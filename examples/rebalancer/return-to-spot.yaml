# Brings the pods of ../spot-with-fallback.yaml back to spot nodes once those have room again.
apiVersion: workloadspread.io/v1alpha1
kind: Rebalancer
metadata:
  name: worker
spec:
  workloadSpread: worker
  maxMoves: 10%
  minReadySeconds: 60
  # A replacement also starts before a drain or a spot notice takes a pod.
  evacuate: {}
