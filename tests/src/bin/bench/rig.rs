//! What the parts share: a sandbox with the baselines, and a timed scale-up.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::apps::v1::ReplicaSet;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use spread_core::{
    placement::{Placement, inject},
    spread::Spread,
};
use spread_tests::{
    Namespace, RUNTIME, Sandbox, eventually,
    manifests::{spread, workload},
    sandbox::{Api, Options, Stub, sum_metric},
};

/// A burst that takes longer has failed.
const LONGEST_BURST: Duration = Duration::from_secs(900);

/// A sandbox without a scheduler, with one webhook replica and the fixed-patch webhook.
pub struct Rig {
    _stub: Stub,
    pub sandbox: Sandbox,
}

impl Rig {
    pub fn start() -> Self {
        let sandbox = Sandbox::start(Options {
            scheduler: false,
            ..Options::default().set("webhook.replicas=1")
        });
        let scope = json!({
            "namespaceSelector": {"matchLabels": {"fixed-patch": "true"}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        });
        let rig =
            Self { _stub: Stub::install(&sandbox, scope, Some(fixed_patch()), |_| ()), sandbox };
        // The API server's first requests of a kind are slow, and it has yet to notice the stub.
        for ns in [rig.fixed_patch_namespace(), rig.namespace()] {
            ns.create(&spread("Deployment", "50% 50%"));
            scale_up(&ns, 100);
        }
        rig
    }

    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::labelled(&self.sandbox.api, json!({}))
    }

    pub fn fixed_patch_namespace(&self) -> Namespace<'_> {
        Namespace::labelled(
            &self.sandbox.api,
            json!({"control-plane": "true", "fixed-patch": "true"}),
        )
    }
}

/// A namespace that our webhook and policy skip, as Kruise's webhook does.
pub fn exempt_namespace(api: &Api) -> Namespace<'_> {
    Namespace::labelled(api, json!({"control-plane": "true"}))
}

/// The patch that we would send for the first pod, so that the API server has the same to apply.
fn fixed_patch() -> Value {
    let spread: Spread = serde_json::from_value(spread("Deployment", "400")).unwrap();
    let before = workload("Deployment", 0)["spec"]["template"].take();
    let mut after = before.clone();
    let placement = Placement {
        subset: Some(0),
        record: Some("0".repeat(36)),
        cost: Some(300),
        reason: "a has room (1/400)".into(),
    };
    inject::apply(&mut after, "fixed", spread.in_force().unwrap(), &placement).unwrap();
    json!(json_patch::diff(&before, &after))
}

/// Makes the Deployment `web` and times its scale-up from 0, until its ReplicaSet counts every pod.
pub fn scale_up(ns: &Namespace<'_>, pods: u64) -> Duration {
    ns.create(&workload("Deployment", 0));
    eventually("the ReplicaSet", || {
        ns.list("ReplicaSet")
            .pop()
            .filter(|set| set["status"]["observedGeneration"] == 1)
            .ok_or(String::new())
    });
    let sets = kube::Api::<ReplicaSet>::namespaced(ns.api.0.clone(), &ns.name);
    let counts = watcher(sets, watcher::Config::default())
        .default_backoff()
        .applied_objects()
        .map_ok(|set| set.status.map(|status| status.replicas));
    let mut full = Box::pin(counts.filter(move |count| {
        std::future::ready(matches!(count, Ok(Some(count)) if *count as u64 == pods))
    }));
    let done = RUNTIME.spawn(async move {
        tokio::time::timeout(LONGEST_BURST, full.next()).await.map(|_| Instant::now())
    });

    let started = Instant::now();
    ns.scale("Deployment", pods);
    RUNTIME.block_on(done).unwrap().expect("the burst to end") - started
}

/// Requests that the API server has served for a resource, with any outcome.
pub fn requests(api: &Api, resource: &str, verbs: &[&str]) -> f64 {
    let (metrics, resource) = (api.text("/metrics").unwrap(), format!(",resource=\"{resource}\""));
    verbs
        .iter()
        .map(|verb| {
            sum_metric(
                &metrics,
                "apiserver_request_total",
                &[&resource, &format!("verb=\"{verb}\"")],
            )
        })
        .sum()
}

/// Waits until a value has stood still for a second, and returns it.
pub fn await_quiet<T: PartialEq + std::fmt::Debug>(mut value: impl FnMut() -> T) -> T {
    let mut last = value();
    eventually("the writes to end", || {
        std::thread::sleep(Duration::from_secs(1));
        let before = std::mem::replace(&mut last, value());
        if before == last { Ok(before) } else { Err(format!("{last:?}")) }
    })
}
