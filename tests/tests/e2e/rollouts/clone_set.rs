//! A CloneSet's update with `maxSurge`. Each test takes the steps that its controller would.

use std::cmp::Reverse;

use serde_json::{Value, json};
use spread_core::objects::Pod;
use spread_tests::{eventually_eq, manifests::with};

use super::Pools;
use crate::kinds::owned_by;

const REVISION: &str = "controller-revision-hash";

struct CloneSet {
    pools: Pools,
    object: Value,
}

impl CloneSet {
    fn new(nodes: &[usize], limits: &str, size: u64) -> Self {
        let pools = Pools::new(nodes);
        pools.create(&pools.spread("CloneSet", limits, None));
        let set = Self { object: pools.create(&pools.workload("CloneSet", size)), pools };
        set.grow("old", size);
        set
    }

    /// Makes pods until this many are ready, also in place of any that are deleted meanwhile.
    fn grow(&self, revision: &str, size: u64) {
        let metadata = json!({"generateName": "web-", "labels": {REVISION: revision}});
        let pod = with(
            self.object["spec"]["template"].clone(),
            json!({"kind": "Pod", "metadata": metadata}),
        );
        eventually_eq("the ready pods", size, || {
            let pods = self.pools.pods();
            for _ in pods.len() as u64..size {
                self.pools.create(&owned_by(&self.object, pod.clone()));
            }
            pods.iter().filter(|pod| pod.is_ready()).count() as u64
        });
    }

    /// In the order in which they are updated: those that have been ready longest come last.
    fn old_pods(&self) -> Vec<Pod> {
        let mut pods = self.pools.pods();
        pods.retain(|pod| pod.labels.to_map()[REVISION] == "old");
        pods.sort_by_key(|pod| (Reverse((pod.ready_since, pod.created)), pod.cost));
        pods
    }

    /// The pods that surge replace the last old ones.
    fn update(&self, size: u64, surge: u64, is_in_place: bool) {
        self.grow("new", size + surge);
        for _ in surge..size {
            let name = self.old_pods().remove(0).id.name;
            if is_in_place {
                let updated = json!({"metadata": {"labels": {REVISION: "new"}}});
                self.pools.api.patch(&self.pools.path("Pod", &name), &updated).unwrap();
            } else {
                self.pools.delete("Pod", &name);
                self.grow("new", size + surge);
            }
        }
        assert!(
            self.pools.pods().iter().all(|pod| pod.matched.is_some()),
            "each has a subset's rules"
        );
        self.old_pods().iter().for_each(|pod| self.pools.delete("Pod", &pod.id.name));
    }
}

#[test]
#[ignore = "slow: six updates"]
fn an_update_with_surge_ends_in_shape_in_place_too() {
    for (limits, size, shape) in [("4 -", 4, "4/0"), ("3 3", 6, "3/3"), ("50% 50%", 4, "2/2")] {
        for is_in_place in [false, true] {
            let set = CloneSet::new(&[6, 6], limits, size);
            set.update(size, 2, is_in_place);
            assert_eq!(set.pools.serving(), shape, "{limits}, in place: {is_in_place}");
            set.pools.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
        }
    }
}

#[test]
fn an_update_gets_past_a_full_pool_with_no_more_than_its_surge_outside() {
    let set = CloneSet::new(&[2, 3], "2 -", 4);
    set.update(4, 1, false);
    assert!(["2/2", "1/3"].contains(&&*set.pools.serving()), "{}", set.pools.serving());
}
