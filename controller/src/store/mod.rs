//! What the controller knows of pods, workloads and nodes.

pub mod shared_watch;
mod sieve;
mod stored;
mod table;

use std::{collections::BTreeMap, sync::Arc};

use spread_core::{
    objects::{
        AllowList, Endpoint, Id, Kind, Namespace, Node, Owner, Pod, Registration, Target, Workload,
    },
    placement::{Survey, TargetView, follow, membership},
    spread::{Policy, Spread},
};

use sieve::Sieve;
pub use stored::Stored;
pub use table::{Diff, Row, Table};

#[derive(Default)]
pub struct Store {
    pub pods: Sieve<Pod>,
    pub nodes: Table<Node>,
    /// Grows with each change to a node that matters.
    pub node_changes: u64,
    pub workloads: BTreeMap<Kind, Sieve<Workload>>,
    /// Why the watch of a kind has failed.
    pub unreadable: BTreeMap<Kind, String>,
}

impl Store {
    /// One that keeps pods and built-in workloads only for the namespaces in use.
    pub fn sieved() -> Self {
        let workloads = Kind::BUILT_IN.map(|kind| (kind, Sieve::closed())).into();
        Self { pods: Sieve::closed(), workloads, ..Self::default() }
    }

    /// Returns whether that is news.
    pub fn set_in_use(&mut self, namespace: &str, is_in_use: bool) -> bool {
        for workloads in self.workloads.values_mut() {
            workloads.set_in_use(namespace, is_in_use);
        }
        self.pods.set_in_use(namespace, is_in_use)
    }

    pub fn has_all_in(&self, namespace: &str) -> bool {
        self.pods.has_all_in(namespace)
            && self.workloads.values().all(|one| one.has_all_in(namespace))
    }

    pub fn workloads_of(&mut self, kind: &Kind) -> &mut Sieve<Workload> {
        self.workloads.entry(kind.clone()).or_default()
    }

    pub fn is_synced(&self) -> bool {
        self.pods.is_synced()
            && self.nodes.is_synced()
            && Kind::BUILT_IN.iter().all(|kind| self.has_listed(kind))
    }

    pub fn has_listed(&self, kind: &Kind) -> bool {
        self.workloads.get(kind).is_some_and(|workloads| workloads.is_synced())
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.get(&Id::new("", name))
    }

    pub fn all_nodes(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes.all().map(|node| &**node)
    }

    pub fn workload(&self, namespace: &str, target: &Target) -> Option<&Arc<Workload>> {
        self.workloads.get(&target.kind)?.get(&Id::new(namespace, &target.name))
    }

    /// A workload that `has_spread` of its own is left to that, as it is at admission.
    pub fn view(
        &self,
        namespace: &str,
        target: &Target,
        allow_list: &AllowList,
        has_spread: impl Fn(&Target) -> bool,
    ) -> TargetView {
        let children = |parent: &Target| {
            let key = &family(namespace, parent);
            let tables = self.workloads.iter();
            let rows =
                tables.flat_map(|(kind, table)| table.children(key).map(move |row| (kind, row)));
            rows.map(|(kind, child)| (kind.clone(), child.clone())).collect()
        };
        let below = membership::descendants(allow_list, target, children, has_spread);
        let itself = self.workload(namespace, target).cloned();
        TargetView::new(&target.kind, itself, below, |owner| self.pods.children(owner).cloned())
    }

    pub fn survey<'v>(
        &self,
        view: &'v TargetView,
        spread: &Spread,
        policy: &Policy,
        declared: Option<u64>,
    ) -> Survey<'v> {
        view.survey(spread, policy, declared, |name| self.node(name).map(|node| &**node))
    }

    /// The targets above a pod, or above the pod that controls it.
    pub fn above(&self, pod: &Pod) -> Vec<Target> {
        let namespace = &pod.id.namespace;
        let driver =
            pod.driver.as_ref().and_then(|one| self.pods.get(&Id::new(namespace, &one.name)));
        self.lineage(namespace, driver.map_or(pod, |driver| driver).owner.as_deref())
    }

    /// The targets that an object may fall under: its owner, and the owners above that.
    pub fn lineage(&self, namespace: &str, owner: Option<&Owner>) -> Vec<Target> {
        let chain = std::iter::successors(owner, |owner| {
            self.workload(namespace, &owner.target)?.owner.as_ref()
        });
        chain.take(Owner::LONGEST_CHAIN).map(|owner| owner.target.clone()).collect()
    }
}

/// The key of a workload's children. By name, as admission finds it, so the count holds while a
/// Deployment is made again.
fn family(namespace: &str, parent: &Target) -> String {
    format!("{namespace}/{}/{}", parent.kind, parent.name)
}

fn is_follower(pod: &Pod) -> bool {
    follow::is_waiting(pod) || pod.has_followed
}

impl Row for Pod {
    fn id(&self) -> &Id {
        &self.id
    }

    fn parent(&self) -> Option<String> {
        self.owner
            .as_ref()
            .map(|owner| owner.uid.clone())
            .or_else(|| self.driver.as_ref().map(|driver| driver.uid.clone()))
    }

    fn is_relevant(&self) -> bool {
        self.owner.is_some()
            || self.released.is_some()
            || self.driver.is_some()
            || is_follower(self)
    }

    /// Its spread or its Rebalancer may have been the namespace's last, and a follower needs neither.
    fn matters_anywhere(&self) -> bool {
        (self.ruled_by().is_some() && self.is_unschedulable())
            || self.replacement.is_some()
            || self.released.is_some()
            || is_follower(self)
    }

    fn is_like(&self, other: &Self) -> bool {
        *self == Self { version: self.version, ..other.clone() }
    }

    fn share_with(&mut self, sibling: &Self) {
        if self.labels == sibling.labels {
            self.labels = sibling.labels.clone();
        }
        if self.owner == sibling.owner {
            self.owner.clone_from(&sibling.owner);
        }
    }
}

impl Row for Workload {
    fn id(&self) -> &Id {
        &self.id
    }

    fn parent(&self) -> Option<String> {
        Some(family(&self.id.namespace, &self.owner.as_ref()?.target))
    }

    fn is_like(&self, other: &Self) -> bool {
        *self == Self { version: self.version, ..other.clone() }
    }
}

impl Row for Node {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        (&self.labels, &self.taints, self.usable) == (&other.labels, &other.taints, other.usable)
    }
}

impl Row for Namespace {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        (&self.labels, self.terminating) == (&other.labels, other.terminating)
    }
}

impl Row for Registration {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_relevant(&self) -> bool {
        self.namespaces.is_some()
    }

    fn is_like(&self, other: &Self) -> bool {
        (&self.namespaces, &self.mismatch, &self.scope)
            == (&other.namespaces, &other.mismatch, &other.scope)
    }
}

impl Row for Endpoint {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        self.pod.is_like(other) && *self == Self { pod: self.pod.clone(), ..other.clone() }
    }
}
