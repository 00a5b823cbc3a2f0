//! The manifest of a spread that a policy keeps.

use serde::Deserialize;
use serde_json::{Value, json};

use super::FleetPolicy;
use crate::{
    api::{GROUP, marks},
    json::{self, items, object_at},
    objects::Target,
    spread::{Grant, Origin, Spread, Switches, generated_name, names_a_policy, short_name},
    validation::LAST_APPLIED,
};

const KIND: &str = "SpreadPolicy";

impl FleetPolicy {
    /// The spread for a workload. If the workload has an `existing` spread, the result keeps
    /// whatever
    /// others have added to its metadata, and any pause or closure that was set by hand.
    pub fn manifest(&self, namespace: &str, target: &Target, existing: Option<Value>) -> Value {
        let known = existing.as_ref().and_then(|existing| Spread::deserialize(existing).ok());
        let by_hand =
            known.as_ref().and_then(Spread::origin).map(Origin::set_by_hand).unwrap_or_default();
        let switches = self.origin.switches.without(&by_hand);
        let mut spec = self.spec.spec_for(target);
        self.origin.switches.with(&by_hand).set(&mut spec);

        let metadata = json!({"namespace": namespace, "name": generated_name(target)});
        let new = || json!({"apiVersion": "apps.kruise.io/v1alpha1", "kind": "WorkloadSpread", "metadata": metadata});
        self.claim(existing.unwrap_or_else(new), json!(spec), switches)
    }

    /// Gives an object this spec, and marks it as this policy's. `switches` are the pause and the
    /// closures that are on only because of the policy.
    pub(super) fn claim(&self, manifest: Value, spec: Value, switches: Switches) -> Value {
        let (mut manifest, grant) = (
            disown(manifest),
            Grant { policy: self.name.clone(), uid: self.uid.clone(), switches },
        );
        object_at(&mut manifest, &[]).insert("spec".into(), spec);
        object_at(&mut manifest, &["metadata", "labels"])
            .insert(marks::POLICY.into(), json!(short_name(&self.name)));
        let grant = json!(json!(grant).to_string());
        object_at(&mut manifest, &["metadata", "annotations"])
            .insert(marks::GENERATED.into(), grant);
        // With this owner, the garbage collector removes a deleted policy's spreads even while no
        // controller runs.
        let owner = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": KIND, "name": self.name, "uid": self.uid});
        let owners =
            items(&manifest["metadata"]["ownerReferences"]).cloned().chain([owner]).collect();
        object_at(&mut manifest, &["metadata"]).insert("ownerReferences".into(), owners);
        manifest
    }

    /// Whether [`manifest`](Self::manifest) would change nothing in a spread.
    pub(crate) fn is_kept_by(&self, spread: &Spread) -> bool {
        spread.origin().is_some_and(|origin| origin.spec_hash == self.origin.spec_hash)
            && self.has_marked(spread)
    }

    /// Whether a spread names this policy, and has the policy's pause and closures.
    pub(super) fn has_marked(&self, spread: &Spread) -> bool {
        spread.origin().is_some_and(|origin| {
            let (Grant { policy, uid, switches }, by_hand) = (&origin.grant, origin.set_by_hand());
            (policy, uid) == (&self.name, &self.uid)
                && *switches == self.origin.switches.without(&by_hand)
                && origin.switches == self.origin.switches.with(&by_hand)
        })
    }
}

/// Disowns a generated spread or Rebalancer: takes the policy's marks off it, so that it is its
/// team's own.
pub fn disown(mut manifest: Value) -> Value {
    let opts_out = manifest["metadata"]["labels"][marks::POLICY] == marks::NO_POLICY;
    if !opts_out {
        object_at(&mut manifest, &["metadata", "labels"]).remove(marks::POLICY);
    }
    object_at(&mut manifest, &["metadata", "annotations"]).remove(marks::GENERATED);
    json::retain(&mut manifest["metadata"], "ownerReferences", |owner| owner["kind"] != KIND);
    manifest
}

/// What a policy last gave a spread or a Rebalancer, if the object's label names a policy.
pub fn grant_of(manifest: &Value) -> Option<Grant> {
    let metadata = &manifest["metadata"];
    let noted = metadata["annotations"][marks::GENERATED].as_str();
    let grant = noted.and_then(|text| serde_json::from_str(text).ok());
    names_a_policy(metadata["labels"][marks::POLICY].as_str()?, grant.as_ref())
        .then(|| grant.unwrap_or_default())
}

/// Whether a policy owns the object, so that it is deleted with that policy.
pub fn is_dependent(manifest: &Value) -> bool {
    items(&manifest["metadata"]["ownerReferences"]).any(|owner| owner["kind"] == KIND)
}

/// Whether a team has made a generated spread or Rebalancer its own, and the policy has yet to
/// disown it.
pub fn is_taken_over(manifest: &Value) -> bool {
    match grant_of(manifest) {
        Some(_) => is_applied_over(manifest),
        None => is_dependent(manifest),
    }
}

/// Whether someone has applied their own object under the name of a generated object. An apply
/// leaves our label on the object, although their file does not have that label.
fn is_applied_over(manifest: &Value) -> bool {
    let metadata = &manifest["metadata"];
    let last_applied = metadata["annotations"][LAST_APPLIED].as_str();
    let is_own_apply = |manager: &Value| {
        let fields = &manager["fieldsV1"];
        manager["operation"] == "Apply"
            && ["f:subsets", "f:workloadSpread"]
                .iter()
                .any(|field| fields["f:spec"].get(field).is_some())
            && fields["f:metadata"]["f:labels"].get(format!("f:{}", marks::POLICY)).is_none()
    };
    last_applied.is_some_and(|file| !file.contains(marks::POLICY))
        || items(&metadata["managedFields"]).any(is_own_apply)
}
