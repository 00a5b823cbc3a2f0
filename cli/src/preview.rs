//! Predicts, without a cluster, what the policies in some files would do to the workloads in those
//! files.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    fleet::{Fleet, Outcome, StoredPolicy},
    json::remove,
    objects::{Id, Kind, Target},
    spread::{Spread, Violations},
};
use spread_shared::manifests::{Bundle, Manifest};

use crate::fleet::SiteData;

#[derive(Default)]
pub struct Preview {
    /// The spreads that the policy would generate. If it covers no workload in the files, this has
    /// one spread for a placeholder workload.
    pub spreads: Vec<Spread>,
    /// A warning for each workload that the policy would skip, and for each notice.
    pub warnings: Violations,
}

impl Preview {
    pub fn of(files: &Bundle, policy: &Manifest) -> Self {
        let (mut preview, name) = (Self::default(), policy.text("/metadata/name"));
        let fleet = |has_labels: bool| {
            let all = files.policies().map(|one| {
                let mut object = one.object.clone();
                // A namespace that the files do not describe is taken to be selected.
                if !has_labels && let Some(spec) = object.get_mut("spec") {
                    remove(spec, "namespaceSelector");
                }
                StoredPolicy::from(object)
            });
            Fleet::new(&Vec::from_iter(all))
        };
        let (as_written, in_any_namespace) = (fleet(true), fleet(false));
        let nodes = &Vec::from_iter(&files.nodes);
        let spread = |manifest: Value| Spread::deserialize(manifest).ok();
        for namespace in BTreeSet::from_iter(files.workloads.keys().map(|(_, id)| &id.namespace)) {
            let has_labels = files.namespace_labels(namespace).is_some();
            let fleet = if has_labels { &as_written } else { &in_any_namespace };
            let surroundings = SiteData::in_files(files, namespace, fleet);
            let site = surroundings.site(nodes);
            let rulings = site.plan(fleet, &surroundings.workloads).rulings;
            if let Some(notice) =
                fleet.all().find(|one| one.name == name).and_then(|one| site.notice(one))
            {
                preview.warnings.add(
                    "spec.namespaceSelector",
                    format!("Namespace {namespace}: {}", notice.message),
                );
            }
            for ruling in rulings.iter().filter(|ruling| ruling.policy.name == name) {
                let target = &ruling.workload.target;
                let (kind, id) = (target.kind.name(), Id::new(namespace, &target.name));
                for notice in &ruling.notices {
                    preview
                        .warnings
                        .add("spec.workloads", format!("{kind} {id}: {}", notice.message));
                }
                match &ruling.outcome {
                    Outcome::Covered => preview
                        .spreads
                        .extend(spread(ruling.policy.manifest(namespace, target, None))),
                    Outcome::Skipped(why, _) => {
                        preview
                            .warnings
                            .add("spec.workloads", format!("skips {kind} {id}: {}", why.message));
                    }
                    _ => {}
                }
            }
        }
        if preview.spreads.is_empty()
            && let Some(policy) = in_any_namespace.all().find(|one| one.name == name)
        {
            let any = Target {
                kind: policy.kinds.first().cloned().unwrap_or(Kind::Deployment),
                name: "(any)".into(),
            };
            preview.spreads.extend(spread(
                json!({"metadata": {"name": name}, "spec": policy.spec.spec_for(&any)}),
            ));
        }
        preview
    }
}
