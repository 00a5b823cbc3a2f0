//! The English of the real control plane, against the functions that read it.

use std::net::TcpListener;

use serde_json::{Value, json};
use spread_core::messages;
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{spread, with, workload},
};

use crate::{SANDBOX, awaiting::back_off};

const CONFIGURATIONS: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

#[test]
fn a_denial_by_our_webhook_is_told_from_the_api_servers_own() {
    let ns = Namespace::new(&SANDBOX);
    let ours = ns.try_create(&spread("Deployment", "-1")).unwrap_err().message;
    assert!(messages::is_denial_by_our_webhook(&ours), "{ours}");
    let own = ns.try_create(&pod("No Name", json!({}))).unwrap_err().message;
    assert!(!messages::is_denial_by_our_webhook(&own), "{own}");
}

/// What the API server says when it cannot call a webhook of this name, which is at this URL.
fn failed_call(webhook: &str, url: &str) -> String {
    let ns = Namespace::new(&SANDBOX);
    let entry = json!({
        "name": webhook,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "clientConfig": {"url": url},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}},
        "objectSelector": {"matchLabels": {"call": "true"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}],
    });
    let configuration = json!({"metadata": {"name": ns.name}, "webhooks": [entry]});
    ns.api.create(CONFIGURATIONS, &configuration).unwrap();
    let path = format!("{}?dryRun=All", ns.path("ConfigMap", ""));
    let object = json!({"metadata": {"name": "call", "labels": {"call": "true"}}});
    let message = eventually("the call to fail", || match ns.api.create(&path, &object) {
        Ok(_) => Err("no call".to_owned()),
        Err(refusal) => Ok(refusal.message),
    });
    ns.api.delete(&format!("{CONFIGURATIONS}/{}", ns.name)).unwrap();
    message
}

#[test]
fn a_failed_call_is_found_for_our_webhook_only_and_reads_the_same_at_any_port() {
    // These listeners are closed again at once, so the connections are refused.
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let urls = listeners.map(|listener| format!("https://{}/", listener.local_addr().unwrap()));
    let said = urls.each_ref().map(|url| failed_call("unreachable.workloadspread.io", url));
    let [one, other] = said.each_ref().map(|said| messages::failed_call_to_our_webhook(said));
    let (Some(one), Some(other)) = (one, other) else { panic!("{said:?}") };
    assert!(one != other && messages::is_same_call_failure(one, other), "{said:?}");

    let foreign = failed_call("unreachable.example.com", &urls[0]);
    assert_eq!(messages::failed_call_to_our_webhook(&foreign), None);
}

fn pod(name: &str, spec: Value) -> Value {
    let template = workload("Deployment", 1)["spec"]["template"].take();
    with(template, json!({"kind": "Pod", "metadata": {"name": name}, "spec": spec}))
}

fn with_claim(claim: &str) -> Value {
    json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]})
}

/// Creates a pod, and waits until the scheduler blames the pod itself, or a claim in use, as expected.
#[track_caller]
fn expect_blame(ns: &Namespace<'_>, name: &str, spec: Value, expected: [bool; 2]) {
    ns.create(&pod(name, spec));
    eventually("the scheduler's message", || {
        let pod = ns.pods().into_iter().find(|pod| pod.id.name == name);
        let said = pod.and_then(|pod| pod.unschedulable).ok_or("no message".to_owned())?;
        let blames = [
            messages::scheduler_blames_the_pod(&said),
            messages::scheduler_blames_a_claim_in_use(&said),
        ];
        if blames == expected { Ok(()) } else { Err(said.into()) }
    });
}

#[test]
fn the_scheduler_blames_the_nodes_or_the_pod() {
    let ns = Namespace::new(&SANDBOX);
    expect_blame(&ns, "no-node", json!({"nodeSelector": {"pool": "none"}}), [false, false]);
    expect_blame(&ns, "no-claim", with_claim("missing"), [true, false]);
}

#[test]
fn the_scheduler_blames_a_claim_that_another_pod_is_using() {
    let ns = Namespace::new(&SANDBOX);
    let (modes, size) = (json!(["ReadWriteOncePod"]), json!({"storage": "1Gi"}));
    let spec = json!({"accessModes": modes, "resources": {"requests": size}});
    let claim =
        json!({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec});
    let claim = ns.create(&claim);
    let spec = json!({
        "accessModes": modes,
        "capacity": size,
        "claimRef": {"namespace": ns.name, "name": "data", "uid": claim["metadata"]["uid"]},
        "hostPath": {"path": "/disk"},
    });
    let volume = json!({"metadata": {"name": ns.name}, "spec": spec});
    ns.api.create("/api/v1/persistentvolumes", &volume).unwrap();
    eventually_eq("the claim", json!("Bound"), || {
        ns.get("PersistentVolumeClaim", "data")["status"]["phase"].take()
    });
    ns.create(&pod("first", with_claim("data")));
    ns.await_ready("web", 1);
    expect_blame(&ns, "second", with_claim("data"), [false, true]);
}

#[test]
fn a_refusal_reads_the_same_in_every_event_of_a_replica_set() {
    let restricted = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let ns = Namespace::labelled(&SANDBOX.api, restricted);
    ns.create(&workload("ReplicaSet", 1));
    // Each attempt names another pod, and the controller manager merges such events from the tenth on.
    let events = eventually("a merged event", || {
        back_off(&ns, "ReplicaSet");
        let events = ns.list("Event").into_iter().filter(|event| event["reason"] == "FailedCreate");
        let events: Vec<Value> = events.collect();
        let is_merged = |event: &Value| event["count"].as_u64() > Some(1);
        if events.iter().any(is_merged) { Ok(events) } else { Err(format!("{events:?}")) }
    });
    assert!(events.len() > 1, "{events:?}");
    for event in &events {
        let refusal = messages::refusal_in_event(event["message"].as_str().unwrap());
        let refusal = messages::without_generated_name(refusal, "web");
        assert!(refusal.starts_with(r#"pods "web-*" is forbidden"#), "{refusal}");
    }
}
