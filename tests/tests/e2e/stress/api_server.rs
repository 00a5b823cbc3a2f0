//! An API server that has just started, or whose seats are taken.

use futures::future::join_all;
use http::Method;
use serde_json::json;
use spread_tests::{
    Namespace, RUNTIME, Sandbox, eventually, eventually_eq,
    manifests::{named_spread, named_workload, with},
    sandbox::{Api, Options},
    variable,
};

use super::{reviews, try_pod_of};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

#[test]
#[ignore = "slow: restarts the API server"]
fn pods_are_held_from_the_api_servers_start_until_their_spread_or_the_binding_is_deleted() {
    let sandbox = Sandbox::start(Options::default());
    let (api, ns) = (&sandbox.api, Namespace::new(&sandbox));
    let [first, role] = ["workload-spread-hold", "workload-spread-hold-2"]
        .map(|name| ns.path_in("rbac.authorization.k8s.io/v1", "Role", name));
    let owners = |role| Some(api.get(role).ok()?["metadata"]["ownerReferences"].as_array()?.len());
    // These fill the namespace's first Role, so that the others are listed on its second.
    for filler in 0..32 {
        ns.create(&named_spread(&format!("filler-{filler}"), "Job", "-"));
    }
    eventually_eq("the first Role's owners", Some(33), || owners(&first));
    for (name, kind) in [("job", "Job"), ("gone", "Job"), ("web", "Deployment")] {
        ns.create(&named_spread(name, kind, "-"));
    }
    eventually_eq("the second Role's owners", Some(4), || owners(&role));
    sandbox.product.stop_controller();
    sandbox.product.kill_webhooks();
    let is_held = |job| {
        let held = format!("WorkloadSpread {job} places this pod");
        try_pod_of(&ns, job)
            .inspect_err(|no| assert!(no.message.contains(&held), "{no:?}"))
            .is_err()
    };

    for _ in 0..variable("API_SERVER_STARTS").unwrap_or(2) {
        sandbox.restart_api_server();
        assert!(is_held("job") && is_held("filler-0") && !is_held("unrelated"));
    }

    // As if the API server had failed to load it, which it does in about one start of three.
    api.delete(&format!("{ADMISSION}/validatingadmissionpolicies/workload-spread-hold")).unwrap();
    eventually_eq("the second policy alone holds the pod", true, || {
        try_pod_of(&ns, "job").unwrap_err().message.contains("workload-spread-hold-early")
    });
    ns.create(&named_workload("web-canary", "Deployment", 1));
    ns.create(&named_workload("web", "Deployment", 1));
    ns.await_ready("web-canary", 1);
    ns.expect_event("FailedCreate", "WorkloadSpread web places this pod");

    ns.kubectl(&["delete", "ws", "gone", "--cascade=foreground", "--timeout=120s"]).unwrap();
    eventually_eq("which are held", [false, true], || ["gone", "job"].map(is_held));
    api.delete(&format!("{ADMISSION}/validatingadmissionpolicybindings/workload-spread-hold"))
        .unwrap();
    eventually_eq("it is held", false, || is_held("job"));
    sandbox.product.start_controller(&sandbox);
    eventually_eq("the Role is there", false, || api.get(&role).is_ok());
}

#[test]
#[ignore = "slow: deletes the CRD, and so takes a control plane"]
fn a_role_that_outlives_the_crd_holds_no_pod() {
    let sandbox = Sandbox::start(Options::default());
    let (api, ns) = (&sandbox.api, Namespace::new(&sandbox));
    ns.create(&named_spread("job", "Job", "-"));
    let roles = ns.path_in("rbac.authorization.k8s.io/v1", "Role", "");
    let role = format!("{roles}/workload-spread-hold");
    let listed = eventually("the Role", || api.get(&role).map_err(|no| no.message));
    sandbox.product.stop_controller();
    let allow = "workloadspread.io/allow-deletion=true";
    ns.kubectl(&["annotate", "crd", "workloadspreads.apps.kruise.io", allow]).unwrap();
    ns.kubectl(&["delete", "crd", "workloadspreads.apps.kruise.io"]).unwrap();

    // As a garbage collector leaves it that can no longer look up the spread.
    let mut owners = listed["metadata"]["ownerReferences"].clone();
    owners[1]["apiVersion"] = json!("apps.kruise.io/unserved");
    api.patch(&role, &json!({"metadata": {"ownerReferences": owners}})).unwrap();
    eventually_eq("the pod is held", true, || try_pod_of(&ns, "job").is_err());
    let _controller = sandbox.product.spawn_controller(&sandbox);
    eventually_eq("the pod is held", false, || try_pod_of(&ns, "job").is_err());
}

/// `OPERATOR_PODS=500` runs it at full size, with all of the API server's seats.
#[test]
#[ignore = "slow: saturates an API server"]
fn an_operators_creates_do_not_take_the_seats_that_the_webhook_needs() {
    let sandbox = Sandbox::start(Options { scheduler: false, ..Options::default() });
    let (api, ns) = (&sandbox.api, Namespace::new(&sandbox));
    let size = variable("OPERATOR_PODS").unwrap_or_else(|| {
        let metadata = json!({"annotations": {"apf.kubernetes.io/autoupdate-spec": "false"}});
        let limited = json!({"nominalConcurrencyShares": 3, "borrowingLimitPercent": 0});
        let level =
            "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations/workload-low";
        api.patch(level, &json!({"metadata": metadata, "spec": {"limited": limited}})).unwrap();
        eventually_eq("service accounts have few seats", true, || {
            api.metric("apiserver_flowcontrol_nominal_limit_seats", &["\"workload-low\""]) < 20.0
        });
        20
    });
    let account = format!("--serviceaccount={}:default", ns.name);
    ns.kubectl(&["create", "rolebinding", "operator", "--clusterrole=edit", &account]).unwrap();
    let operator = Api::connect(&sandbox.kubeconfig_of(&ns.name, "default"));
    eventually("the operator's rights", || {
        operator.get(&ns.path("Pod", "")).map_err(|no| no.message)
    });

    let names = ["w", "x", "y", "z"];
    let pods = names.map(|name| {
        ns.create(&named_spread(name, "Job", "50% 50%"));
        let managed = json!({"spec": {"managedBy": "example.com/operator"}});
        let mut job = ns.create(&with(named_workload(name, "Job", size), managed));
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"], "controller": true});
        let metadata = json!({"generateName": format!("{name}-"), "ownerReferences": [owner]});
        with(job["spec"]["template"].take(), json!({"metadata": metadata}))
    });
    let path = ns.path("Pod", "");
    let create = async |pod| {
        // Any client of the API server asks again when it is told to.
        loop {
            match operator.send(Method::POST, &path, Some(pod)).await {
                Err(refusal) if refusal.code == 429 => {
                    tokio::time::sleep(std::time::Duration::from_secs(1)).await
                }
                answer => return answer.err().map(|refusal| refusal.message),
            }
        }
    };
    let refusals = RUNTIME.block_on(join_all((0..size).flat_map(|_| &pods).map(create)));
    let refusals: Vec<_> = refusals.into_iter().flatten().collect();
    assert!(refusals.is_empty(), "{} refused, such as: {}", refusals.len(), refusals[0]);
    assert_eq!(reviews(&sandbox, "/mutate-pod", "placed"), 4.0 * size as f64);
    sandbox.product.controllers()[0].process.assert_running();
}
