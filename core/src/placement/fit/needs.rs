//! What a pod will ask of a node, once admission has put it in a subset.

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration, TopologySpreadConstraint,
};
use kube_core::{Selector, SelectorExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::clause::{Clause, Source, requirements};
use crate::{
    api::Subset,
    json::{containers, entries, items},
    merge,
    objects::{Claim, Labels, RuntimeClass, requirement, tolerates},
    placement::inject,
};

/// The fields of a pod's spec that say where it can run.
const FIELDS: [&str; 7] = [
    "affinity",
    "nodeName",
    "nodeSelector",
    "runtimeClassName",
    "tolerations",
    "topologySpreadConstraints",
    "volumes",
];
const TERMS: &str =
    "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

#[derive(Clone, Debug, PartialEq)]
pub struct Needs {
    pub(super) clauses: Vec<Clause>,
    /// `None` if the tolerations cannot be known. The pod is then assumed to tolerate every taint.
    tolerations: Option<Vec<Toleration>>,
    /// The topology spread constraints that count the pod itself.
    pub(super) constraints: Vec<TopologySpreadConstraint>,
    pub(super) claims: Vec<String>,
}

impl Needs {
    /// The needs of a pod or a template in `subset`, or unplaced for `None`. Pass `Null` if the
    /// template is not known.
    pub fn of(pod: &Value, subset: Option<&Subset>) -> Self {
        Self::with_classes(pod, subset, &[])
    }

    /// As [`Self::of`], and adds the rules of the pod's RuntimeClass if that class is among
    /// `classes`.
    pub(super) fn with_classes(
        pod: &Value,
        subset: Option<&Subset>,
        classes: &[RuntimeClass],
    ) -> Self {
        let own = scheduling_part(pod);
        let mut confined = own.clone();
        if let Some(subset) = subset {
            inject::confine(&mut confined, subset);
        }
        let mut placed = confined.clone();
        let patch = subset.and_then(|subset| subset.patch.as_ref()).unwrap_or(&Value::Null);
        // Validation reports a patch that cannot be applied.
        if !patch.is_null() && merge::apply(&mut placed, &scheduling_patch(patch)).is_err() {
            placed = confined.clone();
        }

        let mut clauses = if placed.pointer(TERMS) == confined.pointer(TERMS) {
            affinity(&own, subset.and_then(Subset::required))
        } else {
            vec![Clause { source: Source::Patch("node affinity"), terms: terms(&placed) }]
        };
        clauses.extend(selectors(&own["spec"], &placed["spec"]));
        let mut constraints: Vec<TopologySpreadConstraint> =
            read(&placed["spec"]["topologySpreadConstraints"]);
        for constraint in constraints.iter().filter(|constraint| is_hard(constraint)) {
            let has_key = requirement(&constraint.topology_key, "Exists", []);
            clauses.push(Clause { source: Source::TopologyKey, terms: vec![term(has_key)] });
        }
        clauses.retain(|clause| !clause.terms.is_empty());
        let labels: Labels = read(&placed["metadata"]["labels"]);
        constraints.retain(|constraint| counts(constraint, &labels));

        let mut tolerations: Vec<Toleration> = read(&placed["spec"]["tolerations"]);
        tolerations.extend(device_tolerations(patch));
        let runtime_class = placed["spec"]["runtimeClassName"].as_str();
        let class = classes.iter().find(|class| Some(class.id.name.as_str()) == runtime_class);
        if let Some(class) = class {
            tolerations.extend_from_slice(&class.tolerations);
            clauses.extend(class.node_selector.iter().map(|(key, value)| Clause {
                source: Source::RuntimeClass(class.id.name.clone()),
                terms: vec![term(requirement(key, "In", [value.as_str()]))],
            }));
        }
        let is_known = !pod.is_null() && runtime_class.is_some() == class.is_some();
        let claims = items(&placed["spec"]["volumes"]).filter_map(claim_name).map(String::from);
        Self {
            clauses,
            tolerations: is_known.then_some(tolerations),
            constraints,
            claims: claims.collect(),
        }
    }

    /// Adds the need to reach the volumes of the pod's claims. Claims that the pod does not use are
    /// ignored.
    pub fn with_volumes(mut self, claims: &[Claim]) -> Self {
        for claim in claims.iter().filter(|claim| self.claims.contains(&claim.name)) {
            let source = || Source::Volume(claim.name.clone());
            let all = claim.affinity.iter().cloned();
            self.clauses.extend(all.map(|terms| Clause { source: source(), terms }));
        }
        self
    }

    pub(super) fn tolerates_more_than(&self, other: &Self) -> bool {
        let both = self.tolerations.as_ref().zip(other.tolerations.as_ref());
        both.is_some_and(|(ours, theirs)| ours.iter().any(|one| !theirs.contains(one)))
    }

    /// The tolerations are unknown if the template or its RuntimeClass could not be read.
    pub(super) fn has_unknown_tolerations(&self) -> bool {
        self.tolerations.is_none()
    }

    pub(super) fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.as_ref().is_none_or(|all| all.iter().any(|one| tolerates(one, taint)))
    }
}

/// The part of a pod that [`Needs::of`] reads. It is the same for siblings without claims.
pub(super) fn scheduling_part(pod: &Value) -> Value {
    if pod.is_null() {
        return Value::Null;
    }
    let fields = entries(&pod["spec"]).filter(|(name, _)| FIELDS.contains(&name.as_str()));
    let mut spec: serde_json::Map<_, _> =
        fields.map(|(name, field)| (name.clone(), field.clone())).collect();
    let claims = items(&pod["spec"]["volumes"]).filter(|volume| claim_name(volume).is_some());
    spec.insert("volumes".into(), claims.cloned().collect());
    let devices = device_tolerations(pod).map(|toleration| json!(toleration));
    let tolerations = items(&pod["spec"]["tolerations"]).cloned().chain(devices);
    spec.insert("tolerations".into(), tolerations.collect());
    json!({"metadata": {"labels": pod["metadata"]["labels"]}, "spec": spec})
}

fn scheduling_patch(patch: &Value) -> Value {
    let is_relevant = |name: &str| {
        let field = name.rsplit('/').next().unwrap_or(name);
        FIELDS.contains(&field) || field.starts_with('$')
    };
    let spec = entries(&patch["spec"]).filter(|(name, _)| is_relevant(name));
    let mut part =
        json!({"spec": spec.map(|(name, field)| (name, field.clone())).collect::<Value>()});
    if let Some(labels) = patch["metadata"].get("labels") {
        part["metadata"] = json!({"labels": labels});
    }
    part
}

/// Admission adds the subset's requirements to each of the pod's own terms. That is equivalent to
/// two clauses, which a node must both meet.
fn affinity(own: &Value, required: Option<&NodeSelectorTerm>) -> Vec<Clause> {
    let mut own = terms(own);
    // An empty term matches no node. Once the subset's requirements are added to it, it matches all
    // the subset's nodes, so the pod's other terms restrict nothing.
    if required.is_some() && own.iter().any(|term| requirements(term).next().is_none()) {
        own.clear();
    }
    vec![
        Clause { source: Source::Subset, terms: required.into_iter().cloned().collect() },
        Clause { source: Source::Template("node affinity"), terms: own },
    ]
}

fn selectors(own: &Value, placed: &Value) -> Vec<Clause> {
    let source =
        |is_own, field| if is_own { Source::Template(field) } else { Source::Patch(field) };
    // If the patch changes the RuntimeClass, the old class's nodeSelector is removed from the pod.
    // We cannot tell those entries from the template's, so we ignore both.
    let changes_class = own["runtimeClassName"].is_string()
        && own["runtimeClassName"] != placed["runtimeClassName"];
    let mut clauses = Vec::new();
    for (key, value) in entries(&placed["nodeSelector"]) {
        let is_own = own["nodeSelector"][key] == *value;
        if !(is_own && changes_class)
            && let Some(value) = value.as_str()
        {
            let terms = vec![term(requirement(key, "In", [value]))];
            clauses.push(Clause { source: source(is_own, "nodeSelector"), terms });
        }
    }
    if let Some(name) = placed["nodeName"].as_str().filter(|name| !name.is_empty()) {
        let match_fields = Some(vec![requirement("metadata.name", "In", [name])]);
        let terms = vec![NodeSelectorTerm { match_fields, match_expressions: None }];
        clauses.push(Clause { source: source(own["nodeName"] == name, "nodeName"), terms });
    }
    clauses
}

/// Managed clusters give a pod that asks for a device, such as a GPU, the toleration of that name.
fn device_tolerations(pod: &Value) -> impl Iterator<Item = Toleration> {
    let limits = containers(pod).flat_map(|container| entries(&container["resources"]["limits"]));
    limits.filter(|(name, _)| name.contains('/')).map(|(name, _)| Toleration {
        key: Some(name.clone()),
        operator: Some("Exists".into()),
        ..Toleration::default()
    })
}

pub(crate) fn is_hard(constraint: &TopologySpreadConstraint) -> bool {
    constraint.when_unsatisfiable == "DoNotSchedule"
}

fn counts(constraint: &TopologySpreadConstraint, labels: &Labels) -> bool {
    let selector = constraint.label_selector.clone().map(Selector::try_from);
    matches!(selector, Some(Ok(selector)) if selector.matches(labels))
}

fn claim_name(volume: &Value) -> Option<&str> {
    volume["persistentVolumeClaim"]["claimName"].as_str()
}

fn terms(pod: &Value) -> Vec<NodeSelectorTerm> {
    pod.pointer(TERMS).map(read).unwrap_or_default()
}

fn term(only: NodeSelectorRequirement) -> NodeSelectorTerm {
    NodeSelectorTerm { match_expressions: Some(vec![only]), match_fields: None }
}

/// Reads a field, and treats a field of the wrong type as absent. The API server refuses such a pod
/// anyway.
fn read<T: DeserializeOwned + Default>(field: &Value) -> T {
    T::deserialize(field).unwrap_or_default()
}
