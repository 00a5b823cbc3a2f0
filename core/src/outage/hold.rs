//! What the second admission policy knows of a namespace's spreads.
//!
//! The first policy has the spreads themselves as parameters, and an API server that has just
//! started may fail to load it for half a minute. So their targets are also listed on an object of
//! a kind that it always has in memory: a Role without rules.
//!
//! The Role's owners are those spreads and the first policy's binding. The garbage collector
//! strikes out any that is deleted, which lets the pods go even while none of our processes runs.
//! A change of the owners is costly and may have to wait. So a paused spread stays an owner, and
//! only leaves the list, which can be written at once.

use std::{collections::BTreeSet, fmt::Write, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::{api::marks, objects::Target, spread::Spread};

/// The API server allows 256 KiB of annotations.
const LONGEST: usize = 250 << 10;
/// About as many spreads as that lists. It also bounds the size of a Role whose spreads are paused.
const MOST_OWNERS: usize = 4000;
/// With Kubernetes' default rate limit, the garbage collector reads 40 objects a second.
const PAUSE_PER_OWNER: Duration = Duration::from_millis(25);
pub const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

/// The Role for these spreads, of one namespace. `None` if none of them is in force.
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
    let (mut targets, mut fixed) = (String::from("\n"), String::from("\n"));
    for spread in spreads {
        let has_room = targets.len() + fixed.len() < LONGEST && owners.len() <= MOST_OWNERS;
        let Some(layout) = spread.in_force().filter(|_| has_room) else { continue };
        let (Target { kind, name: target }, name) = (&layout.target, &spread.id.name);
        owners.push(owner("apps.kruise.io/v1alpha1", "WorkloadSpread", name, &spread.uid));
        if !layout.is_paused {
            let _ = writeln!(targets, "{}/{}/{target}={name}", kind.group(), kind.name());
        }
        if layout.is_fixed {
            let _ = writeln!(fixed, "{name}");
        }
    }
    (owners.len() > 1).then(|| ObjectMeta {
        name: binding.name.clone(),
        annotations: Some([(marks::TARGETS.into(), targets), (marks::FIXED.into(), fixed)].into()),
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
    let lists = |role: Option<&ObjectMeta>| {
        [marks::TARGETS, marks::FIXED].map(|key| role?.annotations.as_ref()?.get(key).cloned())
    };
    lists(one) == lists(other) && has_same_owners(one, other)
}

pub fn has_same_owners(one: Option<&ObjectMeta>, other: Option<&ObjectMeta>) -> bool {
    one.map(owners).map(BTreeSet::from_iter) == other.map(owners).map(BTreeSet::from_iter)
}

/// What to write in place of `wanted` while the owners may not change: its lists, but only for the
/// spreads that own `found`. A new spread would not count before it is an owner.
pub fn interim(found: &ObjectMeta, wanted: &ObjectMeta) -> ObjectMeta {
    let names = BTreeSet::from_iter(found.owner_references.iter().flatten().map(|one| &*one.name));
    let mut annotations = wanted.annotations.clone();
    for list in annotations.iter_mut().flat_map(|all| all.values_mut()) {
        let is_owner =
            |line: &&str| line.rsplit('=').next().is_some_and(|name| names.contains(name));
        *list = list.lines().filter(is_owner).fold("\n".into(), |list, line| list + line + "\n");
    }
    ObjectMeta { annotations, owner_references: found.owner_references.clone(), ..wanted.clone() }
}

/// How long further changes of its owners gather after a Role was given this many. Each change can
/// make the garbage collector read every one of them.
pub fn pause(owners: usize) -> Duration {
    let owners = u32::try_from(owners).unwrap_or(u32::MAX);
    PAUSE_PER_OWNER.saturating_mul(owners).clamp(PAUSES.0, PAUSES.1)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::testing::spread;

    fn binding() -> ObjectMeta {
        ObjectMeta { name: Some("hold".into()), uid: Some("b".into()), ..Default::default() }
    }

    #[test]
    fn only_spreads_in_force_are_listed_and_own_the_role() {
        let binding = binding();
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
    fn a_pause_changes_no_owner_and_need_not_wait_for_a_new_spread() {
        let (mut web, mut new) = (spread("-"), spread("-"));
        (new.id.name, new.uid) = ("new".into(), "new".into());
        Arc::get_mut(web.layout.as_mut().unwrap()).unwrap().is_fixed = true;
        let of = |spreads: &[&Spread]| role(&binding(), spreads.iter().copied()).unwrap();
        let found = of(&[&web]);
        assert_eq!(found.annotations.as_ref().unwrap()[marks::FIXED], "\nweb\n");
        assert_eq!(interim(&found, &of(&[&web, &new])), found);

        Arc::get_mut(web.layout.as_mut().unwrap()).unwrap().is_paused = true;
        let paused = interim(&found, &of(&[&web, &new]));
        assert_eq!(paused.annotations.as_ref().unwrap()[marks::TARGETS], "\n");
        assert!(paused == of(&[&web]) && has_same_owners(Some(&found), Some(&paused)));
    }

    #[test]
    fn a_role_of_many_owners_is_written_seldom_but_not_late() {
        let millis = [0, 2, 100, 1000, usize::MAX].map(|owners| pause(owners).as_millis());
        assert_eq!(millis, [100, 100, 2500, 10_000, 10_000]);
    }
}
