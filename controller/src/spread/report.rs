//! Writing the status, with the conditions and the summary that people and pipelines read.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use spread_core::{
    api::{WorkloadSpreadStatus, to_i32},
    clock::Clock,
    condition::{BALANCED, NODES_MATCHED, READY, Verdict},
    event::Event,
    objects::{Pod, Workload},
    placement::{Fit, Revision, Survey, TargetView, TemplateFit, balance, cost, openings},
    rescheduling::{Waits, reopening},
    spread::{Spread, stable_hash},
    status::{conditions, health},
    validation::check_target,
};
use spread_shared::cluster::{Error, Result};

use super::{
    scope::Scope,
    volumes::{Volumes, read_template},
};
use crate::{
    cluster::Actions,
    context::{Context, Findings},
    gauges::Reading,
};

/// RuntimeClasses and claims are not watched.
const RECHECK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Reporter {
    checked: Option<Checked>,
    /// Whether the CRD, being Kruise's, dropped our additions from the last write.
    is_pruned: bool,
    announced: Option<Verdict>,
}

/// What the target's manifest makes of the spec.
struct Checked {
    /// The spread's generation, the target's UID and generation, and its kind's path.
    of: (i64, String, i64, Option<String>),
    /// When to read again the other objects that the template names.
    until: Option<Instant>,
    ready: Verdict,
    declared: Option<u64>,
    template: Arc<TemplateFit>,
    has_own_cost: bool,
}

/// What a reconcile has found out.
pub struct Evidence<'a> {
    pub survey: &'a Survey<'a>,
    pub template: &'a Arc<TemplateFit>,
    pub fits: &'a [Fit],
    pub waits: &'a Waits,
    pub volumes: &'a Volumes,
    /// Why the target's pods are being refused, if they are.
    pub refusal: Option<&'a Verdict>,
    pub outdated_costs: usize,
    /// By node.
    pub domains: &'a HashMap<&'a str, String>,
}

impl Reporter {
    /// Checks the spec again whenever it or its target has changed.
    pub async fn check<C: Actions>(&mut self, scope: &Scope<'_, C>) -> Result<Arc<TemplateFit>> {
        let (cluster, policy, namespace) =
            (scope.context.cluster(), scope.policy, &scope.spread.id.namespace);
        let target = scope.context.store.read().workload(namespace, &policy.target).cloned();
        let path = cluster.allow_list().replicas_path(&policy.target.kind).map(String::from);
        let Some(of) = target.map(|target| {
            (scope.spread.generation, target.uid.clone(), target.generation, path.clone())
        }) else {
            self.checked = None;
            return Ok(Arc::new(read_template(cluster, scope.spread, policy, None).await?));
        };
        if let Some(checked) = &self.checked
            && checked.of == of
            && !checked.until.is_some_and(|at| scope.has_reached(at))
        {
            return Ok(checked.template.clone());
        }
        let manifest = cluster.manifest(namespace, &policy.target).await?;
        let (ready, declared) = check_target(policy, manifest.as_ref(), path.as_deref());
        let template =
            Arc::new(read_template(cluster, scope.spread, policy, manifest.as_ref()).await?);
        let until = template.can_change.then(|| scope.instant() + RECHECK);
        if let Some(at) = until {
            scope.requeue_at(at);
        }
        let has_own_cost =
            manifest.is_some_and(|found| cost::is_in_template(&policy.target.kind, &found));
        if has_own_cost && !self.checked.as_ref().is_some_and(|before| before.has_own_cost) {
            scope.publish(Event::template_cost_overwritten(&policy.target));
        }
        self.checked =
            Some(Checked { of, until, ready, declared, template: template.clone(), has_own_cost });
        Ok(template)
    }

    /// The size that percentages are taken of.
    pub fn size(&self, view: &TargetView) -> u64 {
        let of_target = |target: &Workload| match target.wants {
            Workload::UNBOUNDED => view.pods.iter().filter(|pod| pod.is_active()).count() as u64,
            _ => target.size,
        };
        self.declared().or_else(|| view.target.as_deref().map(of_target)).unwrap_or(0)
    }

    /// Adds the conditions and the summary to a status that follows on `base`'s.
    pub fn describe<C: Actions>(
        &mut self,
        scope: &Scope<'_, C>,
        Evidence { survey, template, fits, waits, volumes, refusal, outdated_costs, domains }: Evidence<'_>,
        base: &Spread,
        status: &mut WorkloadSpreadStatus,
    ) {
        let (context, policy, store) = (scope.context, scope.policy, scope.context.store.read());
        let now = context.cluster().now();
        let nodes = conditions::nodes_matched(policy, fits);
        let held = |one| conditions::held_by_volumes(one, |pod: &Pod| volumes.barriers(pod));
        let held = survey.revisions.iter().map(held).sum();
        let is_down = |name: &str| store.node(name).is_none_or(|node| node.is_down());
        let closures = openings::closures(policy, status);
        let takes_pods = |i: usize| fits[i] == Fit::Fits && closures[i].is_none();
        let balanced = conditions::balanced(policy, survey, is_down, takes_pods, held);
        let mut balanced = conditions::with_ranks(balanced, outdated_costs);
        let (fit, waiting) = ((fits, &template.barriers), (waits, context.node_wait));
        let (scheduling, until) = conditions::scheduling(policy, survey, status, fit, waiting, now);
        scope.requeue_by(now, until);

        let ready = match &self.checked {
            Some(Checked { ready: spec, .. }) => {
                let obstacle = context.coverage.read().obstacle(&base.id.namespace);
                let ready = conditions::ready(spec, obstacle.as_ref(), refusal, &scheduling);
                let reach = context.reach(&store, &base.id.namespace, policy);
                let (ready, reached) = reach.amend(ready, balanced, self.declared());
                let (ready, switched) = conditions::with_switches(policy, ready, reached);
                balanced = switched;
                self.announce(context, base, &ready);
                ready
            }
            // A spread is often applied before its target, so this raises no event.
            None => {
                let why =
                    format!("{} does not exist; create it, or correct targetRef", policy.target);
                balanced = Verdict::no("TargetNotFound", why);
                balanced.clone()
            }
        };
        health::summarise(status, policy, survey);
        let pods = survey.revisions.iter().flat_map(Revision::pods);
        let landed = pods.filter_map(|pod| Some(domains.get(pod.node.as_deref()?)?.as_str()));
        status.domains = policy.balance.as_ref().map(|_| balance::summary(landed));
        status.volume_held_pods = Some(to_i32(held));
        let fallen_back =
            survey.revisions.iter().flat_map(|one| conditions::fallen_back(policy, one));
        status.fallen_back_pods =
            policy.has_fallbacks().then(|| to_i32(fallen_back.map(|(.., pods)| pods).sum()));
        let verdicts = [(READY, &ready), (BALANCED, &balanced), (NODES_MATCHED, &nodes)];
        set_conditions(context, base, status, &verdicts);
        let mut findings = context.findings.lock();
        let found = findings.entry(base.id.clone()).or_default();
        found.reading = Arc::new(Reading::new(policy, survey, status));
        found.template = Some((template.clone(), base.generation));
        let pods = survey.revisions.iter().flat_map(Revision::pods);
        found.nodes.renew(
            (template, &reopening::watched(policy, status, survey)),
            pods.filter_map(|pod| pod.node.as_deref()),
            (store.all_nodes(), |name| store.node(name).map(|node| &**node)),
            stable_hash(&base.uid),
        );
    }

    /// Says why a spread is not in force, and leaves its ledger as it is.
    pub async fn refuse<C: Actions>(
        &mut self,
        context: &Context<C>,
        spread: &Spread,
        why: &Verdict,
    ) -> Result {
        self.announce(context, spread, why);
        let mut status = spread.status.pruned();
        set_conditions(context, spread, &mut status, &[(READY, why), (BALANCED, why)]);
        let findings =
            Findings { reading: Arc::new(Reading::of_conditions(&status)), ..Findings::default() };
        context.findings.lock().insert(spread.id.clone(), findings);
        self.commit(context, spread, &status).await
    }

    /// Writes the status if the cluster would keep anything new of it.
    pub async fn commit<C: Actions>(
        &mut self,
        context: &Context<C>,
        base: &Spread,
        status: &WorkloadSpreadStatus,
    ) -> Result {
        if *status == base.status || (self.is_pruned && status.pruned() == base.status) {
            return Ok(());
        }
        let written = context.cached.write(base, status).await;
        context.metrics.wrote("status", &written);
        if matches!(written, Err(Error::Conflict)) {
            context.cached.reread(&base.id).await?;
        }
        self.is_pruned = written?.status.conditions.is_empty();
        Ok(())
    }

    pub fn declared(&self) -> Option<u64> {
        self.checked.as_ref()?.declared
    }

    fn announce<C: Actions>(&mut self, context: &Context<C>, spread: &Spread, ready: &Verdict) {
        if self.announced.replace(ready.clone()).as_ref() != Some(ready) && !ready.holds {
            context.cluster().publish(spread, Event::unready(ready));
        }
    }
}

fn set_conditions<C: Actions>(
    context: &Context<C>,
    base: &Spread,
    status: &mut WorkloadSpreadStatus,
    verdicts: &[(&str, &Verdict)],
) {
    let now = context.cluster().now();
    let condition = |(type_, verdict): &(&str, &Verdict)| {
        verdict.condition(type_, &base.status.conditions, base.generation, now)
    };
    status.conditions = verdicts.iter().map(condition).collect();
}
