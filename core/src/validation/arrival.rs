//! What a new spread does to the pods that are already running.

use std::collections::HashMap;

use serde_json::Value;

use super::template_of;
use crate::{
    objects::{Kind, Node, Pod, Target},
    placement::forecast::Forecast,
    spread::{Layout, Spread, Violations},
};

/// Warns of running pods that a new spread would leave unplaced, or adopt above a cap. `pods` may
/// include the pods of other workloads.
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
    let mut filled = HashMap::<_, u64>::new();
    let subsets = Forecast { spread, layout, template, size }.subsets(&running, node);
    for (pod, subset) in running.iter().zip(subsets) {
        let filled = filled.entry((layout.revision_of(pod), subset)).or_default();
        *filled += 1;
        match subset {
            Some(subset) => {
                surplus +=
                    u64::from(layout.sequence.cap(subset, size).is_some_and(|cap| *filled > cap))
            }
            None => unplaced += u64::from(!layout.is_paused),
        }
    }

    let (mut found, all) = (Violations::default(), running.len());
    const EFFECT: &str = "they keep running, and go first on a scale-in, unless they are the first pods of a new Deployment";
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

/// Decides from the name of a pod's owner whether the pod is the target's. A Deployment names its
/// ReplicaSets `NAME-REVISION`, and a CronJob names its Jobs `NAME-TIME`.
fn belongs_to(pod: &Pod, target: &Target) -> bool {
    let Some(owner) = pod.owner.as_ref().map(|owner| &owner.target) else { return false };
    let end = owner.name.strip_prefix(&target.name).and_then(|rest| rest.strip_prefix('-'));
    match (&owner.kind, end) {
        (Kind::ReplicaSet, Some(end)) => end == pod.revision(),
        (Kind::Job, Some(end)) => target.kind.is_cron_job() && end.parse::<u64>().is_ok(),
        _ => owner == target,
    }
}
