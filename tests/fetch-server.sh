#!/usr/bin/env bash
# Prints the path of haproxy, caddy, prometheus, promtool or lua5.1. Those that are not installed
# are unpacked from Debian's packages into a cache, which needs no root and starts no service.
set -euo pipefail

program=$1
packages=(haproxy caddy prometheus lua5.1)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/workload-spread/servers

fail() { echo "fetch-server: $*" >&2; exit 1; }

PATH=$PATH:/usr/sbin command -v "$program" && exit

mkdir -p "$cache" && cd "$cache"
exec 9>lock && flock 9
if [ ! -x "$program" ]; then
  command -v apt-get >/dev/null || fail "the tests need $program; put it on your PATH"
  missing=$(apt-get install --simulate --no-install-recommends "${packages[@]}" | awk '$1 == "Inst" { print $2 }') ||
    fail "apt does not know ${packages[*]}; run apt-get update, or put $program on your PATH"
  echo "Unpacking ${packages[*]} into $cache" >&2
  xargs apt-get download --quiet <<<"$missing" >&2
  for package in *.deb; do dpkg-deb --extract "$package" root && rm "$package"; done
  libraries=$cache/root/usr/lib/$(uname -m)-linux-gnu
  for binary in "$cache"/root/usr/{bin/caddy,bin/prometheus,bin/promtool,bin/lua5.1,sbin/haproxy}; do
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$libraries" "$binary" >"${binary##*/}"
    chmod +x "${binary##*/}"
  done
fi
echo "$cache/$program"
