# Brings the pods of ../spot-with-fallback.yaml back to spot nodes once those have room again.
apiVersion: workloadspread.io/v1alpha1
kind: Rebalancer
metadata:
  name: worker
spec:
  workloadSpread: worker
  # Each replacement is available before the pod that it replaces goes.
  strategy: Surge
  maxMoves: 10%
  minReadySeconds: 60
