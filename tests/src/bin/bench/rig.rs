//! What the parts share: a sandbox with the baselines, and a timed scale-up.

use std::{
    fs,
    future::ready,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use spread_core::{
    objects::Kind,
    placement::{Placement, inject},
    spread::Spread,
};
use spread_shared::cluster::{Client, Event, Query};
use spread_tests::{
    Namespace, RUNTIME, Sandbox, eventually,
    manifests::{api_version, spread, workload},
    sandbox::{Api, Options, Stub, sum_metric},
};

/// A step that takes longer has failed.
pub const LONGEST_STEP: Duration = Duration::from_secs(900);
const SETTLED_WINDOW: Duration = Duration::from_secs(30);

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

    /// The processes of each.
    pub fn programs(&self) -> [(&'static str, Vec<u32>); 6] {
        let product = &self.sandbox.product;
        let [webhooks, controllers] = [product.webhooks(), product.controllers()]
            .map(|pods| pods.iter().map(|pod| pod.process.id()).collect());
        let [api, etcd, manager] = ["kube-apiserver", "etcd", "kube-controller-manager"]
            .map(|name| (name, vec![self.sandbox.pid(name)]));
        let bench = ("bench", vec![std::process::id()]);
        [api, etcd, manager, ("webhook", webhooks), ("controller", controllers), bench]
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
        keeps_off: false,
        subset: Some(0),
        record: Some("0".repeat(36)),
        cost: Some(300),
        reason: "a has room (1/400)".into(),
    };
    inject::apply(&mut after, None, "fixed", spread.in_force().unwrap(), &placement).unwrap();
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
    time_until(
        ns,
        "ReplicaSet",
        move |set| set["status"]["replicas"] == pods,
        || ns.scale("Deployment", pods),
    )
}

/// The time from the start of `step` until an object of this kind is done.
pub fn time_until(
    ns: &Namespace<'_>,
    kind: &str,
    is_done: impl Fn(&Value) -> bool + Send + 'static,
    step: impl FnOnce(),
) -> Duration {
    let resource = Kind::find(api_version(kind), kind).and_then(|kind| kind.resource());
    let query = Query::new(resource.unwrap_or_else(|| Query::spreads("").resource), &ns.name);
    let is_it = move |event: &_| ready(matches!(event, Event::Applied(object) if is_done(object)));
    let mut done = Box::pin(Client::from(ns.api.0.clone()).watch(&query).filter(is_it));
    let done = RUNTIME.spawn(async move {
        tokio::time::timeout(LONGEST_STEP, done.next()).await.map(|_| Instant::now())
    });
    let started = Instant::now();
    step();
    RUNTIME.block_on(done).unwrap().expect("the step to end") - started
}

/// Posts each object to its path, several at a time.
pub fn create_all(api: &Api, objects: impl Iterator<Item = (String, Value)>) {
    RUNTIME.block_on(stream::iter(objects).for_each_concurrent(32, async |(path, object)| {
        api.send(Method::POST, &path, Some(&object)).await.unwrap();
    }));
}

/// How many pods of the Deployment `web` are in each subset.
pub fn shape(ns: &Namespace<'_>) -> [u64; 3] {
    let deployment = serde_json::from_value(ns.get("Deployment", "web")).unwrap();
    let pods = RUNTIME.block_on(Client::from(ns.api.0.clone()).pods(&deployment)).unwrap();
    ["a", "b", "c"]
        .map(|name| pods.iter().filter(|pod| pod.subset_in("web") == Some(name)).count() as u64)
}

pub fn cpu_seconds(pids: &[u32]) -> f64 {
    let threads = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    let lines =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    lines.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
}

/// Our writes of a status and of a pod so far, with any outcome. A kubelet writes only a pod's status.
pub fn writes(api: &Api) -> (f64, f64) {
    let metrics = api.text("/metrics").unwrap();
    let count = |labels: &[&str]| sum_metric(&metrics, "apiserver_request_total", labels);
    let writes = |resource, subresource| {
        ["verb=\"PUT\"", "verb=\"PATCH\""]
            .map(|verb| count(&[resource, subresource, verb]))
            .iter()
            .sum()
    };
    (
        writes(",resource=\"workloadspreads\"", "subresource=\"status\""),
        writes(",resource=\"pods\"", "subresource=\"\""),
    )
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

/// Everything that our accounts may write, but the Lease. Kubernetes' events are in the core group.
pub fn our_writes(api: &Api) -> f64 {
    let resources = [
        "workloadspreads",
        "spreadpolicies",
        "pods",
        "replicasets",
        "statefulsets",
        "jobs",
        "roles",
        "secrets",
        "mutatingwebhookconfigurations",
        "validatingwebhookconfigurations",
    ];
    let verbs = ["POST", "PUT", "PATCH", "APPLY", "DELETE"];
    let events = api.metric("apiserver_request_total", &["group=\"events.k8s.io\"", "verb=\"P"]);
    events + resources.map(|resource| requests(api, resource, &verbs)).iter().sum::<f64>()
}

/// Those writes, and our millicores, over the next half minute.
pub fn at_rest(sandbox: &Sandbox) -> (f64, f64) {
    let pids: Vec<_> = sandbox.product.pods().iter().map(|pod| pod.process.id()).collect();
    let before = (our_writes(&sandbox.api), cpu_seconds(&pids));
    std::thread::sleep(SETTLED_WINDOW);
    let millicores = (cpu_seconds(&pids) - before.1) * 1000.0 / SETTLED_WINDOW.as_secs_f64();
    (our_writes(&sandbox.api) - before.0, millicores)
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
