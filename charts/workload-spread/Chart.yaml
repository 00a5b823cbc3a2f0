apiVersion: v2
name: workload-spread
description: Keeps a workload's pods shared among node pools or zones, with OpenKruise's WorkloadSpread API
type: application
version: 0.2.0
appVersion: 0.2.0
# Selectable CRD fields are stable from 1.32.
kubeVersion: ">=1.32.0-0"
