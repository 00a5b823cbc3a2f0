use k8s_openapi::api::{apps::v1::StatefulSetSpec, core::v1::ServiceSpec};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{StatefulGrid, StatefulGridSpec, Unit, UnitClaim, claims};
use crate::{
    api::marks,
    drain::{self, DrainCause},
    json::items,
    quantity,
    spread::Violations,
    validation::{self, Extension, Findings, check_count, check_limit, check_name},
};

/// The longest name of a grid. It leaves room for the unit in a StatefulSet's name.
const MAX_NAME: usize = 40;
/// With more units, the status would come near the largest size that an object may have.
const MAX_UNITS: usize = 2000;

impl Extension for StatefulGrid {
    fn check(&self, found: &mut Findings) {
        let (spec, name) = (&self.spec, self.metadata.name.as_deref().unwrap_or("a"));
        let ours = ["selector", "serviceName"];
        check_part::<StatefulSetSpec>("spec.template", &spec.template, &ours, found);
        if let Some(service) = &spec.service {
            let ours = ["selector", "clusterIP", "clusterIPs"];
            check_part::<ServiceSpec>("spec.service", service, &ours, found);
        }
        spec.drain.iter().for_each(|drain| drain::validation::check(drain, found));
        let Findings { errors: wrong, warnings } = found;
        let is_letter = |first: char| first.is_ascii_lowercase();
        if name.len() > MAX_NAME || !name.starts_with(is_letter) || name.contains('.') {
            wrong.add("metadata.name", format!("must begin with a letter and have no dot and at most {MAX_NAME} characters, since Services are named after it"));
        }
        if spec.node_label.as_deref().is_some_and(|label| !marks::is_label_key(label)) {
            wrong.add("spec.nodeLabel", "must be a label key, such as topology.kubernetes.io/zone");
        }
        if spec.node_label.is_none() && spec.units.is_empty() {
            let message =
                "is empty and there is no nodeLabel, so no unit is made; those that exist are kept";
            warnings.add("spec.units", message);
        }
        let lacks_ports = |service: &Value| items(&service["ports"]).next().is_none();
        if spec.service.as_ref().is_some_and(lacks_ports) {
            wrong.add("spec.service.ports", "must list a port");
        }
        let mut ports =
            spec.service.iter().filter_map(|service| service["ports"].as_array()).flatten();
        if ports.any(|port| !port["nodePort"].is_null()) {
            let message = "only one unit can have a given nodePort; leave it to be allocated";
            warnings.add("spec.service.ports", message);
        }
        check_count("spec.removeVanishedAfterSeconds", spec.remove_vanished_after_seconds, wrong);
        let sign = spec.template["replicas"].as_i64().map(|count| count.signum() as i32);
        check_count("spec.template.replicas", sign, wrong);
        spec.depends_on.iter().for_each(|name| check_name("spec.dependsOn", name, wrong));
        if spec.drain.is_none() && spec.drain_on.is_some() {
            wrong.add("spec.drainOn", "needs spec.drain");
        }
        if spec.drains_on(DrainCause::Update) && !spec.template["updateStrategy"].is_null() {
            warnings.add("spec.template.updateStrategy", "has no effect while updates are drained");
        }

        check_limit("spec.maxUpdatingUnits", spec.max_updating_units.as_ref(), wrong);
        check_metadata(spec, wrong);

        let workload = json!({"spec": spec.template});
        if spec.template["template"]["spec"]["containers"].as_array().is_none_or(Vec::is_empty) {
            wrong.add("spec.template.template.spec.containers", "must list a container");
        } else if let Err(why) = validation::check_pod_patch(&json!({}), Some(&workload)) {
            wrong.add("spec.template.template", why);
        } else {
            check_units(&spec.units, &workload, found);
        }
    }

    fn check_new(&self, previous: Option<&Self>, wrong: &mut Violations) {
        let stored = previous.and_then(|previous| previous.spec.drain.as_ref());
        drain::validation::check_new("spec.drain", self.spec.drain.as_ref(), stored, wrong);
    }

    fn check_update(&self, previous: &Self, wrong: &mut Violations) {
        const FIX: &str = "cannot change; create another StatefulGrid instead";
        if self.spec.node_label != previous.spec.node_label {
            wrong.add("spec.nodeLabel", FIX);
        }
        if claims::without_sizes(&self.spec.template)
            != claims::without_sizes(&previous.spec.template)
        {
            wrong.add("spec.template.volumeClaimTemplates", format!("{FIX}. Only their sizes can"));
        }
        // Kubernetes does not let podManagementPolicy change. Other ordinals would remove pods without
        // a drain.
        for field in ["podManagementPolicy", "ordinals"] {
            if self.spec.template[field] != previous.spec.template[field] {
                wrong.add(format!("spec.template.{field}"), FIX);
            }
        }
    }
}

/// Checks that a part of the spec has the shape of a `T`, and sets none of the fields that are `ours`
/// to fill.
fn check_part<T: DeserializeOwned + Serialize>(
    field: &str,
    part: &Value,
    ours: &[&str],
    found: &mut Findings,
) {
    let part = validation::with_text_quantities(part.clone());
    if let Err(error) = validation::typed::<T>(&part) {
        return found.errors.add(field, error);
    }
    if let Err(why) = validation::check_quantities(&part, "", false) {
        found.errors.add(field, why);
    }
    for name in ours.iter().filter(|name| !part[name].is_null()) {
        found.errors.add(format!("{field}.{name}"), "is set for each unit; remove it");
    }
    for unknown in validation::unknown_fields::<T>(&part) {
        found.warnings.add(field, format!("unknown field {unknown:?}; check its spelling, unless it is newer than Kubernetes 1.34"));
    }
}

fn check_metadata(spec: &StatefulGridSpec, wrong: &mut Violations) {
    if spec.service_metadata.is_some() && spec.service.is_none() {
        wrong.add(
            "spec.serviceMetadata",
            "needs spec.service; the other Service takes headlessServiceMetadata",
        );
    }
    for (field, added) in [
        ("statefulSetMetadata", &spec.stateful_set_metadata),
        ("serviceMetadata", &spec.service_metadata),
        ("headlessServiceMetadata", &spec.headless_service_metadata),
    ] {
        let Some(added) = added else { continue };
        for (part, all) in [("labels", &added.labels), ("annotations", &added.annotations)] {
            for (key, value) in all {
                let why = match key {
                    _ if !marks::is_label_key(key) => {
                        "is no valid key; write name or example.com/name"
                    }
                    _ if key.starts_with("workloadspread.io/") => {
                        "is the grid's to set; use another prefix"
                    }
                    _ if part == "labels" && !marks::is_label_value(value) => {
                        "has no label value; use up to 63 letters, digits, '-', '_' and '.'"
                    }
                    _ => continue,
                };
                wrong.add(format!("spec.{field}.{part}"), format!("{key:?} {why}"));
            }
        }
    }
}

fn check_claims(field: &str, overrides: &[UnitClaim], template: &Value, wrong: &mut Violations) {
    for (i, UnitClaim { name, storage_class_name, size }) in overrides.iter().enumerate() {
        let field = |part| format!("{field}[{i}].{part}");
        if !claims::names(template).any(|known| known == name) {
            wrong.add(
                field("name"),
                format!("{name:?} is none of the template's volumeClaimTemplates"),
            );
        } else if overrides[..i].iter().any(|earlier| earlier.name == *name) {
            wrong.add(field("name"), format!("{name:?} is listed twice"));
        }
        if storage_class_name
            .as_ref()
            .is_some_and(|class| !class.is_empty() && !marks::is_domain(class))
        {
            wrong.add(field("storageClassName"), "is not the name of a StorageClass");
        }
        if size
            .as_ref()
            .is_some_and(|size| quantity::of(&json!(size)).is_none_or(|bytes| bytes < 1.0))
        {
            wrong.add(field("size"), "must be a quantity, such as 20Gi");
        }
    }
}

fn check_units(
    units: &[Unit],
    workload: &Value,
    Findings { errors: wrong, warnings }: &mut Findings,
) {
    if units.len() > MAX_UNITS {
        return wrong.add("spec.units", format!("must list at most {MAX_UNITS} units"));
    }
    for (i, Unit { name, replicas, patch, volume_claim_templates }) in units.iter().enumerate() {
        let field = |part| format!("spec.units[{i}].{part}");
        if name.is_empty() || !marks::is_label_value(name) {
            let syntax = "up to 63 letters, digits, '-', '_' and '.'";
            wrong.add(field("name"), format!("{name:?} is not a label value; use {syntax}"));
        } else if units[..i].iter().any(|earlier| earlier.name == *name) {
            wrong
                .add(field("name"), format!("{name:?} is used twice; give each unit its own name"));
        }
        check_count(&field("replicas"), *replicas, wrong);
        check_claims(
            &field("volumeClaimTemplates"),
            volume_claim_templates,
            &workload["spec"],
            wrong,
        );
        match patch
            .as_ref()
            .map(|patch| validation::check_pod_patch(patch, Some(workload)).map(|()| patch))
        {
            Some(Ok(patch)) => validation::pod_patch_warnings(patch, Some(workload))
                .into_iter()
                .for_each(|why| warnings.add(field("patch"), why)),
            Some(Err(why)) => wrong.add(field("patch"), why),
            None => {}
        }
    }
}
