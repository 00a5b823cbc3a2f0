//! Placing the pods of a CloneSet that is being updated.
//!
//! All revisions of a CloneSet share one list in the ledger, because an in-place update moves a pod
//! to the next revision without admission. A new pod therefore takes a slot that the CloneSet as a
//! whole lacks.
//!
//! A `maxSurge` pod, which exceeds the CloneSet's size, takes the subset of an old pod that will be
//! deleted rather than updated. The CloneSet updates the pods that have been ready longest last,
//! and once it has enough new pods, it deletes the old pods that are left.

use std::cmp::Reverse;

use super::{Barriers, Openings};
use crate::{
    objects::{Kind, Pod},
    spread::Layout,
};

/// The revision of the template that a CloneSet's pod was made from, or has been updated to.
pub(crate) fn template_revision(pod: &Pod) -> Option<&str> {
    let revision = pod.labels.get("controller-revision-hash");
    if pod.owner_kind() == Some(&Kind::CloneSet) { revision } else { None }
}

/// The subset of each pod of a CloneSet's other revisions. The pods that are most likely to be
/// deleted rather than updated come first.
#[derive(Debug, Default)]
pub(crate) struct Predecessors(Vec<usize>);

impl Predecessors {
    pub fn new<'a>(
        spread: &str,
        layout: &Layout,
        revision: &str,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> Self {
        let mut old: Vec<_> = pods
            .filter(|pod| pod.is_active() && template_revision(pod) != Some(revision))
            .collect();
        old.sort_by_key(|pod| {
            (pod.ready_since.is_none(), pod.ready_since, pod.created, Reverse(pod.cost))
        });
        Self(old.into_iter().filter_map(|pod| layout.subset_of(spread, pod)).collect())
    }

    /// The new revision's pods in each subset, given the pods of all revisions in `filled`.
    pub fn own(&self, filled: &[u64]) -> Vec<u64> {
        let mut own = filled.to_vec();
        self.0.iter().for_each(|&subset| own[subset] = own[subset].saturating_sub(1));
        own
    }

    /// The subset for the next pod of a workload of this `size`. If there are no old pods, this is
    /// the usual choice.
    pub fn choose(
        &self,
        layout: &Layout,
        filled: &[u64],
        size: u64,
        openings: &Openings<'_>,
        barriers: &Barriers,
    ) -> Option<usize> {
        let own = self.own(filled);
        let is_max_surge_pod = !self.0.is_empty() && filled.iter().sum::<u64>() >= size;
        let stand_in =
            self.stand_in(layout, filled, size, openings).filter(|&i| barriers.allows(i));
        let usual = stand_in
            .or_else(|| openings.usual(if is_max_surge_pod { &own } else { filled }, barriers))?;
        Some(openings.avoid_blocked(usual, &own, barriers))
    }

    /// The subset for a `maxSurge` pod. `None` if the next pod is within the workload's size, or if
    /// no open subset suits it.
    fn stand_in(
        &self,
        layout: &Layout,
        filled: &[u64],
        size: u64,
        openings: &Openings<'_>,
    ) -> Option<usize> {
        if self.0.is_empty() || filled.iter().sum::<u64>() < size {
            return None;
        }
        let (shape, own) = (layout.sequence.shape(size), self.own(filled));
        let lacks =
            |pods: &[u64], subset: usize| openings.is_open(subset) && pods[subset] < shape[subset];
        let mut stand_ins: Vec<_> = filled
            .iter()
            .zip(&shape)
            .map(|(filled, share)| filled.saturating_sub(*share))
            .collect();
        let mut left_over = self.0.iter().copied().filter(|&subset| {
            let has_stand_in = stand_ins[subset] > 0;
            stand_ins[subset] -= u64::from(has_stand_in);
            !has_stand_in && lacks(&own, subset)
        });
        let vacated = layout.sequence.earliest(filled, |subset| lacks(filled, subset));
        vacated.or_else(|| left_over.next())
    }
}
