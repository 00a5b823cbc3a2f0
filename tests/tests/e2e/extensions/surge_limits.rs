//! The cluster's budget of moves, windows, and what is left when the controller is not.

use std::process::Command;

use jiff::{Timestamp, ToSpan, tz::TimeZone};
use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    manifests::with,
    sandbox::{Api, built, output},
};

use super::{
    EXTENDED, out_of_shape,
    surge::{await_replacement, stuck, surging},
};
use crate::exclusive::exclusive;

const KIND: &str = "Rebalancer";

/// A daily window of two hours that opened or opens so many hours from now.
fn window(hours: i64) -> Value {
    let zone = "Asia/Kathmandu";
    let opens = (Timestamp::now() + hours.hours()).to_zoned(TimeZone::get(zone).unwrap());
    json!([{"schedule": format!("{} {} * * *", opens.minute(), opens.hour()), "duration": "2h", "timeZone": zone}])
}

#[test]
fn the_budget_and_the_windows_hold_across_a_restart() {
    let sandbox = exclusive();
    sandbox.set_flag("--max-moves=1");
    let (first, second, closed) =
        (stuck(&sandbox, 1), out_of_shape(&sandbox, 1, 1), out_of_shape(&sandbox, 1, 1));
    first.create(&surging(json!({})));
    let old = await_replacement(&first).replaces().unwrap().pod.clone();
    second.create(&surging(json!({"windows": window(-1)})));
    closed.create(&surging(json!({"windows": window(-3)})));
    let expect_waiting = || {
        second.expect_condition(KIND, "Ready", "AwaitingBudget", "allows 1 move(s) at once");
        closed.expect_condition(KIND, "Ready", "OutsideWindow", "The next window opens at");
        first.expect_condition(KIND, "Ready", "Moving", &old);
        assert_eq!([second.shape(), closed.shape()], ["0/1"; 2]);
    };
    expect_waiting();
    sandbox.product.kill_controller(&sandbox);
    for ns in [&first, &second, &closed] {
        ns.patch_status(KIND, "web", json!({"conditions": null}));
    }
    sandbox.product.start_controller(&sandbox);
    expect_waiting();

    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": format!("{:.0}", Timestamp::now())});
    first.patch_status("Pod", &first.pods_in("a")[0].id.name, json!({"conditions": [ready]}));
    second.expect_shape("1/0");
    assert_eq!([first.shape(), closed.shape()], ["1/0", "0/1"]);
    closed.patch(KIND, json!({"spec": {"windows": window(-1)}}));
    closed.expect_shape("1/0");
}

#[test]
fn no_extra_pod_outlasts_the_controller() {
    let sandbox = exclusive();
    let (ns, product) = (stuck(&sandbox, 1), &sandbox.product);
    let running = ns.uids();
    ns.create(&surging(json!({})));
    let sweep = || {
        let mut controller = Command::new(built("spread-controller"));
        controller.env(
            "KUBECONFIG",
            sandbox.kubeconfig_of("workload-spread", "workload-spread-controller"),
        );
        output(controller.arg("--sweep")).unwrap();
    };
    let ends: [&dyn Fn(); 3] = [
        &|| product.stop_controller(),
        &|| (product.kill_controller(&sandbox), ns.kubectl(&["spread", "clean"]).unwrap()).0,
        &|| (product.kill_controller(&sandbox), sweep()).0,
    ];
    for end in ends {
        await_replacement(&ns);
        ns.expect_counted("1/0");
        end();
        assert_eq!(ns.uids(), running);
        ns.patch_status(KIND, "web", json!({"surge": null}));
        product.start_controller(&sandbox);
    }

    // A standby carries on with the move instead.
    let new = await_replacement(&ns);
    let (leader, standby) = (product.controllers().remove(0), product.add_controller(&sandbox));
    leader.process.signal("TERM");
    assert!(leader.process.await_exit());
    standby.await_lead();
    assert!(ns.uids().contains(&new.uid));
}

#[test]
fn the_controller_may_create_no_pod_but_a_replacement() {
    let ns = stuck(&EXTENDED, 1);
    ns.create(&surging(json!({})));
    let real = ns.get("Pod", &await_replacement(&ns).id.name);
    let field = |name: &str| real["metadata"][name].clone();
    let mark = json!({marks::REPLACES: real["metadata"]["annotations"][marks::REPLACES]});
    let metadata = json!({"name": "other", "labels": field("labels"), "annotations": mark, "ownerReferences": field("ownerReferences")});
    let spec = json!({"containers": [{"name": "main", "image": "app:1"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    let api =
        Api::connect(&EXTENDED.kubeconfig_of("workload-spread", "workload-spread-controller"));
    for (change, expected) in [
        (json!({"metadata": {"ownerReferences": null}}), "may create only a replacement"),
        (json!({"metadata": {"annotations": null}}), "may create only a replacement"),
        (json!({"metadata": {"annotations": {marks::REPLACES: "{}"}}}), "denied the request"),
        (json!({"spec": {"hostPID": true}}), "this one has a namespace of its node"),
    ] {
        let refusal = api.create(&ns.path("Pod", ""), &with(pod.clone(), change)).unwrap_err();
        assert!(refusal.message.contains(expected), "{refusal:?}");
    }
}
