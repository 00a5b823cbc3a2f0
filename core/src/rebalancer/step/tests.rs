use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    condition::{Unreached, Verdict},
    objects::{Kind, Nodes, Target, Workload},
    placement::{Fit, TemplateFit, UnplacedPod},
    rebalancer::{
        RebalancerPhase,
        RebalancerReason::{self, *},
        SpreadSnapshot, SurgePhase, Zones, handover,
        restore::{Next, Observed},
        surge::{CreateOutcome, DrainNext},
    },
    testing::{FakeClock, at, owner, pod, spread, survey},
};

const CLUSTER: Cluster = Cluster { node_wait: Duration::from_secs(600), moves_granted: 0 };

/// Three ready pods in subset `b`, of which two belong in `a`.
struct Case {
    rebalancer: Rebalancer,
    memory: Memory,
    clock: FakeClock,
    pods: Vec<Pod>,
    unreached: Option<Verdict<Unreached>>,
}

impl Case {
    fn new(spec: Value) -> Self {
        let ready =
            |name: &str| Pod { uid: name.into(), ready_since: Some(at(0)), ..pod(name, "b") };
        Self {
            rebalancer: from_value(json!({"metadata": {"name": "web"}, "spec": spec})).unwrap(),
            memory: Memory::default(),
            clock: FakeClock::new(),
            pods: ["p", "q", "r"].map(ready).into(),
            unreached: None,
        }
    }

    /// Runs one step, and stores its status.
    fn step(
        &mut self,
        decide: impl FnOnce(&mut Step<'_, FakeClock>, &Observed<'_, '_>) -> Ready,
    ) -> Ready {
        let (spread, target) = (&spread("2 -"), &Workload { max_surge: 1, ..owner(3) });
        let layout = spread.in_force().unwrap();
        let observed = Observed {
            snapshot: SpreadSnapshot {
                spread,
                layout,
                target,
                survey: &survey(layout, 3, &self.pods),
                pods: &Vec::from_iter(&self.pods),
                has_node: &[true, true],
                zones: &Zones::default(),
                domains: None,
            },
            template: &TemplateFit::new(layout, &json!({}), UnplacedPod::new(&json!({})), &[]),
            fits: &[Fit::Fits, Fit::Fits],
            may_request_node: &[],
            nodes: &Nodes::default(),
            unreached: self.unreached.as_ref(),
            mandate: crate::rebalancer::Mandate::Own,
            notices: &[],
            node_wait: SignedDuration::from_mins(10),
        };
        let mut step = Step::new(&self.rebalancer, None, &mut self.memory, &self.clock, at(0));
        let verdict = decide(&mut step, &observed);
        let outcome = step.conclude(verdict, CLUSTER);
        self.rebalancer.status = Some(outcome.status);
        outcome.ready
    }

    /// Starts a wave if it can. The dry runs of the first `refusals` pods are refused.
    fn restore(&mut self, mut refusals: usize) -> RebalancerReason {
        let ready = self.step(|step, observed| match step.restore(observed) {
            Next::Report(ready) => ready,
            Next::Advance => step.status.progress(),
            Next::Start(mut wave) => {
                while wave.untried().is_some() {
                    let answer = if refusals > 0 { Err("no".into()) } else { Ok(()) };
                    refusals = refusals.saturating_sub(1);
                    if let Err(why) = step.note_dry_run(&mut wave, observed, answer) {
                        return why;
                    }
                }
                step.start_wave(wave, observed)
            }
        });
        ready.reason
    }

    fn status(&self) -> &RebalancerStatus {
        self.rebalancer.status.as_ref().unwrap()
    }
}

fn evicting() -> Case {
    Case::new(json!({"strategy": "Evict", "minReadySeconds": 0}))
}

#[test]
fn a_wave_is_recorded_after_the_calm_period() {
    let mut case = Case::new(json!({}));
    assert_eq!((case.restore(0), case.clock.requeued()), (AwaitingCalm, Some(30)));
    case.clock.advance(30.0);
    assert_eq!((case.restore(0), case.clock.requeued()), (Moving, Some(0)));
    assert_eq!((case.status().surging().count(), case.status().remaining), (1, 2));
    assert_eq!(case.status().phase, Some(RebalancerPhase::Moving));
}

#[test]
fn no_wave_starts_while_paused_or_while_admission_would_not_see_the_replacement() {
    let mut case = Case::new(json!({"paused": true}));
    assert_eq!((case.restore(0), case.status().phase), (Paused, Some(RebalancerPhase::Paused)));
    case.clock.advance(9999.0);
    assert_eq!(case.restore(0), Paused, "a pause is no stall");
    let mut case = evicting();
    case.unreached = Some(Verdict::no(Unreached::WebhookUnreachable, ""));
    assert_eq!((case.restore(0), case.status().moves()), (WebhookUnreachable, 0));
}

#[test]
fn a_refused_pod_is_passed_over() {
    let chosen = |refusals| {
        let mut case = evicting();
        assert_eq!(case.restore(refusals), Moving);
        case.status().drain.clone().unwrap().pod
    };
    assert_ne!(chosen(0), chosen(1));
}

#[test]
fn a_lasting_refusal_is_rechecked_less_and_less_often_and_becomes_a_stall() {
    let mut case = evicting();
    let steps = [0.0, 60.0, 140.0, 800.0].map(|wait| {
        case.clock.advance(wait);
        (case.restore(9), case.clock.requeued().unwrap())
    });
    assert_eq!(
        steps,
        [(DisruptionBudget, 3), (DisruptionBudget, 3), (DisruptionBudget, 10), (Stalled, 30)]
    );
}

#[test]
fn an_eviction_whose_replacement_lands_no_better_is_a_setback() {
    for (subset, moved, setbacks) in [("a", 1, None), ("b", 0, Some(1))] {
        let mut case = evicting();
        case.restore(0);
        let drain = case.status().drain.clone().unwrap();
        case.pods.retain(|pod| pod.uid != drain.uid);
        case.pods.push(Pod { ready_since: Some(at(0)), ..pod("new", subset) });
        case.step(|step, observed| {
            let leaving = [drain.uid.as_str()];
            let wave = step.evictions(Some(observed), &leaving);
            assert!(step.eviction_intent(&wave, &drain).is_replaced);
            step.end_eviction(&wave, &drain, false)
        });
        assert_eq!((case.status().moved, case.status().setbacks), (moved, setbacks));
    }
}

#[test]
fn a_refused_create_is_repeated_until_a_quota_would_have_caught_up() {
    let mut case = Case::new(json!({"minReadySeconds": 0}));
    case.restore(0);
    let attempts = [0.0, 0.5, 0.5, 1.0].map(|wait| {
        case.clock.advance(wait);
        let mut count = 0;
        case.step(|step, observed| {
            let SpreadSnapshot { target, pods, .. } = observed.snapshot;
            let facts = step.surge_facts(Some(observed), Some(target), pods, observed.nodes);
            for create in step.plan_surge(&facts).creates {
                step.note_create(
                    create,
                    CreateOutcome::Refused("quota".into()),
                    &observed.snapshot,
                );
                count += 1;
            }
            step.status.progress()
        });
        count
    });
    assert_eq!(attempts, [1, 0, 1, 1]);
    assert_eq!(case.status().surging().next().unwrap().phase, SurgePhase::TakingBack);
}

#[test]
fn a_drain_that_is_not_yet_in_the_status_is_not_acted_on() {
    Case::new(json!({})).step(|step, observed| {
        let pods = observed.snapshot.pods;
        let facts = step.surge_facts(Some(observed), None, pods, observed.nodes);
        let mut drain = Drain::new(pods[0], DrainPhase::Draining, at(0));
        assert_eq!(step.next_for_surge_drain(&mut drain, &facts, false), DrainNext::Keep);
        assert_eq!(drain.phase, DrainPhase::Removing, "there is no hook to call");
        settling()
    });
}

#[test]
fn a_handover_first_undoes_the_drain_of_a_pod_that_came_back() {
    for (drained, expected) in [(vec![], Moving), (vec!["q".to_owned()], WorkloadChanging)] {
        let ready = evicting().step(|step, observed| {
            step.status.drained_pods = drained;
            let target = &Target { kind: Kind::StatefulSet, name: "old".into() };
            let (workload, pods) = (Some(observed.snapshot.target), observed.snapshot.pods);
            let side = handover::ObservedSide { target, workload, pods };
            let observed = &handover::Observed { from: side, to: side, awaiting_undo: None };
            assert_eq!(step.next_undo(observed), None, "a new undo is only recorded");
            match step.hand_over(observed) {
                handover::Next::Start(pod) => step.start_handover(pod, observed),
                handover::Next::Report(ready) => ready,
                other => panic!("{other:?}"),
            }
        });
        assert_eq!(ready.reason, expected);
    }
}

#[test]
fn of_two_rebalancers_only_the_first_in_rank_acts() {
    let mut case = evicting();
    for (name, is_halted) in [("a", true), ("z", false)] {
        let rival = Rebalancer::new(name, RebalancerSpec::default());
        let step = Step::new(&case.rebalancer, Some(&rival), &mut case.memory, &case.clock, at(0));
        assert_eq!(step.halt.map(|why| why.reason), is_halted.then_some(DuplicateTarget));
    }
}

#[test]
fn a_teams_rebalancer_that_evacuates_is_ready_although_its_pods_stay() {
    let is_ready = |spec: Value, labels: Value| {
        let mut case = Case::new(spec);
        case.rebalancer.metadata.labels = from_value(labels).unwrap();
        case.step(|_, _| Ready::no(PodsLeftAlone, "")).holds
    };
    assert!(is_ready(json!({"evacuate": {}}), json!({})));
    assert!(!is_ready(json!({}), json!({})));
    assert!(!is_ready(json!({"evacuate": {}}), json!({crate::api::marks::POLICY: "spot"})));
}
