# Drains without a gap, and nothing else. The one subset takes every pod and changes nothing about where it
# runs. It needs the chart's rebalancer.enabled.
apiVersion: workloadspread.io/v1alpha1
kind: SpreadPolicy
metadata:
  name: drains
spec:
  # Any other policy that selects a workload wins.
  priority: -1
  template:
    subsets:
      - name: anywhere
  rebalance:
    evacuate: {}
