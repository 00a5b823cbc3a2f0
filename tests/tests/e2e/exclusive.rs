//! Sandboxes that tests take in turn, to stop our processes, count requests or change the cluster.
//!
//! A control plane takes seconds of CPU to start, so each is emptied and used again. A test needs one
//! of its own only if it changes what `reset` does not put back, such as a CRD or an admission policy.

use std::{ops::Deref, sync::LazyLock};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};
use spread_tests::{
    Sandbox,
    manifests::with,
    sandbox::{Options, Product},
};

/// The objects of the release that a test may edit or delete, by collection and name.
const RESTORED: [(&str, &str); 6] = [
    ("apps/v1/namespaces/workload-spread/deployments", "workload-spread-controller"),
    ("apps/v1/namespaces/workload-spread/deployments", "workload-spread-operator"),
    ("admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", "00-workload-spread-webhook"),
    ("admissionregistration.k8s.io/v1/validatingwebhookconfigurations", "workload-spread-webhook"),
    ("rbac.authorization.k8s.io/v1/clusterroles", "workload-spread-extensions"),
    ("rbac.authorization.k8s.io/v1/clusterroles", "workload-spread-webhook"),
];

/// The sandboxes that no test has at present. `None` is one that is yet to be started.
static IDLE: LazyLock<Mutex<Vec<Option<Reusable>>>> =
    LazyLock::new(|| Mutex::new(vec![None, None]));
static RETURNED: Condvar = Condvar::new();

/// A sandbox for this test alone, with every kind enabled, new processes and no workload.
/// Pods stay held in an outage.
pub fn exclusive() -> Exclusive {
    let mut idle = IDLE.lock();
    RETURNED.wait_while(&mut idle, |idle| idle.is_empty());
    let running = idle.iter().position(Option::is_some).unwrap_or(0);
    // From here on a panic gives the place back.
    let mut taken = Exclusive(idle.swap_remove(running));
    drop(idle);
    match &taken.0 {
        Some(used) => used.reset(),
        None => taken.0 = Some(Reusable::start()),
    }
    taken
}

pub struct Exclusive(Option<Reusable>);

impl Exclusive {
    /// Restarts the controller and the operator with another value for a flag, as in `--node-wait=3`.
    pub fn set_flag(&self, flag: &str) {
        let name = flag.split_inclusive('=').next().unwrap();
        for component in ["controller", "operator"] {
            Product::edit_container(self, component, |container| {
                let args = container["args"].as_array_mut().unwrap().iter_mut();
                for arg in args.filter(|arg| arg.as_str().unwrap().starts_with(name)) {
                    *arg = json!(flag);
                }
            });
        }
        self.product.start_controller(self);
    }
}

impl Deref for Exclusive {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0.as_ref().unwrap().sandbox
    }
}

impl Drop for Exclusive {
    /// A test that has failed may have left anything behind, so its sandbox is not used again.
    fn drop(&mut self) {
        let kept = self.0.take().filter(|_| !std::thread::panicking());
        if let Some(Reusable { sandbox, .. }) = &kept {
            // Even idle, they keep the API server busy.
            sandbox.product.kill_controller(sandbox);
            sandbox.product.kill_webhooks();
        }
        IDLE.lock().push(kept);
        RETURNED.notify_one();
    }
}

struct Reusable {
    sandbox: Sandbox,
    /// Each of [`RESTORED`], as it was at first.
    installed: [Value; RESTORED.len()],
}

impl Reusable {
    fn start() -> Self {
        let sandbox = Sandbox::start(Options::extended().holding());
        let installed = RESTORED.map(|(collection, name)| {
            let object = sandbox.api.get(&format!("/apis/{collection}/{name}")).unwrap();
            with(object, json!({"metadata": {"resourceVersion": null, "uid": null}}))
        });
        Self { sandbox, installed }
    }

    fn reset(&self) {
        let (sandbox, product) = (&self.sandbox, &self.sandbox.product);
        sandbox.clear();
        for ((collection, name), object) in RESTORED.into_iter().zip(&self.installed) {
            let body = with(object.clone(), json!({"metadata": null}));
            let restored = match sandbox.api.patch(&format!("/apis/{collection}/{name}"), &body) {
                Err(refusal) if refusal.code == 404 => {
                    sandbox.api.create(&format!("/apis/{collection}"), object)
                }
                patched => patched,
            };
            restored.unwrap();
            // Helm 4 refuses to upgrade a field that someone else has written.
            let managers =
                json!({"metadata": {"managedFields": object["metadata"]["managedFields"]}});
            sandbox.api.patch(&format!("/apis/{collection}/{name}"), &managers).unwrap();
        }
        product.start_webhooks(sandbox);
        Product::await_calls(sandbox);
        product.start_controller(sandbox);
    }
}
