//! Keeping the zones and nodes even during a scale-in.
//!
//! A *rank* is a position in the scale-in order. The sequence fixes which subset each rank belongs
//! to. We are free to choose which of a subset's pods gets which of the subset's ranks, and that
//! choice decides the order in which zones and nodes lose pods.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use super::MAX_DOMAINS;
use crate::objects::Pod;

/// How often [`Ranks::improve`] runs. The first round usually finds an order that later rounds
/// leave unchanged.
const ROUNDS: usize = 4;

/// A scheduled pod, with the deletion cost that gives it one of its subset's ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranked<'pod, 'a> {
    pub pod: &'pod Pod,
    pub subset: usize,
    pub domain: &'a str,
    pub cost: i32,
}

/// Swaps costs between pods of the same subset so that a scale-in keeps the domains even. It makes
/// as few swaps as it can.
pub(crate) fn rank<'pod>(mut pods: Vec<Ranked<'pod, '_>>) -> Vec<(&'pod Pod, i32)> {
    pods.sort_by_key(|one| Reverse(one.cost));
    let mut names: Vec<_> = pods.iter().map(|one| one.domain).collect();
    names.sort_unstable();
    names.dedup();
    let index = |one: &Ranked<'_, '_>| names.partition_point(|name| *name < one.domain);
    let before: Vec<_> = pods.iter().map(index).collect();
    let ranks =
        Ranks { subsets: pods.iter().map(|one| one.subset).collect(), domains: names.len() };
    let after = if names.len() <= MAX_DOMAINS { ranks.even_out(&before) } else { before.clone() };

    let mut displaced = HashMap::<_, Vec<_>>::new();
    for i in (0..pods.len()).rev().filter(|&i| before[i] != after[i]) {
        displaced.entry((pods[i].subset, before[i])).or_default().push(pods[i].pod);
    }
    let holder = |(i, one): (usize, &Ranked<'pod, '_>)| {
        if before[i] == after[i] {
            return Some((one.pod, one.cost));
        }
        Some((displaced.get_mut(&(one.subset, after[i]))?.pop()?, one.cost))
    };
    let mut ranked: Vec<_> = pods.iter().enumerate().filter_map(holder).collect();
    if ranked.len() == pods.len() {
        let groups = Vec::from_iter(ranks.subsets.iter().copied().zip(after.iter().copied()));
        spread_over_nodes(&mut ranked, &groups);
    }
    ranked
}

/// Swaps the ranks of pods that have the same subset and domain, so that a scale-in takes pods from
/// the fullest nodes first. A ReplicaSet does that by itself only among pods of equal cost.
///
/// `ranked` begins with the pod that stays longest, and `groups` has the subset and domain of each rank.
fn spread_over_nodes(ranked: &mut [(&Pod, i32)], groups: &[(usize, usize)]) {
    // For each group and node, the positions in `ranked` that the loop below has not reached yet.
    let mut ahead = HashMap::<_, HashMap<_, BTreeSet<usize>>>::new();
    for (i, &(pod, _)) in ranked.iter().enumerate() {
        ahead.entry(groups[i]).or_default().entry(&pod.node).or_default().insert(i);
    }
    let mut kept = HashMap::<_, usize>::new();
    for i in 0..ranked.len() {
        let (pod, nodes) = (ranked[i].0, ahead.entry(groups[i]).or_default());
        let mut next = i;
        if kept.contains_key(&pod.node) {
            let firsts = nodes.iter().filter_map(|(node, at)| Some((kept.get(node), *at.first()?)));
            next = firsts.min().map_or(i, |(_, position)| position);
        }
        let other = ranked[next].0;
        (ranked[i].0, ranked[next].0) = (other, pod);
        let positions = nodes.entry(&pod.node).or_default();
        positions.remove(&i);
        positions.insert(next);
        nodes.entry(&other.node).or_default().remove(&next);
        *kept.entry(&other.node).or_default() += 1;
    }
}

/// A revision's ranks, starting with the rank that is deleted last. An *order* is a list that
/// assigns a domain to each rank.
struct Ranks {
    subsets: Vec<usize>,
    domains: usize,
}

impl Ranks {
    fn even_out(&self, present: &[usize]) -> Vec<usize> {
        (0..ROUNDS).fold(present.to_vec(), |order, _| self.improve(order))
    }

    /// Tries keeping prefixes of `order` of several lengths and reassigning the remaining ranks.
    /// Returns the most even result, and among equally even results the one with the fewest
    /// changes.
    fn improve(&self, order: Vec<usize>) -> Vec<usize> {
        let Some(first_uneven) = self.excess(&order).position(|excess| excess > 0) else {
            return order;
        };
        let steps_back = std::iter::successors(Some(1usize), |step| step.checked_mul(2));
        let kept = steps_back.map_while(|step| first_uneven.checked_sub(step)).chain([0]);
        let others = kept.flat_map(|kept| {
            [true, false].map(|keep_ranks| self.replay_scale_in(&order, kept, keep_ranks))
        });
        let score = |other: &Vec<usize>| {
            let changes = other.iter().zip(&order).filter(|(new, old)| new != old).count();
            (self.excess(other).sum::<u64>(), changes)
        };
        others.chain([order.clone()]).min_by_key(score).unwrap_or_default()
    }

    /// For each size of the workload, the difference between the fullest and the emptiest domain,
    /// less the one pod that is unavoidable.
    fn excess(&self, order: &[usize]) -> impl Iterator<Item = u64> {
        let mut pods = vec![0u64; self.domains];
        order.iter().map(move |&domain| {
            pods[domain] += 1;
            let (most, fewest) = (pods.iter().max(), pods.iter().min());
            most.zip(fewest).map_or(0, |(most, fewest)| (most - fewest).saturating_sub(1))
        })
    }

    /// Simulates a scale-in down to `kept` pods, in which each rank removes a pod from the fullest
    /// domain. Returns the resulting order.
    ///
    /// If several domains are equally full, the rank takes the domain in which its subset has the
    /// most pods left, so that later ranks still have a choice. With `keep_ranks`, two preferences
    /// come before that: the domain that has the rank now, and then a domain whose pod has lost its
    /// rank.
    fn replay_scale_in(&self, order: &[usize], kept: usize, keep_ranks: bool) -> Vec<usize> {
        let subsets = self.subsets.iter().max().map_or(0, |last| last + 1);
        let mut totals = vec![0; self.domains];
        let (mut left, mut unranked) =
            (vec![totals.clone(); subsets], vec![totals.clone(); subsets]);
        for (i, &domain) in order.iter().enumerate() {
            totals[domain] += 1;
            left[self.subsets[i]][domain] += i64::from(i >= kept);
        }
        let mut new = order.to_vec();
        for i in (kept..order.len()).rev() {
            let (left, unranked) = (&mut left[self.subsets[i]], &mut unranked[self.subsets[i]]);
            unranked[order[i]] += 1;
            let preference = |&domain: &usize| {
                let is_same = domain == order[i];
                (
                    totals[domain],
                    keep_ranks.then_some((is_same, unranked[domain])),
                    left[domain],
                    is_same,
                )
            };
            let choices = (0..self.domains).filter(|&domain| left[domain] > 0);
            new[i] = choices.max_by_key(preference).unwrap_or(order[i]);
            for counts in [&mut totals, left, unranked] {
                counts[new[i]] -= 1;
            }
        }
        new
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::layout;

    #[test]
    fn a_scale_in_thins_out_the_fullest_node_of_a_zone_first() {
        let nodes = |order: &str| {
            let on = |node: char| Pod { node: Some(node.into()), ..crate::testing::pod("p", "a") };
            let pods = Vec::from_iter(order.chars().map(on));
            let ranked = pods.iter().zip(0..).map(|(pod, i)| Ranked {
                pod,
                subset: 0,
                domain: "a",
                cost: -i,
            });
            String::from_iter(rank(ranked.collect()).iter().filter_map(|(pod, _)| pod.node.clone()))
        };
        assert_eq!(nodes("xxxyyz"), "xyzxyx");
        for settled in ["xyzxyx", "xyzx", "zyxxyz"] {
            assert_eq!(nodes(settled), settled);
        }
    }

    fn ranks(limits: &str, size: usize) -> Ranks {
        let sequence = layout(limits).sequence;
        Ranks {
            subsets: (1..=size as u64).filter_map(|slot| sequence.subset_of(slot)).collect(),
            domains: 3,
        }
    }

    /// Binds the pods of these ranks in turn, each to an emptiest zone, as the scheduler does.
    fn land(order: &mut [usize], new: &[usize], ties: &[usize]) {
        let mut pods = [0; 3];
        (0..order.len()).filter(|i| !new.contains(i)).for_each(|i| pods[order[i]] += 1);
        for (&i, tie) in new.iter().zip(ties) {
            order[i] = (0..3).map(|zone| (zone + tie) % 3).min_by_key(|&zone| pods[zone]).unwrap();
            pods[order[i]] += 1;
        }
    }

    fn shuffled(size: usize) -> impl Strategy<Value = Vec<usize>> {
        Just(Vec::from_iter(0..size)).prop_shuffle()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_scale_in_keeps_the_zones_within_one_and_needs_no_further_change(
            limits in prop::sample::select(&["2..30% -", "50% 50%", "12 -", "-"][..]),
            burst in shuffled(90),
            replaced in shuffled(90),
            ties in prop::collection::vec(0..3usize, 90),
        ) {
            let (all, mut landed) = (ranks(limits, 90), vec![0; 90]);
            land(&mut landed, &burst, &ties);
            let order = all.even_out(&landed);
            let members = |order: &[usize]| {
                let mut members = Vec::from_iter(all.subsets.iter().copied().zip(order.iter().copied()));
                members.sort();
                members
            };
            prop_assert_eq!(members(&order), members(&landed));
            // Under counts the first subset's pods are alone at the small sizes, wherever they landed.
            if limits != "12 -" {
                prop_assert_eq!(all.excess(&order).sum::<u64>(), 0);
            }
            for size in [90, 30, 12, 6, 3] {
                prop_assert_eq!(&ranks(limits, size).even_out(&order[..size]), &order[..size]);
            }

            let mut one_replaced = order.clone();
            land(&mut one_replaced, &replaced[..1], &ties);
            prop_assert_eq!(&all.even_out(&one_replaced), &order);
            let mut many_replaced = order.clone();
            land(&mut many_replaced, &replaced[..20], &ties);
            prop_assert!(limits == "12 -" || all.excess(&all.even_out(&many_replaced)).all(|excess| excess == 0));
        }
    }

    #[test]
    fn a_zone_that_is_too_full_loses_its_pods_first() {
        let order = ranks("-", 9).even_out(&[0, 0, 0, 0, 0, 1, 1, 2, 2]);
        assert_eq!(order[6..], [0, 0, 0]);
    }
}
