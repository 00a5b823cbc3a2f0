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

# By default our pods have a class that the chart makes, RELEASE-priority, which is the highest below
# the system's own. Name another to use that instead.
priorityClassName: ""

# For every pod, over runAsNonRoot and the default seccomp profile. Where the platform assigns the
# user, as OpenShift does, set both of these to null.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
# For every container, over a read-only root, no capabilities and no privilege escalation.
securityContext: {}

installCheck:
  # helm install returns only once spreads can be applied. Turn off where no node can run a pod yet.
  enabled: true

# Admission never sees the pods of these, of the release's own namespace or of kube-system.
skipNamespaces:
  names: []
  # Each is KEY or KEY=VALUE.
  labels: [control-plane]

# While the webhook is down, hold back the pods of spread workloads so that none starts in the
# wrong place. Other workloads are never held. With false they start unplaced, and are adopted later.
strict: true
# After this long the controller lets those pods start unplaced, unless their spread has type: Fixed
# written. Critical pods are never held.
holdSeconds: 30

flowControl:
  # Gives both components seats of their own in the API server. Without that, a burst of pods from an
  # operator's service account takes the seats that the webhook needs to answer for those very pods.
  enabled: true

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

spreadPolicy:
  # Serves SpreadPolicies. That lets the webhook create WorkloadSpreads, and the controller write them.
  enabled: true

# Three further kinds. Each adds its CRD, its watches and its rights only while it is enabled. The
# last two run in a Deployment of their own, RELEASE-operator, which takes the values of the controller.
rebalancer:
  enabled: false
  # The most pods that all Rebalancers together move at once.
  maxMoves: 20
  # The taints that give notice of a node's end, and so start the evacuation of its pods.
  terminationTaints:
    - aws-node-termination-handler/spot-itn
    - aws-node-termination-handler/asg-lifecycle-termination
    - aws-node-termination-handler/scheduled-maintenance
    - cloud.google.com/impending-node-termination
statefulGrid:
  enabled: false
configSync:
  enabled: false

hooks:
  # The cluster's DNS domain, for ${pod.fqdn}.
  clusterDomain: cluster.local
  # Lets hooks run commands in pods, and gives our accounts the right to exec in every namespace.
  # Only someone who may exec there can then write such a hook.
  allowExec: false
  # Lets hooks call loopback addresses. Only for the sandbox, whose pods have them.
  allowLoopback: false

# error, warn, info, debug or trace.
logLevel: info
# text or json.
logFormat: text

# By default the webhook makes and rotates its own certificate. It keeps its caBundle with any source.
tls:
  # How long that certificate and its CA last. They are replaced after two thirds of it.
  lifetimeSeconds: 31536000
  # A kubernetes.io/tls Secret of your own, valid for RELEASE-webhook.NAMESPACE.svc. It is
  # reloaded when it changes, and never written.
  secretName: ""
  # The PEM certificate of the CA that signed it, plain or in base64. Without it the webhook has the
  # API server trust the certificate itself, unless something else has injected its CA.
  caBundle: ""
  certManager:
    # Have cert-manager issue the certificate.
    enabled: false
    # An Issuer or ClusterIssuer, as {kind, name}. If empty, the chart adds a self-signed one.
    issuerRef: {}
  # A Secret whose ca.crt signed the API server's client certificate. Set it only if the API
  # server is configured to present one, since every other caller is then turned away.
  clientCASecretName: ""

webhook:
  # Any number is safe: replicas share nothing but the WorkloadSpread's status.
  replicas: 2
  # Every address, IPv4 and IPv6. May be $(POD_IP).
  bindAddress: "[::]"
  port: 9443
  # Serves /healthz, /readyz and /metrics.
  adminPort: 8080
  servicePort: 443
  # Auto: the API server calls it only for namespaces that have spreads. All: for every pod.
  scope: Auto
  # The longest that a hung webhook can delay a pod.
  timeoutSeconds: 10
  # How long a stopping replica goes on serving, while the Service forgets it.
  shutdownDelaySeconds: 5
  # No CPU limit: throttling would be felt by every pod that is created.
  resources:
    requests:
      cpu: 100m
      memory: 32Mi
  # For an API server that cannot reach pods' addresses. Both ports must then be free on the nodes.
  hostNetwork: false
  nodeSelector: {}
  tolerations: []
  # Replicas prefer different zones and nodes, unless this has a podAntiAffinity. They prefer nodes
  # that are not spot, unless its nodeAffinity has preferences.
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  # On the mutating and the validating webhook configuration.
  labels: {}
  annotations: {}

controller:
  # One leads, and another takes over 15 s after its node is lost. A standby watches nothing.
  replicas: 2
  # Every address, IPv4 and IPv6. May be $(POD_IP).
  bindAddress: "[::]"
  # Serves /healthz, /readyz and /metrics.
  adminPort: 8080
  # How long a pod may wait for a node before its spread is not Ready. Allow more than your
  # autoscaler takes. Under Fixed, a rollout that stands still for half of it may leave the shape.
  nodeWaitSeconds: 600
  # Helm and GitOps tools send a Deployment before its spread. If the spread arrives within this time,
  # the first pods that are out of place are replaced, each replacement first. 0 turns that off.
  firstPodsSeconds: 60
  # Enough for about 30,000 pods in namespaces with spreads. docs/performance.md estimates more.
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
  # As for the webhook.
  hostNetwork: false
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}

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
