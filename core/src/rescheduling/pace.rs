//! How fast pods with outdated rules are deleted, to be made again.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::{
    clock::{Alarm, Clock},
    objects::{Kind, Pod},
};

/// The time between two deletions in the whole cluster, which makes 50 a second.
const SPACING: Duration = Duration::from_millis(20);
/// How many unused deletions can be saved up.
const BURST: u32 = 25;
/// The first pause after a replacement has turned out as outdated as its predecessor. Each further
/// pause is twice as long. `backon` 1 cannot do this doubling, because its backoff is not `Clone`, and
/// a step works on a copy of its memory.
const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(1);
/// An owner that has had no outdated pod for this long starts afresh.
const MEMORY: SignedDuration = SignedDuration::from_secs(60);

/// The rate limit on deletions, which all spreads share.
#[derive(Default)]
pub struct Budget {
    spent_until: Mutex<Option<Instant>>,
}

impl Budget {
    /// Grants up to `wanted` deletions. The caller must come back for the rest.
    pub fn take(&self, wanted: usize, clock: &impl Clock) -> usize {
        let now = clock.instant();
        let mut spent_until = self.spent_until.lock();
        let oldest = now.checked_sub(SPACING * BURST).unwrap_or(now);
        let since = spent_until.map_or(oldest, |until| until.max(oldest));
        let granted = wanted.min(((now - since).as_millis() / SPACING.as_millis()) as usize);
        *spent_until = Some(since + SPACING * granted as u32);
        granted
    }
}

/// Keeps us from deleting pods without end if something else, such as another webhook, makes every
/// replacement look outdated.
#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    /// By the owner's UID. Each pod of a StatefulSet has its own round, under the pod's name.
    rounds: HashMap<String, Round>,
}

#[derive(Clone, Debug)]
struct Round {
    /// A pod that was created after this is taken for a replacement.
    horizon: Timestamp,
    began: Timestamp,
    pause: SignedDuration,
    last_seen: Timestamp,
}

impl Pace {
    /// The items of `found` whose pod may be deleted now.
    pub fn limit<T>(
        &mut self,
        mut found: Vec<T>,
        pod: impl Fn(&T) -> &Pod,
        alarm: &Alarm,
    ) -> Vec<T> {
        let now = alarm.now;
        let mut newest = HashMap::<_, Timestamp>::new();
        for pod in found.iter().map(&pod) {
            let time = newest.entry(key(pod)).or_insert(pod.created);
            *time = pod.created.max(*time);
        }
        self.rounds.retain(|key, round| {
            newest.contains_key(key) || now.duration_since(round.last_seen) < MEMORY
        });
        for (key, horizon) in newest {
            let first = Round { horizon, began: now, pause: SignedDuration::ZERO, last_seen: now };
            let round = self.rounds.entry(key).or_insert(first);
            round.last_seen = now;
            if horizon > round.horizon && alarm.has_passed(round.began, round.pause) {
                (round.horizon, round.began) = (horizon, now);
                round.pause = round.pause.saturating_mul(2).max(FIRST_PAUSE);
            }
        }
        found.retain(|one| {
            self.rounds.get(&key(pod(one))).is_some_and(|round| pod(one).created <= round.horizon)
        });
        found
    }
}

fn key(pod: &Pod) -> String {
    match &pod.owner {
        Some(owner) if !pod.owner_kind().is_some_and(Kind::is_ordinal) => owner.uid.clone(),
        _ => pod.id.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeClock, at};

    #[test]
    fn fifty_pods_a_second_are_deleted() {
        let (budget, clock) = (Budget::default(), FakeClock::new());
        clock.advance(60.0);
        let granted = (0..=20).map(|_| budget.take(1000, clock.advance(0.1)));
        assert_eq!(granted.sum::<usize>(), BURST as usize + 100);
    }

    #[test]
    fn a_pod_that_always_comes_back_outdated_is_deleted_ever_less_often() {
        let mut pace = Pace::default();
        let (mut pod, mut deletions) = (Pod::default(), 0);
        for second in 1..=3600 {
            if !pace.limit(vec![&pod], |pod| pod, &Alarm::at(at(second))).is_empty() {
                (pod.created, deletions) = (at(second), deletions + 1);
            }
        }
        assert_eq!(deletions, 13);
    }
}
