//! A fleet of 30 unlike workloads, from a report before the install to the uninstall.

use std::{
    collections::{BTreeSet, HashSet},
    time::{Duration, Instant},
};

use spread_tests::{manifests::named_workload, sandbox::Cluster};

use super::*;

const TEAMS: [&str; 3] = ["shop", "search", "media"];
const WORKLOADS: usize = 30;
const WAIT: Duration = Duration::from_secs(8);

/// Each workload differs from its neighbours in its kind, size, requests or marks.
fn workload_number(i: usize) -> Value {
    let kind = match i % 10 {
        4 => "StatefulSet",
        9 => "Job",
        _ => "Deployment",
    };
    let requests =
        json!({"cpu": format!("{}m", 50 * (1 + i % 7)), "memory": format!("{}Mi", 64 << (i % 4))});
    let main = json!({"name": "main", "image": "app:1", "resources": {"requests": requests}});
    let sidecar = with(main.clone(), json!({"name": "proxy", "restartPolicy": "Always"}));
    let annotated = |key: &str, value| json!({"metadata": {"annotations": {key: value}}});
    let oddity = match i {
        3 => annotated("karpenter.sh/do-not-disrupt", "true"),
        13 => annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
        14 | 23 => json!({"spec": {"terminationGracePeriodSeconds": 300}}),
        8 => json!({"spec": {"nodeSelector": {"pool": "on-demand"}}}),
        _ if i % 6 == 5 => json!({"spec": {"initContainers": [sidecar]}}),
        _ => json!({}),
    };
    let template = with(json!({"spec": {"containers": [main]}}), oddity);
    let labels = if i == 18 { json!({marks::POLICY: "none"}) } else { json!({}) };
    let changes = json!({"metadata": {"labels": labels}, "spec": {"template": template}});
    with(named_workload(&format!("app-{i}"), kind, size(i) as u64), changes)
}

fn size(i: usize) -> usize {
    [6, 1, 3, 4, 5, 2, 7][i % 7]
}

/// How many of a workload's pods belong on spot. `None` if the policy leaves it alone.
fn on_spot(i: usize, percent_on_demand: usize) -> Option<usize> {
    match i {
        8 | 18 => None,
        3 | 13 | 14 | 23 => Some(0),
        _ => Some(size(i).saturating_sub((size(i) * percent_on_demand).div_ceil(100).max(2))),
    }
}

struct Fleet<'a>(&'a Cluster);

impl Fleet<'_> {
    fn add_nodes(&self, pools: &[&str], zones: &[&str]) {
        for (pool, zone) in pools.iter().flat_map(|pool| zones.iter().map(move |zone| (pool, zone)))
        {
            let labels = json!({"pool": pool, ZONE: format!("zone-{zone}")});
            self.0.add_node(&format!("{pool}-{zone}"), labels, json!([]));
        }
    }

    /// Takes nodes away as a cloud does, and then their pods.
    fn lose_nodes(&self, is_lost: impl Fn(&str) -> bool) {
        let nodes = self.0.api.list("/api/v1/nodes");
        for node in nodes.iter().map(|node| text(&node["metadata"]["name"])).filter(|n| is_lost(n))
        {
            self.0.api.delete(&format!("/api/v1/nodes/{node}")).unwrap();
        }
        for pod in self.pods().iter().filter(|pod| is_lost(node_of(pod))) {
            let (namespace, name) = (&pod["metadata"]["namespace"], &pod["metadata"]["name"]);
            drop(self.0.api.delete(&format!(
                "/api/v1/namespaces/{}/pods/{}",
                text(namespace),
                text(name)
            )));
        }
    }

    fn pods(&self) -> Vec<Value> {
        let mut pods = self.0.api.list("/api/v1/pods?labelSelector=app");
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        pods
    }

    /// Waits until every workload has its size, all running, and `check` accepts each one's nodes.
    #[track_caller]
    fn expect(&self, what: &str, check: impl Fn(usize, &[&str]) -> bool) {
        eventually(what, || {
            let pods = self.pods();
            (0..WORKLOADS).try_for_each(|i| {
                let own = pods
                    .iter()
                    .filter(|pod| pod["metadata"]["labels"]["app"] == format!("app-{i}"));
                let nodes = Vec::from_iter(own.clone().map(node_of));
                let runs = own.clone().all(|pod| pod["status"]["phase"] == "Running");
                let is_met = runs && nodes.len() == size(i) && check(i, &nodes);
                is_met.then_some(()).ok_or_else(|| format!("app-{i} on {nodes:?}"))
            })
        });
    }

    /// Checks the report against sums over the pods, and the pods on spot in shape against `wanted`.
    #[track_caller]
    fn expect_report(&self, flags: &str, wanted: impl Fn(usize) -> Option<usize>) {
        let pods = self.pods();
        let in_pool = |pool: &str| sum(pods.iter().filter(|pod| node_of(pod).starts_with(pool)));
        let in_shape = (0..WORKLOADS).flat_map(|i| {
            let own = pods
                .iter()
                .filter(move |pod| pod["metadata"]["labels"]["app"] == format!("app-{i}"));
            let count =
                wanted(i).unwrap_or(own.clone().filter(|pod| is_spot(node_of(pod))).count());
            own.take(count)
        });
        let plugin = built("kubectl-spread").display().to_string();
        let command = format!("{plugin} report -A -o json --price spot=0.35 {flags}");
        let report: Value = serde_json::from_str(&self.0.shell(&command).unwrap()).unwrap();
        let (total, subsets) = (sum(pods.iter()), &report["subsets"]);
        assert_eq!([&report["workloads"], &report["total"]], [&json!(WORKLOADS), &total]);
        assert_eq!(subsets["on-demand"]["now"], in_pool("on-demand"));
        assert_eq!(subsets["spot"], json!({"now": in_pool("spot"), "inShape": sum(in_shape)}));
        let cpu = |amount: &Value| amount["cpuMillis"].as_f64().unwrap();
        let saving = 0.65 * cpu(&in_pool("spot")) / cpu(&total);
        assert!(
            (report["saving"]["now"]["cpu"].as_f64().unwrap() - saving).abs() < 1e-3,
            "{report}"
        );
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn node_of(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}

fn is_spot(node: &str) -> bool {
    node.starts_with("spot")
}

fn sum<'a>(pods: impl Iterator<Item = &'a Value>) -> Value {
    let (mut count, mut cpu, mut memory) = (0, 0, 0);
    for pod in pods {
        count += 1;
        let lists = ["containers", "initContainers"].map(|list| pod["spec"][list].as_array());
        for requests in
            lists.into_iter().flatten().flatten().map(|one| &one["resources"]["requests"])
        {
            let number =
                |name, unit| text(&requests[name]).strip_suffix(unit).unwrap().parse::<u64>();
            cpu += number("cpu", "m").unwrap();
            memory += number("memory", "Mi").unwrap() << 20;
        }
    }
    json!({"pods": count, "cpuMillis": cpu, "memoryBytes": memory})
}

fn is_deployment(i: usize) -> bool {
    workload_number(i)["kind"] == "Deployment"
}

#[test]
#[ignore = "slow: begins without our CRDs, and moves a fleet three times"]
fn a_fleet_goes_from_a_report_through_a_spot_wave_and_a_lost_zone_to_an_uninstall() {
    let cluster = Cluster::start(true);
    let fleet = Fleet(&cluster);
    fleet.lose_nodes(|_| true);
    fleet.add_nodes(&["on-demand"], &ZONES);
    for team in TEAMS {
        let namespace = json!({"metadata": {"name": team, "labels": {"tier": "apps"}}});
        cluster.api.create("/api/v1/namespaces", &namespace).unwrap();
    }
    let collection = |i: usize| {
        let workload = workload_number(i);
        let (version, kind) =
            (text(&workload["apiVersion"]), text(&workload["kind"]).to_lowercase());
        format!("/apis/{version}/namespaces/{}/{kind}s", TEAMS[i % 3])
    };
    for i in 0..WORKLOADS {
        cluster.api.create(&collection(i), &workload_number(i)).unwrap();
    }
    fleet.expect("the fleet to run", |_, _| true);
    fleet.add_nodes(&["spot"], &ZONES);

    // The report, before anything of ours is installed.
    let strategy =
        json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": WAIT.as_secs()}});
    let spec = json!({
        "workloads": {"kinds": ["Deployment", "StatefulSet", "Job"]},
        "overridable": ["on-demand"],
        "rebalance": {"minReadySeconds": 0},
        "template": {"scheduleStrategy": strategy},
    });
    let policy = with(example("fleet/stateless").remove(0), json!({"spec": spec}));
    let file = cluster.processes.folder().join("policy.json");
    std::fs::write(&file, policy.to_string()).unwrap();
    fleet.expect_report(&format!("-f {}", file.display()), |i| on_spot(i, 30));

    // The policy. Only Deployments have Rebalancers, so the other kinds stay where they are.
    let sandbox =
        Sandbox::on(cluster, vec!["--set=rebalancer.enabled=true,rebalancer.maxMoves=100".into()]);
    let fleet = Fleet(&sandbox);
    sandbox.api.create(POLICIES, &policy).unwrap();
    let has_share = |i, nodes: &[&str], percent| {
        let found = nodes.iter().filter(|node| is_spot(node)).count();
        on_spot(i, percent).is_none_or(|wanted| found == wanted || !is_deployment(i))
    };
    fleet.expect("the shares", |i, nodes| has_share(i, nodes, 30));
    fleet.expect_report("", |i| on_spot(i, 30));

    // One team's own number.
    let half =
        json!({"metadata": {"annotations": {"max-replicas.workloadspread.io/on-demand": "50%"}}});
    sandbox.api.patch(&format!("{}/app-6", collection(6)), &half).unwrap();
    let percent = |i| if i == 6 { 50 } else { 30 };
    fleet.expect("the override", |i, nodes| has_share(i, nodes, percent(i)));
    fleet.expect_report("", |i| on_spot(i, percent(i)));

    // A spot wave. One workload loses its pods first, and the others once those have fallen back.
    for zone in ZONES {
        sandbox.api.delete(&format!("/api/v1/nodes/spot-{zone}")).unwrap();
    }
    let is_first = |pod: &Value| pod["metadata"]["labels"]["app"] == "app-0";
    let started = Instant::now();
    sandbox
        .shell("kubectl delete pods -n shop -l app=app-0,workloadspread.io/subset=spot")
        .unwrap();
    fleet.expect("the first to fall back", |i, nodes| i > 0 || !nodes.iter().any(|n| is_spot(n)));
    assert!(started.elapsed() >= WAIT - Duration::from_secs(1), "it did not wait for spot");
    let spreads = || sandbox.api.list("/apis/apps.kruise.io/v1alpha1/workloadspreads");
    let reasons = || {
        let reason = |one: &Value| {
            text(&one["status"]["subsetStatuses"][1]["conditions"][0]["reason"]).to_owned()
        };
        let mut counts = BTreeMap::<_, usize>::new();
        spreads().iter().for_each(|one| *counts.entry(reason(one)).or_default() += 1);
        counts
    };
    let one_wait =
        BTreeMap::from([("LearnedFromPolicy".into(), 27), ("PodUnschedulable".into(), 1)]);
    eventually_eq("the closures", one_wait.clone(), reasons);
    let failed_before = failed_scheduling(&sandbox);
    assert!(fleet.pods().iter().any(|pod| !is_first(pod) && is_spot(node_of(pod))));
    fleet.lose_nodes(is_spot);
    fleet.expect("the rest to fall back", |_, nodes| !nodes.iter().any(|node| is_spot(node)));
    assert_eq!(reasons(), one_wait);
    assert_eq!(failed_scheduling(&sandbox), failed_before, "a second pod waited");
    fleet.expect_report("", |i| on_spot(i, percent(i)));
    fleet.add_nodes(&["spot"], &ZONES);
    fleet.expect("the shares to return", |i, nodes| has_share(i, nodes, percent(i)));

    // A zone's loss and return. Pods that ask not to be evicted stay, and so does a lone pod.
    fleet.lose_nodes(|node| node.ends_with("-c"));
    fleet.expect("the zone's pods to run elsewhere", |i, nodes| {
        has_share(i, nodes, percent(i)) && !nodes.iter().any(|node| node.ends_with("-c"))
    });
    fleet.add_nodes(&["on-demand", "spot"], &["c"]);
    fleet.expect("even zones", |i, nodes| {
        let zones = ZONES.map(|zone| nodes.iter().filter(|node| node.ends_with(zone)).count());
        let is_even = zones.iter().max().unwrap() - zones.iter().min().unwrap() <= 1;
        let may_move = is_deployment(i) && ![3, 8, 13, 18].contains(&i);
        has_share(i, nodes, percent(i)) && (is_even || !may_move)
    });

    // The uninstall, while a pod that must not be interrupted waits for an on-demand node.
    sandbox.shell("kubectl cordon -l pool=on-demand").unwrap();
    sandbox.shell("kubectl delete pod -n media app-14-0").unwrap();
    eventually_eq("the pods that wait", 1, || {
        fleet
            .pods()
            .iter()
            .filter(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
            .count()
    });
    let running: HashSet<_> =
        fleet.pods().iter().filter(|pod| !node_of(pod).is_empty()).map(uid).collect();
    let cluster = sandbox.uninstall();
    let mut sweep = Command::new(built("spread-controller"));
    output(sweep.env("KUBECONFIG", &cluster.kubeconfig).arg("--sweep")).unwrap();
    let fleet = Fleet(&cluster);
    fleet.expect("no pod to be pending", |_, _| true);
    assert!(
        running.is_subset(&fleet.pods().iter().map(uid).collect()),
        "a running pod was replaced"
    );
}

fn uid(pod: &Value) -> String {
    text(&pod["metadata"]["uid"]).into()
}

/// The fleet's pods that the scheduler has ever turned down.
fn failed_scheduling(cluster: &Cluster) -> BTreeSet<String> {
    let events = cluster.api.list("/api/v1/events?fieldSelector=reason=FailedScheduling");
    let pods = events.iter().map(|event| text(&event["involvedObject"]["name"]));
    pods.filter(|name| name.starts_with("app-")).map(String::from).collect()
}
