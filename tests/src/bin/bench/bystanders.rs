//! What we cost pods that are not part of a burst.

use std::time::Instant;

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox,
    manifests::{named_spread, named_workload, spread, with},
    sandbox::{Api, Options},
};

use crate::{
    duel::{Cost, Duel},
    report::{Report, median},
    rig::{Rig, await_quiet, exempt_namespace, requests, scale_up, writes},
};

const BLOCKS: usize = 10;
const CREATES_PER_BLOCK: usize = 100;

pub fn measure(report: &mut Report, runs: u32) {
    let rig = Rig::start();
    beside_a_burst(&rig, report, runs);
    untargeted(&rig, report);
}

/// Pods in a namespace that has no spread, while others have.
pub fn outsiders(report: &mut Report, runs: u32) {
    let rig = Rig::start();
    let api = &rig.sandbox.api;
    let calls =
        || api.metric("apiserver_admission_webhook_request_total", &[".pod.workloadspread.io"]);
    let before = calls();
    let [burst] = Duel::run(["1,000 pods in a namespace without spreads"], runs, |is_ours| {
        let ns = if is_ours { rig.namespace() } else { exempt_namespace(api) };
        let cost = Cost::of(&rig, || scale_up(&ns, 1000));
        let pods = ns.pods();
        ns.evict(&pods[0].id.name).unwrap();
        ns.delete("Pod", &pods[1].id.name);
        [cost]
    });
    burst.at_most(report, 1.05);
    report.at_most("The same, with a deletion and an eviction: calls", calls() - before, 0.0);
}

/// The median milliseconds that a create of each pod takes, one at a time and in alternating blocks.
fn lone_creates<const N: usize>(pods: [(&Namespace<'_>, &Value); N]) -> [f64; N] {
    let mut millis = [(); N].map(|()| Vec::new());
    for _ in 0..BLOCKS {
        for ((ns, pod), millis) in pods.iter().zip(&mut millis) {
            millis.extend((0..20).map(|_| time_create(ns, pod)));
        }
    }
    millis.map(median)
}

fn time_create(ns: &Namespace<'_>, pod: &Value) -> f64 {
    let started = Instant::now();
    ns.create(pod);
    started.elapsed().as_secs_f64() * 1000.0
}

pub fn one_create(report: &mut Report) {
    let rig = Rig::start();
    let ns = rig.namespace();
    ns.create(&spread("Job", "40% 30% 30%"));
    let [placed, untargeted] = ["web", "other"].map(|job| own_pod(&ns, job));
    let [placed, untargeted] = lone_creates([(&ns, &placed), (&ns, &untargeted)]);
    println!(
        "\nOne create takes {placed:.1} ms, and {untargeted:.1} ms for an untargeted pod beside it."
    );
    let mean = |resource: &str, verb: &str| {
        let labels = [format!(",resource=\"{resource}\""), format!("verb=\"{verb}\"")];
        let [sum, count] = ["sum", "count"].map(|part| {
            let name = format!("apiserver_request_duration_seconds_{part}");
            ns.api.metric(&name, &[&labels[0], &labels[1], "scope=\"resource\""])
        });
        sum * 1000.0 / count
    };
    let (read, write) = (mean("jobs", "GET"), mean("workloadspreads", "PUT"));
    println!(
        "The API server takes {read:.1} ms for the owner's read, and {write:.1} ms for a status write."
    );
    drop(ns);
    drop(rig);
    report.at_most(
        "One more replica, until it runs: status writes",
        writes_for_one_more_replica(),
        2.0,
    );
}

/// The median of 20, with a scheduler and a kubelet.
fn writes_for_one_more_replica() -> f64 {
    let sandbox = Sandbox::start(Options::default());
    let ns = Namespace::new(&sandbox);
    ns.create(&spread("Deployment", "40% 30% 30%"));
    ns.create(&named_workload("web", "Deployment", 0));
    median((1..=20).map(|size| {
        let before = await_quiet(|| writes(ns.api).0);
        ns.scale("Deployment", size);
        ns.await_ready("web", size as usize);
        ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
        await_quiet(|| writes(ns.api).0) - before
    }))
}

/// A pod of a Job that Kubernetes leaves to us, so that we can create its pods one at a time.
fn own_pod(ns: &Namespace<'_>, job: &str) -> Value {
    let unmanaged = json!({"spec": {"managedBy": "workloadspread.io/bench"}});
    let mut job = ns.create(&with(named_workload(job, "Job", 100_000), unmanaged));
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"], "controller": true});
    with(
        job["spec"]["template"].take(),
        json!({"kind": "Pod", "metadata": {"generateName": "own-", "ownerReferences": [owner]}}),
    )
}

fn namespaced_reads(api: &Api, resource: &str) -> f64 {
    let resource = format!(",resource=\"{resource}\"");
    let count = |labels: &[&str]| api.metric("apiserver_request_total", labels);
    count(&[&resource, "verb=\"GET\""])
        + count(&[&resource, "verb=\"LIST\"", "scope=\"namespace\""])
}

fn untargeted(rig: &Rig, report: &mut Report) {
    let (api, product) = (&rig.sandbox.api, &rig.sandbox.product);
    let namespaces = [1, 1000].map(|spreads| {
        let ns = rig.namespace();
        (0..spreads)
            .for_each(|i| drop(ns.create(&named_spread(&format!("app-{i}"), "Deployment", "1 -"))));
        let pod = own_pod(&ns, "untargeted");
        (ns, pod)
    });
    await_quiet(|| requests(api, "roles", &["APPLY"]));
    // A new process has an empty histogram.
    product.start_webhooks(&rig.sandbox);
    namespaces.iter().for_each(|(ns, pod)| drop(ns.create(pod)));

    // A pod's admission reads nothing outside its namespace. Each process's watches do, by the clock.
    let reads = || {
        let resources = ["workloadspreads", "jobs", "replicasets"];
        resources.map(|resource| namespaced_reads(api, resource)).iter().sum::<f64>()
    };
    let spent = || {
        api.metric(
            "apiserver_request_duration_seconds_sum",
            &["resource=\"pods\"", "verb=\"POST\""],
        )
    };
    let before = await_quiet(reads);
    let mut millis = [Vec::new(), Vec::new()];
    for _ in 0..BLOCKS {
        for ((ns, pod), millis) in namespaces.iter().zip(&mut millis) {
            let before = spent();
            (0..CREATES_PER_BLOCK).for_each(|_| drop(ns.create(pod)));
            millis.push((spent() - before) * 1000.0 / CREATES_PER_BLOCK as f64);
        }
    }
    let calls = reads() - before;

    let webhook = &product.webhooks()[0];
    let within = |bound: f64| {
        webhook.metric(
            "admission_duration_seconds_bucket",
            &["\"unrelated\"", &format!("le=\"{bound}\"")],
        )
    };
    let all = webhook.metric("admission_duration_seconds_count", &["\"unrelated\""]);
    let p99 = (0..17)
        .map(|i| 0.000_125 * f64::from(1 << i))
        .find(|bound| within(*bound) >= all * 0.99)
        .unwrap_or(f64::INFINITY);
    let [one, thousand] = millis.map(median);
    println!(
        "\nAn untargeted pod's create takes {one:.2} ms beside 1 spread, and {thousand:.2} ms beside 1,000."
    );
    report.at_most("Untargeted pods: API calls once the owner is known", calls, 0.0);
    report.at_most("Untargeted pods: p99 in the webhook, ms", p99 * 1000.0, 1.0);
    report.at_most(
        "Untargeted pods: time beside 1,000 spreads over time beside 1",
        thousand / one,
        1.1,
    );

    let [(beside_one, pod), (beside_many, _)] = &namespaces;
    let bare = with(pod.clone(), json!({"metadata": {"ownerReferences": null}}));
    let [none, one, many] =
        lone_creates([&rig.namespace(), beside_one, beside_many].map(|ns| (ns, &bare)));
    println!(
        "\nA pod without an owner takes {none:.1} ms beside no spread, {one:.1} ms beside 1 and {many:.1} ms beside 1,000."
    );
    report.at_most("A pod without an owner: time beside 1,000 spreads over none", many / none, 2.0);
}

/// A burst takes the whole machine, so the control is a burst that does not involve us.
fn beside_a_burst(rig: &Rig, report: &mut Report, runs: u32) {
    let quiet = rig.namespace();
    quiet.create(&spread("Job", "50% 50%"));
    let pod = own_pod(&quiet, "web");
    let during = |busy: Namespace<'_>| {
        std::thread::scope(|scope| {
            let burst = scope.spawn(|| scale_up(&busy, 2000));
            let create = || time_create(&quiet, &pod);
            std::iter::from_fn(|| (!burst.is_finished()).then(create)).collect::<Vec<_>>()
        })
    };
    let (mut control, mut hot) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        control.extend(during(rig.fixed_patch_namespace()));
        let busy = rig.namespace();
        busy.create(&spread("Deployment", "40% 30% 30%"));
        hot.extend(during(busy));
    }
    let mean = |millis: &[f64]| millis.iter().sum::<f64>() / millis.len() as f64;
    let (control, hot) = (mean(&control), mean(&hot));
    println!(
        "\nA spread's pod takes {control:.1} ms to create beside a fixed-patch burst, and {hot:.1} ms beside a hot spread."
    );
    report.at_most("A spread beside a hot one: time over the control's", hot / control, 1.1);
}
