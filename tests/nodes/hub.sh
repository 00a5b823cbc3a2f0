#!/usr/bin/env bash
# The cluster's first process: the control plane, a registry, DNS, and the router between the nodes.
#
# It then takes orders, one a line, from the pipe $STATE/orders: `stop NAME` pulls the plug of a node
# or of the control-plane, and `start NAME` starts it again with what is on its disk.
set -euo pipefail
. "$WORK/scripts/common.sh"
export HOME=$STATE

control_plane=(etcd apiserver controller-manager scheduler)

set_up_network() {
  echo "nameserver $HUB" >/run/resolv.conf
  mount --bind /run/resolv.conf /etc/resolv.conf
  ip link add hub type bridge
  ip address add $HUB/32 dev hub
  ip link set hub up
  ip route add 10.96.0.0/16 dev hub
  # The pods of a stopped node do not answer, as on a real network.
  ip link add void type veth peer name void-end
  ip link set void arp off up
  ip link set void-end up
  ip route add 10.244.0.0/16 dev void
}

make_credentials() {
  local node key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
  openssl req -x509 "${key[@]}" -subj /CN=ca -keyout ca.key -out ca.crt
  openssl req -x509 "${key[@]}" -subj /CN=api -CA ca.crt -CAkey ca.key -keyout api.key -out api.crt \
    -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:$HUB,IP:10.96.0.1
  openssl genrsa -out accounts.key 2048
  add_user admin admin system:masters
  for node in "${NODES[@]}"; do add_user "$node" "system:node:$node" system:nodes; done
}

# add_user FILE USER GROUP
add_user() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,$2,$2,$3" >>tokens.csv
  install -m 600 /dev/stdin "$1.conf" <<END
apiVersion: v1
kind: Config
current-context: nodes
contexts: [{name: nodes, context: {cluster: nodes, user: $1}}]
clusters: [{name: nodes, cluster: {server: "https://$HUB:6443", certificate-authority: $STATE/ca.crt}}]
users: [{name: $1, user: {token: "$token"}}]
END
}

start_control_plane() {
  local etcd=http://127.0.0.1:2379 client=(--kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false)
  spawn etcd etcd --data-dir etcd --listen-client-urls $etcd --advertise-client-urls $etcd \
    --listen-peer-urls http://127.0.0.1:2380
  spawn apiserver kube-apiserver --etcd-servers $etcd --advertise-address $HUB \
    --service-cluster-ip-range 10.96.0.0/16 --tls-cert-file api.crt --tls-private-key-file api.key \
    --token-auth-file tokens.csv --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction \
    --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
  await kubectl get --raw /readyz
  spawn controller-manager kube-controller-manager "${client[@]}" --root-ca-file ca.crt \
    --service-account-private-key-file accounts.key --flex-volume-plugin-dir /run/flex
  spawn scheduler kube-scheduler "${client[@]}"
}

# Node number N has the addresses 10.200.0.1N and fd00:N::2, and its pods 10.244.N.0/24.
start_node() {
  local name=$1 number controller
  number=$(tr abc 123 <<<"${name#node-}")
  for controller in "${CONTROLLERS[@]}"; do await remove_cgroup "/sys/fs/cgroup/$controller/$name"; done
  spawn "$name" run_node "$name" "$number"
  await_namespace "${pid_of[$name]}" net
  ip link add "$name" type veth peer name eth0 netns "${pid_of[$name]}"
  ip address add $HUB peer "10.200.0.1$number" dev "$name"
  ip address add "fd00:$number::1/64" dev "$name" nodad
  ip link set "$name" up
  ip route replace "10.244.$number.0/24" via "10.200.0.1$number"
}

run_node() {
  local controller
  for controller in "${CONTROLLERS[@]}"; do join_new_cgroup "/sys/fs/cgroup/$controller/$1"; done
  exec "${ISOLATED[@]}" "$WORK/scripts/node.sh" "$@"
}

pull_plug() {
  local name
  for name in "$@"; do
    kill -KILL "${pid_of[$name]}"
    wait "${pid_of[$name]}" || true
  done
}

obey() {
  case "$1 $2" in
    "stop control-plane") pull_plug "${control_plane[@]}" ;;
    "start control-plane") start_control_plane ;;
    "stop node-"[abc]) if ip link delete "$2"; then pull_plug "$2"; fi ;;
    "start node-"[abc]) ip link show "$2" || start_node "$2" ;;
    *) echo "no such order: $1 $2" ;;
  esac
}

boot hub
set_up_network
make_credentials
spawn registry docker-registry serve "$WORK/scripts/config/registry.yaml"
start_control_plane
for node in "${NODES[@]}"; do start_node "$node"; done
await kubectl wait --for=condition=Ready node "${NODES[@]}"
# The API server calls a webhook on its Service's address.
start_proxy hub-proxy "${NODES[0]}"
spawn dns "$WORK/scripts/dns.sh"
await kubectl get serviceaccount default
touch ready

exec 3<>orders
while read -r -u 3 verb name; do
  obey "$verb" "$name" || echo "failed: $verb $name"
  echo "$verb $name" >>obeyed
done
