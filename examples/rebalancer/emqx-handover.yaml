# Retires the EMQX nodes of "blue" one by one, each after its sessions have moved to "green".
# The Secret holds an API key as username and password, and has the label
# workloadspread.io/hook-auth: "true". The status names the RoleBinding that lets the controller read it.
apiVersion: workloadspread.io/v1alpha1
kind: Rebalancer
metadata:
  name: broker
spec:
  handover:
    from: {kind: StatefulSet, name: blue}
    to: {kind: StatefulSet, name: green}
  drain:
    port: 18083
    authSecret: broker-api
    # EMQX's chart gives a node and its StatefulSet the same name. Compare with `emqx ctl cluster status`.
    member: ${pod.owner}@${pod.fqdn}
    steps:
      - method: POST
        path: /api/v5/load_rebalance/${member}/evacuation/start
        body: '{"conn_evict_rate": 500, "sess_evict_rate": 500, "migrate_to": ${peers}}'
        expect: [{status: 200}, {status: 400, matches: already_started}]
      - path: /api/v5/load_rebalance/status
        expect: [{status: 200, matches: '"state":\s*"prohibiting"'}]
    undo:
      - method: POST
        path: /api/v5/load_rebalance/${member}/evacuation/stop
        expect: [{status: 200}, {status: 400, matches: not_started}]
