{{- if not .Values.priorityClassName }}
# Not system-cluster-critical, which GKE allows outside kube-system only under a quota.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "spread.clusterMetadata" (list $ "priority") | nindent 2 }}
# The highest that a class may have which is not the system's.
value: 1000000000
description: For the pods of workload-spread, which other pods wait for.
{{- end }}
