//! What the policies in some files make of the workloads in those files, without a cluster.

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

use crate::fleet::Surroundings;

#[derive(Default)]
pub struct Preview {
    /// Those that it would make. If it covers no workload of the files, one for a workload that is not there.
    pub spreads: Vec<Spread>,
    /// The workloads that it would skip.
    pub warnings: Violations,
}

impl Preview {
    pub fn of(files: &Bundle, policy: &Manifest) -> Self {
        let (mut preview, name) = (Self::default(), policy.text("/metadata/name"));
        let fleet = |has_labels: bool| {
            let all = files.policies().map(|one| {
                let mut object = one.object.clone();
                // A namespace that the files do not describe is taken to be selected.
                object
                    .get_mut("spec")
                    .filter(|_| !has_labels)
                    .map(|spec| remove(spec, "namespaceSelector"));
                StoredPolicy::from(object)
            });
            Fleet::new(&Vec::from_iter(all))
        };
        let (fleets, nodes) = ([false, true].map(fleet), &Vec::from_iter(&files.nodes));
        let spread = |manifest: Value| Spread::deserialize(manifest).ok();
        for namespace in BTreeSet::from_iter(files.workloads.keys().map(|(_, id)| &id.namespace)) {
            let fleet = &fleets[usize::from(files.namespace_labels(namespace).is_some())];
            let surroundings = Surroundings::in_files(files, namespace, fleet);
            let rulings = surroundings.site(nodes).plan(fleet, &surroundings.workloads).rulings;
            for ruling in rulings.iter().filter(|ruling| ruling.policy.name == name) {
                let target = &ruling.workload.target;
                match &ruling.outcome {
                    Outcome::Covered => preview
                        .spreads
                        .extend(spread(ruling.policy.manifest(namespace, target, None))),
                    Outcome::Skipped(why, _) => {
                        let (kind, id) = (target.kind.name(), Id::new(namespace, &target.name));
                        preview
                            .warnings
                            .add("spec.workloads", format!("skips {kind} {id}: {}", why.message));
                    }
                    _ => {}
                }
            }
        }
        if let Some(policy) =
            fleets[0].all().find(|one| one.name == name).filter(|_| preview.spreads.is_empty())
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
