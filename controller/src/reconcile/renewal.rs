//! How fast pods with outdated rules are made again, and finding those whose spread is gone.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use spread_core::{
    objects::{Id, Kind, Pod},
    rescheduling::renewal::{self, Outdated},
    timers::RECOUNT_PAUSES,
};
use spread_shared::cluster::Error;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Context, Next};
use crate::Actions;

/// One deletion per this long in the whole cluster: 50 a second.
const SPACING: Duration = Duration::from_millis(20);
/// As many as can be saved up.
const BURST: u32 = 25;
/// The first pause after a replacement has come back as outdated as its predecessor. It doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// An owner that has had no outdated pod for this long starts afresh.
const MEMORY: Duration = Duration::from_secs(60);

/// The deletions that all spreads share.
#[derive(Default)]
pub struct Budget {
    spent_until: Mutex<Option<Instant>>,
}

impl Budget {
    /// Grants up to this many.
    fn take(&self, wanted: usize) -> usize {
        let (now, mut spent_until) = (Instant::now(), self.spent_until.lock());
        let oldest = now.checked_sub(SPACING * BURST).unwrap_or(now);
        let since = spent_until.map_or(oldest, |until| until.max(oldest));
        let granted = wanted.min(((now - since).as_millis() / SPACING.as_millis()) as usize);
        *spent_until = Some(since + SPACING * granted as u32);
        granted
    }
}

/// Keeps us from deleting without end where something else, such as another webhook, makes every
/// replacement look outdated.
#[derive(Default)]
pub struct Pace {
    /// By the owner's UID, or the name of a StatefulSet's pod.
    rounds: HashMap<String, Round>,
}

struct Round {
    /// A pod that was created after this is taken for a replacement.
    horizon: Timestamp,
    not_before: Instant,
    pause: Duration,
    last_seen: Instant,
}

impl Pace {
    /// Those that may be deleted now.
    pub fn limit<'p>(
        &mut self,
        mut found: Vec<Outdated<'p>>,
        budget: &Budget,
        next: &mut Next,
    ) -> Vec<Outdated<'p>> {
        let now = Instant::now();
        let mut newest = HashMap::<_, Timestamp>::new();
        for (pod, _) in &found {
            let time = newest.entry(key(pod)).or_insert(pod.created);
            *time = pod.created.max(*time);
        }
        self.rounds.retain(|key, round| newest.contains_key(key) || now < round.last_seen + MEMORY);
        for (key, horizon) in newest {
            let first = Round { horizon, not_before: now, pause: FIRST_PAUSE, last_seen: now };
            let round = self.rounds.entry(key).or_insert(first);
            round.last_seen = now;
            if horizon > round.horizon && now < round.not_before {
                next.by(round.not_before);
            } else if horizon > round.horizon {
                (round.horizon, round.not_before) = (horizon, now + round.pause);
                round.pause *= 2;
            }
        }
        found.retain(|(pod, _)| {
            self.rounds.get(&key(pod)).is_some_and(|round| pod.created <= round.horizon)
        });
        let granted = budget.take(found.len());
        if granted < found.len() {
            found.truncate(granted);
            next.by(now);
        }
        found
    }
}

fn key(pod: &Pod) -> String {
    match &pod.owner {
        Some(owner) if !pod.owner_kind().is_some_and(Kind::is_ordinal) => owner.uid.clone(),
        _ => pod.id.to_string(),
    }
}

/// Deletes the pods that wait under the rules of a spread which no longer looks after them.
pub async fn sweep<C: Actions>(context: Arc<Context<C>>) {
    context.synced().await;
    let mut pace = Pace::default();
    loop {
        let mut next = Next::default();
        let pods: Vec<_> =
            context.store.read().pods.all().filter(|pod| pod.is_unschedulable()).cloned().collect();
        let found = pods.iter().filter_map(|pod| Some((&**pod, context.abandonment(pod)?)));
        for (pod, _) in pace.limit(found.collect(), &context.renewals, &mut next) {
            match delete_if_abandoned(&context, pod).await {
                Ok(()) | Err(Error::NotFound) => {}
                Err(Error::Conflict) => next.by(Instant::now()),
                Err(error) => {
                    tracing::warn!(pod = %pod.id, %error, "cannot delete a pod whose spread is gone");
                    next.by(Instant::now() + MEMORY);
                }
            }
        }
        sleep(RECOUNT_PAUSES.0).await;
        match next.at {
            Some(at) => drop(timeout_at(at, context.abandoned.notified()).await),
            None => context.abandoned.notified().await,
        }
    }
}

/// Our cache may lack a spread that has only just been applied.
async fn delete_if_abandoned<C: Actions>(context: &Context<C>, pod: &Pod) -> Result<(), Error> {
    let Some(matched) = &pod.matched else { return Ok(()) };
    let spread = context.ledger.cluster.spread(&Id::new(&pod.id.namespace, &matched.name)).await?;
    match renewal::abandoned(pod, spread.as_ref()) {
        Some(why) => context.delete_pod(pod, why).await,
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn created_at(second: i64) -> Pod {
        Pod { created: Timestamp::from_second(second).unwrap(), ..Pod::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn fifty_pods_a_second_are_deleted() {
        let (budget, mut granted) = (Budget::default(), 0);
        advance(MEMORY).await;
        for _ in 0..=20 {
            granted += budget.take(1000);
            advance(Duration::from_millis(100)).await;
        }
        assert_eq!(granted, BURST as usize + 100);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_that_always_comes_back_outdated_is_deleted_ever_less_often() {
        let (mut pace, budget, mut pod) = (Pace::default(), Budget::default(), created_at(0));
        let mut deletions = 0;
        for second in 1..=3600 {
            advance(Duration::from_secs(1)).await;
            if !pace.limit(vec![(&pod, "")], &budget, &mut Next::default()).is_empty() {
                (pod, deletions) = (created_at(second), deletions + 1);
            }
        }
        assert_eq!(deletions, 13);
    }
}
