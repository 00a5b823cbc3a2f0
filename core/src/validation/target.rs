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
    status::SpreadReason,
};

/// Whether the spec can work with this target, and the target's size according to `replicasPathList`.
/// `path_of_kind` is the allow-list's path to the size of such a target.
pub fn check_target(
    layout: &Layout,
    manifest: Option<&Value>,
    path_of_kind: Option<&str>,
) -> (Verdict<SpreadReason>, Option<u64>) {
    let with_paths = if layout.replicas_paths.is_empty() { None } else { manifest };
    let declared =
        with_paths.map(|manifest| replicas_path::sum(manifest, &layout.replicas_paths)).transpose();
    let context = Context { workload: manifest, stored: &layout.subsets, ..Context::default() };
    let wrong = refusals::by_subset(&layout.subsets, |one| refusals::invalid_pods(one, context));
    let ready = match &declared {
        _ if !wrong.is_empty() => Verdict::no(SpreadReason::InvalidPatch, wrong.to_string()),
        _ if let Some(why) = manifest.and_then(check_selector) => {
            Verdict::no(SpreadReason::InvalidSelector, why)
        }
        Err(why) => Verdict::no(
            SpreadReason::InvalidReplicasPath,
            format!("spec.targetFilter.replicasPathList: {why}"),
        ),
        Ok(None)
            if let Some(Err(why)) = manifest
                .zip(path_of_kind)
                .map(|(manifest, path)| replicas_path::read(manifest, path)) =>
        {
            Verdict::no(
                SpreadReason::InvalidReplicasPath,
                format!("The allow-list's replicasPath: {why}"),
            )
        }
        Ok(_) => Verdict::yes(
            SpreadReason::Placing,
            advice::about_patches(&layout.subsets, context).to_string(),
        ),
    };
    (ready, declared.ok().flatten().map(|size| size.min(Workload::UNBOUNDED)))
}

/// Explains the problem if a workload's selector rules out the label that marks a pod as checked. The
/// admission policy holds every pod that lacks that label.
pub(crate) fn check_selector(workload: &Value) -> Option<String> {
    let mut labels = Labels::deserialize(&template_of(workload)?["metadata"]["labels"]).ok()?;
    let Workload { selector, .. } = Workload::deserialize(workload).ok()?;
    let selects_template = selector.matches(&labels);
    labels.entry(marks::CHECKED.into()).or_insert_with(|| "true".into());
    (selects_template && !selector.matches(&labels)).then(|| {
        let label = marks::CHECKED;
        format!("The selector {selector} rules out the label {label}, which every placed pod needs")
    })
}
