//! What a surge must not break: caps, zones, autoscalers, local data and the other pods.

use serde_json::{Value, json};
use spread_core::objects::Pod;
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{ZONE, object, spread, subsets, term, with, workload},
    servers::{Servers, reply},
};

use super::{
    EXTENDED, confined, out_of_shape, own_node,
    surge::{await_replacement, stuck, surging},
};

const KIND: &str = "Rebalancer";

fn annotate(ns: &Namespace<'_>, pod: &Pod, annotations: Value) {
    let patch = json!({"metadata": {"annotations": annotations}});
    ns.api.patch(&ns.path("Pod", &pod.id.name), &patch).unwrap();
}

#[test]
fn the_old_pod_is_not_touched_and_the_replacement_holds_its_slot() {
    let ns = stuck(&EXTENDED, 1);
    let identity = |name| {
        let metadata = ns.get("Pod", name)["metadata"].take();
        [metadata["labels"].clone(), metadata["ownerReferences"].clone()]
    };
    let old = ns.pods().remove(0).id.name;
    let before = identity(&old);
    ns.create(&surging(json!({})));
    let new = await_replacement(&ns);
    ns.scale("Deployment", 3);
    ns.expect_shape("1/3");
    ns.expect("Deployment", "/status/replicas", json!(3));
    assert_eq!((identity(&old), &ns.pods_in("a")[0].uid), (before, &new.uid));
}

#[test]
fn a_hook_that_never_passes_leaves_no_extra_pod() {
    let ns = out_of_shape(&EXTENDED, 1, 1);
    let running = ns.uids();
    let servers =
        Servers::start(&ns, 8080, |call| reply(if call.path == "/undo" { 200 } else { 500 }, ""));
    let hook = json!({"port": 8080, "steps": [{"path": "/drain"}], "undo": [{"path": "/undo"}], "timeoutSeconds": 2});
    ns.create(&surging(json!({"drain": hook})));
    ns.expect_condition(KIND, "Ready", "DrainTimedOut", "its drain hook timed out");
    assert_eq!((ns.uids(), servers.calls("/undo").len()), (running, 1));
}

#[test]
fn three_even_zones_stay_even_while_the_destination_gains_one_after_another() {
    let ns = Namespace::new(&EXTENDED);
    let add = |pool: &str, zone: &str| {
        own_node(&ns, &format!("{pool}-{zone}"), json!({"pool": pool, ZONE: format!("own-{zone}")}))
    };
    let _ = (["x", "y", "z"].map(|zone| add("old", zone)), add("new", "y"));
    let pools = |cap: u32| {
        let new = json!({"name": "a", "maxReplicas": cap, "requiredNodeSelectorTerm": term("pool", "new")});
        json!({"spec": {"subsets": [new, {"name": "b", "requiredNodeSelectorTerm": term("pool", "old")}]}})
    };
    ns.create(&with(spread("Deployment", "-"), pools(0)));
    let rule = json!({"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}}});
    let template = json!({"spec": {"template": {"spec": {"topologySpreadConstraints": [rule]}}}});
    ns.create(&with(confined(&ns, workload("Deployment", 3)), template));
    let expect_nodes = |expected: [&str; 3]| {
        eventually_eq("the nodes of the pods", expected, || {
            let nodes = ns.pods().into_iter().filter_map(|pod| pod.node);
            let mut nodes = Vec::from_iter(nodes.map(|name| name[ns.name.len() + 1..].to_owned()));
            nodes.sort();
            nodes
        })
    };
    expect_nodes(["old-x", "old-y", "old-z"]);
    ns.patch("WorkloadSpread", pools(3));
    ns.create(&surging(json!({})));
    ns.expect(KIND, "/status/moved", json!(1));
    ns.expect_condition(KIND, "Ready", "Moving", "The scheduler says");
    expect_nodes(["new-y", "old-x", "old-z"]);
    let _ = ["x", "z"].map(|zone| add("new", zone));
    expect_nodes(["new-x", "new-y", "new-z"]);
}

#[test]
fn moves_go_one_at_a_time_below_an_autoscalers_target_and_stop_once_it_has_counted_one() {
    let ns = stuck(&EXTENDED, 6);
    let metric = json!({"type": "Resource", "resource": {"name": "memory", "target": {"type": "Utilization", "averageUtilization": 100}}});
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    ns.create(&object(
        "HorizontalPodAutoscaler",
        json!({"scaleTargetRef": target, "maxReplicas": 20, "metrics": [metric]}),
    ));
    let current = json!({"type": "Resource", "resource": {"name": "memory", "current": {"averageUtilization": 89}}});
    ns.patch_status(
        "HorizontalPodAutoscaler",
        "web",
        json!({"desiredReplicas": 6, "currentMetrics": [current]}),
    );
    ns.create(&surging(json!({"maxMoves": 5, "paused": true})));
    ns.expect(KIND, "/status/phase", json!("Paused"));
    ns.patch_status(KIND, "web", json!({"streak": 5}));
    ns.patch(KIND, json!({"spec": {"paused": false}}));
    await_replacement(&ns);
    assert_eq!(ns.get(KIND, "web")["status"]["surge"]["moves"].as_array().unwrap().len(), 1);

    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("0 -")}}));
    ns.patch(KIND, json!({"spec": {"paused": true}}));
    ns.expect_shape("0/6");
    ns.scale("Deployment", 7);
    ns.expect_shape("0/7");
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("6 -")}}));
    ns.expect_counted("0/7");
    ns.patch_status(KIND, "web", json!({"autoscaledSize": 6}));
    ns.patch(KIND, json!({"spec": {"paused": false}}));
    ns.expect_condition(KIND, "Ready", "AwaitingAutoscaler", "at 89% of the target");
}

#[test]
fn local_data_moves_only_when_that_is_asked_for_and_a_protection_runs_out() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&spread("Deployment", "0 -"));
    let volumes =
        json!({"spec": {"template": {"spec": {"volumes": [{"name": "data", "emptyDir": {}}]}}}});
    ns.create(&with(workload("Deployment", 1), volumes));
    ns.expect_shape("0/1");
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("1 -")}}));
    ns.create(&surging(json!({})));
    ns.expect_condition(KIND, "Ready", "PodsLeftAlone", "have local data");
    annotate(&ns, &ns.pods()[0], json!({"karpenter.sh/do-not-disrupt": "1h"}));
    ns.patch(KIND, json!({"spec": {"moveLocalData": true}}));
    ns.expect_condition(KIND, "Ready", "PodsLeftAlone", "ask not to be evicted");
    let started = jiff::Timestamp::now() - jiff::SignedDuration::from_secs(3597);
    ns.patch_status("Pod", &ns.pods()[0].id.name, json!({"startTime": format!("{started:.0}")}));
    ns.expect_shape("1/0");
}

#[test]
fn an_unready_pod_goes_in_the_old_ones_place_only_if_it_has_nothing_to_lose() {
    let ns = stuck(&EXTENDED, 3);
    ns.create(&surging(json!({})));
    let new = await_replacement(&ns);
    let old = new.replaces().unwrap().pod.clone();
    let busy = ns.pods_in("b").into_iter().find(|pod| pod.id.name != old).unwrap();
    annotate(&ns, &busy, json!({"karpenter.sh/do-not-disrupt": "true"}));
    ns.set_ready(&busy.id.name, false);
    // The answer to one of its own writes can show the controller the next change before its watch shows this one.
    eventually_eq("the unready pods that the controller sees", 1.0, || {
        EXTENDED.product.controllers()[0].metric("subset_unready_pods", &[&ns.name, "subset=\"b\""])
    });
    let ready =
        json!({"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    ns.patch_status("Pod", &new.id.name, json!({"conditions": [ready]}));
    ns.expect_condition(KIND, "Ready", "Moving", "would remove an unready pod");

    annotate(&ns, &busy, json!({"karpenter.sh/do-not-disrupt": null}));
    ns.expect_event("MoveWithdrawn", &old);
    let pods = ns.pods();
    assert!(pods.iter().all(|pod| pod.uid != busy.uid && !pod.retiring));
    assert!(pods.iter().any(|pod| pod.id.name == old));
}
