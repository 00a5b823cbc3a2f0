//! A workload's overrides, the edits that point to them, and the mistakes that get a notice.

use super::{NoticeReason::*, *};

const MAX: &str = "max-replicas.workloadspread.io/od";
const MIN: &str = "min-replicas.workloadspread.io/od";

/// A policy with a floor of 2 and 30% on `od`, which a workload may override.
pub(super) fn allowing(changes: Value) -> Fleet {
    let od = merged(pool("od"), &json!({"minReplicas": 2, "maxReplicas": "30%"}));
    let kinds = json!({"kinds": ["Deployment", "CronJob", "Rollout"]});
    let spec = json!({"overridable": ["od"], "workloads": kinds, "template": {"subsets": [od, pool("spot")]}});
    fleet(&[("p", merged(spec, &changes))])
}

fn workload(kind: Kind, changes: Value) -> Candidate {
    let spec = match kind {
        Kind::CronJob => json!({"jobTemplate": {"spec": plain().manifest["spec"]}}),
        _ => plain().manifest["spec"].clone(),
    };
    let object = json!({"metadata": {"name": "web"}, "spec": spec});
    Candidate::new(&kind, merged(object, &changes)).unwrap()
}

pub(super) fn annotated(annotations: Value) -> Candidate {
    workload(Kind::Deployment, json!({"metadata": {"annotations": annotations}}))
}

fn spread_for(fleet: &Fleet, workload: &Candidate) -> Value {
    assert_eq!(rule(fleet, workload.clone(), &[], &[]).1, "create p");
    ruling(fleet, workload).0.manifest("ns", &workload.target, None)
}

/// The policy as it applies to the workload, and the notices.
fn ruling(fleet: &Fleet, workload: &Candidate) -> (Arc<FleetPolicy>, Vec<Notice>) {
    let labels = Labels::new();
    let ruling = bare_site(&labels).plan(fleet, std::slice::from_ref(workload)).rulings.remove(0);
    (ruling.policy, ruling.notices)
}

#[track_caller]
fn assert_notice(fleet: &Fleet, workload: &Candidate, reason: NoticeReason, text: &str) {
    let notices = ruling(fleet, workload).1;
    let is_it = matches!(&notices[..], [one] if one.reason == reason && one.message.contains(text));
    assert!(is_it, "{notices:?}");
}

#[test]
fn an_override_changes_only_its_limits_and_the_spread_follows_each_change() {
    let (fleet, half) = (allowing(json!({})), annotated(json!({MAX: " 50% ", MIN: "1"})));
    let (usual, own) = (spread_for(&fleet, &plain()), spread_for(&fleet, &half));
    let mut expected = usual.clone();
    expected["spec"]["subsets"][0]["maxReplicas"] = json!("50%");
    expected["spec"]["subsets"][0]["minReplicas"] = json!(1);
    assert_eq!(own, expected);
    assert_eq!(rule(&fleet, half.clone(), &[&own], &[]).1, "");
    assert_eq!(rule(&fleet, half, &[&usual], &[]).1, "update p");
    assert_eq!(rule(&fleet, plain(), &[&own], &[]).1, "update p");
}

#[test]
fn a_wrong_override_is_ignored_with_its_cause_and_the_others_hold() {
    let fleet = allowing(json!({}));
    let on_pods = json!({"spec": {"template": {"metadata": {"annotations": {MAX: "50%"}}}}});
    for (workload, cause) in [
        (annotated(json!({MAX: "half"})), "\"half\" must be a count, or a whole percentage"),
        (annotated(json!({MAX: "101%"})), "from \"0%\" to \"100%\""),
        (annotated(json!({MAX: "-1"})), "must be a count"),
        (annotated(json!({MAX: "99999999999"})), "must be a count"),
        (annotated(json!({MIN: "50%"})), "for a share of the pods, set max-replicas."),
        (annotated(json!({MIN: "3", MAX: "2"})), "are ignored: the minimum of 3 is above"),
        (
            annotated(json!({MAX.replace("/od", "/spot"): "1"})),
            "does not list spot in spec.overridable; it allows od",
        ),
        (annotated(json!({MAX.replace("/od", "/do"): "1"})), "has no subset do; it allows od"),
        (annotated(json!({"workloadspread.io/maxReplicas": "1"})), "write max-replicas."),
        (
            workload(Kind::Deployment, on_pods.clone()),
            "in the pod template's annotations; put it in the Deployment's own",
        ),
        (web(json!({MIN: "3"}), json!({})), "ignored in its labels"),
    ] {
        assert_notice(&fleet, &workload, InvalidOverride, cause);
        assert_eq!(spread_for(&fleet, &workload), spread_for(&fleet, &plain()));
    }
    let (closed, half) = (allowing(json!({"overridable": null})), annotated(json!({MAX: "50%"})));
    assert_notice(&closed, &half, InvalidOverride, "it allows no override");
    assert_eq!(
        spread_for(&fleet, &annotated(json!({MAX: "50%", MIN: "x"}))),
        spread_for(&fleet, &half)
    );
    let on_both = merged(on_pods, &json!({"metadata": {"annotations": {MAX: "50%"}}}));
    assert_eq!(ruling(&fleet, &workload(Kind::Deployment, on_both)).1, []);
}

#[test]
fn the_mark_against_interruption_is_reported_unless_the_pods_get_it() {
    let (fleet, mark) = (allowing(json!({})), json!({crate::api::marks::INTERRUPTIBLE: "false"}));
    let on_pods = |sort: &str| json!({"spec": {"template": {"metadata": {sort: mark}}}});
    assert_notice(&fleet, &annotated(mark.clone()), MisplacedMark, "ignored in its annotations");
    let labelled = workload(Kind::Deployment, on_pods("labels"));
    assert_notice(&fleet, &labelled, MisplacedMark, "ignored in the pod template's labels");
    assert!(ruling(&fleet, &workload(Kind::Deployment, on_pods("annotations"))).1.is_empty());
}

#[test]
fn an_override_that_would_get_the_workload_skipped_is_ignored() {
    let unused = merged(pool("od"), &json!({"maxReplicas": 0}));
    let fleet = allowing(json!({"template": {"subsets": [unused, pool("spot")]}}));
    let pod = json!({"template": {"spec": {"nodeSelector": {"pool": "spot"}}}});
    let pinned =
        workload(Kind::Deployment, json!({"metadata": {"annotations": {MAX: "2"}}, "spec": pod}));
    assert_notice(&fleet, &pinned, InvalidOverride, "No pod can run in subset od");
    assert_eq!(spread_for(&fleet, &pinned), spread_for(&fleet, &plain()));
}

#[test]
fn only_a_change_that_a_ruling_reads_changes_the_outline() {
    let fingerprint = |annotations: Value| {
        let object = json!({"metadata": {"name": "web", "annotations": annotations}, "spec": {}});
        serde_json::from_str::<Outline>(&object.to_string()).unwrap().fingerprint
    };
    assert_eq!(fingerprint(Value::Null), fingerprint(json!({"other": "1"})));
    assert_ne!(fingerprint(json!({MAX: "1"})), fingerprint(json!({MAX: "2"})));
    assert_ne!(
        fingerprint(json!({"rollout.argoproj.io/workload-generation": "2"})),
        fingerprint(json!({}))
    );
}

#[test]
fn an_edit_is_refused_only_if_the_policy_would_undo_it() {
    let (fleet, half) = (allowing(json!({})), annotated(json!({MAX: "50%"})));
    let (usual, own) = (spread_for(&fleet, &plain()), spread_for(&fleet, &half));
    let refusal = |before: &Value, after: &Value, workload: &Candidate| {
        Edit::new(before, after)?.refusal(&fleet, workload)
    };
    let why = refusal(&usual, &own, &plain()).unwrap();
    assert!(
        why.contains("annotate Deployment web with max-replicas.workloadspread.io/SUBSET"),
        "{why}"
    );
    assert_eq!((refusal(&usual, &own, &half), refusal(&own, &usual, &half)), (None, None));

    let mut switched =
        merged(usual.clone(), &json!({"spec": {"paused": true, "closedSubsets": ["od"]}}));
    switched["spec"]["subsets"][1]["closed"] = json!(true);
    assert!(Edit::new(&usual, &switched).is_none());
    let applied = json!({"kubectl.kubernetes.io/last-applied-configuration": "{}"});
    for taken in [
        json!({"labels": null}),
        json!({"labels": {marks::POLICY: "none"}}),
        json!({"annotations": applied}),
    ] {
        assert!(Edit::new(&usual, &merged(own.clone(), &json!({"metadata": taken}))).is_none());
    }
    let orphan =
        |spread: &Value| merged(spread.clone(), &json!({"metadata": {"ownerReferences": null}}));
    assert!(Edit::new(&orphan(&usual), &orphan(&own)).is_none());
}

#[test]
fn the_names_that_a_policy_lists_must_be_those_of_subsets() {
    let check = |spec| kinds::check(&manifest("p", spec), None);
    let errors = check(json!({"overridable": ["od", "sopt"]})).errors.to_string();
    assert_eq!(errors, "spec.overridable: no subset is named \"sopt\"; there are: od, spot");
    let spaced = check(json!({"overridable": ["a b"], "template": {"subsets": [{"name": "a b"}]}}));
    assert!(spaced.errors.to_string().contains("cannot be part of an annotation's key"));
    let found = check(json!({"closedSubsets": ["od", "sopt"]}));
    let expected = "spec.closedSubsets: closes nothing, since no subset is named \"sopt\"; there are: od, spot";
    assert_eq!((found.errors.is_empty(), found.warnings.to_string()), (true, expected.into()));
}

#[test]
fn a_value_of_the_policy_label_that_means_nothing_gets_a_notice() {
    let (fleet, off) = (allowing(json!({})), json!({marks::POLICY: "off"}));
    assert_notice(&fleet, &web(off.clone(), json!({})), InvalidPolicyLabel, "\"off\" is ignored");
    assert_notice(
        &fleet,
        &annotated(json!({marks::POLICY: "none"})),
        InvalidPolicyLabel,
        "own metadata.labels",
    );
    let selecting = allowing(json!({"workloads": {"selector": {"matchLabels": off}}}));
    assert_eq!(ruling(&selecting, &web(off, json!({}))).1, []);

    let of_namespace = |value: &str| {
        let labels = Labels::from([(marks::POLICY.into(), value.into())]);
        bare_site(&labels).notice(fleet.all().next().unwrap()).map(|notice| notice.reason)
    };
    assert_eq!((of_namespace("false"), of_namespace("None")), (Some(InvalidPolicyLabel), None));
}

#[test]
fn a_cron_job_whose_runs_never_reach_spot_gets_a_notice_with_a_fix_that_works() {
    let spot = merged(pool("spot"), &json!({"interruptible": true}));
    let share = merged(pool("od"), &json!({"maxReplicas": "30%"}));
    let (floored, marked) =
        (allowing(json!({})), allowing(json!({"template": {"subsets": [share, spot]}})));
    let job =
        |spec: Value| workload(Kind::CronJob, json!({"spec": {"jobTemplate": {"spec": spec}}}));
    let fix = format!("none reaches spot. To change that, annotate the CronJob with {MAX}: \"0\"");
    for fleet in [&floored, &marked] {
        assert_notice(fleet, &job(json!({})), SubsetNeverReached, &fix);
        assert_notice(
            fleet,
            &job(json!({"parallelism": 9, "completions": 1})),
            SubsetNeverReached,
            &fix,
        );
        assert_eq!(ruling(fleet, &job(json!({"parallelism": 3}))).1, []);
        for (value, shape) in [("0", [0, 1]), ("100%", [1, 0])] {
            let chosen =
                workload(Kind::CronJob, json!({"metadata": {"annotations": {MAX: value}}}));
            let (policy, notices) = ruling(fleet, &chosen);
            assert_eq!((policy.template.sequence.shape(1), notices), (shape.to_vec(), vec![]));
        }
    }
    let slow = json!({"template": {"spec": {"terminationGracePeriodSeconds": 600}}});
    assert_eq!(ruling(&marked, &job(slow)).1, []);
}

#[test]
fn a_mistake_is_announced_once_and_again_if_it_returns() {
    let (enforced, audited) = (allowing(json!({})), allowing(json!({"mode": "Audit"})));
    let (mut announced, labels) = (Announced::default(), Labels::new());
    let mut events = |fleet: &Fleet, value: &str| {
        let workloads = [annotated(json!({MAX: value}))];
        announced.news(&bare_site(&labels).plan(fleet, &workloads)).len()
    };
    assert_eq!(events(&audited, "x"), 0);
    assert_eq!(["x", "x", "y", "1", "y"].map(|value| events(&enforced, value)), [1, 0, 1, 0, 1]);
}

#[test]
fn a_rollout_is_judged_by_the_template_that_it_refers_to() {
    let fleet = allowing(json!({}));
    let source = json!({"workloadRef": {"kind": "Deployment", "name": "app"}, "template": null});
    let rollout = workload(Kind::Rollout, json!({"spec": source}));
    let (resource, name) = rollout.template_source().unwrap();
    assert_eq!((&*resource.plural, &*name), ("deployments", "app"));
    let resolved = |source: &Value| {
        let mut rollout = rollout.clone();
        rollout.take_template(source);
        rollout
    };
    let pinned = web(json!({}), json!({"nodeSelector": {"pool": "gpu"}})).manifest;
    for (workload, expected) in [
        (rollout.clone(), "TemplateNotFound: Its pod template is in Deployment \"app\""),
        (resolved(&pinned), "SubsetCannotFit"),
        (resolved(&plain().manifest), "covered"),
        (resolved(&plain().manifest["spec"]), "covered"),
    ] {
        let outcome = skip(&fleet, workload, &[], &[]);
        assert!(outcome.starts_with(expected), "{outcome}");
    }
    let spread = spread_for(&fleet, &resolved(&plain().manifest));
    assert_eq!(spread["spec"]["targetRef"]["apiVersion"], "argoproj.io/v1alpha1");
    let misled =
        resolved(&merged(plain().manifest, &json!({"metadata": {"annotations": {MAX: "1"}}})));
    assert_notice(&fleet, &misled, InvalidOverride, "put it in the Rollout's own");
}
