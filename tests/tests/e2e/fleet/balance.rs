//! Pools and zones together.

use std::{collections::HashMap, sync::Arc};

use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::json;
use spread_core::objects::Pod;
use spread_shared::cluster::{Client, Event, Query};
use spread_tests::{
    RUNTIME, eventually, eventually_eq,
    manifests::{ZONE, example, with},
};
use tokio::task::JoinSet;

use super::{SANDBOX, Team, ZONES};

/// By pod, each cost that it has had.
type Costs = Arc<Mutex<HashMap<String, Vec<Option<i32>>>>>;

fn follow_costs(team: &Team<'_>) -> (Costs, JoinSet<()>) {
    let (costs, mut task) = (Costs::default(), JoinSet::new());
    let events = Client::from(team.api.0.clone()).watch::<Pod>(&Query::pods(&team.name));
    let seen = costs.clone();
    let note = move |event| {
        if let Event::<Pod>::Applied(pod) = event {
            let mut all = seen.lock();
            let history = all.entry(pod.uid).or_default();
            history.push(pod.cost);
            history.dedup();
        }
        std::future::ready(())
    };
    task.spawn_on(events.for_each(note), RUNTIME.handle());
    (costs, task)
}

/// Waits until the pods' costs are settled, and returns how often each was patched since the last call.
fn patches(team: &Team<'_>, costs: &Costs, size: usize) -> Vec<usize> {
    // The subsets' pods do not always leave a scale-in a way to keep the zones even.
    let zones = team.zones();
    let is_even = zones.iter().all(|one| zones.iter().all(|other| one.abs_diff(*other) <= 1));
    team.expect_balanced(if is_even { "InShape" } else { "DomainsUneven" }, size);
    eventually("the watch of pods", || {
        let is_seen = |pod: &Pod| {
            costs.lock().get(&pod.uid).and_then(|all| all.last().copied()) == Some(pod.cost)
        };
        team.pods().iter().all(is_seen).then_some(()).ok_or_else(String::new)
    });
    costs.lock().values_mut().map(|history| history.drain(..history.len() - 1).count()).collect()
}

/// Whether the subsets' pods leave any way to have these many of each, and as many in every zone.
fn allows_even_zones(pods: &[Pod], wanted: [usize; 2]) -> bool {
    let each = (wanted[0] + wanted[1]) / 3;
    ["on-demand", "spot"].into_iter().zip(wanted).all(|(pool, wanted)| {
        let there = |zone| {
            pods.iter()
                .filter(|pod| pod.node.as_ref().unwrap().ends_with(&format!("{pool}-{zone}")))
                .count()
        };
        ZONES.map(|zone| there(zone).min(each)).iter().sum::<usize>() >= wanted
    })
}

#[test]
#[ignore = "slow: makes 90 pods four times"]
fn the_subsets_stay_exact_and_the_zones_even_on_the_way_down() {
    let team = Team::new(&SANDBOX);
    let (costs, _watch) = follow_costs(&team);
    team.enforce(json!({}));
    team.create(&team.app("web", 90));
    for event in ["a burst", "a rollout", "replacements"] {
        team.scale("Deployment", 90);
        team.expect_pools([27, 63]);
        let mut patched = patches(&team, &costs, 90);
        let old = team.pods();
        if event != "a burst" {
            assert!(patched.iter().all(|times| *times <= 1), "after a scale-up: {patched:?}");
            let doomed = if event == "a rollout" { &old[..] } else { &old[..12] };
            if event == "a rollout" {
                team.kubectl(&["rollout", "restart", "deployment/web"]).unwrap();
            } else {
                // All at once, as when a node goes.
                std::thread::scope(|scope| {
                    doomed
                        .iter()
                        .for_each(|pod| drop(scope.spawn(|| team.delete("Pod", &pod.id.name))))
                });
            }
            eventually_eq("the new pods", (0, [27, 63, 0]), || {
                let uids = team.uids();
                (doomed.iter().filter(|pod| uids.contains(&pod.uid)).count(), team.pools())
            });
            // A status that still describes the old pods would say InShape too.
            let edit = json!({"scheduleStrategy": {"adaptive": {"unschedulableSeconds": 300 + doomed.len()}}});
            team.edit_policy(json!({"template": edit}));
            team.expect_status(&team.name, "Enforcing", json!({"covered": 1}));
            patched = patches(&team, &costs, 90);
        }
        assert!(patched.iter().all(|times| *times <= 1), "after {event}: {patched:?}");

        let pods = team.pods();
        for (size, pools) in [(90, [27, 63]), (30, [9, 21]), (12, [4, 8]), (6, [2, 4]), (3, [2, 1])]
        {
            team.scale("Deployment", size as u64);
            team.expect_pools(pools);
            if allows_even_zones(&pods, pools) {
                assert_eq!(team.zones(), [size / 3; 3], "at {size} after {event}");
            }
            assert_eq!(
                patches(&team, &costs, size).iter().sum::<usize>(),
                0,
                "at {size} after {event}"
            );
        }
    }
}

#[test]
#[ignore = "slow: eight resizes on twelve nodes"]
fn the_revision_each_subset_and_the_nodes_are_all_even() {
    let team = Team::new(&SANDBOX);
    for (pool, zone) in
        ["on-demand", "spot"].into_iter().flat_map(|pool| ZONES.map(|zone| (pool, zone)))
    {
        team.add_node(&team.node(&format!("second-{pool}"), zone), pool, zone);
    }
    team.enforce(json!({}));
    team.create(&team.app("web", 0));
    let sizes = [
        (2, [2, 0]),
        (6, [2, 4]),
        (9, [3, 6]),
        (20, [6, 14]),
        (30, [9, 21]),
        (9, [3, 6]),
        (6, [2, 4]),
        (2, [2, 0]),
    ];
    for (size, pools) in sizes {
        team.scale("Deployment", size as u64);
        team.expect_pools(pools);
        team.expect_balanced("InShape", size);
        let nodes = Vec::from_iter(team.pods().into_iter().filter_map(|pod| pod.node));
        let count = |end: String| nodes.iter().filter(|node| node.ends_with(&end)).count();
        let skew = |counts: [usize; 3]| counts.iter().max().unwrap() - counts.iter().min().unwrap();
        assert!(skew(team.zones()) <= 1, "{nodes:?}");
        for pool in ["on-demand", "spot"] {
            assert!(skew(ZONES.map(|zone| count(format!("{pool}-{zone}")))) <= 2, "{nodes:?}");
            for zone in ZONES {
                let (both, second) =
                    (count(format!("{pool}-{zone}")), count(format!("second-{pool}-{zone}")));
                assert!((both - second).abs_diff(second) <= 1, "{nodes:?}");
            }
        }
        assert!(
            ZONES.iter().all(|zone| count(format!("on-demand-{zone}")) < pools[0]),
            "{nodes:?}"
        );
    }
}

#[test]
fn no_pod_stays_pending_when_spot_is_lost_in_a_zone_or_everywhere_or_a_zone_is() {
    let team = Team::new(&SANDBOX);
    team.enforce(json!({}));
    team.create(&team.app("web", 12));
    team.expect_pools([4, 8]);
    let lose = |nodes: &[(&str, &str)]| {
        nodes.iter().for_each(|(pool, zone)| team.cordon(pool, &[zone], true));
        let is_lost =
            |pod: &&Pod| nodes.iter().any(|(pool, zone)| pod.node == Some(team.node(pool, zone)));
        eventually_eq("the pods on lost nodes", 0, || {
            team.pods()
                .iter()
                .filter(is_lost)
                .inspect(|pod| team.delete("Pod", &pod.id.name))
                .count()
        });
    };
    lose(&[("spot", "a")]);
    team.expect_pools([4, 8]);
    lose(&[("on-demand", "a")]);
    team.expect_pools([4, 8]);
    assert_eq!(team.zones()[0], 0);

    // As a node termination handler announces it. The spread must outlast that.
    let taints = json!([{"key": team.name, "effect": "NoSchedule"}, {"key": "interrupted", "effect": "NoSchedule"}]);
    for zone in ZONES {
        team.api
            .patch(
                &format!("/api/v1/nodes/{}", team.node("spot", zone)),
                &json!({"spec": {"taints": taints}}),
            )
            .unwrap();
    }
    lose(&[("spot", "b"), ("spot", "c")]);
    team.edit_policy(json!({"priority": 1}));
    team.expect_pools([12, 0]);
    team.expect_balanced("PodsFellBack", 12);
    team.scale("Deployment", 4);
    team.expect_pools([4, 0]);
    assert!(team.zones()[1].abs_diff(team.zones()[2]) <= 1, "{:?}", team.zones());
}

#[test]
fn one_bare_subset_gives_a_scale_in_that_knows_zones_beside_the_templates_own_rule() {
    let team = Team::new(&SANDBOX);
    let names = json!({"metadata": {"name": "web"}, "spec": {"targetRef": {"name": "web"}}});
    team.create(&with(example("even-zones").remove(0), names));
    let own = json!({"topologyKey": "kubernetes.io/hostname", "maxSkew": 30, "whenUnsatisfiable": "ScheduleAnyway"});
    let template = json!({"spec": {"topologySpreadConstraints": [own]}});
    team.cordon("spot", &["a", "b"], true);
    team.create(&with(team.app("web", 15), json!({"spec": {"template": template}})));
    for size in [15, 9, 3] {
        team.scale("Deployment", size as u64);
        team.expect_balanced("InShape", size);
        assert_eq!(team.zones(), [size / 3; 3]);
    }
    team.expect("WorkloadSpread", "/status/domains", json!("zone-a=1 zone-b=1 zone-c=1"));
    let pod = team.get("Pod", &team.pods()[0].id.name);
    let [first, ours] = &pod["spec"]["topologySpreadConstraints"].as_array().unwrap()[..] else {
        panic!("{pod}")
    };
    assert_eq!((first, &ours["topologyKey"]), (&own, &json!(ZONE)));
    assert!(ours["labelSelector"]["matchLabels"]["pod-template-hash"].is_string());
}
