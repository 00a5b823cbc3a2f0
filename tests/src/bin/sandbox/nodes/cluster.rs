//! The cluster that tests/nodes/run.sh has started, as its operator sees it.

use std::{env, fs, os::unix::fs::symlink, path::PathBuf, process::Command};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually, eventually_eq, repository,
    sandbox::{Api, output},
};

pub const RELEASE: &str = concat!("dist/workload-spread-", env!("CARGO_PKG_VERSION"));
pub const OURS: &str = "workload-spread";
pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/workload-spread/leases";

pub struct Cluster {
    pub api: Api,
    /// It has `dist` and `examples`, as the checkout does.
    pub home: PathBuf,
    state: PathBuf,
}

impl Cluster {
    pub fn connect() -> Self {
        let variable = |name| PathBuf::from(env::var_os(name).expect("run `make test-nodes`"));
        let (state, home) = (variable("STATE"), variable("HOME"));
        for folder in ["dist", "examples"] {
            symlink(repository(folder), home.join(folder)).unwrap();
        }
        Self { api: Api::connect(&variable("KUBECONFIG")), home, state }
    }

    /// Runs lines of shell, which must all succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).unwrap_or_else(|why| panic!("{script}\n{why}"))
    }

    pub fn try_run(&self, script: &str) -> Result<String, String> {
        let path = format!("{}/.local/bin:{}", self.home.display(), env::var("PATH").unwrap());
        output(Command::new("sh").args(["-ec", script]).env("PATH", path).current_dir(&self.home))
    }

    #[track_caller]
    pub fn upgrade(&self, flags: &str) {
        self.run(&format!("helm upgrade {OURS} {RELEASE}.tgz -n {OURS} --reuse-values {flags}"));
        self.await_rollouts();
    }

    /// Until no pod of before is left.
    #[track_caller]
    pub fn await_rollouts(&self) {
        self.run(&format!("kubectl -n {OURS} rollout status deployment --timeout 2m"));
        eventually_eq("the webhook's pods", 2, || self.pods("webhook").len());
    }

    #[track_caller]
    pub fn helm_test(&self) {
        let printed = self.run(&format!("helm test {OURS} -n {OURS} --logs"));
        assert!(printed.contains("spreads can be applied"), "{printed}");
    }

    /// Has the hub stop or start a node, or the control plane.
    pub fn order(&self, order: &str) {
        let obeyed = || fs::read_to_string(self.state.join("obeyed")).unwrap_or_default();
        let expected = format!("{}{order}\n", obeyed());
        fs::write(self.state.join("orders"), format!("{order}\n")).unwrap();
        eventually_eq("the orders obeyed", expected, obeyed);
    }

    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::labelled(&self.api, json!({}))
    }

    pub fn pods(&self, component: &str) -> Vec<Value> {
        let selector = format!("labelSelector=app.kubernetes.io/component%3D{component}");
        self.api.list(&format!("/api/v1/namespaces/{OURS}/pods?{selector}"))
    }

    pub fn nodes_of(&self, component: &str) -> Vec<String> {
        let pods = self.pods(component).into_iter();
        let staying = pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        staying.map(|pod| text(&pod["spec"]["nodeName"])).collect()
    }

    /// The pod of the controller that holds the Lease.
    pub fn leader(&self) -> Value {
        eventually("a leader", || {
            let lease = self.api.get(&format!("{LEASES}/{OURS}-controller")).unwrap_or_default();
            let holder = text(&lease["spec"]["holderIdentity"]);
            let holds = |pod: &Value| holder.starts_with(&text(&pod["metadata"]["name"]));
            self.pods("controller").into_iter().find(holds).ok_or(holder)
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs =
                format!("logs -n {OURS} -l app.kubernetes.io/name={OURS} --prefix --ignore-errors");
            for args in ["get pods,ws -A -o wide", "events -A --types=Warning", &logs] {
                let shown =
                    self.try_run(&format!("kubectl --request-timeout 10s {args} | tail -60"));
                eprintln!("{}", shown.unwrap_or_else(|why| why));
            }
            // Only the API server knows why a call failed, and its log goes with the cluster.
            let log = fs::read_to_string(self.state.join("log/apiserver.log")).unwrap_or_default();
            for line in log.lines().rev().filter(|line| line.contains("Failed calling")).take(20) {
                eprintln!("{line}");
            }
        }
    }
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
