//! One spread with its pods and nodes, for tests that take it through steps.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use serde_json::{Value, json};

use crate::{
    api::SubsetCondition,
    objects::{Claim, Node, Nodes, Pod, Workload},
    placement::{
        Barriers, KnownBarriers, PodChange, TargetView, TemplateFit, UnplacedPod, openings,
    },
    reconcile::{self, CheckedTarget, Memory, Observed},
    rescheduling::{Cause, Lessons},
    spread::{Grant, Origin, Spread},
    status::Reach,
    testing::{REVISION, at, node, owner, pod, spec, subsets, term, unschedulable},
    timers::NODE_WAIT,
};

/// A Deployment whose subsets `a`, `b`, … each have the pool of that name.
pub struct World {
    pub spread: Spread,
    pub memory: Memory,
    pub size: u64,
    /// False for a custom target that has no scale subresource.
    pub is_size_known: bool,
    pub owners: Vec<Workload>,
    pub pods: Vec<Pod>,
    pub nodes: Vec<Node>,
    pub template: Value,
    /// The target's manifest, as far as its times go.
    pub manifest: Value,
    /// Those of every pod, in place of the template's.
    pub barriers: Option<Barriers>,
    pub refused: BTreeMap<usize, String>,
    pub lessons: Lessons,
    /// The costs that the last step set for a rollout.
    pub steered: Vec<(String, i32)>,
}

pub fn adaptive() -> Value {
    json!({"type": "Adaptive"})
}

pub fn pool(name: &str, pool: &str, cpu: f64) -> Node {
    Node { allocatable: vec![("cpu".into(), cpu)], ..node(name, json!({"pool": pool}), &[]) }
}

impl World {
    /// `pools` are those that have a node, which has their name.
    pub fn new(limits: &str, strategy: Value, pools: &str, size: u64) -> Self {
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
            is_size_known: true,
            owners: vec![Workload { revision: REVISION.into(), ..owner(size) }],
            pods: Vec::new(),
            nodes: pools.chars().map(String::from).map(|name| pool(&name, &name, 4.0)).collect(),
            template: json!({"spec": {"containers": [container]}}),
            manifest: Value::Null,
            barriers: None,
            refused: BTreeMap::new(),
            lessons: Lessons::default(),
            steered: Vec::new(),
        }
    }

    pub fn edit(&mut self, change: impl FnOnce(&mut crate::spread::Layout)) {
        change(Arc::make_mut(self.spread.layout.as_mut().unwrap()));
    }

    pub(crate) fn under_a_policy(mut self) -> Self {
        self.edit(|layout| {
            layout.strategy = layout.strategy.in_policy();
            layout.origin = Some(Origin::new(Grant::default(), Default::default()));
        });
        self
    }

    /// Adds a pod that the scheduler has turned down. The subset `-` is none.
    pub(crate) fn pend(&mut self, name: &str, subset: &str) -> &mut Pod {
        let layout = self.spread.in_force().unwrap();
        let mut pod = unschedulable(name, subset);
        pod.subset_hash = layout.position(subset).and_then(|i| layout.hash(i));
        pod.matched.take_if(|_| subset == "-");
        self.pods.push(pod);
        self.pods.last_mut().unwrap()
    }

    /// Adds a pod that is ready, on the node of its subset's name.
    pub fn run(&mut self, name: &str, subset: &str) -> &mut Pod {
        let ready =
            Pod { node: Some(subset.into()), ready_since: Some(at(0)), ..pod(name, subset) };
        self.pods.retain(|old| old.uid != name);
        self.pods.push(Pod { uid: name.into(), ..ready });
        self.pods.last_mut().unwrap()
    }

    /// Takes a step, deletes the pods that it names, and returns why.
    pub fn step(&mut self, second: i64) -> Vec<Cause> {
        let layout = self.spread.in_force().unwrap().clone();
        let view = TargetView {
            target: Some(owner(self.size).sized(self.is_size_known.then_some(self.size)).into()),
            owners: self.owners.iter().cloned().map(Arc::new).collect(),
            pods: self.pods.iter().cloned().map(Arc::new).collect(),
        };
        let template = TemplateFit::new(
            &layout,
            &self.template,
            UnplacedPod::new(&self.template),
            &[] as &[Claim],
        )
        .with_times_of(&self.manifest);
        let target = CheckedTarget { suits: None, declared: None, template: template.into() };
        let of_template = self.barriers.as_ref().unwrap_or(&target.template.barriers);
        let observed = Observed {
            spread: &self.spread,
            layout: &layout,
            view: &view,
            nodes: &Nodes::new(&self.nodes),
            target: &target,
            barriers: &KnownBarriers { of_template, of_pods: Default::default() },
            adopting: &HashSet::new(),
            void: &HashSet::new(),
            has_every_pod: true,
            may_settle: false,
            reach: &Reach::new(&layout, &view, |_| [].iter()),
            obstacle: None,
            refusal: None,
            refused: &self.refused,
            has_futile_evictions: false,
            lessons: &self.lessons,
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
    pub fn states(&self) -> String {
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

    pub fn probe(&mut self, name: &str, subset: &str) {
        assert!(self.states().contains('h'), "{}", self.states());
        openings::record_probe(&mut self.spread.status, REVISION, subset, at(0));
        self.pend(name, subset);
    }
}
