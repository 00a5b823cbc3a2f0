//! This build against what was captured from each release. `make test-upgrade` runs the last one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use serde_json::Value;
use spread_tests::{
    Namespace, Sandbox, docs, eventually_eq, released, repository,
    sandbox::{Cluster, Options, Product, built, output},
    stored::{Moves, Stored},
};

/// The releases that wrote formats 1 and 2 of the stored data.
const RELEASES: [&str; 2] = ["bb88605", "62fab82"];

fn path(release: &str, file: &str) -> String {
    repository(&format!("tests/released/{release}/{file}")).display().to_string()
}

fn missing(file: &str, present: &BTreeSet<String>) -> Vec<String> {
    let captured =
        RELEASES.map(|release| fs::read_to_string(path(release, file)).unwrap()).concat();
    captured.lines().filter(|line| !present.contains(*line)).map(String::from).collect()
}

/// Fills the namespaces with what the release had in its own, from the `first` of those on.
fn restore(release: &str, first: usize, namespaces: &[Namespace<'_>]) {
    let captured = fs::read_to_string(path(release, "objects.jsonl")).unwrap();
    let objects: Vec<(usize, Value)> =
        captured.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for (ns, i) in namespaces.iter().zip(first..) {
        let own = objects.iter().filter(|(of, _)| *of == i).map(|(_, object)| object.clone());
        let own = Vec::from_iter(own);
        released::import(ns, &own);
        let count = own.iter().filter(|object| object["kind"] == "Pod").count();
        eventually_eq("the pods, and those with an owner", [count; 2], || {
            let pods = ns.pods();
            [pods.len(), pods.iter().filter(|pod| pod.owned || pod.detached.is_some()).count()]
        });
    }
}

#[test]
fn every_released_command_and_flag_is_still_there() {
    assert_eq!(missing("flags.txt", &released::flags(built)), [""; 0]);
}

#[test]
fn what_each_release_stored_is_taken_over_with_its_values_and_the_metrics_generate_their_page() {
    let [older, last] =
        RELEASES.map(|release| format!("--values={}", path(release, "values.yaml")));
    let flags = Options::extended().values.into_iter().map(|value| format!("--set={value}"));
    let sandbox = Sandbox::on(Cluster::start(true), flags.chain([older]).collect());
    output(sandbox.tool("helm").args(["template", &Product::chart(), &last])).unwrap();
    sandbox.product.stop_controller();
    let stored = RELEASES.map(|release| {
        let namespaces = [(); 4].map(|()| Namespace::new(&sandbox));
        restore(release, 0, &namespaces);
        Stored::serve(namespaces)
    });
    let moves = Moves::new(&sandbox);
    restore(RELEASES[1], 4, &moves.namespaces);

    let identity = || (stored.each_ref().map(Stored::identity), moves.await_midway());
    let before = identity();
    sandbox.product.start_controller(&sandbox);
    stored.iter().for_each(Stored::await_drain_calls);
    let surge = &moves.namespaces[1];
    eventually_eq("the released pod is back, beside a replacement of ours", (true, true), || {
        let is_back = surge
            .pods_in("b")
            .iter()
            .all(|pod| pod.labels.contains_key("pod-template-hash") && pod.owned);
        (is_back, surge.pods_in("a").iter().any(|pod| pod.replaces().is_some()))
    });
    assert_eq!(identity(), before);
    stored.iter().for_each(Stored::finish);
    moves.finish();
    assert_eq!(missing("metrics.txt", &released::metrics(&sandbox)), [""; 0]);
    // Only here has every metric had a sample, from which its labels can be read.
    docs::expect_generated("metrics", "what the processes export", &metrics_page(&sandbox));
}

fn metrics_page(sandbox: &Sandbox) -> String {
    let pods = sandbox.product.pods();
    let scraped: String = pods.iter().map(|pod| pod.get("admin", "/metrics").unwrap()).collect();
    let described = |word: &'static str| {
        BTreeMap::from_iter(
            scraped.lines().filter_map(|line| line.strip_prefix(word)?.split_once(' ')),
        )
    };
    let (types, labelled) = (described("# TYPE "), released::metrics(sandbox));
    let mut page = String::from(
        "# Metrics\n\nThe webhook, the controller and the operator serve these at `/metrics` on their admin port. \
         [Monitoring](../operations.md#monitoring)\nsays how to scrape them, and [the report](../report.md#metrics) explains \
         those of policies.\n\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n",
    );
    for (name, help) in described("# HELP ") {
        let (name, type_) =
            (name.to_owned() + if types[name] == "counter" { "_total" } else { "" }, types[name]);
        let series = format!("{name}{} ", if type_ == "histogram" { "_count" } else { "" });
        let labels =
            labelled.iter().filter_map(|line| Some(format!("`{}`", line.strip_prefix(&series)?)));
        page += &format!(
            "| `{name}` | {type_} | {} | {} |\n",
            Vec::from_iter(labels).join(", "),
            docs::cell(help)
        );
    }
    page
}
