#!/usr/bin/env bash
# The cluster's DNS. It knows only the pods of headless Services, and asks no other server.
set -uo pipefail
. "$WORK/scripts/common.sh"

records='{{range .items}}{{$service := index .metadata.labels "kubernetes.io/service-name"}}{{$namespace := .metadata.namespace}}
{{range .endpoints}}{{if .hostname}}{{index .addresses 0}} {{.hostname}}.{{$service}}.{{$namespace}}.svc.cluster.local
{{end}}{{end}}{{end}}'
headless=(endpointslices --all-namespaces --selector service.kubernetes.io/headless)

touch hosts
dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ --addn-hosts "$STATE/hosts" &
# The watch ends with the control plane.
while sleep 1; do
  kubectl get "${headless[@]}" --watch --output name | while read -r _; do
    while read -r -t 0.1 _; do :; done
    kubectl get "${headless[@]}" --output go-template="$records" >hosts && kill -HUP $!
  done
done
