//! The hard constraint for the cluster autoscaler.

use serde_json::json;

use super::world::{World, adaptive, pool};
use crate::{
    api::{BalanceAcross, SubsetCondition},
    rescheduling::Cause,
    testing::{REVISION, at},
};

const KEPT_OFF: &str =
    "0/2 nodes are available: 1 node(s) didn't match pod topology spread constraints.";

/// Two pods wait in subset `a`.
fn waiting(pools: &str) -> World {
    let mut world = World::new("50% 50%", adaptive(), pools, 4);
    let balance = BalanceAcross { topology_key: "zone".into(), ..BalanceAcross::default() };
    world.edit(|layout| layout.balance = Some(balance));
    for (name, other) in [("p", "r"), ("q", "s")] {
        world.pend(name, "a");
        world.run(other, "b");
    }
    world
}

fn state(world: &World) -> &str {
    let entry = &world.spread.status.versioned_subset_statuses[REVISION][0];
    entry.condition(SubsetCondition::BALANCE_REQUIRED).map_or("", |one| &one.reason)
}

/// Makes both pods again, as admission would, and takes a step that leaves them alone.
fn remake(world: &mut World, second: i64) {
    let is_required = state(world) != "Relaxed";
    for name in ["p", "q"] {
        let pod = world.pend(&format!("{name}{second}"), "a");
        (pod.requires_balance, pod.created) = (is_required, at(second));
    }
    assert_eq!(world.step(second), []);
}

fn required(pools: &str) -> World {
    let mut world = waiting(pools);
    assert_eq!(world.step(0), [Cause::Zones; 2]);
    remake(&mut world, 1);
    world
}

#[test]
fn an_empty_pool_is_asked_for_every_zone_until_it_closes_after_one_wait() {
    let mut world = required("b");
    assert_eq!((world.step(179), state(&world)), (vec![], "NoNodes"));
    assert_eq!((world.step(180), state(&world)), (vec![Cause::SubsetFailed; 2], ""));
}

#[test]
fn a_full_pool_is_asked_for_a_third_of_the_wait_which_goes_on() {
    let mut world = required("ab");
    assert_eq!((world.step(59), state(&world)), (vec![], "NodesFull"));
    assert_eq!(world.step(60), [Cause::Zones; 2]);
    remake(&mut world, 61);
    assert_eq!((world.step(179), state(&world)), (vec![], "Relaxed"));
    assert_eq!(world.step(180), [Cause::SubsetFailed; 2]);
}

#[test]
fn a_pod_takes_room_that_comes_free_at_once_and_a_new_nodes_after_thirty_seconds() {
    let kept_off = |world: &mut World| world.pods[2].unschedulable = Some(KEPT_OFF.into());
    let mut world = required("ab");
    kept_off(&mut world);
    assert_eq!(world.step(5), [Cause::Zones; 2]);

    let mut world = required("b");
    world.nodes.push(pool("a", "a", 4.0));
    kept_off(&mut world);
    assert_eq!([90, 119, 120].map(|second| world.step(second).len()), [0, 0, 2]);
}

/// A node joins subset `a`, and the constraint keeps both pending pods off it.
fn add_node_in_the_fullest_zone(world: &mut World, second: i64) -> Vec<Cause> {
    world.nodes.push(pool(&format!("a{second}"), "a", 4.0));
    for pod in world.pods.iter_mut().filter(|pod| pod.node.is_none()) {
        pod.unschedulable = Some(KEPT_OFF.into());
    }
    world.step(second)
}

#[test]
fn further_nodes_do_not_lengthen_the_thirty_seconds() {
    let mut world = required("b");
    assert_eq!(
        [10, 30].map(|second| add_node_in_the_fullest_zone(&mut world, second).len()),
        [0, 0]
    );
    assert_eq!(world.step(40), [Cause::Zones; 2]);
}

#[test]
fn a_subset_whose_room_only_the_constraint_withholds_does_not_close() {
    let mut world = required("b");
    assert_eq!(add_node_in_the_fullest_zone(&mut world, 160), []);
    assert_eq!(world.step(185), []);
    assert_eq!((world.step(190), state(&world)), (vec![Cause::Zones; 2], "Relaxed"));
}

#[test]
fn nothing_is_required_beside_karpenter_or_of_a_pod_whose_zone_is_settled() {
    let changes: [fn(&mut World); 3] = [
        |world| drop(world.nodes[0].labels.insert("karpenter.sh/nodepool".into(), "b".into())),
        |world| world.template["spec"]["nodeSelector"] = json!({"zone": "x"}),
        |world| world.pods.iter_mut().for_each(|pod| pod.has_claim = true),
    ];
    for change in changes {
        let mut world = waiting("b");
        change(&mut world);
        assert_eq!((world.step(0), state(&world)), (vec![], ""));
    }
}
