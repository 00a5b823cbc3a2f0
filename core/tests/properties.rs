//! Properties of the sequence and of deletion costs, for random specs at every size to 300.

#![allow(clippy::unwrap_used)]

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;
use spread_core::{
    objects::Pod,
    placement::cost::{self, Members},
    spread::{Cap, Layout, Limits},
};

const MAX_SIZE: u64 = 300;

fn config() -> Config {
    // Fixed unless PROPTEST_RNG_SEED says otherwise, so that a failure can be repeated.
    let default = Config { failure_persistence: None, ..Config::default() };
    if default.rng_seed == RngSeed::Random {
        Config { rng_seed: RngSeed::Fixed(1), ..default }
    } else {
        default
    }
}

fn floor() -> impl Strategy<Value = u64> {
    prop_oneof![3 => Just(0), 1 => 1..12u64]
}

fn counts() -> impl Strategy<Value = Vec<Limits>> {
    let subset =
        (floor(), proptest::option::weighted(0.8, 0..80u64)).prop_map(|(floor, cap)| Limits {
            floor: floor.min(cap.unwrap_or(floor)),
            cap: cap.map_or(Cap::Unlimited, Cap::Count),
        });
    vec(subset, 1..7)
}

/// Shares that total 100, of which one may be left to an uncapped subset with fallbacks after it.
fn percentages() -> impl Strategy<Value = Vec<Limits>> {
    (vec(0..=100u64, 1..8), vec(floor(), 10), 0..3usize).prop_map(|(mut cuts, floors, uncapped)| {
        cuts.extend([0, 100]);
        cuts.sort_unstable();
        let mut caps: Vec<_> = cuts.windows(2).map(|cut| Cap::Percent(cut[1] - cut[0])).collect();
        caps.truncate(caps.len() - uncapped.min(1));
        caps.extend(vec![Cap::Unlimited; uncapped]);
        caps.into_iter().zip(floors).map(|(cap, floor)| Limits { floor, cap }).collect()
    })
}

fn specs() -> impl Strategy<Value = Vec<Limits>> {
    prop_oneof![counts(), percentages()]
}

fn layout(limits: &[Limits]) -> Layout {
    let subsets = limits.iter().enumerate().map(|(i, limits)| {
        let cap = match limits.cap {
            Cap::Unlimited => json!(null),
            Cap::Count(count) => json!(count),
            Cap::Percent(percent) => json!(format!("{percent}%")),
        };
        json!({"name": i.to_string(), "minReplicas": limits.floor, "maxReplicas": cap})
    });
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let spec = json!({"targetRef": target, "subsets": Vec::from_iter(subsets)});
    Layout::new(serde_json::from_value(spec).unwrap()).unwrap()
}

/// The pods of each subset, placed one at a time as admission does.
#[derive(Clone)]
struct Pods(Vec<Vec<Pod>>);

impl Pods {
    fn admitted(layout: &Layout, size: u64) -> Self {
        let mut pods = Self(vec![Vec::new(); layout.subsets.len()]);
        (0..size).for_each(|_| pods.admit(layout));
        pods
    }

    fn shape(&self) -> Vec<u64> {
        self.0.iter().map(|pods| pods.len() as u64).collect()
    }

    fn admit(&mut self, layout: &Layout) {
        let held = self.shape();
        if let Some(subset) = layout.sequence.earliest(&held, |_| true) {
            let cost = cost::of_slot(layout, subset, held[subset] + 1);
            self.0[subset].push(Pod { cost: Some(cost), ..Pod::default() });
        }
    }

    /// Applies the controller's changes, and returns how many there were.
    fn repair(&mut self, layout: &Layout, subset: usize) -> usize {
        let cap = layout.sequence.cap(subset, self.shape().iter().sum());
        let pods = &mut self.0[subset];
        let changes =
            cost::repair(layout, Members { subset, pods: pods.iter().collect(), creating: 0, cap });
        let position = |pod| pods.iter().position(|other| std::ptr::eq(other, pod)).unwrap();
        let changes: Vec<_> =
            changes.into_iter().map(|(pod, cost)| (position(pod), cost)).collect();
        changes.iter().for_each(|(i, cost)| pods[*i].cost = Some(*cost));
        changes.len()
    }

    fn assert_removal_walks_backwards(&self, layout: &Layout) {
        let costs = self
            .0
            .iter()
            .enumerate()
            .flat_map(|(subset, pods)| pods.iter().map(move |pod| (pod.cost, subset)));
        let mut costs: Vec<_> = costs.collect();
        costs.sort_unstable();
        // A ReplicaSet breaks ties as it likes, so they must not matter.
        assert!(costs.windows(2).all(|pair| pair[0].0 < pair[1].0 || pair[0].1 == pair[1].1));
        let mut shape = self.shape();
        for (removed, (_, subset)) in costs.iter().enumerate() {
            shape[*subset] -= 1;
            assert_eq!(shape, layout.sequence.shape((costs.len() - removed - 1) as u64));
        }
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn each_shape_is_the_one_before_plus_the_next_admitted_pod(limits in specs()) {
        let layout = layout(&limits);
        let room: Option<u64> = limits.iter().map(|l| if let Cap::Count(count) = l.cap { Some(count) } else { None }).sum();
        let mut pods = Pods::admitted(&layout, 0);
        for size in 1..=MAX_SIZE {
            let before = pods.shape();
            pods.admit(&layout);
            let shape = layout.sequence.shape(size);
            prop_assert_eq!(&shape, &pods.shape(), "at {}", size);
            prop_assert!(before.iter().zip(&shape).all(|(before, after)| before <= after));
            prop_assert_eq!(shape.iter().sum::<u64>(), size.min(room.unwrap_or(size)));
            prop_assert_eq!(layout.sequence.subset_of(size), (0..shape.len()).find(|&i| shape[i] > before[i]));
        }
    }

    #[test]
    fn no_cap_is_exceeded_and_floors_are_met_first(limits in specs()) {
        let sequence = layout(&limits).sequence;
        let floors: u64 = limits.iter().map(|limits| limits.floor).sum();
        for size in 0..=MAX_SIZE {
            for (Limits { floor, cap }, held) in limits.iter().zip(sequence.shape(size)) {
                let most = match cap {
                    Cap::Unlimited => size,
                    Cap::Count(count) => *count,
                    Cap::Percent(percent) => (percent * size).div_ceil(100).max(*floor),
                };
                prop_assert!(held <= most, "{} of {}", held, size);
                let floor_holds = if size >= floors { held >= *floor } else { held <= *floor };
                prop_assert!(floor_holds, "{} of {}", held, size);
            }
        }
    }

    #[test]
    fn each_share_is_rounded_down_or_up_where_no_floor_binds(limits in percentages()) {
        let sequence = layout(&limits).sequence;
        let mut left = 100;
        let shares: Vec<_> = limits.iter().map(|limits| {
            let share = if let Cap::Percent(percent) = limits.cap { percent } else { left };
            left -= share;
            share
        }).collect();
        for size in 0..=MAX_SIZE {
            if limits.iter().zip(&shares).all(|(limits, share)| limits.floor <= share * size / 100) {
                for (share, held) in shares.iter().zip(sequence.shape(size)) {
                    prop_assert!((held * 100).abs_diff(share * size) < 100, "{}% of {} is not {}", share, size, held);
                }
            }
        }
    }

    #[test]
    fn removing_pods_in_cost_order_walks_the_sequence_backwards(limits in specs()) {
        let layout = layout(&limits);
        let mut pods = Pods::admitted(&layout, MAX_SIZE);
        prop_assert_eq!((0..limits.len()).map(|subset| pods.repair(&layout, subset)).sum::<usize>(), 0);
        pods.assert_removal_walks_backwards(&layout);
    }

    /// The repair restores the same costs that the previous test checks, with at most one patch.
    #[test]
    fn at_every_size_a_replaced_pod_leaves_the_order_as_it_was(limits in specs(), victims in vec(any::<prop::sample::Index>(), MAX_SIZE as usize)) {
        let layout = layout(&limits);
        let mut pods = Pods::admitted(&layout, 0);
        for victim in victims {
            pods.admit(&layout);
            let all: Vec<_> = pods.0.iter().enumerate().flat_map(|(subset, pods)| (0..pods.len()).map(move |i| (subset, i))).collect();
            prop_assume!(!all.is_empty());
            let (subset, i) = *victim.get(&all);
            let costs = |pods: &Pods| {
                let mut costs: Vec<_> = pods.0[subset].iter().map(|pod| pod.cost).collect();
                costs.sort_unstable();
                (pods.shape(), costs)
            };
            let before = costs(&pods);
            pods.0[subset].swap_remove(i);
            pods.admit(&layout);
            prop_assert!(pods.repair(&layout, subset) <= 1);
            prop_assert_eq!(costs(&pods), before);
        }
        pods.assert_removal_walks_backwards(&layout);
    }
}
