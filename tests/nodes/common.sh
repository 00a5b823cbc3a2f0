# What the scripts of the cluster share. WORK is the folder that holds all of it.

export STATE=$WORK/state
export KUBECONFIG=$STATE/admin.conf
export PATH=$WORK/bin:$WORK/root/wrappers:$PATH:/usr/sbin:/sbin

# These addresses exist only in the cluster's namespaces.
HUB=10.200.0.1
export REGISTRY=$HUB:5000
NODES=(node-a node-b node-c)
CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)
# Runs a command as the first process of a machine of its own.
ISOLATED=(unshare --net --mount --pid --cgroup --uts --ipc --fork --kill-child --mount-proc)

declare -A pid_of

# spawn NAME COMMAND...
spawn() {
  "${@:2}" >>"$STATE/log/$1.log" 2>&1 &
  pid_of[$1]=$!
}

await() { until "$@" >/dev/null 2>&1; do sleep 0.2; done; }

# await_namespace PID TYPE waits until a child has left ours.
await_namespace() {
  while [ "/proc/$1/ns/$2" -ef "/proc/self/ns/$2" ]; do sleep 0.05; done
}

join_new_cgroup() {
  local file
  mkdir -p "$1"
  for file in cpuset.cpus cpuset.mems; do
    [ ! -e "$1/$file" ] || cat "$1/../$file" >"$1/$file"
  done
  echo $BASHPID >"$1/cgroup.procs"
}

# It fails while a process is left there.
remove_cgroup() {
  [ ! -e "$1" ] || find "$1" -depth -type d -exec rmdir {} + 2>/dev/null
}

# boot HOSTNAME sets up what a machine has of its own.
boot() {
  local controller
  hostname "$1"
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  mount -t tmpfs tmpfs /run
  for controller in "${CONTROLLERS[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
  done
  ip link set lo up
  echo 1 >/proc/sys/net/ipv4/ip_forward
}

# start_proxy NAME NODE. The zeros keep it from tuning the kernel.
start_proxy() {
  spawn "$1" kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override "$2" \
    --proxy-mode nftables --cluster-cidr 10.244.0.0/16 --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
}
