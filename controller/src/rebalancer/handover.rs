//! The requests of a handover: draining a pod of the source, and lowering the source's size.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::{apps::v1::Deployment, autoscaling::v2::HorizontalPodAutoscaler};
use kube::{ResourceExt, core::PartialObjectMeta};
use serde::Deserialize;
use spread_core::{
    api::{marks, to_i32},
    drain::{Drain, DrainPhase},
    objects::{AllowList, Endpoint, Pod, Target, Workload},
    placement::{PodChange, cost},
    rebalancer::{
        Handover, Intent, Ready, Side, budget,
        handover::{Manager, Next, Observed, ObservedSide, Removal, Retirement},
    },
};
use spread_shared::{
    cache::Stored,
    cluster::{Error, Query, Result, Write},
};

use super::Reconcile;
use crate::extension::{
    drain::{Peers, Progress},
    removal,
};

/// The ReplicaSet controller learns of a pod's cost and of a new size from two watches. The size is
/// lowered this long after the cost is set, so that the cost arrives first.
const COST_DELAY: Duration = Duration::from_secs(1);

/// A handover's source, as the API server has it now.
enum Source {
    Scalable(Box<Workload>),
    Managed(Manager),
}

impl Reconcile<'_> {
    pub(super) async fn hand_over(&mut self, handover: &Handover) -> Result<Ready> {
        let targets = [handover.from.target(), handover.to.target()];
        let (store, namespace) = (&self.scope.context.store, &self.scope.id.namespace);
        let view = |target| store.read().view(namespace, target, &AllowList::default(), |_| false);
        let views = targets.each_ref().map(view);
        let pods = views.each_ref().map(|view| Vec::from_iter(view.pods()));
        let [from, to] = [0, 1].map(|i| ObservedSide {
            target: &targets[i],
            workload: views[i].target.as_deref(),
            pods: &pods[i],
        });
        let observed = &Observed { from, to, awaiting_undo: self.awaiting_undo(to.pods) };

        if let Some(drain) = self.step.next_undo(observed) {
            self.undo(drain, from.existing()).await?;
        }
        match self.step.hand_over(observed) {
            Next::Report(ready) => Ok(ready),
            Next::Advance { drain, chosen } => self.retire(*drain, observed, chosen).await,
            Next::Start(pod) => self.start_handover(pod, observed).await,
        }
    }

    /// The first of these pods that any Rebalancer of the namespace lists as drained.
    fn awaiting_undo<'pod>(&self, pods: &[&'pod Pod]) -> Option<&'pod Pod> {
        let all = self.all.read();
        let statuses =
            all.all_in(&self.scope.id.namespace).filter_map(|one| one.object()?.status.as_ref());
        let drained: HashSet<_> = statuses.flat_map(|status| &status.drained_pods).collect();
        pods.iter().copied().find(|pod| drained.contains(&pod.id.name))
    }

    /// Undoes the drain of a pod that came back under its old name.
    async fn undo(&mut self, mut drain: Drain, old: Option<Side<'_>>) -> Result {
        let intent = Intent { is_wanted: false, is_replaced: true };
        match self.advance_drain(&mut drain, intent, "", old.map(peers).unwrap_or_default()).await?
        {
            Progress::Finished => self.remember(&drain),
            _ => self.step.status.drain = Some(drain),
        }
        Ok(())
    }

    fn remember(&mut self, drain: &Drain) {
        drain.remember(&mut self.step.status.drained_pods, self.scope.used_hooks.of(&drain.pod));
    }

    /// Starts the move, if the source is ours to scale and both budgets allow the move.
    async fn start_handover(&mut self, pod: &Pod, observed: &Observed<'_>) -> Result<Ready> {
        if let Source::Managed(manager) = self.read_source(observed.from.target).await? {
            return Ok(self.step.refuse_source(observed.from.target, &manager));
        }
        let answer = removal::may_evict(self.scope, pod).await;
        let request = budget::Request { id: &self.scope.id, moves: 1, is_speculative: false };
        Ok(match self.step.check_dry_run(pod, answer).and_then(|()| self.reserve(request)) {
            Ok(_) => self.step.start_handover(pod, observed),
            Err(why) => why,
        })
    }

    /// Takes the move that is under way one step further.
    async fn retire(
        &mut self,
        mut drain: Drain,
        observed: &Observed<'_>,
        chosen: Option<&Pod>,
    ) -> Result<Ready> {
        let (scope, old) = (self.scope, observed.from.existing());
        let live = match old {
            Some(old) if let Source::Scalable(live) = self.read_source(old.target).await? => {
                Some(live)
            }
            _ => None,
        };
        let retirement = Retirement::new(&drain, old, live.as_deref(), chosen);
        let is_refused = self.is_refused(&drain);
        let peers = observed.to.existing().map(peers).unwrap_or_default();
        let progress = self.advance_drain(&mut drain, retirement.intent, "", peers).await?;
        match (progress, old.zip(live.as_deref())) {
            (Progress::Prepare(pod), Some((old, live)))
                if self.give_lowest_cost(&pod, old).await? =>
            {
                let answer = removal::may_evict(scope, &pod).await;
                if self.drainer(&drain).note_budget(scope, &mut drain, answer) {
                    drain.phase = DrainPhase::Removing;
                    drain.replicas = Some(to_i32(live.size));
                }
            }
            (Progress::Remove(pod), Some((old, live))) => match retirement.removal {
                Removal::Delete => {
                    removal::delete(scope, &pod, "a handover has scaled it away").await?
                }
                Removal::Lower if self.give_lowest_cost(&pod, old).await? => {
                    if self.step.may_lower(&mut drain, live) {
                        drain.message = match self.lower(old.target, live).await {
                            Err(Error::Refused(why)) => {
                                Some(format!("cannot lower the size: {why}"))
                            }
                            lowered => lowered.map(|()| None)?,
                        };
                    }
                    self.step.requeue_after_lowering(&drain);
                }
                Removal::Lower | Removal::Wait => {}
            },
            (Progress::Finished, _) => {
                self.restore_cost(&drain).await?;
                if drain.cause.is_some() {
                    self.remember(&drain);
                }
                return Ok(self.step.end_handover(drain, retirement, is_refused));
            }
            _ => {}
        }
        Ok(self.step.continue_handover(drain))
    }

    async fn read_source(&self, source: &Target) -> Result<Source> {
        let (cluster, namespace) = (self.scope.cluster(), &self.scope.id.namespace);
        let manifest = cluster.manifest(namespace, source).await?.ok_or(Error::NotFound)?;
        let object =
            PartialObjectMeta::<Deployment>::deserialize(&manifest).map_err(Error::unreadable)?;
        let autoscalers: Vec<Stored<HorizontalPodAutoscaler>> =
            cluster.list(&Query::all::<HorizontalPodAutoscaler>(namespace)).await?;
        let autoscalers = autoscalers.iter().filter_map(Stored::object);
        match Manager::of(source, object.owner_references(), autoscalers) {
            Some(manager) => Ok(Source::Managed(manager)),
            None => Box::deserialize(&manifest).map(Source::Scalable).map_err(Error::unreadable),
        }
    }

    /// Makes the pod the only one with the lowest deletion cost. Returns whether the pod's owner has had
    /// time to see that.
    async fn give_lowest_cost(&mut self, pod: &Endpoint, old: Side<'_>) -> Result<bool> {
        if !pod.owner_kind().is_some_and(cost::applies_to) {
            return Ok(true);
        }
        if pod.cost != Some(cost::LOWEST) {
            self.scope.context.change_pod(pod, PodChange::Retire).await?;
            self.lowest_cost.reset();
        }
        for rival in old.rivals_of(pod) {
            let raise = PodChange::Reinstate { cost: Some(cost::LOWEST + 1) };
            self.scope.context.change_pod(rival, raise).await?;
            self.lowest_cost.reset();
        }
        Ok(self.lowest_cost.has_lasted(pod.uid.clone(), COST_DELAY, self.scope.request))
    }

    async fn restore_cost(&self, drain: &Drain) -> Result {
        let named = Query::pod(&self.scope.sibling(&drain.pod));
        let pod: Option<Endpoint> = self.scope.cluster().get(&named).await?;
        let Some(pod) = pod.filter(|pod| pod.retiring && pod.is_active()) else { return Ok(()) };
        let cost = pod.annotations.get(marks::RETIRING).and_then(|cost| cost.parse().ok());
        self.scope.context.change_pod(&pod, PodChange::Reinstate { cost }).await.map(drop)
    }

    async fn lower(&self, source: &Target, live: &Workload) -> Result {
        let resource = source.kind.resource().ok_or(Error::NotFound)?;
        let query = Query::new(resource, &live.id.namespace).named(&source.name);
        let lower = Write::Scale(live.size.saturating_sub(1), live.version);
        self.scope.context.write("scale", &query, lower).await.map(drop)
    }
}

fn peers(side: Side<'_>) -> Peers {
    let uids = side.active().map(|pod| pod.uid.clone()).collect();
    Peers { selector: side.workload.selector.to_string(), uids, may_be_none: false }
}
