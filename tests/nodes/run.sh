#!/usr/bin/env bash
# Runs a command beside a cluster with three real nodes, and then removes the cluster.
#
# The cluster has user, network, mount, process and cgroup namespaces of its own, and no route out.
# Root makes its cgroups and maps its users. All else runs as a user without rights, so that no
# kubelet can change a setting of the machine. The command runs in the cluster's network.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
# The first of the 65,536 user IDs that the cluster has on the machine.
first_id=200000
cgroups=()

fail() { echo "nodes: $*" >&2; exit 1; }

check_machine() {
  local program controller
  [ "$(id -u)" = 0 ] || fail "real nodes need root, to make cgroups and map users"
  for controller in "${CONTROLLERS[@]}"; do
    [ -w "/sys/fs/cgroup/$controller/tasks" ] ||
      fail "real nodes need cgroup v1, and this machine has no writable /sys/fs/cgroup/$controller"
  done
  for program in unshare nsenter setpriv openssl apt-get; do
    command -v "$program" >/dev/null || fail "real nodes need $program"
  done
  [ -e /proc/sys/net/ipv6 ] || fail "real nodes need a kernel with IPv6"
  setpriv --reuid $first_id --regid $first_id --clear-groups unshare --user --net true ||
    fail "real nodes need user namespaces, which this machine forbids"
}

# The cluster's user may be unable to read the checkout or the cache.
prepare_folder() {
  local tools packages program
  tools=$("$here/../fetch-tools.sh" nodes)
  packages=$("$here/fetch-packages.sh")
  take() { cp --archive --link "$@" 2>/dev/null || cp --archive "$@"; }
  mkdir "$WORK"/{bin,state,state/log}
  take --no-target-directory "$packages" "$WORK/root"
  for program in etcd kube-{apiserver,controller-manager,scheduler,proxy} kubelet kubectl helm; do
    take "$(realpath "$tools/$program")" "$WORK/bin/$program"
  done
  cp -r "$here" "$WORK/scripts"
  chmod -R a+rX "$WORK/scripts"
  chmod a+rx "$WORK" "$WORK/bin"
  mkfifo "$STATE/orders"
  chown -R $first_id:$first_id "$STATE"
}

start_cluster() {
  local controller index
  for controller in "${CONTROLLERS[@]}"; do
    cgroups+=("/sys/fs/cgroup/$controller$(sed -En "s/^[0-9]+:(.*[,=])?$controller(,.*)?://p" /proc/self/cgroup)/spread-nodes-$$")
  done
  (
    for index in "${!cgroups[@]}"; do
      join_new_cgroup "${cgroups[index]}"
      chown -R $first_id:$first_id "${cgroups[index]}"
    done
    # The whole cluster would otherwise weigh as much as one process of the machine.
    echo 6144 >"${cgroups[0]}/cpu.shares"
    cd "$STATE"
    exec env -i WORK="$WORK" PATH="$PATH" setpriv --reuid $first_id --regid $first_id --clear-groups \
      unshare --user sh -c 'until [ -e mapped ]; do sleep 0.05; done; exec "$@"' sh \
      setpriv --pdeathsig KILL "${ISOLATED[@]}" "$WORK/scripts/hub.sh"
  ) >"$STATE/log/hub.log" 2>&1 </dev/null &
  cluster=$!
  disown
  await_namespace $cluster user
  echo "0 $first_id 65536" | tee /proc/$cluster/{uid,gid}_map >/dev/null
  touch "$STATE/mapped"
  local deadline=$((SECONDS + 150))
  until [ -e "$STATE/ready" ]; do
    if [ ! -e /proc/$cluster ] || [ $SECONDS -gt $deadline ]; then
      tail -n 5 "$STATE"/log/* >&2
      fail "the cluster did not start"
    fi
    sleep 0.2
  done
}

# Every process of the cluster ends with its first one.
remove_cluster() {
  [ -z "${cluster:-}" ] || kill -KILL "$cluster" 2>/dev/null || true
  local cgroup deadline=$((SECONDS + 30))
  for cgroup in "${cgroups[@]}"; do
    until remove_cgroup "$cgroup"; do
      [ $SECONDS -lt $deadline ] || fail "cannot remove $cgroup"
      sleep 0.2
    done
  done
  rm -rf "$WORK"
}

[ $# -gt 0 ] || fail "name a command to run, such as bash"
WORK=$(mktemp -d -t spread-nodes-XXXXXX)
export WORK
trap remove_cluster EXIT
trap 'exit 1' HUP INT TERM
. "$here/common.sh"
check_machine
prepare_folder
start_cluster
echo "Three nodes are ready after $SECONDS s. Their logs are in $STATE/log"

# skopeo caches under /var/lib, and so gets an empty one.
cp -r "$here/config/home" "$WORK/home"
unset HTTP_PROXY HTTPS_PROXY http_proxy https_proxy XDG_CONFIG_HOME
XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} HOME=$WORK/home nsenter --target $cluster --net \
  unshare --mount sh -c 'mount -t tmpfs tmpfs /var/lib && "$0" && exec "$@"' "$here/push-images.sh" "$@"
