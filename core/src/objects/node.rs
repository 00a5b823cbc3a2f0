use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Id, Labels, Object, Version,
    meta::{Condition, Wire, condition},
};
use crate::{json::entries, quantity};

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const CORDONED: &str = "node.kubernetes.io/unschedulable";
/// The taints of a node that an autoscaler or the cloud is removing. Such a node need not be
/// cordoned: Karpenter only taints it.
const REMOVAL_TAINTS: [&str; 5] = [
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
    "node.kubernetes.io/out-of-service",
    "node.cloudprovider.kubernetes.io/shutdown",
];
/// The taints by which the AWS Node Termination Handler and GKE give notice that a node will stop.
pub const TERMINATION_TAINTS: [&str; 4] = [
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/scheduled-maintenance",
    "cloud.google.com/impending-node-termination",
];

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Wire<Spec, Status>")]
pub struct Node {
    pub id: Id,
    pub version: Version,
    pub labels: Labels,
    /// The node's taints, plus the taints that Kubernetes is about to add because the node is not
    /// ready or is cordoned.
    pub taints: Vec<Taint>,
    /// Ready and not cordoned.
    pub usable: bool,
    /// The node's allocatable CPU, memory, huge pages and devices. Empty if the node has reported
    /// none.
    pub allocatable: Vec<(Box<str>, f64)>,
}

impl Node {
    /// Whether the node is not ready or unreachable, so that its pods have probably stopped
    /// running.
    pub fn is_down(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == NOT_READY || taint.key == UNREACHABLE)
    }

    /// Whether the node has a taint whose key is among `notices`. Those taints announce that the
    /// node will stop.
    pub fn has_notice(&self, notices: &[String]) -> bool {
        self.taints.iter().any(|taint| notices.contains(&taint.key))
    }

    /// Whether a pod on it can be expected to stay.
    pub(crate) fn is_in_service(&self, notices: &[String]) -> bool {
        let is_leaving = self.taints.iter().any(|taint| REMOVAL_TAINTS.contains(&&*taint.key));
        self.usable && !is_leaving && !self.has_notice(notices)
    }

    /// Whether the node, if it were empty, would have room for a pod that requests this amount. The
    /// answer is yes for a resource that `allocatable` does not track.
    pub(crate) fn has_room_for(&self, resource: &str, amount: f64) -> bool {
        let has = self
            .allocatable
            .iter()
            .find(|(name, _)| **name == *resource)
            .map_or(0.0, |(_, has)| *has);
        self.allocatable.is_empty() || !is_kept(resource) || amount <= has
    }

    /// Whether the node meets every requirement. As in Kubernetes, an empty term matches nothing.
    pub(crate) fn satisfies(&self, term: &NodeSelectorTerm) -> bool {
        let labels = term.match_expressions.iter().flatten();
        let fields = term.match_fields.iter().flatten();
        let mut results = labels
            .map(|requirement| meets(self.labels.get(&requirement.key), requirement))
            .chain(fields.map(|requirement| meets(Some(&self.id.name), requirement)))
            .peekable();
        results.peek().is_some() && results.all(|met| met)
    }

    /// Whether these tolerations cover every taint that has one of these effects.
    pub(crate) fn is_tolerated(&self, effects: &[&str], tolerations: &[&[Toleration]]) -> bool {
        let mut taints = self.taints.iter().filter(|taint| effects.contains(&&*taint.effect));
        taints.all(|taint| tolerations.iter().copied().flatten().any(|t| tolerates(t, taint)))
    }
}

/// The nodes of a cluster, at one moment.
#[derive(Debug, Default)]
pub struct Nodes<'a>(Vec<&'a Node>);

impl<'a> Nodes<'a> {
    pub fn new(nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by_key(|node| &node.id.name);
        Self(nodes)
    }

    pub fn get(&self, name: &str) -> Option<&'a Node> {
        Some(self.0[self.0.binary_search_by_key(&name, |node| &node.id.name).ok()?])
    }

    pub fn all(&self) -> impl Iterator<Item = &'a Node> + Clone {
        self.0.iter().copied()
    }
}

fn is_kept(resource: &str) -> bool {
    matches!(resource, "cpu" | "memory")
        || resource.contains('/')
        || resource.starts_with("hugepages-")
}

pub(crate) fn meets(value: Option<&String>, requirement: &NodeSelectorRequirement) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match requirement.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

pub(crate) fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    let any_or = |field, wanted: &String| text(field).is_empty() || text(field) == wanted;
    any_or(&toleration.effect, &taint.effect)
        && any_or(&toleration.key, &taint.key)
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

impl Object for Node {
    fn version(&self) -> Version {
        self.version
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<TaintWithoutTime>,
    unschedulable: bool,
}

/// A taint without its `timeAdded`, which could be a time that fails to parse.
#[derive(Default, Deserialize)]
#[serde(default)]
struct TaintWithoutTime {
    key: String,
    value: Option<String>,
    effect: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    allocatable: Value,
}

impl From<Wire<Spec, Status>> for Node {
    fn from(Wire { metadata, spec, status }: Wire<Spec, Status>) -> Self {
        let taint = |TaintWithoutTime { key, value, effect }| Taint {
            key,
            value,
            effect,
            time_added: None,
        };
        let mut taints: Vec<_> = spec.taints.into_iter().map(taint).collect();
        let is_ready = |status_| condition(&status.conditions, "Ready", status_).is_some();
        let implied = [
            (NOT_READY, is_ready("False")),
            (UNREACHABLE, is_ready("Unknown")),
            (CORDONED, spec.unschedulable),
        ];
        for (key, holds) in implied {
            if holds && !taints.iter().any(|taint| taint.key == key) {
                let effect = "NoSchedule".into();
                taints.push(Taint { key: key.into(), effect, ..Taint::default() });
            }
        }
        let kept = entries(&status.allocatable).filter(|(name, _)| is_kept(name));
        let amounts =
            kept.filter_map(|(name, amount)| Some((name.as_str().into(), quantity::of(amount)?)));
        Self {
            allocatable: amounts.filter(|(_, amount)| *amount > 0.0).collect(),
            id: metadata.id(),
            version: metadata.resource_version,
            labels: metadata.labels.unwrap_or_default(),
            taints,
            usable: !spec.unschedulable && is_ready("True"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn node() -> Node {
        from_value(json!({
            "metadata": {"name": "n1", "labels": {"pool": "spot", "cores": "8"}},
            "spec": {"taints": [{"key": "spot", "value": "yes", "effect": "NoSchedule"}]},
        }))
        .unwrap()
    }

    #[test]
    fn every_operator_is_evaluated() {
        for (key, operator, values, expected) in [
            ("pool", "In", json!(["spot"]), true),
            ("zone", "In", json!(["spot"]), false),
            ("zone", "NotIn", json!(["a"]), true),
            ("pool", "NotIn", json!(["spot"]), false),
            ("pool", "Exists", json!([]), true),
            ("pool", "DoesNotExist", json!([]), false),
            ("cores", "Gt", json!(["7"]), true),
            ("cores", "Lt", json!(["8"]), false),
            ("pool", "Gt", json!(["7"]), false),
        ] {
            let term =
                json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
            assert_eq!(node().satisfies(&from_value(term).unwrap()), expected, "{key} {operator}");
        }
        let by_name =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]});
        assert!(node().satisfies(&from_value(by_name).unwrap()));
        assert!(!node().satisfies(&NodeSelectorTerm::default()));
    }

    #[test]
    fn only_taints_of_the_named_effects_need_tolerating() {
        let tolerated = |t| node().is_tolerated(&["NoSchedule"], &[&[from_value(t).unwrap()]]);
        assert!(node().is_tolerated(&["NoExecute"], &[]));
        assert!(tolerated(json!({"operator": "Exists"})));
        assert!(tolerated(json!({"key": "spot", "value": "yes"})));
        assert!(!tolerated(json!({"key": "spot", "value": "no"})));
        assert!(!tolerated(json!({"key": "spot", "operator": "Exists", "effect": "NoExecute"})));
    }
}
