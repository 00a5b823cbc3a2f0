//! Restoring a spread's shape: observing its target, and asking whoever must allow a new wave.

use std::sync::Arc;

use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use serde_json::Value;
use spread_core::{
    clock::Clock,
    drain::{Drain, DrainPhase},
    objects::Nodes,
    placement::{Fit, TemplateFit, balance::Domains},
    rebalancer::{
        Intent, Mandate, Ready, SpreadSnapshot, Zones,
        restore::{Missing, Next, Observed, Wave, may_request_node},
    },
    spread::{Layout, Spread},
};
use spread_shared::cluster::{Error, Query, Result};

use super::Reconcile;
use crate::{
    extension::{
        drain::{Peers, Progress},
        removal,
    },
    spread::read_template,
};

impl Reconcile<'_> {
    pub(super) async fn restore(&mut self, name: &str, mandate: Mandate) -> Result<Ready> {
        let context = self.scope.context;
        let spread = context.spreads().get(&self.scope.sibling(name));
        let Some((spread, layout)) =
            spread.as_deref().and_then(|spread| Some((spread, &**spread.in_force()?)))
        else {
            return self.restore_without(Missing::Spread(name)).await;
        };
        let view = context.view(&spread.id.namespace, layout);
        let Some(target) = view.target.as_ref() else {
            return self.restore_without(Missing::Target(&layout.target)).await;
        };
        self.target = Some(target.clone());
        let pods = &Vec::from_iter(view.pods());
        let survey = &context.store.read().survey(&view, spread, layout, spread.declared_size());
        let template = &*self.template(spread, layout).await?;
        let fits = &template.fits(context.store.read().all_nodes());
        let has_node = &Vec::from_iter(fits.iter().map(|fit| *fit == Fit::Fits));
        let unreached = context.coverage.read().obstacle(&spread.id.namespace);
        let all_nodes = Vec::from_iter(context.store.read().nodes.all().cloned());
        let nodes = &Nodes::new(all_nodes.iter().map(|node| &**node));
        // Counting pods by zone is costly, and only a move needs the counts.
        let zones = &if self.step.is_busy(survey) {
            Zones::new(layout, template, nodes, pods)
        } else {
            Zones::default()
        };
        let domains = Domains::new(layout, template, nodes);
        let observed = &Observed {
            snapshot: SpreadSnapshot {
                spread,
                layout,
                target,
                survey,
                pods,
                has_node,
                zones,
                domains: domains.as_ref(),
            },
            template,
            fits,
            may_request_node: &may_request_node(self.step.spec, layout, fits),
            nodes,
            unreached: unreached.as_ref(),
            mandate,
            notices: &context.settings.termination_taints,
            node_wait: context.node_wait(),
        };

        match self.step.restore(observed) {
            Next::Report(ready) => Ok(ready),
            Next::Advance => {
                let obstacle = self.surge(Some(observed)).await?;
                let ready = self.evict(Some(observed)).await?;
                Ok(match obstacle {
                    Some(why) => Ready::yes(ready.reason, format!("{}. {why}", ready.message)),
                    None => ready,
                })
            }
            Next::Start(mut wave) => Ok(match self.narrow(&mut wave, observed).await {
                Ok(()) => self.step.start_wave(wave, observed),
                Err(why) => why,
            }),
        }
    }

    async fn restore_without(&mut self, missing: Missing<'_>) -> Result<Ready> {
        // What the cache lacks may have been applied together with the Rebalancer.
        let (cluster, namespace) = (self.scope.cluster(), &self.scope.id.namespace);
        let is_cache_behind = match missing {
            Missing::Spread(name) => {
                let spread = cluster.spread(&self.scope.sibling(name)).await;
                spread.is_ok_and(|found| found.is_some_and(|spread| spread.in_force().is_some()))
            }
            Missing::Target(target) => {
                target.kind.is_built_in()
                    && cluster.workload(namespace, target).await.is_ok_and(|found| found.is_some())
            }
        };
        if is_cache_behind {
            return Err(Error::Conflict);
        }
        if let Some(ready) = self.step.restore_without(missing) {
            return Ok(ready);
        }
        self.surge(None).await?;
        self.evict(None).await
    }

    /// The target's pod template, from the spread's own reconcile if that has seen this generation.
    async fn template(&self, spread: &Spread, layout: &Layout) -> Result<Arc<TemplateFit>> {
        let (context, cluster) = (self.scope.context, self.scope.cluster());
        let known =
            context.findings.lock().get(&spread.id).and_then(|found| found.template.clone());
        if let Some((template, generation)) = known
            && generation == spread.generation
        {
            return Ok(template);
        }
        let manifest = cluster.manifest(&spread.id.namespace, &layout.target).await?;
        Ok(Arc::new(read_template(cluster, spread, layout, manifest.as_ref(), None).await?))
    }

    /// Narrows a wave to what the autoscaler or the disruption budgets allow, and then to the cluster's budget.
    async fn narrow<'pod>(
        &mut self,
        wave: &mut Wave<'pod>,
        observed: &Observed<'_, 'pod>,
    ) -> Result<(), Ready> {
        let scope = self.scope;
        if self.step.spec.surges() {
            let query = Query::all::<HorizontalPodAutoscaler>(&scope.id.namespace);
            let listed = scope.cluster().list::<Value>(&query).await;
            self.step.limit_to_headroom(
                wave,
                observed,
                listed.map_err(|error| error.to_string()),
            )?;
        } else {
            while let Some(pod) = wave.untried() {
                let answer = removal::may_evict(scope, pod).await;
                self.step.note_dry_run(wave, observed, answer)?;
            }
        }
        let granted = self.reserve(self.step.budget_request(&scope.id, wave, observed))?;
        wave.moves.truncate(granted);
        Ok(())
    }

    /// Takes one step of a drain, under either strategy.
    pub(super) async fn advance(
        &mut self,
        drain: &mut Drain,
        intent: Intent,
        observed: Option<&Observed<'_, '_>>,
    ) -> Result<Progress> {
        let staying = |Observed { snapshot, .. }: &Observed<'_, '_>| {
            let pods = snapshot.pods.iter().filter(|pod| !self.step.was_draining(&pod.uid));
            Peers {
                selector: snapshot.target.selector.to_string(),
                uids: pods.map(|pod| pod.uid.clone()).collect(),
                may_be_none: false,
            }
        };
        let peers = observed.map(staying).unwrap_or_default();
        let subset = drain.from.clone().unwrap_or_default();
        let progress = self.advance_drain(drain, intent, &subset, peers).await?;
        if matches!(progress, Progress::Prepare(_)) {
            drain.phase = DrainPhase::Removing;
            self.scope.requeue_now();
        }
        Ok(progress)
    }
}
