# Two independent Redis servers, whose redis.conf is both their file and what is pushed to them.
# It needs the chart's configSync.enabled and hooks.allowExec.
apiVersion: v1
kind: ConfigMap
metadata:
  name: redis
data:
  redis.conf: |
    port 6379
    maxmemory 100mb
    maxmemory-policy allkeys-lru
    save ""
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  replicas: 2
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
    spec:
      containers:
        - name: redis
          image: redis:7
          args: [redis-server, /etc/redis/redis.conf]
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 1
          volumeMounts:
            - {name: config, mountPath: /etc/redis}
      volumes:
        # The ConfigSync keeps this copy, which takes a change only once the canary has.
        - {name: config, configMap: {name: redis-proven}}
---
apiVersion: workloadspread.io/v1alpha1
kind: ConfigSync
metadata:
  name: redis
spec:
  configMap: redis
  file: {key: redis.conf, format: Space}
  selector:
    matchLabels: {app: redis}
  # CONFIG SET refuses these, or would cut off the hook. With a password, give the container
  # REDISCLI_AUTH too.
  restartKeys: [port, bind, tcp-backlog, unixsocket, daemonize, supervised, pidfile, logfile, databases,
    always-show-logo, set-proc-title, io-threads, disable-thp, dir, dbfilename, rdbchecksum, appendfilename,
    appenddirname, cluster-enabled, replicaof, aclfile, requirepass]
  onRestartKeys: Rollout
  canary: {holdSeconds: 5}
  hook:
    # Redis cannot unset a parameter, so write its default instead of removing its line. A removal
    # shows as RestartRequired.
    steps:
      - forEach: Changed
        exec:
          container: redis
          # With -x the value is read from stdin, and so stays out of the API server's audit log.
          command: [redis-cli, -e, -x, config, set, "${key}"]
          stdin: ${value}
        expect: [{matches: ^OK}]
