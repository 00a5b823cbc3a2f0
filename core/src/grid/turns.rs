//! `maxUpdatingUnits`: whose turn it is to take a new pod template.

use std::collections::BTreeSet;

use super::{Set, StatefulGridSpec, UnitStatus};
use crate::{drain::DrainCause, hook::uses_peers, objects::scaled};

/// By default one unit in this many updates at once.
const DEFAULT_SHARE: usize = 10;

/// How far a wanted unit is with the grid's pod template.
#[derive(Clone, Copy)]
pub struct UnitRollout<'a> {
    pub unit: &'a str,
    pub set: Option<&'a Set>,
    /// Whether the unit's StatefulSet has another pod template than the grid would give it.
    pub is_stale: bool,
    pub previous: Option<&'a UnitStatus>,
}

impl UnitRollout<'_> {
    /// A turn counts only once it is in the stored status. Otherwise a controller that restarts could
    /// forget a unit that is stuck in its update, and go on to the next.
    pub(crate) fn awaits_turn(&self) -> bool {
        self.is_stale && !self.has_turn() && !self.is_empty()
    }

    /// A unit without pods needs no turn, since a bad template cannot harm it. Nor does such a unit
    /// show that a template works.
    fn is_empty(&self) -> bool {
        self.set.is_some_and(|set| set.replicas == 0)
    }

    fn has_turn(&self) -> bool {
        self.previous.is_some_and(|status| status.has_turn)
    }

    fn is_available(&self) -> bool {
        self.set.is_some_and(|set| set.available == set.replicas)
    }

    fn is_updated(&self) -> bool {
        !self.is_stale
            && self
                .set
                .is_some_and(|set| set.is_observed && [set.pods, set.updated] == [set.replicas; 2])
            && self.is_available()
            && self.previous.is_none_or(|status| status.drain.is_none())
    }
}

/// The units that have a turn now. A unit keeps its turn until it is available with the current
/// template, so it is also the first to get a revert. A unit that is already down might never finish
/// its turn, so it gets one last.
pub(crate) fn turns<'a>(spec: &StatefulGridSpec, units: &[UnitRollout<'a>]) -> BTreeSet<&'a str> {
    let most = spec.max_updating_units.as_ref().and_then(|most| scaled(most, units.len() as u64));
    let mut most = most.map_or(units.len().div_ceil(DEFAULT_SHARE), |most| most as usize);
    // If every unit has one pod, a drained pod's work can only go to another unit. So at least one unit
    // must not be updating.
    let sizes = units.iter().filter_map(|one| Some(one.set?.replicas)).filter(|size| *size > 0);
    let names_peers = spec.drain.as_ref().is_some_and(|drain| uses_peers(&drain.hook.steps));
    if names_peers && spec.drains_on(DrainCause::Update) && sizes.clone().all(|size| size == 1) {
        most = most.min(sizes.count().saturating_sub(1));
    }
    let mut waiting: Vec<_> = units.iter().filter(|one| one.awaits_turn()).collect();
    let goes_on =
        |one: &&UnitRollout<'_>| !one.is_updated() || (one.is_empty() && !waiting.is_empty());
    let mut turns: BTreeSet<_> =
        units.iter().filter(|one| one.has_turn()).filter(goes_on).map(|one| one.unit).collect();
    waiting.sort_by_key(|one| !one.is_available());
    let room = most.max(1).saturating_sub(turns.len());
    turns.extend(waiting.iter().take(room).map(|one| one.unit));
    turns
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each unit is `s` for stale or `n` for new, followed by `!` if it is down, `0` if it is empty,
    /// and `*` if it has a turn.
    fn next(most: serde_json::Value, units: &str) -> String {
        let spec =
            serde_json::from_value(json!({"template": {}, "maxUpdatingUnits": most})).unwrap();
        let facts = units.split(' ').zip(["a", "b", "c", "d"]).map(|(marks, unit)| {
            let size = u64::from(!marks.contains('0'));
            let available = size * u64::from(!marks.contains('!'));
            let set = Set {
                replicas: size,
                pods: size,
                updated: size,
                available,
                is_observed: true,
                ..Set::default()
            };
            (
                unit,
                marks.starts_with('s'),
                set,
                UnitStatus { has_turn: marks.contains('*'), ..UnitStatus::default() },
            )
        });
        let facts: Vec<_> = facts.collect();
        let all = facts.iter().map(|(unit, is_stale, set, status)| UnitRollout {
            unit,
            set: Some(set),
            is_stale: *is_stale,
            previous: Some(status),
        });
        turns(&spec, &Vec::from_iter(all)).into_iter().collect()
    }

    #[test]
    fn a_unit_keeps_its_turn_until_it_is_available_and_one_that_is_down_comes_last() {
        for (units, expected) in [
            ("s s s", "a"),
            ("n* s s", "b"),
            ("n!* s s", "a"),
            ("s!* n n", "a"),
            ("s! s s", "b"),
            ("s! n* n", "a"),
            ("n! s s", "b"),
            ("n n n*", ""),
            ("n0* s s", "a"),
            ("n0* n n", ""),
            ("s0 s s", "b"),
        ] {
            assert_eq!(
                [json!(1), json!(null)].map(|most| next(most, units)),
                [expected; 2],
                "{units}"
            );
        }
        assert_eq!(next(json!("50%"), "n!* s s s"), "ab");
    }
}
