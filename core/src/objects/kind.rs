use std::sync::Arc;

use derive_more::Display;
use kube_core::{ApiResource, GroupVersionKind};

use super::UNVERSIONED;

/// The kinds of workload that can be spread, by group and name.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{}.{}", self.name(), self.group())]
pub enum Kind {
    Deployment,
    ReplicaSet,
    StatefulSet,
    Job,
    CronJob,
    CloneSet,
    /// Kruise's StatefulSet.
    AdvancedStatefulSet,
    /// Argo's Rollout.
    Rollout,
    /// Any other custom resource. It is spread only if the [`AllowList`](super::AllowList) has it.
    Custom(Arc<CustomKind>),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CustomKind {
    group: String,
    name: String,
}

impl Kind {
    /// The kinds that every cluster has, and that the controller always watches.
    pub const BUILT_IN: [Self; 4] =
        [Self::Deployment, Self::ReplicaSet, Self::StatefulSet, Self::Job];
    /// The kinds that need their CRD, and no entry in the allow-list.
    pub(crate) const WELL_KNOWN: [Self; 3] =
        [Self::CloneSet, Self::AdvancedStatefulSet, Self::Rollout];

    /// All the kinds that need no entry in the allow-list.
    pub fn known() -> impl Iterator<Item = Self> {
        Self::BUILT_IN.into_iter().chain([Self::CronJob]).chain(Self::WELL_KNOWN)
    }

    /// Finds a kind by group and name, whatever the version.
    pub fn find(api_version: &str, name: &str) -> Option<Self> {
        Self::in_group(api_version.split_once('/')?.0, name)
    }

    pub fn in_group(group: &str, name: &str) -> Option<Self> {
        // A CRD's group is a domain name with a dot. We put the group into request paths, so we
        // accept nothing else.
        let is_custom =
            || group.contains('.') && crate::api::marks::is_domain(group) && !name.is_empty();
        Self::known().find(|kind| kind.group() == group && kind.name() == name).or_else(|| {
            is_custom().then(|| {
                Self::Custom(Arc::new(CustomKind { group: group.into(), name: name.into() }))
            })
        })
    }

    pub fn group(&self) -> &str {
        match self {
            Self::Deployment | Self::ReplicaSet | Self::StatefulSet => "apps",
            Self::Job | Self::CronJob => "batch",
            Self::CloneSet | Self::AdvancedStatefulSet => "apps.kruise.io",
            Self::Rollout => "argoproj.io",
            Self::Custom(custom) => &custom.group,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Deployment => "Deployment",
            Self::ReplicaSet => "ReplicaSet",
            Self::StatefulSet | Self::AdvancedStatefulSet => "StatefulSet",
            Self::Job => "Job",
            Self::CronJob => "CronJob",
            Self::CloneSet => "CloneSet",
            Self::Rollout => "Rollout",
            Self::Custom(custom) => &custom.name,
        }
    }

    pub fn is_built_in(&self) -> bool {
        Self::BUILT_IN.contains(self)
    }

    pub fn is_cron_job(&self) -> bool {
        *self == Self::CronJob
    }

    pub fn is_custom(&self) -> bool {
        matches!(self, Self::Custom(_))
    }

    /// Whether its pods are placed by their ordinal, without the ledger.
    pub fn is_ordinal(&self) -> bool {
        matches!(self, Self::StatefulSet | Self::AdvancedStatefulSet)
    }

    /// Whether it makes its pods through one ReplicaSet per revision.
    pub(crate) fn has_replica_sets(&self) -> bool {
        matches!(self, Self::Deployment | Self::Rollout)
    }

    /// The kind through which this kind always creates its pods, with one object for each revision.
    /// For a Deployment that is ReplicaSet.
    pub fn delegate(&self) -> Option<Self> {
        match self {
            _ if self.has_replica_sets() => Some(Self::ReplicaSet),
            Self::CronJob => Some(Self::Job),
            _ => None,
        }
    }

    /// Whether this kind creates pods directly. A Deployment does not. If a pod names a Deployment
    /// as its controller, as Flink's workers do, another program created the pod, and it does not
    /// count towards the Deployment's size.
    pub fn makes_pods(&self) -> bool {
        self.delegate().is_none()
    }

    /// The API resource of a kind that is part of Kubernetes. `None` for other kinds, whose
    /// resource must be discovered.
    pub fn resource(&self) -> Option<ApiResource> {
        let version = || GroupVersionKind::gvk(self.group(), "v1", self.name());
        (self.is_built_in() || self.is_cron_job()).then(|| ApiResource::from_gvk(&version()))
    }

    /// The revision of a pod that has these labels and is owned by an object of this kind.
    pub fn revision<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> &'a str {
        if !matches!(self, Self::Deployment | Self::ReplicaSet) {
            return UNVERSIONED;
        }
        label("pod-template-hash")
            .or_else(|| label("rollouts-pod-template-hash"))
            .or_else(|| label("controller-revision-hash")?.rsplit('-').next())
            .unwrap_or(UNVERSIONED)
    }
}

/// A workload within a namespace.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{} {name}", kind.name())]
pub struct Target {
    pub kind: Kind,
    pub name: String,
}

/// The workload that controls an object.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub target: Target,
    pub uid: String,
}

/// A pod that is the controlling owner of another pod, as a Spark driver is of its executors.
#[derive(Clone, Debug, PartialEq)]
pub struct Driver {
    pub name: String,
    pub uid: String,
}

impl Owner {
    /// We follow at most this many owner references up from a pod, so that a cycle of owners cannot
    /// cause an endless loop.
    pub const LONGEST_CHAIN: usize = 5;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_found_by_group_and_name() {
        assert_eq!(Kind::find("apps/v2", "StatefulSet"), Some(Kind::StatefulSet));
        assert_eq!(
            Kind::find("apps.kruise.io/v1beta1", "StatefulSet"),
            Some(Kind::AdvancedStatefulSet)
        );
        assert_eq!(Kind::find("example.io/v1", "Fleet").unwrap().to_string(), "Fleet.example.io");
        for (api_version, name) in
            [("apps/v1", "DaemonSet"), ("v1", "Node"), ("../v1", "Fleet"), ("a.b?c/v1", "Fleet")]
        {
            assert_eq!(Kind::find(api_version, name), None);
        }
    }

    #[test]
    fn only_replica_sets_have_revisions() {
        let label = |key: &str| (key == "controller-revision-hash").then_some("db-5f7c");
        assert_eq!(Kind::ReplicaSet.revision(label), "5f7c");
        assert_eq!(Kind::StatefulSet.revision(label), UNVERSIONED);
        assert_eq!(Kind::ReplicaSet.revision(|_| None), UNVERSIONED);
    }
}
