//! Placing the pods of a CloneSet that is being updated.
//!
//! Its revisions share one list in the ledger, because an update in place moves a pod from one to
//! the next without admission. So a pod takes a slot that the CloneSet as a whole lacks. One that
//! surges beyond its size stands in for the old pod that is deleted last. The CloneSet updates the
//! pods that have been ready longest last, and deletes those that are left once it has enough.

use std::cmp::Reverse;

use super::{Barriers, Openings};
use crate::{
    objects::{Kind, Pod},
    spread::Layout,
};

/// The revision of the template that a CloneSet's pod was made from, or has been updated to.
pub fn template_revision(pod: &Pod) -> Option<&str> {
    let revision = pod.labels.get("controller-revision-hash");
    if pod.owner_kind() == Some(&Kind::CloneSet) { revision.map(String::as_str) } else { None }
}

/// The subsets of a CloneSet's pods of other revisions, in the order in which they are left over.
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

    /// The slots that the new revision holds, of those that all do.
    pub fn own(&self, held: &[u64]) -> Vec<u64> {
        let mut own = held.to_vec();
        self.0.iter().for_each(|&subset| own[subset] = own[subset].saturating_sub(1));
        own
    }

    /// Where the next pod goes, of a workload that has `size`. Without predecessors, that is as usual.
    pub fn choose(
        &self,
        layout: &Layout,
        held: &[u64],
        size: u64,
        openings: &Openings<'_>,
        barriers: &Barriers,
    ) -> Option<usize> {
        let own = self.own(held);
        let surges = !self.0.is_empty() && held.iter().sum::<u64>() >= size;
        let stand_in = self.stand_in(layout, held, size, openings).filter(|&i| barriers.allows(i));
        let usual =
            stand_in.or_else(|| openings.usual(if surges { &own } else { held }, barriers))?;
        Some(openings.avoid_blocked(usual, &own, barriers))
    }

    /// The subset of a pod that surges. `None` if it does not, or if no open subset suits it.
    fn stand_in(
        &self,
        layout: &Layout,
        held: &[u64],
        size: u64,
        openings: &Openings<'_>,
    ) -> Option<usize> {
        if self.0.is_empty() || held.iter().sum::<u64>() < size {
            return None;
        }
        let (shape, own) = (layout.sequence.shape(size), self.own(held));
        let lacks =
            |pods: &[u64], subset: usize| openings.is_open(subset) && pods[subset] < shape[subset];
        let mut stand_ins: Vec<_> =
            held.iter().zip(&shape).map(|(held, share)| held.saturating_sub(*share)).collect();
        let mut left_over = self.0.iter().copied().filter(|&subset| {
            let has_stand_in = stand_ins[subset] > 0;
            stand_ins[subset] -= u64::from(has_stand_in);
            !has_stand_in && lacks(&own, subset)
        });
        let vacated = layout.sequence.earliest(held, |subset| lacks(held, subset));
        vacated.or_else(|| left_over.next())
    }
}
