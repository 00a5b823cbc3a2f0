//! The requests of a surge: creating the replacement, draining the old pod, and having the replacement join.

use std::sync::Arc;

use futures::future::join_all;
use spread_core::{
    drain::Drain,
    objects::{Kind, Nodes, Pod, Target, Workload},
    placement::PodChange,
    rebalancer::{
        SpreadSnapshot,
        restore::Observed,
        surge::{Create, CreateOutcome, DrainNext, Facts, PodWrite, Swap},
    },
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::Reconcile;
use crate::{
    context::Context,
    extension::{Scope, drain::Progress, removal},
};

impl Reconcile<'_> {
    /// Takes each move of the surge one step further, if there is a surge. Returns what any move is stuck on.
    pub(super) async fn surge(
        &mut self,
        observed: Option<&Observed<'_, '_>>,
    ) -> Result<Option<String>> {
        let Some(before) = self.step.status.surge.clone() else { return Ok(None) };
        let target = Target { kind: Kind::ReplicaSet, name: before.replica_set.clone() };
        let (set, stored) = self.read_pods(&target);
        // The Rebalancer may have been given the spread of another workload.
        let observed = observed.filter(|observed| {
            let owner = set.as_ref().and_then(|set| set.owner.as_ref());
            owner.is_none_or(|owner| owner.uid == observed.snapshot.target.uid)
        });
        // The moves are judged by the survey, so they must see the very pods that the survey counted.
        let mut pods = match observed {
            Some(observed) => observed.snapshot.pods.to_vec(),
            None => stored.iter().map(|pod| &**pod).collect(),
        };
        pods.retain(|pod| pod.is_active());
        let no_nodes = Nodes::default();
        let facts = &self.step.surge_facts(observed, set.as_deref(), &pods, &no_nodes);

        let plan = self.step.plan_surge(facts);
        for write in plan.writes {
            has_landed(write_pod(self.scope, write).await)?;
        }
        if let Some((snapshot, _)) = &facts.snapshot {
            self.create(plan.creates, &target, snapshot).await?;
        }
        self.advance_surge_drains(observed, facts).await?;
        self.step.requeue_surge(&before);
        Ok(self.step.surge_obstacle(facts))
    }

    /// The ReplicaSet, and the pods of the moves. They are found without the spread, which may be gone.
    fn read_pods(&self, set: &Target) -> (Option<Arc<Workload>>, Vec<Arc<Pod>>) {
        let store = self.scope.context.store.read();
        let set = store.workload(&self.scope.id.namespace, set).cloned();
        let pods = match &set {
            Some(set) => store.pods.children(&set.uid).cloned().collect(),
            None => {
                let ids = self.step.status.surge_pods().map(|name| self.scope.sibling(name));
                ids.filter_map(|id| store.pods.get(&id)).cloned().collect()
            }
        };
        (set, pods)
    }

    async fn create(
        &mut self,
        creates: Vec<Create<'_>>,
        set: &Target,
        snapshot: &SpreadSnapshot<'_, '_>,
    ) -> Result {
        if creates.is_empty() {
            return Ok(());
        }
        let (scope, namespace) = (self.scope, &self.scope.id.namespace);
        let Some(set) = scope.cluster().manifest(namespace, set).await? else { return Ok(()) };
        let send = async |create: &Create<'_>| {
            let pod = create.manifest(set["spec"]["template"].clone(), snapshot);
            // A create that a quota refuses would leave a record in the ledger, which takes up a slot
            // for a while. A dry run leaves none.
            scope.cluster().try_pod(namespace, &pod).await?;
            scope.context.write("create", &Query::pods(namespace), Write::Create(pod)).await
        };
        let answers = join_all(creates.iter().map(send)).await;
        for (create, answer) in creates.into_iter().zip(answers) {
            let outcome = match answer {
                Ok(_) | Err(Error::Conflict) => CreateOutcome::Exists,
                Err(Error::Refused(why)) => CreateOutcome::Refused(why),
                Err(Error::NotFound) => CreateOutcome::NotFound,
                Err(Error::Unavailable(why)) => {
                    tracing::warn!(why, "cannot create a replacement yet");
                    CreateOutcome::Unavailable
                }
            };
            self.step.note_create(create, outcome, snapshot);
        }
        Ok(())
    }

    async fn advance_surge_drains(
        &mut self,
        observed: Option<&Observed<'_, '_>>,
        facts: &Facts<'_, '_>,
    ) -> Result {
        let mut may_join = true;
        for mut drain in self.step.status.take_surge_drains() {
            let is_refused = self.is_refused(&drain);
            match self.step.next_for_surge_drain(&mut drain, facts, is_refused) {
                DrainNext::Keep => {}
                DrainNext::Forget => continue,
                DrainNext::PodRemoved => {
                    self.scope
                        .context
                        .metrics
                        .drains
                        .get_or_create(&[("outcome", "removed")])
                        .inc();
                    continue;
                }
                DrainNext::Advance(intent) => {
                    match self.advance(&mut drain, intent, observed).await? {
                        Progress::Remove(pod) if may_join => {
                            may_join = self.swap(&mut drain, &pod, facts).await?
                        }
                        Progress::Finished => continue,
                        _ => {}
                    }
                }
            }
            self.step.status.push_drain(drain);
        }
        Ok(())
    }

    /// Has the replacement of a drained pod join, if it may. Returns whether other replacements may
    /// still join in this reconcile.
    async fn swap(
        &mut self,
        drain: &mut Drain,
        drained: &Pod,
        facts: &Facts<'_, '_>,
    ) -> Result<bool> {
        let scope = self.scope;
        match self.step.swap(drain, facts) {
            Swap::Later => {}
            Swap::Blocked(why) => {
                self.drainer(drain).note_budget(scope, drain, Err(why));
            }
            Swap::Now { old, new } => {
                // The ReplicaSet consults no disruption budget, so a dry run does. The budget counts
                // the replacement already.
                let answer = removal::may_evict(scope, drained).await;
                if self.drainer(drain).note_budget(scope, drain, answer) {
                    let has_joined = has_landed(join(scope.context, Some(old), new).await)?;
                    return Ok(has_joined && !facts.are_zones_binding());
                }
            }
        }
        Ok(true)
    }
}

async fn write_pod(scope: &Scope<'_>, write: PodWrite<'_>) -> Result {
    let context = scope.context;
    match write {
        PodWrite::TakeOver { new, spare } => join(context, spare, new).await,
        PodWrite::Discard(pod) => context.discard(pod).await,
        // A refused eviction is repeated by later reconciles, until the step decides on a deletion.
        PodWrite::Evict(pod) => {
            removal::evict(scope, pod, "its move is taken back").await.or(Ok(()))
        }
        PodWrite::Reinstate(pod) => {
            context.change_pod(pod, PodChange::Reinstate { cost: None }).await.map(drop)
        }
    }
}

/// Has the ReplicaSet take in the `new` pod and remove the `leaving` one. The ReplicaSet controller
/// learns of both changes from one watch, so it sees the lowest cost before it sees the extra pod.
async fn join(context: &Context, leaving: Option<&Pod>, new: &Pod) -> Result {
    let Some(patch) = new.replaces().and_then(|mark| mark.join(new)) else { return Ok(()) };
    if let Some(leaving) = leaving {
        context.change_pod(leaving, PodChange::Retire).await?;
    }
    context.change_pod(new, PodChange::Join(patch)).await?;
    tracing::info!(pod = %new.id, "a replacement has joined its ReplicaSet");
    Ok(())
}

/// Whether a write landed. If its pod has changed or gone instead, the watch will cause another reconcile.
fn has_landed(written: Result) -> Result<bool> {
    match written {
        Err(Error::Conflict | Error::NotFound) => Ok(false),
        written => written.map(|()| true),
    }
}
