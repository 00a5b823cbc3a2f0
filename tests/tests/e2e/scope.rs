//! Which namespaces the API server calls the webhook for.

use serde_json::{Value, json};
use spread_core::{
    api::marks,
    scope::{CONDITION, Entry, Scope},
};
use spread_tests::{
    Namespace, Sandbox, docs, eventually, eventually_eq,
    manifests::{named_spread, spread, with, workload},
    sandbox::{Cluster, Options, Product, helm},
};

use crate::{SANDBOX, exclusive::exclusive};

const GROUP: &str = "/apis/admissionregistration.k8s.io/v1";
const MUTATING: &str = "mutatingwebhookconfigurations/00-workload-spread-webhook";
const VALIDATING: &str = "validatingwebhookconfigurations/workload-spread-webhook";

/// Whether creates and deletions in the namespace are sent to us, by the configurations.
fn covers(ns: &Namespace<'_>) -> [bool; 2] {
    [(Entry::Create, MUTATING), (Entry::Delete, VALIDATING)].map(|(entry, name)| {
        let configuration = ns.api.get(&format!("{GROUP}/{name}")).unwrap();
        let scope = entry.condition(&configuration, CONDITION).and_then(Scope::parse);
        scope.is_none_or(|scope| scope.covers(&ns.name))
    })
}

fn bare_pod() -> Value {
    let template = workload("Job", 1)["spec"]["template"].take();
    with(template, json!({"kind": "Pod", "metadata": {"generateName": "bare-"}}))
}

/// How often the API server calls us for two creates, a deletion and an eviction.
fn calls(ns: &Namespace<'_>) -> f64 {
    let count =
        || ns.api.metric("apiserver_admission_webhook_request_total", &[".pod.workloadspread.io"]);
    let before = count();
    let [first, second] = [(); 2].map(|()| ns.create(&bare_pod())["metadata"]["name"].take());
    ns.delete("Pod", first.as_str().unwrap());
    ns.evict(second.as_str().unwrap()).unwrap();
    count() - before
}

#[test]
#[ignore = "slow: waits for two sweeps, 47 s apart"]
fn a_namespace_is_covered_from_its_first_spread_on_and_until_after_its_last() {
    let sandbox = Sandbox::start(Options::default().set("strict=false"));
    let (left, outsider) = (Namespace::new(&sandbox), Namespace::new(&sandbox));
    left.create(&spread("Deployment", "1 -"));
    left.delete("WorkloadSpread", "web");
    eventually_eq("the calls", 0.0, || calls(&outsider));
    let dry_run = format!("{}?dryRun=All", outsider.path("WorkloadSpread", ""));
    sandbox.api.create(&dry_run, &spread("Deployment", "1 -")).unwrap();
    assert_eq!(covers(&outsider), [false; 2]);

    // A Job's controller is the quickest to make its pods.
    let namespaces: Vec<_> = (0..12).map(|_| Namespace::new(&sandbox)).collect();
    for some in namespaces.chunks(4) {
        std::thread::scope(|scope| {
            for ns in some {
                scope.spawn(|| {
                    [spread("Job", "1 2"), workload("Job", 3)].map(|one| ns.create(&one))
                });
            }
        });
    }
    for ns in &namespaces {
        ns.expect_shape("1/2");
        assert!(ns.list("Pod").iter().all(|pod| pod["spec"]["affinity"].is_object()));
    }
    eventually_eq("the namespace that was left", [false; 2], || covers(&left));
    assert!(namespaces.iter().all(|ns| covers(ns) == [true; 2]));
}

fn survives_helm(major: u8) {
    let mut cluster = Cluster::start(true);
    cluster.helm = helm(major);
    let sandbox = Sandbox::on(cluster, Vec::new());
    let (ns, outsider) =
        (Namespace::spreading(&sandbox, "Deployment", "1 -", 2, "1/1"), Namespace::new(&sandbox));
    let upgrade =
        |value| Product::helm(&sandbox, "upgrade", &[&Product::chart(), "--reuse-values", value]);
    eventually_eq("the scope", [false; 2], || covers(&outsider));

    let shown = sandbox.shell(&docs::block("docs/operations.md", "matchConditions")).unwrap();
    assert!(shown.contains(&ns.name) && !shown.contains(&outsider.name), "{shown}");

    let drift = "helm get manifest workload-spread -n workload-spread | kubectl diff --server-side --field-manager helm -f -";
    upgrade("--set=webhook.timeoutSeconds=9");
    assert_eq!((covers(&ns), covers(&outsider)), ([true; 2], [false; 2]));
    if major == 4 {
        let differences = sandbox.shell(&format!("{drift} || [ $? = 1 ]")).unwrap();
        assert!(!differences.contains(CONDITION), "{differences}");
    }

    upgrade("--set=webhook.scope=All");
    sandbox.product.start_webhooks(&sandbox);
    eventually_eq("the calls", 3.0, || calls(&outsider));
    Product::helm(&sandbox, "rollback", &[]);
    sandbox.product.start_webhooks(&sandbox);
    eventually_eq("the calls", 0.0, || calls(&outsider));
    ns.scale("Deployment", 3);
    ns.expect_shape("1/2");
}

#[test]
#[ignore = "slow: the second Helm"]
fn the_scope_survives_an_upgrade_and_follows_the_value_on_helm_3() {
    survives_helm(3);
}

#[test]
#[ignore = "slow: an install, two upgrades and a rollback"]
fn the_scope_survives_an_upgrade_and_follows_the_value_on_helm_4() {
    survives_helm(4);
}

#[test]
fn a_webhook_that_may_not_widen_its_scope_refuses_the_spread_and_a_gap_is_not_ready() {
    let sandbox = exclusive();
    sandbox.set_flag("--max-hold=1");
    let (ns, outsider) =
        (Namespace::spreading(&sandbox, "Deployment", "1 -", 1, "1/0"), Namespace::new(&sandbox));
    eventually_eq("the scope", [false; 2], || covers(&outsider));
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/workload-spread-webhook";
    let rules = sandbox.api.get(role).unwrap()["rules"].take();
    let fewer: Value = serde_json::from_str(&rules.to_string().replace(",\"patch\"", "")).unwrap();
    sandbox.api.patch(role, &json!({"rules": fewer})).unwrap();
    let can_patch = format!(
        "kubectl auth can-i patch {MUTATING} --as system:serviceaccount:workload-spread:workload-spread-webhook"
    );
    eventually_eq("the right", false, || sandbox.shell(&can_patch).is_ok());
    let refusal = outsider.try_create(&spread("Deployment", "1 -")).unwrap_err().message;
    assert!(
        refusal.contains("is forbidden") && refusal.contains("webhook.scope to All"),
        "{refusal}"
    );

    let mutating = format!("{GROUP}/{MUTATING}");
    let emptied =
        Entry::Create.patch(&sandbox.api.get(&mutating).unwrap(), Some(&Scope::default()));
    sandbox.api.patch(&mutating, &emptied.unwrap()).unwrap();
    ns.expect_condition("WorkloadSpread", "Ready", "NamespaceSkipped", "the webhook has not added");
    ns.scale("Deployment", 2);
    ns.await_ready("web", 2);

    sandbox.api.patch(role, &json!({"rules": rules})).unwrap();
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
    eventually("the spread", || {
        outsider.try_create(&spread("Deployment", "1 -")).map_err(|why| why.message)
    });
}

#[test]
fn held_pods_are_retried_when_a_deleted_configuration_is_restored() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "1 -", 1, "1/0");
    let mutating = format!("{GROUP}/{MUTATING}");
    let saved =
        with(sandbox.api.get(&mutating).unwrap(), json!({"metadata": {"resourceVersion": null}}));
    sandbox.api.delete(&mutating).unwrap();
    ns.expect_condition("WorkloadSpread", "Ready", "WebhookUnreachable", "");
    ns.scale("Deployment", 3);
    let nudges = || sandbox.product.controllers()[0].metric("controller_writes_total", &["nudge"]);
    eventually_eq("the nudges of the outage", 3.0, nudges);
    crate::awaiting::back_off(&ns, "Deployment");
    sandbox.api.create(&format!("{GROUP}/mutatingwebhookconfigurations"), &saved).unwrap();
    ns.expect_shape("1/2");
}

#[test]
fn a_pod_that_is_not_ours_is_labelled_only_beside_many_spreads() {
    let ns = Namespace::new(&SANDBOX);
    let is_checked = || {
        let pods = [ns.create(&bare_pod()), crate::stress::try_pod_of(&ns, "unrelated").unwrap()];
        pods.map(|pod| pod["metadata"]["labels"][marks::CHECKED].is_string())
    };
    let add = |i| drop(ns.create(&named_spread(&format!("app-{i}"), "Deployment", "-")));
    (0..8).for_each(add);
    assert_eq!(is_checked(), [false; 2]);
    add(8);
    eventually_eq("the labels", [true; 2], is_checked);
}
