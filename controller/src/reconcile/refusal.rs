//! Noticing that the API server keeps refusing a target's pods.

use std::time::Duration;

use spread_core::{
    condition::Verdict,
    objects::{Kind, Target, Workload},
    status::refusal,
};
use spread_shared::cluster::Error;
use tokio::time::Instant;

use super::{Next, pass::Pass};
use crate::{Actions, store::View};

/// A refusal lasts once an owner has gained no pod for this long. It has tried ten times by then.
const LASTING: Duration = Duration::from_secs(4);
/// The first and the longest pause between two reads of its events.
const PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));

#[derive(Default)]
pub struct Refusal {
    stall: Option<Stall>,
    verdict: Option<Verdict>,
}

struct Stall {
    /// The spread's generation, how many pods were missing, and how many were ready.
    state: (i64, u64, usize),
    due: Instant,
    pause: Duration,
}

impl Refusal {
    pub fn verdict(&self) -> Option<&Verdict> {
        self.verdict.as_ref()
    }

    /// A custom kind's controller may not say what refused the pods whose records have expired.
    pub fn note_expiry<C>(&mut self, pass: &Pass<'_, C>) {
        if pass.policy.target.kind.is_custom() && self.stall.is_some() {
            let why = format!(
                "Admitted pods never appeared; the controller of {} knows why",
                pass.policy.target
            );
            self.verdict.get_or_insert(Verdict::no("PodsRefused", why));
        }
    }

    pub async fn check<C: Actions>(&mut self, pass: &Pass<'_, C>, view: &View, next: &mut Next) {
        let short = short_owners(pass, view);
        if short.is_empty() {
            *self = Self::default();
            return;
        }
        let missing = short.iter().map(|(_, _, missing)| missing).sum();
        let ready = view.pods.iter().filter(|pod| pod.is_ready()).count();
        let state = (pass.spread.generation, missing, ready);
        let first_due = Instant::now() + LASTING;
        let stall = self.stall.get_or_insert(Stall { state, due: first_due, pause: PAUSES.0 });
        if stall.state != state {
            // A new spec may have mended it. So may whatever let a pod through.
            let is_edited = stall.state.0 != state.0;
            let has_gained = missing < stall.state.1 && self.verdict.is_none();
            let due = if is_edited || has_gained { first_due } else { stall.due.min(first_due) };
            *stall = Stall { state, due, pause: PAUSES.0 };
            self.verdict.take_if(|_| is_edited);
        }
        if stall.due <= Instant::now() {
            match words(pass, view, &short).await {
                Ok(None) if pass.policy.target.kind.is_custom() => {}
                Ok(found) => self.verdict = found,
                Err(error) => {
                    tracing::warn!(spread = %pass.spread.id, %error, "cannot read why pods are missing")
                }
            }
            stall.due = Instant::now() + stall.pause;
            stall.pause = (stall.pause * 2).min(PAUSES.1);
        }
        next.by(stall.due);
    }
}

/// The owners that may be being refused, each with the number of pods that it lacks.
fn short_owners<'a, C>(pass: &Pass<'_, C>, view: &'a View) -> Vec<(Target, &'a Workload, u64)> {
    let target = &pass.policy.target;
    let short = view.owners.iter().filter_map(|owner| {
        let is_target = view.target.as_ref().is_some_and(|target| target.uid == owner.uid);
        // A ReplicaSet says when it is refused. The others may just be taking their time.
        let (kind, has) = match is_target {
            _ if owner.failing => (Kind::ReplicaSet, owner.counted),
            true if target.kind.is_custom() => {
                (target.kind.clone(), view.pods.iter().filter(|pod| pod.is_active()).count() as u64)
            }
            true if target.kind != Kind::ReplicaSet => (target.kind.clone(), owner.counted),
            _ => return None,
        };
        let missing = owner.wants.saturating_sub(has);
        let pods = view.pods.iter().map(|pod| &**pod);
        let is_short = missing > 0
            && owner.wants != Workload::UNBOUNDED
            && !refusal::awaits_a_pod(owner, pods);
        is_short.then(|| (Target { kind, name: owner.id.name.clone() }, &**owner, missing))
    });
    short.collect()
}

async fn words<C: Actions>(
    pass: &Pass<'_, C>,
    view: &View,
    short: &[(Target, &Workload, u64)],
) -> Result<Option<Verdict>, Error> {
    let cluster = &pass.context.ledger.cluster;
    for (target, owner, _) in short {
        let events = match cluster.failed_creates(owner).await {
            Err(Error::Refused(_)) if owner.failing => Vec::new(),
            events => events?,
        };
        let mut manifest = None;
        if owner.failing {
            manifest = cluster.manifest(&owner.id.namespace, target).await?;
        }
        let pods = view.pods.iter().filter(|pod| pod.is_owned_by(&owner.uid));
        let newest = pods.map(|pod| pod.created).max();
        let manifest = manifest.unwrap_or_default();
        if let Some(words) = refusal::words(owner, &manifest, &events, newest) {
            return Ok(Some(Verdict::no(
                "PodsRefused",
                format!("{target} cannot create pods: {words}"),
            )));
        }
    }
    Ok(None)
}
