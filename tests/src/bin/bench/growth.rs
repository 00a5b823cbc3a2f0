//! What one change costs beside many objects that it does not concern, at two sizes.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{named_spread, named_workload, object, with},
    sandbox::{Api, Options},
};

use crate::{
    fleet::POLICIES,
    report::Report,
    rig::{await_quiet, create_all, requests},
};

const NAMESPACES_PER_POLICY: usize = 5;
const REST: Duration = Duration::from_secs(30);

fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|i| format!("app-{i}"))
}

fn create_in(ns: &Namespace<'_>, kind: &str, objects: impl Iterator<Item = Value>) {
    create_all(ns.api, objects.map(|object| (ns.path(kind, ""), object)));
}

fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|one| one["type"] == "Ready" && one["status"] == "True")
}

/// Polls seldom, since each list of this size is a load of its own.
fn await_ready(api: &Api, path: &str) {
    eventually_eq("how many are not Ready", 0, || {
        std::thread::sleep(Duration::from_secs(1));
        api.list(path).iter().filter(|object| !is_ready(object)).count()
    });
}

/// Rebalancers in one namespace, each with a spread and a Deployment. One Deployment has ten pods.
pub fn rebalancers(report: &mut Report) {
    let [few, many] = [100, 1000].map(|count| {
        let sandbox = Sandbox::start(Options::extended().set("webhook.replicas=1"));
        let (api, ns) = (&sandbox.api, Namespace::new(&sandbox));
        let spreads = names(count).map(|name| named_spread(&name, "Deployment", "50% 50%"));
        create_in(&ns, "WorkloadSpread", spreads);
        let size = |name: &str| if name == "app-0" { 10 } else { 0 };
        let workloads = names(count).map(|name| named_workload(&name, "Deployment", size(&name)));
        create_in(&ns, "Deployment", workloads);
        await_ready(api, &ns.path("WorkloadSpread", ""));
        await_quiet(|| requests(api, "deployments", &["PUT"]));

        let rebalancer = |name: String| {
            let rebalancer = object("Rebalancer", json!({"workloadSpread": name}));
            with(rebalancer, json!({"metadata": {"name": name}}))
        };
        let started = Instant::now();
        create_in(&ns, "Rebalancer", names(count).map(rebalancer));
        await_ready(api, &ns.path("Rebalancer", ""));
        let seconds = started.elapsed().as_secs_f64();
        let warnings = ns.list("Event").into_iter().filter(|one| one["reason"] == "SpreadNotFound");
        let false_reports = warnings.count() as f64;

        let controller = sandbox.product.controllers().remove(0);
        let reconciles = || controller.metric("extension_reconciles_total", &["Rebalancer"]);
        let before = await_quiet(reconciles);
        for pod in ns.await_ready("app-0", 10) {
            ns.delete("Pod", &pod.id.name);
        }
        ns.await_ready("app-0", 10);
        let reconciles = await_quiet(reconciles) - before;
        println!(
            "\n{count} Rebalancers were made and Ready in {seconds:.1} s. Replacing 10 pods beside them took {reconciles} reconciles."
        );
        (seconds, false_reports, reconciles)
    });
    report.at_most("1,000 Rebalancers: seconds until all are Ready", many.0, 30.0);
    report.at_most("The same: reports of SpreadNotFound", many.1, 0.0);
    report.at_most(
        "Replacing 10 pods: reconciles beside 1,000 Rebalancers over 100",
        many.2 / few.2,
        2.0,
    );
}

/// Policies that each select five namespaces. In each of those they cover one workload, or skip it for
/// want of a ServiceAccount.
fn start_policies(count: usize, patch: &Value) -> Sandbox {
    let sandbox = Sandbox::start(Options::default().set("webhook.replicas=1"));
    let api = &sandbox.api;
    let namespaces =
        || (0..count * NAMESPACES_PER_POLICY).map(|i| (format!("team-{i}"), i % count));
    let namespace = |(name, policy): (String, usize)| {
        let metadata = json!({"name": name, "labels": {"policy": format!("app-{policy}")}});
        ("/api/v1/namespaces".into(), json!({"metadata": metadata}))
    };
    create_all(api, namespaces().map(namespace));
    let workload = |(name, _): (String, usize)| {
        let path = Namespace::existing(&sandbox, &name).path("Deployment", "");
        (path, named_workload("web", "Deployment", 0))
    };
    create_all(api, namespaces().map(workload));
    let policy = |name: String| {
        let template =
            json!({"subsets": [{"name": "a", "maxReplicas": 1}, {"name": "b", "patch": patch}]});
        let spec =
            json!({"namespaceSelector": {"matchLabels": {"policy": name}}, "template": template});
        (POLICIES.into(), with(object("SpreadPolicy", spec), json!({"metadata": {"name": name}})))
    };
    create_all(api, names(count).map(policy));
    sandbox
}

/// The lists within a namespace.
fn lists(api: &Api) -> f64 {
    api.metric("apiserver_request_total", &["verb=\"LIST\"", "scope=\"namespace\""])
}

fn await_count(api: &Api, policy: &str, generation: u64, field: &str) {
    eventually(&format!("{policy} to report all as {field}"), || {
        let status = api.get(&format!("{POLICIES}/{policy}")).unwrap()["status"].take();
        let is_done =
            status["observedGeneration"] == generation && status[field] == NAMESPACES_PER_POLICY;
        if is_done { Ok(()) } else { Err(status.to_string()) }
    });
}

pub fn policies(report: &mut Report) {
    let [few, many] = [10, 100].map(|count| {
        let sandbox = start_policies(count, &Value::Null);
        let api = &sandbox.api;
        names(count).for_each(|policy| await_count(api, &policy, 1, "covered"));
        let before = await_quiet(|| lists(api));
        let edit = json!({"spec": {"template": {"subsets": [{"name": "a", "maxReplicas": 2}, {"name": "b"}]}}});
        api.patch(&format!("{POLICIES}/app-0"), &edit).unwrap();
        await_count(api, "app-0", 2, "covered");
        let lists = await_quiet(|| lists(api)) - before;
        println!("\nAn edit of one of {count} policies, each for 5 namespaces, took {lists} lists.");
        lists
    });
    report.at_most("An edit of one policy: lists beside 100 policies over 10", many / few, 2.0);

    let sandbox = start_policies(100, &json!({"spec": {"serviceAccountName": "missing"}}));
    let api = &sandbox.api;
    names(100).for_each(|policy| await_count(api, &policy, 1, "skipped"));
    let before = await_quiet(|| lists(api));
    std::thread::sleep(REST);
    report.at_most(
        "500 namespaces with a skipped workload: lists in 30 s",
        lists(api) - before,
        0.0,
    );
}

/// What the garbage collector reads for the Roles that list a namespace's spreads.
pub fn owners(report: &mut Report) {
    let sandbox = Sandbox::start(Options {
        scheduler: false,
        ..Options::default().set("webhook.replicas=1")
    });
    let api = &sandbox.api;
    let reads = || requests(api, "workloadspreads", &["GET"]);
    let await_listed = |ns: &Namespace<'_>, count: usize| {
        let roles = ns.path_in("rbac.authorization.k8s.io/v1", "Role", "");
        eventually_eq("the spreads that own a Role", count, || {
            let owners =
                |role: &Value| role["metadata"]["ownerReferences"].as_array().map_or(0, Vec::len);
            api.list(&roles).iter().map(|role| owners(role).saturating_sub(1)).sum::<usize>()
        });
    };
    // The first round is not measured. Until the garbage collector has discovered a new CRD, which takes
    // up to 30 s, it reads each owner of that kind again and again.
    let [_, few, many] = [1, 100, 1000].map(|count| {
        let (ns, before, started) = (Namespace::new(&sandbox), await_quiet(reads), Instant::now());
        create_in(&ns, "WorkloadSpread", names(count).map(|name| named_spread(&name, "Deployment", "1 -")));
        await_listed(&ns, count);
        let (seconds, made) = (started.elapsed().as_secs_f64(), await_quiet(reads));
        sandbox.product.stop_controller();
        ns.delete("WorkloadSpread", "app-0");
        await_listed(&ns, count - 1);
        let [making, deleting] = [made - before, await_quiet(reads) - made];
        println!(
            "\nMaking {count} spreads in one namespace took {seconds:.1} s and {making} reads of a spread, and deleting one {deleting}."
        );
        sandbox.product.start_controller(&sandbox);
        [making, deleting]
    });
    report.at_most("Making 1,000 spreads in one namespace: reads of a spread", many[0], 100.0);
    report.at_most("Deleting one: reads beside 1,000 spreads over 100", many[1] / few[1], 2.0);
}
