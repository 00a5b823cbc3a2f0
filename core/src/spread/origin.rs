//! Telling a spread that a SpreadPolicy generated from a spread that a team wrote.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};

use super::stable_hash;
use crate::{
    api::{TargetRef, WorkloadSpreadSpec, marks},
    objects::{Metadata, Target},
};

/// The longest value of a label.
const LONGEST_NAME: usize = 63;

/// What we know about a generated spread. A spread counts as generated if it has both the policy
/// label and the generated name. A copy under another name therefore belongs to whoever made the
/// copy.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub grant: Grant,
    /// The switches that are on in the spread's spec, whether the policy set them or a person did.
    pub switches: Switches,
    /// A hash of the spec without its switches and its target.
    pub spec_hash: u64,
}

/// The contents of the annotation [`marks::GENERATED`]: which policy generated the spread, and
/// which switches that policy set.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default)]
pub struct Grant {
    pub policy: String,
    pub uid: String,
    /// The switches that are on only because the policy has them on. They are turned off when the
    /// policy turns them off.
    #[serde(flatten)]
    pub switches: Switches,
}

/// The fields that an operator sets during an incident: `paused`, and the closures by hand.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default)]
pub struct Switches {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// The names of the closed subsets.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub closed: BTreeSet<String>,
}

impl Origin {
    pub(super) fn of(
        metadata: &Metadata,
        target: &Target,
        spec: Option<&RawValue>,
    ) -> Option<Self> {
        let label = metadata.labels.as_ref()?.get(marks::POLICY)?;
        let grant =
            metadata.annotation(marks::GENERATED).and_then(|text| serde_json::from_str(text).ok());
        if !names_a_policy(label, grant.as_ref()) || metadata.name != generated_name(target) {
            return None;
        }
        let grant = grant.unwrap_or_else(|| Grant { policy: label.clone(), ..Grant::default() });
        Some(Self::new(grant, WorkloadSpreadSpec::parse(spec).ok()?))
    }

    pub(crate) fn new(grant: Grant, mut spec: WorkloadSpreadSpec) -> Self {
        let switches = Switches::of(&spec);
        Switches::default().set(&mut spec);
        spec.target_ref = TargetRef::default();
        Self { grant, switches, spec_hash: stable_hash(&json!(spec).to_string()) }
    }

    pub fn set_by_hand(&self) -> Switches {
        self.switches.without(&self.grant.switches)
    }
}

impl Switches {
    pub fn of(spec: &WorkloadSpreadSpec) -> Self {
        let closed = spec.subsets.iter().filter(|subset| spec.closes(subset));
        Self {
            paused: spec.paused == Some(true),
            closed: closed.map(|one| one.name.clone()).collect(),
        }
    }

    /// Turns these switches on in `spec`, and all other switches off.
    pub(crate) fn set(&self, spec: &mut WorkloadSpreadSpec) {
        spec.paused = self.paused.then_some(true);
        spec.closed_subsets =
            (!self.closed.is_empty()).then(|| self.closed.iter().cloned().collect());
        for subset in &mut spec.subsets {
            subset.closed = None;
        }
    }

    pub(crate) fn with(&self, other: &Self) -> Self {
        Self { paused: self.paused || other.paused, closed: &self.closed | &other.closed }
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        Self { paused: self.paused && !other.paused, closed: &self.closed - &other.closed }
    }
}

/// Whether the label [`marks::POLICY`] names the policy of an object, as opposed to opting out of all.
pub(crate) fn names_a_policy(label: &str, grant: Option<&Grant>) -> bool {
    !label.eq_ignore_ascii_case(marks::NO_POLICY)
        || grant.is_some_and(|grant| grant.policy == label)
}

/// The name of a workload's generated spread, such as `web-deployment-1a2b3c4d`.
///
/// The name does not mention the policy. When another policy takes the workload over, the spread
/// and the marks on its pods therefore stay valid. The name must stay the same in every release.
pub(crate) fn generated_name(target: &Target) -> String {
    let kind = target.kind.name().to_lowercase();
    with_suffix(&target.name, &format!("-{kind}-{:08x}", short_hash(&target.to_string())))
}

/// An object's name, shortened with a hash if it is too long to be a label value.
pub(crate) fn short_name(name: &str) -> String {
    match name.len() {
        ..=LONGEST_NAME => name.into(),
        _ => with_suffix(name, &format!("-{:08x}", short_hash(name))),
    }
}

fn with_suffix(name: &str, suffix: &str) -> String {
    let start = &name[..name.floor_char_boundary(LONGEST_NAME.saturating_sub(suffix.len()))];
    format!("{}{suffix}", start.trim_end_matches(['.', '-']))
}

fn short_hash(text: &str) -> u32 {
    let hash = stable_hash(text);
    (hash ^ (hash >> 32)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Kind;

    #[test]
    fn names_are_valid_distinct_and_the_same_in_every_release() {
        let name = |kind: &Kind, name: &str| {
            generated_name(&Target { kind: kind.clone(), name: name.into() })
        };
        assert_eq!(name(&Kind::Deployment, "web"), "web-deployment-952337f0");
        let long = (0..253).map(|dot| format!("a{}.{}", "b".repeat(dot % 70), dot + 1000));
        let long: Vec<_> = long.map(|start| start + &"c".repeat(170)).collect();
        let kinds = [Kind::Deployment, Kind::CronJob];
        let all = kinds.iter().flat_map(|kind| long.iter().map(move |one| name(kind, one)));
        let all: BTreeSet<_> = all.chain(long.iter().map(|one| short_name(one))).collect();
        assert_eq!(all.len(), 3 * long.len());
        assert!(all.iter().all(|one| marks::is_domain(one) && marks::is_label_value(one)));
    }
}
