//! What is captured from the last release in `tests/released`, and how it is read from a build.

use std::{collections::BTreeSet, path::Path, process::Command};

use serde_json::{Value, json};

use crate::{
    Namespace, Sandbox,
    manifests::with,
    sandbox::{UNREADY, output},
};

/// In the order in which they are made again: no workload comes before the pods that it adopts.
const KINDS: [&str; 11] = [
    "WorkloadSpread",
    "Rebalancer",
    "StatefulGrid",
    "ConfigSync",
    "ConfigMap",
    "Service",
    "ControllerRevision",
    "Pod",
    "ReplicaSet",
    "Deployment",
    "StatefulSet",
];

/// Every command and flag of the three programs, as in `kubectl-spread status --output`.
pub fn flags(path_of: impl Fn(&str) -> std::path::PathBuf) -> BTreeSet<String> {
    let programs = ["spread-webhook", "spread-controller", "kubectl-spread"];
    programs.iter().flat_map(|name| flags_of(&path_of(name), &[name])).collect()
}

fn flags_of(program: &Path, command: &[&str]) -> Vec<String> {
    let help = output(Command::new(program).args(&command[1..]).arg("-h")).unwrap();
    let lines = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
    let words = lines.flat_map(|line| line.split([' ', ',', '[']).take(3));
    let flags = words.filter(|word| word.starts_with('-'));
    let subcommands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let subcommands = subcommands.map_while(|line| line.split_whitespace().next());
    let below = subcommands
        .filter(|name| *name != "help")
        .flat_map(|name| flags_of(program, &[command, &[name]].concat()));
    flags.map(|flag| format!("{} {flag}", command.join(" "))).chain(below).collect()
}

/// Every series' name with each of its labels, as in `workloadspread_subset_pods spread`.
pub fn metrics(sandbox: &Sandbox) -> BTreeSet<String> {
    let pods = sandbox.product.pods();
    let pages: String = pods.iter().map(|pod| pod.get("admin", "/metrics").unwrap()).collect();
    let mut found = BTreeSet::new();
    for line in pages.lines().filter(|line| line.starts_with("workloadspread_")) {
        let (name, rest) = line.split_once(['{', ' ']).unwrap();
        let labels = rest.split(',').filter_map(|pair| Some(pair.split_once('=')?.0));
        found.extend(labels.map(|label| format!("{name} {label}")).chain([name.to_owned()]));
    }
    found
}

/// The objects of a namespace, without what the cluster would refuse to take back.
pub fn export(ns: &Namespace<'_>) -> Vec<Value> {
    let of_kind = |kind| {
        let mut strip = json!({"kind": kind, "metadata": {
            "namespace": null, "managedFields": null, "resourceVersion": null, "creationTimestamp": null,
        }});
        if kind == "Service" {
            strip["spec"] = json!({"clusterIPs": null});
        }
        let objects = ns.list(kind).into_iter().map(move |object| with(object, strip.clone()));
        objects.filter(|object| object["metadata"]["name"] != "kube-root-ca.crt")
    };
    KINDS.into_iter().flat_map(of_kind).collect()
}

/// Stores those again, as a restore would. The controller must not be running.
pub fn import(ns: &Namespace<'_>, objects: &[Value]) {
    let mut uids = Vec::<(String, String)>::new();
    let renewed = |value: &Value, uids: &[(String, String)]| -> Value {
        let text = uids.iter().fold(value.to_string(), |text, (old, new)| text.replace(old, new));
        serde_json::from_str(&text).unwrap()
    };
    let uid = |object: &Value| object["metadata"]["uid"].as_str().unwrap().to_owned();
    for old in objects {
        let mut object = renewed(old, &uids);
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.remove("uid");
        // Kubernetes' own controllers adopt what they find.
        if old["metadata"]["ownerReferences"][0]["apiVersion"] == "apps/v1" {
            metadata.remove("ownerReferences");
        }
        let conditions = old["status"]["conditions"].as_array().into_iter().flatten();
        if old["kind"] == "Pod" && conditions.clone().any(|one| one["status"] == "False") {
            metadata["labels"][UNREADY] = json!("true");
        }
        uids.push((uid(old), uid(&ns.create(&object))));
    }
    for old in objects.iter().filter(|old| KINDS[..4].iter().any(|kind| old["kind"] == *kind)) {
        let status = with(renewed(&old["status"], &uids), json!({"observedGeneration": 1}));
        ns.patch_status(old["kind"].as_str().unwrap(), "web", status);
    }
}
