//! The Role from which the second admission policy reads a namespace's targets.
//!
//! The first admission policy has the spreads themselves as parameters, and an API server that has
//! just started may fail to load it for half a minute. So the targets are also listed on an object
//! of a kind that the API server always has in memory: a Role without rules.
//!
//! The Role's owners are the listed spreads and the first admission policy's binding. When an owner
//! is deleted, the garbage collector removes it from the Role. Its pods are then no longer held, even
//! while none of our processes runs.
//!
//! A change of the owners is costly, and may have to wait. So a spread that is paused stays an owner
//! and only leaves the list of targets, which can be written at once.

use std::{
    collections::BTreeSet,
    fmt::Write,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::{api::marks, clock::Clock, objects::Target, spread::Spread};

/// The API server allows 256 KiB of annotations.
const LONGEST_LISTS: usize = 250 << 10;
/// About as many spreads as fit in the lists. Paused spreads are owners without being listed, so
/// the Role's size needs this bound too.
const MOST_OWNERS: usize = 4000;
/// With Kubernetes' default rate limit, the garbage collector reads 40 objects a second.
const PAUSE_PER_OWNER: Duration = Duration::from_millis(25);
/// The least time between two rounds of writes.
pub const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// What was found in one namespace.
pub struct Observed<'a> {
    /// The first admission policy's binding. Without it no Role is wanted.
    pub binding: Option<&'a ObjectMeta>,
    pub spreads: &'a [Arc<Spread>],
    pub role: Option<&'a ObjectMeta>,
    /// The owners of no Role may change before this time.
    pub owners_fixed_until: Option<Instant>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub change: Option<Change>,
    /// If the plan changes the Role's owners, the time before which no Role's may change again.
    pub owners_fixed_until: Option<Instant>,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Apply(Box<ObjectMeta>),
    Delete,
}

/// Decides what to do with one namespace's Role.
pub fn step(observed: &Observed<'_>, clock: &impl Clock) -> Plan {
    let (found, mut plan) = (observed.role, Plan::default());
    let spreads = observed.spreads.iter().map(|spread| &**spread);
    let Some(mut wanted) = observed.binding.and_then(|binding| listing(binding, spreads)) else {
        plan.change = found.map(|_| Change::Delete);
        return plan;
    };
    if found.is_none_or(|found| owners(found) != owners(&wanted)) {
        if observed.owners_fixed_until.is_none_or(|at| clock.has_reached(at)) {
            plan.owners_fixed_until = Some(clock.instant() + pause(owners(&wanted).len()));
        } else if let Some(found) = found {
            wanted = with_owners_of(found, wanted);
        } else {
            return plan;
        }
    }
    if found.is_none_or(|found| !is_same(found, &wanted)) {
        plan.change = Some(Change::Apply(Box::new(wanted)));
    }
    plan
}

/// The Role that lists these spreads of one namespace. `None` if none of them is in force.
fn listing<'a>(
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
        let has_room = targets.len() + fixed.len() < LONGEST_LISTS && owners.len() <= MOST_OWNERS;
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
fn owners(role: &ObjectMeta) -> BTreeSet<&str> {
    role.owner_references.iter().flatten().map(|owner| owner.uid.as_str()).collect()
}

/// Whether the admission policy would read the same from both Roles.
fn is_same(one: &ObjectMeta, other: &ObjectMeta) -> bool {
    let lists = |role: &ObjectMeta| {
        [marks::TARGETS, marks::FIXED].map(|key| role.annotations.as_ref()?.get(key).cloned())
    };
    lists(one) == lists(other) && owners(one) == owners(other)
}

/// What to write while the owners may not change: the wanted lists, with only the spreads that own
/// the Role already. The admission policy would ignore the line of a spread that is not an owner.
fn with_owners_of(found: &ObjectMeta, mut wanted: ObjectMeta) -> ObjectMeta {
    let names = BTreeSet::from_iter(found.owner_references.iter().flatten().map(|one| &*one.name));
    let is_owner = |line: &&str| line.rsplit('=').next().is_some_and(|name| names.contains(name));
    for list in wanted.annotations.iter_mut().flat_map(|all| all.values_mut()) {
        *list = list.lines().filter(is_owner).fold("\n".into(), |list, line| list + line + "\n");
    }
    ObjectMeta { owner_references: found.owner_references.clone(), ..wanted }
}

/// How long further changes of owners wait after a Role was given this many owners. Each change can
/// make the garbage collector read every owner.
fn pause(owners: usize) -> Duration {
    let owners = u32::try_from(owners).unwrap_or(u32::MAX);
    PAUSE_PER_OWNER.saturating_mul(owners).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeClock, spread};

    fn plan(spreads: &[&Spread], role: Option<&ObjectMeta>, owners_are_fixed: bool) -> Plan {
        let binding =
            ObjectMeta { name: Some("hold".into()), uid: Some("b".into()), ..Default::default() };
        let spreads = Vec::from_iter(spreads.iter().map(|&spread| Arc::new(spread.clone())));
        let clock = FakeClock::new();
        let owners_fixed_until = owners_are_fixed.then(|| clock.instant() + LONGEST_PAUSE);
        let binding = Some(&binding);
        step(&Observed { binding, spreads: &spreads, role, owners_fixed_until }, &clock)
    }

    fn applied(plan: Plan) -> ObjectMeta {
        let Some(Change::Apply(role)) = plan.change else { panic!("{plan:?}") };
        *role
    }

    fn list<'a>(role: &'a ObjectMeta, key: &str) -> &'a str {
        &role.annotations.as_ref().unwrap()[key]
    }

    #[test]
    fn only_spreads_in_force_are_listed_and_own_the_role() {
        let (web, going) = (spread("-"), Spread { deleting: true, ..spread("-") });
        assert_eq!(plan(&[&going], None, false), Plan::default());

        let first = plan(&[&going, &web], None, false);
        assert!(first.owners_fixed_until.is_some());
        let mut role = applied(first);
        assert_eq!(list(&role, marks::TARGETS), "\napps/Deployment/web=web\n");
        assert_eq!(plan(&[&web], Some(&role), false), Plan::default());
        assert_eq!(plan(&[&going], Some(&role), true).change, Some(Change::Delete));

        role.owner_references.as_mut().unwrap().remove(0);
        assert_eq!(owners(&applied(plan(&[&web], Some(&role), false))).len(), 2);
    }

    #[test]
    fn a_new_spread_waits_until_the_owners_may_change_and_a_pause_does_not() {
        let (mut web, mut new) = (spread("-"), spread("-"));
        (new.id.name, new.uid) = ("new".into(), "new".into());
        Arc::get_mut(web.layout.as_mut().unwrap()).unwrap().is_fixed = true;
        assert_eq!(plan(&[&web], None, true), Plan::default());
        let found = applied(plan(&[&web], None, false));
        assert_eq!(list(&found, marks::FIXED), "\nweb\n");
        assert_eq!(plan(&[&web, &new], Some(&found), true), Plan::default());

        Arc::get_mut(web.layout.as_mut().unwrap()).unwrap().is_paused = true;
        let paused = applied(plan(&[&web, &new], Some(&found), true));
        assert_eq!(list(&paused, marks::TARGETS), "\n");
        assert_eq!(owners(&paused), owners(&found));
    }

    #[test]
    fn a_role_of_many_owners_is_written_seldom_but_not_late() {
        let millis = [0, 2, 100, 1000, usize::MAX].map(|owners| pause(owners).as_millis());
        assert_eq!(millis, [100, 100, 2500, 10_000, 10_000]);
    }
}
