//! How much of a node a pod asks for, by the scheduler's arithmetic.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    api::Subset,
    json::{containers, entries, items},
    merge,
    objects::Node,
    placement::inject::late,
    quantity,
};

/// The amount of each resource, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Requests(BTreeMap<String, f64>);

impl Requests {
    /// The requests of a template's pods in `subset`, or unplaced for `None`.
    pub fn of(template: &Value, subset: Option<&Subset>) -> Self {
        let mut pod = template.clone();
        if let Some(patch) = subset.and_then(|subset| subset.patch.as_ref())
            && merge::apply(&mut pod, &late::split(patch, template).0).is_err()
        {
            // Validation reports a patch that cannot be applied.
            return Self::default();
        }
        let spec = &pod["spec"];
        let of_containers = |name: String| {
            // A container's request defaults to its limit.
            let amount = |container: &Value| {
                let amount = |field: &str| quantity::of(&container["resources"][field][&name]);
                amount("requests").or_else(|| amount("limits")).unwrap_or(0.0)
            };
            let init_containers = items(&spec["initContainers"]);
            let peak = quantity::peak(
                init_containers.map(|one| (amount(one), one["restartPolicy"] == "Always")),
                items(&spec["containers"]).map(amount),
            );
            (name, peak)
        };
        let named = containers(&pod).flat_map(|container| {
            ["limits", "requests"].into_iter().flat_map(|one| amounts(&container["resources"][one]))
        });
        let names = BTreeSet::from_iter(named.map(|(name, _)| name));
        let mut requests = Self(names.into_iter().map(of_containers).collect());
        // A limit for the whole pod stands in for its request only if no container has a request.
        for (name, limit) in amounts(&spec["resources"]["limits"]) {
            requests.0.entry(name).or_insert(limit);
        }
        requests.0.extend(amounts(&spec["resources"]["requests"]));
        requests
    }

    pub fn amount(&self, resource: &str) -> f64 {
        self.0.get(resource).copied().unwrap_or(0.0)
    }

    /// The first resource of which the node would have too little, even if it were empty.
    pub(crate) fn lacking_on(&self, node: &Node) -> Option<&str> {
        let lacking = self.0.iter().find(|(name, amount)| !node.has_room_for(name, **amount));
        lacking.map(|(name, _)| name.as_str())
    }
}

fn amounts(map: &Value) -> impl Iterator<Item = (String, f64)> {
    entries(map).filter_map(|(name, amount)| Some((name.clone(), quantity::of(amount)?)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sidecars_init_containers_and_the_pods_own_resources_count_as_in_the_scheduler() {
        let cpu = |amount: f64| json!({"resources": {"requests": {"cpu": amount}}});
        let sidecar = json!({"restartPolicy": "Always", "resources": {"limits": {"cpu": "1500m"}}});
        for (more, expected) in [
            (json!({}), 1.0),
            (json!({"initContainers": [sidecar]}), 2.5),
            (json!({"initContainers": [cpu(2.0), sidecar]}), 2.5),
            (json!({"initContainers": [sidecar, cpu(2.0)]}), 3.5),
            (cpu(4.0), 4.0),
            (json!({"resources": {"limits": {"cpu": 8}}}), 1.0),
        ] {
            let mut pod = json!({"spec": more});
            pod["spec"]["containers"] = json!([cpu(1.0)]);
            assert_eq!(Requests::of(&pod, None).0["cpu"], expected, "{pod}");
        }
    }
}
