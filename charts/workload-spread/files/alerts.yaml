groups:
  - name: workload-spread
    rules:
      - alert: WorkloadSpreadWebhookDown
        expr: absent(workloadspread_certificate_expiry_timestamp_seconds > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No webhook replica is serving, so new pods of spread workloads wait or start unplaced.
      - alert: WorkloadSpreadControllerDown
        expr: absent(workloadspread_reconciles_total)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No controller is running, so pods are not recounted, ranked or rescheduled.
      - alert: WorkloadSpreadRefusingPods
        expr: sum(rate(workloadspread_admission_duration_seconds_count{path="/mutate-pod", outcome=~"refused|unchecked"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The webhook cannot place pods. Their owners' events say why.
      - alert: WorkloadSpreadCertificateExpiring
        expr: min(workloadspread_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook's certificate expires within a week.
      - alert: WorkloadSpreadDrifted
        expr: sum by (namespace, spread) (clamp_min(workloadspread_subset_drift, 0)) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} pods of {{ $labels.namespace }}/{{ $labels.spread }} are outside the declared shape."
      # The reason that it leaves out has an alert of its own.
      - alert: WorkloadSpreadNotReady
        expr: max by (namespace, name) (workloadspread_condition{kind="WorkloadSpread", type="Ready", reason!="WebhookUnreachable"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "New pods of {{ $labels.namespace }}/{{ $labels.name }} are refused, unplaced or without a node. kubectl spread status says why."
      # Once for the cluster, not once for each spread.
      - alert: WorkloadSpreadWebhookUnreachable
        expr: count(workloadspread_condition{type="Ready", reason="WebhookUnreachable"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The API server cannot call the webhook. The Ready condition of any spread has its words.
      - alert: WorkloadSpreadTargetMissing
        expr: max by (namespace, name) (workloadspread_condition{kind="WorkloadSpread", type="Balanced", reason="TargetNotFound"}) == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The target of {{ $labels.namespace }}/{{ $labels.name }} does not exist."
      # By one pod's age: a long rollout always has some pod pending.
      - alert: WorkloadSpreadPodsPending
        expr: time() - max by (namespace, spread, subset) (workloadspread_subset_oldest_pending_timestamp_seconds > 0) > 15 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A pod of {{ $labels.namespace }}/{{ $labels.spread }} has been pending in {{ $labels.subset }} for 15 minutes."
      - alert: WorkloadSpreadSubsetUnready
        expr: max by (namespace, spread, subset) (workloadspread_subset_unready_pods > 0 and workloadspread_subset_unready_pods >= workloadspread_subset_pods)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No pod of {{ $labels.namespace }}/{{ $labels.spread }} is ready in {{ $labels.subset }}."
      - alert: WorkloadSpreadNodesNotReady
        expr: max by (namespace, name) (workloadspread_condition{type="Balanced", reason="NodesNotReady"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods of {{ $labels.namespace }}/{{ $labels.name }} are on nodes that are not ready."
      # A probe can reopen a subset that soon closes again.
      - alert: WorkloadSpreadSubsetClosed
        expr: max by (namespace, spread, subset) (avg_over_time(workloadspread_subset_closed[15m])) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Subset {{ $labels.subset }} of {{ $labels.namespace }}/{{ $labels.spread }} keeps finding no nodes."
      - alert: WorkloadSpreadPaused
        expr: count(workloadspread_condition{kind="WorkloadSpread", type="Balanced", reason="Paused"}) > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} spreads have been paused for hours. kubectl spread status -A --problems lists them."
      - alert: WorkloadSpreadBelowMinimum
        expr: max by (namespace, spread, subset) (workloadspread_subset_below_minimum_pods) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.spread }} has fewer ready pods in {{ $labels.subset }} than its minReplicas."
      - alert: WorkloadSpreadResourceFailed
        expr: min by (kind, namespace, name) (workloadspread_condition{kind!="WorkloadSpread", type=~"Ready|WorkloadsReady", reason!~"Progressing|WaitingForDependency|Syncing|PodsNotReady|NoMatchingPod|WebhookUnreachable|PodsLeftAlone|SurgeForbidden"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} has failed. Its conditions say why."
      # Under a policy that is common, and the workload's own choice.
      - alert: WorkloadSpreadPodsNotMoved
        expr: max by (namespace, name) (workloadspread_condition{kind="Rebalancer", type="Ready", reason=~"PodsLeftAlone|SurgeForbidden"})
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "Rebalancer {{ $labels.namespace }}/{{ $labels.name }} may not move its pods. Its Ready condition says why."
      - alert: WorkloadSpreadResourceStalled
        expr: max by (kind, namespace, name) (workloadspread_condition{kind!="WorkloadSpread", type="Ready", reason=~"Progressing|WaitingForDependency|Syncing|PodsNotReady"}) == 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} has been on its way for two hours."
