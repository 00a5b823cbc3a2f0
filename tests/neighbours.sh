#!/usr/bin/env bash
# Runs the product beside the real programs that share a cluster with it. All come as packages.
#
#   neighbours.sh SANDBOX [PART]...
#
# SANDBOX is the built program of that name. The parts are the functions below, and all run by default.
set -euo pipefail

sandbox=$(realpath "$1")
cd "$(dirname "$0")/.."
tools=$(tests/fetch-tools.sh conda neighbours argocd-cli=3.4.3 redis-server actionlint shellcheck)

workflow() {
  PATH=$tools/bin:$PATH actionlint .github/workflows/*.yaml
}

# Argo CD serves its metrics on every address, so it gets a network that has only loopback.
argo-cd() {
  tests/fetch-tools.sh >/dev/null
  PATH=$PATH:/usr/sbin:$tools/bin unshare --map-root-user --net sh -ec 'ip link set lo up; exec "$0" argo-cd' "$sandbox"
}

hpa() {
  "$sandbox" hpa
}

# Three tests use device claims or pod-level resources, which 1.32 does not enable. The fourth restores
# a StatefulSet's revision as 1.34 stored it, which an older controller manager takes for another template.
oldest-kubernetes() {
  KUBERNETES_VERSION=1.32.3 cargo test --workspace --locked --test e2e -- --test-threads=6 \
    --skip runs_where_its_device_is --skip that_no_node_of_a_policys_pools_holds \
    --skip whose_pods_the_api_server_refuses_closes --skip what_each_release_stored
}

# This part has the needs of tests/nodes/run.sh, and installs what is in dist/.
databases() {
  DATABASES=$(tests/fetch-tools.sh conda databases redis-server=8.8 postgresql=18) \
    tests/nodes/run.sh "$sandbox" nodes --databases
}

parts=("${@:2}")
[ $# -gt 1 ] || parts=(workflow argo-cd hpa oldest-kubernetes databases)
for part in "${parts[@]}"; do
  echo "== $part"
  "$part"
done
