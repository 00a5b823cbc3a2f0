#!/usr/bin/env bash
# Packs what a user downloads into dist/, from a folder with the three static binaries.
#
# IMAGE is the repository that the chart and the manifest name, and DOWNLOADS the address that
# krew fetches the plugin from. Set them to where the release is published.
set -euo pipefail

binaries=$(realpath "$1")
cd "$(dirname "$0")/.."
image=${IMAGE:-workload-spread}
version=$(sed -n 's/^appVersion: //p' charts/workload-spread/Chart.yaml)
helm=$(command -v helm || tests/fetch-tools.sh helm 4)
arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
name=workload-spread-$version
plugin=kubectl-spread-$version-linux-$arch.tar.gz
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p dist "$work"/{root/bin,plugin}

fail() { echo "pack: $*" >&2; exit 1; }

for program in spread-webhook spread-controller kubectl-spread; do
  [ "$("$binaries/$program" --version)" = "$program $version" ] ||
    fail "$binaries/$program is not of the chart's appVersion, $version"
  if readelf --program-headers "$binaries/$program" | grep INTERP >/dev/null; then
    fail "$binaries/$program is not static, and the image has no libraries"
  fi
done

# The Dockerfile's last stage.
stage() { sed -n "s/^$1 //p" Dockerfile; }
install --strip -t "$work/root/bin" "$binaries"/spread-{webhook,controller}
release/oci-archive.sh "$work/root" \
  "{\"Env\": [\"$(stage ENV)\"], \"User\": \"$(stage USER)\", \"Cmd\": $(stage CMD)}" \
  "$image:$version" "dist/$name.oci.tar"

cp -r charts/workload-spread "$work/chart"
sed -i "s|^  repository: .*|  repository: $image|" "$work/chart/values.yaml"
"$helm" package "$work/chart" --destination dist >/dev/null

{
  printf '%s\n' 'apiVersion: v1' 'kind: Namespace' 'metadata:' '  name: workload-spread'
  "$helm" template workload-spread "dist/$name.tgz" --namespace workload-spread --no-hooks --kube-version 1.32.0
} >"dist/$name.yaml"

install --strip -t "$work/plugin" "$binaries/kubectl-spread"
tar --create --gzip --owner=0 --group=0 --file "dist/$plugin" LICENSE --directory "$work/plugin" kubectl-spread
cat >dist/spread.yaml <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: spread
spec:
  version: v$version
  shortDescription: Show, explain, plan and check WorkloadSpreads
  platforms:
    - selector:
        matchLabels: {os: linux, arch: $arch}
      uri: ${DOWNLOADS:+${DOWNLOADS%/}/}$plugin
      sha256: "$(sha256sum <"dist/$plugin" | cut -c1-64)"
      bin: kubectl-spread
END

cd dist
sha256sum "$name".{oci.tar,tgz,yaml} "$plugin" spread.yaml | tee SHA256SUMS
