//! Faults under steady churn. Each test has a sandbox of its own.

use serde_json::{Value, json};
use spread_tests::{Sandbox, churn::under_churn, eventually_eq, sandbox::Options};

const SECRET: &str = "/api/v1/namespaces/workload-spread/secrets/workload-spread-webhook";
const LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/workload-spread/leases/workload-spread-controller";
const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/00-workload-spread-webhook";

fn start(options: Options) -> Sandbox {
    let sandbox = Sandbox::start(options.holding());
    crate::outage::await_policy(&sandbox);
    sandbox
}

#[test]
#[ignore = "slow: waits twice for the Lease to run out"]
fn processes_are_killed_and_frozen() {
    let sandbox = start(Options::default().set("webhook.timeoutSeconds=4"));
    let product = &sandbox.product;
    let holder = || sandbox.api.get(LEASE).unwrap()["spec"]["holderIdentity"].take();
    let await_new_leader = |old: &Value| {
        eventually_eq("another process leads", true, || ![old, &Value::Null].contains(&&holder()))
    };
    under_churn(&sandbox, |ns, some_rounds| {
        product.kill_webhooks();
        ns.expect_event("FailedCreate", "its webhook did not see it");
        product.start_webhooks(&sandbox);
        some_rounds();

        // The API server may be using its connections to either replica, so at first both hang.
        let frozen = product.webhooks();
        let timeouts = || sandbox.api.metric("apiserver_admission_webhook_fail_open_count", &[]);
        let before = timeouts();
        frozen.iter().for_each(|replica| replica.process.signal("STOP"));
        eventually_eq("calls have timed out", true, || timeouts() >= before + 2.0);
        for replica in frozen {
            replica.process.signal("CONT");
            some_rounds();
        }

        let (first, leader) = (product.controllers()[0].clone(), holder());
        let second = product.add_controller(&sandbox);
        first.process.signal("STOP");
        await_new_leader(&leader);
        some_rounds();
        first.process.signal("CONT");
        assert!(!first.process.await_exit() && first.process.log().contains("lost the Lease"));

        let (third, leader) = (product.add_controller(&sandbox), holder());
        second.process.kill();
        await_new_leader(&leader);

        third.process.signal("TERM");
        assert!(third.process.await_exit());
        assert_eq!(holder(), Value::Null, "SIGTERM gives the Lease up");
        product.start_controller(&sandbox);
    });
}

#[test]
#[ignore = "slow: restarts the API server"]
fn the_api_server_restarts_and_throttles_us() {
    let sandbox = start(Options::default());
    let product = &sandbox.product;
    under_churn(&sandbox, |_, some_rounds| {
        let leader = product.controllers()[0].clone();
        sandbox.restart_api_server();
        eventually_eq("a watch has failed", true, || {
            !leader.process.is_running() || leader.process.log().contains("watch failed")
        });
        some_rounds();

        let root = "/apis/flowcontrol.apiserver.k8s.io/v1";
        let limited = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
        let level =
            json!({"metadata": {"name": "none"}, "spec": {"type": "Limited", "limited": limited}});
        sandbox.api.create(&format!("{root}/prioritylevelconfigurations"), &level).unwrap();
        let rule = json!({
            "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"namespace": "workload-spread", "name": "*"}}],
            "resourceRules": [{"verbs": ["*"], "apiGroups": ["", "apps", "apps.kruise.io"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true}],
        });
        let spec = json!({"matchingPrecedence": 2, "priorityLevelConfiguration": {"name": "none"}, "rules": [rule]});
        sandbox
            .api
            .create(
                &format!("{root}/flowschemas"),
                &json!({"metadata": {"name": "none"}, "spec": spec}),
            )
            .unwrap();
        let rejected =
            || sandbox.api.metric("apiserver_flowcontrol_rejected_requests_total", &["\"none\""]);
        eventually_eq("we are being throttled", true, || rejected() >= 15.0);
        sandbox.api.delete(&format!("{root}/flowschemas/none")).unwrap();
        // A leader that went 10 s without the API server has ended. The kubelet would restart it.
        if !product.controllers()[0].process.is_running() {
            product.start_controller(&sandbox);
        }
    });
}

#[test]
#[ignore = "slow: waits a minute for a certificate to age"]
fn certificates_rotate_and_replicas_roll_without_a_failed_call() {
    let sandbox = start(
        Options::default().set("tls.lifetimeSeconds=75").set("webhook.shutdownDelaySeconds=2"),
    );
    let product = &sandbox.product;
    let failed = || {
        ["fail_open_count", "rejection_count"]
            .map(|name| sandbox.api.metric(&format!("apiserver_admission_webhook_{name}"), &[]))
    };
    let data = || sandbox.api.get(SECRET).unwrap()["data"].take();
    let expiries = || {
        product
            .webhooks()
            .iter()
            .map(|pod| pod.metric("certificate_expiry_timestamp_seconds", &[]))
            .collect::<Vec<_>>()
    };
    let before = failed();
    under_churn(&sandbox, |_, some_rounds| {
        let (first, newest) = (data(), expiries().into_iter().fold(0.0, f64::max));
        eventually_eq("every replica has a new certificate", true, || {
            expiries().iter().all(|expiry| *expiry > newest)
        });
        assert_ne!(data()["tls.key"], first["tls.key"]);
        some_rounds();
        // New replicas mean new handshakes, with the new certificate.
        product.roll_webhooks(&sandbox);
    });
    assert_eq!(failed(), before);

    let ca_bundle =
        || sandbox.api.get(MUTATING).unwrap()["webhooks"][0]["clientConfig"]["caBundle"].take();
    let mut hooks = sandbox.api.get(MUTATING).unwrap()["webhooks"].take();
    hooks[0]["clientConfig"]["caBundle"] = Value::Null;
    sandbox.api.patch(MUTATING, &json!({"webhooks": hooks})).unwrap();
    sandbox.api.delete(SECRET).unwrap();
    eventually_eq("the Secret and the caBundle are back", true, || {
        sandbox.api.get(SECRET).is_ok_and(|secret| secret["data"]["ca.crt"] == ca_bundle())
    });
}
