//! Changing where the webhook's certificate comes from.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox, eventually,
    manifests::{named_spread, spread, with},
    sandbox::{Cluster, Product, helm},
};

const SECRETS: &str = "/api/v1/namespaces/workload-spread/secrets";
const OWN: &str = "--set=tls.certManager.enabled=false,tls.secretName=";
const SUPPLIED: &str = "--set=tls.certManager.enabled=false,tls.secretName=mine";
const CERT_MANAGER: &str = "--set=tls.certManager.enabled=true,tls.secretName=";

/// Makes a Secret with a self-signed certificate unless there is one, and returns that in base64.
fn issue(cluster: &Cluster, secret: &str, host: &str) -> Value {
    let made = rcgen::generate_simple_self_signed([host.into()]).unwrap();
    let pair = json!({"tls.crt": made.cert.pem(), "tls.key": made.signing_key.serialize_pem()});
    let _ = cluster.api.create(SECRETS, &json!({"metadata": {"name": secret}, "stringData": pair}));
    cluster.api.get(&format!("{SECRETS}/{secret}")).unwrap()["data"]["tls.crt"].take()
}

/// What cert-manager does: it issues each Certificate.
fn run_cert_manager(cluster: &Cluster) {
    for certificate in cluster.api.list("/apis/cert-manager.io/v1/certificates") {
        let text = |pointer| certificate.pointer(pointer).unwrap().as_str().unwrap();
        issue(cluster, text("/spec/secretName"), text("/spec/dnsNames/0"));
    }
}

/// Has the API server call the webhook through both configurations again and again. No call may fail.
fn without_an_outage(ns: &Namespace<'_>, change: impl FnOnce()) {
    let (running, has_ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let leases = "/apis/coordination.k8s.io/v1/namespaces/workload-spread/leases";
            let lease = json!({"metadata": {"name": "probe", "labels": {marks::PROBE: "true"}}});
            let spreads = ns.path("WorkloadSpread", "");
            while has_ended.recv_timeout(Duration::from_millis(50))
                == Err(RecvTimeoutError::Timeout)
            {
                ns.api.create(&format!("{leases}?dryRun=All"), &lease).unwrap();
                ns.api
                    .create(&format!("{spreads}?dryRun=All"), &named_spread("other", "Job", "-"))
                    .unwrap();
            }
        });
        let _running = running;
        change();
    });
}

fn change_among_all_sources(major: u8) {
    let mut cluster = Cluster::start(true);
    cluster.helm = helm(major);
    for kind in ["Certificate", "Issuer"] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
        let names = json!({"kind": kind, "plural": plural});
        let spec = json!({"group": "cert-manager.io", "scope": "Namespaced", "names": names, "versions": versions});
        let crd = json!({"metadata": {"name": format!("{plural}.cert-manager.io")}, "spec": spec});
        cluster
            .api
            .create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd)
            .unwrap();
    }
    let sandbox = Sandbox::on(cluster, vec!["--set=webhook.shutdownDelaySeconds=1".into()]);
    let ca = issue(&sandbox, "mine", "workload-spread-webhook.workload-spread.svc");
    let file = sandbox.processes.folder().join("mine.crt");
    fs::write(&file, BASE64_STANDARD.decode(ca.as_str().unwrap()).unwrap()).unwrap();
    let ca = format!("--set-file=tls.caBundle={}", file.display());

    let ns = Namespace::spreading(&sandbox, "Deployment", "1 -", 1, "1/0");
    let mut size = 1;
    let mut change = |command, args: &[&str]| {
        without_an_outage(&ns, || {
            Product::helm(&sandbox, command, args);
            run_cert_manager(&sandbox);
            sandbox.product.roll_webhooks(&sandbox);
        });
        size += 1;
        ns.scale("Deployment", size);
        ns.expect_shape(&format!("1/{}", size - 1));
    };
    let own = format!("{SECRETS}/workload-spread-webhook");
    sandbox.api.delete(&own).unwrap();
    let restored = eventually("the Secret", || sandbox.api.get(&own).map_err(|why| why.message));

    // Each of the six changes. The supplied CA stays among the values, as --reuse-values leaves it.
    change("upgrade", &[&Product::chart(), "--reuse-values", SUPPLIED, &ca]);
    // As if a replica had restored it just as Helm deleted it. The next release to want it adopts it.
    let _ =
        sandbox.api.create(SECRETS, &with(restored, json!({"metadata": {"resourceVersion": ""}})));
    for source in [CERT_MANAGER, OWN, CERT_MANAGER, SUPPLIED, OWN] {
        change("upgrade", &[&Product::chart(), "--reuse-values", source, &ca]);
    }
    change("rollback", &[]);
    ns.patch("WorkloadSpread", json!({"spec": spread("Deployment", "1 7 -")["spec"]}));
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
}

#[test]
#[ignore = "slow: the second Helm"]
fn every_change_of_source_works_without_an_outage_on_helm_3() {
    change_among_all_sources(3);
}

#[test]
#[ignore = "slow: seven upgrades, each with a rollout"]
fn every_change_of_source_works_without_an_outage_on_helm_4() {
    change_among_all_sources(4);
}
