//! Conditions, and the other parts of a status that are there for people and pipelines.

use super::BalanceReason;
use crate::{
    api::{WorkloadSpreadStatus, to_i32},
    condition::{Verdict, name_list},
    objects::Pod,
    placement::{Revision, Survey},
    spread::Layout,
};

/// Whether every pod runs where it was declared to, or else the gravest reason why not.
pub fn balanced(survey: &Survey<'_>) -> Verdict<BalanceReason> {
    let names = |pods: &mut dyn Iterator<Item = &Pod>| {
        Some(name_list(pods.map(|pod| &*pod.id.name))).filter(|names| !names.is_empty())
    };
    let surplus: u64 = survey.revisions.iter().map(Revision::surplus).sum();
    if let Some(pods) = names(&mut survey.unplaced()) {
        Verdict::no(BalanceReason::PodsUnplaced, format!("In no subset: {pods}"))
    } else if let Some(pods) = names(&mut survey.misplaced()) {
        Verdict::no(
            BalanceReason::PodsMisplaced,
            format!("On a node that their subset does not allow: {pods}"),
        )
    } else if let Some(pods) = names(&mut survey.pending()) {
        Verdict::no(BalanceReason::PodsPending, format!("Pending: {pods}"))
    } else if survey.is_scaling {
        Verdict::no(
            BalanceReason::Scaling,
            format!("The target is on its way to {} pods", survey.size),
        )
    } else if surplus > 0 {
        let fix = "a rollout or a Rebalancer replaces them";
        Verdict::no(
            BalanceReason::ShapeDrifted,
            format!("{surplus} pod(s) belong in another subset; {fix}"),
        )
    } else {
        Verdict::yes(BalanceReason::InShape, "")
    }
}

/// Fills in what `kubectl get` shows.
pub(crate) fn summarise(status: &mut WorkloadSpreadStatus, layout: &Layout, survey: &Survey<'_>) {
    status.shape = Some(survey.shape(layout));
    status.target_replicas = Some(to_i32(survey.size));
    status.pending_pods = Some(to_i32(survey.pending().count() as u64));
    status.unplaced_pods = Some(to_i32(survey.unplaced().count() as u64));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        objects::Phase,
        placement::Subject,
        testing::{layout, owner, pod},
    };

    fn reason(size: u64, pods: [Pod; 2]) -> BalanceReason {
        let (layout, owner) = (layout("1 -"), owner(size));
        let subject = Subject {
            spread: "web",
            layout: &layout,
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
        assert_eq!(reason(2, [pod("p", "a"), pod("q", "b")]), BalanceReason::InShape);
        assert_eq!(reason(2, [pod("p", "b"), pod("q", "b")]), BalanceReason::ShapeDrifted);
        assert_eq!(reason(3, [pod("p", "b"), pod("q", "b")]), BalanceReason::Scaling);
        assert_eq!(reason(3, [pod("p", "a"), pending.clone()]), BalanceReason::PodsPending);
        assert_eq!(reason(3, [pod("p", "gone"), pending]), BalanceReason::PodsUnplaced);
    }
}
