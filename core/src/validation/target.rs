//! Whether a spec can work with its target.

use kube_core::SelectorExt;
use serde::Deserialize;
use serde_json::Value;

use super::{Context, advice, refusals, template_of};
use crate::{
    api::marks,
    condition::Verdict,
    objects::{Labels, Workload},
    spread::{Layout, replicas_path},
};

/// Whether the spec can work with this target, and the size that its paths add up to.
pub fn check_target(
    layout: &Layout,
    manifest: Option<&Value>,
    path_of_kind: Option<&str>,
) -> (Verdict, Option<u64>) {
    let with_paths = if layout.replicas_paths.is_empty() { None } else { manifest };
    let declared =
        with_paths.map(|manifest| replicas_path::sum(manifest, &layout.replicas_paths)).transpose();
    let context = Context { workload: manifest, stored: &layout.subsets, ..Context::default() };
    let wrong = refusals::by_subset(&layout.subsets, |one| refusals::invalid_pods(one, context));
    let ready = match &declared {
        _ if !wrong.is_empty() => Verdict::no("InvalidPatch", wrong.to_string()),
        _ if let Some(why) = manifest.and_then(check_selector) => why,
        Err(why) => {
            Verdict::no("InvalidReplicasPath", format!("spec.targetFilter.replicasPathList: {why}"))
        }
        Ok(None)
            if let Some(Err(why)) = manifest
                .zip(path_of_kind)
                .map(|(manifest, path)| replicas_path::read(manifest, path)) =>
        {
            Verdict::no("InvalidReplicasPath", format!("The allow-list's replicasPath: {why}"))
        }
        Ok(_) => {
            Verdict::yes("Placing", advice::about_patches(&layout.subsets, context).to_string())
        }
    };
    (ready, declared.ok().flatten().map(|size| size.min(Workload::UNBOUNDED)))
}

/// Why a workload's selector cannot bear the label without which the admission policy holds a pod.
pub fn check_selector(workload: &Value) -> Option<Verdict> {
    let mut labels = Labels::deserialize(&template_of(workload)?["metadata"]["labels"]).ok()?;
    let Workload { selector, .. } = Workload::deserialize(workload).ok()?;
    let selects_template = selector.matches(&labels);
    labels.entry(marks::CHECKED.into()).or_insert_with(|| "true".into());
    (selects_template && !selector.matches(&labels)).then(|| {
        let label = marks::CHECKED;
        let why = format!(
            "The selector {selector} rules out the label {label}, which every placed pod needs"
        );
        Verdict::no("InvalidSelector", why)
    })
}
