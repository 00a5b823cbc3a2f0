//! The pods that find no node: what the rules need to know of them, and deleting those that they name.

use std::collections::HashSet;

use jiff::Timestamp;
use spread_core::{
    clock::Clock,
    event::Event,
    ledger::recount::{Circumstances, Plan},
    objects::Pod,
    placement::{Fit, Survey, TemplateFit},
    rescheduling::{Outdated, Pace, Waits, renewal},
    spread::Spread,
};

use super::{pods::Writer, scope::Scope, volumes::Volumes};
use crate::cluster::Actions;

#[derive(Default)]
pub struct Rescheduler {
    pub waits: Waits,
    /// The spread's generation that `inherited` and `renewals` are for.
    generation: Option<i64>,
    /// The UIDs of the pods that had no node when we first saw it, or when a subset gained one.
    inherited: HashSet<String>,
    renewals: Pace,
    detours: Pace,
    /// The hash of the target's template at the last write.
    template: Option<u64>,
}

impl Rescheduler {
    /// Notes that admission may treat the successors of these pods otherwise.
    pub fn inherit(&mut self, pods: &[&Pod]) {
        let unbound = pods.iter().filter(|pod| pod.node.is_none());
        self.inherited = unbound.map(|pod| pod.uid.clone()).collect();
    }

    /// Takes note of the pods, and returns those whose rules are out of date.
    pub fn observe<'p, C: Actions>(
        &mut self,
        (scope, spread): (&Scope<'_, C>, &Spread),
        (pods, survey): (&[&Pod], &Survey<'p>),
        volumes: &Volumes,
        now: Timestamp,
    ) -> Vec<Outdated<'p>> {
        if self.generation != Some(spread.generation) {
            self.inherit(pods);
            (self.generation, self.renewals) = (Some(spread.generation), Pace::default());
            self.waits.forget_stall();
        }
        let store = scope.context.store.read();
        let node = |name: &str| store.node(name).map(|node| &**node);
        scope.requeue_by(now, self.waits.observe((spread, scope.policy), pods, node, now));
        renewal::outdated(spread, scope.policy, survey, &self.inherited, |pod| {
            volumes.barriers(pod)
        })
    }

    pub fn circumstances<'a, C: Actions>(
        &'a self,
        (scope, spread): (&Scope<'_, C>, &Spread),
        (pods, outdated): (&[&'a Pod], &[Outdated<'a>]),
        (template, fits): (&TemplateFit, &[Fit]),
        volumes: &'a Volumes,
    ) -> Circumstances<'a> {
        let mut known = Circumstances::default();
        known.waits = Some(&self.waits);
        // Neither kind says anything about the room in its subset that moving it on would cure.
        known.spared.extend(outdated.iter().map(|(pod, _)| pod.uid.as_str()));
        for pod in pods.iter().filter(|pod| pod.is_unschedulable()) {
            let barriers = volumes.barriers(pod);
            if renewal::has_no_alternative(spread, scope.policy, pod, barriers) {
                known.spared.insert(&pod.uid);
            }
            known.barriers.extend(barriers.map(|barriers| (pod.uid.as_str(), barriers)));
        }
        known.has_nodes = template.has_nodes(scope.context.store.read().all_nodes());
        known.fits = fits.iter().map(|fit| *fit == Fit::Fits).collect();
        known.is_template_new = self.template.is_some_and(|hash| hash != template.template_hash);
        known.min_ready = template.min_ready;
        known.domains = scope.domains(pods.iter().copied());
        known.node_wait = Some(scope.context.node_wait);
        known
    }

    /// Deletes the pods that the plan names, once its status is written.
    pub async fn run<C: Actions>(
        &mut self,
        scope: &Scope<'_, C>,
        (pods, plan, outdated): (&[&Pod], &Plan<'_>, Vec<Outdated<'_>>),
        template: &TemplateFit,
        writer: &mut Writer,
    ) {
        if self.template.replace(template.template_hash) != Some(template.template_hash) {
            self.waits.forget_stall();
        }
        // A rollout that gets on may need a detour at every step.
        if !self.waits.is_stalled() {
            self.detours = Pace::default();
        }
        let moved = plan.moves.iter().chain(&plan.detours).copied();
        self.waits.settle(moved, scope.context.cluster().now());
        writer.reschedule(scope, pods, &plan.moves).await;

        // A replacement that admission does not see would be held, or stay unplaced for life.
        let is_unseen =
            scope.context.coverage.read().obstacle(&scope.spread.id.namespace).is_some();
        if is_unseen && !scope.policy.is_paused {
            return;
        }
        let detours =
            plan.detours.iter().map(|pod| (*pod, "older pods leave no room in its subset"));
        for (pace, mut pods, reason) in [
            (&mut self.renewals, outdated, Event::RECREATED),
            (&mut self.detours, detours.collect(), Event::REROUTED),
        ] {
            pods.retain(|(pod, _)| !pod.moving && !writer.is_backing_off(pod));
            let pods = pace.limit(pods, &scope.context.renewals, scope.request);
            writer.renew(scope, reason, pods).await;
        }
    }
}
