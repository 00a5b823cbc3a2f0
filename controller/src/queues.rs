//! The queue of each reconciler, through which the others wake it.

use spread_core::objects::Id;

use crate::runtime::{Queue, Topic};

#[derive(Default)]
pub struct Queues {
    pub spreads: Queue,
    /// For a change to any spread of a SpreadPolicy, from which the others may learn.
    pub lessons: Queue,
    /// For those that have come into use.
    pub namespaces: Queue,
    /// For pods that may be waiting under the rules of a spread that is gone.
    pub abandoned: Queue,
    /// For the namespaces that have lost a spread.
    pub own_costs: Queue,
    /// For pods that wait for a node beside others.
    pub followers: Queue,
    /// For the namespaces in which a spread may have come, gone or been edited.
    pub hold: Queue,
    pub rebalancers: Queue,
    /// For the spreads whose Deployment has pods from before the spread arrived.
    pub first_pods: Queue,
    /// For pods that a move has marked.
    pub leftovers: Queue,
    pub grids: Queue,
    pub config_syncs: Queue,
    pub policies: Queue,
    /// For the namespaces whose generated spreads may have to change.
    pub sites: Queue,
}

impl Queues {
    /// Wakes whatever moves pods, if it has subscribed to the topic.
    pub fn announce(&self, topic: Topic) {
        self.first_pods.announce(topic.clone());
        self.rebalancers.announce(topic);
    }

    pub fn wake_roles(&self, namespace: &str) {
        self.hold.wake_for_namespace(namespace);
    }

    pub fn wake_policy(&self, name: &str) {
        self.policies.wake(&Id::new("", name));
    }

    pub fn wake_site(&self, namespace: &str) {
        self.sites.wake_for_namespace(namespace);
    }
}
