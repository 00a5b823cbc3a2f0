//! Objects that the API server accepts, however odd.

use serde_json::json;
use spread_tests::Namespace;

use super::reviews;
use crate::exclusive::exclusive;

#[test]
fn no_time_in_any_object_stops_the_controller_or_refuses_a_pod() {
    const END: &str = "9999-12-31T23:59:59Z";
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "2 -", 3, "2/1");
    sandbox.product.stop_controller();
    let ready =
        json!({"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": END}]});
    let victim = ns.pods_in("a").remove(0).id.name;
    ns.patch_status("Pod", &victim, ready.clone());
    sandbox.api.patch("/api/v1/nodes/node-c/status", &json!({"status": ready})).unwrap();
    let taint = json!({"key": "far", "effect": "NoExecute", "timeAdded": END});
    sandbox.api.patch("/api/v1/nodes/node-c", &json!({"spec": {"taints": [taint]}})).unwrap();
    let lease =
        "/apis/coordination.k8s.io/v1/namespaces/workload-spread/leases/workload-spread-controller";
    sandbox
        .api
        .patch(lease, &json!({"spec": {"renewTime": "9999-12-31T23:59:59.000000Z"}}))
        .unwrap();

    sandbox.product.start_controller(&sandbox);
    ns.scale("Deployment", 4);
    ns.expect_counted("2/2");
    ns.kubectl(&["spread", "status", "web"]).unwrap();
    ns.delete("Pod", &victim);
    ns.expect_shape("2/2");
    assert_eq!(reviews(&sandbox, "-pod", "refused"), 0.0);
    assert!(!sandbox.product.logs().contains("unreadable"));
}
