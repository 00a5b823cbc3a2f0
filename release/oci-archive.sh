#!/usr/bin/env bash
# Writes an image of one layer as an OCI archive, which `docker load` reads too. It needs no daemon.
#
#   oci-archive.sh ROOT CONFIG_JSON NAME:TAG FILE [ARCHITECTURE]
set -euo pipefail

root=$1 config=$2 name=$3 file=$4
oci=application/vnd.oci.image
arch=${5:-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/layout/blobs/sha256"

# The same files give the same bytes.
archive() { tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=a+rX "$@"; }

# Stores standard input as a blob, and prints its digest.
store() {
  local digest
  digest=$(tee "$work/blob" | sha256sum | cut -c1-64)
  mv "$work/blob" "$work/layout/blobs/sha256/$digest"
  echo "$digest"
}

# describe TYPE DIGEST prints the fields by which a blob is referred to.
describe() {
  echo "\"mediaType\": \"$oci.$1\", \"digest\": \"sha256:$2\", \"size\": $(stat -c%s "$work/layout/blobs/sha256/$2")"
}

archive --directory "$root" --file "$work/layer" .
layer=$(gzip --no-name <"$work/layer" | store)
settings=$(store <<END
{"architecture": "$arch", "os": "linux", "config": $config,
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$work/layer" | cut -c1-64)"]}}
END
)
manifest=$(store <<END
{"schemaVersion": 2, "mediaType": "$oci.manifest.v1+json",
 "config": {$(describe config.v1+json "$settings")},
 "layers": [{$(describe layer.v1.tar+gzip "$layer")}]}
END
)

cd "$work/layout"
echo '{"imageLayoutVersion": "1.0.0"}' >oci-layout
cat >index.json <<END
{"schemaVersion": 2, "manifests": [{$(describe manifest.v1+json "$manifest"),
 "annotations": {"org.opencontainers.image.ref.name": "${name##*:}"}}]}
END
cat >manifest.json <<END
[{"Config": "blobs/sha256/$settings", "RepoTags": ["$name"], "Layers": ["blobs/sha256/$layer"]}]
END
cd "$OLDPWD"
archive --directory "$work/layout" --file "$file" blobs index.json manifest.json oci-layout
