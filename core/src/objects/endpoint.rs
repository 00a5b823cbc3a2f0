use std::{collections::BTreeMap, net::IpAddr};

use derive_more::Deref;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{Object, Phase, Pod, Version, references};
use crate::{api::marks, json::items};

/// A pod, with the extra fields that are needed to call its hooks and to judge its health.
#[derive(Clone, Debug, Default, Deref, Deserialize, PartialEq)]
#[serde(try_from = "Value")]
pub struct Endpoint {
    #[deref]
    pub pod: Pod,
    pub ip: Option<IpAddr>,
    pub host_network: bool,
    /// Its containers' ports that have a name.
    pub ports: BTreeMap<String, u16>,
    /// `HOSTNAME.SUBDOMAIN`, if a headless Service gives it a name.
    pub host: Option<String>,
    /// Whether any of its containers has ever run.
    pub has_started: bool,
    /// Whether the pod has been unready ever since its kubelet started it.
    pub was_never_ready: bool,
    pub unready_since: Option<Timestamp>,
    /// How long its slowest readiness probe takes to notice a failure.
    pub probe_seconds: u32,
    /// The restarts of all its containers together, sidecars included.
    pub all_restarts: i32,
    /// The restarts of the container or sidecar that has had the fewest.
    pub fewest_restarts: i32,
    /// The ConfigMaps that the pod uses and whose names look like a ConfigSync's proven copy.
    pub proven_copies: Vec<String>,
    /// The pod's annotations that the extensions read: those about config and restarts, and
    /// [`marks::RETIRING`].
    pub annotations: BTreeMap<String, String>,
}

impl Endpoint {
    pub fn fqdn(&self, cluster_domain: &str) -> Option<String> {
        let namespace = &self.id.namespace;
        Some(match &self.host {
            Some(host) => format!("{host}.{namespace}.svc.{cluster_domain}"),
            None => format!(
                "{}.{namespace}.pod.{cluster_domain}",
                self.ip?.to_string().replace(['.', ':'], "-")
            ),
        })
    }
}

impl Object for Endpoint {
    fn version(&self) -> Version {
        self.pod.version
    }
}

impl TryFrom<Value> for Endpoint {
    type Error = serde_json::Error;

    fn try_from(manifest: Value) -> Result<Self, Self::Error> {
        let (pod, spec, status) =
            (Pod::deserialize(&manifest)?, &manifest["spec"], &manifest["status"]);
        let ports = items(&spec["containers"])
            .chain(items(&spec["initContainers"]))
            .flat_map(|container| items(&container["ports"]));
        let port = |port: &Value| {
            Some((port["name"].as_str()?.into(), port["containerPort"].as_u64()?.try_into().ok()?))
        };
        let sidecars =
            items(&spec["initContainers"]).filter(|one| one["restartPolicy"] == "Always");
        let is_sidecar =
            |one: &&Value| sidecars.clone().any(|sidecar| sidecar["name"] == one["name"]);
        let [main, init] =
            ["containerStatuses", "initContainerStatuses"].map(|list| items(&status[list]));
        let containers = main.clone().chain(init.clone().filter(is_sidecar));
        let probed = items(&spec["containers"]).chain(sidecars.clone());
        let config_maps = references(spec).into_iter().filter(|(kind, _)| *kind == "ConfigMap");
        let restarts = |container: &Value| {
            container["restartCount"].as_i64().unwrap_or(0).clamp(0, i32::MAX.into()) as i32
        };
        let has_run = |container: &Value| {
            ["running", "terminated"].iter().any(|state| container["state"][state].is_object())
        };
        let annotations = manifest["metadata"]["annotations"].as_object().into_iter().flatten();
        let annotations = annotations.filter(|(key, _)| {
            [marks::CONFIG_PREFIX, marks::RESTART_PREFIX]
                .iter()
                .any(|prefix| key.starts_with(prefix))
                || *key == marks::RETIRING
        });
        let time = |time: &Value| time.as_str()?.parse::<Timestamp>().ok();
        let unready = items(&status["conditions"])
            .find(|condition| condition["type"] == "Ready" && condition["status"] == "False");
        let unready_since = unready.and_then(|unready| time(&unready["lastTransitionTime"]));
        Ok(Self {
            // The kubelet sets `startTime` and the Ready condition in its first report. Both are in
            // whole seconds, so they can differ by one.
            was_never_ready: unready_since
                .zip(time(&status["startTime"]))
                .is_some_and(|(since, start)| since.duration_since(start).as_secs() <= 1),
            unready_since,
            probe_seconds: probed.filter_map(probe_seconds).max().unwrap_or(0),
            ip: status["podIP"].as_str().and_then(|ip| ip.parse().ok()),
            host_network: spec["hostNetwork"] == true,
            ports: ports.filter_map(port).collect(),
            host: spec["hostname"]
                .as_str()
                .zip(spec["subdomain"].as_str())
                .map(|(host, subdomain)| format!("{host}.{subdomain}")),
            has_started: pod.phase != Phase::Pending
                || pod.restarts > 0
                || containers.clone().any(has_run),
            all_restarts: main.chain(init).map(restarts).fold(0, i32::saturating_add),
            fewest_restarts: containers.map(restarts).min().unwrap_or(0),
            proven_copies: config_maps
                .filter_map(|(_, name)| name.ends_with(marks::PROVEN_SUFFIX).then_some(name))
                .collect(),
            annotations: annotations
                .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())))
                .collect(),
            pod,
        })
    }
}

fn probe_seconds(container: &Value) -> Option<u32> {
    let probe = container.get("readinessProbe")?;
    let field = |name: &str, default| probe[name].as_u64().unwrap_or(default);
    let all = field("periodSeconds", 10).saturating_mul(field("failureThreshold", 3));
    Some(all.saturating_add(field("timeoutSeconds", 1)).try_into().unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_turned_unready_later_was_ready_before() {
        let was_never_ready = |since: &str| {
            let conditions =
                json!([{"type": "Ready", "status": "False", "lastTransitionTime": since}]);
            Endpoint::try_from(json!({"metadata": {}, "status": {"startTime": "2026-01-01T10:00:00Z", "conditions": conditions}})).unwrap().was_never_ready
        };
        assert_eq!(
            ["2026-01-01T10:00:01Z", "2026-01-01T10:00:09Z"].map(was_never_ready),
            [true, false]
        );
    }

    #[test]
    fn a_native_sidecar_counts_as_a_container() {
        let sidecar = json!({"name": "app", "restartPolicy": "Always", "readinessProbe": {}});
        let spec = json!({"containers": [{"name": "idle"}], "initContainers": [sidecar]});
        let running = json!({"name": "app", "restartCount": 1, "state": {"running": {}}});
        let status =
            json!({"containerStatuses": [{"restartCount": 2}], "initContainerStatuses": [running]});
        let pod =
            Endpoint::try_from(json!({"metadata": {}, "spec": spec, "status": status})).unwrap();
        assert_eq!((pod.probe_seconds, pod.fewest_restarts, pod.all_restarts), (31, 1, 3));
    }

    #[test]
    fn an_init_containers_restart_counts_and_is_no_start() {
        let status = json!({"containerStatuses": [{"restartCount": 0}], "initContainerStatuses": [{"restartCount": 2}]});
        let pod = Endpoint::try_from(json!({"metadata": {}, "status": status})).unwrap();
        assert_eq!((pod.all_restarts, pod.fewest_restarts, pod.has_started), (2, 0, false));
    }
}
