//! What the controller knows of pods, workloads and nodes.

mod table;

use std::{collections::BTreeMap, sync::Arc};

use spread_core::{
    objects::{AllowList, Id, Kind, Namespace, Node, Owner, Pod, Registration, Target, Workload},
    placement::survey::{Subject, Survey},
    spread::{Policy, Spread},
};

pub use table::{Diff, Row, Table};

#[derive(Default)]
pub struct Store {
    pub pods: Table<Pod>,
    pub nodes: Table<Node>,
    /// Grows with each change to a node that matters.
    pub node_changes: u64,
    pub workloads: BTreeMap<Kind, Table<Workload>>,
    /// Why the watch of a kind has failed.
    pub unreadable: BTreeMap<Kind, String>,
}

/// A target with its pods, at one moment.
#[derive(Default)]
pub struct View {
    pub target: Option<Arc<Workload>>,
    /// What may own its pods: a Deployment's ReplicaSets, or the target and the workloads below it.
    pub owners: Vec<Arc<Workload>>,
    /// Inactive ones too.
    pub pods: Vec<Arc<Pod>>,
}

impl View {
    /// `declared` is the target's size, if paths give it.
    pub fn survey(
        &self,
        store: &Store,
        spread: &Spread,
        policy: &Policy,
        declared: Option<u64>,
    ) -> Survey<'_> {
        let subject = Subject {
            spread: &spread.id.name,
            policy,
            target: self.target.as_deref(),
            declared,
            owners: &self.owners.iter().map(|owner| &**owner).collect::<Vec<_>>(),
            pods: &self.pods.iter().map(|pod| &**pod).collect::<Vec<_>>(),
        };
        subject.survey(|name| store.node(name).map(|node| &**node))
    }
}

impl Store {
    pub fn is_synced(&self) -> bool {
        self.pods.is_synced()
            && self.nodes.is_synced()
            && Kind::BUILT_IN.iter().all(|kind| self.has_listed(kind))
    }

    pub fn has_listed(&self, kind: &Kind) -> bool {
        self.workloads.get(kind).is_some_and(Table::is_synced)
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
    ) -> View {
        let (kind, mut parents) = (&target.kind, vec![target.clone()]);
        let target = self.workload(namespace, target).cloned();
        let mut owners: Vec<_> =
            target.iter().filter(|_| !kind.has_replica_sets()).cloned().collect();

        for _ in 1..Owner::LONGEST_CHAIN {
            for parent in std::mem::take(&mut parents) {
                for (link, table) in
                    self.workloads.iter().filter(|(link, _)| allow_list.links(kind, link))
                {
                    for child in table.children(&family(namespace, &parent)) {
                        let named = Target { kind: link.clone(), name: child.id.name.clone() };
                        if !has_spread(&named) {
                            owners.push(child.clone());
                            parents.extend(kind.is_custom().then_some(named));
                        }
                    }
                }
            }
        }
        owners.retain(|owner| !owner.deleting);
        let pods =
            owners.iter().flat_map(|owner| self.pods.children(&owner.uid)).cloned().collect();
        View { target, owners, pods }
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

impl Row for Pod {
    fn id(&self) -> &Id {
        &self.id
    }

    fn parent(&self) -> Option<String> {
        self.owner.as_ref().map(|owner| owner.uid.clone())
    }

    fn is_relevant(&self) -> bool {
        self.owner.is_some()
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
        self.labels == other.labels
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
        (&self.namespaces, &self.mismatch) == (&other.namespaces, &other.mismatch)
    }
}
