//! A pod's labels, of which siblings share all that they have in common.

use std::{borrow::Cow, sync::Arc};

use kube_core::{Selector, SelectorExt};

use crate::objects::Labels;

/// A label's key and value hold neither of these, or the API server would not have stored the pod.
const BETWEEN_LABELS: char = ',';
const BEFORE_VALUE: char = '=';

/// As a map, ten labels take twice the memory of all else that we keep of a pod.
#[derive(Clone, Debug, Default)]
pub struct PodLabels {
    shared: Arc<Labels>,
    /// Where the pod differs from `shared`, as in "index=3,canary". A key alone says that the pod lacks
    /// that label.
    own: Box<str>,
}

impl PodLabels {
    pub fn get(&self, key: &str) -> Option<&str> {
        match self.differences().find(|(own, _)| *own == key) {
            Some((_, value)) => value,
            None => self.shared.get(key).map(String::as_str),
        }
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn satisfy(&self, selector: &Selector) -> bool {
        selector.selects_all() || selector.matches(&self.to_map())
    }

    pub fn to_map(&self) -> Cow<'_, Labels> {
        let mut labels = Cow::Borrowed(&*self.shared);
        for (key, value) in self.differences() {
            match value {
                Some(value) => labels.to_mut().insert(key.into(), value.into()),
                None => labels.to_mut().remove(key),
            };
        }
        labels
    }

    /// Keeps only how these labels differ from the map that a sibling uses. Both must be of stored pods.
    pub fn share_with(&mut self, sibling: &Self) {
        let (labels, shared) = (self.to_map(), sibling.shared.clone());
        let changed = labels.iter().filter(|(key, value)| shared.get(*key) != Some(value));
        let changed = changed.map(|(key, value)| format!("{key}{BEFORE_VALUE}{value}"));
        let lacking = shared.keys().filter(|key| !labels.contains_key(*key)).cloned();
        let own = Vec::from_iter(changed.chain(lacking)).join(&BETWEEN_LABELS.to_string());
        *self = Self { shared, own: own.into() };
    }

    fn differences(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.own.split_terminator(BETWEEN_LABELS).map(|one| match one.split_once(BEFORE_VALUE) {
            Some((key, value)) => (key, Some(value)),
            None => (one, None),
        })
    }
}

impl From<Labels> for PodLabels {
    fn from(labels: Labels) -> Self {
        Self { shared: Arc::new(labels), own: Box::default() }
    }
}

impl PartialEq for PodLabels {
    fn eq(&self, other: &Self) -> bool {
        (self.shared == other.shared && self.own == other.own) || self.to_map() == other.to_map()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn sharing_changes_no_label(
            family in prop::collection::vec(prop::collection::btree_map("[a-d]", "[xy]?", 0..4), 1..5)
        ) {
            let mut sibling = PodLabels::default();
            for (i, labels) in family.into_iter().enumerate() {
                let mut pod = PodLabels::from(labels.clone());
                if i > 0 {
                    pod.share_with(&sibling);
                    prop_assert!(Arc::ptr_eq(&pod.shared, &sibling.shared));
                }
                prop_assert_eq!(&*pod.to_map(), &labels);
                for key in ["a", "b", "c", "d"] {
                    prop_assert_eq!(pod.get(key), labels.get(key).map(String::as_str));
                }
                prop_assert_eq!(&pod, &PodLabels::from(labels));
                sibling = pod;
            }
        }
    }
}
