#!/usr/bin/env bash
# Pushes the images that stand in for others: BusyBox as each pod's sandbox, and with the web server
# of app/ as the examples' nginx and the tests' app:1. The databases are Debian's, but Redis and
# PostgreSQL come from the conda environment in DATABASES if that is set.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
debian=$WORK/root
cd "$(mktemp -d -p "$WORK")"

start_image() {
  rm -rf root
  mkdir -p root/{bin,etc,tmp}
  chmod 1777 root/tmp
  cp "$(find "$debian" -path '*bin/busybox')" root/bin
  for program in sh sleep cat cp mv head httpd; do ln -s busybox root/bin/$program; done
}

# add FOLDER PROGRAM... copies programs there, and the libraries that they need.
add() {
  local program library
  for program in "${@:2}"; do
    install -D "$debian/$program" "root/$1/${program##*/}"
    for library in $(LD_LIBRARY_PATH=$debian/usr/lib/$(uname -m)-linux-gnu ldd "$debian/$program" | grep -o '/[^ ]*'); do
      install -D "$library" "root/${library#"$debian"}"
    done
  done
}

# add_from_conda PROGRAM... copies that environment to its own path, and links the programs into /bin.
add_from_conda() {
  local program library
  mkdir -p "root$DATABASES"
  cp -a "$DATABASES"/{bin,lib,share} "root$DATABASES"
  for program in "$@"; do
    ln -s "$DATABASES/bin/$program" root/bin
    for library in $(ldd "$DATABASES/bin/$program" | grep -o '/[^ ]*' | grep -v "^$DATABASES"); do
      install -D "$library" "root/$library"
    done
  done
}

# push FIELDS NAME...
push() {
  "$here/../../release/oci-archive.sh" root "{\"Env\": [\"PATH=/bin\"], $1}" "$2" image.tar
  for name in "${@:2}"; do skopeo copy --quiet oci-archive:image.tar "docker://$REGISTRY/$name"; done
}

start_image
cp -r "$here/app" root/www
push '"User": "65535", "Cmd": ["sleep", "inf"]' pause:1
push '"User": "65535", "Cmd": ["sh", "-c", "trap exit TERM; httpd -f -p 8080 -h /www & wait"]' library/nginx:latest library/app:1

start_image
if [ -n "${DATABASES:-}" ]; then add_from_conda redis-{server,cli}; else add bin usr/bin/redis-{server,cli}; fi
push '"User": "999"' library/redis:7

start_image
add bin usr/bin/etcd{,ctl}
push '"User": "0"' etcd:3.4.13-0

start_image
if [ -n "${DATABASES:-}" ]; then
  add_from_conda initdb postgres psql
else
  postgresql=$(cd "$debian" && echo usr/lib/postgresql/*)
  add "$postgresql/bin" "$postgresql"/bin/{initdb,postgres,psql}
  add "$postgresql/lib" "$postgresql"/lib/{dict_snowball,plpgsql}.so
  ln -s "/$postgresql"/bin/{initdb,postgres,psql} root/bin
  mkdir -p root/usr/share/zoneinfo
  cp -r "$debian/usr/share/postgresql" root/usr/share
fi
install -d -m 1777 root/var/run/postgresql
echo 'postgres:x:999:999::/tmp:/bin/sh' >root/etc/passwd
printf '%s\n' '#!/bin/sh' '[ -e "$PGDATA" ] || initdb --no-sync --auth trust; exec "$@"' >root/bin/docker-entrypoint.sh
chmod +x root/bin/docker-entrypoint.sh
push '"User": "999", "Entrypoint": ["docker-entrypoint.sh"]' library/postgres:15
