//! SpreadPolicies in working form, and which of them wins.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use kube_core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Candidate, Mode, Prerequisite, SelectedKind, SpreadPolicy, SpreadPolicySpec, platforms,
    validation::any_target,
};
use crate::{
    api::marks,
    objects::{Id, Kind, Labels, Object, Version},
    spread::{Grant, Layout, Origin, Violations},
    validation::{Extension, Findings, extension::parse},
};

/// A SpreadPolicy as the cluster has it. Any spec deserialises, so that a malformed policy does not
/// keep the other policies from being listed.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub struct StoredPolicy {
    pub id: Id,
    pub version: Version,
    pub deleting: bool,
    /// `None` if the policy is invalid.
    pub policy: Option<Arc<FleetPolicy>>,
}

#[derive(Debug)]
pub struct FleetPolicy {
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub spec: SpreadPolicySpec,
    pub kinds: BTreeSet<Kind>,
    /// The template in working form, with a target that means nothing.
    pub template: Layout,
    /// The [`Misfit`](super::Misfit)s that its status has. Empty in a policy with `overrides`.
    pub skipped_for_nodes: BTreeSet<String>,
    /// If this is the policy as it applies to one workload, that workload's annotations which have
    /// changed the `spec` and the `template`.
    pub overrides: Labels,
    /// The origin that a spread has if nobody has touched it since this policy wrote it.
    pub(super) origin: Origin,
    namespaces: Selector,
    workloads: Selector,
}

/// One generation of one SpreadPolicy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PolicyVersion {
    pub name: String,
    uid: String,
    generation: i64,
}

/// Every policy, in the order in which they win a workload.
#[derive(Clone, Debug, Default)]
pub struct Fleet {
    policies: Vec<Arc<FleetPolicy>>,
    /// The names of the policies that are invalid or being deleted. We leave their spreads as they
    /// are, since only the garbage collector knows whether a deletion is to orphan them.
    inactive: BTreeSet<String>,
}

impl From<Value> for StoredPolicy {
    fn from(manifest: Value) -> Self {
        let metadata = &manifest["metadata"];
        let skipped = Vec::<String>::deserialize(&manifest["status"]["skippedForNodes"]);
        let status = json!({"skippedForNodes": skipped.unwrap_or_default()});
        let object = json!({"metadata": metadata, "spec": manifest["spec"], "status": status});
        let object = parse(&object).ok();
        Self {
            id: Id::new("", metadata["name"].as_str().unwrap_or_default()),
            version: manifest.version(),
            deleting: !metadata["deletionTimestamp"].is_null(),
            policy: object.and_then(FleetPolicy::new).map(Arc::new),
        }
    }
}

impl Object for StoredPolicy {
    fn version(&self) -> Version {
        self.version
    }
}

impl FleetPolicy {
    /// Returns `None` if the policy is invalid.
    pub fn new(object: SpreadPolicy) -> Option<Self> {
        let mut found = Findings::default();
        object.check(&mut found);
        if !found.errors.is_empty() {
            return None;
        }
        let SpreadPolicy { metadata, spec, status } = object;
        let (workloads, template) =
            (spec.workloads.clone().unwrap_or_default(), spec.spec_for(&any_target()));
        let kinds = workloads.kinds.unwrap_or_else(|| vec![SelectedKind::Deployment]);
        Some(Self {
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            generation: metadata.generation.unwrap_or(0),
            kinds: kinds.into_iter().map(Kind::from).collect(),
            template: Layout::new(template.clone()).ok()?,
            skipped_for_nodes: status.into_iter().flat_map(|one| one.skipped_for_nodes).collect(),
            overrides: Labels::new(),
            origin: Origin::new(Grant::default(), template),
            namespaces: spec.namespace_selector.clone().unwrap_or_default().try_into().ok()?,
            workloads: workloads.selector.unwrap_or_default().try_into().ok()?,
            spec,
        })
    }

    /// The same policy with the `spec` that a workload's `overrides` make of it.
    pub(super) fn with_spec(
        &self,
        spec: SpreadPolicySpec,
        overrides: Labels,
    ) -> Result<Self, Violations> {
        let template = spec.spec_for(&any_target());
        Ok(Self {
            name: self.name.clone(),
            uid: self.uid.clone(),
            generation: self.generation,
            spec,
            kinds: self.kinds.clone(),
            template: Layout::new(template.clone())?,
            skipped_for_nodes: BTreeSet::new(),
            overrides,
            origin: Origin::new(Grant::default(), template),
            namespaces: self.namespaces.clone(),
            workloads: self.workloads.clone(),
        })
    }

    pub fn version(&self) -> PolicyVersion {
        PolicyVersion {
            name: self.name.clone(),
            uid: self.uid.clone(),
            generation: self.generation,
        }
    }

    pub fn is_enforced(&self) -> bool {
        self.spec.mode != Some(Mode::Audit)
    }

    /// A selector that is empty, or that only excludes namespaces, does not mean a platform's own.
    pub fn selects_namespace(&self, labels: &Labels) -> bool {
        self.namespaces.matches(labels)
            && !(platforms::owns(labels) && self.namespaces.matches(&Labels::new()))
    }

    /// The selector of namespaces, as a request takes it.
    pub fn namespace_selector(&self) -> String {
        self.namespaces.to_string()
    }

    pub(super) fn selects_every_namespace(&self) -> bool {
        self.namespaces.selects_all()
    }

    pub(super) fn selects(&self, workload: &Candidate) -> bool {
        self.kinds.contains(&workload.target.kind) && self.workloads.matches(&workload.labels)
    }
}

impl Fleet {
    pub fn new<'a>(stored: impl IntoIterator<Item = &'a StoredPolicy>) -> Self {
        let mut fleet = Self::default();
        for one in stored {
            match one.policy.as_ref().filter(|_| !one.deleting) {
                Some(policy) => fleet.policies.push(policy.clone()),
                None => drop(fleet.inactive.insert(one.id.name.clone())),
            }
        }
        fleet
            .policies
            .sort_by_key(|one| (Reverse(one.spec.priority.unwrap_or(0)), one.name.clone()));
        fleet
    }

    pub fn all(&self) -> impl Iterator<Item = &FleetPolicy> + Clone {
        self.policies.iter().map(|policy| &**policy)
    }

    pub(super) fn shared(&self) -> &[Arc<FleetPolicy>] {
        &self.policies
    }

    /// The policies that select a namespace with these labels.
    pub fn within(&self, labels: &Labels) -> Self {
        let policies = self.policies.iter().filter(|policy| policy.selects_namespace(labels));
        Self { policies: policies.cloned().collect(), inactive: self.inactive.clone() }
    }

    /// The policies that are not only audited.
    pub fn enforced(mut self) -> Self {
        self.policies.retain(|policy| policy.is_enforced());
        self
    }

    pub fn is_empty(&self) -> bool {
        self.policies.is_empty()
    }

    pub fn kinds(&self) -> BTreeSet<Kind> {
        self.all().flat_map(|policy| policy.kinds.iter().cloned()).collect()
    }

    /// Whether a namespace with these labels may be given spreads.
    pub fn reaches(&self, labels: &Labels) -> bool {
        !is_opted_out(labels)
            && self.all().any(|one| one.is_enforced() && one.selects_namespace(labels))
    }

    /// Whether a ruling on a workload needs the nodes.
    pub fn needs_nodes(&self) -> bool {
        self.all().any(|policy| policy.template.strategy.always_waits())
    }

    /// Whether any subset has a patch. A ruling then needs the namespace's LimitRanges.
    pub fn has_patches(&self) -> bool {
        self.all().flat_map(|policy| &policy.template.subsets).any(|subset| subset.patch.is_some())
    }

    pub fn prerequisites(&self) -> BTreeSet<Prerequisite> {
        self.all().flat_map(|policy| &policy.template.subsets).flat_map(Prerequisite::of).collect()
    }

    /// The RuntimeClasses that the rulings on these workloads need.
    pub fn runtime_classes(&self, workloads: &[Candidate]) -> BTreeSet<String> {
        let of_workload = |workload: &Candidate| {
            let pod = workload.pod();
            Vec::from_iter(self.all().flat_map(|policy| pod.runtime_classes(&policy.template)))
        };
        workloads.iter().flat_map(of_workload).collect()
    }

    /// Whether what this policy has generated stays as it is.
    pub(super) fn leaves_alone(&self, policy: &str) -> bool {
        self.inactive.contains(policy)
    }
}

pub(super) fn is_opted_out(labels: &Labels) -> bool {
    labels.get(marks::POLICY).is_some_and(|value| value.eq_ignore_ascii_case(marks::NO_POLICY))
}
