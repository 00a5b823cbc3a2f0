//! Upgrades the last release to this checkout under churn, and rolls it back.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox,
    churn::under_churn,
    released, repository,
    sandbox::{Cluster, Options, Product},
    stored::{Moves, Stored},
};

const SECRET: &str = "/api/v1/namespaces/workload-spread/secrets/workload-spread-webhook";
const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/00-workload-spread-webhook";

/// `release` is a folder with its `chart` and `bin`.
fn install(release: &Path) -> Sandbox {
    println!("Installing the release in {}", release.display());
    let cluster = Cluster::start(true);
    *cluster.release.lock() = Some(release.into());
    let options = Options::extended().set("webhook.shutdownDelaySeconds=2");
    Sandbox::on(cluster, options.values.iter().map(|value| format!("--set={value}")).collect())
}

pub fn run(release: &Path) {
    let sandbox = install(release);
    println!("Upgrading");
    change(&sandbox, None, "upgrade", &[&Product::chart(), "--reuse-values"]);
    println!("Rolling back");
    change(&sandbox, Some(release), "rollback", &[]);
    println!("No pod was restarted or refused, no cap exceeded, and the certificate was kept");
}

/// Has the running release store every kind, and another take over.
fn change(sandbox: &Sandbox, release: Option<&Path>, command: &str, args: &[&str]) {
    let (product, stored) = (&sandbox.product, Stored::make(sandbox));
    let moves = Moves::make(sandbox);
    let state =
        || ((stored.identity(), moves.await_midway()), trust(sandbox), failed_calls(sandbox));
    let before = state();
    under_churn(sandbox, |_, some_rounds| {
        Product::helm(sandbox, command, args);
        some_rounds();
        *sandbox.release.lock() = release.map(Into::into);
        // Both webhooks answer together beside each of the two controllers.
        product.roll_webhooks_and(sandbox, || {
            burst(sandbox);
            some_rounds();
            product.start_controller(sandbox);
            burst(sandbox);
        });
    });
    stored.await_drain_calls();
    let after = state();
    assert!(after.1 == before.1, "the certificate has changed");
    assert_eq!((after.0, after.2), (before.0, before.2));
    match release {
        None => stored.finish(),
        // The release knows a pod's version by a label that we do not set, so it sends every key.
        Some(_) => stored.finish_by_sending(json!({"a": "2", "c": "1"})),
    }
    moves.finish();
}

/// Many pods at once, for which the API server opens connections to every replica.
fn burst(sandbox: &Sandbox) {
    let placed = || {
        let replicas = sandbox.product.webhooks().into_iter();
        Vec::from_iter(
            replicas.map(|pod| pod.metric("admission_duration_seconds_count", &["\"placed"])),
        )
    };
    let before = placed();
    Namespace::spreading(sandbox, "Deployment", "20 30 -", 80, "20/30/30")
        .expect_counted("20/30/30");
    let shares: Vec<_> = placed().iter().zip(before).map(|(now, before)| now - before).collect();
    let (old, new) = shares.split_at(shares.len() / 2);
    println!("The outgoing replicas placed {old:?} pods, and the incoming ones {new:?}");
    assert!([old, new].iter().all(|side| side.iter().sum::<f64>() > 0.0));
}

/// The certificate with its key, and what the API server trusts.
fn trust(sandbox: &Sandbox) -> [Value; 2] {
    let get = |path: &str| sandbox.api.get(path).unwrap();
    [get(SECRET)["data"].take(), get(MUTATING)["webhooks"][0]["clientConfig"]["caBundle"].take()]
}

fn failed_calls(sandbox: &Sandbox) -> [f64; 2] {
    ["fail_open_count", "rejection_count"]
        .map(|name| sandbox.api.metric(&format!("apiserver_admission_webhook_{name}"), &[".pod."]))
}

/// Writes what the quick test of the upgrade reads, to a folder named as the release's is.
pub fn capture(release: &Path) {
    let sandbox = install(release);
    let (stored, moves) = (Stored::make(&sandbox), Moves::make(&sandbox));
    let folder = repository("tests/released").join(release.file_name().unwrap());
    let write = |file: &str, text: String| fs::write(folder.join(file), text).unwrap();
    let lines = |set: BTreeSet<String>| set.into_iter().map(|line| line + "\n").collect();
    fs::create_dir_all(&folder).unwrap();
    let objects =
        stored.namespaces.iter().chain(&moves.namespaces).map(released::export).enumerate();
    let objects = objects.flat_map(|(i, all)| all.into_iter().map(move |one| json!([i, one])));
    write("objects.jsonl", objects.map(|line| format!("{line}\n")).collect());
    stored.finish();
    moves.finish();
    write("metrics.txt", lines(released::metrics(&sandbox)));
    write("flags.txt", lines(released::flags(|name| release.join("bin").join(name))));
    write("values.yaml", fs::read_to_string(release.join("chart/values.yaml")).unwrap());
}
