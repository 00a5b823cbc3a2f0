#!/usr/bin/env bash
# Prints a folder with the Debian packages that the nodes need, and unpacks them first if need be.
# Nothing is installed, and no service starts. Its wrappers/ run each program with its libraries.
set -euo pipefail

packages=(busybox-static containerd containernetworking-plugins dnsmasq-base docker-registry iproute2 nftables runc skopeo)
packages+=(etcd-client etcd-server redis-server redis-tools postgresql-15 postgresql-client-15)
programs=(containerd containerd-shim-runc-v2 dnsmasq docker-registry ip nft runc skopeo)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/workload-spread/nodes/$(cksum <<<"${packages[*]}" | cut -d" " -f1)

mkdir -p "$cache" && cd "$cache"
exec 9>lock && flock 9
if [ ! -e root ]; then
  missing=$(apt-get install --simulate --no-install-recommends "${packages[@]}" | awk '$1 == "Inst" { print $2 }') ||
    { echo "fetch-packages: apt does not know ${packages[*]}; run apt-get update" >&2; exit 1; }
  echo "Unpacking ${packages[*]} into $cache" >&2
  xargs apt-get download --quiet=2 "${packages[@]}" <<<"$missing" >&2
  rm -rf partial && mkdir -p partial/wrappers
  for package in *.deb; do dpkg-deb --extract "$package" partial && rm "$package"; done
  for program in "${programs[@]}"; do
    binary=$(cd partial && PATH=usr/bin:usr/sbin:bin type -P "$program")
    cat >"partial/wrappers/$program" <<END
#!/bin/sh
root=\${0%/*/*}
LD_LIBRARY_PATH=\$root/usr/lib/$(uname -m)-linux-gnu exec "\$root/$binary" "\$@"
END
  done
  chmod -R a+rx partial/wrappers && chmod a+rx partial
  mv partial root
fi
echo "$cache/root"
