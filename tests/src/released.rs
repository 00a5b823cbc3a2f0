//! What is captured from each release in `tests/released`, and how it is read from a build.

use std::{collections::BTreeSet, path::Path, process::Command};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use spread_core::api::marks;

use crate::{
    Namespace, Sandbox,
    manifests::with,
    sandbox::{UNREADY, output},
    stored::POLICIES,
};

/// In the order in which they are made again: no workload comes before the pods that it adopts.
const KINDS: [&str; 12] = [
    "SpreadPolicy",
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

/// What stands for the name of its namespace in a captured object.
const NAMESPACE: &str = "captured-namespace";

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

/// The path of a collection. A policy counts as part of the namespace that it is named after.
fn path(ns: &Namespace<'_>, kind: &str) -> String {
    if kind == "SpreadPolicy" { POLICIES.into() } else { ns.path(kind, "") }
}

fn replaced(value: &Value, old: &str, new: &str) -> Value {
    serde_json::from_str(&value.to_string().replace(old, new)).unwrap()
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
        let is_wanted = move |object: &Value| match kind {
            "SpreadPolicy" => object["metadata"]["name"] == ns.name,
            _ => object["metadata"]["name"] != "kube-root-ca.crt",
        };
        let objects = ns.api.list(&path(ns, kind)).into_iter().filter(is_wanted);
        objects.map(move |object| replaced(&with(object, strip.clone()), &ns.name, NAMESPACE))
    };
    KINDS.into_iter().flat_map(of_kind).collect()
}

/// Stores those again, as a restore would. The controller must not be running.
///
/// Each status is moved in time, as if the capture had just been made.
pub fn import(ns: &Namespace<'_>, objects: &[Value]) {
    let mut times = Vec::new();
    visit_times(&mut json!(objects), &mut |time| times.push(*time));
    let age = SignedDuration::from_secs(
        Timestamp::now().as_second() - times.iter().max().unwrap().as_second(),
    );
    let mut names = vec![(NAMESPACE.to_owned(), ns.name.clone())];
    let renewed = |value: &Value, names: &[(String, String)]| {
        names.iter().fold(value.clone(), |value, (old, new)| replaced(&value, old, new))
    };
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let address = |object: &Value| {
        format!("{}/{}", path(ns, &text(&object["kind"])), text(&object["metadata"]["name"]))
    };
    for old in objects {
        let mut object = renewed(old, &names);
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
        let new = ns.api.create(&path(ns, &text(&old["kind"])), &object).unwrap();
        names.push((text(&old["metadata"]["uid"]), text(&new["metadata"]["uid"])));
    }
    for mut object in objects.iter().map(|old| renewed(old, &names)) {
        let metadata = &object["metadata"];
        // A released pod names objects that were made after it, and no controller adopts it.
        if metadata["annotations"][marks::DETACHED].is_string() {
            let links = json!({"annotations": metadata["annotations"], "ownerReferences": metadata["ownerReferences"]});
            ns.api.patch(&address(&object), &json!({"metadata": links})).unwrap();
        }
        if KINDS[..5].iter().any(|kind| object["kind"] == *kind) {
            let mut status = with(object["status"].take(), json!({"observedGeneration": 1}));
            if let Some(generation) = status.pointer_mut("/surge/spreadGeneration") {
                *generation = json!(1);
            }
            visit_times(&mut status, &mut |time| *time += age);
            ns.api
                .patch(&format!("{}/status", address(&object)), &json!({"status": status}))
                .unwrap();
        }
    }
}

fn visit_times(value: &mut Value, visit: &mut impl FnMut(&mut Timestamp)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit_times(item, visit)),
        Value::Object(fields) => fields.values_mut().for_each(|field| visit_times(field, visit)),
        Value::String(text) if let Ok(mut time) = text.parse() => {
            visit(&mut time);
            *text = time.to_string();
        }
        _ => {}
    }
}
