//! The steps of one spread, from pods and nodes to closures and deletions.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use serde_json::{Value, json};

use super::Cause::{self, *};
use crate::{
    api::SubsetCondition,
    objects::{Claim, Labels, Node, Nodes, Pod, Workload},
    placement::{
        Barriers, KnownBarriers, PodChange, TargetView, TemplateFit, UnplacedPod, cost, openings,
    },
    reconcile::{self, CheckedTarget, Memory, Observed},
    spread::{Grant, Origin, Spread},
    status::Reach,
    testing::{REVISION, at, node, owner, pod, spec, subsets, term, tied_to, unschedulable},
    timers::NODE_WAIT,
};

/// A Deployment whose subsets `a`, `b`, … each have the pool of that name.
struct World {
    spread: Spread,
    memory: Memory,
    size: u64,
    owners: Vec<Workload>,
    pods: Vec<Pod>,
    nodes: Vec<Node>,
    template: Value,
    /// Those of every pod, in place of the template's.
    barriers: Option<Barriers>,
    refused: BTreeMap<usize, String>,
    /// The costs that the last step set for a rollout.
    steered: Vec<(String, i32)>,
}

fn adaptive() -> Value {
    json!({"type": "Adaptive"})
}

fn pool(name: &str, pool: &str, cpu: f64) -> Node {
    Node { allocatable: vec![("cpu".into(), cpu)], ..node(name, json!({"pool": pool}), &[]) }
}

impl World {
    /// `pools` are those that have a node, which has their name.
    fn new(limits: &str, strategy: Value, pools: &str, size: u64) -> Self {
        let mut spec = spec(subsets(limits));
        for subset in spec["subsets"].as_array_mut().unwrap() {
            subset["requiredNodeSelectorTerm"] = term("pool", subset["name"].as_str().unwrap());
        }
        spec["scheduleStrategy"] = strategy;
        let spread =
            json!({"metadata": {"name": "web"}, "spec": spec, "status": {"observedGeneration": 0}});
        let container = json!({"name": "main", "resources": {"requests": {"cpu": 2}}});
        Self {
            spread: serde_json::from_value(spread).unwrap(),
            memory: Memory::default(),
            size,
            owners: vec![Workload { revision: REVISION.into(), ..owner(size) }],
            pods: Vec::new(),
            nodes: pools.chars().map(String::from).map(|name| pool(&name, &name, 4.0)).collect(),
            template: json!({"spec": {"containers": [container]}}),
            barriers: None,
            refused: BTreeMap::new(),
            steered: Vec::new(),
        }
    }

    fn edit(&mut self, change: impl FnOnce(&mut crate::spread::Policy)) {
        change(Arc::make_mut(self.spread.policy.as_mut().unwrap()));
    }

    fn under_a_policy(mut self) -> Self {
        self.edit(|policy| {
            policy.strategy = policy.strategy.in_policy();
            policy.origin = Some(Origin::new(Grant::default(), Default::default()));
        });
        self
    }

    /// Adds a pod that the scheduler has turned down. The subset `-` is none.
    fn pend(&mut self, name: &str, subset: &str) -> &mut Pod {
        let policy = self.spread.in_force().unwrap();
        let mut pod = unschedulable(name, subset);
        pod.subset_hash = policy.position(subset).and_then(|i| policy.hash(i));
        pod.matched.take_if(|_| subset == "-");
        self.pods.push(pod);
        self.pods.last_mut().unwrap()
    }

    /// Adds a pod that is ready, on the node of its subset's name.
    fn run(&mut self, name: &str, subset: &str) -> &mut Pod {
        let ready =
            Pod { node: Some(subset.into()), ready_since: Some(at(0)), ..pod(name, subset) };
        self.pods.retain(|old| old.uid != name);
        self.pods.push(Pod { uid: name.into(), ..ready });
        self.pods.last_mut().unwrap()
    }

    /// Takes a step, deletes the pods that it names, and returns why.
    fn step(&mut self, second: i64) -> Vec<Cause> {
        let policy = self.spread.in_force().unwrap().clone();
        let view = TargetView {
            target: Some(owner(self.size).into()),
            owners: self.owners.iter().cloned().map(Arc::new).collect(),
            pods: self.pods.iter().cloned().map(Arc::new).collect(),
        };
        let template = TemplateFit::new(
            &policy,
            &self.template,
            UnplacedPod::new(&self.template),
            &[] as &[Claim],
        );
        let target = CheckedTarget { suits: None, declared: None, template: template.into() };
        let of_template = self.barriers.as_ref().unwrap_or(&target.template.barriers);
        let observed = Observed {
            spread: &self.spread,
            policy: &policy,
            view: &view,
            nodes: &Nodes::new(&self.nodes),
            target: &target,
            barriers: &KnownBarriers { of_template, of_pods: Default::default() },
            adopting: &HashSet::new(),
            void: &HashSet::new(),
            has_every_pod: true,
            may_settle: false,
            reach: &Reach::new(&policy, &view, |_| [].iter()),
            obstacle: None,
            refusal: None,
            refused: &self.refused,
            node_wait: NODE_WAIT,
        };
        let (memory, plan) = reconcile::step(&self.memory, &observed, at(second));
        (self.memory, self.spread.status) = (memory, plan.status);
        self.pods.retain(|pod| plan.remakes.iter().all(|remake| remake.pod.uid != pod.uid));
        let costs = plan.urgent.iter().map(|(pod, change)| match change {
            PodChange::Mark { cost: Some(cost), .. } => (pod.uid.clone(), *cost),
            other => panic!("{other:?}"),
        });
        self.steered = costs.collect();
        plan.remakes.iter().map(|remake| remake.cause).collect()
    }

    /// A letter for each subset: open, closed, half open, or being probed.
    fn states(&self) -> String {
        let states = self.spread.status.subset_statuses.iter().map(|entry| {
            match (entry.closed_since(), entry.condition(SubsetCondition::PROBE)) {
                (None, _) => 'o',
                (_, None) => 'c',
                (_, Some(probe)) if probe.holds() => 'h',
                _ => 'p',
            }
        });
        states.collect()
    }

    fn probe(&mut self, name: &str, subset: &str) {
        assert!(self.states().contains('h'), "{}", self.states());
        openings::record_probe(&mut self.spread.status, REVISION, subset, at(0));
        self.pend(name, subset);
    }
}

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
    let leaving = world.run("old", "a");
    (leaving.terminating, leaving.gone_by) = (true, Some(at(4)));
    world.pend("new", "a");
    assert_eq!([0, 3].map(|second| world.step(second)), [[], []]);
    world.pods.remove(0);
    assert_eq!([4, 6, 14].map(|second| world.step(second)), [[], [], []]);
    assert_eq!(world.step(15), [SubsetFailed]);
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
    let close = |world: &mut World| world.edit(|policy| policy.subsets[1].closed = Some(true));
    assert_eq!(causes("1 -", &["a", "b"], &|_| {}), []);
    assert_eq!(causes("1", &["a", "-"], &|_| {}), []);
    assert_eq!(causes("2 -", &["b", "b", "b"], &|_| {}), [Vacancy; 2]);
    assert_eq!(causes("1 -", &["-", "gone"], &|_| {}), [Vacancy, SubsetRemoved]);
    assert_eq!(causes("1 -", &["a"], &|world| world.pods[0].subset_hash = Some(1)), [SubsetEdited]);
    assert_eq!(
        causes("1 -", &["a", "-"], &|world| world.edit(|policy| policy.is_paused = true)),
        [Paused]
    );
    assert_eq!(causes("1 -", &["a", "b", "-"], &close), [ClosedByHand, KeptOff]);
    assert_eq!(
        causes("2 -", &["a"], &|world| world.barriers = Some(tied_to("2 -", "b"))),
        [VolumesOutOfReach]
    );
    assert_eq!(causes("2 -", &["b"], &|world| world.barriers = Some(tied_to("2 -", "b"))), []);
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

fn revision(name: &str) -> Arc<Labels> {
    Arc::new([("pod-template-hash".into(), name.into())].into())
}

#[test]
fn a_blocked_rollout_holds_an_old_pod_back_only_once_the_spare_room_depends_on_it() {
    assert_eq!(rolling(8).steered, []);
    assert_eq!(rolling(1).steered, [("old-2".into(), cost::HELD_BACK)]);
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
