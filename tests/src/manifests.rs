//! The objects that the tests apply. The workload and its spread are both named `web`.

use serde_json::{Value, json};

pub const ZONE: &str = "topology.kubernetes.io/zone";

/// Subsets `a`, `b` and `c`, each confined to its zone, from limits such as `"3 2..30% -"`:
/// a count, a floor with a share, and no cap.
pub fn subsets(limits: &str) -> Value {
    let subset = |(limits, name): (&str, char)| {
        let mut subset =
            json!({"name": name, "requiredNodeSelectorTerm": term(ZONE, &format!("zone-{name}"))});
        let cap = limits.split_once("..").map_or(limits, |(floor, cap)| {
            subset["minReplicas"] = json!(floor.parse::<i32>().unwrap());
            cap
        });
        if cap != "-" {
            subset["maxReplicas"] = cap.parse::<i32>().map_or(json!(cap), |count| json!(count));
        }
        subset
    };
    limits.split(' ').zip('a'..).map(subset).collect()
}

pub fn term(key: &str, value: &str) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]})
}

pub fn spread(kind: &str, limits: &str) -> Value {
    named_spread("web", kind, limits)
}

pub fn named_spread(name: &str, kind: &str, limits: &str) -> Value {
    json!({
        "apiVersion": "apps.kruise.io/v1alpha1",
        "kind": "WorkloadSpread",
        "metadata": {"name": name},
        "spec": {"targetRef": {"apiVersion": api_version(kind), "kind": kind, "name": name}, "subsets": subsets(limits)},
    })
}

pub fn workload(kind: &str, size: u64) -> Value {
    named_workload("web", kind, size)
}

pub fn named_workload(name: &str, kind: &str, size: u64) -> Value {
    let labels = json!({"app": name});
    let mut template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "app:1"}]}});
    let spec = if kind == "Job" {
        template["spec"]["restartPolicy"] = json!("Never");
        json!({"parallelism": size, "completions": size, "template": template})
    } else {
        json!({"replicas": size, "selector": {"matchLabels": labels}, "template": template})
    };
    json!({"apiVersion": api_version(kind), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// An object named `web`.
pub fn object(kind: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version(kind), "kind": kind, "metadata": {"name": "web"}, "spec": spec})
}

/// The objects of a file in `examples/`.
pub fn example(file: &str) -> Vec<Value> {
    let manifests =
        spread_shared::manifests::read(&crate::repository(&format!("examples/{file}.yaml")), false);
    manifests.unwrap().into_iter().map(|manifest| manifest.object).collect()
}

/// The object with a JSON merge patch applied.
pub fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

pub fn api_version(kind: &str) -> &'static str {
    match kind {
        "Deployment" | "ReplicaSet" | "StatefulSet" | "ControllerRevision" => "apps/v1",
        "Job" | "CronJob" => "batch/v1",
        "PodDisruptionBudget" => "policy/v1",
        "WorkloadSpread" | "CloneSet" => "apps.kruise.io/v1alpha1",
        "Rebalancer" | "StatefulGrid" | "ConfigSync" | "SpreadPolicy" => {
            "workloadspread.io/v1alpha1"
        }
        "HorizontalPodAutoscaler" => "autoscaling/v2",
        "Rollout" => "argoproj.io/v1alpha1",
        "Fleet" | "Shard" | "Pool" => "example.io/v1",
        _ => "v1",
    }
}
