//! The steps of one spread, from pods and nodes to closures and deletions.

mod fleet;
mod world;
mod zones;

use serde_json::{Value, json};

use self::world::{World, adaptive, pool};
use super::Cause::*;
use crate::{
    objects::{Kind, Labels, Owner, Pod, Target, Uninterruptible, Workload},
    placement::{Barriers, Openings, cost},
    spread::Layout,
    testing::{REVISION, at, owner, spec, subsets, term, tied_to},
};

/// Two pods run in `a`, one of them in place of a pod of `b`, which closed at second 180.
fn fallen_back() -> World {
    let mut world = World::new("50% -", adaptive(), "a", 2);
    world.run("p", "a");
    world.pend("q", "b");
    assert_eq!(world.step(180), [SubsetFailed]);
    world.run("r", "a");
    world.step(181);
    world
}

#[test]
fn the_strategy_says_whether_the_last_subset_closes_and_moves_all_its_pods() {
    for (strategy, is_policy, has_available_pod, moves) in [
        (json!({"type": "Fixed"}), true, false, false),
        (adaptive(), false, true, true),
        (Value::Null, true, true, true),
        (Value::Null, false, true, false),
        (Value::Null, false, false, true),
    ] {
        let world = World::new("34% 33% 33%", strategy.clone(), "ab", 6);
        let mut world = if is_policy { world.under_a_policy() } else { world };
        world.run("p", "a").ready_since.take_if(|_| !has_available_pod);
        world.pend("early", "c");
        assert_eq!(world.step(100), []);
        world.pend("late", "c");
        assert_eq!((world.step(179), world.states()), (vec![], "ooo".into()));
        let expected = if moves { (2, "ooc") } else { (0, "ooo") };
        assert_eq!((world.step(180).len(), &*world.states()), expected, "{strategy}");
    }
}

#[test]
fn a_waiting_pod_of_a_custom_owner_is_deleted_only_if_the_targets_size_is_known() {
    for (is_size_known, deleted) in [(true, vec![SubsetFailed]), (false, vec![])] {
        let mut world = World { is_size_known, ..World::new("1 -", adaptive(), "b", 1) };
        let kind = Kind::find("example.io/v1", "Workflow").unwrap();
        let target = Target { kind, name: "web".into() };
        world.pend("step", "a").owner = Some(Owner { target, uid: "owner".into() }.into());
        assert_eq!((world.step(180), world.states()), (deleted, "co".into()));
    }
}

#[test]
fn the_clock_allows_a_probe_and_only_its_node_reopens_the_subset() {
    let mut world = fallen_back();
    assert_eq!(
        [479, 480, 5000].map(|second| (world.step(second), world.states()).1),
        ["oc", "oh", "oh"]
    );
    world.probe("first", "b");
    assert_eq!([5001, 5180].map(|second| world.step(second)), [[], []]);
    assert_eq!((world.step(5181), world.states()), (vec![SubsetFailed], "oc".into()));
    assert_eq!([5480, 5481].map(|second| (world.step(second), world.states()).1), ["oc", "oh"]);

    world.probe("second", "b");
    world.step(5482);
    world.run("second", "b");
    assert_eq!((world.step(5483), world.states()), (vec![], "oo".into()));
}

#[test]
fn a_probe_that_never_appears_closes_the_subset_anew() {
    let mut world = fallen_back();
    world.step(480);
    world.probe("refused", "b");
    world.pods.pop();
    assert_eq!(
        [481, 515, 516].map(|second| (world.step(second), world.states()).1),
        ["op", "op", "oc"]
    );
}

#[test]
fn only_a_node_that_may_hold_the_pod_allows_a_probe_and_it_calls_no_pod_back() {
    let mut world = fallen_back();
    world.pend("in the fallback", "a");
    world.nodes.push(pool("small", "b", 1.0));
    assert_eq!((world.step(200), world.states()), (vec![], "oc".into()));
    world.nodes.push(pool("large", "b", 2.0));
    assert_eq!([201, 202].map(|second| world.step(second)), [[], []]);
    assert_eq!(world.states(), "oh");
}

#[test]
fn a_pod_that_has_waited_passes_full_subsets_at_once_and_waits_only_for_an_autoscaler() {
    for (pools, expected) in [("bc", vec![SubsetFailed]), ("b", vec![])] {
        let mut world = World::new("- - -", adaptive(), pools, 1);
        world.pend("first", "a");
        assert_eq!(world.step(180), [SubsetFailed]);
        world.pend("second", "b");
        assert_eq!([181, 182].map(|second| world.step(second)), [vec![], expected], "{pools}");
    }
}

#[test]
fn a_pod_with_nowhere_to_go_stays_until_another_subset_gains_a_node() {
    let mut world = World::new("- -", adaptive(), "", 1);
    world.pend("first", "a");
    world.step(180);
    world.pend("second", "b");
    assert_eq!([181, 361, 362].map(|second| world.step(second)), [[], [], []]);
    assert_eq!(world.states(), "cc");
    world.nodes.push(pool("a", "a", 4.0));
    assert_eq!([363, 364].map(|second| world.step(second)), [vec![], vec![SubsetFailed]]);
    assert_eq!(world.states(), "hc");
}

#[test]
fn only_a_verdict_from_after_the_last_change_of_room_counts() {
    let strategy = json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 2}});
    let mut world = World::new("2 -", strategy, "ab", 2);
    world.run("serving", "a");
    let leaving = world.run("old", "a");
    (leaving.terminating, leaving.gone_by) = (true, Some(at(4)));
    world.pend("new", "a");
    assert_eq!([0, 3].map(|second| world.step(second)), [[], []]);
    world.pods.remove(1);
    assert_eq!([4, 6, 14].map(|second| world.step(second)), [[], [], []]);
    assert_eq!(world.step(15), [SubsetFailed]);
}

#[test]
fn a_workload_without_an_available_pod_does_not_sit_out_a_grace_period() {
    let mut world = World::new("1 -", adaptive(), "ab", 1);
    let leaving = world.run("old", "a");
    (leaving.terminating, leaving.gone_by) = (true, Some(at(600)));
    world.pend("new", "a");
    assert_eq!(
        [0, 179, 180].map(|second| world.step(second)),
        [vec![], vec![], vec![SubsetFailed]]
    );
}

#[test]
fn a_pod_takes_over_the_wait_of_one_that_its_owner_deleted() {
    // The pods wait from second 0 to 60, 100 to 160, and from `last` on.
    for (last, closes_at) in [(200, 260), (800, 980)] {
        let mut world = World::new("- -", adaptive(), "b", 1);
        for (name, from) in [("first", 0), ("second", 100)] {
            world.pend(name, "a");
            assert_eq!(world.step(from), []);
            world.pods.clear();
            world.step(from + 60);
        }
        world.pend("third", "a");
        assert_eq!([last, closes_at - 1].map(|second| world.step(second)), [[], []]);
        assert_eq!(world.step(closes_at), [SubsetFailed]);
    }
}

#[test]
fn a_job_keeps_half_of_its_deadline_to_run_in() {
    let job = json!({"spec": {"activeDeadlineSeconds": 60}});
    for manifest in [json!({"spec": {"jobTemplate": job}}), job] {
        let mut world = World { manifest, ..World::new("- -", adaptive(), "b", 1) };
        world.pend("p", "a");
        assert_eq!([29, 30].map(|second| world.step(second)), [vec![], vec![SubsetFailed]]);
    }
}

#[test]
fn room_that_keeps_changing_puts_off_a_closure_only_once() {
    let mut world = World::new("2 -", adaptive(), "ab", 1);
    world.pend("p", "a");
    let closed = (170..).find(|second| {
        world.nodes.push(pool(&second.to_string(), "a", 4.0));
        !world.step(*second).is_empty()
    });
    assert_eq!(closed, Some(191));
}

#[test]
fn a_wait_that_no_other_subset_would_end_closes_nothing() {
    let excuses: [fn(&mut Pod); 3] = [
        |pod| pod.nominated = true,
        |pod| pod.unschedulable = None,
        |pod| {
            pod.unschedulable = Some(
                "0/3 nodes are available: pod has unbound immediate PersistentVolumeClaims.".into(),
            )
        },
    ];
    for excuse in excuses {
        let mut world = World::new("2 -", adaptive(), "ab", 1);
        excuse(world.pend("p", "a"));
        assert_eq!((world.step(1000), world.states()), (vec![], "oo".into()));
    }
    let mut world = World::new("2 -", adaptive(), "ab", 1);
    world.barriers = Some(tied_to("2 -", "a"));
    world.pend("p", "a");
    assert_eq!((world.step(1000), world.states()), (vec![], "oo".into()));
}

#[test]
fn a_subset_whose_pods_are_refused_closes_at_once_and_no_adopted_pod_reopens_it() {
    let mut world = World::new("2 -", Value::Null, "ab", 2).under_a_policy();
    world.refused.insert(0, "violates PodSecurity".into());
    assert_eq!((world.step(0), world.states()), (vec![], "co".into()));
    world.refused.clear();
    world.step(1);
    world.run("adopted", "a");
    assert_eq!((world.step(2), world.states()), (vec![], "co".into()));
}

#[test]
fn a_prediction_sets_the_starting_state_of_a_policys_spread_and_nothing_else() {
    for (is_first, is_running, expected) in
        [(true, true, "coo"), (true, false, "ooo"), (false, true, "ooo")]
    {
        let mut world = World::new("1 1 -", Value::Null, "b", 1).under_a_policy();
        world.nodes.push(pool("small", "a", 1.0));
        world.spread.status.observed_generation.take_if(|_| is_first);
        if is_running {
            world.run("p", "elsewhere").matched = None;
        }
        world.step(0);
        assert_eq!(world.states(), expected);
    }
}

#[test]
fn a_pending_pod_is_made_again_exactly_if_admission_would_give_it_other_rules() {
    let causes = |limits, pods: &[&str], change: &dyn Fn(&mut World)| {
        let mut world = World::new(limits, json!({"type": "Fixed"}), "ab", pods.len() as u64);
        for (i, subset) in pods.iter().enumerate() {
            world.pend(&i.to_string(), subset);
        }
        change(&mut world);
        world.step(0)
    };
    let close = |world: &mut World| world.edit(|layout| layout.subsets[1].closed = Some(true));
    assert_eq!(causes("1 -", &["a", "b"], &|_| {}), []);
    assert_eq!(causes("1", &["a", "-"], &|_| {}), []);
    assert_eq!(causes("2 -", &["b", "b", "b"], &|_| {}), [Vacancy; 2]);
    assert_eq!(causes("1 -", &["-", "gone"], &|_| {}), [Vacancy, SubsetRemoved]);
    assert_eq!(causes("1 -", &["a"], &|world| world.pods[0].subset_hash = Some(1)), [SubsetEdited]);
    assert_eq!(
        causes("1 -", &["a", "-"], &|world| world.edit(|layout| layout.is_paused = true)),
        [Paused]
    );
    assert_eq!(causes("1 -", &["a", "b", "-"], &close), [ClosedByHand, KeptOff]);
    assert_eq!(
        causes("2 -", &["a"], &|world| world.barriers = Some(tied_to("2 -", "b"))),
        [VolumesOutOfReach]
    );
    assert_eq!(causes("2 -", &["b"], &|world| world.barriers = Some(tied_to("2 -", "b"))), []);
}

#[test]
fn a_pod_that_must_not_be_interrupted_leaves_spot_and_never_falls_back_to_it() {
    let mut world = World::new("1 -", adaptive(), "ab", 2).under_a_policy();
    let mut spec = spec(subsets("1 -"));
    spec["subsets"][0]["fallback"] = json!(["b"]);
    spec["subsets"][1]["interruptible"] = json!(true);
    spec["subsets"][1]["requiredNodeSelectorTerm"] = term("pool", "b");
    world.edit(|layout| {
        let (origin, strategy) = (layout.origin.take(), layout.strategy);
        *layout = Layout::new(serde_json::from_value(spec).unwrap()).unwrap();
        (layout.origin, layout.strategy) = (origin, strategy);
    });
    let why = Some(Uninterruptible::DoNotDisrupt);
    world.owners[0].uninterruptible = why;
    world.run("first", "a").uninterruptible = why;
    world.pend("in spot", "b").uninterruptible = why;
    assert_eq!(world.step(0), [Interruptible]);

    world.pend("beyond the cap", "a").uninterruptible = why;
    assert_eq!(world.step(1), []);
    assert_eq!(world.spread.status.shape.as_deref(), Some("a=2/2 b=0/0"));
    assert_eq!(world.step(200), [SubsetFailed]);
    let layout = world.spread.in_force().unwrap().for_pods(why);
    let openings = Openings::of(&layout, &world.spread.status, REVISION);
    assert_eq!(openings.choose(&[1, 0], &Barriers::default()), None);
}

/// Ten pods with a base of two in `a`, which is full, and a new revision that `a` has turned down.
fn rolling(old_in_b: usize) -> World {
    let size = 2 + old_in_b as u64;
    let mut world = World::new("2 -", Value::Null, "ab", size);
    let set = |revision: &str, rollout, wants| Workload {
        revision: revision.into(),
        rollout,
        ..owner(wants)
    };
    world.owners = vec![set("old", 1, size), set("new", 2, 1)];
    for (i, subset) in ["a"; 2].into_iter().chain(vec!["b"; old_in_b]).enumerate() {
        world.run(&format!("old-{i}"), subset).labels = revision("old");
    }
    world.pend("new-0", "a").labels = revision("new");
    assert_eq!(world.step(1), [SubsetBlocked]);
    world
}

fn revision(name: &str) -> crate::objects::PodLabels {
    Labels::from([("pod-template-hash".into(), name.into())]).into()
}

#[test]
fn a_probe_that_old_pods_are_in_the_way_of_holds_up_no_rollout() {
    let mut world = World::new("50% -", adaptive(), "ab", 4);
    let set = |revision: &str, rollout, wants| Workload {
        revision: revision.into(),
        rollout,
        ..owner(wants)
    };
    world.owners = vec![set("old", 1, 4)];
    for (name, subset) in [("old-0", "a"), ("old-1", "b"), ("old-2", "b")] {
        world.run(name, subset).labels = revision("old");
    }
    world.pend("old-3", "a").labels = revision("old");
    assert_eq!(world.step(180), [SubsetFailed]);
    world.run("old-4", "b").labels = revision("old");
    world.step(181);

    world.owners.push(set("new", 2, 1));
    world.template["metadata"] = json!({"labels": {"version": "2"}});
    world.step(200);
    world.probe("new-0", "a");
    let probe = world.pods.last_mut().unwrap();
    (probe.labels, probe.created) = (revision("new"), at(200));
    assert_eq!([world.step(200), world.step(202)], [vec![], vec![SubsetBlocked]]);

    world.run("new-1", "b").labels = revision("new");
    world.step(210);
    assert_eq!(world.states(), "co");
    world.pods.retain(|pod| pod.uid != "old-0");
    world.step(211);
    assert_eq!(world.states(), "ho");
}

#[test]
fn a_blocked_rollout_keeps_an_old_pod_last_only_once_the_spare_room_depends_on_it() {
    assert_eq!(rolling(8).steered, []);
    assert_eq!(rolling(1).steered, [("old-2".into(), cost::KEPT_LAST)]);
}

#[test]
fn old_pods_give_way_only_to_a_revision_that_serves_and_is_starting_another_pod() {
    let mut world = rolling(8);
    let mut add = |name: &str, is_ready: bool| {
        let pod = world.run(name, "b");
        (pod.labels, pod.ready_since) = (revision("new"), is_ready.then(|| at(2)));
        world.step(3);
        world.steered.clone()
    };
    assert_eq!([add("new-1", false), add("new-1", true)], [[], []]);
    assert_eq!(add("new-2", false), [("old-0".into(), cost::GIVES_WAY)]);
}

#[test]
fn an_outgoing_revision_keeps_no_pod_of_its_successor_last() {
    let mut world = rolling(8);
    world.pods.retain(|pod| pod.uid != "old-0");
    world.step(2);
    for (name, subset, cost) in [("new-1", "a", 200), ("new-2", "b", 100), ("new-3", "b", 100)] {
        let pod = world.run(name, subset);
        (pod.labels, pod.cost) = (revision("new"), Some(cost));
    }
    world.step(3);
    assert_eq!(world.steered, []);
}

#[test]
fn no_old_pod_is_kept_last_between_the_steps_of_a_scale_in() {
    // From 6 to 2, the old ReplicaSet goes to 3, the new one to 0, and then the old one to 2. The
    // controller may see the first two steps in turn, or both before it sees the target's new size.
    for (size, new_wants) in [(2, 1), (2, 0), (6, 0)] {
        let mut world = rolling(4);
        let new = world.run("new-1", "b");
        (new.labels, new.ready_since) = (revision("new"), None);
        world.step(2);
        assert_eq!(world.steered, []);

        world.pods.retain(|pod| !["old-3", "old-4", "old-5"].contains(&&*pod.uid));
        (world.size, world.owners[0].wants, world.owners[1].wants) = (size, 3, new_wants);
        world.step(3);
        assert_eq!(world.steered, [], "size {size}, and {new_wants} new");
    }
}
