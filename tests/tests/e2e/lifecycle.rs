//! Helm's life cycle, and taking over from Kruise.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{named_spread, spread, with, workload},
    repository,
    sandbox::{Cluster, Options, Product, output},
};

const CRD: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/workloadspreads.apps.kruise.io";
const VALIDATING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/workload-spread-webhook";

#[test]
fn a_release_is_upgraded_rolled_back_and_uninstalled() {
    let sandbox = Sandbox::start(
        Options::default().set("networkPolicy.enabled=true,monitoring.dashboard=true"),
    );
    let api = &sandbox.api;
    output(sandbox.tool("helm").args(["lint", "--strict", &Product::chart()])).unwrap();
    let ns = Namespace::spreading(&sandbox, "Deployment", "2 -", 3, "2/1");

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
    assert_eq!(
        (api.get(CRD).unwrap()["spec"]["names"]["shortNames"].take(), policies()),
        (json!(["ws"]), 0)
    );
    Product::helm(&sandbox, "rollback", &[]);
    assert!(trust() == before && policies() == 2, "the certificate outlives both");
    ns.scale("Deployment", 5);
    ns.expect_shape("2/3");

    Product::helm(&sandbox, "uninstall", &[]);
    sandbox.product.kill_webhooks();
    ns.scale("Deployment", 6);
    eventually_eq("the pods", 6, || ns.pods().len());
    assert_eq!(ns.get("WorkloadSpread", "web")["spec"], spread("Deployment", "2 -")["spec"]);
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
    api.patch(CRD, &without_our_additions(api.get(CRD).unwrap())).unwrap();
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
            && ns
                .pods()
                .iter()
                .all(|pod| Some(pod.labels[marks::SUBSET].as_str()) == pod.subset_in("web"))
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
}

/// The steps of docs/kruise.md, on a CRD as Kruise has it since it stores v1beta1.
#[test]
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
