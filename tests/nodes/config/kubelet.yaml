apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
volumePluginDir: /var/lib/kubelet/volume-plugins
registryPullQPS: 0
clusterDNS: [10.200.0.1]
clusterDomain: cluster.local
# A user namespace can change nothing of the machine.
featureGates: {KubeletInUserNamespace: true}
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
# Only the cluster's own network reaches the kubelet.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# The disk is the machine's, however full.
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
