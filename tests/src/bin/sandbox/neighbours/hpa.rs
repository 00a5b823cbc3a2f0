//! The real HorizontalPodAutoscaler, with a metrics server of ours.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use axum::{Router, extract::Path, routing::get};
use http::Method;
use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox,
    availability::Availability,
    eventually_eq,
    manifests::{object, spread, subsets, with, workload},
    sandbox::{Options, free_port},
};
use tokio::task::JoinSet;

const GROUP: &str = "metrics.k8s.io/v1beta1";

pub fn run() {
    let sandbox = Sandbox::start(Options::extended());
    sandbox.add_autoscaling();
    let usage = Arc::new(AtomicU64::new(87));
    let _server = serve_metrics(&sandbox, usage.clone());

    let ns = Namespace::new(&sandbox);
    ns.create(&spread("Deployment", "0% 100%"));
    ns.create(&workload("Deployment", 6));
    let target =
        json!({"name": "memory", "target": {"type": "AverageValue", "averageValue": "100"}});
    ns.create(&object(
        "HorizontalPodAutoscaler",
        json!({
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"},
            "minReplicas": 2,
            "maxReplicas": 10,
            "metrics": [{"type": "Resource", "resource": target}],
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
        }),
    ));
    ns.expect(
        "HorizontalPodAutoscaler",
        "/status/currentMetrics/0/resource/current/averageValue",
        json!("87"),
    );

    println!("A surge at 87% of the target, of a metric that does not fall with more pods");
    ns.expect_shape("0/6");
    let availability = Availability::watch(&ns);
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("50% 50%")}}));
    ns.create(&object(
        "Rebalancer",
        json!({"workloadSpread": "web", "minReadySeconds": 1, "maxMoves": "100%"}),
    ));
    ns.expect_shape("3/3");
    ns.expect_condition("Rebalancer", "Ready", "InShape", "");
    availability.assert_kept();
    assert_eq!(ns.get("Deployment", "web")["metadata"]["generation"], 1, "the autoscaler acted");

    println!("A scale-out and a scale-in keep the shape");
    ns.delete("Rebalancer", "web");
    usage.store(200, Ordering::Relaxed);
    ns.expect_shape("5/5");
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    usage.store(10, Ordering::Relaxed);
    ns.expect_shape("1/1");
    println!("The HorizontalPodAutoscaler passes");
}

/// Reports that every pod uses this much memory.
fn serve_metrics(sandbox: &Sandbox, usage: Arc<AtomicU64>) -> JoinSet<()> {
    let answer = |body: Value| ([("content-type", "application/json")], body.to_string());
    let pods = json!({"name": "pods", "singularName": "", "namespaced": true, "kind": "PodMetrics", "verbs": ["get", "list"]});
    let discovery = json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": GROUP, "resources": [pods]});
    let api = sandbox.api.clone();
    let metrics = move |Path(namespace): Path<String>| async move {
        let listed =
            api.send(Method::GET, &format!("/api/v1/namespaces/{namespace}/pods"), None).await;
        let listed: Value = listed.unwrap().parse().unwrap();
        let containers = json!([{"name": "main", "usage": {"memory": usage.load(Ordering::Relaxed).to_string()}}]);
        let sample =
            json!({"timestamp": jiff::Timestamp::now(), "window": "1s", "containers": containers});
        let of = |pod: &Value| with(sample.clone(), json!({"metadata": pod["metadata"]}));
        let items = Value::from_iter(listed["items"].as_array().unwrap().iter().map(of));
        answer(json!({"kind": "PodMetricsList", "apiVersion": GROUP, "items": items}))
    };
    let router = Router::new()
        .route(&format!("/apis/{GROUP}"), get(move || async move { answer(discovery) }))
        .route(&format!("/apis/{GROUP}/namespaces/{{namespace}}/pods"), get(metrics));
    let port = free_port();
    let server = sandbox.serve(&format!("127.0.0.1:{port}"), router);

    // Only a Service of this type needs no endpoints, which may not be on loopback.
    let service = json!({"metadata": {"name": "metrics"}, "spec": {"type": "ExternalName", "externalName": "localhost"}});
    sandbox.api.create("/api/v1/namespaces/default/services", &service).unwrap();
    let spec = json!({
        "group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": "default", "name": "metrics", "port": port}, "insecureSkipTLSVerify": true,
    });
    let registration = json!({"metadata": {"name": "v1beta1.metrics.k8s.io"}, "spec": spec});
    sandbox.api.create("/apis/apiregistration.k8s.io/v1/apiservices", &registration).unwrap();
    eventually_eq("the metrics", Ok(()), || {
        sandbox
            .api
            .get(&format!("/apis/{GROUP}/namespaces/default/pods"))
            .map(drop)
            .map_err(|why| why.message)
    });
    server
}
