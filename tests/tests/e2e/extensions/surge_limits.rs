//! The cluster's budget of moves, and windows.

use jiff::{Timestamp, ToSpan, tz::TimeZone};
use serde_json::{Value, json};
use spread_tests::{Sandbox, eventually_eq, sandbox::Options};

use super::{
    EXTENDED, out_of_shape,
    surge::{await_release, stuck, surging},
};

const KIND: &str = "Rebalancer";

/// A daily window of two hours that opened or opens so many hours from now.
fn window(hours: i64) -> Value {
    let zone = "Asia/Kathmandu";
    let opens = (Timestamp::now() + hours.hours()).to_zoned(TimeZone::get(zone).unwrap());
    json!([{"schedule": format!("{} {} * * *", opens.minute(), opens.hour()), "duration": "2h", "timeZone": zone}])
}

#[test]
fn the_budget_and_the_windows_hold_across_a_restart() {
    let sandbox = Sandbox::start(Options::extended().set("rebalancer.maxMoves=1"));
    let (first, second, closed) =
        (stuck(&sandbox, 1), out_of_shape(&sandbox, 1, 1), out_of_shape(&sandbox, 1, 1));
    first.create(&surging(json!({})));
    let released = await_release(&first);
    second.create(&surging(json!({"windows": window(-1)})));
    closed.create(&surging(json!({"windows": window(-3)})));
    let expect_waiting = || {
        second.expect_condition(KIND, "Ready", "AwaitingBudget", "allows 1 move(s) at once");
        closed.expect_condition(KIND, "Ready", "OutsideWindow", "The next window opens at");
        first.expect_condition(KIND, "Ready", "Moving", &released.id.name);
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
fn the_plugin_puts_a_released_pod_back_when_no_controller_is_left() {
    let sandbox = Sandbox::start(Options::extended());
    let ns = stuck(&sandbox, 1);
    let running = ns.uids();
    ns.create(&surging(json!({})));
    await_release(&ns);
    sandbox.product.stop_controller();
    ns.kubectl(&["spread", "clean"]).unwrap();
    eventually_eq("the pods", running, || ns.uids());
    assert!(ns.pods()[0].owned);
}

#[test]
fn a_mistake_in_a_window_or_in_max_moves_is_refused_with_its_field() {
    let ns = spread_tests::Namespace::new(&EXTENDED);
    let window = |schedule, duration, zone| json!({"windows": [{"schedule": schedule, "duration": duration, "timeZone": zone}]});
    for (spec, expected) in [
        (json!({"maxMoves": 0}), "spec.maxMoves: must be a count from 1"),
        (json!({"maxMoves": "ten"}), "spec.maxMoves: must be a count from 1"),
        (
            window("0 0 22 * * *", "1h", "UTC"),
            "spec.windows[0].schedule: \"0 0 22 * * *\" must have five fields",
        ),
        (window("0 0 30 2 *", "1h", "UTC"), "spec.windows[0].schedule: never comes"),
        (window("@daily", "4", "UTC"), "spec.windows[0].duration: \"4\" must be from 1m"),
        (window("@daily", "4h", "Berlin"), "spec.windows[0].timeZone: \"Berlin\" is no time zone"),
    ] {
        let refusal = ns.try_create(&surging(spec)).unwrap_err().message;
        assert!(refusal.contains(expected), "{refusal}");
    }
}
