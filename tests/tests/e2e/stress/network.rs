//! A network between us and the API server that is long, forgetful or cut.

use std::time::{Duration, Instant};

use serde_json::json;
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{named_spread, spread, workload},
    sandbox::Cluster,
};

use super::{events, reviews, try_pod_of};

fn linked(replicas: u32) -> Sandbox {
    let cluster = Cluster::start(true);
    cluster.link();
    Sandbox::on(cluster, vec![format!("--set=webhook.replicas={replicas}")])
}

#[test]
#[ignore = "slow: replaces 240 pods at a set rate"]
fn pods_are_replaced_under_steady_deletions_however_far_the_api_server_is() {
    const DELETIONS: usize = 120;
    let sandbox = linked(3);
    let ns = Namespace::spreading(&sandbox, "Deployment", "40 40 -", 130, "40/40/50");
    let status_writes = || {
        let labels = ["resource=\"workloadspreads\"", "subresource=\"status\"", "code=\"200\""];
        sandbox.api.metric("apiserver_request_total", &labels)
    };
    for round_trip in [20, 300].map(Duration::from_millis) {
        ns.expect_counted("40/40/50");
        sandbox.link().set_round_trip(round_trip);
        let (old, writes, started) = (ns.pods(), status_writes(), Instant::now());
        for (i, pod) in old.iter().take(DELETIONS).enumerate() {
            let due = Duration::from_secs(i as u64) / 15;
            std::thread::sleep(due.saturating_sub(started.elapsed()));
            if i % 2 == 0 {
                ns.delete("Pod", &pod.id.name)
            } else {
                drop(ns.evict(&pod.id.name).unwrap())
            }
        }
        let (took, replaced) = (started.elapsed(), ns.pods().len() + DELETIONS - old.len());
        ns.expect_shape("40/40/50");
        println!(
            "at {round_trip:?}: {replaced} of {DELETIONS} replaced in {took:.1?}, all in {:.1?}, with {} status writes",
            started.elapsed(),
            status_writes() - writes
        );
        assert_eq!(events(&ns, "FailedCreate"), [""; 0]);
    }

    // No answer to a deletion depends on the API server.
    sandbox.link().forget_connections();
    let pods = ns.pods();
    ns.delete("Pod", &pods[0].id.name);
    ns.evict(&pods[1].id.name).unwrap();
    assert_eq!(reviews(&sandbox, "/validate-pod", "unchecked"), 0.0);
}

/// A namespace with a Deployment that the webhook knows to have no spread, beside others' spreads.
fn beside_a_spread(sandbox: &Sandbox) -> Namespace<'_> {
    let ns = Namespace::new(sandbox);
    ns.create(&named_spread("other", "Job", "-"));
    // Only beside more than eight does the webhook label pods that are not ours.
    (0..8).for_each(|i| drop(ns.create(&named_spread(&format!("other-{i}"), "Job", "-"))));
    ns.create(&workload("Deployment", 1));
    ns.await_ready("web", 1);
    ns.scale("Deployment", 0);
    ns.await_ready("web", 0);
    ns
}

#[test]
#[ignore = "slow: waits for a silent watch to time out"]
fn a_silent_watch_is_noticed_and_meanwhile_no_pod_is_marked_as_checked() {
    let sandbox = linked(1);
    let (ns, webhook) = (beside_a_spread(&sandbox), sandbox.product.webhooks().remove(0));
    let is_checked =
        || try_pod_of(&ns, "unrelated").unwrap()["metadata"]["labels"][marks::CHECKED] == "true";
    assert!(is_checked());

    sandbox.link().set_cut(true);
    sandbox.link().forget_connections();
    let silenced = Instant::now();
    eventually("the replica to turn unready", || match webhook.get("admin", "/readyz") {
        Err(why) if why.contains("the watch of WorkloadSpreads is broken") => Ok(()),
        other => Err(format!("{other:?}")),
    });
    println!("the silence was noticed after {:.1?}", silenced.elapsed());
    for _ in 0..10 {
        assert!(!is_checked());
    }
    let address = format!("https://127.0.0.1:{}/: client error (Connect): ", sandbox.link().port);
    eventually_eq("the log has the address and a cause", true, || {
        webhook.process.log().contains(&address)
    });
    assert_eq!(webhook.process.log().matches("admitted unchecked").count(), 2);

    ns.create(&spread("Deployment", "2 -"));
    ns.scale("Deployment", 3);
    ns.expect_event("FailedCreate", "its webhook did not see it");
    sandbox.link().set_cut(false);
    sandbox.product.start_controller(&sandbox);
    ns.expect_shape("2/1");
}

#[test]
#[ignore = "slow: waits for silent connections to time out"]
fn both_processes_outlive_connections_that_all_fall_silent() {
    let sandbox = linked(1);
    let ns = Namespace::spreading(&sandbox, "Deployment", "20 -", 30, "20/10");
    sandbox.link().forget_connections();
    ns.scale("Deployment", 32);
    ns.expect_shape("20/12");
    ns.expect_counted("20/12");
    sandbox.product.pods().iter().for_each(|pod| pod.process.assert_running());
}

#[test]
#[ignore = "slow: restarts the control plane"]
fn a_restored_etcd_brings_back_a_spread_and_its_pods_are_placed() {
    let sandbox = linked(1);
    let ns = beside_a_spread(&sandbox);
    ns.create(&spread("Deployment", "2 -"));
    ns.expect_counted("0/0");
    sandbox.back_up_etcd();
    ns.delete("WorkloadSpread", "web");
    // Enough that the restored cluster does not soon pass the version that our watch has reached.
    for i in 0..300 {
        let touched = json!({"metadata": {"annotations": {"touched": i.to_string()}}});
        ns.api.patch(&ns.path("WorkloadSpread", "other"), &touched).unwrap();
    }
    ns.scale("Deployment", 1);
    ns.await_ready("web", 1);

    sandbox.restore_etcd();
    sandbox.product.start_controller(&sandbox);
    ns.scale("Deployment", 3);
    ns.expect_shape("2/1");
    assert!(ns.pods().iter().all(|pod| pod.own_record_key().is_some()), "none was merely adopted");
}
