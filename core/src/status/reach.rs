//! Saying that a target has pods which its spread leaves alone.
//!
//! A spread places and counts only the pods that a workload makes for its own size. Other pods can hang
//! below the target: Flink's workers name its Deployment as their controller, and Spark's executors
//! name their driver pod. Nothing says how many such pods there will be, and nothing makes a deleted
//! one again.

use std::sync::Arc;

use super::{BalanceReason, SpreadReason};
use crate::{
    condition::{Verdict, name_list},
    objects::Pod,
    placement::TargetView,
    spread::Layout,
};

/// The active pods below a target.
#[derive(Debug, Default)]
pub struct Reach {
    /// How many the spread places and counts.
    reached: usize,
    /// How many the target filter leaves out.
    filtered: usize,
    /// The names of the pods that the filter would let through, but that no workload makes.
    beyond: Vec<String>,
}

impl Reach {
    /// `view` has the target's pods before the filter is applied. `controlled_by` returns the pods
    /// whose controller has the given UID.
    pub fn new<'a, Pods: Iterator<Item = &'a Arc<Pod>>>(
        layout: &Layout,
        view: &TargetView,
        controlled_by: impl Fn(&str) -> Pods,
    ) -> Self {
        let own = view.pods().filter(|pod| pod.is_active());
        let reached = own.clone().filter(|pod| layout.covers(pod)).count();
        let target = view.target.iter().filter(|_| !layout.target.kind.makes_pods());
        let controllers = target.map(|target| &target.uid).chain(view.pods().map(|pod| &pod.uid));
        let beyond = controllers.flat_map(|uid| controlled_by(uid));
        let beyond = beyond.filter(|pod| pod.is_active() && layout.selects(&pod.labels));
        let beyond = beyond.map(|pod| pod.id.name.clone()).collect();
        Self { reached, filtered: own.count() - reached, beyond }
    }

    /// `Ready` and `Balanced`, amended to say which pods the spread leaves alone. `declared` is the
    /// target's size according to `replicasPathList`.
    pub fn amend(
        &self,
        ready: Verdict<SpreadReason>,
        balanced: Verdict<BalanceReason>,
        declared: Option<u64>,
    ) -> (Verdict<SpreadReason>, Verdict<BalanceReason>) {
        let left_alone = || {
            format!(
                "Pods whose controller is a pod, or a workload that makes none itself, are left alone: {}",
                name_list(self.beyond.iter().map(String::as_str))
            )
        };
        match (self.reached, self.beyond.len()) {
            // The filter may be meant for a role that has no pods at present, so `Ready` stays as it
            // is.
            (0, 0) if self.filtered > 0 && declared != Some(0) => {
                let why = format!(
                    "The targetFilter selects none of the target's {} pod(s)",
                    self.filtered
                );
                (ready, Verdict::no(BalanceReason::NoPodsReached, why))
            }
            (_, 0) => (ready, balanced),
            (0, _) => {
                let why = format!("It places no pod. {}", left_alone());
                let ready = if ready.holds {
                    Verdict::no(SpreadReason::NoPodsReached, &why)
                } else {
                    ready
                };
                (ready, Verdict::no(BalanceReason::NoPodsReached, why))
            }
            _ if balanced.holds => (ready, Verdict::yes(balanced.reason, left_alone())),
            _ => (ready, balanced),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        objects::{AllowList, Kind, Labels, Target},
        placement::membership,
        testing::{owner, pod, spec, subsets},
    };

    /// The reasons and `Balanced`'s message for a Deployment whose own pod has the role `driver`.
    fn verdicts(filter: Option<&str>, controller: &str) -> (SpreadReason, BalanceReason, String) {
        let mut spec = spec(subsets("-"));
        spec["targetFilter"] =
            json!(filter.map(|role| json!({"selector": {"matchLabels": {"role": role}}})));
        let layout = Layout::new(serde_json::from_value(spec).unwrap()).unwrap();
        let with_role = |role: &str| {
            let labels = Labels::from([("role".into(), role.into())]).into();
            Arc::new(Pod { uid: role.into(), labels, matched: None, ..pod(role, "") })
        };
        let view = TargetView {
            target: Some(Arc::new(owner(1))),
            owners: Vec::new(),
            pods: vec![with_role("driver")],
        };
        let worker = with_role("worker");
        let reach =
            Reach::new(&layout, &view, |uid| (uid == controller).then_some(&worker).into_iter());
        let (ready, balanced) = reach.amend(
            Verdict::yes(SpreadReason::Placing, ""),
            Verdict::yes(BalanceReason::InShape, ""),
            None,
        );
        (ready.reason, balanced.reason, balanced.message)
    }

    #[test]
    fn a_spread_says_which_pods_it_leaves_alone_and_fails_if_those_are_all() {
        for controller in ["owner", "driver"] {
            let (ready, balanced, message) = verdicts(None, controller);
            assert!(
                (ready, balanced) == (SpreadReason::Placing, BalanceReason::InShape)
                    && message.ends_with("alone: worker")
            );
            let (ready, balanced, _) = verdicts(Some("worker"), controller);
            assert_eq!(
                (ready, balanced),
                (SpreadReason::NoPodsReached, BalanceReason::NoPodsReached)
            );
            assert_eq!(
                verdicts(Some("driver"), controller),
                (SpreadReason::Placing, BalanceReason::InShape, String::new())
            );
        }
        let (ready, balanced, message) = verdicts(Some("typo"), "nobody");
        assert!(
            (ready, balanced) == (SpreadReason::Placing, BalanceReason::NoPodsReached)
                && message.contains("selects none")
        );
    }

    #[test]
    fn no_spread_places_a_pod_whose_controller_makes_none_itself() {
        for kind in [Kind::Deployment, Kind::Rollout, Kind::CronJob] {
            let owner = Target { kind, name: "web".into() };
            assert!(membership::targets(&AllowList::default(), &owner, &[]).is_empty());
        }
    }
}
