//! The hook's safety rules, and hooks that misbehave. Which addresses are refused has unit tests.

use std::{fs, sync::Arc};

use axum::{Router, routing::get};
use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, RUNTIME, eventually_eq,
    manifests::{named_workload, object, with, workload},
    sandbox::Product,
    servers::{Servers, reply},
};
use spread_webhook::tls::{Identity, Pair};

use super::{EXTENDED, out_of_shape, rebalancer, service};
use crate::exclusive::exclusive;

const KIND: &str = "Rebalancer";

fn hook(path: &str) -> Value {
    json!({"port": 8080, "steps": [{"path": path}]})
}

/// Changes the hook, and waits for the move to be blocked for this reason.
#[track_caller]
fn expect_blocked(ns: &Namespace<'_>, change: Value, why: &str) {
    ns.patch(KIND, json!({"spec": {"drain": change}}));
    ns.expect_condition(KIND, "Ready", "HookFailed", why);
    assert_eq!(ns.shape(), "0/2");
}

#[test]
#[ignore = "slow: waits for hooks to time out"]
fn a_hook_that_hangs_fails_or_floods_blocks_its_own_move_and_says_why() {
    let (ns, other) = (out_of_shape(&EXTENDED, 2, 1), out_of_shape(&EXTENDED, 2, 1));
    let servers = Servers::start(&ns, 8080, |call| match &*call.path {
        "/hang" => None,
        "/flood" => reply(200, "x".repeat(8 << 20)),
        "/redirect" => reply(307, ""),
        "/elsewhere" => reply(200, ""),
        _ => reply(500, "confidential"),
    });
    ns.create(&rebalancer(hook("/hang")));
    eventually_eq("the call that hangs", 1, || servers.calls("/hang").len().min(1));
    let _others = Servers::start(&other, 8080, |_| reply(200, ""));
    other.create(&rebalancer(hook("/")));
    other.expect_shape("1/1");

    expect_blocked(&ns, json!({}), "step 0: no answer within 10 s");
    expect_blocked(&ns, hook("/flood"), "step 0: the reply is larger than 1 MiB");
    expect_blocked(&ns, hook("/redirect"), "step 0: the answer was HTTP 307");
    expect_blocked(&ns, hook("/fail"), "step 0: the answer was HTTP 500");
    assert!(servers.calls("/elsewhere").is_empty());
    ns.expect_event("HookFailed", "step 0");

    // Unreachable is not drained, even after the timeout, unless it is told to proceed.
    ns.patch(KIND, json!({"spec": {"drain": {"port": 8081, "timeoutSeconds": 1}}}));
    ns.expect_condition(KIND, "Ready", "DrainTimedOut", "cannot connect: connection refused");
    assert_eq!(ns.shape(), "0/2");
    ns.patch(KIND, json!({"spec": {"drain": {"onTimeout": "Proceed"}}}));
    ns.expect_shape("1/1");
    ns.expect_event("DrainTimedOut", "Going on without the hook");
}

#[test]
fn only_a_labelled_secret_is_sent_and_nothing_confidential_is_shown() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    let servers = Servers::start(&ns, 8080, |_| reply(500, "confidential reply"));
    ns.create(&rebalancer(json!({"port": 8080, "steps": [{"method": "PUT", "path": "/confidential", "body": "\"confidential\""}]})));
    ns.expect_condition(KIND, "Ready", "HookFailed", "HTTP 500");
    super::share_secrets(&ns);
    expect_blocked(&ns, json!({"authSecret": "web"}), "Secret web does not exist");
    ns.create(&json!({"kind": "Secret", "metadata": {"name": "web"}, "stringData": {"token": "confidential-token"}}));
    expect_blocked(&ns, json!({}), "Secret web lacks the label workloadspread.io/hook-auth");
    assert!(
        servers.calls("").iter().all(|call| !call.headers.contains_key("authorization")),
        "not even our own token"
    );

    ns.patch("Secret", json!({"metadata": {"labels": {marks::HOOK_AUTH: "true"}}}));
    expect_blocked(&ns, json!({}), "HTTP 500");
    assert_eq!(
        servers.calls("").pop().unwrap().headers["authorization"],
        "Bearer confidential-token"
    );
    let shown = json!([
        ns.get(KIND, "web")["status"],
        ns.list("Event"),
        EXTENDED.product.controllers()[0].process.log()
    ]);
    assert!(!shown.to_string().contains("confidential"));
}

#[test]
fn only_a_pod_of_the_namespace_with_a_network_of_its_own_is_called() {
    let (ns, other) = (out_of_shape(&EXTENDED, 2, 1), Namespace::new(&EXTENDED));
    let elsewhere = json!({"kind": "Pod", "metadata": {"name": "p", "labels": {"app": "front"}}, "spec": workload("Deployment", 0)["spec"]["template"]["spec"]});
    other.create(&elsewhere);
    let ip = other.await_ready("front", 1)[0].ip.unwrap();
    let servers = [&ns, &other].map(|ns| Servers::start(ns, 8080, |_| reply(200, "")));
    ns.create(&service(
        "alias",
        json!({"type": "ExternalName", "externalName": ip, "selector": null}),
    ));
    ns.create(&service("front", json!({})));
    ns.create(&rebalancer(with(hook("/"), json!({"service": "alias"}))));
    ns.expect_condition(KIND, "Ready", "HookFailed", "Service alias has no selector");
    expect_blocked(&ns, json!({"service": "front"}), "Service front selects no ready pod");
    ns.create(&with(elsewhere, json!({"spec": {"hostNetwork": true}})));
    expect_blocked(&ns, json!({}), "pod p uses its node's network");
    assert!(servers.iter().all(|servers| servers.calls("").is_empty()));

    let refusal = ns.apply(&rebalancer(hook("/${pod.uid}"))).unwrap_err();
    assert!(refusal.contains("spec.drain.steps[0].path: ${pod.uid} is no variable"), "{refusal}");
    assert!(
        ns.apply(&rebalancer(with(hook("/"), json!({"host": "elsewhere"}))))
            .unwrap_err()
            .contains("unknown field \"spec.drain.host\"")
    );
}

#[test]
fn loopback_is_refused_by_default_and_proxy_variables_are_ignored() {
    let sandbox = exclusive();
    let allow = json!("--allow-loopback-hooks");
    Product::edit_container(&sandbox, "controller", |container| {
        container["args"].as_array_mut().unwrap().retain(|arg| *arg != allow);
    });
    sandbox.product.start_controller(&sandbox);
    let ns = out_of_shape(&sandbox, 2, 1);
    let (servers, proxies) = (
        Servers::start(&ns, 8080, |_| reply(200, "")),
        Servers::start(&ns, 3128, |_| reply(200, "")),
    );
    ns.create(&rebalancer(hook("/")));
    ns.expect_condition(
        KIND,
        "Ready",
        "HookFailed",
        "has a loopback address, which hooks never call",
    );
    assert!(servers.calls("").is_empty());
    assert_eq!(
        sandbox.api.metric(
            "apiserver_longrunning_requests",
            &["resource=\"secrets\"", "scope=\"namespace\""]
        ),
        0.0
    );

    let proxy = format!("http://{}:3128", ns.await_ready("web", 2)[0].ip.unwrap());
    Product::edit_container(&sandbox, "controller", |container| {
        container["args"].as_array_mut().unwrap().push(allow);
        container["env"].as_array_mut().unwrap().extend(
            ["HTTP_PROXY", "http_proxy", "ALL_PROXY"]
                .map(|name| json!({"name": name, "value": proxy})),
        );
    });
    sandbox.product.start_controller(&sandbox);
    ns.expect_shape("1/1");
    assert_eq!([servers.calls("").len(), proxies.calls("").len()], [1, 0]);
}

#[test]
fn tls_trusts_only_the_named_authority_and_name() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    let read = |file: &str| fs::read_to_string(EXTENDED.processes.folder().join(file)).unwrap();
    let identity = Arc::new(Identity::default());
    identity.set(&Pair { cert: read("server.crt"), key: read("server.key") }).unwrap();
    let serve = |pod: spread_core::objects::Endpoint| {
        let listener =
            RUNTIME.block_on(tokio::net::TcpListener::bind((pod.ip.unwrap(), 8080))).unwrap();
        let (tls, router) =
            (identity.clone().acceptor(None).unwrap(), Router::new().route("/", get("")));
        RUNTIME.spawn(spread_webhook::server::serve(listener, tls, router, std::future::pending()))
    };
    let servers: Vec<_> = ns.await_ready("web", 2).into_iter().map(serve).collect();

    ns.create(&with(
        object("ConfigMap", Value::Null),
        json!({"data": {"ca.crt": rcgen::generate_simple_self_signed(["other".into()]).unwrap().cert.pem()}}),
    ));
    ns.create(&rebalancer(with(
        hook("/"),
        json!({"tls": {"caConfigMap": "web", "serverName": "other"}}),
    )));
    ns.expect_condition(
        KIND,
        "Ready",
        "HookFailed",
        "TLS failed: invalid peer certificate: UnknownIssuer",
    );
    ns.patch("ConfigMap", json!({"data": {"ca.crt": read("ca.crt")}}));
    expect_blocked(&ns, json!({}), "not valid for name \"other\"");
    ns.patch(KIND, json!({"spec": {"drain": {"tls": {"serverName": "stub.default.svc"}}}}));
    ns.expect_shape("1/1");
    servers.iter().for_each(|server| server.abort());
}

#[test]
#[ignore = "slow: waits 10 s for a call to time out"]
fn no_more_than_a_bounded_number_of_calls_hang_at_once() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&workload("StatefulSet", 1));
    let servers = Servers::start(&ns, 8080, |call| reply(200, "").filter(|_| call.pod == "web-0"));
    ns.create(&object("ConfigMap", Value::Null));
    ns.create(&object(
        "ConfigSync",
        json!({"configMap": "web", "selector": {"matchLabels": {"app": "web"}}, "canary": {"pods": 0}, "hook": hook("/")}),
    ));
    // A version that is proven goes to every new pod at once.
    ns.expect_condition("ConfigSync", "Ready", "Synced", "");
    let started = std::time::Instant::now();
    ns.create(&with(workload("Deployment", 30), json!({"metadata": {"name": "more"}})));
    eventually_eq("the 25th call that hangs", true, || servers.calls("").len() > 25);
    assert!(started.elapsed().as_secs() >= 10, "it waits for an earlier one to time out");
    ns.delete("ConfigSync", "web");
}

#[test]
fn a_service_hook_can_call_every_pod_and_waits_for_the_last() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    ns.create(&service("front", json!({})));
    ns.create(&named_workload("front", "StatefulSet", 2));
    ns.await_ready("front", 2);
    let servers = Servers::start(&ns, 8080, |call| {
        reply(if call.pod == "front-0" && call.path == "/busy" { 503 } else { 200 }, "")
    });
    ns.create(&rebalancer(with(hook("/busy"), json!({"service": "front", "everyPod": true}))));
    ns.expect_condition(KIND, "Ready", "HookFailed", "HTTP 503");
    assert!(servers.calls("").iter().any(|call| call.pod == "front-1") && ns.shape() == "0/2");
    ns.set_ready("front-1", false);
    ns.patch(KIND, json!({"spec": {"drain": hook("/idle")}}));
    ns.expect_shape("1/1");
    assert_eq!(servers.calls("/idle").len(), 2);

    let yaml = json!({"steps": [{"path": "/", "contentType": "application/yaml", "body": "key: ${secret.key}"}], "authSecret": "web"});
    let refusal = ns.apply(&rebalancer(with(hook("/"), yaml))).unwrap_err();
    assert!(refusal.contains("steps[0].body: has a variable in YAML"), "{refusal}");
}
