# Moves a pod only once HAProxy has no connection to it. HAProxy runs behind the Service "haproxy",
# with `stats admin` on port 8404, and names each server of its backend "web" after the pod.
apiVersion: workloadspread.io/v1alpha1
kind: Rebalancer
metadata:
  name: web
spec:
  workloadSpread: web
  drain:
    service: haproxy
    # Each HAProxy has connections and states of its own.
    everyPod: true
    port: 8404
    steps:
      - method: POST
        path: /stats
        contentType: application/x-www-form-urlencoded
        body: b=web&s=${member}&action=drain
        expect: [{status: 303}]
      # The fifth column is the number of open sessions.
      - path: /stats;csv
        expect: [{matches: '(?m)^web,${member},\d+,\d+,0,.*,DRAIN,'}]
    undo:
      - method: POST
        path: /stats
        contentType: application/x-www-form-urlencoded
        body: b=web&s=${member}&action=ready
        expect: [{status: 303}]
