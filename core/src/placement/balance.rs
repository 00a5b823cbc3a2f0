//! `balanceAcross`: scheduling rules spread a revision's new pods evenly over zones, and deletion
//! costs keep the pods even during a scale-in.
//!
//! Three things should be even, in this order of priority: the revision over the zones, each subset
//! over its zones, and the pods over the nodes.
//!
//! A pod can have only one soft topology spread constraint for the zone, and we use that constraint
//! for the pod's subset. The revision is kept even by a preferred anti-affinity. The scheduler
//! normalises the anti-affinity's score to its full range, however little the zones differ. The
//! anti-affinity therefore outweighs the constraints, which only choose among the emptiest zones.
//!
//! [`rank`] orders the pods for a scale-in. [`Domains`] says whether the pods that are running could
//! be more even, and which should move.

mod domains;
mod ranks;
#[cfg(test)]
pub(crate) mod testing;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube_core::{Expression, Selector, SelectorExt};
use serde_json::{Value, json};

pub use self::domains::Domains;
pub(crate) use self::{
    domains::Shift,
    ranks::{Ranked, rank},
};
use super::{inject::append, ownership::labels_of};
use crate::{
    api::{BalanceAcross, SubsetCondition, marks},
    json::{items, object_at},
    objects::Pod,
    spread::{Layout, Spread},
};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const SOFT: &str = "ScheduleAnyway";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
/// The `maxSkew` of the scheduler's default constraint over nodes. Giving a pod any constraint
/// turns the defaults off, so we add this constraint back.
const NODE_SKEW: i32 = 3;
/// The weight of our anti-affinity. It matters only relative to other preferred terms, so a
/// template's term with the usual weight of 100 wins.
const WEIGHT: i32 = 10;
/// With more domains than this, neither ranks nor running pods are evened out over them, because the
/// work grows with their number. If the domains are single nodes, a ReplicaSet evens out a scale-in by
/// itself.
pub(super) const MAX_DOMAINS: usize = 100;

/// Adds the scheduling rules to a placed pod, unless the pod has an equivalent constraint of its
/// own.
///
/// `selector` is the selector of the pod's owner, and the rules use it to find the pod's siblings.
/// If it selects everything or does not match the pod, the pod gets a label with the value `group`,
/// and the rules select by that label. With [`is_required`], the pod's subset must stay even.
pub fn constrain(
    pod: &mut Value,
    balance: &BalanceAcross,
    selector: &Selector,
    group: u64,
    is_required: bool,
) {
    if has_own(pod, balance) {
        return;
    }
    let (labels, mut revision) = (labels_of(pod), selector.clone());
    if selector.selects_all() || !selector.matches(&labels) {
        let group = format!("{group:016x}");
        object_at(pod, &["metadata", "labels"]).insert(marks::BALANCED.into(), json!(group));
        revision = Expression::Equal(marks::BALANCED.into(), group).into();
    }
    // Without the label, the constraint still counts only the nodes that the subset allows.
    let mut subset = revision.clone();
    let name = labels.get(marks::SUBSET).cloned();
    subset.extend(name.map(|name| Expression::Equal(marks::SUBSET.into(), name)));
    let [revision, subset] = [revision, subset].map(LabelSelector::from);

    let (key, skew) = (balance.topology_key.as_str(), balance.max_skew.unwrap_or(1));
    let constraint = |key: &str, skew: i32, when: &str, pods: &LabelSelector| json!({"topologyKey": key, "maxSkew": skew, "whenUnsatisfiable": when, "labelSelector": pods});
    let apart = |key: &str, weight: i32| json!({"weight": weight, "podAffinityTerm": {"topologyKey": key, "labelSelector": revision}});
    let (mut constraints, mut terms) = (Vec::new(), Vec::new());
    if balance.is_hard() {
        let mut hard = constraint(key, skew, "DoNotSchedule", &revision);
        // Without this policy, the constraint would count only the pods on the nodes of this pod's
        // subset.
        hard["nodeAffinityPolicy"] = json!("Ignore");
        constraints.push(hard);
    } else {
        terms.push(apart(key, WEIGHT));
    }
    if is_required && !balance.is_hard() && !has_constraint(pod, key, "DoNotSchedule") {
        // The zones of other pools count too, since those are the only ones known of an empty pool.
        let mut hard = constraint(key, skew, "DoNotSchedule", &subset);
        (hard["nodeAffinityPolicy"], hard["minDomains"]) = (json!("Ignore"), json!(2));
        constraints.push(hard);
        object_at(pod, &["metadata", "annotations"])
            .insert(marks::BALANCE_REQUIRED.into(), json!("true"));
    }
    if !has_constraint(pod, key, SOFT) {
        constraints.push(constraint(key, skew, SOFT, &subset));
    }
    if key != HOSTNAME && !has_constraint(pod, HOSTNAME, SOFT) {
        constraints.push(constraint(HOSTNAME, NODE_SKEW, SOFT, &revision));
    }
    // This term replaces the scheduler's default constraint over zones. It is not a constraint
    // itself, because the scheduler would then ignore all the pod's other constraints on nodes that
    // have no zone label.
    if key != ZONE {
        terms.push(apart(ZONE, 1));
    }
    append(pod, &["spec", "topologySpreadConstraints"], &constraints);
    append(pod, &["spec", "affinity", "podAntiAffinity", PREFERRED], &terms);
}

/// Whether a new pod of this subset gets a hard constraint, because its siblings wait for an autoscaler.
pub fn is_required(spread: &Spread, layout: &Layout, subset: Option<&str>, pod: &Pod) -> bool {
    let entries = spread.status.versioned_subset_statuses.get(layout.revision_of(pod));
    let entry = entries.into_iter().flatten().find(|entry| Some(&*entry.name) == subset);
    let required = entry.and_then(|entry| entry.condition(SubsetCondition::BALANCE_REQUIRED));
    can_be_required(pod) && required.is_some_and(SubsetCondition::holds)
}

/// A volume decides its pod's zone, and a surge that of its replacement.
pub(crate) fn can_be_required(pod: &Pod) -> bool {
    !pod.has_claim && pod.replaces().is_none()
}

/// Whether a pod or a template already has a constraint with the key and the `whenUnsatisfiable`
/// that we would use.
pub(crate) fn has_own(pod: &Value, balance: &BalanceAcross) -> bool {
    has_constraint(
        pod,
        &balance.topology_key,
        if balance.is_hard() { "DoNotSchedule" } else { SOFT },
    )
}

fn has_constraint(pod: &Value, key: &str, when: &str) -> bool {
    items(&pod["spec"]["topologySpreadConstraints"])
        .any(|own| own["topologyKey"] == key && own["whenUnsatisfiable"] == when)
}

/// How many pods each domain has, as in `zone-a=3 zone-b=2 zone-c=0`. `landed` has each pod's domain.
/// The `usable` domains are listed even if they are empty, unless they are too many to show.
pub fn summary<'a>(
    landed: impl Iterator<Item = &'a str>,
    usable: impl IntoIterator<Item = &'a str>,
) -> String {
    const MAX_SHOWN: usize = 12;
    let mut counts: BTreeMap<_, u64> = usable.into_iter().map(|domain| (domain, 0)).collect();
    landed.for_each(|domain| *counts.entry(domain).or_default() += 1);
    if counts.len() > MAX_SHOWN {
        counts.retain(|_, pods| *pods > 0);
    }
    let shown = counts.iter().take(MAX_SHOWN).map(|(domain, pods)| format!("{domain}={pods}"));
    let more = (counts.len() > MAX_SHOWN).then(|| format!("+{} more", counts.len() - MAX_SHOWN));
    shown.chain(more).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::objects::parse_selector;

    fn zones() -> BalanceAcross {
        BalanceAcross { topology_key: ZONE.into(), ..BalanceAcross::default() }
    }

    #[test]
    fn the_revision_the_subset_and_the_nodes_each_get_a_rule_beside_the_templates_own() {
        let own = json!({"topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"});
        let labels = json!({"app": "web", "hash": "1", "name": "web-0", marks::SUBSET: "a"});
        let mut pod =
            json!({"metadata": {"labels": labels}, "spec": {"topologySpreadConstraints": [own]}});
        for _ in 0..2 {
            constrain(&mut pod, &zones(), &parse_selector("app=web,hash=1").unwrap(), 7, false);
        }
        let revision = json!({"matchLabels": {"app": "web", "hash": "1"}});
        let subset = json!({"matchLabels": {"app": "web", "hash": "1", marks::SUBSET: "a"}});
        let constraints = json!([
            own,
            {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": SOFT, "labelSelector": subset},
            {"topologyKey": HOSTNAME, "maxSkew": 3, "whenUnsatisfiable": SOFT, "labelSelector": revision},
        ]);
        assert_eq!(pod["spec"]["topologySpreadConstraints"], constraints);
        let term = json!({"topologyKey": ZONE, "labelSelector": revision});
        assert_eq!(
            pod["spec"]["affinity"]["podAntiAffinity"][PREFERRED],
            json!([{"weight": WEIGHT, "podAffinityTerm": term}])
        );
    }

    #[test]
    fn no_key_gets_two_constraints_of_one_sort() {
        for key in [ZONE, HOSTNAME] {
            for when in [SOFT, "DoNotSchedule"] {
                let balance = json!({"topologyKey": key, "whenUnsatisfiable": when});
                let own = json!([{"topologyKey": HOSTNAME, "whenUnsatisfiable": SOFT}]);
                for own in [own, json!([])] {
                    let mut pod = json!({"spec": {"topologySpreadConstraints": own}});
                    let balance = serde_json::from_value(balance.clone()).unwrap();
                    constrain(&mut pod, &balance, &Selector::default(), 7, false);
                    let all = items(&pod["spec"]["topologySpreadConstraints"]);
                    let sorts = all
                        .clone()
                        .map(|one| format!("{}{}", one["topologyKey"], one["whenUnsatisfiable"]));
                    assert_eq!(BTreeSet::from_iter(sorts).len(), all.count(), "{pod}");
                    assert!(
                        has_own(&pod, &balance) && has_constraint(&pod, HOSTNAME, SOFT),
                        "{pod}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_summary_lists_empty_domains_unless_they_would_crowd_out_the_others() {
        assert_eq!(summary(["b", "b", "c"].into_iter(), ["a", "b", "a"]), "a=0 b=2 c=1");
        assert_eq!(summary(["z"].into_iter(), "a b c d e f g h i j k l".split(' ')), "z=1");
    }

    #[test]
    fn without_a_selector_the_pods_get_a_label() {
        let mut pod = json!({});
        constrain(&mut pod, &zones(), &Selector::default(), 7, false);
        let selector = &pod["spec"]["topologySpreadConstraints"][0]["labelSelector"];
        assert_eq!(selector["matchLabels"], pod["metadata"]["labels"]);
        assert_eq!(pod["metadata"]["labels"][marks::BALANCED], "0000000000000007");
    }
}
