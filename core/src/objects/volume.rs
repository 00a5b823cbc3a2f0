use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use serde::Deserialize;
use serde_json::Value;

/// The scheduler sets it on a claim whose disk is being made for one node.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// The labels that limit a volume from before CSI to some nodes, each with its older spelling.
const TOPOLOGY: [[&str; 2]; 2] = [
    ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"],
    ["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"],
];

/// A PersistentVolumeClaim, and the nodes that its volume can be reached from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    pub name: String,
    /// Whether the claim has a volume. An unbound claim may still pin its pod to any node.
    pub is_bound: bool,
    /// A node reaches the volume if it meets at least one term of each inner list. Empty if every
    /// node reaches the volume.
    pub affinity: Vec<Vec<NodeSelectorTerm>>,
}

impl Claim {
    /// The name of the volume that a claim's manifest is bound to.
    pub fn volume_name(claim: &Value) -> Option<&str> {
        claim["spec"]["volumeName"].as_str().filter(|name| !name.is_empty())
    }

    /// Reads the manifests of a claim and of its volume. Pass `Null` for an object that does not
    /// exist.
    pub fn new(name: &str, claim: &Value, volume: &Value) -> Self {
        let is_bound = !volume.is_null();
        let mut affinity = Vec::new();
        if let Ok(required) = NodeSelector::deserialize(&volume["spec"]["nodeAffinity"]["required"])
        {
            affinity.push(required.node_selector_terms);
        }
        for spellings in TOPOLOGY {
            affinity.extend(by_label(&volume["metadata"]["labels"], spellings));
        }
        if !is_bound && let Some(node) = claim["metadata"]["annotations"][SELECTED_NODE].as_str() {
            let name = requirement("metadata.name", "In", [node]);
            let match_fields = Some(vec![name]);
            affinity.push(vec![NodeSelectorTerm { match_fields, match_expressions: None }]);
        }
        affinity.retain(|terms| !terms.is_empty());
        Self { name: name.into(), is_bound, affinity }
    }
}

/// Turns a volume's zone or region label into node selector terms. As in the scheduler, a node
/// qualifies if it is in one of the volume's zones, or if it has no zone or region label at all.
fn by_label(labels: &Value, [key, old_key]: [&str; 2]) -> Option<Vec<NodeSelectorTerm>> {
    let term = |all| NodeSelectorTerm { match_expressions: Some(all), match_fields: None };
    let absent = |key| requirement(key, "DoesNotExist", []);
    let mut terms = match (labels[key].as_str(), labels[old_key].as_str()) {
        (Some(values), _) => vec![term(vec![requirement(key, "In", values.split("__"))])],
        (None, Some(values)) => {
            let with = |key| term(vec![requirement(key, "In", values.split("__"))]);
            vec![with(key), with(old_key)]
        }
        (None, None) => return None,
    };
    terms.push(term(TOPOLOGY.into_iter().flatten().map(absent).collect()));
    Some(terms)
}

pub(crate) fn requirement<'a>(
    key: &str,
    operator: &str,
    values: impl IntoIterator<Item = &'a str>,
) -> NodeSelectorRequirement {
    let values = Some(values.into_iter().map(String::from).collect());
    NodeSelectorRequirement { key: key.into(), operator: operator.into(), values }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::Node;

    fn reaches(claim: &Claim, labels: Value) -> bool {
        let node = json!({"metadata": {"name": "n1", "labels": labels}});
        let node: Node = serde_json::from_value(node).unwrap();
        claim.affinity.iter().all(|terms| terms.iter().any(|term| node.satisfies(term)))
    }

    #[test]
    fn a_zone_label_ties_a_volume_as_its_node_affinity_does() {
        let [zone, old_zone] = TOPOLOGY[0];
        for key in [zone, old_zone] {
            let volume = json!({"metadata": {"labels": {key: "a__b"}}});
            let claim = Claim::new("data", &json!({}), &volume);
            let nodes = [json!({zone: "b"}), json!({zone: "c"}), json!({})];
            assert_eq!(nodes.map(|labels| reaches(&claim, labels)), [true, false, true]);
        }
    }

    #[test]
    fn a_claim_that_is_being_provisioned_is_tied_to_its_node() {
        let selecting = |node| json!({"metadata": {"annotations": {SELECTED_NODE: node}}});
        let reached =
            |node, volume| reaches(&Claim::new("data", &selecting(node), &volume), json!({}));
        assert!(reached("n1", Value::Null) && !reached("n2", Value::Null));
        assert!(reached("n2", json!({})), "once it is bound, only the volume counts");
    }
}
