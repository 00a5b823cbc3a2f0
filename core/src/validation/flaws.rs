//! What the API server would refuse in a patched pod, as far as that can be foreseen.
//!
//! This module covers the mistakes that typically result from merging a patch into a template. The
//! controller reports any other mistake after the API server has refused a pod for it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{NodeSelectorTerm, Toleration};
use serde::Deserialize;
use serde_json::{Value, json};

use super::scheduling;
use crate::{
    api::marks::{is_label_key, is_label_value},
    json::{containers, entries, items, name},
    quantity::{self, exceeds},
    spread::Violations,
};

const PROBES: [&str; 5] = [
    "/livenessProbe",
    "/readinessProbe",
    "/startupProbe",
    "/lifecycle/postStart",
    "/lifecycle/preStop",
];
const HANDLERS: [&str; 5] = ["exec", "grpc", "httpGet", "sleep", "tcpSocket"];
/// The fields of a pod's spec or of a container that take one of a few words.
const CHOICES: [(&str, &[&str]); 4] = [
    ("dnsPolicy", &["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"]),
    ("imagePullPolicy", &["Always", "IfNotPresent", "Never"]),
    ("preemptionPolicy", &["Never", "PreemptLowerPriority"]),
    ("restartPolicy", &["Always", "Never", "OnFailure"]),
];

/// How much of a pod is known.
#[derive(Clone, Copy)]
pub enum Known<'a> {
    /// Only what a patch sets. The template may have whatever is missing.
    Part,
    /// The whole pod, and the manifests of the LimitRanges in its namespace.
    Whole { limit_ranges: &'a [Value] },
}

/// The reasons why the API server would refuse this pod. Each message gives the cause and the fix.
pub fn of(pod: &Value, known: Known<'_>) -> Vec<String> {
    let spec = &pod["spec"];
    let mut found = choices(spec);
    found.extend(labels("label", &pod["metadata"]["labels"]));
    found.extend(labels("nodeSelector", &spec["nodeSelector"]));
    let of_pod = amounts(&spec["resources"], Known::Part);
    found.extend(of_pod.into_iter().map(|flaw| format!("the pod {flaw}")));
    found.extend(placement(spec));
    for volume in items(&spec["volumes"]) {
        let sources =
            entries(volume).map(|(field, _)| field.as_str()).filter(|field| *field != "name");
        let flaw = one_of(volume, sources.collect());
        found.extend(flaw.map(|flaw| format!("volume {:?} {flaw}", name(volume))));
    }
    if let Some(twice) = repeated(containers(pod).map(name)) {
        found.push(format!("container {twice:?} is in both containers and initContainers"));
    }
    for container in containers(pod) {
        let flaws = in_container(container, spec["hostNetwork"] == true, known);
        found.extend(
            flaws.into_iter().map(|flaw| format!("container {:?} {flaw}", name(container))),
        );
    }
    found
}

fn in_container(container: &Value, is_on_host_network: bool, known: Known<'_>) -> Vec<String> {
    let mut found = amounts(&container["resources"], known);
    found.extend(choices(container));
    for variable in items(&container["env"]) {
        let set = ["value", "valueFrom"].into_iter().filter(|field| is_set(&variable[*field]));
        let sources = entries(&variable["valueFrom"]).map(|(field, _)| field.as_str());
        let flaw =
            one_of(variable, set.collect()).or_else(|| one_of(&Value::Null, sources.collect()));
        found.extend(flaw.map(|flaw| format!("has variable {}, which {flaw}", name(variable))));
    }
    for (pointer, probe) in PROBES.iter().filter_map(|at| Some((at, container.pointer(at)?))) {
        let handlers = HANDLERS.into_iter().filter(|handler| is_set(&probe[*handler]));
        let field = pointer.rsplit('/').next().unwrap_or_default();
        found.extend(
            one_of(probe, handlers.collect()).map(|flaw| format!("has a {field} that {flaw}")),
        );
    }
    let ports = items(&container["ports"]);
    if let Some(twice) = repeated(ports.clone().map(name).filter(|name| !name.is_empty())) {
        found.push(format!(
            "has two ports named {twice:?}, since ports merge by number; remove the old one with \
             $patch: delete"
        ));
    }
    let is_remapped =
        |port: &Value| is_set(&port["hostPort"]) && port["hostPort"] != port["containerPort"];
    if is_on_host_network && ports.clone().any(is_remapped) {
        found.push("has a hostPort other than its containerPort, which hostNetwork forbids".into());
    }
    let security = &container["securityContext"];
    if security["privileged"] == true && security["allowPrivilegeEscalation"] == false {
        found.push(
            "is privileged, and has allowPrivilegeEscalation: false; set that to true".into(),
        );
    }
    found
}

/// Checks requests and limits as they will be after the API server and the LimitRanges have filled
/// in the missing values.
fn amounts(resources: &Value, known: Known<'_>) -> Vec<String> {
    let (is_whole, limit_ranges) = match known {
        Known::Part => (false, &[][..]),
        Known::Whole { limit_ranges } => (true, limit_ranges),
    };
    let ranges = limit_ranges.iter().flat_map(|range| {
        let limits = items(&range["spec"]["limits"]).filter(|limit| limit["type"] == "Container");
        limits.map(|limit| (name(&range["metadata"]), limit))
    });
    let named = ["requests", "limits"].into_iter().flat_map(|kind| entries(&resources[kind]));
    let mut found = Vec::new();
    for resource in named.map(|(resource, _)| resource).collect::<BTreeSet<_>>() {
        let limit = &resources["limits"][resource];
        let request = resources["requests"].get(resource).unwrap_or(limit);
        let is_exclusive = resource.contains('/') || resource.starts_with("hugepages-");
        let [asked, most] = [request, limit].map(text);
        if exceeds(request, limit) {
            found.push(format!(
                "requests {asked} of {resource}, above its limit of {most}; patch both"
            ));
        } else if is_exclusive && ((is_whole && limit.is_null()) || exceeds(limit, request)) {
            found.push(format!(
                "must have a limit of {resource} that equals its request; patch both"
            ));
        }
        for (range, bounds) in ranges.clone() {
            // If a LimitRange has no default limit, its maximum is the default.
            let default = bounds["default"].get(resource).unwrap_or(&bounds["max"][resource]);
            let [min, max] = [&bounds["min"][resource], &bounds["max"][resource]];
            let limit = if limit.is_null() { default } else { limit };
            let ratio = quantity::of(limit).zip(quantity::of(request));
            let max_ratio = &bounds["maxLimitRequestRatio"][resource];
            if resources["limits"][resource].is_null() && exceeds(request, default) {
                found.push(format!(
                    "requests {asked} of {resource}, above the limit of {} that LimitRange {range} \
                     gives it; set a limit in the patch too",
                    text(default)
                ));
            } else if exceeds(limit, max) {
                let max = text(max);
                found.push(format!(
                    "has more {resource} than the {max} that LimitRange {range} allows"
                ));
            } else if exceeds(min, request) {
                found.push(format!(
                    "has less {resource} than the {} that LimitRange {range} demands",
                    text(min)
                ));
            } else if ratio
                .is_some_and(|(limit, request)| exceeds(&json!(limit / request), max_ratio))
            {
                found.push(format!(
                    "has a limit of {resource} over {} times its request, which LimitRange {range} forbids",
                    text(max_ratio)
                ));
            }
        }
    }
    found
}

fn placement(spec: &Value) -> Vec<String> {
    let mut wrong = Violations::default();
    for toleration in
        items(&spec["tolerations"]).filter_map(|one| Toleration::deserialize(one).ok())
    {
        scheduling::check_toleration(&toleration)
            .unwrap_or_else(|why| wrong.add("a toleration", why));
    }
    let required =
        &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    for term in items(&required["nodeSelectorTerms"])
        .filter_map(|one| NodeSelectorTerm::deserialize(one).ok())
    {
        scheduling::check_term(&term, "nodeSelectorTerms", &mut wrong);
    }
    for rule in items(&spec["topologySpreadConstraints"]) {
        let field = format!("the topology spread constraint on {}", text(&rule["topologyKey"]));
        if is_set(&rule["minDomains"]) && rule["whenUnsatisfiable"] == "ScheduleAnyway" {
            wrong.add(field, "minDomains needs whenUnsatisfiable: DoNotSchedule");
        }
    }
    wrong.0.iter().map(ToString::to_string).collect()
}

/// Reports an object in which several mutually exclusive fields are set. That happens because a
/// merge keeps the template's field beside the patch's.
fn one_of(object: &Value, chosen: Vec<&str>) -> Option<String> {
    let [first, second, ..] = chosen[..] else { return None };
    let others =
        entries(object).map(|(field, _)| field.as_str()).filter(|field| !chosen.contains(field));
    let kept: String = others.map(|field| format!("{field}, ")).collect();
    Some(format!(
        "has both {first} and {second}; beside the patch's, write $retainKeys: [{kept}{first}] or \
         [{kept}{second}]"
    ))
}

fn choices(object: &Value) -> Vec<String> {
    let flaw = |(field, words): (&str, &[&str])| {
        let word =
            object[field].as_str().filter(|word| !word.is_empty() && !words.contains(word))?;
        Some(format!("has {field} {word:?}, which is none of {}", words.join(", ")))
    };
    CHOICES.into_iter().filter_map(flaw).collect()
}

fn labels(what: &str, labels: &Value) -> impl Iterator<Item = String> {
    let labels = entries(labels).map(|(key, value)| (key, text(value)));
    let wrong = labels.filter(|(key, value)| !is_label_key(key) || !is_label_value(value));
    let fix = "use up to 63 letters, digits, '-', '_' and '.'";
    wrong.map(move |(key, value)| format!("{what} {key}={value} is malformed; {fix}"))
}

fn repeated<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = BTreeSet::new();
    names.find(|name| !seen.insert(*name))
}

fn is_set(field: &Value) -> bool {
    !field.is_null() && *field != ""
}

fn text(field: &Value) -> String {
    field.as_str().map_or_else(|| field.to_string(), String::from)
}
