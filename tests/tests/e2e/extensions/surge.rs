//! Moves that start the replacement first.

use serde_json::{Value, json};
use spread_core::{
    api::marks,
    objects::{Phase, Pod},
};
use spread_tests::{
    Namespace, Sandbox,
    availability::Availability,
    eventually, eventually_eq,
    manifests::{object, subsets, with, workload},
    sandbox::UNREADY,
    servers::{Servers, reply},
};

use super::{EXTENDED, autoscaler::Autoscaler, out_of_shape, rebalancer, rebalancer::budget};
use crate::{adaptive::without_nodes, exclusive::exclusive};

const KIND: &str = "Rebalancer";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

pub fn surging(spec: Value) -> Value {
    object(KIND, with(json!({"workloadSpread": "web", "minReadySeconds": 0}), spec))
}

/// A namespace whose pods have all fallen back from subset `a`, which has no node and soon reopens.
fn fallen_back(sandbox: &Sandbox, pods: u64) -> Namespace<'_> {
    let ns = without_nodes(sandbox, "Deployment", &format!("{pods} -"), 1);
    ns.create(&workload("Deployment", pods));
    ns.expect_shape(&format!("0/{pods}"));
    ns.await_ready("web", pods as usize);
    ns
}

/// Makes the replacements never ready, so that a move stays open.
pub fn stuck(sandbox: &Sandbox, pods: u64) -> Namespace<'_> {
    let ns = out_of_shape(sandbox, pods, 0);
    let mut never_ready = subsets(&format!("{pods} -"));
    never_ready[0]["patch"] = json!({"metadata": {"labels": {UNREADY: "true"}}});
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": never_ready}}));
    ns
}

#[track_caller]
pub fn await_replacement(ns: &Namespace<'_>) -> Pod {
    eventually("a replacement that runs", || {
        let mut waiting = ns.pods().into_iter().filter(|pod| pod.replaces().is_some());
        waiting
            .find(|pod| pod.phase == Phase::Running)
            .ok_or_else(|| ns.get(KIND, "web")["status"].to_string())
    })
}

#[test]
fn a_single_replica_under_a_budget_moves_to_a_pool_that_had_no_node() {
    let ns = fallen_back(&EXTENDED, 1);
    ns.create(&budget(1));
    let (servers, autoscaler) = (Servers::start(&ns, 8080, |_| None), Autoscaler::start(&ns, 1, 1));
    let generation = ns.get("Deployment", "web")["metadata"]["generation"].take();
    ns.expect("Deployment", "/status/availableReplicas", json!(1));
    let available = Availability::watch(&ns);
    ns.create(&surging(json!({})));
    ns.expect_event("PodMoved", "from b to a");
    ns.expect_counted("1/0");
    available.assert_kept();
    ns.expect_condition(KIND, "Ready", "InShape", "");
    assert_eq!((servers.record().fewest_ready, autoscaler.nodes()), (Some(1), 1));
    assert_eq!(ns.get("Deployment", "web")["metadata"]["generation"], generation);
}

#[test]
fn under_adaptive_an_eviction_asks_for_an_empty_pool_too() {
    let ns = fallen_back(&EXTENDED, 2);
    let _autoscaler = Autoscaler::start(&ns, 2, 1);
    ns.create(&rebalancer(Value::Null));
    ns.expect_shape("2/0");
}

#[test]
#[ignore = "slow: moves 200 pods"]
fn two_hundred_pods_come_home_in_waves_and_the_ready_ones_never_drop() {
    let sandbox = exclusive();
    let ns = fallen_back(&sandbox, 200);
    // The autoscaler must be able to answer in time on a busy machine.
    let adaptive = json!({"rescheduleCriticalSeconds": 60});
    ns.patch("WorkloadSpread", json!({"spec": {"scheduleStrategy": {"adaptive": adaptive}}}));
    let (servers, autoscaler) =
        (Servers::start(&ns, 8080, |_| None), Autoscaler::start(&ns, 50, 9));
    let started = std::time::Instant::now();
    ns.create(&surging(json!({"maxMoves": "10%"})));
    let mut widths = Vec::new();
    for moved in (20..=200).step_by(20) {
        eventually(&format!("{moved} moves"), || {
            let status = ns.get(KIND, "web")["status"].take();
            widths.extend(status["surge"]["moves"].as_array().map(Vec::len));
            (status["moved"].as_u64() >= Some(moved))
                .then_some(())
                .ok_or_else(|| status.to_string())
        });
    }
    ns.expect_counted("200/0");
    println!("200 pods are home after {:.0?}", started.elapsed());
    assert_eq!((widths[0], widths.iter().max()), (1, Some(&20)));
    eventually_eq("the pods that went", 200, || servers.record().gone.len());
    assert_eq!((servers.record().fewest_ready, autoscaler.nodes()), (Some(200), 4));
}

#[test]
#[ignore = "slow: waits for two moves to fail"]
fn a_destination_that_stays_full_costs_no_running_pod_and_few_attempts() {
    let ns = fallen_back(&EXTENDED, 3);
    let (running, _autoscaler) = (ns.uids(), Autoscaler::start(&ns, 0, 1));
    ns.create(&surging(json!({"maxMoves": 3})));
    for (setbacks, pause) in [(1, "30s"), (2, "1m")] {
        ns.expect_event("MoveFailed", &format!("; backing off for {pause}"));
        eventually_eq("the pods", running.clone(), || ns.uids());
        assert!(ns.pods().iter().all(|pod| pod.replacement.is_none()));
        assert_eq!(ns.get(KIND, "web")["status"]["setbacks"], setbacks);
        ns.patch_status(KIND, "web", json!({"notBefore": null}));
    }
}

#[test]
fn whatever_ends_a_move_early_leaves_no_extra_pod() {
    let roll = json!({"spec": {"template": {"metadata": {"labels": {"v": "2"}}}}});
    type End<'a> = &'a (dyn Fn(&Namespace<'_>) + Sync);
    let ends: [(End<'_>, usize); 6] = [
        (&|ns| ns.delete(KIND, "web"), 2),
        (&|ns| ns.delete("WorkloadSpread", "web"), 2),
        (&|ns| drop(ns.patch(KIND, json!({"spec": {"paused": true}}))), 2),
        (&|ns| drop(ns.patch("Deployment", roll.clone())), 3),
        (&|ns| ns.scale("Deployment", 0), 0),
        (&|ns| ns.delete("Deployment", "web"), 0),
    ];
    std::thread::scope(|scope| {
        for (end, left) in ends {
            scope.spawn(move || {
                let ns = stuck(&EXTENDED, 2);
                let running = ns.uids();
                ns.create(&surging(json!({})));
                await_replacement(&ns);
                end(&ns);
                eventually_eq("the pods, and those in a ReplicaSet", (left, left), || {
                    let pods = ns.pods();
                    (pods.len(), pods.iter().filter(|pod| pod.replaces().is_none()).count())
                });
                assert!(left == 0 || running.is_subset(&ns.uids()));
            });
        }
    });
}

#[test]
fn no_pod_goes_for_a_replacement_on_a_lost_node_or_follows_one_that_has_failed() {
    let ns = fallen_back(&EXTENDED, 2);
    let never_ready = json!([{"op": "add", "path": "/spec/subsets/0/patch", "value": {"metadata": {"labels": {UNREADY: "true"}}}}]);
    ns.kubectl(&["patch", "ws", "web", "--type=json", "-p", &never_ready.to_string()]).unwrap();
    crate::reserve_node(&ns);
    ns.create(&with(budget(0), json!({"spec": {"minAvailable": null, "maxUnavailable": 0}})));
    ns.create(&surging(json!({})));
    let new = await_replacement(&ns).id.name;
    let set_ready = |status: &str| {
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": "2020-01-01T00:00:00Z"});
        ns.patch_status("Pod", &new, json!({"conditions": [ready]}));
    };
    ns.kubectl(&["cordon", &ns.name]).unwrap();
    ns.expect_condition("WorkloadSpread", "NodesMatched", "NoUsableNode", "");
    set_ready("True");
    ns.expect("PodDisruptionBudget", "/status/currentHealthy", json!(3));
    ns.patch(KIND, json!({"spec": {"minReadySeconds": 3600}}));
    ns.expect_condition(KIND, "Ready", "Moving", "waiting for its replacement to be available");
    ns.kubectl(&["uncordon", &ns.name]).unwrap();
    ns.expect(KIND, "/status/moved", json!(1));

    set_ready("False");
    ns.expect_condition(KIND, "Ready", "PodsUnavailable", "");
    ns.patch(KIND, json!({"spec": {"minReadySeconds": 0}}));
    ns.expect_condition(KIND, "Ready", "PodsUnavailable", "the pods of subset a");
    assert_eq!(ns.shape(), "1/1");
}

#[test]
fn a_workload_that_forbids_surge_is_told_so_and_a_protected_pod_is_passed_over() {
    let ns = out_of_shape(&EXTENDED, 3, 3);
    let mark = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    ns.api.patch(&ns.path("Pod", &ns.pods()[0].id.name), &mark).unwrap();
    let set = |strategy: Value| ns.patch("Deployment", json!({"spec": {"strategy": strategy}}));
    set(json!({"type": "Recreate", "rollingUpdate": null}));
    ns.create(&surging(json!({})));
    ns.expect_condition(
        KIND,
        "Ready",
        "SurgeForbidden",
        "its strategy is Recreate, or its maxSurge is 0",
    );
    set(json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1}}));
    ns.expect_condition(KIND, "Ready", "PodsLeftAlone", "ask not to be evicted");
    ns.expect_shape("2/1");
}

/// A policy for this namespace alone, with Rebalancers that wait for nothing.
fn policy(ns: &Namespace<'_>, limits: &str) -> Value {
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": ns.name}});
    let spec = json!({"namespaceSelector": selector, "template": {"subsets": subsets(limits)}, "rebalance": {"minReadySeconds": 0}});
    with(object(KIND, spec), json!({"kind": "SpreadPolicy", "metadata": {"name": ns.name}}))
}

#[test]
fn a_policy_says_when_one_of_its_rebalancers_fails() {
    let ns = Namespace::new(&EXTENDED);
    let reasons = || {
        let path = format!("/apis/workloadspread.io/v1alpha1/spreadpolicies/{}", ns.name);
        let status = ns.api.get(&path).unwrap()["status"].take();
        let problems = status["problems"].as_array().into_iter().flatten();
        let all = [0, 1].map(|i| &status["conditions"][i]).into_iter().chain(problems);
        Vec::from_iter(all.filter_map(|one| one["reason"].as_str())).join(" ")
    };
    ns.apply(&policy(&ns, "0 -")).unwrap();
    ns.create(&with(
        workload("Deployment", 1),
        json!({"spec": {"strategy": {"type": "Recreate"}, "template": {"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}}}}),
    ));
    ns.await_ready("web", 1);

    let unanswered = json!({"port": 8080, "steps": [{"path": "/drain"}]});
    ns.apply(&with(policy(&ns, "1 -"), json!({"spec": {"rebalance": {"drain": unanswered}}})))
        .unwrap();
    eventually_eq("the policy", "Enforcing NoFailures SurgeForbidden", reasons);
    ns.patch("Deployment", json!({"spec": {"strategy": {"type": "RollingUpdate"}}}));
    eventually_eq("the policy", "Enforcing RebalancersNotReady HookFailed", reasons);
    let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    eventually_eq("the policy", "Enforcing NoFailures", reasons);
}

#[test]
fn a_policy_gives_each_deployment_a_rebalancer_that_goes_with_it() {
    let ns = Namespace::new(&EXTENDED);
    ns.apply(&policy(&ns, "0 -")).unwrap();
    ns.create(&workload("Deployment", 1));
    let subsets = || {
        Vec::from_iter(
            ns.pods().iter().filter_map(|pod| pod.labels.get(marks::SUBSET).map(String::from)),
        )
    };
    eventually_eq("the pods' subsets", ["b"], subsets);
    ns.apply(&policy(&ns, "1 -")).unwrap();
    ns.expect_event("PodsLeftAlone", "their workload's only one");
    let safe = json!({"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}});
    ns.api.patch(&ns.path("Pod", &ns.pods()[0].id.name), &safe).unwrap();
    eventually_eq("the pods' subsets", ["a"], subsets);
    assert_eq!(ns.list(KIND)[0]["spec"]["strategy"], "Surge");

    let spread = ns.list(KIND)[0]["spec"]["workloadSpread"].take();
    ns.apply(&surging(json!({"workloadSpread": spread}))).unwrap();
    let names =
        || Vec::from_iter(ns.list(KIND).into_iter().map(|mut one| one["metadata"]["name"].take()));
    eventually_eq("a team's own", ["web"], names);
    ns.delete(KIND, "web");
    eventually_eq("the policy's", [spread], names);
    ns.delete("Deployment", "web");
    eventually_eq("the Rebalancers", 0, || ns.list(KIND).len());
}
