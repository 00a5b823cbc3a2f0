//! Retiring one workload in favour of another, by lowering its size one drained pod at a time.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use kube::{
    api::{Patch, PatchParams},
    core::ApiResource,
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use spread_core::{
    api::{marks, to_i32},
    condition::Verdict,
    drain::{Drain, DrainCause, DrainPhase},
    objects::{Endpoint, Phase, Pod, Target, Workload},
    placement::cost,
    rebalancer::{
        Handover, RebalancerPhase,
        handover::{self, Side},
    },
};
use spread_shared::cluster::{Client, Error, request};
use tokio::time::Instant;

use super::{RECHECK, Shift, moving};
use crate::{
    PodChange,
    extensions::{
        drain::{Order, Peers, Progress},
        removal,
    },
    store::View,
};

/// The ReplicaSet controller learns of a cost and of a size from two watches.
const COST_DELAY: Duration = Duration::from_secs(1);

impl Shift<'_> {
    pub(super) async fn hand_over(&mut self, handover: &Handover) -> Result<Verdict, Error> {
        let (from, to) = (&handover.from.target(), &handover.to.target());
        let views = [from, to].map(|target| {
            self.turn.env.core.store.read().view(
                &self.turn.id().namespace,
                target,
                &Default::default(),
                |_| false,
            )
        });
        let pods =
            views.each_ref().map(|view| view.pods.iter().map(|pod| &**pod).collect::<Vec<_>>());
        let (old, new) = (side(from, &views[0], &pods[0]), side(to, &views[1], &pods[1]));
        let is_completed = self.status.phase == Some(RebalancerPhase::Completed);
        if let Some(drain) = self.status.drain.take_if(|drain| drain.to.is_none()) {
            self.welcome(drain, old.as_ref().ok().copied()).await?;
        } else if self.status.drain.is_none() {
            let is_back = |pod: &&&Pod| {
                pod.is_active()
                    && pod.phase != Phase::Pending
                    && self.status.drained_pods.contains(&pod.id.name)
            };
            let back = pods[0].iter().find(is_back).filter(|_| !self.turn.is_deleting());
            self.status.drain = back.map(|pod| Drain::new(pod, DrainPhase::Undoing, self.turn.now));
            back.inspect(|_| self.turn.again_in(Duration::ZERO));
        }
        // Scaling it up again afterwards is a rollback, and no move.
        if is_completed {
            return Ok(Verdict::yes("Completed", format!("{from} has no pod left")));
        }
        if let Some(drain) = self.status.drain.as_ref().filter(|drain| drain.to.is_none()) {
            return Ok(Verdict::yes(
                "WorkloadChanging",
                format!("Undoing the drain of {}", drain.pod),
            ));
        }
        self.status.remaining = old.as_ref().map_or(0, |old| to_i32(old.active().count() as u64));
        let draining = self.status.drain.take();
        let chosen = match self.halt.clone() {
            Some(halt) => Err(halt),
            None if let Some(pod) = self.awaiting_undo(&pods[1]) => Err(Verdict::yes(
                "DestinationUnavailable",
                format!("Waiting for the drain of {pod} to be undone"),
            )),
            None => old.clone().and_then(|old| {
                handover::choose(old, new.clone()?, draining.as_ref().map(|drain| &*drain.uid))
            }),
        };
        if let Some(drain) = draining {
            return self.retire(old.ok(), new.ok(), chosen.ok(), drain).await;
        }

        let pod = match chosen.and_then(|pod| self.await_calm(&pods.concat(), 0).map(|()| pod)) {
            Ok(pod) => pod,
            Err(why) => return Ok(why),
        };
        if let Err(why) = self.read_source(from).await? {
            self.turn.again_in(RECHECK);
            return Ok(why);
        }
        if let Err(why) = removal::may_evict(self.turn, pod).await {
            self.turn.again_in(RECHECK);
            return Ok(Verdict::yes("DisruptionBudget", format!("Pod {}: {why}", pod.id.name)));
        }
        Ok(self.begin(Drain {
            cause: from.kind.is_ordinal().then_some(DrainCause::ScaleDown),
            from: Some(from.name.clone()),
            to: Some(to.name.clone()),
            ..Drain::new(pod, DrainPhase::Draining, self.turn.now)
        }))
    }

    /// One of these pods that an earlier handover drained, and that takes no work yet.
    fn awaiting_undo<'p>(&self, pods: &[&'p Pod]) -> Option<&'p str> {
        let objects = self.turn.objects.read();
        let all = objects.children(&self.turn.id().namespace);
        let drained: HashSet<_> = all
            .filter_map(|one| one.manifest["status"]["drainedPods"].as_array())
            .flatten()
            .filter_map(Value::as_str)
            .collect();
        let pod = pods.iter().map(|pod| &*pod.id.name).find(|name| drained.contains(name));
        pod.inspect(|_| self.turn.again_in(RECHECK))
    }

    /// Undoes the drain of a pod that came back under its old name.
    async fn welcome(&mut self, mut drain: Drain, old: Option<Side<'_>>) -> Result<(), Error> {
        let order = Order {
            hook: self.spec.drain.as_ref(),
            stand_in: None,
            unit: "",
            peers: old.map(peers).unwrap_or_default(),
            is_wanted: false,
            is_replaced: true,
        };
        match self.mover.drainer.advance(self.turn, &mut drain, order).await? {
            Progress::Finished => {
                drain.remember(&mut self.status.drained_pods, self.turn.used_hooks.of(&drain.pod))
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
    ) -> Result<Verdict, Error> {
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
        let order = Order {
            hook: self.spec.drain.as_ref(),
            stand_in: None,
            unit: "",
            peers: new.map(peers).unwrap_or_default(),
            is_wanted: if lowered.is_some() { !is_spared } else { is_chosen },
            is_replaced: old.is_none_or(|old| old.pods.iter().all(|pod| pod.uid != drain.uid)),
        };
        self.is_calling = order.is_wanted && drain.phase == DrainPhase::Draining;
        let is_refused = self.mover.drainer.is_refused(order.hook);
        match (self.mover.drainer.advance(self.turn, &mut drain, order).await?, &source) {
            (Progress::Prepare(pod), Some((_, live))) if self.cheapen(&pod).await? => {
                let answer = removal::may_evict(self.turn, &pod).await;
                if self.mover.drainer.heed(self.turn, &mut drain, answer) {
                    (drain.phase, drain.replicas) = (DrainPhase::Removing, Some(to_i32(live.size)));
                }
            }
            // A StatefulSet leaves it there while a lower pod is not ready.
            (Progress::Remove(pod), Some((old, live)))
                if lowered.is_some() && old.target.kind.is_ordinal() && live.settled =>
            {
                removal::delete(self.turn, &pod, "a handover has scaled it away").await?;
            }
            (Progress::Remove(_), Some((old, live))) if lowered.is_none() => {
                // Someone may have raised the size since. It is recorded before it is lowered.
                if drain.replicas.replace(to_i32(live.size)) == Some(to_i32(live.size)) {
                    drain.message = match self.lower(old.target, live).await {
                        Err(Error::Refused(why)) => Some(format!("cannot lower the size: {why}")),
                        lowered => lowered.map(|()| None)?,
                    };
                }
                self.turn.again_in(if drain.message.is_some() { RECHECK } else { Duration::ZERO });
            }
            (Progress::Finished, _) => {
                self.restore_cost(&drain).await?;
                if drain.cause.is_some() {
                    drain.remember(
                        &mut self.status.drained_pods,
                        self.turn.used_hooks.of(&drain.pod),
                    );
                }
                // If the size is as it was, someone else removed the pod.
                if lowered.is_none() {
                    drain.phase = DrainPhase::Undoing;
                }
                return Ok(self.finish(
                    &drain,
                    is_spared
                        .then_some("its owner removed another pod, undrained")
                        .or(is_refused.then_some("its budget would not let it go")),
                ));
            }
            _ => {}
        }
        Ok(moving(self.status.drain.insert(drain)))
    }

    /// The source as it is now, or why it is not ours to scale.
    async fn read_source(&self, source: &Target) -> Result<Result<Workload, Verdict>, Error> {
        let (client, namespace) = (self.turn.client()?, &self.turn.id().namespace);
        let manifest: Value = client.target(namespace, source).await?.ok_or(Error::NotFound)?;
        let autoscalers: Vec<Value> =
            client.list(&ApiResource::erase::<HorizontalPodAutoscaler>(&()), namespace, "").await?;
        let scales_it = |autoscaler: &&Value| {
            let target = &autoscaler["spec"]["scaleTargetRef"];
            target["kind"] == source.kind.name() && target["name"] == *source.name
        };
        let owner = manifest["metadata"]["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|owner| owner["controller"] == true);
        let owner = owner.map(|owner| (owner["kind"].as_str().unwrap_or_default(), &owner["name"]));
        let autoscaler = autoscalers
            .iter()
            .find(scales_it)
            .map(|found| ("HorizontalPodAutoscaler", &found["metadata"]["name"]));
        Ok(match owner.or(autoscaler) {
            Some((kind, name)) => Err(Verdict::no(
                "SourceManaged",
                format!(
                    "{kind} {name} sets the size of {source}, and would undo each step; remove it first"
                ),
            )),
            None => Ok(serde_json::from_value(manifest)
                .map_err(|error| Error::Unavailable(error.to_string()))?),
        })
    }

    /// Gives the pod the lowest cost, and returns whether its owner must have seen that.
    async fn cheapen(&mut self, pod: &Endpoint) -> Result<bool, Error> {
        if !pod.owner_kind().is_some_and(cost::applies_to) {
            return Ok(true);
        }
        if pod.cost != Some(cost::LOWEST) {
            self.turn.env.core.change_pod(pod, PodChange::Retire).await?;
            self.mover.cheapened = None;
        }
        self.mover.cheapened.take_if(|(uid, _)| *uid != pod.uid);
        let due =
            self.mover.cheapened.get_or_insert((pod.uid.clone(), Instant::now())).1 + COST_DELAY;
        self.turn.again_at(due);
        Ok(due <= Instant::now())
    }

    async fn restore_cost(&self, drain: &Drain) -> Result<(), Error> {
        let pod: Option<Endpoint> = self
            .turn
            .client()?
            .get(&Client::pod_resource(), &self.turn.sibling(&drain.pod))
            .await?;
        let Some(pod) = pod.filter(|pod| pod.retiring && pod.is_active()) else { return Ok(()) };
        let cost = pod.annotations.get(marks::RETIRING).and_then(|cost| cost.parse().ok());
        self.turn.env.core.change_pod(&pod, PodChange::Reinstate { cost }).await.map(drop)
    }

    async fn lower(&self, source: &Target, live: &Workload) -> Result<(), Error> {
        let resource = source.kind.resource().ok_or(Error::NotFound)?;
        let patch = json!({"metadata": {"resourceVersion": live.version.to_string()}, "spec": {"replicas": live.size.saturating_sub(1)}});
        let scale = request(&resource, &live.id.namespace).patch_subresource(
            "scale",
            &source.name,
            &PatchParams::default(),
            &Patch::Merge(patch),
        );
        let lowered = self.turn.client()?.send::<IgnoredAny>(scale).await;
        self.turn.env.core.metrics.wrote("scale", &lowered);
        lowered.map(drop)
    }
}

fn peers(side: Side<'_>) -> Peers {
    let uids = side.active().map(|pod| pod.uid.clone()).collect();
    Peers { selector: side.workload.selector.clone(), uids }
}

fn side<'a>(target: &'a Target, view: &'a View, pods: &'a [&'a Pod]) -> Result<Side<'a>, Verdict> {
    let workload = view
        .target
        .as_deref()
        .ok_or_else(|| Verdict::no("TargetNotFound", format!("{target} does not exist")))?;
    Ok(Side { target, workload, pods })
}
