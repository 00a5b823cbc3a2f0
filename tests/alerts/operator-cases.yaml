rule_files: [../../charts/workload-spread/files/operator-alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an idle operator, until it is gone after an hour
    interval: 1m
    input_series:
      - {series: 'workloadspread_extension_reconciles_total{kind="Rebalancer"}', values: 0+1x200}
      - {series: 'workloadspread_extension_reconciles_total{kind="ConfigSync"}', values: 0x60 stale}
    promql_expr_test:
      - expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 60m
        exp_samples: []
      - expr: *firing
        eval_time: 72m
        exp_samples: [{labels: '{alertname="WorkloadSpreadOperatorDown"}', value: 1}]
