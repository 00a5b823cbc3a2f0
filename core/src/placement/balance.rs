//! `balanceAcross`: the scheduler evens out a revision's pods over zones, and their ranks keep
//! them even on the way down.
//!
//! Which subset each rank belongs to is fixed by the sequence. What is free is which of a subset's
//! pods has which of its ranks, and so the order in which the zones lose pods.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use serde_json::{Value, json};

use crate::{
    api::{BalanceAcross, marks},
    json::{entries, items, object_at},
    objects::Pod,
};

/// The work grows with their number. Over single nodes, a ReplicaSet evens out a scale-in by itself.
const MAX_DOMAINS: usize = 100;
/// One round mostly finds the order that the next would leave as it is.
const ROUNDS: usize = 4;

/// Adds the constraint to a placed pod, unless it has one of that sort. It can have no second.
///
/// `selector` is its owner's. Where that names no label, the pods are known by one that holds `group`.
pub fn constrain(pod: &mut Value, balance: &BalanceAcross, selector: &str, group: u64) {
    if has_own(pod, balance) {
        return;
    }
    let is_read = |key: &str| {
        let mut terms = selector.split(',');
        terms.any(|term| term.split(['=', ' ']).next() == Some(key))
    };
    let labels = entries(&pod["metadata"]["labels"]).filter(|(key, _)| is_read(key));
    let mut labels: serde_json::Map<_, _> =
        labels.map(|(key, value)| (key.clone(), value.clone())).collect();
    if labels.is_empty() {
        labels.insert(marks::BALANCED.into(), json!(format!("{group:016x}")));
        object_at(pod, &["metadata", "labels"]).extend(labels.clone());
    }
    let constraint = json!({
        "topologyKey": balance.topology_key,
        "maxSkew": balance.max_skew.unwrap_or(1),
        "whenUnsatisfiable": balance.when_unsatisfiable.unwrap_or_default(),
        "labelSelector": {"matchLabels": labels},
        // Or it would count only the pods of its own subset.
        "nodeAffinityPolicy": "Ignore",
    });
    let all =
        items(&pod["spec"]["topologySpreadConstraints"]).cloned().chain([constraint]).collect();
    object_at(pod, &["spec"]).insert("topologySpreadConstraints".into(), all);
}

/// Whether a pod or a template has a constraint that stands in for ours.
pub fn has_own(pod: &Value, balance: &BalanceAcross) -> bool {
    let when = json!(balance.when_unsatisfiable.unwrap_or_default());
    items(&pod["spec"]["topologySpreadConstraints"])
        .any(|own| own["topologyKey"] == balance.topology_key && own["whenUnsatisfiable"] == when)
}

/// How many of these pods each domain has, as in `zone-a=3 zone-b=2`.
pub fn summary<'a>(domains: impl Iterator<Item = &'a str>) -> String {
    const MAX_SHOWN: usize = 12;
    let mut counts = BTreeMap::<_, u64>::new();
    domains.for_each(|domain| *counts.entry(domain).or_default() += 1);
    let shown = counts.iter().take(MAX_SHOWN).map(|(domain, pods)| format!("{domain}={pods}"));
    let more = (counts.len() > MAX_SHOWN).then(|| format!("+{} more", counts.len() - MAX_SHOWN));
    shown.chain(more).collect::<Vec<_>>().join(" ")
}

/// A pod that has a node, with one of its subset's ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranked<'pod, 'a> {
    pub pod: &'pod Pod,
    pub subset: usize,
    pub domain: &'a str,
    pub cost: i32,
}

/// Exchanges as few costs within each subset as it takes for a scale-in to keep the domains even.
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
    let holder = |(i, one): (usize, &Ranked<'pod, '_>)| match before[i] == after[i] {
        true => Some((one.pod, one.cost)),
        false => Some((displaced.get_mut(&(one.subset, after[i]))?.pop()?, one.cost)),
    };
    pods.iter().enumerate().filter_map(holder).collect()
}

/// A revision's ranks, from the one that stays longest. An *order* gives each of them a domain.
struct Ranks {
    subsets: Vec<usize>,
    domains: usize,
}

impl Ranks {
    fn even_out(&self, present: &[usize]) -> Vec<usize> {
        (0..ROUNDS).fold(present.to_vec(), |order, _| self.improve(order))
    }

    /// The most even order that keeps some beginning of this one, and of those the nearest to it.
    fn improve(&self, order: Vec<usize>) -> Vec<usize> {
        let Some(first_uneven) = self.excess(&order).position(|excess| excess > 0) else {
            return order;
        };
        let steps_back = std::iter::successors(Some(1usize), |step| step.checked_mul(2));
        let kept = steps_back.map_while(|step| first_uneven.checked_sub(step)).chain([0]);
        let others =
            kept.flat_map(|kept| [true, false].map(|is_loath| self.redo(&order, kept, is_loath)));
        let score = |other: &Vec<usize>| {
            let changes = other.iter().zip(&order).filter(|(new, old)| new != old).count();
            (self.excess(other).sum::<u64>(), changes)
        };
        others.chain([order.clone()]).min_by_key(score).unwrap_or_default()
    }

    /// At each size, by how much more than one pod the fullest and the emptiest domain differ.
    fn excess(&self, order: &[usize]) -> impl Iterator<Item = u64> {
        let mut pods = vec![0u64; self.domains];
        order.iter().map(move |&domain| {
            pods[domain] += 1;
            let (most, fewest) = (pods.iter().max(), pods.iter().min());
            most.zip(fewest).map_or(0, |(most, fewest)| (most - fewest).saturating_sub(1))
        })
    }

    /// Plays a scale-in down to `kept` pods, in which each rank takes a pod of the fullest domain.
    ///
    /// Among equals that is where its subset has the most, which leaves every later rank a choice.
    /// If it `is_loath` to change, it is first of all the pod that has the rank, or one that lost its own.
    fn redo(&self, order: &[usize], kept: usize, is_loath: bool) -> Vec<usize> {
        let subsets = self.subsets.iter().max().map_or(0, |last| last + 1);
        let mut totals = vec![0; self.domains];
        let (mut left, mut spare) = (vec![totals.clone(); subsets], vec![totals.clone(); subsets]);
        for (i, &domain) in order.iter().enumerate() {
            totals[domain] += 1;
            left[self.subsets[i]][domain] += i64::from(i >= kept);
        }
        let mut new = order.to_vec();
        for i in (kept..order.len()).rev() {
            let (left, spare) = (&mut left[self.subsets[i]], &mut spare[self.subsets[i]]);
            spare[order[i]] += 1;
            let preference = |&domain: &usize| {
                let is_same = domain == order[i];
                (
                    totals[domain],
                    is_loath.then_some((is_same, spare[domain])),
                    left[domain],
                    is_same,
                )
            };
            let choices = (0..self.domains).filter(|&domain| left[domain] > 0);
            new[i] = choices.max_by_key(preference).unwrap_or(order[i]);
            for counts in [&mut totals, left, spare] {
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
    use crate::testing::policy;

    fn zones() -> BalanceAcross {
        BalanceAcross { topology_key: "zone".into(), ..BalanceAcross::default() }
    }

    #[test]
    fn the_constraint_counts_the_owners_pods_beside_any_other() {
        let hard = json!({"topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"});
        let labels = json!({"app": "web", "hash": "1", "tier": "a", "name": "web-0"});
        let mut pod =
            json!({"metadata": {"labels": labels}, "spec": {"topologySpreadConstraints": [hard]}});
        for _ in 0..2 {
            constrain(&mut pod, &zones(), "app=web,hash=1,tier in (a,b),!name", 7);
        }
        let [own, ours] = &pod["spec"]["topologySpreadConstraints"].as_array().unwrap()[..] else {
            panic!("{pod}")
        };
        assert_eq!((own, &ours["whenUnsatisfiable"]), (&hard, &json!("ScheduleAnyway")));
        assert_eq!(
            ours["labelSelector"]["matchLabels"],
            json!({"app": "web", "hash": "1", "tier": "a"})
        );
    }

    #[test]
    fn without_a_selector_the_pods_get_a_label() {
        let mut pod = json!({});
        constrain(&mut pod, &zones(), "", 7);
        let selector = &pod["spec"]["topologySpreadConstraints"][0]["labelSelector"];
        assert_eq!(selector["matchLabels"], pod["metadata"]["labels"]);
        assert_eq!(pod["metadata"]["labels"][marks::BALANCED], "0000000000000007");
    }

    fn ranks(limits: &str, size: usize) -> Ranks {
        let sequence = policy(limits).sequence;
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
