//! Nobody gains a right through us. Each tenant is a service account with a token of its own.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually,
    manifests::{api_version, object, spread, with},
    sandbox::Api,
    servers::{Servers, reply},
};

use super::{EXTENDED, config_sync::sync, grid::grid, out_of_shape, rebalancer};

/// An account that may write our kinds, and at first nothing else.
struct Tenant<'a> {
    ns: Namespace<'a>,
    api: Api,
}

impl Tenant<'_> {
    fn new() -> Self {
        let ns = Namespace::new(&EXTENDED);
        ns.create(&json!({"kind": "ServiceAccount", "metadata": {"name": ns.name}}));
        let tenant = Self { api: Api::connect(&EXTENDED.kubeconfig_of(&ns.name, &ns.name)), ns };
        tenant.grant("role", "*", "workloadspreads,rebalancers,statefulgrids,configsyncs");
        tenant.grant("clusterrole", "*", "spreadpolicies");
        tenant
    }

    fn grant(&self, role: &str, verb: &str, resource: &str) {
        let name = &self.ns.name;
        let unique = format!("{name}-{}", fastrand::u32(..));
        let group = |resource: &str| match resource.split('/').next().unwrap() {
            "workloadspreads" => "apps.kruise.io",
            "rebalancers" | "statefulgrids" | "configsyncs" | "spreadpolicies" => {
                "workloadspread.io"
            }
            "deployments" | "statefulsets" | "daemonsets" => "apps",
            "cronjobs" => "batch",
            _ => "",
        };
        let rule =
            |one: &str| json!({"verbs": [verb], "apiGroups": [group(one)], "resources": [one]});
        let rules = Value::from_iter(resource.split(',').map(rule));
        let rbac = "/apis/rbac.authorization.k8s.io/v1";
        let (kind, root) = match role {
            "role" => ("Role", format!("{rbac}/namespaces/{name}")),
            _ => ("ClusterRole", rbac.to_owned()),
        };
        let subjects = json!([{"kind": "ServiceAccount", "namespace": name, "name": name}]);
        for (plural, body) in [
            (format!("{role}s"), json!({"rules": rules})),
            (
                format!("{role}bindings"),
                json!({"roleRef": {"kind": kind, "name": unique}, "subjects": subjects}),
            ),
        ] {
            let object = with(body, json!({"metadata": {"name": unique}}));
            self.ns.api.create(&format!("{root}/{plural}"), &object).unwrap();
        }
    }

    fn create(&self, object: &Value) -> Result<Value, String> {
        let path = match object["kind"].as_str().unwrap() {
            "SpreadPolicy" => format!("/apis/{}/spreadpolicies", api_version("Rebalancer")),
            kind => self.ns.path(kind, ""),
        };
        self.api.create(&format!("{path}?dryRun=All"), object).map_err(|refusal| refusal.message)
    }

    /// The object is refused for each of these rights in turn, and taken once it has them all.
    #[track_caller]
    fn expect_needs(&self, object: &Value, role: &str, rights: &[&str]) {
        for right in rights {
            eventually(&format!("a refusal for {right}"), || match self.create(object) {
                Err(refusal) if refusal.contains(&format!("may not {right}")) => Ok(()),
                other => Err(format!("{other:?}")),
            });
            let (verb, resource) = right.split_once(' ').unwrap();
            self.grant(role, verb, resource);
        }
        eventually("the object to be taken", || self.create(object));
    }
}

#[test]
fn an_author_needs_the_rights_that_the_object_uses() {
    let side = |name| json!({"kind": "Deployment", "name": name});
    let handover =
        object("Rebalancer", json!({"handover": {"from": side("blue"), "to": side("green")}}));
    let hook = json!({"port": 1, "authSecret": "key", "steps": [{"path": "/"}]});
    let restarting = sync(json!({"onRestartKeys": "Rollout"}));
    let to_sync = [
        "get configmaps",
        "patch configmaps",
        "patch deployments",
        "patch statefulsets",
        "patch daemonsets",
        "create pods/proxy",
    ];
    for (object, rights) in [
        (spread("StatefulSet", "1 -"), &["patch statefulsets"][..]),
        (handover, &["patch deployments/scale"]),
        (rebalancer(hook), &["create pods/eviction", "create pods/proxy", "get secrets"]),
        (
            grid(json!({"units": [{"name": "a"}]})),
            &[
                "create statefulsets",
                "create services",
                "patch statefulsets",
                "patch services",
                "delete statefulsets",
                "delete services",
            ],
        ),
        (restarting, &to_sync),
    ] {
        Tenant::new().expect_needs(&object, "role", rights);
    }

    let tenant = Tenant::new();
    let spec = json!({"workloads": {"kinds": ["CronJob"]}, "template": {"subsets": [{"name": "a"}]}, "rebalance": {}});
    let policy = with(
        object("Rebalancer", spec),
        json!({"kind": "SpreadPolicy", "metadata": {"name": tenant.ns.name}}),
    );
    tenant.expect_needs(&with(policy.clone(), json!({"spec": {"mode": "Audit"}})), "role", &[]);
    tenant.grant("role", "patch", "cronjobs");
    tenant.expect_needs(&policy, "clusterrole", &["patch cronjobs", "create pods/eviction"]);
}

#[test]
fn a_namespaces_editor_has_all_those_rights() {
    let tenant = Tenant::new();
    // No controller of the sandbox fills the role edit from its parts.
    let account = format!("--serviceaccount={0}:{0}", tenant.ns.name);
    for part in ["edit", "view"] {
        let role = format!("--clusterrole=system:aggregate-to-{part}");
        tenant.ns.kubectl(&["create", "rolebinding", part, &role, &account]).unwrap();
    }
    let hook = json!({"port": 1, "authSecret": "key", "steps": [{"path": "/"}]});
    let restarting = sync(json!({"onRestartKeys": "Rollout"}));
    for object in [spread("Deployment", "1 -"), rebalancer(hook), grid(json!({})), restarting] {
        tenant.expect_needs(&object, "role", &[]);
    }
}

#[test]
fn what_is_stored_can_be_paused_closed_labelled_and_deleted_without_them() {
    let tenant = Tenant::new();
    let (mut subsets, path) = (
        tenant.ns.create(&spread("Deployment", "1 -"))["spec"]["subsets"].take(),
        tenant.ns.path("WorkloadSpread", "web"),
    );
    let patch = |patch: Value| tenant.api.patch(&path, &patch).map_err(|refusal| refusal.message);
    eventually("the right to write", || patch(json!({"metadata": {"labels": {"team": "a"}}})));
    subsets[1]["closed"] = json!(true);
    patch(json!({"spec": {"paused": true, "subsets": subsets}})).unwrap();
    subsets[1]["patch"] = json!({"spec": {"serviceAccountName": "admin"}});
    for edit in [json!({"subsets": subsets}), json!({"scheduleStrategy": {"type": "Fixed"}})] {
        let refusal = patch(json!({"spec": edit})).unwrap_err();
        assert!(refusal.contains("may not patch deployments named web"), "{refusal}");
    }
    tenant.api.delete(&path).unwrap();

    tenant.ns.create(&rebalancer(Value::Null));
    let pause = |is_on: bool| {
        tenant.api.patch(&tenant.ns.path("Rebalancer", "web"), &json!({"spec": {"paused": is_on}}))
    };
    pause(true).unwrap();
    assert!(pause(false).unwrap_err().message.contains("may not create pods/eviction"));
}

#[test]
fn the_controller_reads_secrets_only_where_a_namespace_has_bound_its_role() {
    let ns = out_of_shape(&EXTENDED, 2, 1);
    let controller = "--as=system:serviceaccount:workload-spread:workload-spread-controller";
    let may_read = |namespace: &str| {
        let asked = ["auth", "can-i", "get", "secrets", controller, "--namespace", namespace];
        ns.kubectl(&asked).is_ok()
    };
    let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    let metadata = json!({"name": "web", "labels": {marks::HOOK_AUTH: "true"}});
    ns.create(&json!({"kind": "Secret", "metadata": metadata, "stringData": {"token": "t"}}));
    ns.create(&rebalancer(json!({"port": 8080, "authSecret": "web", "steps": [{"path": "/"}]})));
    ns.expect_condition("Rebalancer", "Ready", "HookFailed", "Secret web may not be read");
    let message = ns.get("Rebalancer", "web")["status"]["conditions"][0]["message"].take();
    EXTENDED.shell(message.as_str().unwrap().split_once("run: ").unwrap().1).unwrap();
    ns.expect_shape("1/1");
    assert!(may_read(&ns.name) && !may_read("kube-system"));
}
