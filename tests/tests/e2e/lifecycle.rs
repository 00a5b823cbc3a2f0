//! Helm's life cycle.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{spread, with, workload},
    sandbox::{Options, Product, output},
};

use crate::exclusive::exclusive;

pub const CRD: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/workloadspreads.apps.kruise.io";
const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/00-workload-spread-webhook";
pub const VALIDATING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/workload-spread-webhook";

#[test]
#[ignore = "slow: an install, an upgrade, a rollback and an uninstall"]
fn a_release_is_upgraded_rolled_back_and_uninstalled() {
    let sandbox = Sandbox::start(
        Options::default()
            .set("networkPolicy.enabled=true,monitoring.dashboard=true")
            .set("skipNamespaces.names={legacy}"),
    );
    let api = &sandbox.api;
    output(sandbox.tool("helm").args(["lint", "--strict", &Product::chart()])).unwrap();
    let ns = Namespace::spreading(&sandbox, "Deployment", "2 -", 3, "2/1");

    api.create("/api/v1/namespaces", &json!({"metadata": {"name": "legacy"}})).unwrap();
    let skipped = Namespace::existing(&sandbox, "legacy");
    skipped.create(&spread("Deployment", "1 -"));
    skipped.create(&workload("Deployment", 1));
    skipped.expect_condition("WorkloadSpread", "Ready", "NamespaceSkipped", "legacy");

    let restricted =
        Namespace::labelled(api, json!({"pod-security.kubernetes.io/enforce": "restricted"}));
    let dry_run = |spec: Value| {
        let pod = with(
            json!({"metadata": {"name": "p"}, "spec": spec}),
            json!({"spec": {"serviceAccountName": null, "serviceAccount": null}}),
        );
        api.create(&format!("{}?dryRun=All", restricted.path("Pod", "")), &pod)
    };
    let refusal =
        dry_run(workload("Deployment", 1)["spec"]["template"]["spec"].take()).unwrap_err();
    assert!(refusal.message.contains("violates PodSecurity"), "{refusal:?}");
    for mut deployment in api.list("/apis/apps/v1/namespaces/workload-spread/deployments") {
        dry_run(deployment["spec"]["template"]["spec"].take()).unwrap();
    }

    let trust = || {
        let secret =
            api.get("/api/v1/namespaces/workload-spread/secrets/workload-spread-webhook").unwrap();
        (
            secret["data"].clone(),
            api.get(VALIDATING).unwrap()["webhooks"][1]["clientConfig"]["caBundle"].take(),
        )
    };
    let policies =
        || api.list("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies").len();
    let before = trust();
    api.patch(CRD, &json!({"spec": {"names": {"shortNames": null}}})).unwrap();
    Product::helm(
        &sandbox,
        "upgrade",
        &[&Product::chart(), "--reuse-values", "--set=strict=false"],
    );
    // Only the policies that confine authors, creates and pauses are left.
    assert_eq!(
        (api.get(CRD).unwrap()["spec"]["names"]["shortNames"].take(), policies()),
        (json!(["ws"]), 3)
    );
    Product::helm(&sandbox, "rollback", &[]);
    assert!(trust() == before && policies() == 6, "the certificate outlives both");
    ns.scale("Deployment", 5);
    ns.expect_shape("2/3");

    let leases =
        || api.list("/apis/coordination.k8s.io/v1/namespaces/workload-spread/leases").len();
    assert_eq!(leases(), 1);
    Product::helm(&sandbox, "uninstall", &[]);
    eventually_eq("the Leases", 0, leases);
    sandbox.product.kill_webhooks();
    ns.scale("Deployment", 6);
    eventually_eq("the pods", 6, || ns.pods().len());
    assert_eq!(ns.get("WorkloadSpread", "web")["spec"], spread("Deployment", "2 -")["spec"]);
}

#[test]
#[ignore = "slow: waits for the check to time out on each fault"]
fn helm_test_passes_only_while_all_works_and_names_what_does_not() {
    let sandbox = exclusive();
    let (api, product) = (&sandbox.api, &sandbox.product);
    let expect_failure = |cause: &str| {
        eventually(cause, || match Product::check(&sandbox, 0) {
            Err(log) if log.contains(cause) => Ok(()),
            other => Err(format!("{other:?}")),
        })
    };
    assert!(Product::check(&sandbox, 60).unwrap().contains("spreads can be applied"));

    // Its name stays on the Lease.
    product.controllers()[0].process.kill();
    let log = Product::check(&sandbox, 3).unwrap_err();
    assert!(log.contains("Error: no controller renews the Lease"), "{log}");
    api.delete(VALIDATING).unwrap();
    expect_failure("has no ValidatingWebhookConfiguration of ours");
    product.kill_webhooks();
    expect_failure("failed calling webhook");
    api.delete(MUTATING).unwrap();
    expect_failure("has no MutatingWebhookConfiguration of ours");
}

#[test]
fn kubectl_takes_our_crds_in_a_list_and_a_null_for_an_enum() {
    let ns = Namespace::new(&crate::SANDBOX);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": spread_core::kinds::crds()});
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &list).unwrap();
    let applied = ns.kubectl(&["apply", "--dry-run=server", "-f", file.path().to_str().unwrap()]);
    assert_eq!(applied.unwrap().lines().count(), 5);

    let mut unset = spread("Deployment", "-");
    unset["spec"]["scheduleStrategy"] = json!({"type": null});
    assert_eq!(ns.create(&unset)["spec"]["scheduleStrategy"], json!({}));
}

#[test]
fn the_plugin_says_when_no_controller_keeps_the_status() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "1 -", 3, "1/2");
    ns.expect_counted("1/2");
    let is_behind = || ns.kubectl(&["spread", "status"]).unwrap().contains("check the controller");
    assert!(!is_behind());
    sandbox.product.stop_controller();
    ns.scale("Deployment", 1);
    ns.expect_shape("1/0");
    assert!(is_behind());
}

#[test]
fn a_crd_that_has_objects_is_deleted_only_once_it_is_annotated() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    let delete = || sandbox.api.delete(&format!("{CRD}?dryRun=All")).map_err(|why| why.message);
    ns.create(&spread("Deployment", "-"));
    let refusal = delete().unwrap_err();
    assert!(refusal.contains("would delete every WorkloadSpread"), "{refusal}");
    ns.kubectl(&["delete", "crd", "spreadpolicies.workloadspread.io", "--dry-run=server"]).unwrap();

    sandbox.product.kill_webhooks();
    assert!(delete().unwrap_err().contains("keep-objects.workloadspread.io"));
    sandbox.shell(refusal.split_once("run: ").unwrap().1).unwrap();
    delete().unwrap();
    let unmarked = json!({"metadata": {"annotations": {"workloadspread.io/allow-deletion": null}}});
    sandbox.api.patch(CRD, &unmarked).unwrap();
}
