//! A grid that drains its pods, through a front end that follows Doris's order.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{example, with},
    sandbox::UNREADY,
    servers::{Call, Reply, Servers, reply},
};

use super::{
    EXTENDED, front_end,
    grid::{KIND, expect_units, grid, names, units},
};

#[derive(Default)]
struct FrontEnd {
    /// The tablets that are left on each back end that is being decommissioned.
    leaving: BTreeMap<String, u32>,
    dropped: Vec<String>,
    is_stalled: bool,
}

impl FrontEnd {
    fn handle(&mut self, call: &Call) -> Reply {
        let backend = call.path["/backends/".len()..].split('.').next().unwrap().to_owned();
        match (
            call.method.as_str(),
            call.path.rsplit('/').next().unwrap(),
            self.leaving.get_mut(&backend),
        ) {
            ("POST", "commission", _) => drop(self.leaving.remove(&backend)),
            ("POST", "decommission", None) => drop(self.leaving.insert(backend, 2)),
            ("POST", "decommission", Some(_)) => {}
            ("GET", _, Some(tablets)) => {
                *tablets = tablets.saturating_sub(u32::from(!self.is_stalled));
                return reply(200, json!({"tablets": tablets}));
            }
            ("DELETE", _, Some(0)) => self.dropped.push(backend),
            _ => return reply(409, "out of order"),
        }
        reply(200, "")
    }
}

#[test]
fn each_ordinal_is_decommissioned_before_it_goes_and_a_scale_up_undoes_that() {
    let ns = Namespace::new(&EXTENDED);
    front_end(&ns, "frontend");
    let state = Arc::new(Mutex::new(FrontEnd { is_stalled: true, ..FrontEnd::default() }));
    let shared = state.clone();
    let servers = Servers::start(&ns, 8030, move |call| shared.lock().handle(call));
    let example =
        with(example("grid/compute-groups").remove(0), json!({"metadata": {"name": "web"}}));
    assert_eq!(ns.apply(&example).unwrap(), "");
    expect_units(&ns, "etl Ready 3/3; reports Ready 2/2; 2 2 2");
    let resize = |replicas: u32| {
        let mut units = example["spec"]["units"].clone();
        units[0]["replicas"] = json!(replicas);
        ns.patch(KIND, json!({"spec": {"units": units}}));
    };

    resize(1);
    ns.expect(KIND, "/status/units/0/drain/message", json!("step 1: the reply does not match yet"));
    expect_units(&ns, "etl Scaling 3/1; reports Ready 2/2; 2 2 1");
    assert_eq!(Vec::from_iter(state.lock().leaving.keys()), ["web-etl-2"]);
    resize(3);
    expect_units(&ns, "etl Ready 3/3; reports Ready 2/2; 2 2 2");
    assert!(state.lock().leaving.is_empty() && servers.record().gone.is_empty());

    state.lock().is_stalled = false;
    resize(1);
    expect_units(&ns, "etl Ready 1/1; reports Ready 2/2; 2 2 2");
    state.lock().is_stalled = true;
    ns.patch(KIND, json!({"spec": {"units": [{"name": "etl", "replicas": 1}]}}));
    expect_units(&ns, "etl Ready 1/1; reports Removing 2/0; 2 2 1");
    assert!(names(&ns, "Service").contains(&"web-reports-headless".into()));
    state.lock().is_stalled = false;
    expect_units(&ns, "etl Ready 1/1; 1 1 1");
    let order = ["web-etl-2", "web-etl-1", "web-reports-1", "web-reports-0"];
    assert_eq!([&state.lock().dropped, &servers.record().gone], [&order; 2]);
    assert_eq!(
        [names(&ns, "StatefulSet"), names(&ns, "Service")],
        [vec!["web-etl"], vec!["frontend", "web-etl-headless"]]
    );
    assert!(servers.calls("").iter().all(|call| call.pod.starts_with("frontend")));

    // A pod that comes back under its old name may remember the drain.
    resize(2);
    eventually_eq("the undo", vec![json!({"group": "etl"})], || {
        let undos =
            servers.calls("/commission").into_iter().filter(|call| call.path.contains("web-etl-1"));
        undos.map(|call| call.json()).collect::<Vec<_>>()
    });
}

#[test]
fn updates_go_pod_by_pod_and_a_broken_revision_can_be_rolled_back() {
    let ns = Namespace::new(&EXTENDED);
    let hook = ns.create(&draining(json!({"template": {"replicas": 3}})))["spec"]["drain"].take();
    expect_units(&ns, "a Ready 3/3; 1 1 1");
    let is_broken = Arc::new(Mutex::new(false));
    let broken = is_broken.clone();
    let servers =
        Servers::start(&ns, 8080, move |_| reply(if *broken.lock() { 500 } else { 200 }, ""));
    let label = |labels: Value| {
        ns.patch(
            KIND,
            json!({"spec": {"template": {"template": {"metadata": {"labels": labels}}}}}),
        )
    };

    label(json!({"release": "2"}));
    expect_units(&ns, "a Ready 3/3; 1 1 1");
    let calls: Vec<_> =
        servers.calls("").iter().map(|call| format!("{}{}", &call.pod[6..], call.path)).collect();
    assert_eq!(calls, ["2/drain", "2/undo", "1/drain", "1/undo", "0/drain", "0/undo"]);
    assert_eq!(servers.calls("/drain")[0].json(), json!(["web-a-0", "web-a-1"]));

    let healthy = ns.uids();
    label(json!({UNREADY: "true"}));
    expect_units(&ns, "a Updating 2/3; 1 1 0");
    ns.expect(KIND, "/status/units/0/drain/undone", json!(true));
    // The broken pod could not answer a drain.
    *is_broken.lock() = true;
    label(json!({UNREADY: null}));
    ns.await_ready("web", 3);
    *is_broken.lock() = false;
    expect_units(&ns, "a Ready 3/3; 1 1 1");
    assert_eq!(
        (ns.uids().intersection(&healthy).count(), servers.record().fewest_ready),
        (2, Some(2))
    );

    // Without the hook the StatefulSet rolls by itself again, and with it once more by us.
    for (drain, strategy) in [(Value::Null, "RollingUpdate"), (hook, "OnDelete")] {
        ns.patch(KIND, json!({"spec": {"drain": drain}}));
        expect_units(&ns, "a Ready 3/3; 1 1 1");
        assert_eq!(ns.get("StatefulSet", "web-a")["spec"]["updateStrategy"]["type"], strategy);
    }
}

pub fn draining(spec: Value) -> Value {
    let hook = json!({"port": 8080, "steps": [{"method": "POST", "path": "/drain", "body": "${peers}"}], "undo": [{"path": "/undo"}]});
    grid(with(json!({"units": units(&["a"]), "drain": hook}), spec))
}

#[test]
fn no_edit_by_hand_gets_a_pod_removed_undrained() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&draining(json!({"units": units(&["a", "b", "c"])})));
    expect_units(&ns, "a Ready 2/2; b Ready 2/2; c Ready 2/2; 3 3 3");
    let servers =
        Servers::start(&ns, 8080, |call| reply(if call.path == "/undo" { 200 } else { 503 }, ""));
    let (pods, address) = (ns.uids(), ns.get("Service", "web-a")["spec"]["clusterIP"].take());
    ns.patch(KIND, json!({"spec": {"units": [{"name": "a", "replicas": 1}]}}));
    let call = eventually("a drain", || {
        servers.calls("/drain").into_iter().find(|call| call.pod == "web-b-1").ok_or(String::new())
    });
    assert_eq!(call.json(), json!(["web-a-0"]), "no peer is leaving too");

    for edit in [
        "label sts web-a workloadspread.io/grid-",
        "delete sts web-a --cascade=orphan",
        "label svc web-a --overwrite workloadspread.io/unit=b",
    ] {
        ns.kubectl(&edit.split(' ').collect::<Vec<_>>()).unwrap();
        eventually_eq(edit, [1, 2], || {
            ["StatefulSet", "Service"].map(|kind| {
                ns.api
                    .list(&format!(
                        "{}?labelSelector=workloadspread.io/grid,workloadspread.io/unit%3Da",
                        ns.path(kind, "")
                    ))
                    .len()
            })
        });
        assert_eq!(ns.get("StatefulSet", "web-a")["spec"]["replicas"], 2, "{edit}");
    }
    assert_eq!(
        (ns.uids(), ns.get("Service", "web-a")["spec"]["clusterIP"].take()),
        (pods, address)
    );
    ns.delete(KIND, "web");
    eventually_eq("the grids", 0, || ns.list(KIND).len());
}

#[test]
fn a_first_revision_that_never_came_up_is_replaced_without_a_drain() {
    let ns = Namespace::new(&EXTENDED);
    let labelled = |value: Value| json!({"template": {"template": {"metadata": {"labels": {UNREADY: value}}}}});
    ns.create(&draining(labelled(json!("true"))));
    eventually_eq("the pod has started", true, || {
        ns.pods().iter().any(|pod| pod.phase == spread_core::objects::Phase::Running)
    });
    let servers =
        Servers::start(&ns, 8080, |call| reply(if call.path == "/undo" { 200 } else { 503 }, ""));
    ns.patch(KIND, json!({"spec": labelled(Value::Null)}));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    assert!(servers.calls("/drain").is_empty());
}

#[test]
fn a_scale_down_does_not_wait_for_an_update_that_is_stuck() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&draining(json!({"template": {"replicas": 3, "podManagementPolicy": "Parallel"}})));
    ns.await_ready("web", 3);
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    ns.set_ready("web-a-0", false);
    expect_units(&ns, "a Unready 2/3; 1 1 0");
    ns.patch(
        KIND,
        json!({"spec": {"template": {"template": {"metadata": {"labels": {UNREADY: "true"}}}}}}),
    );
    ns.expect(KIND, "/status/units/0/drain/undone", json!(true));
    ns.patch(KIND, json!({"spec": {"template": {"replicas": 2}}}));
    eventually_eq("the pods that went", ["web-a-0", "web-a-2"], || servers.record().gone);
    assert_eq!(
        servers.calls("/drain").into_iter().map(|call| call.pod).collect::<Vec<_>>(),
        ["web-a-0", "web-a-2"]
    );
}

#[test]
fn the_example_takes_no_404_of_a_wrong_path_for_a_finished_drain() {
    let ns = Namespace::new(&EXTENDED);
    front_end(&ns, "frontend");
    let words = Arc::new(Mutex::new("page not found"));
    let said = words.clone();
    let _servers = Servers::start(&ns, 8030, move |_| reply(404, said.lock()));
    let one = json!({"metadata": {"name": "web"}, "spec": {"units": [{"name": "a"}]}});
    ns.create(&with(example("grid/compute-groups").remove(0), one));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    ns.patch(KIND, json!({"spec": {"template": {"replicas": 1}}}));
    ns.expect_condition(KIND, "Ready", "HookFailed", "step 0: the answer was HTTP 404");
    *words.lock() = "unknown backend";
    expect_units(&ns, "a Ready 1/1; 1 1 1");
}
