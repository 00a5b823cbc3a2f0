//! Of several Rebalancers that would move the same pods, only one acts.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Rebalancer, RebalancerSpec, RebalancerStatus};
use crate::objects::Target;

/// Of the `others` that are at work on the same workloads as `own`, the one that ranks first.
/// `own` moves the pods of `workload`, and `spreads` are the names of the spreads that target that.
pub fn rival<'a>(
    own: &RebalancerSpec,
    workload: &Target,
    spreads: &[String],
    others: impl Iterator<Item = &'a Rebalancer>,
) -> Option<&'a Rebalancer> {
    let is_rival = |&Rebalancer { spec, status, .. }: &&Rebalancer| {
        let has_same_pods = spec.workload_spread.as_ref().is_some_and(|one| spreads.contains(one))
            || spec.handover.as_ref().is_some_and(|one| one.from.target() == *workload);
        (has_same_pods || own.feeds(spec) || spec.feeds(own))
            && !status.as_ref().is_some_and(RebalancerStatus::is_completed)
    };
    others.filter(is_rival).min_by_key(|other| rank(other))
}

/// The lowest rank acts: a Rebalancer that is in mid-move, or else the oldest.
pub(super) fn rank(
    Rebalancer { metadata, status, .. }: &Rebalancer,
) -> (bool, &Option<Time>, &Option<String>) {
    let is_idle = status.as_ref().is_none_or(|status| status.moves() == 0);
    (is_idle, &metadata.creation_timestamp, &metadata.name)
}
