image:
  # One image holds both spread-webhook and spread-controller.
  repository: workload-spread
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # As in a pod: [{name: registry}].
  pullSecrets: []

crds:
  # Turn off to leave WorkloadSpread's CRD to Kruise. Its CRD drops our additions.
  install: true

# Keeps both components from being preempted. system-cluster-critical is a good choice where a
# quota allows it.
priorityClassName: ""

# While the webhook is down, hold back the pods of spread workloads so that none starts in the
# wrong place. Other workloads are never held. With false they start unplaced, and are adopted later.
strict: true

# Kinds to spread beyond the built-in ones, CloneSets, Kruise's StatefulSets and Argo Rollouts. The
# chart grants the right to read exactly these. A change needs no restart.
customWorkloads: []
#  - group: example.io
#    version: v1
#    kind: Fleet
#    resource: fleets
#    # Where its replica count is. Without it, the scale subresource is asked.
#    replicasPath: spec.size
#    # Custom kinds that stand between it and its pods.
#    subResources:
#      - {group: example.io, version: v1, kind: Shard, resource: shards}

# Our own three kinds. Each adds its CRD, its watches and its rights only while it is enabled, and
# any of them lets the controller read Secrets by name. docs/hooks.md says what that entails.
rebalancer:
  enabled: false
statefulGrid:
  enabled: false
configSync:
  enabled: false

hooks:
  # The cluster's DNS domain, for ${pod.fqdn}.
  clusterDomain: cluster.local
  # Lets hooks call loopback addresses. Only for the sandbox, whose pods have them.
  allowLoopback: false

# error, warn, info, debug or trace.
logLevel: info
# text or json.
logFormat: text

# By default the webhook makes and rotates its own certificate, and sets its own caBundle.
tls:
  # How long that certificate and its CA last. They are replaced after two thirds of it.
  lifetimeSeconds: 31536000
  # A kubernetes.io/tls Secret of your own, valid for RELEASE-webhook.NAMESPACE.svc. It is
  # reloaded when it changes, and never written.
  secretName: ""
  # The PEM certificate of the CA that signed it, unless something else injects it.
  caBundle: ""
  certManager:
    # Have cert-manager issue the certificate and inject the CA.
    enabled: false
    # An Issuer or ClusterIssuer, as {kind, name}. If empty, the chart adds a self-signed one.
    issuerRef: {}
  # A Secret whose ca.crt signed the API server's client certificate. Set it only if the API
  # server is configured to present one, since every other caller is then turned away.
  clientCASecretName: ""

webhook:
  # Any number is safe: replicas share nothing but the WorkloadSpread's status.
  replicas: 2
  # May be $(POD_IP). Use "[::]" in an IPv6 cluster.
  bindAddress: 0.0.0.0
  port: 9443
  # Serves /healthz, /readyz and /metrics.
  adminPort: 8080
  servicePort: 443
  # The longest that a hung webhook can delay a pod.
  timeoutSeconds: 10
  # How long a stopping replica goes on serving, while the Service forgets it.
  shutdownDelaySeconds: 5
  # No CPU limit: throttling would be felt by every pod that is created.
  resources:
    requests:
      cpu: 100m
      memory: 32Mi
  nodeSelector: {}
  tolerations: []

controller:
  # One leads. More shorten the gap after a node is lost to about 15 s.
  replicas: 1
  # May be $(POD_IP). Use "[::]" in an IPv6 cluster.
  bindAddress: 0.0.0.0
  # Serves /healthz, /readyz and /metrics.
  adminPort: 8080
  # Enough for about 20,000 pods in the cluster. docs/performance.md estimates larger ones.
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
  nodeSelector: {}
  tolerations: []

networkPolicy:
  # Admit traffic only to the webhook's port and, from the peers below, to the admin ports.
  enabled: false
  # NetworkPolicy peers that may scrape metrics. Empty means anyone.
  metricsFrom: []

monitoring:
  # A ServiceMonitor and alert rules, for the Prometheus operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Labels by which your Prometheus selects the first two.
  labels: {}
