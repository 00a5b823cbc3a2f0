//! Restoring a spread's shape, in waves of moves.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use serde_json::Value;
use spread_core::{
    api::to_i32,
    clock::{Alarm, Clock},
    condition::Verdict,
    drain::{Drain, DrainPhase},
    objects::Nodes,
    placement::{Fit, Survey, TemplateFit, strays},
    rebalancer::{
        Mobility, Move, SpreadSnapshot, Terms, Zones, budget::REASK, evacuation::Demand, moving,
        surge,
    },
    spread::{Layout, Spread},
    status::conditions,
};
use spread_shared::cluster::{Query, Result};

use super::{RECHECK, Reconcile, settling};
use crate::{
    extension::drain::{DrainRequest, Peers, Progress},
    spread::read_template,
};

/// How many pods that their disruption budget holds are passed over in one reconcile.
const PASSED_OVER: usize = 3;

impl Reconcile<'_> {
    pub(super) async fn restore(&mut self, name: &str) -> Result<Verdict> {
        let (context, cluster) = (self.scope.context, self.scope.cluster());
        let spread = context.spreads().get(&self.scope.sibling(name));
        let Some((spread, layout)) =
            spread.as_deref().and_then(|spread| Some((spread, &**spread.in_force()?)))
        else {
            let why = format!("WorkloadSpread {name} does not exist, or is invalid");
            return self.without_target(Verdict::no("SpreadNotFound", why)).await;
        };
        let view = context.view(&spread.id.namespace, layout);
        let Some(target) = view.target.as_ref() else {
            let why = format!("{} does not exist", layout.target);
            return self.without_target(Verdict::no("TargetNotFound", why)).await;
        };
        let pods: Vec<_> = view.pods().collect();
        let survey = &context.store.read().survey(&view, spread, layout, spread.declared_size());
        let known =
            context.findings.lock().get(&spread.id).and_then(|found| found.template.clone());
        let template = match known.filter(|(_, generation)| *generation == spread.generation) {
            Some((template, _)) => template,
            None => {
                let manifest = cluster.manifest(&spread.id.namespace, &layout.target).await?;
                Arc::new(read_template(cluster, spread, layout, manifest.as_ref(), None).await?)
            }
        };
        let fits = self.note_nodes(spread, &template, survey);
        let has_node = &Vec::from_iter(fits.iter().map(|fit| *fit == Fit::Fits));
        let has_strays = survey.revisions.iter().any(|one| strays(one).next().is_some());
        let is_busy = has_strays || self.status.moves() > 0;
        if self.halt.is_none() && (is_busy || self.spec.evacuate.is_some()) {
            // A replacement that admission does not see would be held, or land anywhere.
            self.halt =
                context.coverage.read().obstacle(&spread.id.namespace).map(|why| why.convert());
        }
        let all_nodes = Vec::from_iter(context.store.read().nodes.all().cloned());
        let nodes = &Nodes::new(all_nodes.iter().map(|node| &**node));
        let zones =
            &if is_busy { Zones::new(layout, &template, nodes, &pods) } else { Zones::default() };
        let snapshot =
            SpreadSnapshot { spread, layout, target, survey, pods: &pods, has_node, zones };
        let (is_surge, alarm) = (self.spec.surges(), Alarm::at(self.scope.now));
        let may_ask = |fit| {
            matches!(fit, &Fit::NoNodeYet { .. }) && (is_surge || layout.strategy.always_moves())
        };
        let may_ask = &Vec::from_iter(fits.iter().map(may_ask));
        let mobility = Mobility {
            moves_local_data: self.spec.move_local_data == Some(true),
            spares_only_pod: self.is_generated && survey.size == 1,
            now: alarm.now,
        };
        let terms = Terms { is_surge, may_ask, mobility, ..Terms::default() };

        let evacuate = self.spec.evacuate.as_ref().filter(|_| self.halt.is_none());
        let demand = evacuate.and_then(|one| {
            Demand::new(one, &snapshot, nodes, &context.settings.termination_taints, alarm.now)
        });
        let known = self.status.surge.clone();
        let reports = self.status.evacuate(Some(&snapshot), demand, &alarm);
        self.reports.extend(reports.into_iter().map(|report| (target.clone(), report)));
        self.scope.requeue_by(alarm.now, alarm.next());
        if self.status.surge != known {
            // A new move is in the status before it is acted on.
            self.scope.requeue_now();
            return Ok(self.progress());
        }
        if self.status.moves() > 0 {
            let stuck_on = self.surge(Some((snapshot, &template)), demand, nodes, mobility).await?;
            let verdict =
                self.evict_or_report(Some(snapshot), Terms { is_surge: false, ..terms }).await?;
            return Ok(match stuck_on {
                Some(why) => Verdict::yes(verdict.reason, format!("{}. {why}", verdict.message)),
                None => verdict,
            });
        }

        self.status.remaining = to_i32(snapshot.remaining());
        if self.status.remaining == 0 && !survey.is_scaling {
            self.status.start_afresh();
        }
        if has_strays {
            self.requeue_after_protection(&pods);
        }
        if demand.is_some_and(|demand| self.status.is_evacuating(&pods, demand)) {
            self.scope.requeue_in(RECHECK);
            let why = self
                .status
                .evacuations
                .iter()
                .find_map(|(pod, one)| Some(format!("{pod}: {}", one.let_go.as_ref()?)));
            return Ok(Verdict::no("EvacuationFailed", why.unwrap_or_default()));
        }
        Ok(match self.start_wave(snapshot, terms).await {
            Err(why) if why.reason == "NoUsableNode" => {
                self.scope.requeue_in(RECHECK);
                never_fits(layout, survey, &fits).unwrap_or(why)
            }
            Ok(verdict) | Err(verdict) => verdict,
        })
    }

    async fn without_target(&mut self, why: Verdict) -> Result<Verdict> {
        let alarm = Alarm::at(self.scope.now);
        self.status.evacuate(None, None, &alarm);
        self.scope.requeue_by(alarm.now, alarm.next());
        if self.status.moves() == 0 {
            return Ok(why);
        }
        self.surge(None, None, &Nodes::default(), Mobility::default()).await?;
        self.evict_or_report(None, Terms::default()).await
    }

    /// Takes the moves that are no surge one step further, if there are any.
    async fn evict_or_report(
        &mut self,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
        terms: Terms<'_>,
    ) -> Result<Verdict> {
        if self.status.moves() > self.status.surging().count() {
            return self.evict(snapshot, terms).await;
        }
        Ok(self.progress())
    }

    /// What the first of the moves does.
    fn progress(&self) -> Verdict {
        let surging = || self.status.surge.as_ref()?.verdict();
        self.status.drain.as_ref().map(moving).or_else(surging).unwrap_or_else(settling)
    }

    /// Takes out of the status the drains that belong to a surge, or else the others.
    pub(super) fn take_drains(&mut self, of_surge: bool) -> Vec<Drain> {
        let mut others = self.status.take_drains();
        let taken =
            others.extract_if(.., |drain| self.status.is_surging(&drain.uid) == of_surge).collect();
        others.into_iter().for_each(|drain| self.status.push_drain(drain));
        taken
    }

    /// Only writes it to the status. The next reconcile acts on that.
    async fn start_wave(
        &mut self,
        snapshot: SpreadSnapshot<'_, '_>,
        terms: Terms<'_>,
    ) -> Result<Verdict, Verdict> {
        self.halt.clone().map_or(Ok(()), Err)?;
        if (terms.is_surge && self.status.remaining > 0) || self.spec.evacuate.is_some() {
            surge::forbidden(&snapshot).map_or(Ok(()), Err)?;
        }
        let width = self.status.width(self.spec, snapshot.target);
        let mut moves = snapshot.choose(terms, width)?;
        // A workload that has some slack is calm enough for as long as it stays within that.
        let still = if snapshot.slack(terms) == 0 { snapshot.pods } else { &[] };
        // The first pod that has moved must stay well for a while too.
        let is_under_way = terms.is_surge && width > 1 && self.status.streak > Some(1);
        self.await_start(still, snapshot.spread.generation, is_under_way)?;
        if terms.is_surge {
            moves.truncate(self.headroom(snapshot).await?);
        } else {
            moves = self.evictable(snapshot, terms, moves).await?;
        }
        let is_long_shot = self.status.setbacks.is_some()
            || moves.iter().any(|one| snapshot.needs_node(one.pod, one.to));
        moves.truncate(self.reserve(moves.len(), is_long_shot)?);

        let (name, now) =
            (|subset: usize| snapshot.layout.subsets[subset].name.clone(), self.scope.now);
        for &Move { pod, from, to } in &moves {
            let drain = Drain {
                from: from.map(name),
                to: Some(name(to)),
                ..Drain::new(pod, DrainPhase::Draining, now)
            };
            self.announce(&drain);
            if terms.is_surge {
                self.status.begin_surge(&snapshot, Move { pod, from, to }, now);
            } else {
                self.status.push_drain(drain);
            }
        }
        if !terms.is_surge {
            self.status.ready_before =
                Some(to_i32(snapshot.pods.iter().filter(|pod| pod.is_ready()).count() as u64));
        }
        Ok(self.progress())
    }

    /// How many extra pods the workload's HorizontalPodAutoscaler bears. No watch tells when that changes.
    async fn headroom(&mut self, snapshot: SpreadSnapshot<'_, '_>) -> Result<usize, Verdict> {
        let query = Query::all::<HorizontalPodAutoscaler>(&self.scope.id.namespace);
        let room = match self.scope.cluster().list::<Value>(&query).await {
            Ok(autoscalers) => {
                self.status.headroom(&autoscalers, &snapshot.layout.target, snapshot.survey.size)
            }
            Err(error) => {
                Err(Verdict::no("ReconcileFailed", format!("cannot list autoscalers: {error}")))
            }
        };
        room.inspect_err(|why| self.scope.requeue_in(if why.holds { REASK } else { RECHECK }))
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
fn never_fits(layout: &Layout, survey: &Survey<'_>, fits: &[Fit]) -> Option<Verdict> {
    let never =
        (0..fits.len()).find(|&i| is_short(survey, i) && matches!(fits[i], Fit::Never(_)))?;
    conditions::unfit(layout, never, &fits[never]).map(Verdict::convert)
}
