//! Restoring a spread's shape, in waves of moves.

use std::{collections::HashSet, sync::Arc};

use jiff::SignedDuration;
use spread_core::{
    api::to_i32,
    clock::Clock,
    condition::Verdict,
    drain::{Drain, DrainPhase},
    placement::{Fit, Survey, TemplateFit, strays},
    rebalancer::{Move, SpreadSnapshot, Strategy, Surge, Terms, moving, surge},
    spread::{Policy, Spread},
    status::conditions,
};
use spread_shared::cluster::Result;

use super::{RECHECK, Reconcile, settling};
use crate::{
    cluster::Resources,
    extension::drain::{DrainRequest, Peers, Progress},
    spread::read_template,
};

/// How many pods that their disruption budget holds are passed over in one reconcile.
const PASSED_OVER: usize = 3;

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
                Arc::new(read_template(cluster, spread, policy, manifest.as_ref(), None).await?)
            }
        };
        let fits = self.note_nodes(spread, &template, survey);
        let has_node = &Vec::from_iter(fits.iter().map(|fit| *fit == Fit::Fits));
        let has_strays = || survey.revisions.iter().any(|one| strays(one).next().is_some());
        if self.halt.is_none() && (self.status.moves() > 0 || has_strays()) {
            // A replacement that admission does not see would be held, or land anywhere.
            self.halt = context.coverage.read().obstacle(&spread.id.namespace);
        }
        let snapshot = SpreadSnapshot { spread, policy, target, survey, pods: &pods, has_node };
        let is_surge = self.spec.strategy == Some(Strategy::Surge);
        let may_ask = |fit| {
            matches!(fit, &Fit::NoNodeYet { .. }) && (is_surge || policy.strategy.always_moves())
        };
        let may_ask = &Vec::from_iter(fits.iter().map(may_ask));
        let terms = Terms { is_surge, may_ask, ..Terms::default() };
        if let Some(surge) = self.status.surge.take() {
            return self.surge(surge, Some(snapshot), template.min_ready).await;
        } else if self.status.drain.is_some() {
            return self.evict(Some(snapshot), Terms { is_surge: false, ..terms }).await;
        }

        self.status.remaining = to_i32(snapshot.remaining());
        if self.status.remaining == 0 && !survey.is_scaling {
            self.status.start_afresh();
        }
        Ok(match self.start_wave(snapshot, terms).await {
            Err(why) if why.reason == "NoUsableNode" => {
                self.scope.requeue_in(RECHECK);
                never_fits(policy, survey, &fits).unwrap_or(why)
            }
            Ok(verdict) | Err(verdict) => verdict,
        })
    }

    async fn without_target(&mut self, why: Verdict) -> Result<Verdict> {
        match self.status.surge.take() {
            Some(surge) => self.surge(surge, None, SignedDuration::ZERO).await,
            None if self.status.drain.is_some() => self.evict(None, Terms::default()).await,
            None => Ok(why),
        }
    }

    /// Only writes it to the status. The next reconcile acts on that.
    async fn start_wave(
        &mut self,
        snapshot: SpreadSnapshot<'_, '_>,
        terms: Terms<'_>,
    ) -> Result<Verdict, Verdict> {
        self.halt.clone().map_or(Ok(()), Err)?;
        if terms.is_surge && self.status.remaining > 0 {
            surge::forbidden(&snapshot).map_or(Ok(()), Err)?;
        }
        let width = self.status.width(self.spec, snapshot.target);
        let mut moves = snapshot.choose(terms, width)?;
        // A workload that has some slack is calm enough for as long as it stays within that.
        let still = if snapshot.slack(terms) == 0 { snapshot.pods } else { &[] };
        // The first pod that has moved must stay well for a while too.
        let is_under_way = terms.is_surge && width > 1 && self.status.streak > Some(1);
        self.await_start(still, snapshot.spread.generation, is_under_way)?;
        if !terms.is_surge {
            moves = self.evictable(snapshot, terms, moves).await?;
        }
        let is_long_shot =
            self.status.setbacks.is_some() || moves.iter().any(|one| !snapshot.has_node[one.to]);
        moves.truncate(self.reserve(moves.len(), is_long_shot)?);

        let (name, now) =
            (|subset: usize| snapshot.policy.subsets[subset].name.clone(), self.scope.now);
        for &Move { pod, from, to } in &moves {
            let drain = Drain {
                from: from.map(name),
                to: Some(name(to)),
                ..Drain::new(pod, DrainPhase::Draining, now)
            };
            self.announce(&drain);
            if !terms.is_surge {
                self.status.push_drain(drain);
            }
        }
        if terms.is_surge {
            self.status.surge = Surge::new(&snapshot, &moves, now);
        } else {
            self.status.ready_before =
                Some(to_i32(snapshot.pods.iter().filter(|pod| pod.is_ready()).count() as u64));
        }
        let surging = || self.status.surge.as_ref()?.verdict();
        Ok(self.status.drain.as_ref().map(moving).or_else(surging).unwrap_or_else(settling))
    }

    /// Those moves, or others in place of the few that a disruption budget holds.
    async fn evictable<'pod>(
        &self,
        snapshot: SpreadSnapshot<'_, 'pod>,
        terms: Terms<'_>,
        mut moves: Vec<Move<'pod>>,
    ) -> Result<Vec<Move<'pod>>, Verdict> {
        let (mut passed, mut held) = (0, Vec::new());
        while let Some(&Move { pod, .. }) = moves.get(passed) {
            let Err(why) = self.may_evict(pod).await else {
                passed += 1;
                continue;
            };
            held.push(pod.uid.as_str());
            match snapshot.choose(Terms { held: &held, ..terms }, moves.len()) {
                Ok(others) if held.len() <= PASSED_OVER && others.len() > passed => moves = others,
                _ if passed == 0 => return Err(why),
                _ => moves.truncate(passed),
            }
        }
        Ok(moves)
    }

    /// One step of a drain, under either strategy.
    pub(super) async fn advance(
        &mut self,
        drain: &mut Drain,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
        is_wanted: bool,
        is_replaced: bool,
    ) -> Result<Progress> {
        let staying = |snapshot: SpreadSnapshot<'_, '_>| Peers {
            selector: snapshot.target.selector.to_string(),
            uids: snapshot
                .pods
                .iter()
                .map(|pod| pod.uid.clone())
                .filter(|uid| !self.leaving.contains(uid))
                .collect(),
            may_be_none: false,
        };
        let (unit, peers) =
            (&drain.from.clone().unwrap_or_default(), snapshot.map(staying).unwrap_or_default());
        let request = DrainRequest {
            hook: self.spec.drain.as_ref(),
            stand_in: None,
            unit,
            peers,
            is_wanted,
            is_replaced,
        };
        self.is_calling |= is_wanted && drain.phase == DrainPhase::Draining;
        let progress = self.mover.drainer(drain).advance(self.scope, drain, request).await?;
        if matches!(progress, Progress::Prepare(_)) {
            drain.phase = DrainPhase::Removing;
            self.scope.requeue_now();
        }
        Ok(progress)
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
