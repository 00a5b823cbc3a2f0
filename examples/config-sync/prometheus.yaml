# Reloads Prometheus, which runs with --web.enable-lifecycle. It can try a change only from its file, so
# it mounts this ConfigMap and not the proven copy. The kubelet updates the file up to a minute late, so
# the second step checks which revision was loaded.
apiVersion: workloadspread.io/v1alpha1
kind: ConfigSync
metadata:
  name: prometheus
spec:
  configMap: prometheus
  selector:
    matchLabels: {app: prometheus}
  restartKeys: [retention]
  hook:
    port: 9090
    steps:
      - {method: POST, path: /-/reload}
      # The reply has the YAML as a JSON string, in which a number is in quotes.
      - path: /api/v1/status/config
        expect: [{status: 200, matches: ' revision: (\\")?${config.revision}(\\")?\\n'}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: prometheus
data:
  revision: r1
  retention: 15d
  prometheus.yml: |
    global:
      external_labels: {revision: r1}
