use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    clock::Alarm,
    objects::{Id, Node, Nodes, Phase, Protection, Workload},
    placement::{TemplateFit, UnplacedPod},
    rebalancer::{
        Evacuate, Mobility, Rebalancer, Zones,
        evacuation::{self, Demand},
    },
    testing::{at, owner, pod, spread, survey},
};

fn ready(name: &str) -> Pod {
    Pod { uid: name.into(), ready_since: Some(at(-100)), created: at(-100), ..pod(name, "a") }
}

/// A Deployment in a subset `a`, whose node `doomed` has given notice.
struct Case {
    status: RebalancerStatus,
    pods: Vec<Pod>,
    size: u64,
}

impl Case {
    fn new(pods: &[&str]) -> Self {
        let status = RebalancerStatus { evacuates: true, ..RebalancerStatus::default() };
        Self {
            status,
            pods: pods.iter().map(|name| ready(name)).collect(),
            size: pods.len() as u64,
        }
    }

    /// Returns whether the webhook holds the eviction of this pod.
    fn evict(&mut self, pod: usize, second: i64) -> bool {
        let mut object = json!({"metadata": {}, "spec": {"evacuate": {}}, "status": self.status});
        let hold =
            evacuation::defer(&from_value(object.clone()).unwrap(), &self.pods[pod], at(second));
        if let Some(note) = &hold.note {
            crate::merge::apply(&mut object, note).unwrap();
        }
        self.status = from_value::<Rebalancer>(object).unwrap().status.unwrap();
        hold.refusal.is_some()
    }

    /// Adds the replacement of the first move, as `change` leaves a ready one.
    fn start(&mut self, change: impl Fn(Pod) -> Pod) {
        let one = self.status.surging().next().unwrap();
        let mark = Replacement {
            pod: one.pod.clone(),
            deployment_uid: Some("web".into()),
            ..Replacement::default()
        };
        let new = Pod {
            replacement: Some(Box::new(mark)),
            created: at(0),
            ..ready(one.replacement.as_ref().unwrap())
        };
        self.pods.push(change(new));
    }

    /// The reasons of the events and the kinds of the steps, of one reconcile.
    fn step(&mut self, second: i64) -> Vec<String> {
        let node = |name: &str, taints: Value| {
            let node = from_value(json!({"metadata": {"name": name}, "spec": {"taints": taints}}));
            Node { usable: true, ..node.unwrap() }
        };
        let all = [node("node", json!([])), node("doomed", json!([{"key": "notice"}]))];
        let (spread, nodes, notices, now) =
            (&spread("-"), &Nodes::new(&all), &["notice".to_owned()], at(second));
        let (layout, target) =
            (spread.in_force().unwrap(), &Workload { max_surge: 1, ..owner(self.size) });
        let (survey, pods) = (&survey(layout, self.size, &self.pods), &Vec::from_iter(&self.pods));
        let snapshot = SpreadSnapshot {
            spread,
            layout,
            target,
            survey,
            pods,
            has_node: &[true],
            zones: &Zones::default(),
            domains: None,
        };
        let demand = Demand::new(&Evacuate::default(), &snapshot, nodes, notices, now);
        let reports = self.status.evacuate(Some(&snapshot), demand, &Alarm::at(now));
        let template = TemplateFit::new(layout, &json!({}), UnplacedPod::new(&json!({})), &[]);
        let facts = Facts {
            snapshot: Some((snapshot, &template)),
            surges: true,
            is_evening_out: false,
            demand,
            replica_set: Some(target),
            pods,
            nodes,
            notices,
            mobility: Mobility { now, ..Mobility::default() },
            is_autoscaled: false,
            node_wait: SignedDuration::from_mins(10),
            now,
        };
        let steps = self.status.advance_surge(&facts);
        let kinds = steps
            .iter()
            .map(|action| match action {
                Action::Write(write) => format!("{write:?}"),
                other => format!("{other:?}"),
            })
            .map(|text| text.split(['(', ' ']).next().unwrap().to_owned());
        reports.iter().map(|report| report.event.reason.to_owned()).chain(kinds).collect()
    }

    fn phase(&self) -> Option<SurgePhase> {
        self.status.surging().next().map(|one| one.phase)
    }
}

fn evicted() -> Case {
    let mut case = Case::new(&["old"]);
    assert!(case.evict(0, 0));
    assert_eq!(case.step(0), ["EvacuationStarted", "Create"]);
    case
}

#[test]
fn an_eviction_is_held_until_the_timeout_and_not_again_while_it_is_remembered() {
    let mut case = evicted();
    assert_eq!([89, 90, 380].map(|second| case.evict(0, second)), [true, false, false]);
    case.status.evacuates = false;
    case.status.evacuations.clear();
    assert!(!case.evict(0, 0) && case.status.evacuations.is_empty());
}

#[test]
fn a_replacement_that_nobody_asks_for_any_more_is_deleted_after_the_timeout() {
    let mut case = evicted();
    case.start(|pod| Pod { ready_since: None, ..pod });
    assert!(case.step(89).is_empty() && case.step(90).is_empty());
    assert_eq!(case.step(90), ["Discard"]);
    case.pods.pop();
    assert_eq!([case.step(91), case.step(300)], [["End"], ["EvacuationAbandoned"]]);
}

#[test]
fn without_a_node_shortly_before_the_timeout_the_eviction_is_let_go() {
    let mut case = evicted();
    case.start(|pod| Pod {
        node: None,
        ready_since: None,
        unschedulable: Some("full".into()),
        ..pod
    });
    let held = [79, 80].map(|second| (case.step(second), case.evict(0, second)).1);
    assert_eq!((held, case.phase()), ([true, false], Some(SurgePhase::Waiting)));
}

#[test]
fn the_old_pod_leaves_only_for_an_available_replacement_on_a_node_that_stays() {
    let phase = |change: fn(Pod) -> Pod| {
        let mut case = evicted();
        case.start(change);
        case.step(10);
        case.phase().unwrap()
    };
    assert_eq!(phase(|pod| pod), SurgePhase::Leaving);
    assert_eq!(phase(|pod| Pod { ready_since: Some(at(9)), ..pod }), SurgePhase::Waiting);
    assert_eq!(phase(|pod| Pod { node: Some("doomed".into()), ..pod }), SurgePhase::TakingBack);
}

#[test]
fn a_pod_with_local_data_on_a_node_in_service_goes_only_by_a_real_eviction() {
    let mut case = evicted();
    case.pods[0].protection.has_local_data = true;
    case.start(|pod| pod);
    case.step(10);
    assert_eq!((case.evict(0, 10), case.phase()), (false, Some(SurgePhase::Waiting)));
    case.pods.remove(0);
    assert_eq!(case.step(11), ["Evacuated", "TakeOver"]);
}

#[test]
fn a_replacement_takes_over_from_a_lost_pod_unless_the_replica_sets_own_is_further() {
    let steps = |own: Pod| {
        let mut case = evicted();
        case.start(|pod| Pod { ready_since: None, ..pod });
        case.pods[0] = Pod { id: Id::new("ns", "own"), uid: "own".into(), created: at(5), ..own };
        case.step(10)
    };
    assert_eq!(
        steps(Pod { phase: Phase::Pending, ..pod("", "a") }),
        ["EvacuatedWithGap", "TakeOver"]
    );
    assert_eq!(
        steps(Pod { ready_since: Some(at(9)), ..ready("") }),
        ["EvacuatedWithGap", "Discard"]
    );
}

#[test]
fn a_notice_starts_as_many_as_max_surge_allows_and_passes_over_a_protected_pod() {
    let mut case = Case::new(&["protected", "first", "second", "elsewhere"]);
    case.pods[..3].iter_mut().for_each(|pod| pod.node = Some("doomed".into()));
    case.pods[0].protection = Protection { until: Some(at(99)), ..Protection::default() };
    assert_eq!(case.step(0), ["EvacuationStarted", "Create"]);
    assert_eq!(Vec::from_iter(case.status.evacuations.keys()), ["first", "second"]);
}

#[test]
fn a_move_of_the_last_release_is_read_and_taken_back() {
    let mut case = Case::new(&["old"]);
    let one = json!({"pod": "old", "uid": "old", "to": "a", "phase": "Releasing"});
    let surge = json!({"replicaSet": "web-1", "spreadGeneration": 1, "startedAt": at(0), "newestPod": at(0), "notNew": [], "moves": [one]});
    case.status.surge = from_value(surge).unwrap();
    assert_eq!([case.step(0), case.step(0)].concat(), ["End"]);
}

#[test]
fn a_ready_replacement_that_is_taken_back_asks_its_budget_and_stays_if_a_pod_has_gone() {
    let taken_back = || {
        let mut case = evicted();
        case.start(|pod| Pod { ready_since: Some(at(9)), ..pod });
        case.step(9);
        case.status.fail_surge("old", "why", at(10));
        case
    };
    let mut case = taken_back();
    assert_eq!([case.step(10), case.step(20)], [["Evict"], ["Discard"]]);
    let mut case = taken_back();
    case.pods.remove(0);
    assert_eq!(case.step(10), ["Evacuated", "TakeOver"]);
}

#[test]
fn a_pod_that_fails_before_its_replacement_is_ready_has_left_a_gap() {
    let mut case = evicted();
    case.pods[0].ready_since = None;
    case.start(|pod| Pod { ready_since: Some(at(5)), ..pod });
    case.step(10);
    case.pods.remove(0);
    assert_eq!(case.step(11), ["EvacuatedWithGap", "TakeOver"]);
}

#[test]
fn a_notice_outlasts_its_node_and_ends_when_that_is_back_in_service() {
    for (node, expected) in [("gone", vec![]), ("node", vec!["EvacuationAbandoned"])] {
        let mut case = Case::new(&["old"]);
        case.pods[0].node = Some("doomed".into());
        case.step(0);
        case.start(|pod| Pod { ready_since: None, ..pod });
        case.step(1);
        case.pods[0].node = Some(node.into());
        assert_eq!(case.step(30), expected, "{node}");
        assert_eq!(case.phase() == Some(SurgePhase::Waiting), node == "gone");
    }
}

#[test]
fn a_workload_of_size_zero_is_not_said_to_forbid_a_surge() {
    let (spread, target) = (&spread("-"), &owner(0));
    let layout = spread.in_force().unwrap();
    let (survey, zones) = (&survey(layout, 0, &[]), &Zones::default());
    assert_eq!(
        forbidden(&SpreadSnapshot {
            spread,
            layout,
            target,
            survey,
            pods: &[],
            has_node: &[true],
            zones,
            domains: None
        }),
        None
    );
}
