#!/usr/bin/env bash
# Prints the folder that holds the control plane's programs, kubectl and helm, and fetches them
# first if need be. In order: $SANDBOX_TOOLS, PATH, conda-forge, the makers' own releases.
#
#   fetch-tools.sh nodes    the same, with the kubelet and kube-proxy
#   fetch-tools.sh helm N   prints the path of Helm 3 or 4
#   fetch-tools.sh conda NAME PACKAGE...   prints a folder that has these packages of conda-forge
#
# KUBERNETES_VERSION names another version than the usual one, and PATH is then not searched.
set -euo pipefail

kubernetes=${KUBERNETES_VERSION:-1.34.3}
etcd=3.6.5
helms=([3]=3.19.0 [4]=4.2.0)
servers=(kube-apiserver kube-controller-manager kube-scheduler)
[ "${1:-}" != nodes ] || servers+=(kubelet kube-proxy)
programs=("${servers[@]}" kubectl etcd helm)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/workload-spread/$kubernetes

fail() { echo "fetch-tools: $*" >&2; exit 1; }

has_all() {
  local program
  for program in "${programs[@]}"; do [ -x "$1/$program" ] || return 1; done
}

from_path() {
  local program
  for program in "${programs[@]}"; do command -v "$program" >/dev/null || return 1; done
  for program in "${programs[@]}"; do ln -sf "$(command -v "$program")" "$cache/path/"; done
}

# from_conda FOLDER PACKAGE...
from_conda() {
  local conda
  [ ! -e "$1/complete" ] || return 0
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  echo "Installing ${*:2} from conda-forge into $cache" >&2
  rm -rf "$1"
  "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}" >&2 &&
    touch "$1/complete"
}

# Saves a URL under its own name, and checks it against the published checksums.
download() {
  local url=$1 sums=$2 name=${1##*/} expected
  curl --fail --silent --show-error --location --output "$name" "$url"
  expected=$(curl --fail --silent --show-error --location "$sums" | awk -v n="$name" 'NF == 1 || $2 == n { print $1 }')
  [ "$(sha256sum <"$name")" = "$expected  -" ] || fail "$url does not match its checksum"
}

architecture() {
  case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) fail "there are no releases for $(uname -m); put ${programs[*]} in a folder and set SANDBOX_TOOLS" ;;
  esac
}

# Saves one version as ./helm.
download_helm() {
  local arch url
  arch=$(architecture)
  url=https://get.helm.sh/helm-v$1-linux-$arch.tar.gz
  download "$url" "$url.sha256sum"
  tar -xzf helm-*.tar.gz --strip-components=1 "linux-$arch/helm"
}

one_helm() {
  local version=${helms[$1]} folder=$cache/helm-$1
  if [ ! -x "$folder/bin/helm" ] && ! from_conda "$folder" "kubernetes-helm=$version"; then
    mkdir -p "$folder/bin" && cd "$folder/bin"
    download_helm "$version"
  fi
  echo "$folder/bin/helm"
}

from_releases() (
  arch=$(architecture)
  echo "Downloading Kubernetes $kubernetes, etcd and Helm into $cache" >&2
  rm -rf "$cache/partial" && mkdir "$cache/partial" && cd "$cache/partial"
  for program in "${servers[@]}" kubectl; do
    url=https://dl.k8s.io/release/v$kubernetes/bin/linux/$arch/$program
    download "$url" "$url.sha256"
  done
  url=https://github.com/etcd-io/etcd/releases/download/v$etcd
  download "$url/etcd-v$etcd-linux-$arch.tar.gz" "$url/SHA256SUMS"
  tar -xzf etcd-*.tar.gz --strip-components=1 "etcd-v$etcd-linux-$arch/etcd"
  download_helm "${helms[3]}"
  rm ./*.tar.gz && chmod +x ./*
  rm -rf "$cache/releases" && mv "$cache/partial" "$cache/releases"
)

[ "$(uname -s)" = Linux ] || fail "the Kubernetes control plane runs only on Linux"
if [ -n "${SANDBOX_TOOLS:-}" ] && [ "${1:-}" != helm ] && [ "${1:-}" != conda ]; then
  has_all "$SANDBOX_TOOLS" || fail "SANDBOX_TOOLS=$SANDBOX_TOOLS must hold ${programs[*]}"
  realpath "$SANDBOX_TOOLS"
  exit
fi

mkdir -p "$cache/path"
exec 9>"$cache/lock" && flock 9
if [ "${1:-}" = helm ]; then
  one_helm "$2"
elif [ "${1:-}" = conda ]; then
  from_conda "$cache/$2" "${@:3}" || fail "cannot install ${*:3}; that takes micromamba, mamba or conda"
  echo "$cache/$2"
elif [ -z "${KUBERNETES_VERSION:-}" ] && from_path; then
  echo "$cache/path"
elif has_all "$cache/releases"; then
  echo "$cache/releases"
elif from_conda "$cache/conda" kubernetes-{server,client}=$kubernetes etcd kubernetes-helm; then
  echo "$cache/conda/bin"
else
  from_releases
  echo "$cache/releases"
fi
