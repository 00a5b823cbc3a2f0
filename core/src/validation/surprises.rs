//! Patches that produce a valid pod, but not the pod that their author meant.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::Findings;
use crate::{
    api::{Subset, marks},
    json::{container, containers, entries, items, name},
    merge,
    placement::inject,
};

pub(crate) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const REQUIRED_TERMS: &str =
    "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
const PREFERRED_TERMS: &str =
    "/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution";
/// The maps for which being empty is the same as being absent.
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

/// Reports the settings of a subset or of its patch that would have no effect on a pod of this
/// template.
pub(crate) fn without_effect(subset: &Subset, patch: &Value, template: &Value) -> Vec<String> {
    let mut found = overridden(subset, patch);
    if patch["metadata"]["annotations"][marks::DELETION_COST].is_string() {
        found
            .push(format!("sets {}, which the spread overwrites; remove it", marks::DELETION_COST));
    }
    let mut patched = template.clone();
    if merge::apply(&mut patched, patch).is_ok() {
        found.extend(early_references(template, &patched));
    }
    found
}

/// A patch is applied last, so it can replace or remove what the subset's other fields have added.
fn overridden(subset: &Subset, patch: &Value) -> Vec<String> {
    let mut own = json!({});
    inject::confine(&mut own, subset);
    let mut patched = own.clone();
    if merge::apply(&mut patched, patch).is_err() {
        return Vec::new();
    }
    let has_all = |new: &Value, old: &Value| items(old).all(|one| items(new).any(|it| it == one));
    let keeps = |field: &str| {
        let [new, old] = [&patched, &own].map(|pod| pod.pointer(field).unwrap_or(&Value::Null));
        // Required terms are alternatives, so each one must repeat the subset's requirements.
        let repeats = |term: &Value| entries(&old[0]).all(|(list, all)| has_all(&term[list], all));
        if field == REQUIRED_TERMS && !new[0].is_null() {
            items(new).all(repeats)
        } else {
            has_all(new, old)
        }
    };
    let fields = [
        ("tolerations", "/spec/tolerations"),
        ("required term", REQUIRED_TERMS),
        ("preferred terms", PREFERRED_TERMS),
    ];
    let lost = fields.into_iter().filter(|(_, field)| !keeps(field));
    lost.map(|(what, _)| format!("replaces the subset's own {what}; write all in one place"))
        .collect()
}

/// Reports references between environment variables that the patch breaks. Kubernetes expands
/// `$(NAME)` only if `NAME` is defined earlier in the list, and a merge puts new variables first.
fn early_references(template: &Value, patched: &Value) -> Vec<String> {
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

/// The pairs of a variable and a later variable that it refers to.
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

/// The nulls in the patches of a spread's or a policy's file, which a client-side apply would drop.
///
/// `previous` is the stored object, if there is one.
pub fn fragile_nulls(file: &Value, previous: Option<&Value>) -> Findings {
    nulls_lost(file, &Value::Null, previous, "a client-side kubectl apply drops")
}

/// The nulls that kubectl has dropped from this object's patches. They are found by comparing the
/// object with its last-applied annotation.
pub fn dropped_nulls(object: &Value, previous: Option<&Value>) -> Findings {
    nulls_lost(&last_applied(object), object, previous, "kubectl apply has dropped")
}

fn last_applied(object: &Value) -> Value {
    let file = object["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default();
    serde_json::from_str(file).unwrap_or_default()
}

/// The subsets of a spread or a policy, and the name of that field.
fn subsets_of(object: &Value) -> (&Value, &'static str) {
    match object["spec"].get("template") {
        Some(template) => (&template["subsets"], "spec.template.subsets"),
        None => (&object["spec"]["subsets"], "spec.subsets"),
    }
}

/// Reports the nulls in the patches of `file` that `arrived` lacks. A lost null is an error, unless
/// the same patch was applied before, in which case it is a warning.
fn nulls_lost(file: &Value, arrived: &Value, previous: Option<&Value>, cause: &str) -> Findings {
    let (mut found, previous_file) =
        (Findings::default(), previous.map(last_applied).unwrap_or_default());
    let (subsets, field) = subsets_of(file);
    for (i, subset) in items(subsets).enumerate() {
        let (mut lost, arrived) = (Vec::new(), &subsets_of(arrived).0[i]);
        if arrived.is_null() || arrived["name"] == subset["name"] {
            find_nulls(&subset["patch"], &arrived["patch"], "", &mut lost);
        }
        let is_same =
            |old: &Value| old["name"] == subset["name"] && old["patch"] == subset["patch"];
        let is_stored = items(subsets_of(&previous_file).0).any(is_same);
        let list = if is_stored { &mut found.warnings } else { &mut found.errors };
        for path in lost {
            let fix = format!("{}, or apply with --server-side", replacement(&path));
            let message = format!("{cause} the null at {path}, so nothing is removed; {fix}");
            list.add(format!("{field}[{i}].patch"), message);
        }
    }
    found
}

fn find_nulls(written: &Value, stored: &Value, path: &str, lost: &mut Vec<String>) {
    for (i, item) in items(written).enumerate() {
        find_nulls(item, &stored[i], &format!("{path}[{i}]"), lost);
    }
    // Ignore `creationTimestamp: null`, which generators write into every template.
    for (key, field) in entries(written).filter(|(key, _)| *key != "creationTimestamp") {
        let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        match field {
            Value::Null if stored.get(key).is_none() => lost.push(path),
            _ => find_nulls(field, &stored[key], &path, lost),
        }
    }
}

/// Advice on how to remove the field at `path` without writing a null.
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
