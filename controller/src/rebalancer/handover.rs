//! Retiring one workload in favour of another, by lowering its size one drained pod at a time.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::{
    apps::v1::Deployment, autoscaling::v2::HorizontalPodAutoscaler as Autoscaler,
};
use kube::{ResourceExt, core::PartialObjectMeta};
use serde::Deserialize;
use spread_core::{
    api::{marks, to_i32},
    clock::Clock,
    condition::Verdict,
    drain::{Drain, DrainCause, DrainPhase},
    objects::{AllowList, Endpoint, Phase, Pod, Target, Workload},
    placement::{PodChange, TargetView, cost},
    rebalancer::{Handover, Side, handover, moving},
};
use spread_shared::{
    cache::Stored,
    cluster::{Error, Query, Result, Write},
};

use super::{RECHECK, Reconcile};
use crate::extension::{
    drain::{DrainRequest, Peers, Progress},
    removal,
};

/// The ReplicaSet controller learns of a cost and of a size from two watches.
const COST_DELAY: Duration = Duration::from_secs(1);

impl Reconcile<'_> {
    pub(super) async fn hand_over(&mut self, handover: &Handover) -> Result<Verdict> {
        let (from, to) = (&handover.from.target(), &handover.to.target());
        let (store, namespace) = (&self.scope.context.store, &self.scope.id.namespace);
        let view = |target| store.read().view(namespace, target, &AllowList::default(), |_| false);
        let views = [from, to].map(view);
        let pods = views.each_ref().map(|view| Vec::from_iter(view.pods()));
        let (old, new) = (side(from, &views[0], &pods[0]), side(to, &views[1], &pods[1]));

        if let Some(drain) = self.status.drain.take_if(|drain| drain.to.is_none()) {
            self.undo(drain, old.as_ref().ok().copied()).await?;
        } else if self.status.drain.is_none() && !self.scope.is_deleting() {
            let is_back = |pod: &&&Pod| {
                pod.is_active()
                    && pod.phase != Phase::Pending
                    && self.status.drained_pods.contains(&pod.id.name)
            };
            if let Some(back) = pods[0].iter().find(is_back) {
                self.status.drain = Some(Drain::new(back, DrainPhase::Undoing, self.scope.now));
                self.scope.requeue_now();
            }
        }
        // Scaling it up again afterwards is a rollback, and no move.
        if self.status.is_completed() {
            return Ok(Verdict::yes("Completed", format!("{from} has no pod left")));
        }
        if let Some(drain) = self.status.drain.as_ref().filter(|drain| drain.to.is_none()) {
            let why = format!("Undoing the drain of {}", drain.pod);
            return Ok(Verdict::yes("WorkloadChanging", why));
        }
        self.status.remaining = old.as_ref().map_or(0, |old| to_i32(old.active().count() as u64));
        self.requeue_after_protection(&pods[0]);
        let draining = self.status.drain.take();
        let chosen = match self.halt.clone() {
            Some(halt) => Err(halt),
            None if let Some(pod) = self.awaiting_undo(&pods[1]) => Err(Verdict::yes(
                "DestinationUnavailable",
                format!("Waiting for the drain of {pod} to be undone"),
            )),
            None => old.clone().and_then(|old| {
                handover::choose(
                    old,
                    new.clone()?,
                    draining.as_ref().map(|drain| &*drain.uid),
                    self.scope.now,
                )
            }),
        };
        if let Some(drain) = draining {
            return self.retire(old.ok(), new.ok(), chosen.ok(), drain).await;
        }

        let pod =
            match chosen.and_then(|pod| self.await_start(&pods.concat(), 0, false).map(|()| pod)) {
                Ok(pod) => pod,
                Err(why) => return Ok(why),
            };
        if let Err(why) = self.read_source(from).await? {
            self.scope.requeue_in(RECHECK);
            return Ok(why);
        }
        let drain = Drain {
            cause: from.kind.is_ordinal().then_some(DrainCause::ScaleDown),
            from: Some(from.name.clone()),
            to: Some(to.name.clone()),
            ..Drain::new(pod, DrainPhase::Draining, self.scope.now)
        };
        if let Err(why) = self.may_evict(pod).await.and_then(|()| self.reserve(1, false)) {
            return Ok(why);
        }
        self.announce(&drain);
        Ok(moving(self.status.drain.insert(drain)))
    }

    /// One of these pods that an earlier handover drained, and that takes no work yet.
    fn awaiting_undo<'p>(&self, pods: &[&'p Pod]) -> Option<&'p str> {
        let all = self.all.read();
        let statuses =
            all.children(&self.scope.id.namespace).filter_map(|one| one.object()?.status.as_ref());
        let drained: HashSet<_> = statuses.flat_map(|status| &status.drained_pods).collect();
        let pod = pods.iter().find(|pod| drained.contains(&pod.id.name))?;
        self.scope.requeue_in(RECHECK);
        Some(&pod.id.name)
    }

    /// Undoes the drain of a pod that came back under its old name.
    async fn undo(&mut self, mut drain: Drain, old: Option<Side<'_>>) -> Result {
        let request = DrainRequest {
            hook: self.spec.drain.as_ref(),
            stand_in: None,
            unit: "",
            peers: old.map(peers).unwrap_or_default(),
            is_wanted: false,
            is_replaced: true,
        };
        match self.mover.drainer(&drain).advance(self.scope, &mut drain, request).await? {
            Progress::Finished => {
                drain.remember(&mut self.status.drained_pods, self.scope.used_hooks.of(&drain.pod))
            }
            _ => self.status.drain = Some(drain),
        }
        Ok(())
    }

    async fn retire(
        &mut self,
        old: Option<Side<'_>>,
        new: Option<Side<'_>>,
        chosen: Option<&Pod>,
        mut drain: Drain,
    ) -> Result<Verdict> {
        let source = match old {
            Some(old) => self.read_source(old.target).await?.ok().map(|live| (old, live)),
            None => None,
        };
        // Once the size is lowered there is no way back, unless another pod went in this one's place.
        let lowered = source
            .as_ref()
            .filter(|(_, live)| drain.replicas.is_some_and(|before| to_i32(live.size) < before));
        let has_settled =
            lowered.is_some_and(|(old, live)| old.is_settled() && old.workload.size == live.size);
        let is_spared =
            has_settled && old.is_some_and(|old| old.active().any(|pod| pod.uid == drain.uid));
        let is_chosen = source.as_ref().is_some_and(|(old, live)| old.workload.size == live.size)
            && chosen.is_some_and(|pod| pod.uid == drain.uid);
        let request = DrainRequest {
            hook: self.spec.drain.as_ref(),
            stand_in: None,
            unit: "",
            peers: new.map(peers).unwrap_or_default(),
            is_wanted: if lowered.is_some() { !is_spared } else { is_chosen },
            is_replaced: old.is_none_or(|old| old.pods.iter().all(|pod| pod.uid != drain.uid)),
        };
        self.is_calling = request.is_wanted && drain.phase == DrainPhase::Draining;
        let is_refused = self.is_refused(&drain);
        match (self.mover.drainer(&drain).advance(self.scope, &mut drain, request).await?, &source)
        {
            (Progress::Prepare(pod), Some((old, live))) if self.cheapen(&pod, *old).await? => {
                let answer = removal::may_evict(self.scope, &pod).await;
                if self.mover.drainer(&drain).note_budget(self.scope, &mut drain, answer) {
                    (drain.phase, drain.replicas) = (DrainPhase::Removing, Some(to_i32(live.size)));
                }
            }
            // A StatefulSet leaves it there while a lower pod is not ready.
            (Progress::Remove(pod), Some((old, live)))
                if lowered.is_some() && old.target.kind.is_ordinal() && live.settled =>
            {
                removal::delete(self.scope, &pod, "a handover has scaled it away").await?;
            }
            (Progress::Remove(pod), Some((old, live)))
                if lowered.is_none() && self.cheapen(&pod, *old).await? =>
            {
                // Someone may have raised the size since. It is recorded before it is lowered.
                if drain.replicas.replace(to_i32(live.size)) == Some(to_i32(live.size)) {
                    drain.message = match self.lower(old.target, live).await {
                        Err(Error::Refused(why)) => Some(format!("cannot lower the size: {why}")),
                        lowered => lowered.map(|()| None)?,
                    };
                }
                let pause = if drain.message.is_some() { RECHECK } else { Duration::ZERO };
                self.scope.requeue_in(pause);
            }
            (Progress::Finished, _) => {
                self.restore_cost(&drain).await?;
                if drain.cause.is_some() {
                    let used = self.scope.used_hooks.of(&drain.pod);
                    drain.remember(&mut self.status.drained_pods, used);
                }
                // If the size is as it was, someone else removed the pod.
                if lowered.is_none() {
                    drain.phase = DrainPhase::Undoing;
                }
                let spared = is_spared.then_some("its owner removed another pod, undrained");
                let setback = spared.or(is_refused.then_some("its budget would not let it go"));
                return Ok(self.finish(&drain, setback));
            }
            _ => {}
        }
        Ok(moving(self.status.drain.insert(drain)))
    }

    /// The source as it is now, or why it is not ours to scale.
    async fn read_source(&self, source: &Target) -> Result<Result<Workload, Verdict>> {
        let (cluster, namespace) = (self.scope.cluster(), &self.scope.id.namespace);
        let manifest = cluster.manifest(namespace, source).await?.ok_or(Error::NotFound)?;
        let object =
            PartialObjectMeta::<Deployment>::deserialize(&manifest).map_err(Error::unreadable)?;
        let owner = object.owner_references().iter().find(|owner| owner.controller == Some(true));
        let autoscalers: Vec<Stored<Autoscaler>> =
            cluster.list(&Query::all::<Autoscaler>(namespace)).await?;
        let scales_it = |one: &&Autoscaler| {
            let mut target = one.spec.iter().map(|spec| &spec.scale_target_ref);
            target.any(|target| target.kind == source.kind.name() && target.name == source.name)
        };
        let (kind, name) =
            match (owner, autoscalers.iter().filter_map(Stored::object).find(scales_it)) {
                (Some(owner), _) => (&*owner.kind, owner.name.clone()),
                (None, Some(autoscaler)) => ("HorizontalPodAutoscaler", autoscaler.name_any()),
                (None, None) => {
                    return Workload::deserialize(&manifest).map(Ok).map_err(Error::unreadable);
                }
            };
        let why = format!(
            "{kind} {name:?} sets the size of {source}, and would undo each step; remove it first"
        );
        Ok(Err(Verdict::no("SourceManaged", why)))
    }

    /// Makes the pod the only one with the lowest cost, and returns whether its owner must have seen that.
    async fn cheapen(&mut self, pod: &Endpoint, old: Side<'_>) -> Result<bool> {
        if !pod.owner_kind().is_some_and(cost::applies_to) {
            return Ok(true);
        }
        if pod.cost != Some(cost::LOWEST) {
            self.scope.context.change_pod(pod, PodChange::Retire).await?;
            self.mover.cheapened.reset();
        }
        for rival in old.rivals_of(pod) {
            let raise = PodChange::Reinstate { cost: Some(cost::LOWEST + 1) };
            self.scope.context.change_pod(rival, raise).await?;
            self.mover.cheapened.reset();
        }
        Ok(self.mover.cheapened.has_lasted(pod.uid.clone(), COST_DELAY, self.scope.request))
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

fn side<'a>(
    target: &'a Target,
    view: &'a TargetView,
    pods: &'a [&'a Pod],
) -> Result<Side<'a>, Verdict> {
    let missing = || Verdict::no("TargetNotFound", format!("{target} does not exist"));
    let workload = view.target.as_deref().ok_or_else(missing)?;
    Ok(Side { target, workload, pods })
}
