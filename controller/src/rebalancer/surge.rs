//! Carrying out a surge: create the replacement, drain the old pod, and have the new one join.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use serde_json::Value;
use spread_core::{
    clock::Clock,
    drain::{Drain, DrainPhase, OnTimeout},
    objects::{Kind, Nodes, Pod, Replacement, Target, Workload},
    placement::{PodChange, TemplateFit},
    rebalancer::{
        DRAIN_TIMED_OUT, Mobility, SpreadSnapshot, SurgePhase,
        evacuation::Demand,
        surge::{Facts, Step},
    },
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::Reconcile;
use crate::{
    context::Context,
    extension::{drain::Progress, removal},
};

/// Nothing tells when a replacement has been ready for long enough.
const TICK: Duration = Duration::from_millis(500);
/// The watch has brought a pod that we created by then, unless it is gone again.
const SEEN: Duration = Duration::from_secs(10);
/// A quota has counted a pod's end by then.
const QUOTA_LAG: Duration = Duration::from_secs(2);

/// The attempts to create one replacement.
pub struct Creation {
    next: Instant,
    /// Since when it has been refused, although no pod of the workload was about to free some quota.
    refused_since: Option<Instant>,
}

impl Reconcile<'_> {
    /// Takes each move of the surge one step further, if there is one. Returns what any of them is stuck on.
    pub(super) async fn surge(
        &mut self,
        snapshot: Option<(SpreadSnapshot<'_, '_>, &TemplateFit)>,
        demand: Option<Demand<'_>>,
        nodes: &Nodes<'_>,
        mobility: Mobility,
    ) -> Result<Option<String>> {
        let (scope, context) = (self.scope, self.scope.context);
        let Some(before) = self.status.surge.clone() else { return Ok(None) };
        let target = Target { kind: Kind::ReplicaSet, name: before.replica_set.clone() };
        let (set, stored) = self.read_pods(&target);
        // The survey must have seen the very pods that are judged by it.
        let pods = snapshot.map_or_else(
            || Vec::from_iter(stored.iter().map(|pod| &**pod)),
            |(one, _)| one.pods.to_vec(),
        );
        let facts = &Facts {
            snapshot: snapshot.filter(|_| self.halt.is_none()),
            surges: self.spec.surges(),
            demand,
            replica_set: set.as_deref(),
            pods: &Vec::from_iter(pods.iter().copied().filter(|pod| pod.is_active())),
            nodes,
            notices: &context.settings.termination_taints,
            mobility,
            is_brief: self.status.autoscaled_size.is_some(),
            node_wait: context.node_wait(),
            now: scope.now,
        };
        // A drain that begins now is acted on once it is in the status.
        let begun = Vec::from_iter(self.status.drains().map(|drain| drain.uid.clone()));
        let mut creates = Vec::new();
        for step in self.status.advance_surge(facts) {
            let taken = match step {
                Step::Create { old, name, mark } => {
                    creates.push((old, name, mark));
                    Ok(())
                }
                Step::TakeOver { new, spare } => join(context, spare, new).await,
                Step::Discard(pod) => context.discard(pod).await,
                // A refusal is tried again, until the step is a deletion.
                Step::Evict(pod) => {
                    removal::evict(scope, pod, "its move is taken back").await.or(Ok(()))
                }
                Step::Reinstate(pod) => {
                    context.change_pod(pod, PodChange::Reinstate { cost: None }).await.map(drop)
                }
                Step::End(one) if one.evacuates => {
                    self.status.retry_evacuation(&one, scope.now);
                    Ok(())
                }
                Step::End(one) => {
                    scope.publish(self.status.end(
                        self.spec,
                        &one.describe(),
                        one.outcome(),
                        scope.now,
                    ));
                    Ok(())
                }
            };
            if_unchanged(taken)?;
        }
        if let Some((snapshot, _)) = facts.snapshot {
            self.create(creates, &target, snapshot).await?;
        }
        let mut may_join = true;
        for mut drain in self.take_drains(true) {
            let is_new = !begun.contains(&drain.uid);
            self.is_calling |= is_new;
            if is_new && self.spec.drain.is_none() {
                drain.phase = DrainPhase::Removing;
            }
            if is_new
                || self
                    .drain(&mut drain, snapshot.map(|(one, _)| one), facts, &mut may_join)
                    .await?
            {
                self.status.push_drain(drain);
            }
        }
        scope.requeue_in(if self.status.surge == Some(before) { TICK } else { Duration::ZERO });
        let stuck_on = |one| {
            let pending = facts.new_pod(one).filter(|pod| pod.is_unschedulable());
            let words = pending.and_then(|pod| pod.unschedulable.as_ref());
            let obstacle = || facts.obstacle(one).map(|why| format!("It waits, since {why}"));
            words.map(|words| format!("The scheduler says: {words}")).or_else(obstacle)
        };
        Ok(self.status.surging().find_map(stuck_on))
    }

    /// The ReplicaSet, and the pods of the moves. They are found without the spread, which may be gone.
    fn read_pods(&self, set: &Target) -> (Option<Arc<Workload>>, Vec<Arc<Pod>>) {
        let store = self.scope.context.store.read();
        let set = store.workload(&self.scope.id.namespace, set).cloned();
        let pods = match &set {
            Some(set) => store.pods.children(&set.uid).cloned().collect(),
            None => {
                let names =
                    self.status.surging().flat_map(|one| one.replacement.iter().chain([&one.pod]));
                names
                    .filter_map(|name| store.pods.get(&self.scope.sibling(name)))
                    .cloned()
                    .collect()
            }
        };
        (set, pods)
    }

    async fn create(
        &mut self,
        mut wanted: Vec<(&Pod, String, Replacement)>,
        set: &Target,
        snapshot: SpreadSnapshot<'_, '_>,
    ) -> Result {
        let (scope, context, namespace) =
            (self.scope, self.scope.context, &self.scope.id.namespace);
        wanted.retain(|(_, name, _)| {
            self.mover.creates.get(name).is_none_or(|one| scope.has_reached(one.next))
        });
        if wanted.is_empty() {
            return Ok(());
        }
        let Some(set) = scope.cluster().manifest(namespace, set).await? else { return Ok(()) };
        let create = async |(old, name, mark): &(&Pod, String, Replacement)| {
            let mut template = set["spec"]["template"].clone();
            let is_pinned = snapshot.zones.pin(old, &mut template);
            let pod: Value = Replacement { is_pinned, ..mark.clone() }.manifest(
                name,
                &template,
                snapshot.target,
            );
            // A create that a quota refuses would leave a record, which holds a slot for a while.
            scope.cluster().try_pod(namespace, &pod).await?;
            context.write("create", &Query::pods(namespace), Write::Create(pod)).await
        };
        let answers = join_all(wanted.iter().map(create)).await;
        let (now, frees_quota) = (scope.instant(), snapshot.pods.iter().any(|pod| pod.terminating));
        for ((old, name, _), answer) in wanted.into_iter().zip(answers) {
            let creation = self
                .mover
                .creates
                .entry(name)
                .or_insert(Creation { next: now, refused_since: None });
            creation.next = now
                + if matches!(answer, Ok(_) | Err(Error::Conflict)) { SEEN } else { QUOTA_LAG / 2 };
            match answer {
                Err(Error::Refused(why)) if !frees_quota => {
                    if *creation.refused_since.get_or_insert(now) + QUOTA_LAG <= now {
                        self.status.fail_surge(
                            &old.uid,
                            &format!("its replacement was refused: {why}"),
                            scope.now,
                        );
                    }
                }
                Err(Error::Unavailable(why)) => {
                    tracing::warn!(why, "cannot create a replacement yet")
                }
                _ => creation.refused_since = None,
            }
        }
        Ok(())
    }

    /// Takes a move's drain one step further, and returns whether it goes on.
    async fn drain(
        &mut self,
        drain: &mut Drain,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
        facts: &Facts<'_, '_>,
        may_join: &mut bool,
    ) -> Result<bool> {
        let scope = self.scope;
        // Unlike a pod that stays undrained, an extra pod cannot wait for a hook for ever.
        let blocking =
            self.spec.drain.as_ref().filter(|hook| hook.on_timeout != Some(OnTimeout::Proceed));
        if drain.phase == DrainPhase::Draining
            && blocking.is_some_and(|hook| drain.has_timed_out(hook, scope.now))
        {
            self.status.fail_surge(&drain.uid, DRAIN_TIMED_OUT, scope.now);
        } else if self.is_refused(drain) {
            let why = drain.message.as_deref().unwrap_or("its eviction was refused");
            self.status.fail_surge(&drain.uid, why, scope.now);
        }
        let Some(surge) = self.status.surge.clone() else { return Ok(false) };
        let Some(one) = surge.moves.iter().find(|one| one.uid == drain.uid) else {
            return Ok(false);
        };
        let is_waiting = facts.new_pod(one).map(|new| new.replaces().is_some());
        if facts.old_pod(one).is_none() && drain.phase != DrainPhase::Undoing {
            // No later pod has its name, so there is nothing to undo.
            if is_waiting != Some(true) {
                self.end_drain(drain);
            }
            return Ok(is_waiting == Some(true));
        } else if is_waiting == Some(false) && one.phase == SurgePhase::Leaving {
            // It is the ReplicaSet's turn.
            return Ok(true);
        }
        match self.advance(drain, snapshot, one.wants_drain(drain, facts), false).await? {
            Progress::Remove(pod) if *may_join => {
                let swap = match facts.swap(&surge, one) {
                    Ok(None) => return Ok(true),
                    // The ReplicaSet consults no disruption budget, and that counts the replacement already.
                    Ok(Some(both)) => removal::may_evict(scope, &pod).await.map(|()| both),
                    Err(why) => Err(why),
                };
                self.mover.drainer(drain).note_budget(scope, drain, swap.clone().map(drop));
                if let Ok((old, new)) = swap {
                    let has_joined = if_unchanged(join(scope.context, Some(old), new).await)?;
                    *may_join = has_joined && !facts.are_zones_binding();
                }
            }
            Progress::Finished => return Ok(false),
            _ => {}
        }
        Ok(true)
    }

    /// Ends the move of a drained pod that has gone.
    fn end_drain(&mut self, drain: &Drain) {
        self.scope.context.metrics.drains.get_or_create(&[("outcome", "removed")]).inc();
        if self.status.finish_surge(&drain.uid).is_some_and(|one| !one.evacuates) {
            self.finish(drain, None);
        }
    }
}

/// Has the ReplicaSet take in a new pod and remove this one. It learns of both from one watch, and so in order.
async fn join(context: &Context, leaving: Option<&Pod>, new: &Pod) -> Result {
    let Some(patch) = new.replaces().and_then(|mark| mark.join(new)) else { return Ok(()) };
    if let Some(leaving) = leaving {
        context.change_pod(leaving, PodChange::Retire).await?;
    }
    context.change_pod(new, PodChange::Join(patch)).await?;
    tracing::info!(pod = %new.id, "a replacement has joined its ReplicaSet");
    Ok(())
}

/// Whether a write landed. If its pod has changed or gone instead, the watch will say so.
fn if_unchanged(written: Result) -> Result<bool> {
    match written {
        Err(Error::Conflict | Error::NotFound) => Ok(false),
        written => written.map(|()| true),
    }
}
