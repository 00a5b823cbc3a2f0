//! How each kind of object is kept in a [`Cache`](super::Cache).

use spread_core::{
    fleet::{Outline, StoredPolicy},
    objects::{
        Endpoint, Id, Namespace, Node, Object, Pod, Registration, RuntimeClass, Target, Workload,
    },
    placement::follow,
    spread::Spread,
};

pub trait Row: Object {
    fn id(&self) -> &Id;

    /// The key that this object can be found under, besides its own.
    fn parent(&self) -> Option<String> {
        None
    }

    /// Whether the object is of any use to us.
    fn is_relevant(&self) -> bool {
        true
    }

    /// Whether it is of use even in a namespace that nothing of ours is in.
    fn matters_anywhere(&self) -> bool {
        false
    }

    /// Whether the two differ in nothing but their version.
    fn is_like(&self, other: &Self) -> bool;

    /// Shares what it can with another child of its parent, to save memory.
    fn share_with(&mut self, _sibling: &Self) {}
}

/// The key of a workload's children. By name, as admission finds it, so the count holds while a
/// Deployment is made again.
pub fn family(namespace: &str, parent: &Target) -> String {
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
            || self.detached.is_some()
            || self.driver.is_some()
            || is_follower(self)
    }

    /// Its spread or its Rebalancer may have been the namespace's last, and a follower needs neither.
    fn matters_anywhere(&self) -> bool {
        (self.ruled_by().is_some() && self.is_unschedulable())
            || self.replacement.is_some()
            || self.detached.is_some()
            || is_follower(self)
    }

    fn is_like(&self, other: &Self) -> bool {
        *self == Self { version: self.version, ..other.clone() }
    }

    fn share_with(&mut self, sibling: &Self) {
        self.labels.share_with(&sibling.labels);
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

impl Row for StoredPolicy {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        let spec =
            |one: &Self| one.policy.as_ref().map(|policy| (policy.uid.clone(), policy.generation));
        (spec(self), self.deleting) == (spec(other), other.deleting)
    }
}

impl Row for Outline {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_relevant(&self) -> bool {
        self.fingerprint.is_some()
    }

    fn is_like(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Row for RuntimeClass {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        self.version == other.version
    }
}

impl Row for Spread {
    fn id(&self) -> &Id {
        &self.id
    }

    /// Its target, while it is in force.
    fn parent(&self) -> Option<String> {
        Some(family(&self.id.namespace, &self.in_force()?.target))
    }

    fn is_like(&self, other: &Self) -> bool {
        self.version == other.version
    }
}
