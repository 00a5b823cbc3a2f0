# An etcd cluster of five, which loses each member by its ID before that member's pod goes. Lower the
# unit's replicas to shrink it. It needs the chart's statefulGrid.enabled and hooks.allowExec.
#
# It does not grow again: a new member would first have to be added with `etcdctl member add`. For
# the same reason a shrink that has begun cannot be taken back.
apiVersion: workloadspread.io/v1alpha1
kind: StatefulGrid
metadata:
  name: etcd
spec:
  units:
    - {name: main, replicas: 5}
  service:
    ports: [{name: client, port: 2379}]
  template:
    podManagementPolicy: Parallel
    # A member that was removed can never use its data again.
    persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}
    template:
      spec:
        containers:
          - name: etcd
            image: registry.k8s.io/etcd:3.4.13-0
            command:
              - etcd
              - --name=$(POD)
              - --data-dir=/data/etcd
              - --pre-vote
              - --heartbeat-interval=300
              - --election-timeout=3000
              - --listen-client-urls=http://0.0.0.0:2379
              - --listen-peer-urls=http://0.0.0.0:2380
              - --advertise-client-urls=http://$(POD).etcd-main-headless:2379
              - --initial-advertise-peer-urls=http://$(POD).etcd-main-headless:2380
              # Only the first start reads this, so it stays as it is when the unit shrinks.
              - "--initial-cluster=\
                etcd-main-0=http://etcd-main-0.etcd-main-headless:2380,\
                etcd-main-1=http://etcd-main-1.etcd-main-headless:2380,\
                etcd-main-2=http://etcd-main-2.etcd-main-headless:2380,\
                etcd-main-3=http://etcd-main-3.etcd-main-headless:2380,\
                etcd-main-4=http://etcd-main-4.etcd-main-headless:2380"
            env:
              - name: POD
                valueFrom:
                  fieldRef: {fieldPath: metadata.name}
            readinessProbe:
              httpGet: {path: /health, port: 2379}
              periodSeconds: 2
            volumeMounts:
              - {name: data, mountPath: /data}
    volumeClaimTemplates:
      - metadata: {name: data}
        spec:
          accessModes: [ReadWriteOnce]
          resources:
            requests: {storage: 1Gi}
  # A pod that is only updated stays a member.
  drainOn: [ScaleDown]
  drain:
    # The commands run in another ready member.
    service: etcd-main
    steps:
      - exec: {container: etcd, command: [etcdctl, member, list]}
        expect:
          # It is gone already.
          - {matches: ", etcd-main-0,", notMatches: ", ${member},", done: true}
          - exitCode: 0
        capture:
          id: '(?m)^([0-9a-f]+), \w+, ${member},'
          first: '(?m)^([0-9a-f]+), \w+, etcd-main-0,'
      # A leader hands over first, which spares the rest an election. One that is down leads nobody.
      - exec:
          container: etcd
          command: [etcdctl, "--endpoints=http://${member}.etcd-main-headless:2379", move-leader, "${capture.first}"]
        expect: [{exitCode: 0}, {exitCode: 1}, {exitCode: 2}, {exitCode: 128}]
      - exec: {container: etcd, command: [etcdctl, member, remove, "${capture.id}"]}
