//! What whoever is on call can see and do.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{object, spread, with},
};

use super::{POLICIES, SANDBOX, Team, ZONES};
use crate::extensions::EXTENDED;

/// Runs the plugin, and returns all that it printed.
fn attempt(ns: &Namespace<'_>, args: &str) -> Result<String, String> {
    let args = Vec::from_iter(["spread"].into_iter().chain(args.split(' ')));
    let done = ns.kubectl_command(&args).output().unwrap();
    let printed = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
    if done.status.success() { Ok(printed) } else { Err(printed) }
}

#[test]
fn a_namespaces_admin_sees_what_happens_and_can_pause_and_nothing_else() {
    let team = Team::new(&SANDBOX);
    team.kubectl(&["create", "rolebinding", "admin", "--clusterrole=admin", "--user=ann"]).unwrap();
    let admin = |args: &str| attempt(&team, &format!("{args} --as=ann"));
    let expect = |args: &str, text: &str| {
        eventually(text, || match admin(args)? {
            printed if printed.contains(text) => Ok(printed),
            printed => Err(printed),
        })
    };
    team.cordon("spot", &ZONES, true);
    team.create(&team.app("web", 3));
    let adopted = team.await_ready("web", 3).remove(0).id.name.clone();
    let wait = json!({"adaptive": {"rescheduleCriticalSeconds": 600}});
    team.cordon("spot", &ZONES, false);
    team.enforce(json!({"spec": {"template": {"scheduleStrategy": wait}}}));
    team.expect_balanced("ShapeDrifted", 3);
    team.cordon("spot", &ZONES, true);
    team.scale("Deployment", 4);

    let shown = expect("status deploy/web", "0/2  ░░   1 pending, due to fall back in 9m");
    assert!(shown.contains("across: zone-") && !shown.contains("fell back"), "{shown}");
    let policy = format!("policy/{}", team.name);
    let shown = expect(&format!("status {policy}"), "1 in spot, due to fall back in 9m");
    assert!(shown.contains("on-demand=3/2 spot=0/2"), "{shown}");
    let described = || team.kubectl(&["describe", "deploy", "web"]).unwrap();
    eventually_eq("the workload's event", true, || described().contains("PodsAdopted"));
    let events = expect("events --since 10m", "PodsAdopted  Deployment web  Adopted web-");
    assert_eq!(events.matches(&adopted).count(), 1, "{events}");

    admin("pause deploy/web").unwrap();
    team.await_ready("web", 4);
    admin("resume deploy/web").unwrap();
    team.plugin(&format!("pause {policy}")).unwrap();
    team.expect_status(&team.name, "Paused", json!({"covered": 1}));
    assert!(admin("resume deploy/web").unwrap_err().contains("its policy sets that"));
    admin("pause deploy/web").unwrap();
    team.plugin(&format!("resume {policy}")).unwrap();
    team.expect_status(&team.name, "Enforcing", json!({"covered": 1}));
    team.expect_balanced("Paused", 4);
    for args in ["resume deploy/web", "pause --all", "resume --all"] {
        assert!(!admin(args).unwrap().contains("unchanged"));
    }

    // A Role that the admin makes gives no more than the admin has. With the right to patch the target,
    // only one admission policy refuses, and so the message is certain.
    let role =
        ["create", "role", "own", "--verb=get,patch", "--resource=workloadspreads,deployments"];
    team.kubectl(&[&role[..], &["--as=ann"]].concat()).unwrap();
    team.kubectl(&["create", "rolebinding", "own", "--role=own", "--user=bot", "--as=ann"])
        .unwrap();
    let refusal = "may only pause and resume this WorkloadSpread";
    assert!(admin("close spot deploy/web").unwrap_err().contains(refusal));
    let name = team.spread_name();
    for (user, patch) in [
        ("--as=ann", json!({"metadata": {"labels": {marks::POLICY: null}}})),
        ("--as=ann", json!({"metadata": {"finalizers": ["example.io/keep"]}})),
        ("--as=ann", json!({"metadata": {"annotations": {marks::GENERATED: "{}"}}})),
        ("--as=bot", json!({"spec": {"paused": true, "balanceAcross": null}})),
    ] {
        let patch = patch.to_string();
        let error = team.kubectl(&["patch", "ws", &name, "--type=merge", "-p", &patch, user]);
        assert!(error.as_ref().is_err_and(|error| error.contains(refusal)), "{patch}: {error:?}");
    }
}

#[test]
fn closures_and_a_freeze_outlast_each_other_and_an_apply_of_the_original_files() {
    let team = Team::new(&EXTENDED);
    let named = |one| with(one, json!({"metadata": {"name": "own"}}));
    let own =
        with(spread("Deployment", "1 1 1 1 -"), json!({"spec": {"targetRef": {"name": "own"}}}));
    let rebalancer = object("Rebalancer", json!({"workloadSpread": "own"}));
    let policy = team.policy(json!({"spec": {"rebalance": {"minReadySeconds": 0}}}));
    let files = json!({"apiVersion": "v1", "kind": "List", "items": [named(own), named(rebalancer), policy]});
    let path = team.sandbox().processes.folder().join(format!("{}.json", team.name));
    std::fs::write(&path, files.to_string()).unwrap();
    let apply = |how: &str| team.kubectl(&["apply", how, "-f", path.to_str().unwrap()]).unwrap();
    apply("--server-side=false");
    team.create(&team.app("own", 0));
    team.create(&team.app("web", 4));
    team.expect_pools([2, 2]);
    eventually_eq("the lines of idle Rebalancers", false, || {
        team.plugin("status deploy/web").unwrap().contains("Rebalancer")
    });

    // Whoever is on call may write our kinds, and has none of the rights that those use.
    let kinds = "--resource=workloadspreads,rebalancers,spreadpolicies";
    let (role, user) = (format!("--clusterrole={}", team.name), format!("--user={}", team.name));
    team.kubectl(&["create", "clusterrole", &team.name, "--verb=list,patch", kinds]).unwrap();
    team.kubectl(&["create", "clusterrolebinding", &team.name, &role, &user]).unwrap();
    let on_call = |args: &str| attempt(&team, &format!("{args} --as={}", team.name));
    let policy = format!("policy/{}", team.name);
    eventually("the right to freeze", || on_call(&format!("freeze own {policy}")));
    assert!(on_call(&format!("thaw {policy}")).unwrap_err().contains("may not patch deployments"));
    on_call(&format!("close spot {policy}")).unwrap();
    std::thread::scope(|threads| {
        for subset in ["a", "b", "c", "d"] {
            threads.spawn(move || on_call(&format!("close {subset} own")).unwrap());
        }
    });

    apply("--server-side=false");
    apply("--server-side");
    let mut closed: Vec<String> =
        serde_json::from_value(team.spreads()["own"]["spec"]["closedSubsets"].clone()).unwrap();
    closed.sort();
    assert_eq!(closed, ["a", "b", "c", "d"]);
    let spec = team.api.get(&format!("{POLICIES}/{}", team.name)).unwrap()["spec"].take();
    assert_eq!(
        json!([spec["closedSubsets"], spec["rebalance"]["paused"]]),
        json!([["spot"], true])
    );

    // Frozen, pods are still placed, and none moves back until the thaw.
    let phases = || {
        Value::from_iter(team.list("Rebalancer").iter().map(|one| one["status"]["phase"].clone()))
    };
    eventually_eq("the phases", json!(["Paused", "Paused"]), phases);
    team.expect_status(&team.name, "Enforcing", json!({"covered": 1}));
    team.scale("Deployment", 5);
    team.expect_pools([3, 2]);
    team.plugin(&format!("open spot {policy}")).unwrap();
    assert!(
        team.plugin(&format!("status {policy}")).unwrap().contains("Its Rebalancers move no pods")
    );
    let printed = attempt(&team, "thaw --all").unwrap_err();
    assert!(printed.contains("own: kept") && printed.contains("its policy sets that"), "{printed}");
    team.plugin(&format!("thaw {policy}")).unwrap();
    team.expect_pools([2, 3]);
    eventually_eq("the Rebalancer's event on the workload", true, || {
        team.kubectl(&["events", "--for=deployment/web"]).unwrap().contains("MoveStarted")
    });
    assert_eq!(team.get("Rebalancer", "own")["spec"]["paused"], true);
}
