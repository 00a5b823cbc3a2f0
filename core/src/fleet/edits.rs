//! The edits of a generated spread that its policy would undo.

use serde::Deserialize;
use serde_json::Value;

use super::{Candidate, Fleet, is_taken_over};
use crate::{api::marks, condition::name_list, objects::Target, spread::Spread};

/// A change to the part of a spread's spec that a policy keeps.
#[derive(Debug)]
pub struct Edit {
    pub target: Target,
    policy: String,
    spec_hash: u64,
}

impl Edit {
    /// Compares two manifests of a spread. Returns `None` if only its metadata, its pause or its
    /// closures change, or if it belongs to no policy afterwards.
    pub fn new(before: &Value, after: &Value) -> Option<Self> {
        let (old, new) = (Spread::deserialize(before).ok()?, Spread::deserialize(after).ok()?);
        let (origin, target) = (new.origin()?, &new.in_force()?.target);
        let is_edit = old.origin()?.spec_hash != origin.spec_hash;
        (is_edit && old.is_dependent && !is_taken_over(after)).then(|| Self {
            target: target.clone(),
            policy: origin.grant.policy.clone(),
            spec_hash: origin.spec_hash,
        })
    }

    /// Why the edit is refused, if the policy would undo it.
    ///
    /// A spec that the policy itself gives is accepted, with or without the workload's overrides. The
    /// chart exempts our own accounts, but a controller may run under another.
    pub fn refusal(&self, fleet: &Fleet, workload: &Candidate) -> Option<String> {
        let policy = fleet.all().find(|policy| policy.name == self.policy)?;
        let overridden = policy.overridden_by(workload).policy;
        if overridden.iter().chain([policy]).any(|one| one.origin.spec_hash == self.spec_hash) {
            return None;
        }
        let allowed = match policy.spec.overridable.as_deref().unwrap_or_default() {
            [] => "once the policy lists that subset in spec.overridable".into(),
            names => format!("which it allows for {}", name_list(names.iter().map(String::as_str))),
        };
        Some(format!(
            "SpreadPolicy {} keeps this spread, and would undo the edit. To override a subset's \
             limits, annotate {} with {}SUBSET or {}SUBSET, {allowed}. For any other change, edit the \
             policy, or make the spread your own by removing its label {}",
            policy.name,
            self.target,
            marks::MAX_REPLICAS_PREFIX,
            marks::MIN_REPLICAS_PREFIX,
            marks::POLICY,
        ))
    }
}
