//! `kubectl spread` on a live cluster, called through kubectl.

use std::fs;

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{named_workload, subsets, with},
    repository,
};

use crate::{SANDBOX, exclusive::exclusive};

fn spread(ns: &Namespace<'_>, args: &str) -> Result<String, String> {
    ns.kubectl(&["spread"].into_iter().chain(args.split(' ')).collect::<Vec<_>>())
}

fn report(ns: &Namespace<'_>, args: &str) -> Value {
    serde_json::from_str(&spread(ns, &format!("{args} -o json")).unwrap()).unwrap()
}

#[test]
fn plan_agrees_with_the_cluster_for_every_example() {
    let sandbox = exclusive();
    let taint = json!([{"key": "virtual-kubelet.io/provider", "effect": "NoSchedule"}]);
    sandbox.add_node("virtual", json!({"type": "virtual-kubelet"}), taint);
    let ns = Namespace::new(&sandbox);
    let examples = repository("examples").display().to_string();
    ns.kubectl(&["apply", "-f", &examples]).unwrap();
    let plans = report(&ns, &format!("plan -f {examples} --replicas 1..12"))["items"].take();
    assert_eq!(plans.as_array().unwrap().len(), ns.list("WorkloadSpread").len());
    for size in [2, 12, 4] {
        ns.kubectl(&["scale", "deployment", "--all", &format!("--replicas={size}")]).unwrap();
        for plan in plans.as_array().unwrap() {
            let name = plan["name"].as_str().unwrap();
            eventually_eq(name, plan["shapes"][size - 1]["pods"].clone(), || {
                let pods = ns.pods_of(name);
                let count = |subset: &Value| {
                    pods.iter()
                        .filter(|pod| {
                            pod.ready_since.is_some() && pod.subset_in(name) == subset.as_str()
                        })
                        .count()
                };
                plan["subsets"].as_array().unwrap().iter().map(count).collect::<Value>()
            });
        }
    }

    let planned = report(&ns, &format!("plan web -f {examples} --pod 4"));
    let live = ns.get("Pod", &ns.pods_in("spot")[0].id.name);
    for pointer in [
        "/spec/affinity",
        "/spec/containers/0/env",
        "/metadata/annotations/controller.kubernetes.io~1pod-deletion-cost",
    ] {
        assert_eq!(planned.pointer(pointer).unwrap(), live.pointer(pointer).unwrap());
    }
    let exported = sandbox.processes.folder().join(format!("{}.yaml", ns.name));
    fs::write(
        &exported,
        ns.kubectl(&["get", "ws,deployments,pods,services", "-o", "yaml"]).unwrap(),
    )
    .unwrap();
    assert!(
        spread(&ns, &format!("check -f {}", exported.display()))
            .unwrap()
            .contains(" 0 error(s), 0 warning(s)")
    );
}

#[test]
fn status_shows_the_shape_and_who_goes_first_and_follows_changes() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "2 -", 3, "2/1");
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    let last = &ns.pods_in("b")[0];
    let expected = format!(
        "{}/web  Deployment web  Ready  Balanced\n  3 replicas of revision {}\n    a  2/2  ██\n    b  1/1  █\n    first to go: {} (b), ",
        ns.name,
        last.revision(),
        last.id.name
    );
    for args in ["status", "status web --context sandbox", "status web -A"] {
        let printed = spread(&ns, args).unwrap();
        assert!(printed.contains(&expected), "{printed}");
    }
    assert_eq!(report(&ns, "status")["items"][0]["revisions"][0]["subsets"][0]["wanted"], 2);
    assert!(spread(&ns, "status wbe").unwrap_err().contains("nothing is named \"wbe\""));
    assert!(spread(&ns, "status --context elsewhere").unwrap_err().contains("elsewhere"));

    let watch = SANDBOX
        .processes
        .spawn(&ns.name, &mut ns.kubectl_command(&["spread", "status", "--watch"]));
    let shown = |text: &str| {
        eventually(text, || watch.log().contains(text).then_some(()).ok_or_else(|| watch.tail()))
    };
    shown("a  2/2  ██\n");
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("1 -")}}));
    shown("a  2/1  █▒\n    b  1/2  █░\n");
    shown("Not Balanced (ShapeDrifted): 1 pod(s)");
}

#[test]
fn explain_says_why_a_pod_is_where_it_is() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "2 -", 3, "2/1");
    let pod = ns.pods_in("b").remove(0).id.name;
    let printed = spread(&ns, &format!("explain pod/{pod}")).unwrap();
    let words = printed.split_whitespace().collect::<Vec<_>>().join(" ");
    let expected = "Node: node-b Spread: web Subset: b Why: a is full (2/2) Deletion cost: 100 On scale-in: it goes first Injected: requiredNodeSelectorTerm:";
    assert!(words.contains(expected) && words.ends_with("- zone-b"), "{printed}");

    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("2")}}));
    assert_eq!(
        report(&ns, &format!("explain {pod}"))["notes"],
        json!(["its subset has left the spread, so it is in none"])
    );
    ns.create(&named_workload("other", "Deployment", 1));
    let other = eventually("another pod", || ns.pods_of("other").pop().ok_or(String::new()));
    assert_eq!(
        report(&ns, &format!("explain {}", other.id.name))["why"],
        "no WorkloadSpread targets its workload"
    );
    assert!(spread(&ns, "explain nope").unwrap_err().contains("no pod is named \"nope\""));
}

#[test]
fn clean_removes_our_marks_and_leaves_other_costs() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "1 -", 2, "1/1");
    let costly =
        json!({"spec": {"template": {"metadata": {"annotations": {marks::DELETION_COST: "7"}}}}});
    ns.create(&with(named_workload("other", "Deployment", 1), costly));
    eventually_eq("the other pods", 1, || ns.pods_of("other").len());
    ns.expect_counted("1/1");
    assert!(
        spread(&ns, "clean web")
            .unwrap()
            .starts_with("2 pod(s) kept, since their WorkloadSpread exists")
    );

    ns.delete("WorkloadSpread", "web");
    let uids = ns.uids();
    assert_eq!(spread(&ns, "clean --dry-run").unwrap().matches("cleaned (dry run)").count(), 2);
    assert!(ns.pods().iter().all(|pod| pod.matched.is_some()));
    assert_eq!(spread(&ns, "clean").unwrap().matches("cleaned\n").count(), 2);
    for pod in ns.list("Pod") {
        let left = json!([pod["metadata"]["labels"], pod["metadata"]["annotations"]]).to_string();
        assert!(!left.contains("workloadspread"), "{left}");
    }
    assert!(ns.uids() == uids && ns.pods().iter().all(|pod| pod.cost.is_none()));
    assert_eq!(ns.pods_of("other")[0].cost, Some(7));
    assert_eq!(spread(&ns, "clean").unwrap(), "No pod has our marks.\n");
}
