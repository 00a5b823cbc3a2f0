#!/usr/bin/env bash
# Pushes the images that stand in for others: BusyBox as each pod's sandbox, and with the web server
# of app/ as the examples' nginx and the tests' app:1.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
cd "$(mktemp -d -p "$WORK")"
mkdir -p root/{bin,tmp}
chmod 1777 root/tmp
cp -r "$here/app" root/www
cp "$(find "$WORK/root" -path '*bin/busybox')" root/bin
for program in sh sleep cat head httpd; do ln -s busybox root/bin/$program; done

# push COMMAND NAME...
push() {
  "$here/../../release/oci-archive.sh" root "{\"Env\": [\"PATH=/bin\"], \"User\": \"65535\", \"Cmd\": $1}" "$2" image.tar
  for name in "${@:2}"; do skopeo copy --quiet oci-archive:image.tar "docker://$REGISTRY/$name"; done
}

push '["sleep", "inf"]' pause:1
push '["sh", "-c", "trap exit TERM; httpd -f -p 8080 -h /www & wait"]' library/nginx:latest library/app:1
