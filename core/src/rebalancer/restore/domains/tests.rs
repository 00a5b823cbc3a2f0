use std::time::Duration;

use jiff::SignedDuration;
use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    objects::{Nodes, Replacement, Workload},
    placement::{
        Fit,
        balance::testing::{Cluster, pod_on, zone_node},
    },
    rebalancer::{
        self, Memory, Rebalancer, RebalancerReason, RebalancerStatus, SurgePhase, Zones,
        restore::Next,
        surge::{DrainNext, PodWrite, Swap},
    },
    testing::{FakeClock, at, closed, owner, survey},
};

/// A Rebalancer, with a scheduler and a ReplicaSet that act at once.
struct Case {
    cluster: Cluster,
    size: u64,
    rebalancer: Rebalancer,
    memory: Memory,
    second: i64,
    /// The subset that has failed its pods, if one has.
    tripped: Option<usize>,
    /// The nodes without room.
    full: Vec<&'static str>,
    /// The manifests of the replacements so far.
    created: Vec<Value>,
}

impl Case {
    fn new(nodes: &str, pods: &str, mut spec: Value) -> Self {
        let cluster = Cluster::new(nodes, pods);
        spec["minReadySeconds"] = json!(0);
        Self {
            size: cluster.pods.len() as u64,
            cluster,
            rebalancer: from_value(json!({"metadata": {"name": "web"}, "spec": spec})).unwrap(),
            memory: Memory::default(),
            second: 0,
            tripped: None,
            full: Vec::new(),
            created: Vec::new(),
        }
    }

    fn reconcile(&mut self) -> Ready {
        let (mut spread, all) = (self.cluster.spread(), self.cluster.pods.clone());
        if let Some(subset) = self.tripped {
            spread.status.subset_statuses = closed("- -", subset).status.subset_statuses;
        }
        let (spread, nodes) = (&spread, &Nodes::new(&self.cluster.nodes));
        let layout = spread.in_force().unwrap();
        let (template, pods) = (&Cluster::template(layout), &Vec::from_iter(&all));
        let target = &Workload { max_surge: 9, ..owner(self.size) };
        let domains = Domains::new(layout, template, nodes);
        let snapshot = SpreadSnapshot {
            spread,
            layout,
            target,
            survey: &survey(layout, self.size, &all),
            pods,
            has_node: &[true, true],
            zones: &Zones::new(layout, template, nodes, pods),
            domains: domains.as_ref(),
        };
        let observed = &Observed {
            snapshot,
            template,
            fits: &[Fit::Fits, Fit::Fits],
            may_request_node: &[],
            nodes,
            unreached: None,
            mandate: crate::rebalancer::Mandate::Policy,
            notices: &[],
            node_wait: SignedDuration::from_mins(10),
        };
        let clock = FakeClock::new();
        let mut step = Step::new(&self.rebalancer, None, &mut self.memory, &clock, at(self.second));
        let verdict = match step.restore(observed) {
            Next::Report(ready) => ready,
            Next::Start(wave) => step.start_wave(wave, observed),
            Next::Advance => {
                let facts = step.surge_facts(Some(observed), Some(target), pods, nodes);
                let plan = step.plan_surge(&facts);
                for write in plan.writes {
                    let (PodWrite::Discard(gone) | PodWrite::Evict(gone)) = write else { panic!() };
                    self.cluster.pods.retain(|pod| pod.uid != gone.uid);
                }
                for create in plan.creates {
                    self.created.push(create.manifest(json!({}), &snapshot));
                    // A replacement that finds no room in its domain lands beside the old pod.
                    let old = create.old.node.as_deref().unwrap();
                    let wanted = format!("{}{}", &old[..1], create.to_domain.unwrap());
                    let node = if self.full.contains(&&*wanted) { old } else { &wanted };
                    let mark = Replacement { deployment_uid: Some("web".into()), ..create.mark };
                    let replacement = Some(Box::new(mark));
                    self.cluster.pods.push(Pod { replacement, ..pod_on(&create.name, node) });
                }
                let mut may_join = true;
                for mut drain in step.status.take_surge_drains() {
                    match step.next_for_surge_drain(&mut drain, &facts, false) {
                        DrainNext::Forget | DrainNext::PodRemoved => continue,
                        DrainNext::Advance(intent) if !intent.is_wanted => continue,
                        DrainNext::Advance(_) => {
                            if may_join && let Swap::Now { old, new } = step.swap(&drain, &facts) {
                                self.cluster.pods.retain(|pod| pod.uid != old.uid);
                                let new = self.cluster.pods.iter_mut().find(|p| p.uid == new.uid);
                                new.unwrap().replacement.as_mut().unwrap().deployment_uid = None;
                                may_join = !facts.are_zones_binding();
                            }
                        }
                        DrainNext::Keep => {}
                    }
                    step.status.push_drain(drain);
                }
                step.status.progress()
            }
        };
        let cluster = rebalancer::Cluster { node_wait: Duration::from_secs(600), moves_granted: 0 };
        let outcome = step.conclude(verdict, cluster);
        self.rebalancer.status = Some(outcome.status);
        self.second += 1;
        outcome.ready
    }

    /// Reconciles, and waits out every backoff, until nothing more happens.
    fn settle(&mut self) -> Ready {
        for _ in 0..500 {
            let ready = self.reconcile();
            match ready.reason {
                BackingOff => self.second += 1800,
                Moving | WorkloadChanging => {}
                _ => return ready,
            }
        }
        panic!("the moves do not end: {:?}", self.status())
    }

    fn status(&self) -> &RebalancerStatus {
        self.rebalancer.status.as_ref().unwrap()
    }

    /// The node of each pod, sorted.
    fn nodes(&self) -> String {
        let mut nodes = Vec::from_iter(self.cluster.pods.iter().filter_map(|pod| pod.node.clone()));
        nodes.sort();
        nodes.join(" ")
    }

    fn outcome(&mut self) -> (RebalancerReason, String, usize) {
        (self.settle().reason, self.nodes(), self.created.len())
    }
}

const ALL: &str = "ax ay az bx by bz";

#[test]
fn a_zone_that_has_come_back_gets_its_share_of_each_subset() {
    for spec in [json!({}), json!({"maxMoves": 9})] {
        let mut case = Case::new(ALL, "ax ax ay bx bx bx by by by", spec);
        assert_eq!((case.reconcile().reason, case.status().remaining), (Moving, 3));
        assert_eq!(case.outcome(), (InShape, "ax ay az bx bx by by bz bz".into(), 3));
        assert_eq!((case.status().moved, case.status().remaining), (3, 0));
    }
}

#[test]
fn a_replacement_only_prefers_its_zone_and_closes_no_subset() {
    let mut case = Case::new("ax az", "ax ax", json!({}));
    case.settle();
    let [pod] = &case.created[..] else { panic!("{:?}", case.created) };
    let term = json!({"weight": 100, "preference": crate::testing::term("zone", "z")});
    let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [term]});
    assert_eq!(pod["spec"]["affinity"], json!({"nodeAffinity": preferred}));
    assert!(from_value::<Pod>(pod.clone()).unwrap().replaces().unwrap().is_pinned);
}

#[test]
fn moves_to_a_full_zone_end_until_it_gets_another_node() {
    let mut case = Case::new("ax az", "ax ax ax", json!({}));
    let before = case.cluster.pods.clone();
    case.full = vec!["az"];
    assert_eq!(case.outcome(), (PodsLeftAlone, "ax ax ax".into(), 8));
    assert!(case.settle().message.contains("when z gets another node"));

    let another = |name: &str, like| {
        let mut node = zone_node(like);
        node.id.name = name.into();
        node
    };
    case.cluster.nodes.push(another("elsewhere", "ax"));
    assert_eq!(case.outcome().2, 8);
    case.memory = Memory::default();
    assert_eq!((case.outcome().2, &case.cluster.pods), (9, &before), "a restart tries once");

    case.full.clear();
    case.cluster.nodes.push(another("there", "az"));
    assert_eq!(case.outcome(), (InShape, "ax ax az".into(), 10));
}

#[test]
fn a_subset_whose_nodes_are_full_does_not_hold_up_another() {
    let mut case = Case::new("ax az bx bz", "ax ax bx", json!({}));
    case.full = vec!["az"];
    assert_eq!(case.outcome(), (InShape, "ax ax bz".into(), 2));
}

#[test]
fn replacements_that_land_together_join_only_while_that_helps() {
    let mut case = Case::new("ax ay az", "ax ax ax", json!({"maxMoves": 9}));
    case.rebalancer.status = Some(RebalancerStatus { streak: Some(9), ..Default::default() });
    case.reconcile();
    case.reconcile();
    assert_eq!(case.nodes(), "ax ax ax ay az");
    case.cluster.pods[4].node = Some("ay".into());
    case.cluster.nodes.pop();
    assert_eq!((case.outcome(), case.status().moved), ((InShape, "ax ax ay".into(), 2), 1));
}

#[test]
fn pods_that_stay_are_passed_over_and_named() {
    let mut case = Case::new("ax ay az", "ax ax ax ay ay ay", json!({}));
    case.cluster.pods[..3].iter_mut().for_each(|pod| pod.protection.has_local_data = true);
    assert_eq!(case.outcome(), (PodsLeftAlone, "ax ax ax ay ay az".into(), 1));
    assert!(case.settle().message.ends_with("are never moved: p0, p1, p2"));
}

#[test]
fn an_eviction_evens_out_no_zone() {
    let mut case = Case::new(ALL, "ax ax", json!({"strategy": "Evict"}));
    assert!(case.settle().message.contains("only Surge"));
    assert_eq!((case.status().remaining, case.status().moves()), (0, 0));
}

#[test]
fn no_move_takes_the_place_of_an_unready_pod_of_another_subset() {
    let mut case = Case::new("ax by bz", "ax by by", json!({}));
    case.cluster.pods[0].ready_since = None;
    assert_eq!(case.reconcile().reason, PodsUnavailable);

    case.cluster.pods[0].ready_since = Some(at(0));
    case.reconcile();
    case.cluster.pods[0].ready_since = None;
    (0..5).for_each(|_| drop(case.reconcile()));
    assert_eq!(case.status().surging().next().unwrap().phase, SurgePhase::Waiting);
    case.cluster.pods[0].ready_since = Some(at(0));
    assert_eq!(case.outcome(), (InShape, "ax by bz".into(), 1));
}

#[test]
fn pods_that_have_fallen_back_are_evened_out_where_they_are() {
    let mut case = Case::new("bx bz", "bx bx", json!({}));
    case.cluster.spec["subsets"][0]["maxReplicas"] = json!(2);
    case.cluster.spec["scheduleStrategy"] = json!({"type": "Adaptive"});
    case.tripped = Some(0);
    assert_eq!(case.outcome(), (DestinationClosed, "bx bz".into(), 1));
    let new = from_value::<Pod>(case.created[0].clone()).unwrap();
    assert_eq!(new.replaces().unwrap().avoids, ["a"]);
}
