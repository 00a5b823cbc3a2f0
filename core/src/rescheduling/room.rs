//! Noticing that a subset has gained room, and that a pod has got a node there.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;

use super::{Facts, zones::NEXT_NODE};
use crate::{objects::Phase, spread::stable_hash};

/// What has happened in one subset.
#[derive(Clone, Debug, Default)]
pub(super) struct Room {
    seen: Option<Seen>,
    /// Whether the subset's own rules were edited since the last step.
    pub is_edited: bool,
    /// Whether the subset gained a node or room since the last step, or the target's template changed.
    pub has_gained: bool,
    /// Whether a pod got a node in the subset since the last step.
    pub has_new_pod: bool,
    /// When the subset last gained a node or room.
    pub changed: Option<Timestamp>,
    /// When the latest run of such gains began. A pause of [`NEXT_NODE`] ends a run.
    pub gaining_since: Option<Timestamp>,
    /// Whether something has happened since the subset closed that makes a probe worth a try.
    pub has_news: bool,
    /// Whether a pod got a node in the subset since it closed.
    pub is_proven: bool,
    /// Since when a probe that admission has sent has been missing.
    pub probe_missing_since: Option<Timestamp>,
}

#[derive(Clone, Debug)]
struct Seen {
    rules: Option<u64>,
    /// The hashes of the names of the nodes that would take a pod.
    nodes: HashSet<u64>,
    /// By UID, the node of each pod that takes up room.
    occupants: HashMap<String, String>,
}

impl Room {
    pub fn observe(&mut self, facts: &Facts<'_, '_>, subset: usize, is_template_new: bool) {
        let Facts { spread, layout, template, .. } = *facts;
        let nodes = facts.nodes.all().filter(|node| template.would_take(Some(subset), node));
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
        // A pod that has left frees room only if its node is still there and still takes pods.
        let has_freed = before.occupants.iter().any(|(uid, node)| {
            !now.occupants.contains_key(uid) && now.nodes.contains(&stable_hash(node))
        });
        let has_more_room = has_freed || !now.nodes.is_subset(&before.nodes);
        if has_more_room {
            let now = facts.alarm.now;
            if self.changed.replace(now).is_none_or(|last| now.duration_since(last) > NEXT_NODE) {
                self.gaining_since = Some(now);
            }
        }
        self.is_edited = before.rules != now.rules;
        self.has_gained = has_more_room || (is_template_new && !now.nodes.is_empty());
        self.has_new_pod = now.occupants.keys().any(|uid| !before.occupants.contains_key(uid));
        self.has_news |= self.has_gained;
        self.is_proven |= self.has_new_pod;
        self.seen = Some(now);
    }

    /// Starts afresh after a closure. If the subset closed early, its autoscaler has not had a whole
    /// wait to add a node, so a probe is worth a try at once.
    pub(crate) fn note_closure(&mut self, is_early: bool) {
        (self.has_news, self.is_proven, self.probe_missing_since) = (is_early, false, None);
    }
}
