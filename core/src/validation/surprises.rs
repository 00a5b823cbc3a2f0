//! Patches that leave a valid pod, and not the one that was meant.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use crate::{
    api::Subset,
    json::{container, containers, entries, items, name},
    spread::Violations,
};

pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const REQUIRED_TERMS: &str =
    "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
/// The fields that mean nothing when they are empty.
const MAPS: [&str; 9] = [
    "affinity",
    "limits",
    "nodeAffinity",
    "nodeSelector",
    "podAffinity",
    "podAntiAffinity",
    "requests",
    "resources",
    "securityContext",
];

/// A patch is applied last, and replaces the lists that the subset's other fields were added to.
pub fn overridden(subset: &Subset, patch: &Value) -> impl Iterator<Item = String> {
    let replaced = [
        (
            "tolerations",
            !subset.tolerations().is_empty() && patch["spec"]["tolerations"].is_array(),
        ),
        ("required term", subset.required().is_some() && patch.pointer(REQUIRED_TERMS).is_some()),
    ];
    replaced.into_iter().filter(|(_, is_replaced)| *is_replaced).map(|(field, _)| {
        format!("replaces the subset's own {field}, and the template's; write all in one place")
    })
}

/// `$(NAME)` stays as it is unless its variable comes earlier, and a merge puts new variables first.
pub fn early_references(template: &Value, patched: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for ours in containers(patched) {
        let known = container(template, name(ours)).map(unresolved).unwrap_or_default();
        found.extend(unresolved(ours).difference(&known).map(|(variable, reference)| {
            format!(
                "in container {:?}, {variable} comes before the {reference} that it refers to, so \
                 $({reference}) is not expanded; in the patch's env, list {{name: {reference}}} \
                 and then {variable}",
                name(ours)
            )
        }));
    }
    found
}

/// Each variable that refers to a later one, with that one.
fn unresolved(container: &Value) -> BTreeSet<(&str, &str)> {
    let variables = items(&container["env"]).enumerate();
    let mut first = HashMap::new();
    for (position, variable) in variables.clone() {
        first.entry(name(variable)).or_insert(position);
    }
    let mut found = BTreeSet::new();
    for (position, variable) in variables {
        // `$$` stands for a plain dollar.
        let parts = variable["value"].as_str().unwrap_or_default().split("$$");
        let references = parts.flat_map(|part| part.split("$(").skip(1));
        let references = references.filter_map(|rest| Some(rest.split_once(')')?.0));
        let later = references.filter(|reference| first.get(reference) > Some(&position));
        found.extend(later.map(|reference| (name(variable), reference)));
    }
    found
}

/// The nulls in the patches of a WorkloadSpread's manifest, which a client-side apply would drop.
pub fn fragile_nulls(manifest: &Value) -> Violations {
    nulls_lost(manifest, &Value::Null, "a client-side kubectl apply drops")
}

/// Those that kubectl did drop, as its own annotation shows.
pub fn dropped_nulls(object: &Value) -> Violations {
    let applied = object["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default();
    let applied = serde_json::from_str(applied).unwrap_or_default();
    nulls_lost(&applied, object, "kubectl apply has dropped")
}

fn nulls_lost(written: &Value, stored: &Value, cause: &str) -> Violations {
    let mut found = Violations::default();
    for (i, subset) in items(&written["spec"]["subsets"]).enumerate() {
        let mut lost = Vec::new();
        let stored = &stored["spec"]["subsets"][i];
        if stored.is_null() || stored["name"] == subset["name"] {
            find_nulls(&subset["patch"], &stored["patch"], "", &mut lost);
        }
        for path in lost {
            let fix = format!("{}, or apply with --server-side", replacement(&path));
            let message = format!("{cause} the null at {path}, so nothing is removed; {fix}");
            found.add(format!("spec.subsets[{i}].patch"), message);
        }
    }
    found
}

fn find_nulls(written: &Value, stored: &Value, path: &str, lost: &mut Vec<String>) {
    for (i, item) in items(written).enumerate() {
        find_nulls(item, &stored[i], &format!("{path}[{i}]"), lost);
    }
    // Generators write that one into every template.
    for (key, field) in entries(written).filter(|(key, _)| *key != "creationTimestamp") {
        let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        match field {
            Value::Null if stored.get(key).is_none() => lost.push(path),
            _ => find_nulls(field, &stored[key], &path, lost),
        }
    }
}

/// The way to remove a field without a null.
fn replacement(path: &str) -> String {
    let field = path.rsplit('.').next().unwrap_or(path);
    match field {
        _ if MAPS.contains(&field) => format!("write {field}: {{$patch: delete}}"),
        "args" | "command" | "envFrom" | "tolerations" => format!("write {field}: []"),
        "env"
        | "imagePullSecrets"
        | "initContainers"
        | "ports"
        | "topologySpreadConstraints"
        | "volumeMounts"
        | "volumes" => format!("write {field}: [{{$patch: replace}}]"),
        "priorityClassName" | "schedulerName" => format!("write {field}: \"\""),
        _ => "in its place, list the fields that stay in $retainKeys: [...]".into(),
    }
}
