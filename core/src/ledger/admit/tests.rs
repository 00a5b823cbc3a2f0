use std::{collections::HashMap, time::Duration};

use serde_json::json;

use super::{records::REPLACES, *};
use crate::{
    api::SubsetCondition,
    objects::{Owner, Pod, Target},
    testing::{REVISION, at, closed, entry, ledger_of, owner, pod, spread, spread_of},
    timers::{LONGEST_CREATE, RECORD_LIFETIME},
};

struct Case {
    spread: Spread,
    owner: Workload,
    pods: Option<Vec<Pod>>,
    unseen_for: HashMap<String, Duration>,
    dry_run: bool,
    replaces: Option<Replacement>,
}

impl Case {
    fn new(mut spread: Spread, wants: u64) -> Self {
        // No case but one is about a revision that the ledger has never heard of.
        spread.status.versioned_subset_statuses.entry(REVISION.into()).or_default();
        let target = Target { kind: Kind::Deployment, name: "web".into() };
        Self {
            spread,
            owner: Workload { owner: Some(Owner { target, uid: "web".into() }), ..owner(wants) },
            pods: None,
            unseen_for: HashMap::new(),
            dry_run: false,
            replaces: None,
        }
    }

    fn seeing(self, pods: &[Pod]) -> Self {
        Self { pods: Some(pods.to_vec()), ..self }
    }

    fn place(&mut self, keys: &[&str]) -> Result<Vec<Placement>, Need> {
        let barriers = &Barriers::default();
        let creates: Vec<_> = keys
            .iter()
            .map(|key| Create {
                key,
                dry_run: self.dry_run,
                ordinal: None,
                barriers,
                replaces: self.replaces.as_ref(),
            })
            .collect();
        let mut status = self.spread.status.clone();
        let batch = Batch {
            spread: &self.spread,
            layout: self.spread.in_force().unwrap(),
            revision: REVISION,
            kind: &Kind::ReplicaSet,
            indirect: false,
            owner: &self.owner,
            creates: &creates,
            template: None,
            has_just_listed: false,
            is_only_pod: self.owner.wants == 1,
            now: at(-100),
        };
        let placed = batch.place(
            &mut status,
            self.pods.as_deref().map(|pods| PodList { pods, unseen_for: &self.unseen_for }),
        );
        self.spread.status = status;
        placed
    }

    /// The subsets' names, with `-` for an unplaced pod.
    fn subsets(&mut self, keys: &[&str]) -> Result<String, Need> {
        let name = |placed: &Placement| placed.subset.map_or('-', |i| (b'a' + i as u8) as char);
        Ok(self.place(keys)?.iter().map(name).collect())
    }

    fn entry(&self, subset: usize) -> &SubsetStatus {
        &self.spread.status.versioned_subset_statuses[REVISION][subset]
    }

    fn records(&self, subset: usize) -> Vec<&String> {
        self.entry(subset).creating_pods.keys().collect()
    }
}

#[test]
fn a_batch_fills_the_sequence_and_records_uncapped_subsets_too() {
    let mut case = Case::new(spread("2 -"), 3);
    let placed = case.place(&["x", "y", "z"]).unwrap();
    let summary: Vec<_> = placed.iter().map(|p| (p.cost.unwrap(), p.reason.as_str())).collect();
    assert_eq!(
        summary,
        [(200, "a has room (1/2)"), (200, "a has room (2/2)"), (100, "a is full (2/2)")]
    );
    assert_eq!((case.entry(0).missing_replicas, case.entry(1).missing_replicas), (0, -1));
    assert_eq!(case.records(1), ["z"]);
}

#[test]
fn a_dry_run_leaves_the_status_alone() {
    let mut case = Case { dry_run: true, ..Case::new(spread("1 -"), 0) };
    assert_eq!(case.subsets(&["x", "y"]).unwrap(), "aa");
    assert_eq!(case.spread.status, ledger_of("1 -", Vec::new()).status);
}

#[test]
fn deciding_a_batch_again_does_not_count_it_twice() {
    let mut case = Case::new(spread("2 -"), 2);
    assert_eq!(case.subsets(&["x", "y"]).unwrap(), "aa");
    assert_eq!(case.subsets(&["x", "y"]).unwrap(), "aa");
}

#[test]
fn records_stay_in_order_under_a_clock_that_is_behind() {
    let mut case = Case::new(ledger_of("5", vec![entry("a", 0, &["old"])]), 5);
    case.place(&["new"]).unwrap();
    assert!(case.entry(0).creating_pods["new"] > case.entry(0).creating_pods["old"]);
}

#[test]
fn a_request_beyond_the_desired_replicas_finds_the_pod_that_failed() {
    let mut case = Case::new(ledger_of("2 -", vec![entry("a", 2, &[]), entry("b", 1, &[])]), 3);
    assert_eq!(case.subsets(&["x"]), Err(Need::PodList));
    let mut case = case.seeing(&[pod("p", "a"), pod("q", "b")]);
    assert_eq!(case.subsets(&["x"]).unwrap(), "a");
    assert_eq!(case.entry(0).replicas, 1, "the next replica need not list");
}

#[test]
fn a_deleting_record_frees_nothing_while_its_pod_lives() {
    let mut case = Case::new(ledger_of("1 -", vec![entry("a", 1, &[]), entry("b", 0, &[])]), 3);
    record_deletion("web", &mut case.spread.status, &pod("p", "a"), at(0));
    assert_eq!(case.subsets(&["x"]), Err(Need::PodList));
    assert_eq!(case.seeing(&[pod("p", "a")]).subsets(&["x"]).unwrap(), "b");
}

fn after_refusals() -> Case {
    let entries = vec![entry("a", 0, &["seen", "refused", "in-flight"]), entry("b", 0, &[])];
    Case::new(ledger_of("3 -", entries), 3).seeing(&[pod("seen", "a")])
}

#[test]
fn only_the_oldest_excess_records_are_dropped() {
    let mut case = after_refusals();
    assert_eq!(case.subsets(&["x"]).unwrap(), "a");
    assert_eq!(case.records(0), ["in-flight", "seen", "x"]);
}

#[test]
fn a_resized_owners_records_are_given_time() {
    let mut case = after_refusals();
    case.owner.settled = false;
    assert_eq!(case.subsets(&["x"]), Err(Need::Time(vec!["refused".into(), "in-flight".into()])));
    case.unseen_for.insert("refused".into(), LONGEST_CREATE);
    assert!(matches!(case.subsets(&["x"]), Err(Need::Time(_))));
    case.unseen_for.insert("refused".into(), RECORD_LIFETIME);
    assert_eq!(case.subsets(&["x"]).unwrap(), "a");
}

#[test]
fn no_pod_goes_unplaced_without_a_list() {
    let mut case = Case::new(ledger_of("1", vec![entry("a", 1, &[])]), 5);
    assert_eq!(case.subsets(&["x"]), Err(Need::PodList));
    let placed = case.seeing(&[pod("p", "a")]).place(&["x"]).unwrap();
    let reason = "no subset has room: a is full (1/1)".into();
    assert_eq!(
        placed,
        [Placement { subset: None, record: None, cost: Some(-200), keeps_off: false, reason }]
    );
}

#[test]
fn a_spread_that_was_made_again_counts_the_pods_of_the_first() {
    let mut case = Case::new(spread("2 -"), 9);
    case.spread.status.observed_generation = None;
    assert_eq!(case.subsets(&["x"]), Err(Need::PodList));
    let mut case = case.seeing(&[pod("p", "a"), pod("q", "a")]);
    assert_eq!(case.subsets(&["x"]).unwrap(), "b");
    assert_eq!(case.entry(0).replicas, 2);
}

#[test]
fn a_renamed_subset_keeps_its_pods_and_its_records() {
    let term = json!({"matchExpressions": [{"key": "pool", "operator": "Exists"}]});
    let mut spread = spread_of(
        json!([{"name": "a", "maxReplicas": 2, "requiredNodeSelector": term}, {"name": "b"}]),
    );
    spread.generation = 2;
    spread.status =
        ledger_of("-", vec![entry("old", 1, &["in-flight"]), entry("b", 0, &[])]).status;
    // As a released version wrote it.
    let placed = Pod { subset_hash: Some(0x9614_7aee_e3d4_9981), ..pod("p", "old") };
    assert_eq!(Case::new(spread, 9).seeing(&[placed]).subsets(&["x"]).unwrap(), "b");
}

#[test]
fn a_reordered_spec_finds_its_entries_by_name() {
    let mut case = Case::new(ledger_of("1 2", vec![entry("b", 1, &[]), entry("a", 1, &[])]), 3);
    assert_eq!(case.subsets(&["x"]).unwrap(), "b");
}

#[test]
fn a_closed_subset_is_skipped_and_named() {
    let placed = Case::new(closed("2 -", 0), 3).place(&["x"]).unwrap();
    assert_eq!(
        (placed[0].subset, &*placed[0].reason),
        (Some(1), "a is unschedulable until a probe succeeds, from 00:05 UTC")
    );
}

#[test]
fn one_pod_is_the_probe_and_never_a_dry_run_or_a_workloads_only_pod() {
    let case = |wants| {
        let mut spread = closed("2 -", 0);
        let allowed = SubsetCondition::probe(true, at(0));
        spread.status.subset_statuses[0].ensure(allowed);
        Case::new(spread, wants)
    };
    let mut many = Case { dry_run: true, ..case(9) };
    assert_eq!(many.subsets(&["w"]).unwrap(), "a");
    many.dry_run = false;
    assert_eq!(many.subsets(&["x", "y"]).unwrap(), "ab");
    assert_eq!(many.subsets(&["z"]).unwrap(), "b");
    assert_eq!(case(1).subsets(&["x"]).unwrap(), "b");
}

#[test]
fn at_an_unknown_size_no_pod_goes_unplaced_for_a_slot_that_is_only_claimed() {
    let mut case = Case::new(ledger_of("1", vec![entry("a", 0, &["claim"])]), 5).seeing(&[]);
    case.owner.wants = Workload::UNBOUNDED;
    case.unseen_for.insert("claim".into(), LONGEST_CREATE);
    assert_eq!(case.subsets(&["x"]), Err(Need::Time(vec!["claim".into()])));
    case.unseen_for.insert("claim".into(), RECORD_LIFETIME);
    assert_eq!(case.subsets(&["x", "y"]).unwrap(), "a-");
}

#[test]
fn a_revision_that_is_new_to_the_ledger_may_have_pods() {
    let mut case = Case { spread: spread("1 -"), ..Case::new(spread("-"), 9) };
    case.owner.counted = 1;
    assert_eq!(case.subsets(&["x"]), Err(Need::PodList));
    assert_eq!(case.seeing(&[pod("p", "a")]).subsets(&["x"]).unwrap(), "b");
}

#[test]
fn a_hand_made_replica_set_may_be_adopting_pods_that_the_controller_has_not_counted() {
    let mut case = Case { owner: owner(9), ..Case::new(spread("1 -"), 9) };
    assert_eq!(case.subsets(&["x"]), Err(Need::PodList));
    assert_eq!(case.seeing(&[pod("p", "a")]).subsets(&["x"]).unwrap(), "b");
}

#[test]
fn a_pod_that_the_shape_leaves_out_goes_first_and_the_last_one_frees_the_claimed_slot() {
    let mut case = Case::new(ledger_of("1", vec![entry("a", 0, &["refused"])]), 2).seeing(&[]);
    assert_eq!(case.subsets(&["x"]), Err(Need::Time(vec!["refused".into()])));
    case.unseen_for.insert("refused".into(), USUAL_CREATE);
    let placed = case.place(&["x"]).unwrap().remove(0);
    assert_eq!((placed.subset, placed.record.as_deref()), (None, Some("unplaced-x")));
    // That pod is still in flight.
    assert_eq!(case.subsets(&["y"]).unwrap(), "a");
    assert_eq!(case.records(0), ["unplaced-x", "y"]);
}

#[test]
fn deleting_records_never_outnumber_the_pods_and_a_list_drops_those_that_have_gone() {
    let mut case = Case::new(ledger_of("-", vec![entry("a", 2, &[])]), 2);
    for name in ["p", "q", "r"] {
        record_deletion("web", &mut case.spread.status, &pod(name, "a"), at(0));
    }
    assert_eq!(Vec::from_iter(case.entry(0).deleting_pods.keys()), ["p", "q"]);
    let mut case = case.seeing(&[pod("q", "a")]);
    case.place(&["x"]).unwrap();
    assert_eq!(Vec::from_iter(case.entry(0).deleting_pods.keys()), ["q"]);
}

#[test]
fn a_replacement_shares_the_slot_of_its_old_pod_or_holds_one_of_its_own() {
    let surge = |case: &mut Case, old: &str, avoids: &[&str]| {
        let avoids = avoids.iter().map(|name| name.to_string()).collect();
        case.replaces = Some(Replacement { pod: old.into(), avoids, ..Replacement::default() });
        let placed = case.subsets(&[&format!("{REPLACES}{old}/key")]).unwrap();
        case.replaces = None;
        placed
    };
    let mut full =
        Case::new(spread("2 -"), 3).seeing(&[pod("x", "a"), pod("y", "a"), pod("z", "b")]);
    assert_eq!(["x", "y", "z"].map(|old| surge(&mut full, old, &[])), ["a", "a", "b"]);

    let mut case = Case::new(spread("1 -"), 2).seeing(&[pod("x", "b")]);
    assert_eq!([surge(&mut case, "x", &["a"]), surge(&mut case, "x", &[])], ["b", "a"]);
    // The owner's last pod would prove a record of its own dead, and not this one.
    assert_eq!(case.subsets(&["own"]).unwrap(), "b");
}
