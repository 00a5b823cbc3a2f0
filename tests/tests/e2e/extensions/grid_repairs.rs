//! A grid after its StatefulSet was deleted, its undo failed, or its template was withdrawn.

use std::sync::atomic::Ordering;

use serde_json::json;
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{object, with},
    servers::{Servers, reply},
};

use super::{
    EXTENDED,
    grid::{KIND, expect_units, grid, units},
    grid_drains::draining,
    grid_members::{gated, nowhere, pods, size},
};

#[test]
fn a_stateful_set_that_is_deleted_in_mid_drain_comes_back_with_all_its_members() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&draining(json!({"template": {"replicas": 3}})));
    expect_units(&ns, "a Ready 3/3; 1 1 1");
    let (servers, is_open) = gated(&ns);
    ns.patch(KIND, json!({"spec": {"template": {"replicas": 1}}}));
    servers.await_calls("/drain", 1);

    ns.delete("StatefulSet", "web-a");
    eventually_eq("the pods that went", 3, || servers.record().gone.len());
    ns.await_ready("web", 3);
    assert_eq!(size(&ns, "web-a"), 3);
    is_open.store(true, Ordering::Relaxed);
    expect_units(&ns, "a Ready 1/1; 1 1 1");
    assert_eq!(pods(&servers, "/drain"), ["web-a-2", "web-a-1"]);
}

#[test]
fn a_member_that_finds_a_disk_may_hold_data_although_it_never_started() {
    let ns = Namespace::new(&EXTENDED);
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    let kept = json!({"metadata": {"name": "data-web-a-1"}, "spec": {"volumeName": "kept"}});
    ns.create(&with(object("PersistentVolumeClaim", claim.clone()), kept));
    let claims = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    ns.create(&draining(json!({"template": {"replicas": 3, "volumeClaimTemplates": claims}})));
    ns.expect(KIND, "/status/units/0/neverStarted", json!([0, 2]));

    ns.patch(KIND, json!({"spec": {"template": {"replicas": 1}, "drain": {"timeoutSeconds": 1}}}));
    ns.expect_condition(KIND, "Ready", "DrainTimedOut", "Pod web-a-1: it may hold data");
    assert_eq!(size(&ns, "web-a"), 2);
    ns.delete(KIND, "web");
}

#[test]
fn a_unit_is_not_drained_towards_one_whose_undo_fails() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&draining(json!({"units": units(&["a", "b"]), "template": {"replicas": 1}})));
    expect_units(&ns, "a Ready 1/1; b Ready 1/1; 2 2 2");
    let servers =
        Servers::start(&ns, 8080, |call| reply(if call.path == "/undo" { 500 } else { 200 }, ""));
    ns.patch(KIND, json!({"spec": {"units": units(&["a"])}}));
    expect_units(&ns, "a Ready 1/1; 1 1 1");

    ns.patch(KIND, json!({"spec": {"units": units(&["b"])}}));
    servers.await_calls("/undo", 2);
    let waits = "it goes once the units that stay are ready, which b is not";
    ns.expect(KIND, "/status/units/0/message", json!(waits));
    assert_eq!(pods(&servers, "/drain"), ["web-b-0"]);
}

#[test]
fn without_a_hook_a_broken_template_is_reverted_too_and_so_is_a_first_one() {
    let ns = Namespace::new(&EXTENDED);
    let mend = json!({"spec": {"template": {"template": {"spec": {"nodeSelector": null}}}}});
    ns.create(&grid(json!({"units": units(&["a"]), "template": {"template": nowhere()}})));
    eventually_eq("the pods", 1, || ns.pods().len());
    ns.patch(KIND, mend.clone());
    expect_units(&ns, "a Ready 2/2; 1 1 1");

    let first = ns.get("Pod", "web-a-0")["metadata"]["uid"].take();
    ns.patch(KIND, json!({"spec": {"template": {"template": nowhere()}}}));
    eventually_eq("the pods that wait", 1, || {
        ns.pods().iter().filter(|pod| pod.unschedulable.is_some()).count()
    });
    ns.patch(KIND, mend);
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    assert_eq!(ns.get("Pod", "web-a-0")["metadata"]["uid"], first);
}

#[test]
fn a_revert_gets_through_to_a_unit_whose_pods_are_all_down() {
    for (make, size_before) in [(draining as fn(_) -> _, 3), (draining, 2), (grid, 3)] {
        let ns = Namespace::new(&EXTENDED);
        let release = |name: &str, replicas: u64| {
            let template = json!({"metadata": {"labels": {"release": name}}});
            json!({"units": units(&["a"]), "template": {"replicas": replicas, "template": template}})
        };
        ns.create(&make(release("bad", 3)));
        expect_units(&ns, "a Ready 3/3; 1 1 1");
        let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
        ns.pods().iter().for_each(|pod| ns.set_ready(&pod.id.name, false));
        expect_units(&ns, "a Unready 0/3; 1 0 0");
        ns.patch(KIND, json!({"spec": release("good", size_before)}));
        expect_units(&ns, &format!("a Ready {size_before}/{size_before}; 1 1 1"));
    }
}

#[test]
fn each_pod_that_comes_back_is_undone_by_the_hook_that_drained_it() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&draining(json!({"template": {"replicas": 3}})));
    expect_units(&ns, "a Ready 3/3; 1 1 1");
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    let other = json!({"steps": [{"path": "/leave"}], "undo": [{"path": "/join"}]});
    for (size, drain) in [(2, json!({})), (1, other), (3, json!({}))] {
        ns.patch(KIND, json!({"spec": {"template": {"replicas": size}, "drain": drain}}));
        expect_units(&ns, &format!("a Ready {size}/{size}; 1 1 1"));
    }
    assert_eq!([pods(&servers, "/join"), pods(&servers, "/undo")], [["web-a-1"], ["web-a-2"]]);
}
