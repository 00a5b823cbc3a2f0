//! The pods that a pod must run beside, by its required pod affinity.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube_core::Selector;
use serde::{Deserialize, de::IgnoredAny};

use super::Pod;

/// The pods that one term of a required pod affinity selects.
#[derive(Clone, Debug, PartialEq)]
pub struct Companions {
    /// `None` selects no pod.
    selector: Option<Selector>,
    /// `None` if the term has a `namespaceSelector`, which is taken to select every namespace.
    namespaces: Option<Vec<String>>,
}

impl Companions {
    pub fn selects(&self, pod: &Pod) -> bool {
        self.namespaces.as_ref().is_none_or(|all| all.contains(&pod.id.namespace))
            && self.selector.as_ref().is_some_and(|selector| pod.labels.satisfy(selector))
    }
}

/// A pod's `affinity`, as the API server sends it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Affinity {
    pod_affinity: Option<PodAffinity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodAffinity {
    required_during_scheduling_ignored_during_execution: Option<Vec<Term>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    label_selector: Option<LabelSelector>,
    namespaces: Option<Vec<String>>,
    namespace_selector: Option<IgnoredAny>,
}

impl Affinity {
    /// The required pod affinity terms of a pod that is in `namespace`.
    pub fn companions(self, namespace: &str) -> Box<[Companions]> {
        let terms = self
            .pod_affinity
            .and_then(|one| one.required_during_scheduling_ignored_during_execution);
        let read = |term: Term| {
            let named = term.namespaces.filter(|all| !all.is_empty());
            let namespaces = || named.unwrap_or_else(|| vec![namespace.into()]);
            Companions {
                selector: term.label_selector.and_then(|selector| selector.try_into().ok()),
                namespaces: term.namespace_selector.is_none().then(namespaces),
            }
        };
        terms.into_iter().flatten().map(read).collect()
    }
}
