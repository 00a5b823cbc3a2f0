//! Taking over from Kruise.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox, docs, eventually, eventually_eq,
    manifests::{named_spread, spread, with, workload},
    repository,
    sandbox::{Cluster, Options, helm, output},
};

use crate::lifecycle::{CRD, VALIDATING};

const KRUISES: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/kruise-validating-webhook-configuration";
const SPREADS: &str = "/apis/apps.kruise.io/v1alpha1/namespaces/default/workloadspreads";

/// What Kruise's manager does every few seconds: it keeps its webhooks in an annotation, and
/// restores them from there.
fn run_manager(cluster: &Cluster) {
    let Ok(mut own) = cluster.api.get(KRUISES) else { return };
    let saved = own["metadata"]["annotations"]["template"].as_str().unwrap_or_default();
    let saved: Vec<Value> = serde_json::from_str(saved).unwrap_or_default();
    let webhooks = own["webhooks"].as_array_mut().unwrap();
    for entry in saved {
        if !webhooks.iter().any(|present| present["name"] == entry["name"]) {
            webhooks.push(entry);
        }
    }
    let annotations = json!({"template": own["webhooks"].to_string()});
    let patch = json!({"metadata": {"annotations": annotations}, "webhooks": own["webhooks"]});
    cluster.api.patch(KRUISES, &patch).unwrap();
}

/// Runs the block of docs/guides/kruise.md that holds this text.
#[track_caller]
fn step(cluster: &Cluster, holding: &str) -> String {
    let script = docs::block("docs/guides/kruise.md", holding).replace("KRUISE_CHART", "./kruise");
    let printed = cluster.shell(&script).unwrap_or_else(|why| panic!("{script}{why}"));
    run_manager(cluster);
    printed
}

#[track_caller]
fn expect_kruise_refuses(cluster: &Cluster, expected: bool) {
    eventually_eq("Kruise refuses a spread", expected, || {
        let another = named_spread("another", "Deployment", "-");
        let answer = cluster.api.create(&format!("{SPREADS}?dryRun=All"), &another);
        answer.is_err_and(|refusal| refusal.message.contains("vworkloadspread.kb.io"))
    });
}

/// The steps for a Kruise that stays, for going back to it, and then for one that goes.
fn follow_the_docs(major: u8) {
    let mut cluster = Cluster::start(true);
    cluster.helm = helm(major);
    for (name, path) in [("kruise", "tests/fixtures/kruise"), ("charts", "charts")] {
        symlink(repository(path), cluster.processes.folder().join(name)).unwrap();
    }
    let take_over =
        || ["--take-ownership"].into_iter().chain((major > 3).then_some("--force-conflicts"));
    let grow = |sandbox: &Sandbox, size, shape| {
        let ns = Namespace::existing(sandbox, "default");
        ns.scale("Deployment", size);
        ns.expect_shape(shape);
    };
    cluster
        .shell("helm install kruise ./kruise && kubectl wait --for=condition=Established crd --all")
        .unwrap();
    run_manager(&cluster);
    let create =
        || cluster.api.create(SPREADS, &spread("Deployment", "2 -")).map_err(|why| why.message);
    let uid = eventually("the spread", create)["metadata"]["uid"].take();
    cluster
        .api
        .create("/apis/apps/v1/namespaces/default/deployments", &workload("Deployment", 0))
        .unwrap();
    let leave_kruise = |cluster: &Cluster| {
        step(cluster, "> spreads.yaml");
        step(cluster, "WorkloadSpread=false");
        expect_kruise_refuses(cluster, true);
        step(cluster, "vworkloadspread.kb.io");
        expect_kruise_refuses(cluster, false);
    };

    leave_kruise(&cluster);
    let sandbox = Sandbox::on(cluster, vec!["--set=crds.install=false".into()]);
    grow(&sandbox, 3, "2/1");
    let cluster = sandbox.uninstall();
    step(&cluster, "WorkloadSpread=true");
    assert!(cluster.api.get(KRUISES).unwrap()["webhooks"].to_string().contains("vworkloadspread"));

    leave_kruise(&cluster);
    step(&cluster, "kubectl replace");
    let sandbox = Sandbox::on(cluster, take_over().map(String::from).collect());
    assert_eq!(step(&sandbox, "resource-policy"), "keep");
    step(&sandbox, "crds.managed=false");
    step(&sandbox, "helm uninstall kruise");
    let crds = || sandbox.api.list(CRD.rsplit_once('/').unwrap().0).len();
    eventually_eq("our CRDs, of spreads and policies", 2, crds);
    grow(&sandbox, 4, "2/2");

    let cluster = sandbox.uninstall();
    cluster
        .shell(&format!("helm install kruise ./kruise {}", Vec::from_iter(take_over()).join(" ")))
        .unwrap();
    assert_eq!(cluster.api.get(&format!("{SPREADS}/web")).unwrap()["metadata"]["uid"], uid);
}

#[test]
#[ignore = "slow: the second Helm"]
fn the_steps_of_the_docs_keep_every_spread_on_helm_3() {
    follow_the_docs(3);
}

#[test]
#[ignore = "slow: a dozen runs of Helm"]
fn the_steps_of_the_docs_keep_every_spread_on_helm_4() {
    follow_the_docs(4);
}

/// Kruise's CRD as far as it differs for us: it lacks our fields, and the field selector.
fn without_our_additions(mut crd: Value) -> Value {
    for version in crd["spec"]["versions"].as_array_mut().unwrap() {
        version["selectableFields"].take();
        let spec = &mut version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
        spec["subsets"]["items"]["properties"].as_object_mut().unwrap().remove("minReplicas");
        spec["scheduleStrategy"]["properties"]["adaptive"]["properties"]
            .as_object_mut()
            .unwrap()
            .remove("unschedulableSeconds");
        let status =
            &mut version["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"];
        status
            .as_object_mut()
            .unwrap()
            .retain(|name, _| name == "observedGeneration" || name.ends_with("ubsetStatuses"));
    }
    json!({"spec": {"versions": crd["spec"]["versions"]}})
}

#[test]
fn what_kruise_left_is_taken_over_beside_a_malformed_spread() {
    let sandbox = Sandbox::start(Options::default());
    let (api, product) = (&sandbox.api, &sandbox.product);
    product.stop_controller();
    api.delete(VALIDATING).unwrap();
    let ours = api.get(CRD).unwrap();
    api.patch(CRD, &without_our_additions(ours.clone())).unwrap();
    let ns = Namespace::new(&sandbox);
    eventually("the CRD to prune, and a malformed spread to be stored", || {
        let mut malformed = named_spread("malformed", "Deployment", "1..-");
        malformed["spec"]["subsets"][0]["maxReplicas"] = json!("50");
        match api.create(&format!("{}?dryRun=All", ns.path("WorkloadSpread", "")), &malformed) {
            Ok(stored) if stored["spec"]["subsets"][0]["minReplicas"].is_null() => {
                Ok(ns.create(&malformed))
            }
            other => Err(format!("{other:?}")),
        }
    });

    // Kruise rounds each share up and fills in order, and gives each subset one cost.
    ns.create(&workload("Deployment", 4));
    eventually_eq("the ready pods", 4, || {
        ns.pods().iter().filter(|pod| pod.ready_since.is_some()).count()
    });
    let revision = ns.pods()[0].revision().to_owned();
    for (pod, (subset, cost)) in
        ns.pods().iter().zip([("a", "200"), ("a", "200"), ("b", "100"), ("b", "100")])
    {
        let matched = json!({"name": "web", "subset": subset, "uid": pod.uid}).to_string();
        let metadata = json!({"annotations": {marks::MATCHED: matched, marks::DELETION_COST: cost}, "labels": {marks::CHECKED: null}});
        api.patch(&ns.path("Pod", &pod.id.name), &json!({"metadata": metadata})).unwrap();
    }
    let subsets = json!([{"name": "a", "maxReplicas": "50%"}, {"name": "b", "maxReplicas": "50%"}]);
    ns.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": subsets}})));
    let entries = ["a", "b"].map(|name| json!({"name": name, "replicas": 2, "missingReplicas": 0}));
    let mut status = json!({"observedGeneration": 1, "subsetStatuses": entries, "versionedSubsetStatuses": {&revision: entries}});
    status["versionedSubsetStatuses"][&revision][0]["creatingPods"] =
        json!({&ns.pods()[0].uid: "2024-04-01T10:00:00Z"});
    api.patch(&format!("{}/status", ns.path("WorkloadSpread", "web")), &json!({"status": status}))
        .unwrap();

    let uids = ns.uids();
    product.start_webhooks(&sandbox);
    product.start_controller(&sandbox);
    ns.expect_event("InvalidSpec", "did you mean 50 or \"50%\"?");
    ns.expect_counted("2/2");
    ns.expect_costs("a", &[999_999, 999_997]);
    ns.expect_costs("b", &[999_998, 999_996]);
    assert!(
        ns.uids() == uids
            && ns.pods().iter().all(
                |pod| Some(pod.labels.to_map()[marks::SUBSET].as_str()) == pod.subset_in("web")
            )
    );
    ns.scale("Deployment", 8);
    ns.expect_shape("4/4");
    ns.expect_counted("4/4");
    assert_eq!(ns.status(), ns.status().pruned());

    // A pass that finds nothing new writes nothing.
    let controller = &product.controllers()[0];
    let (writes, reconciles) = (
        controller.metric("controller_writes_total", &[]),
        controller.metric("reconciles_total", &[]),
    );
    eventually_eq("three more reconciles", true, || {
        ns.patch(
            "WorkloadSpread",
            json!({"metadata": {"annotations": {"touched": fastrand::u64(..).to_string()}}}),
        );
        controller.metric("reconciles_total", &[]) >= reconciles + 3.0
    });
    assert!(
        controller.metric("controller_writes_total", &[]) <= writes + 1.0,
        "at most the last write of the scale-up"
    );
    assert_eq!(
        ["subset_pods", "subset_drift"]
            .map(|name| controller.metric(name, &[&ns.name, "subset=\"a\""])),
        [4.0, 0.0]
    );

    // Once our CRD is back, so are the conditions, without a restart or a change to the spread.
    api.patch(CRD, &json!({"spec": {"versions": ours["spec"]["versions"]}})).unwrap();
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
}

/// On a CRD as Kruise has it since it stores v1beta1.
#[test]
#[ignore = "slow: begins with another CRD, and so takes a control plane"]
fn a_crd_that_stores_beta_through_a_conversion_webhook_is_taken_over() {
    let cluster = Cluster::start(true);
    let mut crd = json!(spread_core::api::crd());
    (crd["spec"]["versions"][0]["storage"], crd["spec"]["versions"][1]["storage"]) =
        (json!(false), json!(true));
    let gone = json!({"service": {"namespace": "default", "name": "gone"}});
    crd["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": gone}});
    cluster.api.create(CRD.rsplit_once('/').unwrap().0, &crd).unwrap();
    let mut beta =
        with(spread("Deployment", "2 -"), json!({"apiVersion": "apps.kruise.io/v1beta1"}));
    for subset in beta["spec"]["subsets"].as_array_mut().unwrap() {
        subset["requiredNodeSelector"] = subset["requiredNodeSelectorTerm"].take();
    }
    eventually("the spread", || {
        cluster
            .api
            .create("/apis/apps.kruise.io/v1beta1/namespaces/default/workloadspreads", &beta)
            .map_err(|refusal| refusal.message)
    });

    let ours = repository("charts/workload-spread/files/workloadspreads.yaml");
    // The API server is still writing the new CRD's status, which a replace can conflict with.
    eventually("the CRD to be replaced", || {
        output(cluster.tool("kubectl").args(["replace", "-f"]).arg(&ours))
    });
    let has_conflicts = output(cluster.tool("helm").args(["install", "--help"]))
        .unwrap()
        .contains("--force-conflicts");
    let flags =
        ["--take-ownership"].into_iter().chain(has_conflicts.then_some("--force-conflicts"));
    let sandbox = Sandbox::on(cluster, flags.map(String::from).collect());
    let annotations = sandbox.api.get(CRD).unwrap()["metadata"]["annotations"].take();
    assert_eq!(annotations["helm.sh/resource-policy"], "keep");
    let ns = Namespace::existing(&sandbox, "default");
    ns.create(&workload("Deployment", 3));
    ns.expect_shape("2/1");
    assert!(ns.pods_in("a").iter().all(|pod| pod.node.as_deref() == Some("node-a")));
}
