//! This build against what was captured from the last release. `make test-upgrade` runs that too.

use std::{collections::BTreeSet, fs};

use serde_json::Value;
use spread_tests::{
    Namespace, Sandbox, eventually_eq, released, repository,
    sandbox::{Cluster, Options, built},
    stored::Stored,
};

fn captured(file: &str) -> String {
    fs::read_to_string(repository(&format!("tests/released/{file}"))).unwrap()
}

fn missing(file: &str, present: &BTreeSet<String>) -> Vec<String> {
    captured(file).lines().filter(|line| !present.contains(*line)).map(String::from).collect()
}

#[test]
fn every_released_command_and_flag_is_still_there() {
    assert_eq!(missing("flags.txt", &released::flags(built)), [""; 0]);
}

#[test]
fn what_the_release_stored_is_taken_over_with_its_values_and_metrics() {
    let values = repository("tests/released/values.yaml");
    let flags = Options::extended().values.into_iter().map(|value| format!("--set={value}"));
    let flags = flags.chain([format!("--values={}", values.display())]);
    let sandbox = Sandbox::on(Cluster::start(true), flags.collect());
    sandbox.product.stop_controller();
    let objects = captured("objects.jsonl");
    let objects: Vec<(usize, Value)> =
        objects.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let stored = Stored::serve([0, 1, 2, 3].map(|i| {
        let (ns, own) = (Namespace::new(&sandbox), objects.iter().filter(|(of, _)| *of == i));
        released::import(&ns, &Vec::from_iter(own.map(|(_, object)| object.clone())));
        eventually_eq("every pod has its owner", true, || ns.pods().iter().all(|pod| pod.owned));
        ns
    }));

    let before = stored.identity();
    assert_eq!(before.0.len(), objects.iter().filter(|(_, one)| one["kind"] == "Pod").count());
    sandbox.product.start_controller(&sandbox);
    stored.await_drain_calls();
    assert_eq!(stored.identity(), before);
    stored.finish();
    assert_eq!(missing("metrics.txt", &released::metrics(&sandbox)), [""; 0]);
}
