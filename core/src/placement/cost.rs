//! Deletion costs, which set the order in which a ReplicaSet deletes its pods. The lowest cost goes
//! first.

use std::{cmp::Reverse, collections::HashMap};

use serde_json::{Value, json};

use crate::{
    api::{marks, to_i32},
    objects::{Kind, Pod},
    spread::Layout,
};

/// Kruise's distance between the costs of neighbouring subsets.
const STEP: i32 = 100;
/// A ranked pod's cost is this number minus the number of its slot.
const RANK_BASE: i32 = 1_000_000;

/// With `balanceAcross`, pods without a slot also get distinct costs, counted down from this
/// number.
const SLOTLESS_BASE: i32 = 750_000;

/// The cost of the pod that a handover removes next. It is below every other cost.
pub const LOWEST: i32 = -i32::MAX;

/// The cost of an old pod that is kept last in a rollout. It is above every other cost.
pub(crate) const KEPT_LAST: i32 = RANK_BASE;

/// The cost of an old pod that a rollout should remove next, to make room for a new pod. It is
/// below every rank.
pub(crate) const GIVES_WAY: i32 = -RANK_BASE;

/// Whether owners of this kind read deletion costs.
pub fn applies_to(owner: &Kind) -> bool {
    matches!(owner, Kind::ReplicaSet | Kind::CloneSet)
}

/// The deletion cost that the pod's own workload last gave it, if any. `annotation` looks up the
/// pod's annotations.
pub fn own<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Option<i32> {
    let number = |key| annotation(key)?.parse::<i32>().ok();
    let (cost, is_marked) = (number(marks::DELETION_COST), |key| annotation(key).is_some());
    // Kruise and version 0.1.0 did not write the rank annotation, so their costs can only be
    // recognised by their values.
    let looks_like_ours = |cost: i32| {
        (cost % STEP == 0 && cost != 0 && cost.unsigned_abs() < 1000)
            || (RANK_BASE / 2..=KEPT_LAST).contains(&cost)
            || cost == GIVES_WAY
    };
    let is_ours = match number(marks::RANK) {
        _ if is_marked(marks::RETIRING) => true,
        Some(rank) => cost == Some(rank),
        None => {
            (is_marked(marks::MATCHED) || is_marked(marks::PLACEMENT))
                && cost.is_some_and(looks_like_ours)
        }
    };
    if is_ours { number(marks::OWN_COST) } else { cost }
}

/// The annotations that give a pod our `cost`, and remember the cost that its workload gave it as
/// `own`.
pub fn annotations(cost: i32, own: Option<i32>) -> [(String, Value); 3] {
    [(marks::DELETION_COST, Some(cost)), (marks::RANK, Some(cost)), (marks::OWN_COST, own)]
        .map(|(key, cost)| (key.into(), json!(cost.map(|cost| cost.to_string()))))
}

/// Redistributes the costs of one subset's pods, so that the pods are deleted in the order of the
/// costs that their workload gave them. Pods whose own costs are equal keep their order in `pods`,
/// which starts with the first pod to be deleted.
pub(crate) fn redistribute(pods: &mut [(&Pod, i32)]) {
    let own = |pod: &Pod| pod.own_cost.unwrap_or(0);
    let mut costs: Vec<_> = pods.iter().map(|(_, cost)| *cost).collect();
    costs.sort_unstable();
    pods.sort_by_key(|(pod, _)| own(pod));
    pods.iter_mut().zip(costs).for_each(|((_, cost), next)| *cost = next);
    // If several pods share one of our costs, order them by raising their costs slightly. The raise
    // stays below `STEP`, so no pod reaches the next subset's cost.
    for alike in
        pods.chunk_by_mut(|(_, a), (_, b)| a == b).filter(|alike| alike[0].1 < RANK_BASE / 2)
    {
        let levels = alike.chunk_by(|(a, _), (b, _)| own(a) == own(b)).count();
        for (level, pods) in alike.chunk_by_mut(|(a, _), (b, _)| own(a) == own(b)).enumerate() {
            let raise = to_i32((level * STEP as usize / levels.max(STEP as usize)) as u64);
            pods.iter_mut().for_each(|(_, cost)| *cost += raise);
        }
    }
}

/// The cost of a subset's `nth` pod.
pub fn of_slot(layout: &Layout, subset: usize, nth: u64) -> i32 {
    let subsets = to_i32(layout.subsets.len() as u64);
    match layout.sequence.slot(subset, nth) {
        // A pod that fell back to this subset has no slot. It takes one of the arms below, and so
        // costs less than every ranked pod.
        Some(slot) if layout.sequence.is_ranked() => {
            (RANK_BASE - to_i32(slot)).max(STEP * (subsets + 1))
        }
        None if layout.balance.is_some() => {
            let turn = nth.saturating_mul(layout.subsets.len() as u64) + subset as u64;
            (SLOTLESS_BASE - to_i32(turn)).max(RANK_BASE / 2)
        }
        _ => STEP * (subsets - to_i32(subset as u64)),
    }
}

pub(crate) fn of_surplus(subset: usize) -> i32 {
    -STEP * (to_i32(subset as u64) + 1)
}

pub(crate) fn of_unplaced(layout: &Layout) -> i32 {
    -STEP * (to_i32(layout.subsets.len() as u64) + 1)
}

/// The active pods of one subset in one revision.
#[derive(Clone, Debug)]
pub struct Members<'a> {
    pub subset: usize,
    pub pods: Vec<&'a Pod>,
    /// How many admitted pods have not been seen yet. Ranks are left free for them.
    pub creating: u64,
    pub cap: Option<u64>,
}

/// Returns the fewest cost changes after which each pod within the cap has one of the subset's
/// first slots. If the subset is over its cap, its least valuable pods get the cost of surplus
/// pods.
pub fn repair<'a>(layout: &Layout, members: Members<'a>) -> Vec<(&'a Pod, i32)> {
    let Members { subset, mut pods, creating, cap } = members;
    let excess = cap.map_or(0, |cap| (pods.len() as u64).saturating_sub(cap)) as usize;
    if excess > 0 {
        pods.sort_by_key(|pod| expendability(pod));
    }
    let (surplus, kept) = pods.split_at(excess);
    let cost = of_surplus(subset);
    let mut changes: Vec<_> =
        surplus.iter().filter(|pod| pod.cost != Some(cost)).map(|pod| (*pod, cost)).collect();

    let costs = (1..=kept.len() as u64 + creating).map(|nth| of_slot(layout, subset, nth));
    let mut free = HashMap::<i32, u64>::new();
    costs.clone().for_each(|cost| *free.entry(cost).or_default() += 1);
    let mut take =
        |cost| free.get_mut(&cost).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
    let misranked: Vec<_> = kept.iter().filter(|pod| !pod.cost.is_some_and(&mut take)).collect();
    changes.extend(misranked.into_iter().copied().zip(costs.filter(|cost| take(*cost))));
    changes
}

/// A sort key for the order in which a ReplicaSet deletes pods, least valuable first. It includes
/// the pod's present cost, so that repeated recounts choose the same pods.
pub fn expendability(pod: &Pod) -> impl Ord + use<> {
    (health(pod), pod.cost.unwrap_or(0), Reverse((pod.ready_since, pod.restarts, pod.created)))
}

/// The part of a ReplicaSet's sort key that comes before the deletion cost.
pub fn health(pod: &Pod) -> impl Ord + use<> {
    (pod.node.is_some(), pod.phase, pod.ready_since.is_some())
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::testing::{layout, pod};

    #[test]
    fn counts_have_kruises_values() {
        let layout = layout("3 2 -");
        let costs = [0, 1, 2].map(|i| (of_slot(&layout, i, 1), of_surplus(i)));
        assert_eq!(costs, [(300, -100), (200, -200), (100, -300)]);
        assert_eq!(of_unplaced(&layout), -400);
    }

    #[test]
    fn percentages_rank_each_slot() {
        let layout = layout("50% - -");
        assert_eq!(of_slot(&layout, 0, 1), 999_999);
        assert_eq!(of_slot(&layout, 1, 2), 999_996);
        assert_eq!(of_slot(&layout, 2, 1), 100);
    }

    fn changes(limits: &str, pods: &[Pod], creating: u64, cap: Option<u64>) -> Vec<(String, i32)> {
        let members = Members { subset: 0, pods: pods.iter().collect(), creating, cap };
        let changes = repair(&layout(limits), members);
        changes.into_iter().map(|(pod, cost)| (pod.id.name.clone(), cost)).collect()
    }

    fn costing(name: &str, cost: i32) -> Pod {
        Pod { cost: Some(cost), ready_since: Some(Timestamp::UNIX_EPOCH), ..pod(name, "a") }
    }

    #[test]
    fn a_cost_is_the_workloads_own_unless_we_are_known_to_have_set_it() {
        use marks::{DELETION_COST as COST, MATCHED, OWN_COST, RANK};
        for (annotations, expected) in [
            (json!({COST: "100"}), Some(100)),
            (json!({COST: "100", MATCHED: ""}), None),
            (json!({COST: "7", MATCHED: ""}), Some(7)),
            (json!({COST: "100", RANK: "200", OWN_COST: "5"}), Some(100)),
            (json!({COST: "200", RANK: "200", OWN_COST: "5"}), Some(5)),
            (json!({RANK: "200", OWN_COST: "5"}), None),
        ] {
            assert_eq!(own(|key| annotations[key].as_str()), expected, "{annotations}");
        }
    }

    #[test]
    fn own_costs_order_a_subsets_pods_and_keep_them_between_its_neighbours() {
        let pods =
            [Some(900), None, Some(-3), None].map(|own_cost| Pod { own_cost, ..pod("p", "a") });
        let dealt = |costs: [i32; 4]| {
            let mut all = Vec::from_iter(pods.iter().zip(costs));
            redistribute(&mut all);
            Vec::from_iter(all.iter().map(|(pod, cost)| (pod.own_cost.unwrap_or(0), *cost)))
        };
        assert_eq!(dealt([200; 4]), [(-3, 200), (0, 201), (0, 201), (900, 202)]);
        let ranks = [-100, 999_995, 999_997, 999_999];
        assert_eq!(dealt(ranks), Vec::from_iter([-3, 0, 0, 900].into_iter().zip(ranks)));
    }

    #[test]
    fn the_unready_pod_is_the_surplus() {
        let pods =
            [costing("x", 200), Pod { ready_since: None, ..costing("y", 200) }, costing("z", 200)];
        assert_eq!(changes("2 -", &pods, 0, Some(2)), [("y".into(), -100)]);
    }

    #[test]
    fn a_shared_rank_takes_one_patch() {
        let pods = [costing("x", 999_997), costing("y", 999_995), costing("z", 999_995)];
        assert_eq!(changes("50% 50%", &pods, 0, Some(3)), [("z".into(), 999_999)]);
    }

    #[test]
    fn a_gap_is_left_for_a_pod_on_its_way() {
        let pods = [costing("x", 999_999), costing("z", 999_995)];
        assert_eq!(changes("50% 50%", &pods, 1, Some(3)), []);
        assert_eq!(changes("50% 50%", &pods, 0, Some(3)), [("z".into(), 999_997)]);
    }
}
