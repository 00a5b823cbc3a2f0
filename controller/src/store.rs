//! What the controller knows of pods, workloads and nodes.

use std::{collections::BTreeMap, sync::Arc};

use spread_core::{
    objects::{AllowList, Id, Kind, Node, Owner, Pod, Target, Workload},
    placement::{Survey, TargetView, membership},
    spread::{Layout, Spread},
};
use spread_shared::cache::{Cache, family};

#[derive(Default)]
pub struct Store {
    pub pods: Cache<Pod>,
    pub nodes: Cache<Node>,
    /// Grows with each change to a node that matters.
    pub node_changes: u64,
    pub workloads: BTreeMap<Kind, Cache<Workload>>,
    /// Why the watch of a kind has failed.
    pub unreadable: BTreeMap<Kind, String>,
}

impl Store {
    /// A store that keeps pods and built-in workloads only for the namespaces in use.
    pub fn new() -> Self {
        let workloads = Kind::BUILT_IN.map(|kind| (kind, Cache::of_used_namespaces())).into();
        Self { pods: Cache::of_used_namespaces(), workloads, ..Self::default() }
    }

    /// Starts or stops keeping a namespace, and returns whether that is a change.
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

    pub fn workloads_of(&mut self, kind: &Kind) -> &mut Cache<Workload> {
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

    /// The target with its owners and pods. A workload below it that `has_spread` of its own is left
    /// out, as it is at admission.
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
        layout: &Layout,
        declared: Option<u64>,
    ) -> Survey<'v> {
        view.survey(spread, layout, declared, |name| self.node(name).map(|node| &**node))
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
