# Two independent PostgreSQL servers, whose postgresql.conf is both their file and what is pushed to
# them. It needs the chart's configSync.enabled and hooks.allowExec, and first:
#
#   kubectl create secret generic postgresql --from-literal=password=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: postgresql
data:
  postgresql.conf: |
    listen_addresses = '*'
    shared_buffers = 32MB
    work_mem = 4MB
    log_line_prefix = '%m [%p] '  # The time and the process
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgresql
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: postgresql}
  template:
    metadata:
      labels: {app: postgresql}
    spec:
      containers:
        - name: postgresql
          image: postgres:15
          args: [postgres, -c, config_file=/etc/postgresql/postgresql.conf]
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: postgresql, key: password}
          readinessProbe:
            tcpSocket: {port: 5432}
            periodSeconds: 1
          volumeMounts:
            - {name: config, mountPath: /etc/postgresql}
            - {name: data, mountPath: /var/lib/postgresql/data}
      volumes:
        - {name: config, configMap: {name: postgresql}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: workloadspread.io/v1alpha1
kind: ConfigSync
metadata:
  name: postgresql
spec:
  configMap: postgresql
  file: {key: postgresql.conf, format: Equals}
  selector:
    matchLabels: {app: postgresql}
  restartKeys:
    - listen_addresses
    - max_connections
    - shared_buffers
    - shared_preload_libraries
    # ALTER SYSTEM would quote each of these lists as one name.
    - local_preload_libraries
    - search_path
    - session_preload_libraries
    - temp_tablespaces
  canary: {pods: 1, holdSeconds: 5}
  hook:
    # psql quotes :"key" as a name and :'value' as text, so neither is ever read as SQL.
    steps:
      # One that takes a restart must not be stored, or it would override the file from then on.
      - forEach: Changed
        exec:
          container: postgresql
          command: [psql, -XqAt, -U, postgres, -v, ON_ERROR_STOP=1, -v, "key=${key}", -v, "value=${value}"]
          stdin: |
            SELECT count(*) = 0 AS is_live FROM pg_settings WHERE lower(name) = lower(:'key') AND context = 'postmaster' \gset
            \if :is_live
              ALTER SYSTEM SET :"key" = :'value';
              \echo stored
            \endif
        expect: [{matches: ^stored}]
      # It passes once the mounted file has lost the line too.
      - forEach: Removed
        exec:
          container: postgresql
          command: [psql, -XqAt, -U, postgres, -v, ON_ERROR_STOP=1, -v, "key=${key}"]
          stdin: |
            SELECT count(*) > 0 AS is_stored FROM pg_file_settings WHERE lower(name) = lower(:'key') AND sourcefile LIKE '%.auto.conf' \gset
            \if :is_stored
              ALTER SYSTEM RESET :"key";
            \endif
            SELECT count(*) FROM pg_file_settings WHERE lower(name) = lower(:'key');
        expect: [{matches: ^0}]
      # A mounted file that cannot be read keeps a reload from taking effect.
      - exec:
          container: postgresql
          command: [psql, -XqAt, -U, postgres, -v, ON_ERROR_STOP=1]
          stdin: |
            SELECT pg_reload_conf() AND NOT EXISTS (
              SELECT FROM pg_file_settings WHERE sourcefile LIKE '%.auto.conf' AND NOT applied);
        expect: [{matches: ^t}]
