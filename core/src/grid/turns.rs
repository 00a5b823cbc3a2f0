//! `maxUpdatingUnits`: whose turn it is to take a new pod template.

use std::collections::BTreeSet;

use super::{Set, StatefulGridSpec, UnitStatus};
use crate::{drain::DrainCause, hook::uses_peers, objects::scaled};

/// By default one unit in this many updates at once.
const DEFAULT_SHARE: usize = 10;

/// A wanted unit.
#[derive(Clone, Copy)]
pub struct Standing<'a> {
    pub unit: &'a str,
    pub set: Option<&'a Set>,
    /// Whether its StatefulSet has another pod template than the grid gives it.
    pub is_stale: bool,
    pub previous: Option<&'a UnitStatus>,
}

impl Standing<'_> {
    /// A turn is in the status before it is taken, so that no restart forgets a unit that is stuck.
    pub fn is_held(&self) -> bool {
        self.is_stale && !self.has_turn() && !self.is_empty()
    }

    /// One without pods has nothing to lose, and proves nothing.
    fn is_empty(&self) -> bool {
        self.set.is_some_and(|set| set.replicas == 0)
    }

    fn has_turn(&self) -> bool {
        self.previous.is_some_and(|status| status.has_turn)
    }

    fn is_available(&self) -> bool {
        self.set.is_some_and(|set| set.available == set.replicas)
    }

    fn is_through(&self) -> bool {
        !self.is_stale
            && self
                .set
                .is_some_and(|set| set.is_observed && [set.pods, set.updated] == [set.replicas; 2])
            && self.is_available()
            && self.previous.is_none_or(|status| status.drain.is_none())
    }
}

/// The units that have a turn now. One keeps it until it is available with the present template,
/// so it is also the first to get a revert. One that is down would hold up the rest, and comes last.
pub fn turns<'a>(spec: &StatefulGridSpec, units: &[Standing<'a>]) -> BTreeSet<&'a str> {
    let most = spec.max_updating_units.as_ref().and_then(|most| scaled(most, units.len() as u64));
    let mut most = most.map_or(units.len().div_ceil(DEFAULT_SHARE), |most| most as usize);
    // A unit's only pod is drained towards the other units, so one of those must stay out of it.
    let sizes = units.iter().filter_map(|one| Some(one.set?.replicas)).filter(|size| *size > 0);
    let names_peers = spec.drain.as_ref().is_some_and(|drain| uses_peers(&drain.hook.steps));
    if names_peers && spec.drains_on(DrainCause::Update) && sizes.clone().all(|size| size == 1) {
        most = most.min(sizes.count().saturating_sub(1));
    }
    let mut waiting: Vec<_> = units.iter().filter(|one| one.is_held()).collect();
    let goes_on =
        |one: &&Standing<'_>| !one.is_through() || (one.is_empty() && !waiting.is_empty());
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

    /// Each unit is `s` for stale or `n` for new, then perhaps `!` for down, `0` for empty and `*` for a turn.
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
        let all = facts.iter().map(|(unit, is_stale, set, status)| Standing {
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
