use std::collections::BTreeMap;

use serde_json::json;
use spread_core::objects::Phase;
use spread_tests::{
    Namespace, Sandbox, eventually,
    manifests::{ZONE, named_workload, with},
    repository,
    sandbox::output,
};

pub fn run(sandbox: &Sandbox) {
    let namespace = Namespace::existing(sandbox, "default");
    for (example, app, sizes) in
        [("on-demand-base", "web", [2, 8, 4, 7]), ("three-zones", "api", [6, 12, 3, 9])]
    {
        let file = format!("examples/{example}.yaml");
        println!("\n$ kubectl apply -f {file}");
        namespace.kubectl(&["apply", "-f", repository(&file).to_str().unwrap()]).unwrap();
        for (step, size) in sizes.into_iter().enumerate() {
            if step > 0 {
                println!("$ kubectl scale deployment {app} --replicas={size}");
                namespace
                    .kubectl(&["scale", "deployment", app, &format!("--replicas={size}")])
                    .unwrap();
            }
            show(&namespace, app, size);
        }
        namespace
            .kubectl(&[
                "wait",
                "ws",
                app,
                &format!("--for=jsonpath={{.status.targetReplicas}}={}", sizes[3]),
            ])
            .unwrap();
        namespace.kubectl(&["wait", "ws", app, "--for=condition=Balanced"]).unwrap();
        print!(
            "$ kubectl spread status {app}\n{}",
            namespace.kubectl(&["spread", "status", app]).unwrap()
        );
    }
    fleet(sandbox);
    println!("\nRemoving the sandbox");
}

/// One policy for a namespace that has a workload already, and then gets another.
fn fleet(sandbox: &Sandbox) {
    println!("\nEach zone gets both pools, and the namespace shop gets the label tier=apps");
    for (zone, pool) in [("a", "spot"), ("b", "on-demand"), ("c", "on-demand")] {
        sandbox.add_node(
            &format!("{pool}-{zone}"),
            json!({ZONE: format!("zone-{zone}"), "pool": pool}),
            json!([]),
        );
    }
    let shop = json!({"metadata": {"name": "shop", "labels": {"tier": "apps"}}});
    sandbox.api.create("/api/v1/namespaces", &shop).unwrap();
    let namespace = Namespace::existing(sandbox, "shop");
    let pinned = json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "on-demand"}}}}});
    for workload in [
        named_workload("search", "Deployment", 4),
        with(named_workload("billing", "Deployment", 1), pinned),
    ] {
        namespace.create(&workload);
    }
    namespace.await_ready("search", 4);
    let run = |line: &str| {
        let mut kubectl = namespace.kubectl_command(&Vec::from_iter(line.split(' ')));
        print!("$ kubectl {line}\n{}", output(kubectl.current_dir(repository(""))).unwrap());
    };
    run("spread diff -f examples/fleet/stateless.yaml");
    run("apply -f examples/fleet/stateless.yaml");
    run("create deployment cart --image=nginx --replicas=30");
    for size in [30, 6] {
        if size < 30 {
            run(&format!("scale deployment cart --replicas={size}"));
        }
        eventually("the pods to be ranked", || {
            let status = namespace.kubectl(&["spread", "status", "cart"])?;
            let is_done = status.contains("Ready  Balanced")
                && status.contains(&format!("  {size} replicas"));
            if is_done && !status.contains("behind") { Ok(()) } else { Err(status) }
        });
        run("spread status cart");
    }
    namespace
        .kubectl(&["wait", "spreadpolicy/stateless", "--for=jsonpath={.status.covered}=2"])
        .unwrap();
    run("spread status -A");
}

/// Prints the subsets and nodes of the pods, once they all run.
fn show(namespace: &Namespace<'_>, app: &str, size: usize) {
    let pods = eventually("the pods to run", || {
        let pods = namespace.pods_of(app);
        let settled = pods.len() == size && pods.iter().all(|pod| pod.phase == Phase::Running);
        if settled { Ok(pods) } else { Err(format!("{} pods", pods.len())) }
    });
    let mut subsets = BTreeMap::<_, Vec<_>>::new();
    for pod in &pods {
        subsets
            .entry(pod.subset_in(app).unwrap_or("(none)"))
            .or_default()
            .extend(pod.node.as_deref());
    }
    for (subset, mut nodes) in subsets {
        let count = nodes.len();
        nodes.sort();
        nodes.dedup();
        println!("    {subset:<10} {count} {:<6} on {}", "#".repeat(count), nodes.join(", "));
    }
}
