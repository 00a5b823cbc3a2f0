//! What the namespace holds for a grid, and which of it a reconcile needs to read.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Blueprint, Child, ChildKind, StatefulGrid, StatefulGridSpec, StatefulGridStatus};
use crate::{
    api::marks,
    condition::name_list,
    drain::{DrainCause, UsedHooks},
    objects::Endpoint,
};

/// How many of one unit's new members are checked for a claim from before.
const MAX_RETURNING: usize = 1000;

/// What the namespace holds for a grid, read afresh for each reconcile.
#[derive(Default)]
pub struct Inventory {
    /// The StatefulSets and Services that the grid owns, by unit.
    pub objects: BTreeMap<String, Vec<Child>>,
    /// The StatefulSets and Services that the grid adopts if their unit is wanted, by unit.
    orphans: BTreeMap<String, Vec<Child>>,
    /// The pods, by unit. Empty unless the grid [needs them](Self::needs_pods).
    pub pods: BTreeMap<String, Vec<Endpoint>>,
    /// The names of the bound claims. Empty unless the grid [needs them](Self::needs_disks).
    pub disks: HashSet<String>,
    /// The UIDs of the pods that no unit means to remove, and that are not drained.
    pub staying: HashSet<String>,
    /// Why the wanted units cannot take over the work of another.
    pub takeover_obstacle: Option<String>,
    /// The size of all wanted units together.
    pub wanted_pods: u64,
    /// Why a Service in `dependsOn` keeps new units from being created.
    pub awaited: Option<String>,
    /// The kinds and names of the objects that the units' pods need, and that do not exist.
    pub missing: BTreeSet<(&'static str, String)>,
}

impl Inventory {
    pub fn add(&mut self, grid: &StatefulGrid, child: Child) {
        let Some(unit) = child.unit(grid.metadata.name.as_deref().unwrap_or_default()) else {
            return;
        };
        if child.is_owned(grid) {
            self.objects.entry(unit.into()).or_default().push(child);
        } else if child.is_orphan(grid) {
            self.orphans.entry(unit.into()).or_default().push(child);
        }
    }

    pub fn add_pod(&mut self, pod: Endpoint) {
        let unit = pod.labels.get(marks::UNIT).unwrap_or_default().to_owned();
        self.pods.entry(unit).or_default().push(pod);
    }

    /// Whether to list the pods. Only a grid that has or had a hook, or whose update may be stuck,
    /// needs them.
    pub fn needs_pods(&self, grid: &StatefulGrid, used_hooks: &UsedHooks) -> bool {
        let mut units = grid.status.iter().flat_map(|status| &status.units);
        let had_hook = !used_hooks.is_empty() || units.any(|unit| unit.drain.is_some());
        let mut children = self.objects.values().flatten();
        let may_be_stuck = children.any(|Child { set, .. }| set.ready.max(set.updated) < set.pods);
        grid.spec.drain.is_some() || had_hook || may_be_stuck
    }

    /// Whether to list the claims. A unit with a hook that is about to grow must know whether its new
    /// members start on data from before.
    pub fn needs_disks(&self, spec: &StatefulGridSpec, wanted: &[Blueprint<'_>]) -> bool {
        let size = |unit| self.stateful_set(unit).map_or(0, |child| child.set.replicas);
        spec.drain.is_some()
            && spec.template["volumeClaimTemplates"].is_array()
            && wanted.iter().any(|unit| size(*unit) < unit.replicas())
    }

    /// Whether to check `dependsOn`, which matters only for a unit that has no StatefulSet yet.
    pub fn needs_dependencies(&self, wanted: &[Blueprint<'_>]) -> bool {
        wanted.iter().any(|unit| self.stateful_set(*unit).is_none())
    }

    /// The units that have an object of the grid, or unfinished work in the `previous` status.
    pub fn existing_units(&self, previous: &StatefulGridStatus) -> BTreeSet<String> {
        let unfinished = previous.units.iter().filter(|unit| unit.has_unfinished_work());
        self.objects.keys().chain(unfinished.map(|unit| &unit.name)).cloned().collect()
    }

    pub fn object(&self, unit: &str, kind: ChildKind, name: &str) -> Option<&Child> {
        self.objects.get(unit)?.iter().find(|child| child.kind == kind && child.name() == name)
    }

    pub fn stateful_set(&self, unit: Blueprint<'_>) -> Option<&Child> {
        self.object(unit.unit, ChildKind::StatefulSet, &unit.name())
    }

    pub(crate) fn has_disk(&self, unit: Blueprint<'_>, index: u64) -> bool {
        let pod = unit.pod_name(index);
        let templates =
            unit.grid.spec.template["volumeClaimTemplates"].as_array().into_iter().flatten();
        let mut names = templates.filter_map(|template| template["metadata"]["name"].as_str());
        names.any(|name| self.disks.contains(&format!("{name}-{pod}")))
    }

    /// The pods that may remember a drain which the status does not list, as when the grid was made
    /// again from its file. They are the pods that a StatefulSet's annotation names when the grid first
    /// sees that StatefulSet, and the pods that are about to start on a claim from before.
    pub(crate) fn unrecorded_drained_pods(
        &self,
        spec: &StatefulGridSpec,
        status: &StatefulGridStatus,
        wanted: &[Blueprint<'_>],
    ) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        if spec.drain.as_ref().is_none_or(|drain| drain.undo.is_empty()) {
            return names;
        }
        for unit in wanted {
            let (live, known) =
                (self.stateful_set(*unit), status.units.iter().find(|one| one.name == unit.unit));
            if let (Some(live), None) = (live, known) {
                names.extend(live.drained_pods());
            }
            let members = known.and_then(|known| u64::try_from(known.members?).ok());
            let size = live.map(|live| live.set.replicas).or(members).unwrap_or(0);
            if spec.drains_on(DrainCause::ScaleDown) && !self.disks.is_empty() {
                let back = (size..unit.replicas()).take(MAX_RETURNING);
                let back = back.filter(|index| self.has_disk(*unit, *index));
                names.extend(back.map(|index| unit.pod_name(index)));
            }
        }
        names.retain(|name| !status.drained_pods.contains(name));
        names
    }

    /// Adopts the orphans of the wanted units, and finds out whether those can take over work.
    pub fn adopt(&mut self, grid: &StatefulGrid, wanted: &[Blueprint<'_>]) {
        let status = grid.status.iter();
        let drains = status.clone().flat_map(|status| &status.units).flat_map(|unit| &unit.drain);
        let draining = drains.filter(|drain| !drain.undone).map(|drain| &drain.pod);
        let drained: HashSet<_> =
            status.flat_map(|status| &status.drained_pods).chain(draining).collect();
        let mut sizes = Vec::new();
        for unit in wanted {
            if let Some(orphans) = self.orphans.remove(unit.unit) {
                self.objects.entry(unit.unit.into()).or_default().splice(..0, orphans);
            }
            let ready = self.stateful_set(*unit).map_or(0, |child| child.set.ready);
            let end = unit.first_ordinal() + unit.replicas();
            let pods = self.pods.get(unit.unit).into_iter().flatten();
            let pods = pods.filter(|pod| pod.ordinal().is_some_and(|ordinal| ordinal < end));
            let (idle, staying): (Vec<_>, Vec<_>) =
                pods.partition(|pod| drained.contains(&pod.id.name));
            let idle = idle.iter().filter(|pod| pod.is_ready()).count() as u64;
            let serving = ready.saturating_sub(idle);
            sizes.push(Capacity { unit: unit.unit, serving, size: unit.replicas() });
            self.staying.extend(staying.iter().map(|pod| pod.uid.clone()));
        }
        self.wanted_pods = sizes.iter().map(|unit| unit.size).sum();
        self.takeover_obstacle = takeover_obstacle(&grid.spec, &sizes);
    }
}

/// What a wanted unit can carry.
struct Capacity<'a> {
    unit: &'a str,
    /// Its pods that are ready and not drained.
    serving: u64,
    size: u64,
}

/// Why the wanted `units` cannot take over all the work of another. Among discovered units some site
/// is always down, so there it is enough that one unit serves.
fn takeover_obstacle(spec: &StatefulGridSpec, units: &[Capacity<'_>]) -> Option<String> {
    let names = name_list(units.iter().filter(|one| one.serving < one.size).map(|one| one.unit));
    let any_serves = units.iter().any(|one| one.serving.min(one.size) > 0);
    if names.is_empty() || (spec.node_label.is_some() && any_serves) {
        return None;
    }
    Some(format!("it goes once the units that stay are ready, which {names} is not"))
}
