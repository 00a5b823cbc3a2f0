mod expectations;

use std::{collections::BTreeSet, process::Command};

use serde_json::{Value, json};
use spread_core::{
    api::WorkloadSpreadStatus,
    objects::{Phase, Pod},
};

use crate::{
    Sandbox, eventually, manifests,
    sandbox::{Api, Refusal, built, output},
};

/// A namespace for one test, around a workload and a spread that are both named `web`.
///
/// If the test fails, it prints what is in the namespace and the end of our logs.
pub struct Namespace<'a> {
    pub name: String,
    pub api: &'a Api,
    /// `None` on a cluster that is not ours.
    sandbox: Option<&'a Sandbox>,
}

impl<'a> Namespace<'a> {
    pub fn new(sandbox: &'a Sandbox) -> Self {
        let mut namespace = Self::labelled(&sandbox.api, json!({}));
        namespace.sandbox = Some(sandbox);
        namespace
    }

    pub fn labelled(api: &'a Api, labels: Value) -> Self {
        let created = api
            .create(
                "/api/v1/namespaces",
                &json!({"metadata": {"generateName": "test-", "labels": labels}}),
            )
            .unwrap();
        let namespace =
            Self { name: created["metadata"]["name"].as_str().unwrap().into(), api, sandbox: None };
        eventually("the service account", || {
            namespace.api.get(&namespace.path("ServiceAccount", "default")).map_err(|r| r.message)
        });
        namespace
    }

    pub fn existing(sandbox: &'a Sandbox, name: &str) -> Self {
        Self { name: name.into(), sandbox: Some(sandbox), api: &sandbox.api }
    }

    /// A new namespace with a spread over a workload, once it has the expected shape.
    #[track_caller]
    pub fn spreading(
        sandbox: &'a Sandbox,
        kind: &str,
        limits: &str,
        size: u64,
        shape: &str,
    ) -> Self {
        let namespace = Self::new(sandbox);
        namespace.create(&manifests::spread(kind, limits));
        namespace.create(&manifests::workload(kind, size));
        namespace.expect_shape(shape);
        namespace
    }

    pub fn sandbox(&self) -> &'a Sandbox {
        self.sandbox.expect("a sandbox")
    }

    /// The path of an object, or with an empty name of its collection.
    pub fn path(&self, kind: &str, name: &str) -> String {
        self.path_in(manifests::api_version(kind), kind, name)
    }

    pub fn path_in(&self, version: &str, kind: &str, name: &str) -> String {
        let root = if version == "v1" { "api" } else { "apis" };
        let path =
            format!("/{root}/{version}/namespaces/{}/{}s/{name}", self.name, kind.to_lowercase());
        path.trim_end_matches('/').into()
    }

    pub fn try_create(&self, object: &Value) -> Result<Value, Refusal> {
        let kind = object["kind"].as_str().unwrap();
        let version = object["apiVersion"].as_str().unwrap_or(manifests::api_version(kind));
        self.api.create(&self.path_in(version, kind, ""), object)
    }

    /// Runs `kubectl apply`, and returns its warnings or its error.
    pub fn apply(&self, object: &Value) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        serde_json::to_writer(&file, object).unwrap();
        let done = self.kubectl_command(&["apply", "-f"]).arg(file.path()).output().unwrap();
        let printed = String::from_utf8(done.stderr).unwrap();
        if done.status.success() { Ok(printed) } else { Err(printed) }
    }

    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        self.try_create(object).unwrap()
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Value {
        self.api.get(&self.path(kind, name)).unwrap()
    }

    pub fn list(&self, kind: &str) -> Vec<Value> {
        self.api.list(&self.path(kind, ""))
    }

    /// Patches the object of this kind that is named `web`.
    #[track_caller]
    pub fn patch(&self, kind: &str, patch: Value) -> Value {
        self.api.patch(&self.path(kind, "web"), &patch).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        self.api.delete(&self.path(kind, name)).unwrap();
    }

    #[track_caller]
    pub fn scale(&self, kind: &str, replicas: u64) {
        if let Some(sandbox) = self.sandbox.filter(|sandbox| sandbox.is_shared)
            && self.get(kind, "web")["spec"]["replicas"].as_u64() > Some(replicas)
        {
            sandbox.await_pods_seen();
        }
        self.patch(kind, json!({"spec": {"replicas": replicas}}));
    }

    pub fn evict(&self, pod: &str) -> Result<Value, Refusal> {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        self.api.create(&format!("{}/eviction", self.path("Pod", pod)), &eviction)
    }

    /// Ends a pod as its kubelet would, without a DELETE.
    pub fn finish(&self, pod: &str, phase: &str) {
        self.patch_status("Pod", pod, json!({"phase": phase}));
    }

    pub fn set_ready(&self, pod: &str, is_ready: bool) {
        self.patch_status("Pod", pod, json!({"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]}));
    }

    #[track_caller]
    pub fn patch_status(&self, kind: &str, name: &str, status: Value) {
        self.api
            .patch(&format!("{}/status", self.path(kind, name)), &json!({"status": status}))
            .unwrap();
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String, String> {
        output(&mut self.kubectl_command(args))
    }

    /// `kubectl` in this namespace, with our plugin on its path.
    pub fn kubectl_command(&self, args: &[&str]) -> Command {
        let mut kubectl = self.sandbox().tool("kubectl");
        // A plugin's name must come before any flag.
        let (command, rest) = args.split_at(1);
        kubectl.args(command).args(["--namespace", &self.name]).args(rest);
        if command == ["spread"] {
            kubectl.env("PATH", built("kubectl-spread").parent().unwrap());
        }
        kubectl
    }

    /// The active pods of `web`.
    pub fn pods(&self) -> Vec<Pod> {
        self.pods_of("web")
    }

    pub fn pods_of(&self, app: &str) -> Vec<Pod> {
        let pods = self.api.list(&format!("{}?labelSelector=app%3D{app}", self.path("Pod", "")));
        pods.into_iter()
            .map(|pod| serde_json::from_value::<Pod>(pod).unwrap())
            .filter(Pod::is_active)
            .collect()
    }

    pub fn pods_in(&self, subset: &str) -> Vec<Pod> {
        self.pods().into_iter().filter(|pod| pod.subset_in("web") == Some(subset)).collect()
    }

    pub fn uids(&self) -> BTreeSet<String> {
        self.pods().into_iter().map(|pod| pod.uid).collect()
    }

    /// The running pods of each subset, as in `3/2/4`, and then whatever else there is.
    ///
    /// A pod counts for a subset only if its annotation says so and, where the subset is confined
    /// to one of the sandbox's zones, the scheduler has bound it to that zone's node.
    pub fn shape(&self) -> String {
        let spread = self.get("WorkloadSpread", "web");
        let mut pods = self.pods();
        let pending = pods.extract_if(.., |pod| pod.phase != Phase::Running).count();
        let count = |subset: &Value| {
            let zone = subset.pointer("/requiredNodeSelectorTerm/matchExpressions/0/values/0");
            let node = zone
                .and_then(|zone| Some(format!("node-{}", zone.as_str()?.strip_prefix("zone-")?)));
            let is_member = |pod: &mut Pod| {
                pod.subset_in("web") == subset["name"].as_str()
                    && (node.is_none() || pod.node == node)
            };
            pods.extract_if(.., is_member).count().to_string()
        };
        let mut shape = spread["spec"]["subsets"]
            .as_array()
            .unwrap()
            .iter()
            .map(count)
            .collect::<Vec<_>>()
            .join("/");
        for (count, what) in [(pods.len(), "elsewhere"), (pending, "pending")] {
            if count > 0 {
                shape += &format!(" and {count} {what}");
            }
        }
        shape
    }

    pub fn status(&self) -> WorkloadSpreadStatus {
        serde_json::from_value(self.get("WorkloadSpread", "web")["status"].take())
            .unwrap_or_default()
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        let Some(sandbox) = self.sandbox else { return };
        if std::thread::panicking() {
            let shown = [
                self.kubectl(&["get", "pods", "-o", "wide", "--show-labels"]),
                self.kubectl(&[
                    "get",
                    "rebalancers,statefulgrids,configsyncs",
                    "-o",
                    "jsonpath={.items[*].status}",
                ]),
                self.kubectl(&["get", "workloadspreads", "-o", "jsonpath={.items[*].status}"]),
                self.kubectl(&["get", "spreadpolicies", "-o", "jsonpath={.items[*].status}"]),
                self.kubectl(&["events", "--types=Warning"]),
            ];
            shown.into_iter().flatten().for_each(|text| eprintln!("{text}"));
            eprintln!("{}", sandbox.product.logs());
        } else if sandbox.is_shared {
            sandbox.clear_namespace(&self.name);
        }
    }
}
