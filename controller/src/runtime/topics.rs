//! Which objects a change concerns, for the kinds whose objects are not named after what they act on.

use std::collections::{BTreeSet, HashMap};

use spread_core::objects::{Id, Target};

/// Something that a reconcile reads from a cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Spread(Id),
    /// A workload, and the workloads and pods below it.
    Workload {
        namespace: String,
        target: Target,
    },
    Pod(Id),
}

impl Topic {
    pub fn workload(namespace: &str, target: &Target) -> Self {
        Self::Workload { namespace: namespace.into(), target: target.clone() }
    }
}

#[derive(Default)]
pub(super) struct Subscriptions {
    topics: HashMap<Id, Vec<Topic>>,
    subscribers: HashMap<Topic, BTreeSet<Id>>,
}

impl Subscriptions {
    pub fn subscribers(&self, topic: &Topic) -> Vec<Id> {
        self.subscribers.get(topic).into_iter().flatten().cloned().collect()
    }

    /// Replaces an object's topics, and returns whether any of them is new.
    pub fn replace(&mut self, id: &Id, topics: Vec<Topic>) -> bool {
        let old = self.remove(id);
        let has_new = topics.iter().any(|topic| !old.contains(topic));
        for topic in &topics {
            self.subscribers.entry(topic.clone()).or_default().insert(id.clone());
        }
        if !topics.is_empty() {
            self.topics.insert(id.clone(), topics);
        }
        has_new
    }

    /// Returns the topics that the object had.
    pub fn remove(&mut self, id: &Id) -> Vec<Topic> {
        let topics = self.topics.remove(id).unwrap_or_default();
        for topic in &topics {
            if let Some(subscribers) = self.subscribers.get_mut(topic) {
                subscribers.remove(id);
                if subscribers.is_empty() {
                    self.subscribers.remove(topic);
                }
            }
        }
        topics
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_hears_of_its_present_topics_and_leaves_nothing_behind() {
        let [a, b] = ["a", "b"].map(|name| Id::new("ns", name));
        let (spread, pod) = (Topic::Spread(a.clone()), Topic::Pod(a.clone()));
        let mut all = Subscriptions::default();
        assert!(all.replace(&a, vec![spread.clone(), pod.clone()]));
        assert!(all.replace(&b, vec![pod.clone()]));
        assert!(!all.replace(&a, vec![spread.clone()]));
        assert_eq!([&spread, &pod].map(|one| all.subscribers(one)), [[a.clone()], [b.clone()]]);
        assert_eq!([a, b].map(|id| all.remove(&id)), [[spread], [pod]]);
        assert!(all.topics.is_empty() && all.subscribers.is_empty());
    }
}
