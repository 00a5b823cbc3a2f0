//! Noticing that a subset has gained room, and that a pod has got a node there.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;

use super::Facts;
use crate::{objects::Phase, spread::stable_hash};

/// What has happened in one subset.
#[derive(Clone, Debug, Default)]
pub(super) struct Room {
    seen: Option<Seen>,
    /// Since the last step, the subset's own rules were edited.
    pub is_edited: bool,
    /// Since the last step, it gained a node or room, or the target's template changed.
    pub has_gained: bool,
    /// Since the last step, a pod got a node there.
    pub has_new_pod: bool,
    /// When it last gained a node or room.
    pub changed: Option<Timestamp>,
    /// Since it closed, something has happened that makes a probe worth a try.
    pub has_news: bool,
    /// Since it closed, a pod got a node there.
    pub is_proven: bool,
    /// Since when a probe has been on its way that has not appeared.
    pub probe_missing_since: Option<Timestamp>,
}

#[derive(Clone, Debug)]
struct Seen {
    rules: Option<u64>,
    /// The hashes of the names of the nodes that may hold a pod.
    nodes: HashSet<u64>,
    /// By UID, the node of each pod that takes up room.
    occupants: HashMap<String, String>,
}

impl Room {
    pub fn observe(&mut self, facts: &Facts<'_, '_>, subset: usize, is_template_new: bool) {
        let Facts { spread, layout, template, .. } = *facts;
        let nodes = facts.nodes.all().filter(|node| template.may_hold(Some(subset), node));
        let occupants = facts.view.pods().filter(|pod| {
            pod.phase != Phase::Finished && layout.subset_of(&spread.id.name, pod) == Some(subset)
        });
        let now = Seen {
            rules: layout.hash(subset),
            nodes: nodes.map(|node| stable_hash(&node.id.name)).collect(),
            occupants: occupants
                .filter_map(|pod| Some((pod.uid.clone(), pod.node.clone()?)))
                .collect(),
        };
        let before = self.seen.as_ref().unwrap_or(&now);
        // A pod that went with its node, or from one that is being removed, has freed nothing.
        let has_freed = before.occupants.iter().any(|(uid, node)| {
            !now.occupants.contains_key(uid) && now.nodes.contains(&stable_hash(node))
        });
        let has_more_room = has_freed || !now.nodes.is_subset(&before.nodes);
        if has_more_room {
            self.changed = Some(facts.alarm.now);
        }
        self.is_edited = before.rules != now.rules;
        self.has_gained = has_more_room || (is_template_new && !now.nodes.is_empty());
        self.has_new_pod = now.occupants.keys().any(|uid| !before.occupants.contains_key(uid));
        self.has_news |= self.has_gained;
        self.is_proven |= self.has_new_pod;
        self.seen = Some(now);
    }

    /// A subset that closed before a whole wait may yet get a node from an autoscaler, if it is asked.
    pub fn note_closure(&mut self, is_early: bool) {
        (self.has_news, self.is_proven, self.probe_missing_since) = (is_early, false, None);
    }
}
