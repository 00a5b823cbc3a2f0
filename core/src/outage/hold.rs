//! What the second admission policy knows of a namespace's spreads.
//!
//! The first policy has the spreads themselves as parameters, and an API server that has just
//! started may fail to load it for half a minute. So their targets are also listed on an object of
//! a kind that it always has in memory: a Role without rules.
//!
//! The Role's owners are those spreads and the first policy's binding. The garbage collector
//! strikes out any that is deleted, which lets the pods go even while none of our processes runs.

use std::{collections::BTreeSet, fmt::Write, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::{api::marks, objects::Target, spread::Spread};

/// The API server allows 256 KiB of annotations. That is some 4,000 spreads.
const LONGEST: usize = 250 << 10;
/// With Kubernetes' default rate limit, the garbage collector reads 40 objects a second.
const PAUSE_PER_OWNER: Duration = Duration::from_millis(25);
pub const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

/// The Role for these spreads, of one namespace. `None` if none of them places pods.
pub fn role<'a>(
    binding: &ObjectMeta,
    spreads: impl Iterator<Item = &'a Spread>,
) -> Option<ObjectMeta> {
    let owner = |api_version: &str, kind: &str, name: &str, uid: &str| {
        let [api_version, kind, name, uid] = [api_version, kind, name, uid].map(String::from);
        OwnerReference { api_version, kind, name, uid, ..OwnerReference::default() }
    };
    let (version, kind) = ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding");
    let mut owners = vec![owner(version, kind, binding.name.as_ref()?, binding.uid.as_ref()?)];
    let mut targets = String::from("\n");
    for spread in spreads {
        if targets.len() < LONGEST
            && let Some(policy) = spread.in_force().filter(|policy| !policy.is_paused)
        {
            let (Target { kind, name: target }, name) = (&policy.target, &spread.id.name);
            let _ = writeln!(targets, "{}/{}/{target}={name}", kind.group(), kind.name());
            owners.push(owner("apps.kruise.io/v1alpha1", "WorkloadSpread", name, &spread.uid));
        }
    }
    (owners.len() > 1).then(|| ObjectMeta {
        name: binding.name.clone(),
        annotations: Some([(marks::TARGETS.into(), targets)].into()),
        owner_references: Some(owners),
        ..ObjectMeta::default()
    })
}

/// The UIDs of a Role's owners.
pub fn owners(role: &ObjectMeta) -> impl Iterator<Item = &str> {
    role.owner_references.iter().flatten().map(|owner| owner.uid.as_str())
}

/// Whether the policy would make the same of both Roles, either of which may be missing.
pub fn is_same(one: Option<&ObjectMeta>, other: Option<&ObjectMeta>) -> bool {
    fn read(role: &ObjectMeta) -> (Option<&String>, BTreeSet<&str>) {
        (role.annotations.as_ref().and_then(|all| all.get(marks::TARGETS)), owners(role).collect())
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
        let binding =
            ObjectMeta { name: Some("hold".into()), uid: Some("b".into()), ..Default::default() };
        let going = Spread { deleting: true, ..spread("-") };
        assert_eq!(role(&binding, [&going].into_iter()), None);

        let listed = role(&binding, [&going, &spread("-")].into_iter()).unwrap();
        assert_eq!(
            listed.annotations.as_ref().unwrap()[marks::TARGETS],
            "\napps/Deployment/web=web\n"
        );
        let mut struck_out = listed.clone();
        struck_out.owner_references.as_mut().unwrap().remove(0);
        let same = [Some(&listed), Some(&struck_out), None].map(|it| is_same(Some(&listed), it));
        assert_eq!(same, [true, false, false]);
    }

    #[test]
    fn a_role_of_many_owners_is_written_seldom_but_not_late() {
        let millis = [0, 2, 100, 1000, usize::MAX].map(|owners| pause(owners).as_millis());
        assert_eq!(millis, [100, 100, 2500, 10_000, 10_000]);
    }
}
