//! Restoring a spread's shape, by evicting one pod at a time.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use spread_core::{
    api::to_i32,
    condition::Verdict,
    drain::{Drain, DrainPhase},
    placement::{
        fit::Fit,
        survey::{Survey, strays},
    },
    rebalancer::restore::{Move, Scene},
    spread::{Policy, Spread},
    status::conditions,
};
use spread_shared::cluster::Error;

use super::{RECHECK, Shift, moving};
use crate::{
    extensions::{
        drain::{Order, Peers, Progress},
        removal,
    },
    reconcile::Fitting,
};

impl Shift<'_> {
    pub(super) async fn restore(&mut self, name: &str) -> Result<Verdict, Error> {
        let core = &self.turn.env.core;
        let spread = core.ledger.cache.get(&self.turn.sibling(name));
        let Some((spread, policy)) =
            spread.as_deref().and_then(|spread| Some((spread, &**spread.in_force()?)))
        else {
            return self
                .without_scene(Verdict::no(
                    "SpreadNotFound",
                    format!("WorkloadSpread {name} does not exist, or is invalid"),
                ))
                .await;
        };
        let view = core.view(&spread.id.namespace, policy);
        let Some(target) = view.target.as_deref() else {
            return self
                .without_scene(Verdict::no(
                    "TargetNotFound",
                    format!("{} does not exist", policy.target),
                ))
                .await;
        };
        let pods: Vec<_> = view.pods.iter().map(|pod| &**pod).collect();
        let survey = &view.survey(&core.store.read(), spread, policy, spread.declared_size());
        let known = core.findings.lock().get(&spread.id).and_then(|found| found.fitting.clone());
        let fitting = match known.filter(|(_, generation)| *generation == spread.generation) {
            Some((fitting, _)) => fitting,
            None => {
                let manifest =
                    self.turn.client()?.target(&spread.id.namespace, &policy.target).await?;
                Arc::new(
                    Fitting::read(&core.ledger.cluster, spread, policy, manifest.as_ref()).await?,
                )
            }
        };
        let fits = self.look_at_nodes(spread, &fitting, survey);
        let has_node = &Vec::from_iter(fits.iter().map(|fit| *fit == Fit::Fits));
        if self.halt.is_none()
            && (self.status.drain.is_some()
                || survey.revisions.iter().any(|one| strays(one).next().is_some()))
        {
            // A replacement that admission does not see would be held, or land anywhere.
            self.halt = core.coverage.borrow().obstacle(&spread.id.namespace);
        }
        let scene = Scene { spread, policy, target, survey, pods: &pods, has_node };
        if let Some(drain) = self.status.drain.take() {
            return self.go_on(Some(scene), drain).await;
        }

        self.status.remaining = to_i32(scene.remaining());
        if self.status.remaining == 0 && !survey.is_scaling {
            (self.status.setbacks, self.status.not_before) = (None, None);
        }
        let chosen = self.halt.clone().map_or_else(|| scene.choose(None), Err);
        let Move { pod, from, to } = match chosen
            .and_then(|chosen| self.await_calm(&pods, spread.generation).map(|()| chosen))
        {
            Ok(chosen) => chosen,
            Err(why) if why.reason == "NoUsableNode" => {
                self.turn.again_in(RECHECK);
                return Ok(never_fits(policy, survey, &fits).unwrap_or(why));
            }
            Err(why) => return Ok(why),
        };
        if let Err(why) = removal::may_evict(self.turn, pod).await {
            self.turn.again_in(RECHECK);
            return Ok(Verdict::yes("DisruptionBudget", format!("Pod {}: {why}", pod.id.name)));
        }
        let name = |subset: usize| policy.subsets[subset].name.clone();
        Ok(self.begin(Drain {
            from: from.map(name),
            to: Some(name(to)),
            ..Drain::new(pod, DrainPhase::Draining, self.turn.now)
        }))
    }

    async fn without_scene(&mut self, why: Verdict) -> Result<Verdict, Error> {
        match self.status.drain.take() {
            Some(drain) => self.go_on(None, drain).await,
            None => Ok(why),
        }
    }

    /// `status.remaining` stays as it was before the move, to be compared with afterwards.
    async fn go_on(
        &mut self,
        scene: Option<Scene<'_, '_>>,
        mut drain: Drain,
    ) -> Result<Verdict, Error> {
        let unrest = scene.and_then(|scene| scene.unrest(None));
        let peers = |scene: Scene<'_, '_>| Peers {
            selector: scene.target.selector.clone(),
            uids: scene.pods.iter().map(|pod| pod.uid.clone()).collect(),
        };
        let unit = drain.from.clone().unwrap_or_default();
        let is_refused = self.mover.drainer.is_refused(self.spec.drain.as_ref());
        let order = Order {
            hook: self.spec.drain.as_ref(),
            stand_in: None,
            unit: &unit,
            peers: scene.map(peers).unwrap_or_default(),
            is_wanted: self.halt.is_none()
                && scene.is_some_and(|scene| scene.choose(Some(&drain.uid)).is_ok()),
            is_replaced: (unrest.is_none() || self.halt.is_some())
                && scene.is_none_or(|scene| scene.pods.iter().all(|pod| pod.uid != drain.uid)),
        };
        self.is_calling = order.is_wanted && drain.phase == DrainPhase::Draining;
        match self.mover.drainer.advance(self.turn, &mut drain, order).await? {
            Progress::Nothing if drain.phase == DrainPhase::AwaitingReplacement => {
                drain.message = unrest.map(|why| why.message)
            }
            Progress::Nothing => {}
            Progress::Prepare(_) => {
                drain.phase = DrainPhase::Removing;
                self.turn.again_in(Duration::ZERO);
            }
            Progress::Remove(pod) => {
                let answer = removal::evict(self.turn, &pod, "a Rebalancer moves it").await;
                self.mover.drainer.heed(self.turn, &mut drain, answer);
            }
            Progress::Finished => {
                let (before, after) =
                    (self.status.remaining, scene.map(|scene| to_i32(scene.remaining())));
                let is_setback =
                    drain.phase != DrainPhase::Undoing && unrest.is_none() && after >= Some(before);
                if drain.phase != DrainPhase::Undoing
                    && let Some(why) = unrest
                {
                    return Ok(self.abandon(&drain, why));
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
    fn look_at_nodes(
        &mut self,
        spread: &Spread,
        template: &Fitting,
        survey: &Survey<'_>,
    ) -> Vec<Fit> {
        let store = self.turn.env.core.store.read();
        let fitting = |subset: usize| {
            store.all_nodes().filter(move |node| template.needs[subset].admits(node))
        };
        let hopes = (self.status.not_before.is_some()).then(|| {
            let nodes =
                (0..template.needs.len()).filter(|&i| is_short(survey, i)).flat_map(fitting);
            nodes
                .map(|node| node.id.name.clone())
                .chain([spread.generation.to_string()])
                .collect::<BTreeSet<_>>()
        });
        if !survey.is_scaling
            && hopes
                .as_ref()
                .zip(self.mover.known_nodes.as_ref())
                .is_some_and(|(now, then)| !now.is_subset(then))
        {
            self.status.not_before = None;
        } else if !survey.is_scaling || hopes.is_none() {
            self.mover.known_nodes = hopes;
        }
        template.fits(&store)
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
