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

oldest-kubernetes() {
  KUBERNETES_VERSION=1.32.3 cargo test --workspace --locked --test e2e -- --test-threads=6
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
