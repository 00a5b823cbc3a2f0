//! The annotations by which a workload sets the limits of a subset, where its policy allows that.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{
    Candidate, FleetPolicy,
    limits::{self, Override},
};
use crate::{
    api::{marks, to_i32},
    condition::name_list,
    objects::Labels,
    spread::Cap,
};

/// What comes of a workload's overrides under one policy.
#[derive(Default)]
pub(super) struct Overridden {
    /// The policy with the workload's limits. `None` if no override holds.
    pub policy: Option<FleetPolicy>,
    /// The cause and the fix for each override that is ignored.
    pub mistakes: Vec<String>,
}

/// Whether a key is that of an override, or was evidently meant to be.
pub(super) fn is_meant_as_override(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let is_limit =
        ["max", "min"].iter().any(|bound| key.contains(bound)) && key.contains("replica");
    // The name of a ConfigSync follows these two, and may be anything.
    let is_of_sync =
        key.starts_with(marks::CONFIG_PREFIX) || key.starts_with(marks::RESTART_PREFIX);
    is_limit && key.contains("workloadspread") && !is_of_sync
}

impl FleetPolicy {
    /// An override that is wrong is ignored by itself. Overrides that cannot work together are all
    /// ignored.
    pub(super) fn overridden_by(&self, workload: &Candidate) -> Overridden {
        let mut overrides = vec![Override::default(); self.template.subsets.len()];
        let (mut result, mut read) = (Overridden::default(), Labels::new());
        for (key, value) in &workload.overrides {
            match self.read(key, value.trim(), &mut overrides) {
                Ok(()) => drop(read.insert(key.clone(), value.trim().into())),
                Err(why) => result.mistakes.push(format!("{key} is ignored: {why}")),
            }
        }
        if !read.is_empty() {
            match self.with_limits(&overrides, read.clone()) {
                Ok(policy) => result.policy = Some(policy),
                Err(why) => result.mistakes.push(ignored(&read, &why)),
            }
        }
        result
    }

    /// Enters one annotation into `overrides`, which has an entry for each subset.
    fn read(&self, key: &str, value: &str, overrides: &mut [Override]) -> Result<(), String> {
        let (max, min) = (marks::MAX_REPLICAS_PREFIX, marks::MIN_REPLICAS_PREFIX);
        let wrong = |expected: &str| format!("\"{value:.20}\" must be {expected}");
        if let Some(name) = key.strip_prefix(max) {
            let subset = self.overridable(name)?;
            let expected = "a count, or a whole percentage from \"0%\" to \"100%\"";
            overrides[subset].cap = Some(cap(value).ok_or_else(|| wrong(expected))?);
        } else if let Some(name) = key.strip_prefix(min) {
            let subset = self.overridable(name)?;
            let expected = format!("a count; for a share of the pods, set {max}{name}");
            overrides[subset].floor = Some(count(value).ok_or_else(|| wrong(&expected))?);
        } else {
            return Err(format!("write {max}SUBSET or {min}SUBSET"));
        }
        Ok(())
    }

    /// The position of a subset whose limits a workload may set.
    fn overridable(&self, subset: &str) -> Result<usize, String> {
        let (policy, names) = (&self.name, self.spec.overridable.as_deref().unwrap_or_default());
        let cause = match self.template.position(subset) {
            Some(i) if names.iter().any(|name| name == subset) => return Ok(i),
            Some(_) => format!("SpreadPolicy {policy} does not list {subset} in spec.overridable"),
            None => format!("SpreadPolicy {policy} has no subset {subset}"),
        };
        Err(match names {
            [] => format!("{cause}; it allows no override, so ask its owner"),
            _ => format!("{cause}; it allows {}", name_list(names.iter().map(String::as_str))),
        })
    }

    fn with_limits(&self, overrides: &[Override], annotations: Labels) -> Result<Self, String> {
        let declared = self.template.sequence.limits();
        let limits = limits::apply(declared, overrides).map_err(|conflict| conflict.to_string())?;
        let mut spec = self.spec.clone();
        for ((subset, old), new) in spec.template.subsets.iter_mut().zip(declared).zip(limits) {
            if new.floor != old.floor {
                subset.min_replicas = Some(to_i32(new.floor));
            }
            subset.max_replicas = match new.cap {
                Cap::Unlimited => None,
                Cap::Count(count) => Some(IntOrString::Int(to_i32(count))),
                Cap::Percent(percent) => Some(IntOrString::String(format!("{percent}%"))),
            };
        }
        self.with_spec(spec, annotations).map_err(|wrong| wrong.to_string())
    }
}

/// Says that all of these overrides are ignored, and why.
pub(super) fn ignored(overrides: &Labels, why: &str) -> String {
    let verb = if overrides.len() == 1 { "is" } else { "are" };
    format!("{} {verb} ignored: {why}", name_list(overrides.keys().map(String::as_str)))
}

fn cap(text: &str) -> Option<Cap> {
    match text.strip_suffix('%') {
        Some(percent) => count(percent).filter(|percent| *percent <= 100).map(Cap::Percent),
        None => count(text).map(Cap::Count),
    }
}

/// A count that a spread's fields can hold.
fn count(text: &str) -> Option<u64> {
    text.parse::<i32>().ok()?.try_into().ok()
}
