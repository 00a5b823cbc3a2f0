groups:
  - name: workload-spread-operator
    rules:
      - alert: WorkloadSpreadOperatorDown
        expr: absent(workloadspread_extension_reconciles_total{kind=~"StatefulGrid|ConfigSync"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No operator is running, so the status of StatefulGrids and ConfigSyncs is out of date.
