//! The processors and memory that a pod requests.
//!
//! The API server has filled in each request that defaults to a limit, so limits are not read.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Spec;
use crate::quantity;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Container {
    resources: Option<Resources>,
    restart_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Resources {
    requests: Option<Amounts>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Amounts {
    #[serde(deserialize_with = "amount")]
    cpu: Option<f64>,
    #[serde(deserialize_with = "amount")]
    memory: Option<f64>,
}

fn amount<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    Ok(quantity::of(&Value::deserialize(deserializer)?))
}

impl Spec {
    pub(super) fn cpu_millis(&self) -> u32 {
        (self.requested(|amounts| amounts.cpu) * 1000.0).round() as u32
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        self.requested(|amounts| amounts.memory).round() as u64
    }

    /// How much of one resource the scheduler reserves for the pod.
    fn requested(&self, resource: fn(&Amounts) -> Option<f64>) -> f64 {
        let of = |resources: &Option<Resources>| resource(resources.as_ref()?.requests.as_ref()?);
        let amount = |container: &Container| of(&container.resources).unwrap_or(0.0);
        let is_sidecar = |one: &Container| one.restart_policy.as_deref() == Some("Always");
        let of_containers = quantity::peak(
            self.init_containers.iter().flatten().map(|one| (amount(one), is_sidecar(one))),
            self.containers.iter().flatten().map(amount),
        );
        let overhead = self.overhead.as_ref().and_then(resource);
        of(&self.resources).unwrap_or(of_containers) + overhead.unwrap_or(0.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use crate::objects::Pod;

    #[test]
    fn a_pod_requests_what_the_scheduler_reserves_for_it() {
        let asking = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu, "memory": "1Ki"}}});
        let mut sidecar = asking("50m");
        sidecar["restartPolicy"] = json!("Always");
        for (mut spec, expected) in [
            (json!({}), (300, 2048)),
            (json!({"initContainers": [sidecar]}), (350, 3072)),
            (json!({"initContainers": [asking("2"), sidecar]}), (2000, 3072)),
            (json!({"initContainers": [sidecar, asking("2")]}), (2050, 3072)),
            (json!({"resources": {"requests": {"cpu": 4}}}), (4000, 2048)),
            (json!({"overhead": {"cpu": "250m", "memory": "1k"}}), (550, 3048)),
            (json!({"overhead": {"cpu": "1e99", "memory": "much"}}), (u32::MAX, 2048)),
        ] {
            spec["containers"] = json!([asking("100m"), asking("0.2"), {"resources": null}]);
            let pod: Pod = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
            assert_eq!((pod.cpu_millis, pod.memory_bytes), expected, "{spec}");
        }
    }
}
