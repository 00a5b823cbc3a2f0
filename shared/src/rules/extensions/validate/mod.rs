//! What a Rebalancer, a StatefulGrid or a ConfigSync must satisfy to be applied.

mod grid;
mod hook;
#[cfg(test)]
mod tests;

use kube::{Resource, core::Selector};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::config::Config;
use crate::{
    api::{
        extensions::{ConfigSync, Rebalancer, RebalancerSpec, StatefulGrid},
        marks,
    },
    rules::{Violations, validate},
};

const MAX_RESTART_KEYS: usize = 100;

#[derive(Debug, Default)]
pub struct Findings {
    pub errors: Violations,
    pub warnings: Violations,
}

/// One of our own kinds.
pub trait Extension:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Serialize + Send + Sync + 'static
{
    fn check(&self, found: &mut Findings);

    /// Refuses a change to what cannot change.
    fn check_update(&self, _previous: &Self, _wrong: &mut Violations) {}
}

pub const KINDS: [&str; 3] = ["Rebalancer", "StatefulGrid", "ConfigSync"];

/// Checks a manifest of any of the [`KINDS`].
pub fn check(manifest: &Value, previous: Option<&Value>) -> Findings {
    match manifest["kind"].as_str() {
        Some("Rebalancer") => check_as::<Rebalancer>(manifest, previous),
        Some("StatefulGrid") => check_as::<StatefulGrid>(manifest, previous),
        Some("ConfigSync") => check_as::<ConfigSync>(manifest, previous),
        _ => Findings {
            errors: Violations::of("kind", format!("must be one of {}", KINDS.join(", "))),
            ..Findings::default()
        },
    }
}

/// Reads a manifest, naming the field that has the wrong type.
pub fn parse<K: Extension>(manifest: &Value) -> Result<K, Violations> {
    serde_path_to_error::deserialize(manifest)
        .map_err(|error| Violations::of(error.path().to_string(), error.inner().to_string()))
}

fn check_as<K: Extension>(manifest: &Value, previous: Option<&Value>) -> Findings {
    let without_status =
        |manifest: &Value| json!({"metadata": manifest["metadata"], "spec": manifest["spec"]});
    let (manifest, mut found) = (without_status(manifest), Findings::default());
    match parse::<K>(&manifest) {
        Ok(object) => {
            object.check(&mut found);
            if let Some(Ok(previous)) = previous.map(|previous| parse(&without_status(previous))) {
                object.check_update(&previous, &mut found.errors);
            }
            // The API server has pruned these, but a file still has them.
            for field in
                validate::unknown_fields::<K>(&json!({"metadata": {}, "spec": manifest["spec"]}))
            {
                found.errors.add(field, "is no such field; check its spelling and indentation");
            }
        }
        Err(wrong) => found.errors = wrong,
    }
    found
}

impl RebalancerSpec {
    /// Whether the two would evidently move the same pods.
    pub fn overlaps(&self, other: &Self) -> bool {
        let source = |spec: &Self| {
            (
                spec.workload_spread.clone(),
                spec.handover.as_ref().map(|handover| handover.from.clone()),
            )
        };
        source(self) == source(other)
    }

    /// Whether this handover leads to a workload that the other retires.
    pub fn feeds(&self, other: &Self) -> bool {
        self.handover
            .as_ref()
            .zip(other.handover.as_ref())
            .is_some_and(|(first, second)| first.to == second.from)
    }
}

impl Extension for Rebalancer {
    fn check(&self, found: &mut Findings) {
        let wrong = &mut found.errors;
        match (&self.spec.workload_spread, &self.spec.handover) {
            (Some(name), None) => check_name("spec.workloadSpread", name, wrong),
            (None, Some(handover)) if handover.from == handover.to => {
                wrong.add("spec.handover.to", "must be another workload than from")
            }
            (None, Some(handover)) => {
                check_name("spec.handover.from.name", &handover.from.name, wrong);
                check_name("spec.handover.to.name", &handover.to.name, wrong);
            }
            _ => wrong.add("spec", "must have exactly one of workloadSpread and handover"),
        }
        check_count("spec.minReadySeconds", self.spec.min_ready_seconds, wrong);
        self.spec.drain.iter().for_each(|drain| hook::check_drain(drain, found));
    }

    fn check_update(&self, previous: &Self, wrong: &mut Violations) {
        if (&self.spec.workload_spread, &self.spec.handover)
            != (&previous.spec.workload_spread, &previous.spec.handover)
        {
            wrong.add(
                "spec",
                "workloadSpread and handover cannot change; create another Rebalancer instead",
            );
        }
    }
}

impl Extension for ConfigSync {
    fn check(&self, found: &mut Findings) {
        let (spec, wrong) = (&self.spec, &mut found.errors);
        if !self.metadata.name.as_deref().is_none_or(marks::is_label_value) {
            wrong.add(
                "metadata.name",
                "must have at most 63 characters, since it goes into a label",
            );
        }
        check_name("spec.configMap", &spec.config_map, wrong);
        validate::check_label_selector(&spec.selector, "spec.selector", wrong);
        match Selector::try_from(spec.selector.clone()) {
            Ok(selector) if selector.selects_all() => {
                wrong.add("spec.selector", "is empty, and would select every pod; name a label")
            }
            Ok(selector) if selector.to_string().contains(marks::CONFIG_PREFIX) => {
                wrong.add("spec.selector", "must not name a version label, which each call clears")
            }
            Ok(_) => {}
            Err(error) => wrong.add("spec.selector", error.0),
        }
        if spec.restart_keys.len() > MAX_RESTART_KEYS {
            wrong.add("spec.restartKeys", format!("must list at most {MAX_RESTART_KEYS} keys"));
        }
        let variables = |name: &str| {
            let sample = name.strip_prefix("config.").map(|key| (key.into(), "1".into()));
            Config::new("", sample.into_iter().collect(), &spec.restart_keys)
                .variable(name, &json!({}))
        };
        hook::check(&spec.hook, &[], "spec.hook", &variables, found);
    }
}

/// The name of another object, which goes into a request's path.
fn check_name(field: &str, name: &str, wrong: &mut Violations) {
    if !marks::is_domain(name) {
        wrong.add(field, format!("{name:?} is not the name of an object in this namespace"));
    }
}

fn check_count(field: &str, count: Option<i32>, wrong: &mut Violations) {
    if count.is_some_and(i32::is_negative) {
        wrong.add(field, "must not be negative");
    }
}
