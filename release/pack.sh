#!/usr/bin/env bash
# Packs what a user downloads into dist/.
#
#   pack.sh FOLDER [OS-ARCH=FOLDER]...
#
# The first folder has the three static binaries for this machine. Each further one has those for
# another platform, such as linux-arm64. For darwin the plugin is enough.
#
# IMAGE is the repository that the chart and the manifest name, and DOWNLOADS the address that
# krew fetches the plugin from. Set them to where the release is published.
set -euo pipefail

own=linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
platforms=("$own=$(realpath "$1")")
for other in "${@:2}"; do platforms+=("${other%%=*}=$(realpath "${other#*=}")"); done
cd "$(dirname "$0")/.."
image=${IMAGE:-workload-spread}
version=$(sed -n 's/^appVersion: //p' charts/workload-spread/Chart.yaml)
helm=$(command -v helm || tests/fetch-tools.sh helm 4)
name=workload-spread-$version
files=("$name".{tgz,yaml} spread.yaml)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p dist "$work"/{root/bin,plugin}

fail() { echo "pack: $*" >&2; exit 1; }

# take PROGRAM FOLDER copies a program of $platform there. Only this machine's can be run and stripped.
take() {
  if [[ $platform = linux-* ]] && readelf --program-headers "$binaries/$1" | grep INTERP >/dev/null; then
    fail "$binaries/$1 is not static, and the image has no libraries"
  fi
  install -t "$2" "$binaries/$1"
  [ "$platform" = "$own" ] || return 0
  [ "$("$binaries/$1" --version)" = "$1 $version" ] ||
    fail "$binaries/$1 is not of the chart's appVersion, $version"
  strip "$2/$1"
}

# The Dockerfile's last stage.
stage() { sed -n "s/^$1 //p" Dockerfile; }

pack_image() {
  local file=$name-${platform#*-}.oci.tar
  [ "$platform" != "$own" ] || file=$name.oci.tar
  take spread-webhook "$work/root/bin"
  take spread-controller "$work/root/bin"
  release/oci-archive.sh "$work/root" \
    "{\"Env\": [\"$(stage ENV)\"], \"User\": \"$(stage USER)\", \"Cmd\": $(stage CMD)}" \
    "$image:$version" "dist/$file" "${platform#*-}"
  files+=("$file")
}

pack_plugin() {
  local file=kubectl-spread-$version-$platform.tar.gz
  take kubectl-spread "$work/plugin"
  tar --create --gzip --owner=0 --group=0 --file "dist/$file" LICENSE --directory "$work/plugin" kubectl-spread
  files+=("$file")
  cat >>dist/spread.yaml <<END
    - selector:
        matchLabels: {os: ${platform%-*}, arch: ${platform#*-}}
      uri: ${DOWNLOADS:+${DOWNLOADS%/}/}$file
      sha256: "$(sha256sum <"dist/$file" | cut -c1-64)"
      bin: kubectl-spread
END
}

cat >dist/spread.yaml <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: spread
spec:
  version: v$version
  shortDescription: Show, explain, plan and check WorkloadSpreads
  platforms:
END
for entry in "${platforms[@]}"; do
  platform=${entry%%=*} binaries=${entry#*=}
  [[ $platform != linux-* ]] || pack_image
  pack_plugin
done

cp -r charts/workload-spread "$work/chart"
sed -i "s|^  repository: .*|  repository: $image|" "$work/chart/values.yaml"
"$helm" package "$work/chart" --destination dist >/dev/null

{
  printf '%s\n' 'apiVersion: v1' 'kind: Namespace' 'metadata:' '  name: workload-spread'
  "$helm" template workload-spread "dist/$name.tgz" --namespace workload-spread --no-hooks --kube-version 1.32.0
} >"dist/$name.yaml"

cd dist
sha256sum "${files[@]}" | tee SHA256SUMS
