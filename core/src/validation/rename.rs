//! Telling a rename from a second object for the same workload.
//!
//! Helm and the GitOps tools create the object with the new name before they delete the old one. So a
//! second object is accepted if the same release or application has sent both. It stands by until the
//! first has gone.

use serde_json::Value;

/// Whether the same Helm release, Argo CD application, Flux Kustomization or apply set has sent both.
pub fn is_rename(old: &Value, new: &Value) -> bool {
    senders(old).into_iter().zip(senders(new)).any(|(old, new)| old.is_some() && old == new)
}

/// The warning for an object that is accepted as the successor of `old`.
pub fn rename_warning(kind: &str, old: &str) -> String {
    format!("{kind} {old:?} is for the same workload; only one of the two acts until it is deleted")
}

fn senders(manifest: &Value) -> [Option<&str>; 5] {
    let label = |key: &str| manifest["metadata"]["labels"][key].as_str();
    let annotation = |key: &str| manifest["metadata"]["annotations"][key].as_str();
    [
        annotation("meta.helm.sh/release-name"),
        annotation("argocd.argoproj.io/tracking-id").and_then(|id| id.split(':').next()),
        // Argo CD before version 3 tracks by one of these labels.
        label("argocd.argoproj.io/instance").or(label("app.kubernetes.io/instance")),
        label("kustomize.toolkit.fluxcd.io/name"),
        label("applyset.kubernetes.io/part-of"),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_sender_of_an_object_can_rename_it() {
        let tracked =
            |id| json!({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": id}}});
        let old = tracked("shop:apps.kruise.io/WorkloadSpread:shop/old");
        assert!(is_rename(&old, &tracked("shop:apps.kruise.io/WorkloadSpread:shop/new")));
        assert!(!is_rename(&old, &tracked("other:apps.kruise.io/WorkloadSpread:shop/new")));
        assert!(!is_rename(&old, &json!({})) && !is_rename(&json!({}), &json!({})));
    }
}
