# Two compute groups behind one front end, in the manner of Apache Doris. A back end is
# decommissioned, emptied and dropped before its pod goes.
#
# This has never run against Doris, and neither has its image been started. Doris has no such paths:
# they stand for a front end's API, and the tests run the drain against a mock that serves them.
# Doris itself takes ALTER SYSTEM DECOMMISSION BACKEND and SHOW BACKENDS as SQL, which would be exec
# steps as in etcd.yaml.
apiVersion: workloadspread.io/v1alpha1
kind: StatefulGrid
metadata:
  name: compute
spec:
  dependsOn: [frontend]
  units:
    - {name: etl, replicas: 3}
    - name: reports
      patch:
        spec:
          containers:
            - name: backend
              resources:
                requests: {memory: 16Gi}
  template:
    replicas: 2
    podManagementPolicy: Parallel
    template:
      spec:
        containers:
          - name: backend
            image: apache/doris:be-3.0.8
  drainOn: [ScaleDown]
  drain:
    service: frontend
    port: 8030
    member: ${pod.fqdn}:9050
    # Each attempt starts from the first step, so each also accepts a back end that is gone. It
    # goes by the words, since a wrong path gets a 404 too.
    steps:
      - method: POST
        path: /backends/${member}/decommission
        expect: [{status: 200}, {status: 404, matches: unknown backend}]
      - path: /backends/${member}
        expect: [{status: 200, matches: '"tablets":\s*0\b'}, {status: 404, matches: unknown backend}]
      - method: DELETE
        path: /backends/${member}
        expect: [{status: 200}, {status: 404, matches: unknown backend}]
    undo:
      - {method: POST, path: "/backends/${member}/commission", body: '{"group": "${unit}"}'}
