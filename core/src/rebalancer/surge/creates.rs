//! When the create of a replacement is repeated, and when its refusal ends the move.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::Create;
use crate::{
    clock::Clock,
    rebalancer::{RebalancerStatus, SpreadSnapshot, Step},
};

/// The watch reports a pod within this time of its create, unless the pod is gone again.
const WATCH_LAG: Duration = Duration::from_secs(10);
/// A quota stops counting a pod within this time of the pod's end.
const QUOTA_LAG: Duration = Duration::from_secs(2);
/// The pause after a create that failed. The move's own timeout ends the attempts.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// How the API server answered the create of a replacement.
#[derive(Clone, Debug, PartialEq)]
pub enum CreateOutcome {
    /// The pod was created, now or by an earlier attempt.
    Exists,
    Refused(String),
    NotFound,
    /// There was no answer, which says nothing about an earlier refusal.
    Unavailable,
}

/// By name, the attempts to create the replacements of the moves under way.
#[derive(Default)]
pub struct Creates(HashMap<String, Attempts>);

struct Attempts {
    next: Instant,
    /// Since when the create has been refused, although no pod of the workload was about to free some quota.
    refused_since: Option<Instant>,
}

impl Creates {
    pub(super) fn is_due(&self, name: &str, clock: &impl Clock) -> bool {
        self.0.get(name).is_none_or(|attempts| clock.has_reached(attempts.next))
    }

    pub(crate) fn retain_moves_of(&mut self, status: &RebalancerStatus) {
        self.0.retain(|name, _| status.surging().any(|one| one.replacement.as_ref() == Some(name)));
    }
}

impl<C: Clock> Step<'_, C> {
    /// Takes the answer to a create. A refusal that outlasts a quota's lag takes the move back.
    pub fn note_create(
        &mut self,
        create: Create<'_>,
        outcome: CreateOutcome,
        snapshot: &SpreadSnapshot<'_, '_>,
    ) {
        let now = self.clock.instant();
        let first = Attempts { next: now, refused_since: None };
        let attempts = self.memory.creates.0.entry(create.name).or_insert(first);
        attempts.next =
            now + if outcome == CreateOutcome::Exists { WATCH_LAG } else { RETRY_PAUSE };
        let frees_quota = snapshot.pods.iter().any(|pod| pod.terminating);
        match outcome {
            CreateOutcome::Refused(why) if !frees_quota => {
                if *attempts.refused_since.get_or_insert(now) + QUOTA_LAG <= now {
                    let why = format!("its replacement was refused: {why}");
                    self.status.fail_surge(&create.old.uid, &why, self.now);
                }
            }
            CreateOutcome::Unavailable => {}
            CreateOutcome::Exists | CreateOutcome::Refused(_) | CreateOutcome::NotFound => {
                attempts.refused_since = None
            }
        }
    }
}
