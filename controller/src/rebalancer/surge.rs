//! The strategy Surge: release, wait for the replacement, then drain and evict, or else put back.

use std::{sync::Arc, time::Duration};

use jiff::SignedDuration;
use spread_core::{
    clock::Clock,
    condition::Verdict,
    drain::{Drain, DrainPhase},
    objects::{Id, Kind, Pod, Release, Target},
    placement::PodChange,
    rebalancer::{
        SpreadSnapshot, Strategy, Surge, moving,
        surge::{Facts, Step},
    },
};
use spread_shared::cluster::{Error, Result};

use super::{Reconcile, released};
use crate::{
    cluster::Resources,
    extension::{drain::Progress, removal},
};

/// Nothing tells when a replacement has been ready for long enough.
const TICK: Duration = Duration::from_millis(500);

impl<C: Resources> Reconcile<'_, C> {
    /// Takes each move of a wave one step further.
    pub(super) async fn surge(
        &mut self,
        mut surge: Surge,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
        min_ready: SignedDuration,
    ) -> Result<Verdict> {
        let (scope, context) = (self.scope, self.scope.context);
        let (set, siblings, moving_pods) = {
            let store = context.store.read();
            let set = Target { kind: Kind::ReplicaSet, name: surge.replica_set.clone() };
            let set = store.workload(&scope.id.namespace, &set).cloned();
            let siblings =
                Vec::from_iter(set.iter().flat_map(|set| store.pods.children(&set.uid)).cloned());
            let named =
                surge.moves.iter().filter_map(|one| store.pods.get(&scope.sibling(&one.pod)));
            (set, siblings, Vec::from_iter(named.cloned()))
        };
        let (siblings, moving_pods) = (&active(&siblings), &active(&moving_pods));
        let is_doomed = |pod: &&&Pod| {
            let store = context.store.read();
            pod.node.as_ref().is_some_and(|name| {
                store.nodes.get(&Id::new("", name)).is_none_or(|node| !node.usable)
            })
        };
        let doomed = &Vec::from_iter(siblings.iter().filter(is_doomed).map(|pod| pod.uid.as_str()));
        let goes_on = self.halt.is_none() && self.spec.strategy == Some(Strategy::Surge);
        let facts = &Facts {
            snapshot: snapshot.filter(|_| goes_on),
            replica_set: set.as_deref(),
            siblings,
            moving: moving_pods,
            doomed,
            min_ready,
            node_wait: context.node_wait,
            now: scope.now,
        };
        let before = surge.clone();
        let drains = self.status.take_drains();
        for step in surge.advance(facts) {
            match self.take(step, &mut surge, snapshot).await {
                // The pod has changed or gone. The watch will say which.
                Err(Error::Conflict | Error::NotFound) => {}
                taken => taken?,
            }
        }
        for mut drain in drains {
            let is_refused = self.is_refused(&drain);
            let is_wanted = surge.may_drain(&drain.uid, facts);
            match self.advance(&mut drain, snapshot, is_wanted, true).await? {
                Progress::Remove(pod) if pod.released.is_some() && surge.may_evict() => {
                    let answer =
                        removal::evict_unchanged(scope, &pod, "its replacement is available").await;
                    self.mover.drainer(&drain).note_budget(scope, &mut drain, answer);
                }
                Progress::Finished => {
                    let was_undone = drain.phase == DrainPhase::Undoing;
                    surge.drain_ended(
                        &drain.uid,
                        was_undone,
                        is_refused.then_some("its eviction was refused"),
                        scope.now,
                    );
                    if !was_undone {
                        self.finish(&drain, None);
                    }
                    continue;
                }
                _ => {}
            }
            self.status.push_drain(drain);
        }

        scope.requeue_in(if surge == before { TICK } else { Duration::ZERO });
        let mut verdict = self.status.drain.as_ref().map(moving).or_else(|| surge.verdict());
        if let Some((verdict, why)) = verdict.as_mut().zip(
            siblings
                .iter()
                .find_map(|pod| pod.unschedulable.as_ref().filter(|_| pod.is_unschedulable())),
        ) {
            verdict.message += &format!(". The scheduler says: {why}");
        }
        self.status.surge = Some(surge).filter(|surge| !surge.moves.is_empty());
        Ok(verdict.unwrap_or_else(super::settling))
    }

    async fn take(
        &mut self,
        step: Step<'_>,
        surge: &mut Surge,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
    ) -> Result {
        let (context, now) = (self.scope.context, self.scope.now);
        match step {
            Step::Release(pod) => {
                let patch = snapshot.and_then(|snapshot| Release::begin(pod, snapshot.target));
                let done = match patch {
                    Some(patch) => released::patch(context, pod, patch).await,
                    None => Err(Error::Refused("it has no pod-template-hash".into())),
                };
                let Err(Error::Refused(why)) = done else { return done };
                surge.give_up(&pod.uid, Some(&format!("it cannot be released: {why}")), now);
            }
            Step::Drain(pod, one) => {
                self.is_calling = true;
                let drain = Drain::new(pod, DrainPhase::Draining, now);
                self.status.push_drain(Drain { from: one.from, to: Some(one.to), ..drain });
            }
            Step::Retire(pod) => drop(context.change_pod(pod, PodChange::Retire).await?),
            Step::Restore(pod) => released::restore(context, pod).await?,
            Step::Reinstate(pod) => {
                drop(context.change_pod(pod, PodChange::Reinstate { cost: None }).await?)
            }
            Step::End(one) => {
                self.scope.publish(self.status.end(self.spec, &one.describe(), one.outcome(), now))
            }
        }
        Ok(())
    }
}

fn active(pods: &[Arc<Pod>]) -> Vec<&Pod> {
    pods.iter().map(|pod| &**pod).filter(|pod| pod.is_active()).collect()
}
