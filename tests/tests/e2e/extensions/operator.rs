//! The process of grids and ConfigSyncs beside the controller of spreads, and stalls.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{subsets, term, with},
    sandbox::Product,
    servers::{Servers, reply},
};

use super::{
    config_sync::{config_map, sync},
    grid::{KIND, expect_units, grid, units},
    grid_drains::draining,
    grid_members::nowhere,
    out_of_shape, rebalancer,
};
use crate::exclusive::exclusive;

#[test]
fn the_operator_has_its_own_rights_shares_its_watches_and_yields_to_a_rival() {
    let sandbox = exclusive();
    let (ns, product) = (Namespace::new(&sandbox), &sandbox.product);
    let may = |account: &str, verb, resource| {
        let account =
            format!("--as=system:serviceaccount:workload-spread:workload-spread-{account}");
        ns.kubectl(&["auth", "can-i", verb, resource, &account]).is_ok()
    };
    for (verb, resource) in
        [("create", "statefulsets"), ("list", "configmaps"), ("list", "configsyncs")]
    {
        assert!(
            may("operator", verb, resource) && !may("controller", verb, resource),
            "{resource}"
        );
    }
    assert!(!may("operator", "list", "workloadspreads"));

    ns.create(&config_map(json!({"a": "1"})));
    for i in 0..60 {
        ns.create(&with(sync(json!({})), json!({"metadata": {"name": format!("sync-{i}")}})));
    }
    eventually_eq("each has been looked at", true, || {
        ns.list("ConfigSync").iter().all(|sync| sync["status"]["version"].is_string())
    });
    let sockets = product.operator().process.sockets();
    assert!(sockets < 50, "{sockets}");

    // A controller that serves every kind itself.
    Product::edit_container(&sandbox, "controller", |container| {
        container["args"].as_array_mut().unwrap().push(json!("--enable=stateful-grid,config-sync"));
    });
    let account = "--serviceaccount=workload-spread:workload-spread-controller";
    ns.kubectl(&[
        "create",
        "clusterrolebinding",
        "all",
        "--clusterrole=workload-spread-operator",
        account,
    ])
    .unwrap();
    let (first, operator) = (product.controllers().remove(0), product.operator());
    first.process.signal("TERM");
    product.add_controller(&sandbox).await_lead();
    operator.process.await_exit();
    assert!(operator.process.log().contains("serves the same kinds now"));
    let waiting = product.add_operator(&sandbox).unwrap();
    ns.create(&draining(json!({})));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    assert!(!waiting.leads());
    ns.kubectl(&["delete", "clusterrolebinding", "all"]).unwrap();
}

#[test]
#[ignore = "slow: waits until a move counts as stalled"]
fn a_stall_says_so() {
    let sandbox = exclusive();
    sandbox.set_flag("--node-wait=3");
    let moved = out_of_shape(&sandbox, 2, 1);
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let full = json!({"metadata": {"name": "full", "labels": {"pool": "full"}}, "status": ready});
    sandbox.api.create("/api/v1/nodes", &full).unwrap();
    let mut pools = subsets("1 -");
    pools[0]["requiredNodeSelectorTerm"] = term("pool", "full");
    moved.patch("WorkloadSpread", json!({"spec": {"subsets": pools}}));
    moved.create(&rebalancer(Value::Null));
    moved.expect_condition(
        "Rebalancer",
        "Ready",
        "Stalled",
        "AwaitingReplacement: Waiting for pods",
    );

    let ns = Namespace::new(&sandbox);
    ns.create(&draining(json!({})));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    ns.patch(KIND, json!({"spec": {"template": {"template": nowhere()}}}));
    ns.expect_condition(
        KIND,
        "Ready",
        "UnitBlocked",
        "it waits for pod web-a-1: 0/4 nodes are available",
    );

    let plain = Namespace::new(&sandbox);
    plain.create(&grid(json!({"units": units(&["a"]), "template": {"template": nowhere()}})));
    plain.expect_condition(KIND, "Ready", "UnitBlocked", "no progress for 3s; of 2 pods 0 are");
}
