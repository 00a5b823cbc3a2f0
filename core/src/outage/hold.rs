//! What the second admission policy knows of a namespace's spreads.
//!
//! The first policy has the spreads themselves as parameters, and an API server that has just
//! started may fail to load it for half a minute. So their targets are also listed on an object of
//! a kind that it always has in memory: a Role without rules.
//!
//! The Role's owners are those spreads and the first policy's binding. The garbage collector
//! strikes out any that is deleted, which lets the pods go even while none of our processes runs.

use std::{collections::BTreeSet, fmt::Write, time::Duration};

use serde_json::{Value, json};

use crate::{api::marks, json::items, spread::Spread};

/// The API server allows 256 KiB of annotations. That is some 4,000 spreads.
const LONGEST: usize = 250 << 10;
/// With Kubernetes' default rate limit, the garbage collector reads 40 objects a second.
const PAUSE_PER_OWNER: Duration = Duration::from_millis(25);
const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

/// The Role for these spreads, of one namespace. `None` if none of them is in force.
pub fn role<'a>(binding: &Value, spreads: impl Iterator<Item = &'a Spread>) -> Option<Value> {
    let (name, uid) = (&binding["metadata"]["name"], &binding["metadata"]["uid"]);
    let (version, kind) = ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding");
    let mut owners = vec![json!({"apiVersion": version, "kind": kind, "name": name, "uid": uid})];
    let mut targets = String::from("\n");
    for spread in spreads {
        let Some(policy) = spread.in_force().filter(|_| targets.len() < LONGEST) else { continue };
        let (kind, name) = (&policy.target.kind, &spread.id.name);
        let _ = writeln!(targets, "{}/{}/{}={name}", kind.group(), kind.name(), policy.target.name);
        let (version, kind) = ("apps.kruise.io/v1alpha1", "WorkloadSpread");
        owners.push(json!({"apiVersion": version, "kind": kind, "name": name, "uid": spread.uid}));
    }
    (owners.len() > 1).then(|| {
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "Role",
            "metadata": {"name": name, "annotations": {marks::TARGETS: targets}, "ownerReferences": owners},
        })
    })
}

/// The UIDs of a Role's owners.
pub fn owners(role: &Value) -> impl Iterator<Item = &str> {
    items(&role["metadata"]["ownerReferences"]).filter_map(|owner| owner["uid"].as_str())
}

/// Whether the policy would make the same of both Roles, either of which may be missing.
pub fn is_same(one: Option<&Value>, other: Option<&Value>) -> bool {
    fn read(role: &Value) -> (&Value, BTreeSet<&str>) {
        (&role["metadata"]["annotations"][marks::TARGETS], owners(role).collect())
    }
    one.map(read) == other.map(read)
}

/// How long changes gather after a write of a Role with this many owners. Such a write can make the
/// garbage collector read every one of them.
pub fn pause(owners: usize) -> Duration {
    let owners = u32::try_from(owners).unwrap_or(u32::MAX);
    PAUSE_PER_OWNER.saturating_mul(owners).clamp(PAUSES.0, PAUSES.1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::spread;

    #[test]
    fn only_spreads_in_force_are_listed_and_own_the_role() {
        let binding = json!({"metadata": {"name": "hold", "uid": "b"}});
        let going = Spread { deleting: true, ..spread("-") };
        assert_eq!(role(&binding, [&going].into_iter()), None);

        let listed = role(&binding, [&going, &spread("-")].into_iter()).unwrap();
        assert_eq!(
            listed["metadata"]["annotations"][marks::TARGETS],
            "\napps/Deployment/web=web\n"
        );
        let mut struck_out = listed.clone();
        struck_out["metadata"]["ownerReferences"].as_array_mut().unwrap().remove(0);
        let same = [Some(&listed), Some(&struck_out), None].map(|it| is_same(Some(&listed), it));
        assert_eq!(same, [true, false, false]);
    }

    #[test]
    fn a_role_of_many_owners_is_written_seldom_but_not_late() {
        let millis = [0, 2, 100, 1000, usize::MAX].map(|owners| pause(owners).as_millis());
        assert_eq!(millis, [100, 100, 2500, 10_000, 10_000]);
    }
}
