//! The list of our own kinds, with their CRDs, and validation for a manifest of any of them.

#[cfg(test)]
mod tests;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::{
    api::{self, crd_of},
    config_sync::ConfigSync,
    fleet::SpreadPolicy,
    grid::StatefulGrid,
    rebalancer::Rebalancer,
    spread::Violations,
    validation::{self, Extension, Findings, extension::parse},
};

/// The kinds that are disabled by default.
pub const KINDS: [&str; 3] = ["Rebalancer", "StatefulGrid", "ConfigSync"];
pub const ALL_KINDS: [&str; 4] = [KINDS[0], KINDS[1], KINDS[2], "SpreadPolicy"];

/// Every CRD of the chart: the WorkloadSpread's, and those of [`ALL_KINDS`].
pub fn crds() -> [CustomResourceDefinition; 5] {
    [
        api::crd(),
        crd_of::<Rebalancer>(),
        crd_of::<StatefulGrid>(),
        crd_of::<ConfigSync>(),
        crd_of::<SpreadPolicy>(),
    ]
}

/// Checks a manifest of any of [`ALL_KINDS`].
pub fn check(manifest: &Value, previous: Option<&Value>) -> Findings {
    match manifest["kind"].as_str() {
        Some("Rebalancer") => check_as::<Rebalancer>(manifest, previous),
        Some("StatefulGrid") => check_as::<StatefulGrid>(manifest, previous),
        Some("ConfigSync") => check_as::<ConfigSync>(manifest, previous),
        Some("SpreadPolicy") => check_as::<SpreadPolicy>(manifest, previous),
        _ => Findings {
            errors: Violations::of("kind", format!("must be one of {}", ALL_KINDS.join(", "))),
            ..Findings::default()
        },
    }
}

fn check_as<K: Extension>(manifest: &Value, previous: Option<&Value>) -> Findings {
    let without_status =
        |manifest: &Value| json!({"metadata": manifest["metadata"], "spec": manifest["spec"]});
    let (manifest, mut found) = (without_status(manifest), Findings::default());
    match parse::<K>(&manifest) {
        Ok(object) => {
            object.check(&mut found);
            let previous = previous.and_then(|previous| parse(&without_status(previous)).ok());
            if found.errors.is_empty() {
                object.check_new(previous.as_ref(), &mut found.errors);
            }
            if let Some(previous) = &previous {
                object.check_update(previous, &mut found.errors);
            }
            found.warnings.0.retain(|warning| !found.errors.0.contains(warning));
            // The API server prunes unknown fields before it calls the webhook, but a manifest from
            // a file still has them.
            for field in
                validation::unknown_fields::<K>(&json!({"metadata": {}, "spec": manifest["spec"]}))
            {
                found.errors.add(field, "is no such field; check its spelling and indentation");
            }
        }
        Err(wrong) => found.errors = wrong,
    }
    found
}
