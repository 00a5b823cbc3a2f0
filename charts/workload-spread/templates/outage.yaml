# The switches for an outage of the webhook. Each is a service account that does not exist, and is on
# while the controller binds that account to this Role. The right itself lets nobody do anything. The
# admission policies and the webhook configurations ask the authorizer who has it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "spread.metadata" (list $ "outage") | nindent 2 }}
rules:
  - apiGroups: [workloadspread.io]
    resources: [outages]
    verbs: [declare]
