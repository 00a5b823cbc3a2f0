# For `promtool test rules`. Samples are a minute apart, and each case lists every alert that fires.
rule_files: [../../charts/workload-spread/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a rollout that takes an hour
    interval: 1m
    input_series:
      - &webhook {series: workloadspread_certificate_expiry_timestamp_seconds, values: 31536000x200}
      - &controller {series: workloadspread_reconciles_total, values: 0+1x200}
      - &ready {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Ready", reason="Placing"}', values: 1x200}
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Balanced", reason="PodsPending"}', values: 0x60 stale}
      - {series: 'workloadspread_condition{kind="StatefulGrid", namespace="n", name="db", type="Ready", reason="Progressing"}', values: 0x60 stale}
      - {series: 'workloadspread_admission_duration_seconds_count{path="/mutate-pod", outcome="placed"}', values: 0+9x60}
      - {series: 'workloadspread_subset_pods{namespace="n", spread="web", subset="a"}', values: 500x90}
      - {series: 'workloadspread_subset_drift{namespace="n", spread="web", subset="a"}', values: 0 1x20 0 2x30 0x30}
      - {series: 'workloadspread_subset_pending_pods{namespace="n", spread="web", subset="a"}', values: 9x60 0x30}
      - {series: 'workloadspread_subset_oldest_pending_timestamp_seconds{namespace="n", spread="web", subset="a"}', values: 1+60x60 0x30}
      - {series: 'workloadspread_subset_unready_pods{namespace="n", spread="web", subset="a"}', values: 20x60 0x30}
      - {series: 'workloadspread_subset_below_minimum_pods{namespace="n", spread="web", subset="a"}', values: 0x50 1x3 0x30}
    promql_expr_test:
      - &silence {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}

  - name: a scale from zero, with nine minutes for the first node and a fallback on the way
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - *ready
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="NodesMatched", reason="NoMatchingNode"}', values: 0x69 stale}
      - {series: 'workloadspread_subset_pods{namespace="n", spread="web", subset="a"}', values: 0x59 3x60}
      - {series: 'workloadspread_subset_pending_pods{namespace="n", spread="web", subset="a"}', values: 0x59 3x9 0x50}
      - {series: 'workloadspread_subset_oldest_pending_timestamp_seconds{namespace="n", spread="web", subset="a"}', values: 0x59 3600x9 0x50}
      - {series: 'workloadspread_subset_unready_pods{namespace="n", spread="web", subset="a"}', values: 0x69 3x2 0x50}
      - {series: 'workloadspread_subset_below_minimum_pods{namespace="n", spread="web", subset="a"}', values: 0x59 2x12 0x50}
      - {series: 'workloadspread_subset_closed{namespace="n", spread="web", subset="b"}', values: 0x62 1x10 0x50}
    promql_expr_test: [*silence]

  - name: no webhook runs
    interval: 1m
    input_series:
      - *controller
    promql_expr_test:
      - expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 3m
        exp_samples: [{labels: '{alertname="WorkloadSpreadWebhookDown"}', value: 1}]

  - name: no controller runs
    interval: 1m
    input_series:
      - *webhook
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples: [{labels: '{alertname="WorkloadSpreadControllerDown"}', value: 1}]

  - name: the webhook refuses pods
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_admission_duration_seconds_count{path="/mutate-pod", outcome="refused"}', values: 0+5x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples: [{labels: '{alertname="WorkloadSpreadRefusingPods"}', value: 1}]

  - name: the certificate has a day left
    interval: 1m
    input_series:
      - *controller
      - {series: 'workloadspread_certificate_expiry_timestamp_seconds', values: 86400x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="WorkloadSpreadCertificateExpiring"}', value: 1}]

  - name: pods stay in the wrong subset
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_subset_drift{namespace="n", spread="web", subset="a"}', values: 2x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 61m
        exp_samples: [{labels: '{alertname="WorkloadSpreadDrifted"}', value: 1}]

  - name: pods are refused, and then find no node
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Ready", reason="PodsRefused"}', values: 0 stale}
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Ready", reason="SubsetCannotFit"}', values: _ 0x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="WorkloadSpreadNotReady"}', value: 1}]

  - name: a firewall keeps the API server from the webhook
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Ready", reason="WebhookUnreachable"}', values: 0x200}
      - {series: 'workloadspread_condition{kind="Rebalancer", namespace="n", name="web", type="Ready", reason="WebhookUnreachable"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="WorkloadSpreadWebhookUnreachable"}', value: 1}]

  - name: the target is misspelt
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Balanced", reason="TargetNotFound"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 61m
        exp_samples: [{labels: '{alertname="WorkloadSpreadTargetMissing"}', value: 1}]

  - name: a pause is forgotten
    interval: 2m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Balanced", reason="Paused"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 241m
        exp_samples: [{labels: '{alertname="WorkloadSpreadPaused"}', value: 1}]

  - name: a pod stays pending
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_subset_oldest_pending_timestamp_seconds{namespace="n", spread="web", subset="a"}', values: 60x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples: [{labels: '{alertname="WorkloadSpreadPodsPending"}', value: 1}]

  - name: a patch makes every pod of a subset crash
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_subset_pods{namespace="n", spread="web", subset="a"}', values: 3x60}
      - {series: 'workloadspread_subset_unready_pods{namespace="n", spread="web", subset="a"}', values: 3x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="WorkloadSpreadSubsetUnready"}', value: 1}]

  - name: a zone is down
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="WorkloadSpread", namespace="n", name="web", type="Balanced", reason="NodesNotReady"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples: [{labels: '{alertname="WorkloadSpreadNodesNotReady"}', value: 1}]

  - name: a pool stays out of nodes
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_subset_closed{namespace="n", spread="web", subset="a"}', values: 1x4 0 1x4 0 1x4 0 1x4 0 1x4 0 1x4 0 1x4 0 1x4 0 1x4 0 1x4 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 45m
        exp_samples: [{labels: '{alertname="WorkloadSpreadSubsetClosed"}', value: 1}]

  - name: the base is not kept
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_subset_below_minimum_pods{namespace="n", spread="web", subset="a"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="WorkloadSpreadBelowMinimum"}', value: 1}]

  - name: a grid's drain fails
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="StatefulGrid", namespace="n", name="web", type="Ready", reason="HookFailed"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples: [{labels: '{alertname="WorkloadSpreadResourceFailed"}', value: 1}]

  - name: a configuration never arrives
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="ConfigSync", namespace="n", name="web", type="Ready", reason="Syncing"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 121m
        exp_samples: [{labels: '{alertname="WorkloadSpreadResourceStalled"}', value: 1}]

  - name: a Rebalancer may not move the pods that are misplaced
    interval: 1m
    input_series:
      - *webhook
      - *controller
      - {series: 'workloadspread_condition{kind="Rebalancer", namespace="n", name="web", type="Ready", reason="PodsLeftAlone"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 121m
        exp_samples: [{labels: '{alertname="WorkloadSpreadPodsNotMoved"}', value: 1}]
