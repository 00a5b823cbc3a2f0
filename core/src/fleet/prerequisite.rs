//! The objects that a patch names, and without which the API server refuses a pod.

use k8s_openapi::api::{
    core::v1::ServiceAccount, node::v1::RuntimeClass, scheduling::v1::PriorityClass,
};
use kube_core::ApiResource;

use crate::{
    api::{Subset, marks::is_domain},
    objects::Id,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prerequisite {
    ServiceAccount(String),
    PriorityClass(String),
    RuntimeClass(String),
}

impl Prerequisite {
    pub(super) fn of(subset: &Subset) -> impl Iterator<Item = Self> {
        let named = |field: &str| {
            let name = subset.patch.as_ref()?["spec"][field].as_str();
            name.filter(|name| is_domain(name)).map(String::from)
        };
        [
            named("serviceAccountName").map(Self::ServiceAccount),
            named("priorityClassName").map(Self::PriorityClass),
            named("runtimeClassName").map(Self::RuntimeClass),
        ]
        .into_iter()
        .flatten()
        // Every namespace gets this ServiceAccount, although a new namespace may not have it yet.
        .filter(|one| *one != Self::ServiceAccount("default".into()))
    }

    /// The resource and the name under which the pods of a namespace need this object.
    pub fn address(&self, namespace: &str) -> (ApiResource, Id) {
        match self {
            Self::ServiceAccount(name) => {
                (ApiResource::erase::<ServiceAccount>(&()), Id::new(namespace, name))
            }
            Self::PriorityClass(name) => {
                (ApiResource::erase::<PriorityClass>(&()), Id::new("", name))
            }
            Self::RuntimeClass(name) => {
                (ApiResource::erase::<RuntimeClass>(&()), Id::new("", name))
            }
        }
    }
}
