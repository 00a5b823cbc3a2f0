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
          # Each start is from the proven file. The hook then replaces this copy, which outlives no container.
          command:
            - sh
            - -ec
            - |
              cp /etc/postgresql/proven/postgresql.conf /etc/postgresql/live/
              exec docker-entrypoint.sh postgres -c config_file=/etc/postgresql/live/postgresql.conf
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: postgresql, key: password}
          readinessProbe:
            tcpSocket: {port: 5432}
            periodSeconds: 1
          volumeMounts:
            - {name: proven, mountPath: /etc/postgresql/proven}
            - {name: live, mountPath: /etc/postgresql/live}
            - {name: data, mountPath: /var/lib/postgresql/data}
      volumes:
        - {name: proven, configMap: {name: postgresql-proven}}
        - {name: live, emptyDir: {}}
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
  restartKeys: [listen_addresses, port, unix_socket_directories, max_connections, shared_buffers,
    shared_preload_libraries, dynamic_shared_memory_type, wal_level, cluster_name, data_directory,
    hba_file, ident_file, external_pid_file]
  canary: {holdSeconds: 5}
  hook:
    # ALTER SYSTEM is not used, since what it stores on the volume would override the file for good.
    steps:
      # It fails for a parameter that takes a restart and is missing above. psql quotes :'key' as text.
      - forEach: Changed
        exec:
          container: postgresql
          command: [psql, -XqAt, -U, postgres, -v, ON_ERROR_STOP=1, -v, "key=${key}"]
          stdin: |
            SELECT count(*) FROM pg_settings WHERE lower(name) = lower(:'key') AND context = 'postmaster';
        expect: [{matches: ^0}]
      # A reload bears more than a start does, so the file is first read as a start would read it.
      - exec:
          container: postgresql
          command:
            - sh
            - -ec
            - |
              live=/etc/postgresql/live
              cat > $live/next.conf
              show() { postgres -C "$1" -c config_file=$live/next.conf; }
              ssl=$(show ssl)
              cd "$PGDATA"
              if [ "$ssl" = on ]; then test -r "$(show ssl_cert_file)"; test -r "$(show ssl_key_file)"; fi
              mv $live/next.conf $live/postgresql.conf
              psql -XqAt -U postgres -c 'SELECT pg_reload_conf()'
          stdin: ${file}
        expect: [{matches: ^t}]
