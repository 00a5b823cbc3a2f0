//! What is written in a namespace, and what a policy's status then says.

use std::collections::BTreeMap;

use super::{
    PolicyReason::*,
    overrides::{allowing, annotated},
    *,
};
use crate::{
    condition::Unreached,
    objects::{Namespace, Target},
    testing::at,
};

fn namespace(name: &str) -> Namespace {
    serde_json::from_value(json!({"metadata": {"name": name}})).unwrap()
}

fn applied<'a>(rulings: &'a [Ruling<'a>], spread_failures: &'a WriteFailures) -> Applied<'a> {
    Applied {
        namespace: "ns",
        rulings,
        spread_failures,
        rebalancers: &[],
        rebalancer_failures: &[],
    }
}

/// The namespace `ns`, and perhaps the namespace `new`, which has no tally.
#[derive(Default)]
struct Cluster {
    tally: Tally,
    has_new_namespace: bool,
    error_in_new_namespace: Option<&'static str>,
    spread: Option<Arc<Spread>>,
    reported: Option<PolicyReason>,
    has_outage: bool,
    lacks_rebalancers: bool,
}

impl Cluster {
    fn report(self, policy: &FleetPolicy) -> Option<Report> {
        let mut findings =
            BTreeMap::from([("ns".into(), Ok([(policy.version(), self.tally)].into()))]);
        findings.extend(self.error_in_new_namespace.map(|why| ("new".into(), Err(why.into()))));
        let ready =
            self.reported.map(|reason| Verdict::no(reason, "").any().condition(&[], 0, at(0)));
        let previous = SpreadPolicyStatus {
            observed_generation: Some(0),
            conditions: Vec::from_iter(ready),
            ..Default::default()
        };
        step(Observed {
            policy,
            previous: Some(&previous),
            namespaces: &[&namespace("ns"), &namespace("new")]
                [..=usize::from(self.has_new_namespace)],
            findings: &findings,
            spread: &|_| self.spread.clone(),
            outage: self.has_outage.then(|| Verdict::no(Unreached::WebhookUnreachable, "down")),
            serves_rebalancers: !self.lacks_rebalancers,
        })
    }
}

/// The status of the only policy, given a workload or else a namespace that is yet to be judged.
fn status_of(fleet: &Fleet, workload: Option<&Candidate>, nodes: &[Node]) -> SpreadPolicyStatus {
    let policy = &fleet.shared()[0];
    let outcome = |workload: &Candidate| rule(fleet, workload.clone(), &[], nodes).0.remove(0);
    let ruling = workload.map(|workload| Ruling::new(policy, workload, outcome(workload)));
    let tally = Tally::new(policy, applied(ruling.as_slice(), &WriteFailures::default()));
    let cluster = Cluster { tally, has_new_namespace: workload.is_none(), ..Cluster::default() };
    cluster.report(policy).unwrap().status
}

#[test]
fn a_skip_for_nodes_lasts_until_the_template_or_the_workloads_rules_change() {
    let (all, first) = (nodes(&[]), fixed(json!({}), &SpreadPolicyStatus::default()));
    let (emptied, app) = (&all[1..2], |pod| web(json!({}), pod));
    let (gpu, large) =
        (app(json!({"nodeSelector": {"gpu": "yes"}})), app(asking(json!({"cpu": 5.5}))));
    for workload in [&gpu, &large] {
        let status = status_of(&first, Some(workload), &all);
        assert_eq!((status.skipped, status.skipped_for_nodes.len()), (1, 1));
        let restarted = fixed(json!({}), &status);
        assert_eq!(status_of(&restarted, Some(workload), emptied), status);
        assert_eq!(status_of(&restarted, None, &[]).skipped_for_nodes, status.skipped_for_nodes);
        assert!(status_of(&restarted, Some(&plain()), &all).skipped_for_nodes.is_empty());

        let skips =
            |changes| skip(&fixed(changes, &status), workload.clone(), &[], emptied) != "covered";
        assert!(skips(json!({"paused": true, "priority": 1})));
        assert!(!skips(json!({"template": {"subsets": [pool("od")]}})));
    }
    let remembering = fixed(json!({}), &status_of(&first, Some(&large), &all));
    let skips = |pod| skip(&remembering, app(pod), &[], emptied) != "covered";
    assert!(skips(asking(json!({"cpu": 7}))), "it grew");
    assert!(!skips(asking(json!({"cpu": 5}))), "it shrank");
    assert!(!skips(merged(asking(json!({"cpu": 5.5})), &json!({"nodeSelector": {"os": "linux"}}))));

    let audit = fixed(json!({"mode": "Audit"}), &SpreadPolicyStatus::default());
    let audited = status_of(&audit, Some(&gpu), &all);
    assert_eq!((audited.skipped, audited.skipped_for_nodes.len()), (1, 0));
}

#[test]
fn the_status_stays_small_and_is_ready_only_once_every_spread_is() {
    let fleet = fleet(&[("p", json!({}))]);
    let policy = &fleet.shared()[0];
    let named = |i| Candidate {
        target: Target { kind: Kind::Deployment, name: format!("w{i}") },
        ..plain()
    };
    let workloads = Vec::from_iter((0..1000).map(named));
    let skipped = Outcome::Skipped(Verdict::no(SkipReason::InvalidPatch, "é".repeat(999)), None);
    let mut rulings = Vec::from_iter(
        workloads.iter().map(|workload| Ruling::new(policy, workload, skipped.clone())),
    );
    rulings[0].outcome = Outcome::Covered;
    let summary = |failures: &WriteFailures, has_new_namespace, status: Option<Value>| {
        let tally = Tally::new(policy, applied(&rulings, failures));
        let manifest = policy.manifest("ns", &workloads[0].target, None);
        let spread = status.map(|status| stored(&merged(manifest, &json!({"status": status}))));
        let cluster = Cluster { tally, has_new_namespace, spread, ..Cluster::default() };
        let Report { status, ready, .. } = cluster.report(policy).unwrap();
        assert!(json!(status).to_string().len() < 6000);
        assert_eq!((status.workloads, status.skipped), (1000, 999));
        ready.reason
    };
    let counted = json!({"observedGeneration": 0});
    let unready = json!({"type": "Ready", "status": "False", "reason": "PodsRefused", "message": "",
        "observedGeneration": 0, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let mut failures = WriteFailures::default();
    assert_eq!(summary(&failures, false, None), Progressing);
    assert_eq!(summary(&failures, false, Some(json!({}))), Progressing);
    assert_eq!(summary(&failures, true, Some(counted.clone())), Progressing);
    assert_eq!(summary(&failures, false, Some(counted)), Enforcing);
    assert_eq!(summary(&failures, false, Some(json!({"conditions": [unready]}))), Enforcing);
    failures.note_refused(&Change::Create(policy.clone(), &workloads[0].target), "quota".into());
    assert_eq!(summary(&failures, false, None), SpreadsNotWritten);
}

#[test]
fn a_rebalancer_that_fails_leaves_its_policy_ready_and_says_so_and_one_that_the_workload_forbids_is_listed()
 {
    let fleet = fleet(&[("p", json!({"rebalance": {}}))]);
    let (policy, workload) = (&fleet.shared()[0], &plain());
    let generated = policy.manifest("ns", &workload.target, None);
    let spread = stored(&merged(generated.clone(), &json!({"status": {"observedGeneration": 0}})));
    let rulings = [Ruling::new(policy, workload, Outcome::Covered)];
    let ours = generated["metadata"].clone();
    let teams = disown(generated)["metadata"].take();
    let labels = Labels::new();
    let site = bare_site(&labels);
    for (metadata, status, reason, expected) in [
        (&ours, "True", "Moving", (true, 0)),
        (&ours, "False", "SpreadNotFound", (true, 0)),
        (&ours, "False", "SurgeForbidden", (true, 1)),
        (&ours, "False", "Stalled", (false, 1)),
        (&teams, "False", "Stalled", (true, 0)),
    ] {
        let ready = json!({"type": "Ready", "status": status, "reason": reason, "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let rebalancers = &[json!({"metadata": metadata, "status": {"conditions": [ready]}})];
        let SiteReport { mut tallies, needs_recheck } = site.report(
            &fleet,
            Applied { rebalancers, ..applied(&rulings, &WriteFailures::default()) },
        );
        let tally = tallies.remove(&policy.version()).unwrap();
        let cluster = Cluster { tally, spread: Some(spread.clone()), ..Cluster::default() };
        let Report { status, ready, workloads } = cluster.report(policy).unwrap();
        assert_eq!((workloads.holds, status.problems.len()), expected, "{reason} of {metadata}");
        assert!(ready.reason == Enforcing && ready.message.ends_with(&workloads.message));
        assert!(!needs_recheck);
    }
}

#[test]
fn mistakes_are_listed_before_skips_and_leave_the_policy_ready() {
    let (fleet, labels) =
        (allowing(json!({})), Labels::from([(marks::POLICY.into(), "off".into())]));
    let mut workloads = vec![web(json!({}), json!({"nodeSelector": {"pool": "gpu"}})); 20];
    let [max, min] = [marks::MAX_REPLICAS_PREFIX, marks::MIN_REPLICAS_PREFIX];
    workloads.push(annotated(json!({format!("{max}od"): "50%", format!("{min}od"): "two"})));
    let (site, policy) = (bare_site(&labels), &fleet.shared()[0]);
    let rulings = site.plan(&fleet, &workloads).rulings;
    let mut tallies = site.report(&fleet, applied(&rulings, &WriteFailures::default())).tallies;
    let generated = rulings[20].policy.manifest("ns", &plain().target, None);
    let spread = Some(stored(&merged(generated, &json!({"status": {"observedGeneration": 0}}))));
    let tally = tallies.remove(&policy.version()).unwrap();
    let Report { status, ready, .. } =
        Cluster { tally, spread, ..Cluster::default() }.report(policy).unwrap();
    let first = Vec::from_iter(status.problems[..3].iter().map(|one| (&*one.kind, &*one.reason)));
    let expected = [
        ("Namespace", "InvalidPolicyLabel"),
        ("Deployment", "InvalidOverride"),
        ("Deployment", "SubsetCannotFit"),
    ];
    assert_eq!((first, ready.reason, status.covered), (expected.to_vec(), Enforcing, 1));
}

#[test]
fn a_policy_that_selects_nothing_is_ready_and_names_the_selector() {
    let elsewhere = json!({"namespaceSelector": {"matchLabels": {"a": "b"}}});
    for (spec, cause) in
        [(elsewhere, "matches no namespace"), (json!({}), "spec.workloads matches nothing")]
    {
        let ready = Cluster::default().report(&fleet(&[("p", spec)]).shared()[0]).unwrap().ready;
        assert!(ready.holds && ready.message.contains(cause), "{ready:?}");
    }
}

#[test]
fn new_namespaces_hide_neither_an_outage_nor_its_end_and_do_not_unsettle_a_policy() {
    let fleet = fleet(&[("p", json!({}))]);
    let reason = |reported, has_outage, error_in_new_namespace| {
        let cluster = Cluster {
            has_new_namespace: true,
            reported,
            has_outage,
            error_in_new_namespace,
            ..Cluster::default()
        };
        Some(cluster.report(fleet.all().next().unwrap())?.ready.reason)
    };
    assert_eq!(reason(Some(Enforcing), false, None), None);
    assert_eq!(reason(None, false, None), Some(Progressing));
    assert_eq!(reason(Some(WebhookUnreachable), false, None), Some(Progressing));
    assert_eq!(reason(Some(Enforcing), false, Some("forbidden")), Some(ReconcileFailed));
    assert_eq!(reason(Some(Enforcing), true, Some("forbidden")), Some(WebhookUnreachable));
}

#[test]
fn an_audit_ignores_an_outage_and_rebalancing_needs_rebalancers_to_be_served() {
    let reason = |spec, cluster: Cluster| {
        cluster.report(fleet(&[("p", spec)]).all().next().unwrap()).unwrap().ready.reason
    };
    let without = || Cluster { lacks_rebalancers: true, ..Cluster::default() };
    assert_eq!(
        reason(json!({"mode": "Audit"}), Cluster { has_outage: true, ..without() }),
        Auditing
    );
    assert_eq!(reason(json!({"rebalance": {}}), without()), RebalancerDisabled);
    assert_eq!(
        reason(json!({"rebalance": {}}), Cluster { has_new_namespace: true, ..without() }),
        Progressing
    );
}

#[test]
fn a_namespace_has_work_while_it_is_selected_or_may_have_something_generated() {
    let (policy, namespace) = (StoredPolicy::from(manifest("p", json!({}))), namespace("ns"));
    let fleet = Fleet::new([&policy]);
    assert!(has_work([&policy].into_iter(), Some(&namespace), None, &[]));
    let without_policy = |finding: Finding, spreads: &[_]| {
        has_work([].into_iter(), Some(&namespace), Some(&finding), spreads)
    };
    assert!(!without_policy(Ok(Tallies::new()), &[]));
    assert!(without_policy(Ok(Tallies::new()), &[stored(&generated(&fleet, None))]));
    assert!(without_policy(
        Ok([(fleet.all().next().unwrap().version(), Tally::default())].into()),
        &[]
    ));
}

#[test]
fn a_spread_that_was_stored_altered_waits_for_a_change() {
    let (running, paused) = (fleet(&[("p", json!({}))]), fleet(&[("p", json!({"paused": true}))]));
    let (policy, target) = (&paused.shared()[0], &plain().target);
    let (spread, mut failures) = (stored(&generated(&running, None)), WriteFailures::default());
    let pause = [Change::Update(policy.clone(), target, &spread)];
    assert_eq!(failures.begin(&pause).len(), 1);
    failures.note_stored(&pause[0], &stored(&generated(&paused, None)));
    assert_eq!(failures.of(&spread.id.name), None);

    failures.note_stored(&pause[0], &spread);
    for _ in 0..2 {
        assert!(failures.begin(&pause).is_empty());
        assert_eq!(failures.of(&spread.id.name).unwrap().reason, WriteReason::SpecAltered);
    }
    let edited =
        stored(&merged(generated(&running, None), &json!({"metadata": {"generation": 2}})));
    assert_eq!(failures.begin(&[Change::Update(policy.clone(), target, &edited)]).len(), 1);
    assert_eq!(failures.of(&spread.id.name), None);
}
