use std::collections::BTreeMap;

use spread_core::objects::Phase;
use spread_tests::{Namespace, Sandbox, eventually, repository};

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
    println!("\nRemoving the sandbox");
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
