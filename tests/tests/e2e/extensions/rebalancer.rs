//! Moving pods back into their spread's shape.

use std::{fs, net::TcpStream, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{example, object, spread, subsets, term, with, workload},
    sandbox::{Stub, UNREADY},
    servers::{Servers, reply},
};

use super::{EXTENDED, assert_settled, front_end, http_get, installed, out_of_shape, rebalancer};
use crate::{
    adaptive::{expect_probe_allowed, without_nodes},
    exclusive::exclusive,
    reserve_node,
};

const KIND: &str = "Rebalancer";

pub fn budget(min_available: u32) -> Value {
    object(
        "PodDisruptionBudget",
        json!({"minAvailable": min_available, "selector": {"matchLabels": {"app": "web"}}}),
    )
}

#[test]
fn pods_return_one_at_a_time_within_their_budget_and_then_stay() {
    let sandbox = exclusive();
    let ns = without_nodes(&sandbox, "Deployment", "2 -", 3600);
    ns.create(&workload("Deployment", 3));
    ns.expect_shape("0/3");
    let servers = Servers::start(&ns, 8080, |_| None);
    ns.create(&budget(3));
    ns.create(&rebalancer(Value::Null));
    ns.expect_condition(KIND, "Ready", "DestinationClosed", "subset a");

    reserve_node(&ns);
    ns.expect_condition(
        KIND,
        "Ready",
        "DisruptionBudget",
        "would violate the pod's disruption budget",
    );
    assert!(servers.record().gone.is_empty());
    let status = ns.kubectl(&["spread", "status", "web"]).unwrap();
    assert!(
        status.contains("Rebalancer of WorkloadSpread web")
            && status.contains("Waiting: 0 moved, 2 remaining"),
        "{status}"
    );

    // This budget would allow both at once.
    ns.patch("PodDisruptionBudget", budget(1));
    ns.expect_condition(KIND, "Ready", "InShape", "");
    ns.expect_event("PodMoved", "from b to a");
    ns.expect_counted("2/1");
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    assert_settled(&ns, KIND);
    assert_eq!((servers.record().gone.len(), servers.record().fewest_ready), (2, Some(2)));
    assert_eq!(sandbox.product.controllers()[0].metric("rebalancer_moved_pods", &[]), 2.0);
    let controller = &sandbox.product.controllers()[0];
    assert_eq!(controller.metric("condition", &["kind=\"Rebalancer\"", &ns.name]), 1.0);
    assert!(controller.process.log().contains(&format!("evicted a pod pod={}/web-", ns.name)));
}

#[test]
#[ignore = "slow: waits for two moves to fail"]
fn a_destination_that_stays_full_costs_few_evictions() {
    let ns = without_nodes(&EXTENDED, "Deployment", "1 -", 1);
    ns.create(&workload("Deployment", 2));
    ns.expect_shape("0/2");
    let full = json!({"metadata": {"name": ns.name, "labels": {"reserved": ns.name}}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    ns.api.create("/api/v1/nodes", &full).unwrap();
    let servers = Servers::start(&ns, 8080, |_| None);
    ns.create(&rebalancer(Value::Null));

    for (setbacks, pause) in [(1, "30s"), (2, "1m")] {
        ns.expect_event(
            "MoveFailed",
            &format!("its replacement landed no better; backing off for {pause}"),
        );
        // A further probe, which would start a loop, changes nothing.
        expect_probe_allowed(&ns);
        ns.expect_condition(KIND, "Ready", "BackingOff", "did no good: its replacement");
        assert_eq!((servers.record().gone.len(), ns.shape()), (setbacks, "0/2".into()));
        ns.patch_status(KIND, "web", json!({"notBefore": null}));
    }
}

#[test]
fn nothing_moves_during_a_rollout_or_a_pause() {
    let ns = out_of_shape(&EXTENDED, 2, 2);
    let before = ns.uids();
    ns.patch(
        "Deployment",
        json!({"spec": {"template": {"metadata": {"labels": {UNREADY: "true"}}}}}),
    );
    eventually_eq("the surge", 3, || ns.pods().len());
    ns.create(&rebalancer(Value::Null));
    ns.expect_condition(KIND, "Ready", "RolloutInProgress", "");
    ns.patch(KIND, json!({"spec": {"paused": true}}));
    ns.expect(KIND, "/status/phase", json!("Paused"));
    ns.kubectl(&["rollout", "undo", "deployment/web"]).unwrap();
    eventually_eq("the pods", before, || ns.uids());

    let second = with(rebalancer(Value::Null), json!({"metadata": {"name": "second"}}));
    assert!(ns.apply(&second).unwrap_err().contains("Rebalancer \"web\" already moves these pods"));
    ns.patch(KIND, json!({"spec": {"paused": false}}));
    ns.expect_shape("2/0");
}

#[test]
fn the_pods_of_a_stateful_set_are_left_alone() {
    let ns = Namespace::spreading(&EXTENDED, "StatefulSet", "0 -", 1, "0/1");
    ns.patch("WorkloadSpread", spread("StatefulSet", "1 -"));
    ns.create(&rebalancer(Value::Null));
    ns.expect_condition(
        KIND,
        "Ready",
        "PodsLeftAlone",
        "belong to a StatefulSet are never moved: web-0",
    );
}

#[test]
fn an_only_pod_and_those_that_ask_not_to_be_evicted_are_left_alone() {
    let only = out_of_shape(&EXTENDED, 1, 1);
    only.create(&rebalancer(Value::Null));
    only.expect_condition(KIND, "Ready", "PodsLeftAlone", "only pod is never moved");

    let ns = out_of_shape(&EXTENDED, 3, 3);
    let marks = [
        json!({"karpenter.sh/do-not-disrupt": "true"}),
        json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}),
    ];
    for (pod, mark) in ns.pods().iter().zip(marks) {
        ns.api
            .patch(&ns.path("Pod", &pod.id.name), &json!({"metadata": {"annotations": mark}}))
            .unwrap();
    }
    ns.create(&rebalancer(Value::Null));
    ns.expect(KIND, "/status/moved", json!(1));
    ns.expect_condition(KIND, "Ready", "PodsLeftAlone", "ask not to be evicted");
    assert_eq!([only.shape(), ns.shape()], ["0/1", "1/2"]);
    assert!(ns.pods_in("b").iter().all(|pod| pod.protection.until.is_some()));
}

#[test]
fn haproxy_keeps_a_pod_until_its_connection_ends() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    let (proxy, pods) = (front_end(&ns, "haproxy"), ns.await_ready("web", 2));
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    let backends: String = pods
        .iter()
        .map(|pod| format!("  server {} {}:8080\n", pod.id.name, pod.ip.unwrap()))
        .collect();
    let config = format!(
        "defaults\n  timeout connect 10s\n  timeout client 10m\n  timeout server 10m\n\
         listen stats\n  bind {proxy}:8404\n  mode http\n  stats uri /stats\n  stats admin if TRUE\n\
         listen web\n  bind {proxy}:8081\n  balance roundrobin\n{backends}"
    );
    let file = EXTENDED.processes.folder().join(format!("{}.cfg", ns.name));
    fs::write(&file, config).unwrap();
    let _haproxy =
        EXTENDED.processes.spawn(&ns.name, installed("haproxy").args(["-db", "-f"]).arg(file));
    // Each server's open sessions and state.
    let expect_states = |expected: [&str; 2]| {
        eventually_eq("HAProxy's servers", expected, || {
            let table = http_get(&format!("http://{proxy}:8404/stats;csv")).unwrap_or_default();
            let rows = table
                .lines()
                .filter(|row| row.starts_with("web,web-"))
                .map(|row| row.split(',').collect::<Vec<_>>());
            let mut states: Vec<_> = rows.map(|row| format!("{} {}", row[4], row[17])).collect();
            states.sort();
            states
        });
    };
    expect_states(["0 no check", "0 no check"]);
    let connections = [(); 2].map(|()| TcpStream::connect((proxy, 8081)).unwrap());
    expect_states(["1 no check", "1 no check"]);

    ns.create(&with(
        example("rebalancer/haproxy").remove(0),
        json!({"spec": {"minReadySeconds": 0}}),
    ));
    // A move that is withdrawn takes its replacement with it.
    let gone = || {
        Vec::from_iter(
            servers
                .record()
                .gone
                .into_iter()
                .filter(|name| pods.iter().any(|pod| pod.id.name == *name)),
        )
    };
    for withdraw in [json!({"spec": {"paused": true}}), Value::Null] {
        expect_states(["1 DRAIN", "1 no check"]);
        ns.expect(KIND, "/status/drain/message", json!("step 1: the reply does not match yet"));
        assert!(gone().is_empty());
        if !withdraw.is_null() {
            ns.patch(KIND, withdraw);
            expect_states(["1 no check", "1 no check"]);
            ns.expect_event("MoveWithdrawn", "from b to a");
            ns.patch(KIND, json!({"spec": {"paused": false}}));
        }
    }
    let drained = ns.get(KIND, "web")["status"]["drain"]["pod"].take();
    drop(connections);
    ns.expect_shape("1/1");
    eventually_eq("the pods that went", json!([drained]), || json!(gone()));
}

#[test]
#[ignore = "slow: restarts the controller in each phase of a move"]
fn a_controller_that_is_killed_in_any_phase_resumes() {
    let sandbox = exclusive();
    let (ns, product) = (out_of_shape(&sandbox, 3, 2), &sandbox.product);
    let mut slow_to_start = subsets("2 -");
    slow_to_start[0]["patch"] = json!({"metadata": {"labels": {UNREADY: "true"}}});
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": slow_to_start}}));
    let passing = Arc::new(Mutex::new(""));
    let passes = passing.clone();
    let servers = Servers::start(&ns, 8080, move |call| {
        reply(if call.path == *passes.lock() { 200 } else { 503 }, "")
    });
    let crash_in = |phase: &str, meanwhile: &dyn Fn()| {
        ns.expect(KIND, "/status/drain/phase", json!(phase));
        product.kill_controller(&sandbox);
        meanwhile();
        product.start_controller(&sandbox);
    };
    ns.create(&rebalancer(
        json!({"port": 8080, "steps": [{"path": "/drain"}], "undo": [{"path": "/undo"}]}),
    ));

    let first = servers.await_calls("/drain", 1).pod;
    crash_in("Draining", &|| ());
    assert_eq!(servers.await_calls("/drain", 2).pod, first);
    ns.create(&budget(3));
    ns.expect("PodDisruptionBudget", "/status/currentHealthy", json!(3));
    // This phase lasts one write, so the status is put as a crash in it leaves it.
    crash_in("Draining", &|| {
        ns.patch_status(KIND, "web", json!({"drain": {"phase": "Drained", "restarts": 0}}))
    });
    ns.expect_condition(KIND, "Ready", "Moving", "Removing: the eviction was refused");
    crash_in("Removing", &|| ns.delete("PodDisruptionBudget", "web"));
    crash_in("AwaitingReplacement", &|| ns.patch_status(KIND, "web", json!({"conditions": null})));
    ns.expect_condition(
        KIND,
        "Ready",
        "Moving",
        "AwaitingReplacement: Waiting for pods to be ready",
    );
    assert!(servers.calls("/drain").iter().all(|call| call.pod == first));
    let replacement = eventually("the replacement", || {
        ns.pods_in("a")
            .pop()
            .filter(|pod| pod.phase == spread_core::objects::Phase::Running)
            .ok_or(String::new())
    });
    ns.set_ready(&replacement.id.name, true);

    // The second move is undone by deleting the Rebalancer, which waits for that.
    let second = eventually("the second drain", || {
        servers.calls("/drain").pop().filter(|call| call.pod != first).ok_or(String::new())
    })
    .pod;
    ns.delete(KIND, "web");
    crash_in("Undoing", &|| *passing.lock() = "/undo");
    eventually_eq("the Rebalancers", 0, || ns.list(KIND).len());
    assert!(
        servers.calls("/undo").iter().all(|call| call.pod == second)
            && !servers.calls("/undo").is_empty()
    );
    assert_eq!((servers.record().gone, servers.record().fewest_ready), (vec![first], Some(2)));
}

#[test]
fn a_drained_pod_whose_eviction_stays_refused_is_put_back_to_work() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    let is_empty = Arc::new(Mutex::new(false));
    let empty = is_empty.clone();
    let servers =
        Servers::start(&ns, 8080, move |_| reply(if *empty.lock() { 200 } else { 503 }, ""));
    ns.create(&rebalancer(json!({"port": 8080, "steps": [{"path": "/drain"}], "undo": [{"path": "/undo"}], "timeoutSeconds": 2})));
    ns.expect(KIND, "/status/drain/phase", json!("Draining"));
    ns.create(&budget(2));
    ns.expect("PodDisruptionBudget", "/status/currentHealthy", json!(2));
    *is_empty.lock() = true;
    ns.expect_event("MoveFailed", "its eviction was refused; backing off");
    assert_eq!((servers.calls("/undo").len(), servers.record().gone.len()), (1, 0));
}

#[test]
fn a_pause_ends_the_wait_for_a_replacement() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    let mut never_ready = subsets("1 -");
    never_ready[0]["patch"] = json!({"metadata": {"labels": {UNREADY: "true"}}});
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": never_ready}}));
    ns.create(&rebalancer(Value::Null));
    ns.expect(KIND, "/status/drain/phase", json!("AwaitingReplacement"));
    ns.patch(KIND, json!({"spec": {"paused": true}}));
    ns.expect(KIND, "/metadata/finalizers", Value::Null);
}

#[test]
fn one_that_cannot_be_read_names_the_field_and_stops_no_other() {
    let (odd, other) = (out_of_shape(&EXTENDED, 1, 0), out_of_shape(&EXTENDED, 2, 1));
    odd.create(&rebalancer(Value::Null));
    odd.expect(KIND, "/status/phase", json!("Idle"));
    // The API server accepts this time, and jiff does not.
    odd.patch_status(KIND, "web", json!({"notBefore": "9999-12-31T23:59:59Z"}));
    odd.expect_condition(KIND, "Ready", "InvalidSpec", "status.notBefore");
    let shown = odd.kubectl(&["spread", "status"]).unwrap();
    assert!(shown.contains("Not Ready (InvalidSpec): status.notBefore"), "{shown}");
    other.create(&rebalancer(Value::Null));
    other.expect_shape("1/1");
}

#[test]
fn deleting_an_invalid_one_in_mid_drain_undoes_that() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    let servers =
        Servers::start(&ns, 8080, |call| reply(if call.path == "/drain" { 500 } else { 200 }, ""));
    let undo = json!([{"method": "POST", "path": "/undo/${unit}", "body": "${peers}"}]);
    ns.create(&rebalancer(json!({"port": 8080, "steps": [{"path": "/drain"}], "undo": undo})));
    let drained = servers.await_calls("/drain", 1).pod;
    ns.patch_status(KIND, "web", json!({"notBefore": "9999-12-31T23:59:59Z"}));
    ns.expect_condition(KIND, "Ready", "InvalidSpec", "status.notBefore");
    ns.delete(KIND, "web");
    eventually_eq("the Rebalancers", 0, || ns.list(KIND).len());
    let last = servers.calls("").pop().unwrap();
    assert_eq!(
        (&last.pod, &*last.path, last.json().as_array().unwrap().len()),
        (&drained, "/undo/b", 1)
    );
}

#[test]
fn a_toleration_that_another_webhook_adds_lets_pods_return() {
    let ns = Namespace::new(&EXTENDED);
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]);
    let scope = json!({"rules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}});
    let tolerate = json!([{"op": "add", "path": "/spec/tolerations/-", "value": {"key": "reserved", "operator": "Exists"}}]);
    let _stub = Stub::install_as("z-tolerations", &EXTENDED, scope, Some(tolerate), |_| {});
    eventually_eq("the other webhook is called", true, || {
        let dry_run = ["run", "probe", "--image=app", "--dry-run=server", "--output=json"];
        ns.kubectl(&dry_run).is_ok_and(|pod| pod.contains("reserved"))
    });
    ns.create(&workload("Deployment", 2));
    ns.await_ready("web", 2);
    reserve_node(&ns);
    let subsets = json!([{"name": "a", "maxReplicas": 1, "requiredNodeSelectorTerm": term("reserved", &ns.name)}, {"name": "b"}]);
    ns.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": subsets}})));
    ns.create(&rebalancer(Value::Null));
    ns.expect_event("PodMoved", "from b to a");
    ns.expect_condition("WorkloadSpread", "NodesMatched", "NodesFound", "");
}

#[test]
fn an_eviction_that_another_webhook_defers_is_not_repeated_at_once() {
    let sandbox = exclusive();
    let ns = out_of_shape(&sandbox, 2, 1);
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/eviction"], "operations": ["CREATE"]}]);
    let defer = json!([{"op": "add", "path": "/deleteOptions", "value": {"dryRun": ["All"]}}]);
    let scope = json!({"rules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}});
    let is_called = Arc::new(Mutex::new(false));
    let called = is_called.clone();
    let _stub = Stub::install(&sandbox, scope, Some(defer), move |_| *called.lock() = true);
    let eviction = format!("{}/eviction?dryRun=All", ns.path("Pod", &ns.pods()[0].id.name));
    eventually_eq("the other webhook is called", true, || {
        ns.api.create(&eviction, &json!({"metadata": {"name": ns.pods()[0].id.name}})).unwrap();
        *is_called.lock()
    });
    ns.create(&rebalancer(Value::Null));
    ns.expect_condition(
        KIND,
        "Ready",
        "Moving",
        "its eviction was accepted, and the pod is still there",
    );
    let controller = &sandbox.product.controllers()[0];
    let reconciles = || controller.metric("extension_reconciles_total", &[KIND]);
    let before = reconciles();
    eventually_eq("further reconciles", true, || {
        ns.patch(KIND, json!({"metadata": {"annotations": {"touched": reconciles().to_string()}}}));
        reconciles() > before + 4.0
    });
    assert_eq!(controller.metric("controller_writes_total", &["evict"]), 1.0);
}
