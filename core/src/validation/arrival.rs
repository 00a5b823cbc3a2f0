//! What a new spread does to the pods that are already running.

use std::collections::HashMap;

use serde_json::Value;

use super::template_of;
use crate::{
    objects::{Kind, Node, Pod, Target},
    placement::forecast,
    spread::{Layout, Spread, Violations},
};

/// `pods` may hold those of other workloads too.
pub fn arrival_warnings(
    spread: &Spread,
    layout: &Layout,
    workload: &Value,
    pods: &[Pod],
    nodes: &[Node],
) -> Violations {
    let nodes: HashMap<_, _> = nodes.iter().map(|node| (&*node.id.name, node)).collect();
    let template = template_of(workload).unwrap_or(&Value::Null);
    let is_ours = |pod: &&Pod| {
        pod.is_active() && layout.selects(&pod.labels) && belongs_to(pod, &layout.target)
    };
    let node = |name: &str| nodes.get(name).copied();
    let is_running = |pod: &&Pod| pod.node.as_deref().and_then(node).is_some();
    let running: Vec<_> = pods.iter().filter(is_ours).filter(is_running).collect();
    let size = running.len() as u64;

    let (mut unplaced, mut surplus) = (0, 0);
    let mut held = HashMap::<_, u64>::new();
    for (pod, subset) in
        running.iter().zip(forecast::subsets((spread, layout), &running, (template, size), node))
    {
        let held = held.entry((layout.revision_of(pod), subset)).or_default();
        *held += 1;
        match subset {
            Some(subset) => {
                surplus +=
                    u64::from(layout.sequence.cap(subset, size).is_some_and(|cap| *held > cap))
            }
            None => unplaced += u64::from(!layout.is_paused),
        }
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
    found
}

/// A Deployment names each ReplicaSet after itself and the revision, and a CronJob each Job after a time.
fn belongs_to(pod: &Pod, target: &Target) -> bool {
    let Some(owner) = pod.owner.as_ref().map(|owner| &owner.target) else { return false };
    let end = owner.name.strip_prefix(&target.name).and_then(|rest| rest.strip_prefix('-'));
    match (&owner.kind, end) {
        (Kind::ReplicaSet, Some(end)) => end == pod.revision(),
        (Kind::Job, Some(end)) => target.kind.is_cron_job() && end.parse::<u64>().is_ok(),
        _ => owner == target,
    }
}
