//! What the descheduler's RemoveDuplicates does: it evicts a pod, and records an event about it.

use serde_json::json;
use spread_tests::Namespace;

use crate::SANDBOX;

#[test]
fn a_pod_that_remove_duplicates_evicts_in_vain_names_the_setting() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "3 -", 4, "3/1");
    let pod = ns.pods_in("a").remove(0);
    ns.evict(&pod.id.name).unwrap();
    let regarding = json!({"apiVersion": "v1", "kind": "Pod", "namespace": ns.name, "name": pod.id.name, "uid": pod.uid});
    ns.create(&json!({
        "apiVersion": "events.k8s.io/v1", "kind": "Event", "metadata": {"name": "evicted"},
        "eventTime": format!("{:.6}", jiff::Timestamp::now()), "regarding": regarding,
        "type": "Normal", "reason": "RemoveDuplicates", "action": "Descheduled",
        "reportingController": "sigs.k8s.io.descheduler", "reportingInstance": "test",
    }));
    ns.expect_condition(
        "WorkloadSpread",
        "Ready",
        "Placing",
        "Remove it from plugins.balance.enabled",
    );
    ns.expect_event("DeschedulerConflict", "RemoveDuplicates");
}
