//! Conditions, and the other parts of a status that are there for people and pipelines.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{
    Policy,
    ledger::to_i32,
    survey::{Revision, Survey},
};
use crate::{
    api::WorkloadSpreadStatus,
    objects::{Node, Phase, Pod},
};

pub const READY: &str = "Ready";
pub const BALANCED: &str = "Balanced";
pub const NODES_MATCHED: &str = "NodesMatched";

/// As much as an event takes.
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_NAMES: usize = 5;

/// What a condition says.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Verdict {
    pub fn yes(reason: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { holds: true, reason, message }
    }

    pub fn no(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: false, ..Self::yes(reason, message) }
    }

    /// The condition that follows on `previous`. Its time moves only when its status does.
    pub fn condition(
        &self,
        type_: &str,
        previous: &[Condition],
        generation: i64,
        now: Timestamp,
    ) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        let unchanged = previous.iter().find(|old| old.type_ == type_ && old.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: self.message.clone(),
            observed_generation: Some(generation),
            last_transition_time: unchanged
                .map_or_else(|| stored(now), |old| old.last_transition_time.clone()),
        }
    }
}

/// A time as a status keeps it: in whole seconds.
pub fn stored(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// The subsets whose required term no node meets. [`fit`](super::fit) knows the rest of the pod too.
pub fn without_nodes<'a>(
    policy: &Policy,
    nodes: impl Iterator<Item = &'a Node> + Clone,
) -> Vec<usize> {
    let is_unmet = |term| !nodes.clone().any(|node| node.satisfies(term));
    (0..policy.subsets.len())
        .filter(|&i| policy.subsets[i].required().is_some_and(is_unmet))
        .collect()
}

/// Whether every subset has a node.
pub fn nodes_matched(policy: &Policy, without_nodes: &[usize]) -> Verdict {
    if without_nodes.is_empty() {
        return Verdict::yes("NodesFound", "");
    }
    let names = list(without_nodes.iter().map(|&i| policy.subsets[i].name.as_str()));
    Verdict::no(
        "NoMatchingNode",
        format!("No node matches subset {names}; check its required term, or add a node"),
    )
}

/// Whether a subset without nodes is costing pods. One that an autoscaler left empty is not.
pub fn lacks_nodes(survey: &Survey<'_>, without_nodes: &[usize]) -> bool {
    without_nodes
        .iter()
        .any(|&subset| survey.members(subset).any(|pod| pod.phase == Phase::Pending))
}

/// Whether every pod runs where it was declared to, or else the gravest reason why not.
pub fn balanced(survey: &Survey<'_>) -> Verdict {
    let names = |pods: &mut dyn Iterator<Item = &Pod>| {
        Some(list(pods.map(|pod| &*pod.id.name))).filter(|names| !names.is_empty())
    };
    let surplus: u64 = survey.revisions.iter().map(Revision::surplus).sum();
    if let Some(pods) = names(&mut survey.unplaced()) {
        Verdict::no("PodsUnplaced", format!("In no subset: {pods}"))
    } else if let Some(pods) = names(&mut survey.misplaced()) {
        Verdict::no("PodsMisplaced", format!("On a node that their subset does not allow: {pods}"))
    } else if let Some(pods) = names(&mut survey.pending()) {
        Verdict::no("PodsPending", format!("Pending: {pods}"))
    } else if survey.is_scaling {
        Verdict::no("Scaling", format!("The target is on its way to {} pods", survey.size))
    } else if surplus > 0 {
        Verdict::no(
            "ShapeDrifted",
            format!(
                "{surplus} pod(s) belong in another subset; delete them to have them placed again"
            ),
        )
    } else {
        Verdict::yes("InShape", "")
    }
}

/// Fills in what `kubectl get` shows.
pub fn summarise(status: &mut WorkloadSpreadStatus, policy: &Policy, survey: &Survey<'_>) {
    status.shape = Some(survey.shape(policy));
    status.target_replicas = Some(to_i32(survey.size));
    status.pending_pods = Some(to_i32(survey.pending().count() as u64));
    status.unplaced_pods = Some(to_i32(survey.unplaced().count() as u64));
}

/// The first few names, and how many more there are.
pub fn list<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let shown = names.by_ref().take(MAX_NAMES).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{
        survey::Subject,
        testing::{at, owner, pod, policy},
    };

    fn reason(size: u64, pods: [Pod; 2]) -> &'static str {
        let (policy, owner) = (policy("1 -"), owner(size));
        let subject = Subject {
            spread: "web",
            policy: &policy,
            target: Some(&owner),
            declared: None,
            owners: &[],
            pods: &pods.each_ref(),
        };
        balanced(&subject.survey(|_| None)).reason
    }

    #[test]
    fn balance_names_its_gravest_obstacle() {
        let pending = Pod { phase: Phase::Pending, ..pod("q", "b") };
        assert_eq!(reason(2, [pod("p", "a"), pod("q", "b")]), "InShape");
        assert_eq!(reason(2, [pod("p", "b"), pod("q", "b")]), "ShapeDrifted");
        assert_eq!(reason(3, [pod("p", "b"), pod("q", "b")]), "Scaling");
        assert_eq!(reason(3, [pod("p", "a"), pending.clone()]), "PodsPending");
        assert_eq!(reason(3, [pod("p", "gone"), pending]), "PodsUnplaced");
    }

    #[test]
    fn a_conditions_time_moves_only_with_its_status() {
        let first = [Verdict::no("A", "").condition(READY, &[], 1, at(10))];
        let time =
            |verdict: Verdict| verdict.condition(READY, &first, 2, at(20)).last_transition_time.0;
        assert_eq!([time(Verdict::no("B", "")), time(Verdict::yes("C", ""))], [at(10), at(20)]);
    }

    #[test]
    fn a_message_fits_an_event() {
        assert_eq!(
            list(["a", "b", "c", "d", "e", "f", "g"].into_iter()),
            "a, b, c, d, e and 2 more"
        );
        assert!(Verdict::no("A", "é".repeat(2000)).message.len() <= MAX_MESSAGE_BYTES);
    }
}
