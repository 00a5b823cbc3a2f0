//! Of several Rebalancers that would move the same pods, only one acts.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Rebalancer, RebalancerSpec, RebalancerStatus};
use crate::objects::Target;

/// Of the `others` that are at work on the same workloads as `own`, the one that ranks first.
/// `target_of` finds the target of a spread by the spread's name.
pub fn rival<'a>(
    own: &RebalancerSpec,
    others: impl Iterator<Item = &'a Rebalancer>,
    target_of: impl Fn(&str) -> Option<Target>,
) -> Option<&'a Rebalancer> {
    let workload = |spec: &RebalancerSpec| {
        let of_spread = spec.workload_spread.as_deref().and_then(&target_of);
        of_spread.or(spec.handover.as_ref().map(|handover| handover.from.target()))
    };
    let ours = Some(workload(own)?);
    let is_rival = |&Rebalancer { spec, status, .. }: &&Rebalancer| {
        !status.as_ref().is_some_and(RebalancerStatus::is_completed)
            && (own.feeds(spec) || spec.feeds(own) || workload(spec) == ours)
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
