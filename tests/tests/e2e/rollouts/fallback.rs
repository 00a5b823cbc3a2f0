//! Named fallbacks.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    eventually_eq,
    manifests::{example, with},
};

use super::{Pools, SANDBOX, closures::outwait};

/// Each subset falls back on those of these letters, as in `"bc - a"`.
fn falling_back(pools: &Pools, kind: &str, limits: &str, fallbacks: &str) -> Value {
    let mut spread = pools.spread(kind, limits, Some(1));
    for (i, named) in fallbacks.split(' ').enumerate().filter(|(_, named)| *named != "-") {
        spread["spec"]["subsets"][i]["fallback"] = json!(Vec::from_iter(named.chars()));
    }
    spread
}

#[test]
fn the_spot_recipe_falls_back_beyond_the_cap_and_gives_those_pods_up_first() {
    let pools = Pools::new(&[10, 4]);
    let (mut recipe, ours) =
        (example("spot-with-fallback").remove(0), pools.spread("Deployment", "- -", Some(1)));
    for i in 0..2 {
        let term = format!("/spec/subsets/{i}/requiredNodeSelectorTerm");
        *recipe.pointer_mut(&term).unwrap() = ours.pointer(&term).unwrap().clone();
    }
    pools.deploy(
        &with(ours, json!({"spec": {"subsets": recipe["spec"]["subsets"]}})),
        10,
        json!({}),
    );
    assert_eq!(pools.serving(), "6/4");
    pools.expect_closed(&[false, true]);
    pools.expect_condition(
        "WorkloadSpread",
        "Balanced",
        "PodsFellBack",
        "3 from spot to on-demand",
    );
    assert_eq!(pools.status().fallen_back_pods, Some(3));
    assert_eq!(SANDBOX.product.controllers()[0].metric("fallen_back_pods", &[&pools.name]), 3.0);
    let reasons = pools
        .list("Pod")
        .into_iter()
        .map(|pod| pod["metadata"]["annotations"][marks::PLACEMENT].to_string());
    assert_eq!(reasons.filter(|reason| reason.contains("fell back from spot")).count(), 3);

    pools.scale("Deployment", 7);
    pools.expect_serving("3/4");
    pools.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
}

#[test]
fn the_last_zone_closes_and_a_pod_goes_to_the_first_open_fallback() {
    for kind in ["Deployment", "StatefulSet"] {
        let pools = Pools::new(&[6, 0, 0]);
        pools.create(&falling_back(&pools, kind, "34% 33% 33%", "bc ca ba"));
        pools.create(&pools.workload(kind, 6));
        pools.expect_serving("6/0/0");
        pools.expect_closed(&[false, true, true]);
    }
}

#[test]
#[ignore = "slow: twice waits 12 s for nothing to happen"]
fn a_cycle_of_full_pools_deletes_nothing_more_and_takes_the_first_new_node() {
    for pool in ['a', 'b'] {
        let pools = Pools::new(&[1, 1]);
        let mut spread = falling_back(&pools, "Deployment", "50% 50%", "b a");
        spread["spec"]["scheduleStrategy"]["adaptive"]["unschedulableSeconds"] = json!(1);
        pools.create(&spread);
        pools.create(&pools.workload("Deployment", 3));
        pools.expect_closed(&[true, true]);
        eventually_eq("the pods that wait", 1, || {
            pools.pods().iter().filter(|pod| pod.is_unschedulable()).count()
        });
        let waiting = pools.uids();
        outwait(12);
        assert_eq!(pools.uids(), waiting);

        pools.add_node(pool);
        pools.expect_serving(if pool == 'a' { "2/1" } else { "1/2" });
    }
}
