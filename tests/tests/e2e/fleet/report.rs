//! `kubectl spread report`, its gauges, and the moves that `diff` foretells.

use std::process::Command;

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{with, workload},
    repository,
    sandbox::{Cluster, built, output},
};

use super::{SANDBOX, Team, ZONES};

const MIB: u64 = 1 << 20;

fn amount(pods: u64, cpu_millis: u64, mebibytes: u64) -> Value {
    json!({"pods": pods, "cpuMillis": cpu_millis, "memoryBytes": mebibytes * MIB})
}

fn held_back(report: &Value) -> Value {
    let reasons = report["heldBack"].as_array().unwrap().iter();
    reasons.map(|one| json!([one["reason"], one["pods"], one["cpuMillis"]])).collect()
}

#[test]
fn the_report_of_a_file_comes_true_and_the_gauges_agree() {
    let team = Team::new(&SANDBOX);
    // The API server makes these limits the requests.
    let container = |name: &str, cpu: &str| json!({"name": name, "image": "app:1", "resources": {"limits": {"cpu": cpu, "memory": "1Mi"}}});
    let sidecar = with(container("proxy", "2m"), json!({"restartPolicy": "Always"}));
    let on_demand = json!({"pool": format!("{}-on-demand", team.name)});
    team.cordon("spot", &ZONES, true);
    for (name, size, cpu, pod) in [
        ("web", 10, "8m", json!({"initContainers": [sidecar]})),
        ("slow", 2, "20m", json!({"terminationGracePeriodSeconds": 600})),
        ("pinned", 1, "5m", json!({"nodeSelector": on_demand})),
    ] {
        let pod = with(pod, json!({"containers": [container("main", cpu)]}));
        team.create(&with(team.app(name, size), json!({"spec": {"template": {"spec": pod}}})));
        team.await_ready(name, size as usize);
    }
    team.cordon("spot", &ZONES, false);

    let mut policy = team.policy(json!({}));
    policy["spec"]["template"]["subsets"][1]["interruptible"] = json!(true);
    let file = team.sandbox().processes.folder().join(format!("{}.json", team.name));
    let rebalancing = with(policy.clone(), json!({"spec": {"rebalance": {}}}));
    std::fs::write(&file, rebalancing.to_string()).unwrap();
    let file = file.display();
    let report = |args: &str| -> Value {
        let args = format!("report --by namespace --price spot=0.5 -o json{args}");
        serde_json::from_str(&team.plugin(&args).unwrap()).unwrap()
    };
    let before = report(&format!(" -f {file}"));
    let subsets = json!({
        "on-demand": {"now": amount(13, 145, 23), "inShape": amount(6, 75, 9)},
        "spot": {"now": amount(0, 0, 0), "inShape": amount(7, 70, 14)},
    });
    assert_eq!(before["subsets"], subsets);
    assert_eq!(before["namespaces"][&team.name]["subsets"], subsets);
    assert_eq!(before["saving"]["inShape"]["cpu"], 0.5 * 70.0 / 145.0);
    assert_eq!(
        held_back(&before),
        json!([
            ["NotMoved", 7, 70],
            ["Uninterruptible", 2, 40],
            ["Share", 3, 30],
            ["Skipped", 1, 5]
        ])
    );
    let said = team.plugin(&format!("diff -f {file}")).unwrap();
    for words in ["4/2 has 4 actual pods", "web: A rebalance would move 7 pod(s) to spot: web-"] {
        assert!(said.contains(words), "{said}");
    }

    team.apply(&policy).unwrap();
    team.expect_status(&team.name, "Enforcing", json!({"covered": 2, "skipped": 1}));
    assert_eq!(report(""), before);
    let why = team.plugin("report --price sport=0.5").unwrap_err();
    assert!(
        why.contains(r#""sport", which no spread here has; use one of: on-demand, spot"#),
        "{why}"
    );

    let policy = &format!(r#"policy="{}""#, team.name);
    let gauges = [
        ("policy_subset_pods", r#"subset="on-demand",state="now""#),
        ("policy_subset_cpu_cores", r#"subset="spot",state="in_shape""#),
        ("policy_interruptible_memory_bytes", r#"state="in_shape""#),
        ("policy_held_back_pods", r#"reason="Skipped""#),
    ];
    eventually_eq("the gauges", [13.0, 0.07, (14 * MIB) as f64, 1.0], || {
        let controllers = team.sandbox().product.controllers();
        gauges.map(|(name, labels)| {
            controllers.iter().map(|one| one.metric(name, &[policy, labels])).sum::<f64>()
        })
    });

    // A viewer of the namespace may list neither nodes nor policies, and misses the skipped workload.
    team.kubectl(&["create", "rolebinding", "dev", "--clusterrole=view", "--user=dev"]).unwrap();
    eventually_eq("the viewer's pods", Ok(json!(12)), || {
        let printed = team.plugin("report --as dev -o json");
        printed.map(|text| {
            text.parse::<Value>().unwrap()["subsets"]["on-demand"]["now"]["pods"].take()
        })
    });

    team.plugin("close spot deploy/web").unwrap();
    assert_eq!(held_back(&report(""))[0], json!(["Fallback", 7, 70]));
}

#[test]
#[ignore = "slow: starts a control plane without the chart"]
fn report_and_diff_of_a_file_need_nothing_installed() {
    let cluster = Cluster::start(true);
    let apps = [
        ("node-a", 4, json!({})),
        ("node-b", 1, json!({})),
        ("node-b", 2, json!({"control-plane": ""})),
    ];
    let _namespaces = apps.map(|(node, size, labels)| {
        let ns = Namespace::labelled(&cluster.api, with(labels, json!({"tier": "apps"})));
        for other in ["node-a", "node-b", "node-c"] {
            let cordon = json!({"spec": {"unschedulable": other != node}});
            cluster.api.patch(&format!("/api/v1/nodes/{other}"), &cordon).unwrap();
        }
        ns.create(&workload("Deployment", size));
        ns.await_ready("web", size as usize);
        ns
    });
    let plugin = |args: &str| {
        let mut plugin = Command::new(built("kubectl-spread"));
        plugin.env("KUBECONFIG", &cluster.kubeconfig).current_dir(repository(""));
        output(plugin.args(args.split(' ')))
    };
    let of_file = |command: &str| -> Value {
        let printed = plugin(&format!("{command} -A -f examples/fleet/stateless.yaml -o json"));
        serde_json::from_str(&printed.unwrap()).unwrap()
    };

    let subsets = &of_file("report")["subsets"];
    let pods = |name: &str| json!([subsets[name]["now"]["pods"], subsets[name]["inShape"]["pods"]]);
    assert_eq!([pods("on-demand"), pods("spot")], [json!([4, 3]), json!([3, 4])]);
    let diff = of_file("diff");
    let items = diff["items"].as_array().unwrap().iter();
    let outcome =
        |item: &Value| item["after"].as_str().or(item["reason"].as_str()).map(String::from);
    let mut outcomes = Vec::from_iter(items.filter_map(outcome));
    outcomes.sort();
    assert_eq!(outcomes, ["NamespaceSkipped", "on-demand=0/1 spot=1/0", "on-demand=4/2 spot=0/2"]);
    let why = plugin("report -A").unwrap_err();
    assert!(why.contains("install the chart, or try a policy with -f"), "{why}");
}
