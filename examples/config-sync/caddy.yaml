# Loads a whole configuration into running Caddy servers. Each starts with its admin API on its own
# address, has POD_IP in its environment, and mounts the ConfigMap web-proven to start from.
apiVersion: workloadspread.io/v1alpha1
kind: ConfigSync
metadata:
  name: web
spec:
  configMap: web
  selector:
    matchLabels: {app: web}
  hook:
    port: 2019
    steps:
      - {method: POST, path: /load, body: "${config.caddy.json}"}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: web
data:
  caddy.json: |
    {
      "admin": {"listen": "{env.POD_IP}:2019"},
      "apps": {"http": {"servers": {"web": {
        "listen": ["{env.POD_IP}:8080"],
        "routes": [{"handle": [{"handler": "static_response", "body": "Hello"}]}]
      }}}}
    }
