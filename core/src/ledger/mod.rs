//! The ledger: the count of each subset's pods in a WorkloadSpread's status.
//!
//! The webhook adds to it. [`admit`] has the rules that place a batch of pods, and [`commit`] has the
//! order of the reads and writes around them. The controller corrects it by [`recount`].

pub mod admit;
pub mod commit;
mod expiry;
pub mod recount;

pub use self::expiry::{Expired, Expiry};
use crate::{
    api::{SubsetStatus, to_i32},
    spread::Layout,
};

/// One entry per subset, in the spec's order, carried over by name.
///
/// A new name in the place of one that left the spec is taken for a rename and inherits its
/// counts and records. If that guess is wrong the subset merely looks fuller until the recount.
pub(crate) fn align(layout: &Layout, mut old: Vec<SubsetStatus>) -> Vec<SubsetStatus> {
    let mut aligned = Vec::with_capacity(layout.subsets.len());
    let names: Vec<_> = old.iter().map(|entry| entry.name.clone()).collect();
    for (i, subset) in layout.subsets.iter().enumerate() {
        let renamed = names.get(i).is_some_and(|name| layout.position(name).is_none());
        let from = names.iter().position(|name| *name == subset.name).or(renamed.then_some(i));
        let mut entry = from.map(|from| std::mem::take(&mut old[from])).unwrap_or_default();
        if entry.name != subset.name {
            // The new subset may instead replace a closed one, on other nodes, so it starts open.
            entry.conditions.clear();
        }
        aligned.push(SubsetStatus { name: subset.name.clone(), ..entry });
    }
    aligned
}

/// Sets `missingReplicas`, which we write and never read, for a workload of `size` pods.
pub(crate) fn set_missing(layout: &Layout, entries: &mut [SubsetStatus], size: u64) {
    for (i, entry) in entries.iter_mut().enumerate() {
        let room = layout.sequence.cap(i, size).map(|cap| cap.saturating_sub(entry.occupancy()));
        entry.missing_replicas = room.map_or(-1, to_i32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{closed, layout};

    #[test]
    fn a_new_name_inherits_the_count_and_not_the_closure() {
        let closed = closed("1 -", 0).status.subset_statuses.remove(0);
        let old = SubsetStatus { name: "old".into(), replicas: 1, ..closed };
        let aligned = align(&layout("1 -"), vec![old]);
        assert_eq!((aligned[0].replicas, aligned[0].closed_since()), (1, None));
    }
}
