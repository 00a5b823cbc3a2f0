//! Retiring a workload, against servers that follow EMQX's evacuation API.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::{api::marks, placement::cost};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{example, named_spread, named_workload, object, with},
    servers::{Call, Reply, Servers, reply},
};

use super::EXTENDED;
use crate::exclusive::exclusive;

const KIND: &str = "Rebalancer";
const STATES: [&str; 5] =
    ["wait_health_check", "evicting_conns", "waiting_takeover", "evicting_sessions", "prohibiting"];

#[derive(Default)]
struct Node {
    sessions: u32,
    /// Its state, and where its sessions go.
    evacuation: Option<(usize, Vec<String>)>,
}

/// The nodes by name. An evacuation takes one step each time that its status is asked for.
fn emqx(nodes: &mut HashMap<String, Node>, call: &Call) -> Reply {
    let name = nodes
        .keys()
        .find(|name| name.contains(&format!("@{}.", call.ip.to_string().replace('.', "-"))))?
        .clone();
    if call.headers.get("authorization").is_none_or(|header| header != "Basic a2V5OnNlY3JldA==") {
        return reply(401, "");
    }
    if call.path == format!("/api/v5/load_rebalance/{}/evacuation/start", name.replace('@', "%40"))
    {
        let recipients: Vec<String> =
            serde_json::from_value(call.json()["migrate_to"].take()).unwrap();
        let is_available =
            |name: &String| nodes.get(name).is_some_and(|node| node.evacuation.is_none());
        if nodes[&name].evacuation.is_some() {
            return reply(400, json!({"message": "already_started"}));
        }
        if recipients.is_empty()
            || recipients.contains(&name)
            || !recipients.iter().all(is_available)
        {
            return reply(400, json!({"message": "nodes_unavailable"}));
        }
        nodes.get_mut(&name)?.evacuation = Some((0, recipients));
        return reply(200, "[]");
    }
    let node = nodes.get_mut(&name)?;
    let Some((state, recipients)) =
        node.evacuation.as_mut().filter(|_| call.path.ends_with("/status"))
    else {
        return reply(404, "");
    };
    *state = (*state + 1).min(STATES.len() - 1);
    let (state, recipients) = (STATES[*state], recipients.clone());
    let leaving = if state == "prohibiting" { std::mem::take(&mut node.sessions) } else { 0 };
    for recipient in recipients.iter().cycle().take(leaving as usize) {
        nodes.get_mut(recipient)?.sessions += 1;
    }
    reply(200, json!({"status": "enabled", "state": state}))
}

fn handover(kind: &str) -> Value {
    let sides = json!({"from": {"kind": kind}, "to": {"kind": kind}});
    with(
        example("rebalancer/emqx-handover").remove(0),
        json!({"metadata": {"name": "web"}, "spec": {"handover": sides, "minReadySeconds": 0}}),
    )
}

fn retire(kind: &str) -> Vec<String> {
    let ns = Namespace::new(&EXTENDED);
    // The spread's own costs would pick another pod, if its controller put them back.
    ns.create(&named_spread("blue", kind, "50% 50%"));
    ns.create(&named_workload("blue", kind, 3));
    ns.create(&named_workload("green", kind, 0));
    super::share_secrets(&ns);
    let labels = json!({marks::HOOK_AUTH: "true"});
    ns.create(&json!({"kind": "Secret", "metadata": {"name": "broker-api", "labels": labels}, "stringData": {"username": "key", "password": "secret\n"}}));
    let name = |pod: &spread_core::objects::Endpoint| {
        format!(
            "{}@{}",
            pod.owner.as_ref().unwrap().target.name,
            pod.fqdn("cluster.local").unwrap()
        )
    };
    let nodes: HashMap<_, _> = ns
        .await_ready("blue", 3)
        .iter()
        .map(|pod| (name(pod), Node { sessions: 10, evacuation: None }))
        .collect();
    let nodes = Arc::new(Mutex::new(nodes));
    let cluster = nodes.clone();
    let servers = Servers::start(&ns, 18083, move |call| emqx(&mut cluster.lock(), call));
    ns.create(&handover(kind));
    ns.expect_condition(KIND, "Ready", "DestinationUnavailable", "green");
    assert!(servers.calls("").is_empty());

    ns.api.patch(&ns.path(kind, "green"), &json!({"spec": {"replicas": 2}})).unwrap();
    let green = ns.await_ready("green", 2);
    nodes.lock().extend(green.iter().map(|pod| (name(pod), Node::default())));
    ns.expect(KIND, "/status/phase", json!("Completed"));
    assert_eq!(
        green.iter().map(|pod| nodes.lock()[&name(pod)].sessions).collect::<Vec<_>>(),
        [15, 15]
    );
    assert_eq!(
        [&ns.get(KIND, "web")["status"]["moved"], &ns.get(kind, "blue")["spec"]["replicas"]],
        [3, 0]
    );
    let mut drained: Vec<_> = servers.calls("").into_iter().map(|call| call.pod).collect();
    drained.dedup();
    eventually_eq("the pods that went", drained.clone(), || servers.record().gone);
    drained
}

#[test]
fn a_deployment_is_retired_without_dropping_a_session() {
    assert_eq!(retire("Deployment").len(), 3);
}

#[test]
fn a_stateful_set_is_retired_from_its_highest_ordinal() {
    assert_eq!(retire("StatefulSet"), ["blue-2", "blue-1", "blue-0"]);
}

#[test]
fn a_source_that_something_else_scales_is_refused() {
    let ns = Namespace::new(&EXTENDED);
    for name in ["blue", "green"] {
        ns.create(&named_workload(name, "Deployment", 1));
    }
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "blue"});
    ns.create(&object(
        "HorizontalPodAutoscaler",
        json!({"maxReplicas": 3, "scaleTargetRef": target}),
    ));
    ns.create(&handover("Deployment"));
    ns.expect_condition(
        KIND,
        "Ready",
        "SourceManaged",
        "HorizontalPodAutoscaler \"web\" sets the size of Deployment blue",
    );

    ns.delete(KIND, "web");
    let set = ns.await_ready("blue", 1)[0].owner.clone().unwrap().target.name.clone();
    ns.create(&with(
        handover("Deployment"),
        json!({"spec": {"handover": {"from": {"kind": "ReplicaSet", "name": set}}}}),
    ));
    ns.expect_condition(
        KIND,
        "Ready",
        "SourceManaged",
        "Deployment \"blue\" sets the size of ReplicaSet",
    );
}

#[test]
fn a_withdrawn_handover_gives_the_pod_its_cost_back() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "50% 50%", 2, "1/1");
    ns.create(&named_workload("green", "Deployment", 1));
    // Without this right it stops just short of removing the pod.
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/workload-spread-extensions";
    let mut rules: Vec<Value> =
        serde_json::from_value(ns.api.get(role).unwrap()["rules"].take()).unwrap();
    rules.retain(|rule| !rule.to_string().contains("/scale"));
    ns.api.patch(role, &json!({"rules": rules})).unwrap();
    ns.create(&with(
        handover("Deployment"),
        json!({"spec": {"drain": null, "handover": {"from": {"name": "web"}}}}),
    ));
    ns.expect_condition(KIND, "Ready", "Moving", "cannot lower the size");
    ns.expect_costs("b", &[cost::LOWEST]);

    ns.patch(KIND, json!({"spec": {"paused": true}}));
    ns.expect(KIND, "/status/phase", json!("Paused"));
    ns.expect_costs("b", &[999_998]);
    assert!(ns.pods().iter().all(|pod| !pod.retiring));
}

#[test]
fn a_pod_that_someone_else_deletes_is_no_move_and_an_opposite_handover_waits() {
    let ns = Namespace::new(&EXTENDED);
    for name in ["blue", "green"] {
        ns.create(&named_workload(name, "Deployment", 1));
    }
    ns.create(&handover("Deployment"));
    ns.expect_condition(KIND, "Ready", "HookFailed", "Secret broker-api may not be read");
    let back = json!({"metadata": {"name": "x-back"}, "spec": {"handover": {"from": {"name": "green"}, "to": {"name": "blue"}}}});
    ns.create(&with(handover("Deployment"), back));
    ns.expect_event("DuplicateTarget", "Rebalancer \"web\" is at work on the same workloads");

    ns.delete("Pod", &ns.pods_of("blue")[0].id.name);
    ns.expect_event("MoveWithdrawn", "from blue to green");
    assert_eq!(ns.get(KIND, "web")["status"]["moved"], 0);
}

#[test]
fn a_stateful_set_is_drained_only_while_it_can_shrink_and_undone_when_it_comes_back() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&named_workload("blue", "StatefulSet", 3));
    ns.create(&named_workload("green", "StatefulSet", 1));
    ns.await_ready("blue", 3);
    let is_empty = Arc::new(Mutex::new(false));
    let empty = is_empty.clone();
    let servers = Servers::start(&ns, 8080, move |call| {
        reply(if call.path == "/undo" || *empty.lock() { 200 } else { 503 }, "")
    });
    ns.create(&with_undo(handover("StatefulSet")));
    servers.await_calls("/drain", 1);
    ns.set_ready("blue-0", false);
    ns.expect_condition(KIND, "Ready", "PodsUnavailable", "while blue-0 is not ready");
    let undone = || Vec::from_iter(servers.calls("/undo").into_iter().map(|call| call.pod));
    assert_eq!(undone(), ["blue-2"]);

    let budget = json!({"minAvailable": 3, "selector": {"matchLabels": {"app": "blue"}}});
    ns.create(&object("PodDisruptionBudget", budget));
    *is_empty.lock() = true;
    ns.set_ready("blue-0", true);
    ns.expect_condition(KIND, "Ready", "DisruptionBudget", "Pod blue-2");
    ns.delete("PodDisruptionBudget", "web");
    ns.expect(KIND, "/status/phase", json!("Completed"));

    ns.patch(KIND, json!({"spec": {"drain": null}}));
    ns.api.patch(&ns.path("StatefulSet", "blue"), &json!({"spec": {"replicas": 2}})).unwrap();
    eventually_eq("the pods that were undone", ["blue-2", "blue-0", "blue-1"], undone);
    ns.expect(KIND, "/status/drainedPods", json!(["blue-2"]));
    assert_eq!(
        (ns.get(KIND, "web")["status"]["phase"].take(), ns.pods_of("blue").len()),
        (json!("Completed"), 2)
    );
}

fn with_undo(handover: Value) -> Value {
    let drain = json!({"port": 8080, "steps": [{"path": "/drain"}], "undo": [{"path": "/undo"}]});
    with(with(handover, json!({"spec": {"drain": null}})), json!({"spec": {"drain": drain}}))
}

#[test]
fn a_handover_back_waits_until_its_destination_is_undone() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&named_workload("blue", "StatefulSet", 1));
    ns.create(&named_workload("green", "StatefulSet", 1));
    let servers =
        Servers::start(&ns, 8080, |call| reply(if call.path == "/undo" { 500 } else { 200 }, ""));
    let mut forth = with_undo(handover("StatefulSet"));
    ns.create(&with(forth.clone(), json!({"metadata": {"name": "forth"}})));
    eventually_eq("the first is over", json!("Completed"), || {
        ns.get(KIND, "forth")["status"]["phase"].take()
    });
    ns.api.patch(&ns.path("StatefulSet", "blue"), &json!({"spec": {"replicas": 1}})).unwrap();
    ns.await_ready("blue", 1);

    let sides = forth["spec"]["handover"].take();
    forth["spec"]["handover"] = json!({"from": sides["to"], "to": sides["from"]});
    ns.create(&forth);
    ns.expect_condition(KIND, "Ready", "DestinationUnavailable", "blue-0 to be undone");
    assert!(servers.calls("/drain").iter().all(|call| call.pod == "blue-0"));
}

#[test]
fn no_other_pod_is_as_cheap_as_the_drained_one() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&named_workload("blue", "Deployment", 4));
    ns.create(&named_workload("green", "Deployment", 1));
    for (pod, cost) in
        ns.await_ready("blue", 4).iter().zip([cost::LOWEST, cost::LOWEST, i32::MIN, i32::MIN])
    {
        let annotations = json!({marks::DELETION_COST: cost.to_string()});
        ns.api
            .patch(
                &ns.path("Pod", &pod.id.name),
                &json!({"metadata": {"annotations": annotations}}),
            )
            .unwrap();
    }
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    let side = |name| json!({"kind": "Deployment", "name": name});
    let drain = json!({"port": 8080, "steps": [{"path": "/drain"}]});
    let sides = json!({"from": side("blue"), "to": side("green")});
    ns.create(&object(KIND, json!({"handover": sides, "minReadySeconds": 0, "drain": drain})));
    ns.expect(KIND, "/status/phase", json!("Completed"));
    let drained = Vec::from_iter(servers.calls("").into_iter().map(|call| call.pod));
    eventually_eq("the pods that went", drained, || servers.record().gone);
}
