//! The Roles from which the second admission policy reads a namespace's targets.
//!
//! The first admission policy has the spreads themselves as parameters, and an API server that has
//! just started may fail to load it for half a minute. So the targets are also listed on objects
//! of a kind that the API server always has in memory: Roles without rules.
//!
//! A Role's owners are the spreads that it lists and the first admission policy's binding. When an
//! owner is deleted, the garbage collector removes it from the Role. Its pods are then no longer held,
//! even while none of our processes runs.
//!
//! To remove one owner, the garbage collector reads them all, at 40 a second by default. So a Role lists
//! only a few spreads, and a namespace with more has several Roles.

use std::{collections::BTreeMap, fmt::Write, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::{api::marks, objects::Target, spread::Spread};

pub const SPREADS_PER_ROLE: usize = 32;
/// The chart allows the controller to write Roles of this many names.
const MOST_ROLES: usize = 128;

/// What was found in one namespace.
pub struct Observed<'a> {
    /// The first admission policy's binding. Without it no Role is wanted.
    pub binding: Option<&'a ObjectMeta>,
    /// The `apiVersion` under which the garbage collector watches spreads. It takes an owner of any other
    /// version for a doubtful one, and then reads all owners at each change of the Role.
    pub api_version: &'a str,
    pub spreads: &'a [Arc<Spread>],
    pub roles: &'a [&'a ObjectMeta],
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Apply(Box<ObjectMeta>),
    /// Deletes the Role of this name.
    Delete(String),
}

/// Decides what to do with one namespace's Roles.
pub fn step(&Observed { binding, api_version, spreads, roles }: &Observed<'_>) -> Vec<Change> {
    let mut found: BTreeMap<_, _> =
        roles.iter().filter_map(|role| Some((role.name.as_deref()?, *role))).collect();
    let mut changes = Vec::new();
    if let Some(binding) = binding {
        for (name, members) in assign(binding, spreads, &found) {
            let wanted = listing(binding, &name, api_version, &members);
            if found.remove(&*name).is_none_or(|role| !is_same(role, &wanted)) {
                changes.push(Change::Apply(Box::new(wanted)));
            }
        }
    }
    changes.extend(found.into_keys().map(|name| Change::Delete(name.into())));
    changes
}

/// The spreads of each Role, by the Role's name. A spread stays with the Role that it owns, so that
/// its pods are held without a break. Any other spread goes to the first Role with room.
fn assign<'a>(
    binding: &ObjectMeta,
    spreads: &'a [Arc<Spread>],
    found: &BTreeMap<&str, &ObjectMeta>,
) -> Vec<(String, Vec<&'a Spread>)> {
    let in_force = spreads.iter().filter(|spread| spread.in_force().is_some());
    let mut unlisted: BTreeMap<_, _> = in_force.map(|one| (one.uid.as_str(), &**one)).collect();
    let first = binding.name.as_deref().unwrap_or_default();
    let name = |number| if number == 1 { first.to_owned() } else { format!("{first}-{number}") };
    let with_present_members = |name: String| {
        let owners = found.get(&*name).into_iter().flat_map(|role| owners(role).into_keys());
        let members = owners.filter_map(|uid| unlisted.remove(uid)).take(SPREADS_PER_ROLE);
        let members = Vec::from_iter(members);
        (name, members)
    };
    let mut roles = Vec::from_iter((1..=MOST_ROLES).map(name).map(with_present_members));
    let mut unlisted = unlisted.into_values();
    for (_, members) in &mut roles {
        members.extend(unlisted.by_ref().take(SPREADS_PER_ROLE - members.len()));
        members.sort_by_key(|spread| &spread.id.name);
    }
    roles.retain(|(_, members)| !members.is_empty());
    roles
}

/// The Role that lists these spreads. A paused spread owns it, but has no line among the targets.
fn listing(binding: &ObjectMeta, name: &str, api_version: &str, spreads: &[&Spread]) -> ObjectMeta {
    let owner = |api_version: &str, kind: &str, name: &str, uid: &str| {
        let [api_version, kind, name, uid] = [api_version, kind, name, uid].map(String::from);
        OwnerReference { api_version, kind, name, uid, ..OwnerReference::default() }
    };
    let [binding, uid] =
        [&binding.name, &binding.uid].map(|one| one.as_deref().unwrap_or_default());
    let (version, kind) = ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding");
    let mut owners = vec![owner(version, kind, binding, uid)];
    let (mut targets, mut fixed) = (String::from("\n"), String::from("\n"));
    for spread in spreads {
        let Some(layout) = spread.in_force() else { continue };
        let (Target { kind, name: target }, name) = (&layout.target, &spread.id.name);
        owners.push(owner(api_version, "WorkloadSpread", name, &spread.uid));
        if !layout.is_paused {
            let _ = writeln!(targets, "{}/{}/{target}={name}", kind.group(), kind.name());
        }
        if layout.is_fixed {
            let _ = writeln!(fixed, "{name}");
        }
    }
    ObjectMeta {
        name: Some(name.into()),
        labels: Some([(marks::HOLD.into(), binding.into())].into()),
        annotations: Some([(marks::TARGETS.into(), targets), (marks::FIXED.into(), fixed)].into()),
        owner_references: Some(owners),
        ..ObjectMeta::default()
    }
}

/// The `apiVersion` of each of a Role's owners, by its UID.
fn owners(role: &ObjectMeta) -> BTreeMap<&str, &str> {
    role.owner_references.iter().flatten().map(|one| (&*one.uid, &*one.api_version)).collect()
}

/// Whether the admission policy would read the same from both Roles.
fn is_same(one: &ObjectMeta, other: &ObjectMeta) -> bool {
    let lists = |role: &ObjectMeta| {
        [marks::TARGETS, marks::FIXED].map(|key| role.annotations.as_ref()?.get(key).cloned())
    };
    lists(one) == lists(other) && owners(one) == owners(other)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::spread;

    fn named(name: impl ToString) -> Spread {
        let mut spread = spread("-");
        (spread.id.name, spread.uid) = (name.to_string(), name.to_string());
        spread
    }

    /// Carries out a step on `roles`, and returns the names of those that it changed.
    fn keep(roles: &mut BTreeMap<String, ObjectMeta>, spreads: &[Spread]) -> Vec<String> {
        let binding =
            ObjectMeta { name: Some("hold".into()), uid: Some("b".into()), ..Default::default() };
        let spreads = &Vec::from_iter(spreads.iter().cloned().map(Arc::new));
        let found = &Vec::from_iter(roles.values());
        let changes =
            step(&Observed { binding: Some(&binding), api_version: "v9", spreads, roles: found });
        let carry_out = |change| match change {
            Change::Apply(role) => {
                roles.insert(role.name.clone().unwrap(), *role.clone());
                role.name.unwrap()
            }
            Change::Delete(name) => roles.remove_entry(&name).unwrap().0,
        };
        changes.into_iter().map(carry_out).collect()
    }

    fn list<'a>(role: &'a ObjectMeta, key: &str) -> &'a str {
        &role.annotations.as_ref().unwrap()[key]
    }

    #[test]
    fn only_spreads_in_force_own_the_role_and_a_paused_one_is_no_target() {
        let mut spreads = [Spread { deleting: true, ..named("going") }, named("web")];
        let roles = &mut BTreeMap::new();
        assert!(keep(roles, &spreads[..1]).is_empty());
        assert_eq!(keep(roles, &spreads), ["hold"]);
        assert_eq!(list(&roles["hold"], marks::TARGETS), "\napps/Deployment/web=web\n");
        assert!(keep(roles, &spreads).is_empty());

        let layout = Arc::get_mut(spreads[1].layout.as_mut().unwrap()).unwrap();
        (layout.is_paused, layout.is_fixed) = (true, true);
        assert_eq!(keep(roles, &spreads), ["hold"]);
        let lists = [marks::TARGETS, marks::FIXED].map(|key| list(&roles["hold"], key));
        assert_eq!((lists, owners(&roles["hold"])["web"]), (["\n", "\nweb\n"], "v9"));

        let unbound =
            Observed { binding: None, api_version: "v9", spreads: &[], roles: &[&roles["hold"]] };
        assert_eq!(step(&unbound), [Change::Delete("hold".into())]);
        assert_eq!(keep(roles, &spreads[..1]), ["hold"]);
        assert!(roles.is_empty());
    }

    #[test]
    fn a_spread_that_comes_or_goes_changes_one_role_of_few_owners() {
        let (roles, mut spreads) = (&mut BTreeMap::new(), Vec::from_iter((100..170).map(named)));
        assert_eq!(keep(roles, &spreads), ["hold", "hold-2", "hold-3"]);
        assert_eq!(Vec::from_iter(roles.values().map(|role| owners(role).len())), [33, 33, 7]);
        spreads.remove(40);
        assert_eq!(keep(roles, &spreads), ["hold-2"]);
        spreads.push(named(0));
        assert_eq!(keep(roles, &spreads), ["hold-2"]);
        assert!(keep(roles, &spreads).is_empty());
    }
}
