//! Restoring a spread's shape, by evicting one pod at a time.

use std::{collections::HashSet, sync::Arc};

use spread_core::{
    api::to_i32,
    clock::Clock,
    condition::Verdict,
    drain::{Drain, DrainPhase},
    event::Event,
    placement::{Fit, Survey, TemplateFit, strays},
    rebalancer::{Move, SpreadSnapshot, describe, moving},
    spread::{Policy, Spread},
    status::conditions,
};
use spread_shared::cluster::Result;

use super::{RECHECK, Reconcile};
use crate::{
    cluster::Resources,
    extension::{
        drain::{DrainRequest, Peers, Progress},
        removal,
    },
    spread::read_template,
};

impl<C: Resources> Reconcile<'_, C> {
    pub(super) async fn restore(&mut self, name: &str) -> Result<Verdict> {
        let (context, cluster) = (self.scope.context, self.scope.cluster());
        let spread = context.spreads().get(&self.scope.sibling(name));
        let Some((spread, policy)) =
            spread.as_deref().and_then(|spread| Some((spread, &**spread.in_force()?)))
        else {
            let why = format!("WorkloadSpread {name} does not exist, or is invalid");
            return self.without_target(Verdict::no("SpreadNotFound", why)).await;
        };
        let view = context.view(&spread.id.namespace, policy);
        let Some(target) = view.target.as_deref() else {
            let why = format!("{} does not exist", policy.target);
            return self.without_target(Verdict::no("TargetNotFound", why)).await;
        };
        let pods: Vec<_> = view.pods().collect();
        let survey = &context.store.read().survey(&view, spread, policy, spread.declared_size());
        let known =
            context.findings.lock().get(&spread.id).and_then(|found| found.template.clone());
        let template = match known.filter(|(_, generation)| *generation == spread.generation) {
            Some((template, _)) => template,
            None => {
                let manifest = cluster.manifest(&spread.id.namespace, &policy.target).await?;
                Arc::new(read_template(cluster, spread, policy, manifest.as_ref()).await?)
            }
        };
        let fits = self.note_nodes(spread, &template, survey);
        let has_node = &Vec::from_iter(fits.iter().map(|fit| *fit == Fit::Fits));
        let has_strays = || survey.revisions.iter().any(|one| strays(one).next().is_some());
        if self.halt.is_none() && (self.status.drain.is_some() || has_strays()) {
            // A replacement that admission does not see would be held, or land anywhere.
            self.halt = context.coverage.read().obstacle(&spread.id.namespace);
        }
        let snapshot = SpreadSnapshot { spread, policy, target, survey, pods: &pods, has_node };
        if let Some(drain) = self.status.drain.take() {
            return self.go_on(Some(snapshot), drain).await;
        }

        self.status.remaining = to_i32(snapshot.remaining());
        if self.status.remaining == 0 && !survey.is_scaling {
            (self.status.setbacks, self.status.not_before) = (None, None);
        }
        let chosen = self.halt.clone().map_or_else(|| snapshot.choose(None), Err);
        let Move { pod, from, to } = match chosen
            .and_then(|chosen| self.await_calm(&pods, spread.generation).map(|()| chosen))
        {
            Ok(chosen) => chosen,
            Err(why) if why.reason == "NoUsableNode" => {
                self.scope.requeue_in(RECHECK);
                return Ok(never_fits(policy, survey, &fits).unwrap_or(why));
            }
            Err(why) => return Ok(why),
        };
        let name = |subset: usize| policy.subsets[subset].name.clone();
        let drain = Drain::new(pod, DrainPhase::Draining, self.scope.now);
        Ok(self.begin(pod, Drain { from: from.map(name), to: Some(name(to)), ..drain }).await)
    }

    async fn without_target(&mut self, why: Verdict) -> Result<Verdict> {
        match self.status.drain.take() {
            Some(drain) => self.go_on(None, drain).await,
            None => Ok(why),
        }
    }

    /// `status.remaining` stays as it was before the move, to be compared with afterwards.
    async fn go_on(
        &mut self,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
        mut drain: Drain,
    ) -> Result<Verdict> {
        let unrest = snapshot.and_then(|snapshot| snapshot.unrest(None));
        let peers = |snapshot: SpreadSnapshot<'_, '_>| Peers {
            selector: snapshot.target.selector.clone(),
            uids: snapshot.pods.iter().map(|pod| pod.uid.clone()).collect(),
        };
        let unit = drain.from.clone().unwrap_or_default();
        let is_refused = self.mover.drainer.is_refused(self.spec.drain.as_ref());
        let request = DrainRequest {
            hook: self.spec.drain.as_ref(),
            stand_in: None,
            unit: &unit,
            peers: snapshot.map(peers).unwrap_or_default(),
            is_wanted: self.halt.is_none()
                && snapshot.is_some_and(|snapshot| snapshot.choose(Some(&drain.uid)).is_ok()),
            is_replaced: (unrest.is_none() || self.halt.is_some())
                && snapshot
                    .is_none_or(|snapshot| snapshot.pods.iter().all(|pod| pod.uid != drain.uid)),
        };
        self.is_calling = request.is_wanted && drain.phase == DrainPhase::Draining;
        match self.mover.drainer.advance(self.scope, &mut drain, request).await? {
            Progress::Nothing if drain.phase == DrainPhase::AwaitingReplacement => {
                drain.message = unrest.map(|why| why.message)
            }
            Progress::Nothing => {}
            Progress::Prepare(_) => {
                drain.phase = DrainPhase::Removing;
                self.scope.requeue_now();
            }
            Progress::Remove(pod) => {
                let answer = removal::evict(self.scope, &pod, "a Rebalancer moves it").await;
                self.mover.drainer.note_budget(self.scope, &mut drain, answer);
            }
            Progress::Finished => {
                let (before, after) =
                    (self.status.remaining, snapshot.map(|snapshot| to_i32(snapshot.remaining())));
                let is_setback =
                    drain.phase != DrainPhase::Undoing && unrest.is_none() && after >= Some(before);
                if drain.phase != DrainPhase::Undoing
                    && let Some(why) = unrest
                {
                    // Its pod has gone, and has no working replacement yet.
                    let message =
                        format!("Halted while moving {}. {}", describe(&drain), why.message);
                    self.scope.publish(Event::normal("MoveUnconfirmed", message));
                    self.scope.requeue_now();
                    return Ok(why);
                }
                let setback = is_setback
                    .then_some("its replacement landed no better")
                    .or(is_refused.then_some("its eviction was refused"));
                return Ok(self.finish(&drain, setback));
            }
        }
        Ok(moving(self.status.drain.insert(drain)))
    }

    /// How each subset fits. A new node, or a new spec, ends a backoff early.
    fn note_nodes(
        &mut self,
        spread: &Spread,
        template: &TemplateFit,
        survey: &Survey<'_>,
    ) -> Vec<Fit> {
        let store = self.scope.context.store.read();
        if self.status.not_before.is_none() {
            self.mover.known_nodes = None;
        } else if !survey.is_scaling {
            let short = (0..template.needs.len()).filter(|&subset| is_short(survey, subset));
            let nodes: HashSet<_> =
                short.flat_map(|i| template.nodes(i, store.all_nodes())).collect();
            match &self.mover.known_nodes {
                Some((generation, known))
                    if *generation != spread.generation || !nodes.is_subset(known) =>
                {
                    self.status.not_before = None
                }
                _ => self.mover.known_nodes = Some((spread.generation, nodes)),
            }
        }
        template.fits(store.all_nodes())
    }
}

fn is_short(survey: &Survey<'_>, subset: usize) -> bool {
    survey.revisions.iter().any(|one| one.lacking().any(|other| other == subset))
}

/// Why waiting for a node will not help, if it will not.
fn never_fits(policy: &Policy, survey: &Survey<'_>, fits: &[Fit]) -> Option<Verdict> {
    let never =
        (0..fits.len()).find(|&i| is_short(survey, i) && matches!(fits[i], Fit::Never(_)))?;
    conditions::unfit(policy, never, &fits[never])
}
