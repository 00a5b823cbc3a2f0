//! Placing the pods of a StatefulSet. The i-th pod takes slot i, so no ledger is needed.
//!
//! This rule is exact as long as every pod is in the subset of its own slot, which is the pod's
//! *home*. A pod can end up elsewhere after an edit of the spread or of the ordinals, an adoption
//! or a closed subset, or because a volume pins it. Admission then lists the pods, and counts them
//! where they really are.

use super::{
    Need, Placement,
    explain::explain,
    fit::Barriers,
    openings::{self, Openings},
};
use crate::{
    api::WorkloadSpreadStatus,
    objects::{Pod, Workload},
    spread::{Cap, Layout, Sequence, Spread},
};

/// Bounds the loop in [`Siblings::displace`], which a forged ordinal could otherwise make very
/// long. No real owner has this many creates in flight.
const MAX_DISPLACED: u64 = 1_000;

/// A StatefulSet whose pods are to be placed.
#[derive(Clone, Copy)]
pub(crate) struct Ordinals<'a> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub owner: &'a Workload,
    /// The owner's pods, if they have been listed. Without a list, every pod is assumed to be at
    /// home.
    pub pods: Option<&'a [&'a Pod]>,
}

/// Places the pod with this ordinal.
pub(crate) fn place(
    Ordinals { spread, layout, owner, pods }: Ordinals<'_>,
    ordinal: Option<u64>,
    openings: &Openings<'_>,
    barriers: &Barriers,
) -> Result<Placement, Need> {
    let placement = |subset, reason| Placement { subset, reason, ..Placement::default() };
    let Some(index) = ordinal.and_then(|ordinal| owner.index_of(ordinal)) else {
        return Ok(placement(None, "its name has no ordinal of this StatefulSet".into()));
    };
    let sequence = &layout.sequence;
    let explained = |subset, filled: &[u64]| {
        placement(subset, explain(layout, filled, openings, barriers, subset))
    };
    let Some(home) = sequence.subset_of(index + 1) else {
        let filled = sequence.shape(index);
        return Ok(explained(openings.beyond_caps(&filled, index + 1, barriers), &filled));
    };
    let is_usable = openings.is_open(home) && barriers.allows(home);
    let named = openings.named_fallback(home, barriers);
    if named.is_some() || (is_usable && pods.is_none()) {
        return Ok(explained(named.or(Some(home)), &sequence.shape(index)));
    }
    let siblings = Siblings::count(spread, layout, owner, index, pods.ok_or(Need::PodList)?);
    let room = siblings.room(sequence, openings, barriers);
    if siblings.missing_before[home] < room[home] {
        return Ok(explained(Some(home), &sequence.shape(index)));
    }
    Ok(match siblings.displace(home, &room, sequence, openings, barriers) {
        (Some(subset), _) if is_usable && subset != home => {
            let name = &layout.subsets[home].name;
            placement(Some(subset), format!("{name} is full with the pods of other ordinals"))
        }
        (subset, filled) => explained(subset, &filled),
    })
}

/// Whether the controller has found every pod at home, under this spec and these ordinals.
pub fn is_settled(spread: &Spread, owner: &Workload) -> bool {
    spread.is_counted() && spread.status.settled_ordinals == Some(ordinals_of(owner))
}

/// The value of `status.settledOrdinals`, which the controller writes and [`is_settled`] reads.
/// `status` must already show which subsets are closed after this reconcile.
pub fn settled(
    spread: &Spread,
    layout: &Layout,
    status: &WorkloadSpreadStatus,
    owner: &Workload,
    pods: &[&Pod],
) -> Option<String> {
    let is_at_home = |pod: &&Pod| {
        let index = pod.ordinal().and_then(|ordinal| owner.index_of(ordinal));
        let home = index.and_then(|index| layout.sequence.subset_of(index + 1));
        !pod.is_active() || layout.subset_of(&spread.id.name, pod) == home
    };
    let is_open = !openings::closures(layout, status).contains(&true);
    // If a wanted pod is missing, it may have been admitted already under an earlier spec or while
    // a subset was closed, and so be on its way to another subset.
    let is_wanted = |pod: &&&Pod| {
        let index = pod.ordinal().and_then(|ordinal| owner.index_of(ordinal));
        index.is_some_and(|index| index < owner.size)
    };
    let is_sure = is_settled(spread, owner)
        || (spread.generation <= 1 && spread.status.observed_generation.is_none())
        || pods.iter().filter(is_wanted).count() as u64 == owner.size;
    (layout.target.kind.is_ordinal() && is_open && is_sure && pods.iter().all(is_at_home))
        .then(|| ordinals_of(owner))
}

/// Describes the owner's ordinals, as in `from 0 without 3-5`.
fn ordinals_of(owner: &Workload) -> String {
    let reserved = owner.reserved.iter();
    let reserved = reserved.map(|range| format!(" without {}-{}", range.start(), range.end()));
    format!("from {}{}", owner.first_ordinal, reserved.collect::<String>())
}

/// The other pods of a StatefulSet, by subset.
///
/// An existing pod counts in the subset where it is. A missing pod counts where it will go: in
/// order of ordinal, to its home while that has room, and then to any subset with room left.
/// Concurrent admissions therefore agree with each other.
struct Siblings {
    size: u64,
    existing: Vec<u64>,
    /// For each subset, how many missing pods have it as their home. The pod that is being placed
    /// is included.
    missing: Vec<u64>,
    /// For each subset, how many of those missing pods have a lower ordinal than the pod that is
    /// being placed.
    missing_before: Vec<u64>,
}

impl Siblings {
    fn count(
        spread: &Spread,
        layout: &Layout,
        owner: &Workload,
        index: u64,
        pods: &[&Pod],
    ) -> Self {
        let (sequence, size) = (&layout.sequence, owner.size.max(index + 1));
        let mut siblings = Self {
            size,
            existing: vec![0; layout.subsets.len()],
            missing: sequence.shape(size),
            missing_before: sequence.shape(index),
        };
        for pod in pods.iter().filter(|pod| pod.is_active() && pod.is_owned_by(&owner.uid)) {
            let other = pod.ordinal().and_then(|ordinal| owner.index_of(ordinal));
            if other == Some(index) {
                continue;
            }
            let home = other.and_then(|other| sequence.subset_of(other + 1));
            // A pod that fell back to a subset does not take a place from that subset's own
            // ordinals.
            let has_fallen_back =
                |subset: &usize| home.is_some_and(|home| layout.fallbacks(home).contains(subset));
            // A pod whose ordinal is no longer wanted is about to be deleted. Until then it counts
            // against a cap that is a count. It does not count against a percentage, which is a
            // share of the pods that stay.
            let is_leaving = other.is_none_or(|other| other >= size);
            let takes_place = |subset: &usize| {
                let is_share = matches!(sequence.limits()[*subset].cap, Cap::Percent(_));
                !(has_fallen_back(subset) || (is_leaving && is_share))
            };
            if let Some(subset) = layout.subset_of(&spread.id.name, pod).filter(takes_place) {
                siblings.existing[subset] += 1;
            }
            if let Some((other, home)) = other.filter(|other| *other < size).zip(home) {
                let (missing, before) = (&mut siblings.missing, &mut siblings.missing_before);
                missing[home] = missing[home].saturating_sub(1);
                before[home] = before[home].saturating_sub(u64::from(other < index));
            }
        }
        siblings
    }

    /// How many of its own missing ordinals each subset takes.
    fn room(&self, sequence: &Sequence, openings: &Openings<'_>, barriers: &Barriers) -> Vec<u64> {
        let shape = sequence.shape(self.size);
        let room = |subset: usize| match sequence.limits()[subset].cap {
            _ if !openings.is_open(subset) || !barriers.allows(subset) => 0,
            Cap::Count(count) => count.saturating_sub(self.existing[subset]),
            Cap::Percent(_) if !openings.is_shared() => {
                shape[subset].saturating_sub(self.existing[subset])
            }
            Cap::Percent(_) | Cap::Unlimited => u64::MAX,
        };
        (0..shape.len()).map(room).collect()
    }

    /// Finds a subset for a pod that cannot go home. Also returns how many pods each subset had
    /// when the choice was made.
    fn displace(
        &self,
        home: usize,
        room: &[u64],
        sequence: &Sequence,
        openings: &Openings<'_>,
        barriers: &Barriers,
    ) -> (Option<usize>, Vec<u64>) {
        let (subsets, shape) = (0..room.len(), sequence.shape(self.size));
        let mut filled: Vec<_> =
            subsets.clone().map(|i| self.existing[i] + self.missing[i].min(room[i])).collect();
        let choose = |filled: &[u64]| {
            let lacks_pods = |i| openings.is_open(i) && barriers.allows(i) && filled[i] < shape[i];
            let lacking = sequence.earliest(filled, lacks_pods);
            lacking.or_else(|| openings.detour(home, filled, self.size, barriers))
        };
        let without_fallback = subsets.filter(|&i| openings.named_fallback(i, barriers).is_none());
        let earlier: u64 =
            without_fallback.map(|i| self.missing_before[i].saturating_sub(room[i])).sum();
        for _ in 0..earlier.min(MAX_DISPLACED) {
            let Some(subset) = choose(&filled) else { break };
            filled[subset] += 1;
        }
        (choose(&filled), filled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{REVISION, closed, owner, pod, spread, tied_to};

    fn subsets(
        spread: &Spread,
        owner: &Workload,
        ordinals: &[u64],
        pods: &[Pod],
    ) -> Vec<Option<usize>> {
        let place =
            |&n| try_place(spread, owner, n, Some(pods), &Barriers::default()).unwrap().subset;
        ordinals.iter().map(place).collect()
    }

    fn try_place(
        spread: &Spread,
        owner: &Workload,
        ordinal: u64,
        pods: Option<&[Pod]>,
        barriers: &Barriers,
    ) -> Result<Placement, Need> {
        let (layout, pods) = (spread.in_force().unwrap(), pods.map(Vec::from_iter));
        let openings = Openings::of(layout, &spread.status, REVISION);
        place(
            Ordinals { spread, layout, owner, pods: pods.as_deref() },
            Some(ordinal),
            &openings,
            barriers,
        )
    }

    #[test]
    fn ordinals_count_from_the_first() {
        let owner = Workload { first_ordinal: 5, ..owner(4) };
        let placed = subsets(&spread("2 -"), &owner, &[4, 5, 6, 7, 8], &[]);
        assert_eq!(placed, [None, Some(0), Some(0), Some(1), Some(1)]);
    }

    #[test]
    fn percentages_alternate() {
        let placed = subsets(&spread("50% 50%"), &owner(4), &[0, 1, 2, 3], &[]);
        assert_eq!(placed, [Some(0), Some(1), Some(0), Some(1)]);
    }

    #[test]
    fn a_displaced_pod_leaves_other_ordinals_their_room() {
        let spread = closed("2 3 -", 0);
        let placed = subsets(&spread, &owner(4), &[0, 1, 2, 3], &[]);
        assert_eq!(placed, [Some(1), Some(2), Some(1), Some(1)]);

        let running = [pod("db-0", "a")];
        assert_eq!(subsets(&spread, &owner(4), &[1], &running), [Some(1)]);
        assert_eq!(
            try_place(&spread, &owner(4), 1, None, &Barriers::default()),
            Err(Need::PodList)
        );
    }

    #[test]
    fn released_ordinals_do_not_overfill_their_home() {
        let running = [pod("db-2", "a"), pod("db-3", "a")];
        let placed = subsets(&spread("3 -"), &owner(4), &[0, 1], &running);
        assert_eq!(placed, [Some(0), Some(1)]);
        let leaving = [pod("db-0", "a"), pod("db-2", "b"), pod("db-7", "a")];
        assert_eq!(subsets(&spread("2 1"), &owner(3), &[1], &leaving), [None]);
    }

    #[test]
    fn pods_that_a_scale_in_is_about_to_remove_take_no_share() {
        let leaving = [pod("db-1", "b"), pod("db-2", "a"), pod("db-4", "a")];
        assert_eq!(subsets(&spread("50% 50%"), &owner(2), &[0], &leaving), [Some(0)]);
    }

    #[test]
    fn a_pod_whose_home_another_has_taken_goes_where_one_is_lacking() {
        let adopted = [pod("db-1", "c"), pod("db-2", "a")];
        assert_eq!(subsets(&spread("34% 33% 33%"), &owner(3), &[0], &adopted), [Some(1)]);
    }

    #[test]
    fn a_volume_wins_over_the_ordinal_the_cap_and_a_closure() {
        let running = [pod("db-1", "b"), pod("db-2", "c")];
        for (spread, reachable, expected) in [
            (spread("1 1 1"), "b", Some(1)),
            (closed("1 1 -", 1), "b", Some(1)),
            (closed("1 1 -", 1), "bc", Some(2)),
            (spread("1 1 1"), "x", None),
        ] {
            let placed =
                try_place(&spread, &owner(3), 0, Some(&running), &tied_to("1 1 1", reachable));
            let Placement { subset, reason, .. } = placed.unwrap();
            assert_eq!(subset, expected);
            assert!(reason.contains("a cannot reach the volume of claim data"), "{reason}");
        }
    }
}
