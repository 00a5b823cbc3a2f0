//! Whether a spec can work with its target.

use serde_json::Value;

use super::{check_patches, patch_warnings};
use crate::{
    condition::Verdict,
    objects::Workload,
    spread::{Policy, replicas_path},
};

/// Whether the spec can work with this target, and the size that its paths add up to.
pub fn check_target(
    policy: &Policy,
    manifest: Option<&Value>,
    path_of_kind: Option<&str>,
) -> (Verdict, Option<u64>) {
    let with_paths = if policy.replicas_paths.is_empty() { None } else { manifest };
    let declared =
        with_paths.map(|manifest| replicas_path::sum(manifest, &policy.replicas_paths)).transpose();
    let wrong = check_patches(&policy.subsets, manifest);
    let ready = match &declared {
        _ if !wrong.is_empty() => Verdict::no("InvalidPatch", wrong.to_string()),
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
        Ok(_) => Verdict::yes("Placing", patch_warnings(&policy.subsets, manifest).to_string()),
    };
    (ready, declared.ok().flatten().map(|size| size.min(Workload::UNBOUNDED)))
}
