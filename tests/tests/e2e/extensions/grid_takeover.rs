//! A grid takes a pod out only if others can carry on, and remembers whom it has drained.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::with,
    sandbox::{Options, Product, UNREADY},
    servers::{Servers, reply},
};

use super::{
    EXTENDED,
    grid::{KIND, expect_units, grid, names, units},
};

fn drain() -> Value {
    let steps = json!([{"method": "POST", "path": "/drain", "body": "${peers}"}]);
    json!({"port": 8080, "steps": steps, "undo": [{"path": "/undo"}]})
}

fn edit_pods(ns: &Namespace<'_>, pod: Value) {
    ns.patch(KIND, json!({"spec": {"template": {"template": pod}}}));
}

#[test]
fn a_units_only_pod_is_drained_towards_the_other_units_and_never_towards_nobody() {
    let ns = Namespace::new(&EXTENDED);
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    let spec = json!({"units": units(&["a", "b"]), "template": {"replicas": 1}, "maxUpdatingUnits": "100%", "drain": drain()});
    ns.create(&grid(spec));
    expect_units(&ns, "a Ready 1/1; b Ready 1/1; 2 2 2");
    edit_pods(&ns, json!({"metadata": {"labels": {"release": "2"}}}));
    expect_units(&ns, "a Ready 1/1; b Ready 1/1; 2 2 2");
    let drains = || Vec::from_iter(servers.calls("/drain").iter().map(|call| call.json()));
    assert_eq!(drains(), [json!(["web-b-0"]), json!(["web-a-0"])]);

    ns.patch(KIND, json!({"spec": {"units": [{"name": "a", "replicas": 0}]}}));
    ns.expect_condition(KIND, "Ready", "HookFailed", "no other pod is ready to take over its work");
    ns.expect(KIND, "/status/units/1/message", json!("it goes once a unit that stays has pods"));
    assert_eq!((drains().len(), ns.pods().len()), (2, 2));
}

#[test]
fn a_bad_template_reaches_one_unit_and_one_that_lacks_its_secret_reaches_none() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&grid(json!({"units": units(&["a", "b", "c"]), "template": {"replicas": 1}})));
    expect_units(&ns, "a Ready 1/1; b Ready 1/1; c Ready 1/1; 3 3 3");
    let running = ns.uids();
    edit_pods(
        &ns,
        json!({"spec": {"volumes": [{"name": "key", "secret": {"secretName": "key"}}]}}),
    );
    ns.expect_condition(KIND, "Ready", "UnitFailed", "need Secret key, which does not exist");
    ns.expect(KIND, "/status/units/0/hasTurn", json!(true));
    edit_pods(&ns, json!({"metadata": {"labels": {UNREADY: "true"}}}));
    expect_units(&ns, "a Failed 1/1; b Failed 1/1; c Failed 1/1; 3 3 0");
    assert_eq!(ns.uids(), running);

    ns.create(&json!({"kind": "Secret", "metadata": {"name": "key"}}));
    expect_units(&ns, "a Unready 0/1; b Updating 1/1; c Updating 1/1; 3 2 0");
    assert_eq!(ns.uids().intersection(&running).count(), 2);
}

#[test]
fn a_service_account_must_exist_also_for_a_new_stateful_set_and_can_be_taken_away() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&grid(json!({"units": units(&["a"]), "template": {"replicas": 1}})));
    expect_units(&ns, "a Ready 1/1; 1 1 1");
    let running = ns.uids();
    edit_pods(&ns, json!({"spec": {"serviceAccountName": "web"}}));
    ns.expect_condition(
        KIND,
        "Ready",
        "UnitFailed",
        "need ServiceAccount web, which does not exist",
    );
    ns.kubectl(&["delete", "sts", "web-a", "--cascade=orphan"]).unwrap();
    ns.patch(KIND, json!({"spec": {"maxUpdatingUnits": 2}}));
    ns.expect_condition(KIND, "Ready", "UnitFailed", "need ServiceAccount web");
    assert_eq!((ns.uids(), ns.list("StatefulSet").len()), (running, 0));

    let expect_account = |name: &str| {
        eventually_eq("the pod's account", [name], || {
            Vec::from_iter(
                ns.list("Pod").iter().map(|pod| pod["spec"]["serviceAccountName"].clone()),
            )
        })
    };
    ns.create(&json!({"kind": "ServiceAccount", "metadata": {"name": "web"}}));
    expect_account("web");
    edit_pods(&ns, json!({"spec": {"serviceAccountName": null}}));
    expect_account("default");
}

#[test]
fn made_again_from_its_file_it_undoes_the_drain_of_a_member_that_comes_back() {
    for cascade in ["orphan", "background"] {
        let ns = Namespace::new(&EXTENDED);
        let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
        let mut file = grid(json!({"units": units(&["a"]), "drain": drain()}));
        // Without its StatefulSet, only a disk tells of a former member.
        if cascade == "background" {
            let storage = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ns.name});
            for i in 0..2 {
                let disk = json!({"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}});
                let volume = json!({"metadata": {"name": format!("{}-{i}", ns.name)}, "spec": with(storage.clone(), disk)});
                ns.api.create("/api/v1/persistentvolumes", &volume).unwrap();
            }
            let claim = with(storage, json!({"resources": {"requests": {"storage": "1Gi"}}}));
            file["spec"]["template"]["volumeClaimTemplates"] =
                json!([{"metadata": {"name": "data"}, "spec": claim}]);
        }
        ns.create(&file);
        expect_units(&ns, "a Ready 2/2; 1 1 1");
        ns.patch(KIND, json!({"spec": {"template": {"replicas": 1}}}));
        ns.expect(KIND, "/status/drainedPods", json!(["web-a-1"]));
        eventually_eq("the StatefulSet's note", true, || {
            ns.get("StatefulSet", "web-a")["metadata"]["annotations"]
                .to_string()
                .contains("web-a-1")
        });
        ns.kubectl(&["delete", KIND, "web", &format!("--cascade={cascade}")]).unwrap();
        eventually_eq("its pods", usize::from(cascade == "orphan"), || names(&ns, "Pod").len());
        assert!(servers.calls("/undo").is_empty());

        ns.create(&file);
        eventually_eq("its undo", true, || {
            servers.calls("/undo").iter().any(|call| call.pod == "web-a-1")
        });
        expect_units(&ns, "a Ready 2/2; 1 1 1");
    }
}

#[test]
#[ignore = "slow: removes a kind, and so takes a control plane"]
fn clean_releases_a_kind_that_was_disabled_in_mid_drain_and_the_guard_returns_with_the_kind() {
    let sandbox = Sandbox::start(Options::extended());
    let toggle = |is_on: bool| {
        let value = format!("--set=statefulGrid.enabled={is_on}");
        Product::helm(&sandbox, "upgrade", &[&Product::chart(), "--reuse-values", &value]);
        sandbox.product.start_controller(&sandbox);
    };
    let expect_guard = || {
        let ns = Namespace::new(&sandbox);
        eventually("the grid", || {
            ns.apply(&grid(json!({"units": units(&["a"]), "drain": drain()})))
        });
        expect_units(&ns, "a Ready 2/2; 1 1 1");
        let scale = format!("{}/scale?dryRun=All", ns.path("StatefulSet", "web-a"));
        eventually("the refusal", || {
            match ns.api.patch(&scale, &json!({"spec": {"replicas": 0}})) {
                Err(refusal) if refusal.message.contains("change replicas in the grid") => Ok(()),
                other => Err(format!("{other:?}")),
            }
        });
        ns
    };
    let ns = expect_guard();
    // Nothing answers the hook, so the drain stays open.
    ns.patch(KIND, json!({"spec": {"template": {"replicas": 1}}}));
    ns.expect(KIND, "/status/units/0/drain/phase", json!("Draining"));

    toggle(false);
    ns.delete(KIND, "web");
    let printed = ns.kubectl(&["spread", "clean"]).unwrap();
    assert!(printed.contains(&format!("StatefulGrid {}/web released", ns.name)), "{printed}");
    assert!(ns.list(KIND).is_empty());

    toggle(true);
    expect_guard();
}
