#!/usr/bin/env bash
# The first process of a node: containerd, the kubelet and kube-proxy. Takes its name and number.
set -euo pipefail
. "$WORK/scripts/common.sh"

name=$1 number=$2
disk=$STATE/$name address=10.200.0.1$number pool=spot
[ "$name" != node-a ] || pool=on-demand

await ip link show eth0
boot "$name"
mkdir -p "$disk"/{lib,log} /run/config
mount --bind "$disk/lib" /var/lib
mount --bind "$disk/log" /var/log
mount --make-rshared /
mkdir -p -m 777 /var/lib/volumes/{0..9}
ip address add "$address" peer $HUB dev eth0
ip address add "fd00:$number::2/64" dev eth0 nodad
ip link set eth0 up
ip route add default via $HUB
for file in containerd.toml pods.conflist; do
  sed "s|@WORK@|$WORK|; s|@REGISTRY@|$REGISTRY|; s|@NUMBER@|$number|" "$WORK/scripts/config/$file" >"/run/config/$file"
done

spawn "$name-containerd" containerd --config /run/config/containerd.toml
await test -S /run/containerd/containerd.sock
spawn "$name-kubelet" kubelet --config "$WORK/scripts/config/kubelet.yaml" --kubeconfig "$STATE/$name.conf" \
  --node-ip "$address" --node-labels "topology.kubernetes.io/zone=zone-${name#node-},pool=$pool"
await kubectl get node "$name"
start_proxy "$name-proxy" "$name"
# A first process must stay, to collect the orphans.
while :; do wait; sleep 1; done
