//! What a new spread does to the pods that are already running.

use std::collections::HashMap;

use serde_json::Value;

use super::template_of;
use crate::{
    objects::{Kind, Node, Pod, Target},
    placement::{Orphan, cost},
    spread::{Policy, Spread, Violations},
};

/// `pods` may hold those of other workloads too.
pub fn arrival_warnings(
    spread: &Spread,
    policy: &Policy,
    workload: &Value,
    pods: &[Pod],
    nodes: &[Node],
) -> Violations {
    let nodes: HashMap<_, _> = nodes.iter().map(|node| (&node.id.name, node)).collect();
    let template = template_of(workload).unwrap_or(&Value::Null);
    let is_ours = |pod: &&Pod| {
        pod.is_active() && policy.selects(&pod.labels) && belongs_to(pod, &policy.target)
    };
    let running: Vec<_> = (pods.iter().filter(is_ours))
        .filter_map(|pod| Some((pod, *nodes.get(pod.node.as_ref()?)?)))
        .collect();
    let cap = |subset| policy.sequence.cap(subset, running.len() as u64);

    let (mut unplaced, mut surplus) = (0, 0);
    let mut held = HashMap::<_, u64>::new();
    for &(pod, node) in &running {
        let has_room = |subset| {
            let held = held.get(&(pod.revision(), subset)).copied().unwrap_or(0);
            cap(subset).is_none_or(|cap| held < cap)
        };
        let adopted = || Orphan { spread, policy, pod, node }.choose(template, has_room);
        let Some(subset) = policy.subset_of(&spread.id.name, pod).or_else(adopted) else {
            unplaced += 1;
            continue;
        };
        surplus += u64::from(!has_room(subset));
        *held.entry((pod.revision(), subset)).or_default() += 1;
    }

    let (mut found, all) = (Violations::default(), running.len());
    const EFFECT: &str = "they keep running, and go first on a scale-in";
    if unplaced > 0 {
        let message = format!(
            "{unplaced} of {all} running pod(s) are on nodes that no subset takes, and stay unplaced; {EFFECT}"
        );
        found.add("spec.subsets", message);
    }
    if surplus > 0 {
        let message =
            format!("{surplus} of {all} running pod(s) will be above their subset's cap; {EFFECT}");
        found.add("spec.subsets", message);
    }
    let has_cost = |pod: &Pod| pod.cost.is_some() && pod.owner_kind().is_some_and(cost::applies_to);
    let is_overwritten = |pod: &&Pod| pod.matched.is_none() && has_cost(pod);
    if let costed @ 1.. = pods.iter().filter(is_ours).filter(is_overwritten).count() {
        let message = format!(
            "{costed} pod(s) have a pod-deletion-cost of their own, which the spread overwrites"
        );
        found.add("spec.targetRef", message);
    }
    found
}

/// A Deployment names each ReplicaSet after itself and the revision.
fn belongs_to(pod: &Pod, target: &Target) -> bool {
    let set =
        Target { kind: Kind::ReplicaSet, name: format!("{}-{}", target.name, pod.revision()) };
    pod.owner.as_ref().is_some_and(|owner| owner.target == *target || owner.target == set)
}
