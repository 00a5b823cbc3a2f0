//! Warning of a subset that selects spot nodes and does not say that it is interruptible.

use crate::{api::Subset, json::entries, spread::Violations};

/// The labels that autoscalers and clouds give to spot nodes, each with its value there.
const SPOT_LABELS: [(&str, &str); 14] = [
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("cloud.google.com/gke-provisioning", "spot"),
    ("cloud.google.com/gke-provisioning", "preemptible"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
    ("kubernetes.azure.com/priority", "spot"),
    ("node.kubernetes.io/lifecycle", "spot"),
    ("node-role.kubernetes.io/spot-worker", "true"),
    ("machine.openshift.io/interruptible-instance", ""),
    ("oci.oraclecloud.com/oke-is-preemptible", "true"),
    ("scheduling.cast.ai/spot", "true"),
    ("spotinst.io/node-lifecycle", "spot"),
];

pub(super) fn warn(subsets: &[Subset], found: &mut Violations) {
    for (i, subset) in subsets.iter().enumerate().filter(|(_, one)| one.interruptible.is_none()) {
        if let Some((key, value)) = SPOT_LABELS.iter().find(|label| selects(subset, label)) {
            let message = format!(
                "is not set, though the subset selects spot nodes by {key}={value}; set it to true \
                 to keep the pods that must not be interrupted off them, or to false"
            );
            found.add(format!("spec.subsets[{i}].interruptible"), message);
        }
    }
}

fn selects(subset: &Subset, (key, spot): &(&str, &str)) -> bool {
    let terms =
        subset.required().into_iter().chain(subset.preferred().iter().map(|one| &one.preference));
    let mut rules = terms.flat_map(|term| term.match_expressions.iter().flatten());
    // Only spot nodes have a label that is a mere flag.
    let is_flag = matches!(*spot, "true" | "") || key.ends_with("scalesetpriority");
    let by_term = rules.any(|rule| {
        let names_spot = rule.values.iter().flatten().any(|value| value.eq_ignore_ascii_case(spot));
        rule.key == *key
            && ((rule.operator == "In" && names_spot) || (rule.operator == "Exists" && is_flag))
    });
    let mut patched = subset.patch.iter().flat_map(|patch| entries(&patch["spec"]["nodeSelector"]));
    by_term || patched.any(|(name, value)| name == key && value == spot)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::testing::term;

    fn warnings(mut subset: Value) -> String {
        subset["name"] = json!("a");
        let mut found = Violations::default();
        warn(&[from_value(subset).unwrap()], &mut found);
        found.to_string()
    }

    #[test]
    fn a_subset_of_spot_nodes_is_asked_to_say_so() {
        let (karpenter, azure) = (SPOT_LABELS[0].0, "kubernetes.azure.com/scalesetpriority");
        let rule =
            |key, operator| json!({"matchExpressions": [{"key": key, "operator": operator}]});
        for subset in [
            json!({"requiredNodeSelectorTerm": term(karpenter, "spot")}),
            json!({"requiredNodeSelectorTerm": rule(azure, "Exists")}),
            json!({"patch": {"spec": {"nodeSelector": {"cloud.google.com/gke-spot": "true"}}}}),
        ] {
            assert!(warnings(subset).starts_with("spec.subsets[0].interruptible: is not set"));
        }
        for subset in [
            json!({"requiredNodeSelectorTerm": term(karpenter, "spot"), "interruptible": false}),
            json!({"requiredNodeSelectorTerm": term(karpenter, "on-demand")}),
            json!({"requiredNodeSelectorTerm": rule(karpenter, "Exists")}),
            json!({"requiredNodeSelectorTerm": rule(azure, "DoesNotExist")}),
        ] {
            assert_eq!(warnings(subset), "");
        }
    }
}
