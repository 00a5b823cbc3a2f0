use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Blueprint, Child, ChildKind, StatefulGrid, StatefulGridStatus, takeover_obstacle};
use crate::{drain::DrainCause, objects::Endpoint};

/// Of one unit at a time.
const MAX_RECALLED: usize = 1000;

/// What the namespace holds for a grid, read afresh for each reconcile.
#[derive(Default)]
pub struct Inventory {
    /// The StatefulSets and Services that the grid owns, by unit.
    pub objects: BTreeMap<String, Vec<Child>>,
    /// Those that it adopts if their unit is wanted.
    orphans: BTreeMap<String, Vec<Child>>,
    /// By unit. Only a grid that has or had a hook, or whose update may be stuck, needs them.
    pub pods: BTreeMap<String, Vec<Endpoint>>,
    /// The names of the bound claims, if a unit with a hook is about to grow.
    pub disks: HashSet<String>,
    /// The UIDs of the pods that no unit means to remove, and that are not drained.
    pub staying: HashSet<String>,
    /// Why the wanted units cannot take over the work of another.
    pub takeover_obstacle: Option<String>,
    /// The size of all wanted units together.
    pub wanted_pods: u64,
    /// Why nothing may be created yet.
    pub awaited: Option<String>,
    /// The Secrets and ConfigMaps that templates need and the namespace lacks.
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

    pub fn object(&self, unit: &str, kind: ChildKind, name: &str) -> Option<&Child> {
        self.objects.get(unit)?.iter().find(|child| child.kind == kind && child.name() == name)
    }

    pub fn stateful_set(&self, unit: Blueprint<'_>) -> Option<&Child> {
        self.object(unit.unit, ChildKind::StatefulSet, &unit.name())
    }

    pub fn has_disk(&self, unit: Blueprint<'_>, index: u64) -> bool {
        let pod = unit.pod_name(index);
        let templates =
            unit.grid.spec.template["volumeClaimTemplates"].as_array().into_iter().flatten();
        let mut names = templates.filter_map(|template| template["metadata"]["name"].as_str());
        names.any(|name| self.disks.contains(&format!("{name}-{pod}")))
    }

    /// The pods that may remember a drain of which the status knows nothing, as when the grid was made
    /// again from its file. Those are the ones that a StatefulSet names when the grid first meets it, and
    /// those that are about to start on a disk from before.
    pub fn forgotten(
        &self,
        status: &StatefulGridStatus,
        wanted: &[Blueprint<'_>],
    ) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for unit in wanted {
            let spec = &unit.grid.spec;
            if spec.drain.as_ref().is_none_or(|drain| drain.undo.is_empty()) {
                break;
            }
            let (live, known) =
                (self.stateful_set(*unit), status.units.iter().find(|one| one.name == unit.unit));
            names
                .extend(live.filter(|_| known.is_none()).into_iter().flat_map(Child::drained_pods));
            let members = known.and_then(|known| u64::try_from(known.members?).ok());
            let size = live.map(|live| live.set.replicas).or(members).unwrap_or(0);
            if spec.drains_on(DrainCause::ScaleDown) && !self.disks.is_empty() {
                let back = (size..unit.replicas()).take(MAX_RECALLED);
                let back = back.filter(|index| self.has_disk(*unit, *index));
                names.extend(back.map(|index| unit.pod_name(index)));
            }
        }
        names.retain(|name| !status.drained_pods.contains(name));
        names
    }

    /// Adopts the orphans of the wanted units, and finds out whether those can take over work.
    pub fn want(&mut self, grid: &StatefulGrid, wanted: &[Blueprint<'_>]) {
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
            sizes.push((unit.unit, ready.saturating_sub(idle), unit.replicas()));
            self.staying.extend(staying.iter().map(|pod| pod.uid.clone()));
        }
        self.wanted_pods = sizes.iter().map(|(.., size)| size).sum();
        self.takeover_obstacle = takeover_obstacle(&grid.spec, &sizes);
    }
}
