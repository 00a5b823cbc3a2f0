//! A workload's life after its first burst, each step beside a workload that we have no part in.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures::StreamExt;
use http::Method;
use serde_json::{Value, json};
use spread_core::objects::Pod;
use spread_shared::cluster::{Client, Event, Query};
use spread_tests::{
    Namespace, RUNTIME, eventually_eq,
    manifests::{spread, subsets, with, workload},
};
use tokio::task::JoinSet;

use crate::{
    duel::{Cost, Duel},
    report::Report,
    rig::{Rig, await_quiet, exempt_namespace, scale_up, shape, time_until, writes},
};

/// Percentages give each pod a rank of its own, which is the most to keep up.
const SHARES: &str = "40% 30% 30%";

fn spreading<'a>(rig: &'a Rig, kind: &str) -> Namespace<'a> {
    let ns = rig.namespace();
    ns.create(&spread(kind, SHARES));
    ns
}

fn scale_in(ns: &Namespace<'_>, pods: u64) -> Duration {
    time_until(
        ns,
        "ReplicaSet",
        move |set| set["status"]["replicas"] == pods,
        || ns.scale("Deployment", pods),
    )
}

pub fn rollout(report: &mut Report, runs: u32) {
    let rig = Rig::start();
    let [rollout] = Duel::run(["A rollout of 1,000"], runs, |is_ours| {
        let ns = if is_ours { spreading(&rig, "Deployment") } else { rig.fixed_patch_namespace() };
        scale_up(&ns, 1000);
        let _kubelet = set_status(
            &ns,
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}),
        );
        let is_done = |generation| {
            move |deployment: &Value| {
                let counts = ["replicas", "updatedReplicas", "readyReplicas"];
                deployment["status"]["observedGeneration"] == generation
                    && counts.iter().all(|count| deployment["status"][count] == 1000)
            }
        };
        time_until(&ns, "Deployment", is_done(2), || ());
        let edit = json!({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}});
        let cost = Cost::of(&rig, || {
            time_until(&ns, "Deployment", is_done(3), || drop(ns.patch("Deployment", edit)))
        });
        assert!(!is_ours || shape(&ns) == [400, 300, 300], "{:?}", shape(&ns));
        [cost]
    });
    rollout.at_most(report, 1.3);
    report.at_most("A rollout of 1,000: pod patches", rollout.ours.pod_patches, 50.0);
}

pub fn shrink(report: &mut Report, runs: u32) {
    let rig = Rig::start();
    let steps = ["Scale-in, 2,000 to 500", "Deleting a namespace of 500"];
    let [scaled, deleted] = Duel::run(steps, runs, |is_ours| {
        let api = &rig.sandbox.api;
        let ns = if is_ours { spreading(&rig, "Deployment") } else { exempt_namespace(api) };
        scale_up(&ns, 2000);
        let scaled = Cost::of(&rig, || scale_in(&ns, 500));
        assert!(!is_ours || shape(&ns) == [200, 150, 150], "{:?}", shape(&ns));
        let deleted = Cost::of(&rig, || {
            let (path, started) = (format!("/api/v1/namespaces/{}", ns.name), Instant::now());
            api.delete(&path).unwrap();
            while api.get(&path).is_ok() {
                std::thread::sleep(Duration::from_millis(20));
            }
            started.elapsed()
        });
        [scaled, deleted]
    });
    scaled.at_most(report, 1.25);
    deleted.at_most(report, 1.25);
    report.at_most("Deleting a namespace: status writes", deleted.ours.status_writes, 30.0);
    report.at_most("Deleting a namespace: pod patches", deleted.ours.pod_patches, 0.0);
}

/// Each pod succeeds as soon as it is there.
fn run_job(rig: &Rig, is_ours: bool, pods: u64) -> Cost {
    let ns = if is_ours { spreading(rig, "Job") } else { rig.fixed_patch_namespace() };
    let _kubelet = set_status(&ns, json!({"phase": "Succeeded"}));
    let job = with(workload("Job", pods), json!({"spec": {"parallelism": 100}}));
    Cost::of(rig, || {
        time_until(
            &ns,
            "Job",
            move |job| job["status"]["succeeded"].as_u64() >= Some(pods),
            || drop(ns.create(&job)),
        )
    })
}

pub fn job(report: &mut Report, runs: u32, is_large: bool) {
    let rig = Rig::start();
    let [job] = Duel::run(["A Job of 2,000, 100 at a time"], runs, |is_ours| {
        [run_job(&rig, is_ours, 2000)]
    });
    job.at_most(report, 1.3);
    if is_large {
        let large = run_job(&rig, true, 20_000).seconds;
        println!("\nA Job of 20,000 takes {large:.0} s.");
        report.at_most(
            "A Job of 20,000: time over ten of 2,000",
            large / job.ours.seconds / 10.0,
            1.1,
        );
    }
}

pub fn ratio_edit(report: &mut Report) {
    let rig = Rig::start();
    let ns = spreading(&rig, "Deployment");
    scale_up(&ns, 3000);
    let balanced = |spread: &Value| spread["status"]["conditions"][1]["reason"].clone();
    let _kubelet = set_status(&ns, json!({"phase": "Running"}));
    eventually_eq("Balanced", "InShape", || balanced(&ns.get("WorkloadSpread", "web")));
    let edit = json!({"spec": {"subsets": subsets("20% 30% 50%")}});
    let Cost { seconds, pod_patches, .. } = Cost::of(&rig, || {
        let is_ranked = move |spread: &Value| balanced(spread) == "ShapeDrifted";
        time_until(&ns, "WorkloadSpread", is_ranked, || drop(ns.patch("WorkloadSpread", edit)))
    });
    println!("\nA ratio edit on 3,000 pods takes {pod_patches} patches and {seconds:.1} s.");
    scale_in(&ns, 1000);
    await_quiet(|| writes(ns.api));
    let off = shape(&ns).into_iter().zip([200, 300, 500]).map(|(has, wants)| has.abs_diff(wants));
    report.at_most(
        "A scale-in once the ranks are reported right: pods out of shape",
        off.sum::<u64>() as f64,
        0.0,
    );
}

/// Gives each of a namespace's pods this status, as a kubelet would, until the result is dropped.
fn set_status(ns: &Namespace<'_>, status: Value) -> JoinSet<()> {
    let (api, pods, body) = (ns.api.clone(), ns.path("Pod", ""), json!({"status": status}));
    let events = Client::from(api.0.clone()).watch(&Query::pods(&ns.name).metadata());
    let mut seen = HashSet::new();
    let new = events.filter_map(move |event: Event<Pod>| {
        std::future::ready(match event {
            Event::Applied(pod) if seen.insert(pod.uid.clone()) => Some(pod.id.name),
            _ => None,
        })
    });
    let mut task = JoinSet::new();
    let run = async move {
        let patch = async |name| {
            drop(api.send(Method::PATCH, &format!("{pods}/{name}/status"), Some(&body)).await)
        };
        new.for_each_concurrent(16, patch).await;
    };
    task.spawn_on(run, RUNTIME.handle());
    task
}
