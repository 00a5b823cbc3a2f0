//! Writing the status, with the conditions and the summary that people and pipelines read.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use spread_core::{
    api::{WorkloadSpreadStatus, to_i32},
    condition::{BALANCED, NODES_MATCHED, READY, Verdict},
    objects::{Pod, Workload},
    placement::{cost, fit::Fit, survey::Survey},
    rescheduling::waiting::Waits,
    spread::{Policy, Spread, replicas_path},
    status::{conditions, health},
    validation,
};
use spread_shared::cluster::Error;
use tokio::time::Instant;

use super::{Context, Fitting, Next, context::Findings, fitting::Volumes, pass::Pass};
use crate::{Actions, Note, gauges::Reading, store::View};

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
    fitting: Arc<Fitting>,
    has_own_cost: bool,
}

/// What a pass has found out.
pub struct Evidence<'a> {
    pub survey: &'a Survey<'a>,
    pub fitting: &'a Arc<Fitting>,
    pub fits: &'a [Fit],
    pub waits: &'a Waits,
    pub volumes: &'a Volumes,
    /// Why the target's pods are being refused, if they are.
    pub refusal: Option<&'a Verdict>,
}

impl Reporter {
    /// Checks the spec again whenever it or its target has changed.
    pub async fn check<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        next: &mut Next,
    ) -> Result<Arc<Fitting>, Error> {
        let (cluster, policy, namespace) =
            (&pass.context.ledger.cluster, pass.policy, &pass.spread.id.namespace);
        let target = pass.context.store.read().workload(namespace, &policy.target).cloned();
        let path = cluster.allow_list().replicas_path(&policy.target.kind).map(String::from);
        let Some(of) = target.map(|target| {
            (pass.spread.generation, target.uid.clone(), target.generation, path.clone())
        }) else {
            self.checked = None;
            return Ok(Arc::new(Fitting::read(cluster, pass.spread, policy, None).await?));
        };
        let is_current = |checked: &&Checked| {
            checked.of == of && checked.until.is_none_or(|at| Instant::now() < at)
        };
        if let Some(checked) = self.checked.as_ref().filter(is_current) {
            checked.until.inspect(|at| next.by(*at));
            return Ok(checked.fitting.clone());
        }
        let manifest = cluster.manifest(namespace, &policy.target).await?;
        let (ready, declared) = judge(policy, manifest.as_ref(), path.as_deref());
        let fitting =
            Arc::new(Fitting::read(cluster, pass.spread, policy, manifest.as_ref()).await?);
        let until = fitting.can_change.then(|| Instant::now() + RECHECK).inspect(|at| next.by(*at));
        let has_own_cost =
            manifest.is_some_and(|found| cost::is_in_template(&policy.target.kind, &found));
        if has_own_cost && !self.checked.as_ref().is_some_and(|before| before.has_own_cost) {
            pass.publish(Note::template_cost_overwritten(&policy.target));
        }
        self.checked =
            Some(Checked { of, until, ready, declared, fitting: fitting.clone(), has_own_cost });
        Ok(fitting)
    }

    /// The size that percentages are taken of.
    pub fn size(&self, view: &View) -> u64 {
        let of_target = |target: &Workload| match target.wants {
            Workload::UNBOUNDED => view.pods.iter().filter(|pod| pod.is_active()).count() as u64,
            _ => target.size,
        };
        self.declared().or_else(|| view.target.as_deref().map(of_target)).unwrap_or(0)
    }

    /// Adds the conditions and the summary to a status that follows on `base`'s.
    pub fn describe<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        Evidence { survey, fitting, fits, waits, volumes, refusal }: Evidence<'_>,
        base: &Spread,
        status: &mut WorkloadSpreadStatus,
        next: &mut Next,
    ) {
        let (context, policy, store) = (pass.context, pass.policy, pass.context.store.read());
        let now = context.ledger.cluster.now();
        let nodes = conditions::nodes_matched(policy, fits);
        let held = survey
            .revisions
            .iter()
            .map(|one| conditions::held_by_volumes(one, |pod: &Pod| volumes.barriers(pod)))
            .sum();
        let is_down = |name: &str| store.node(name).is_none_or(|node| node.is_down());
        let takes_pods =
            |i: usize| fits[i] == Fit::Fits && status.subset_statuses[i].closed_since().is_none();
        let mut balanced = conditions::balanced(policy, survey, is_down, takes_pods, held);
        let (scheduling, until) = conditions::scheduling(
            policy,
            survey,
            status,
            (fits, &fitting.barriers),
            (waits, context.node_wait),
            now,
        );
        next.by_clock(now, until);
        next.on_node_change |=
            fits.iter().any(|fit| *fit != Fit::Fits) || balanced.reason == "NodesNotReady";

        let ready = match &self.checked {
            Some(Checked { ready: spec, .. }) => {
                let obstacle = context.coverage.borrow().obstacle(&base.id.namespace);
                let ready = conditions::ready(spec, obstacle.as_ref(), refusal, &scheduling);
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
        status.volume_held_pods = Some(to_i32(held));
        let fallen_back =
            survey.revisions.iter().flat_map(|one| conditions::fallen_back(policy, one));
        status.fallen_back_pods =
            policy.has_fallbacks().then(|| to_i32(fallen_back.map(|(.., pods)| pods).sum()));
        set_conditions(
            context,
            base,
            status,
            &[(READY, &ready), (BALANCED, &balanced), (NODES_MATCHED, &nodes)],
        );
        let reading = Arc::new(Reading::new(policy, survey, status));
        let fitting = Some((fitting.clone(), base.generation));
        context.findings.lock().insert(base.id.clone(), Findings { reading, fitting });
    }

    /// Says why a spread is not in force, and leaves its ledger as it is.
    pub async fn refuse<C: Actions>(
        &mut self,
        context: &Context<C>,
        spread: &Spread,
        why: &Verdict,
    ) -> Result<(), Error> {
        self.announce(context, spread, why);
        let mut status = spread.status.pruned();
        set_conditions(context, spread, &mut status, &[(READY, why), (BALANCED, why)]);
        let findings =
            Findings { reading: Arc::new(Reading::of_conditions(&status)), fitting: None };
        context.findings.lock().insert(spread.id.clone(), findings);
        self.commit(context, spread, &status).await
    }

    /// Writes the status if the cluster would keep anything new of it.
    pub async fn commit<C: Actions>(
        &mut self,
        context: &Context<C>,
        base: &Spread,
        status: &WorkloadSpreadStatus,
    ) -> Result<(), Error> {
        if *status == base.status || (self.is_pruned && status.pruned() == base.status) {
            return Ok(());
        }
        let written = context.ledger.write(base, status).await;
        context.metrics.wrote("status", &written);
        if matches!(written, Err(Error::Conflict)) {
            context.ledger.reread(&base.id).await?;
        }
        self.is_pruned = written?.status.conditions.is_empty();
        Ok(())
    }

    pub fn declared(&self) -> Option<u64> {
        self.checked.as_ref()?.declared
    }

    fn announce<C: Actions>(&mut self, context: &Context<C>, spread: &Spread, ready: &Verdict) {
        if self.announced.replace(ready.clone()).as_ref() != Some(ready) && !ready.holds {
            context.ledger.cluster.publish(spread, Note::unready(ready));
        }
    }
}

fn set_conditions<C: Actions>(
    context: &Context<C>,
    base: &Spread,
    status: &mut WorkloadSpreadStatus,
    verdicts: &[(&str, &Verdict)],
) {
    let now = context.ledger.cluster.now();
    let condition = |(type_, verdict): &(&str, &Verdict)| {
        verdict.condition(type_, &base.status.conditions, base.generation, now)
    };
    status.conditions = verdicts.iter().map(condition).collect();
}

/// Whether the spec can work with this target, and the size that its paths add up to.
fn judge(
    policy: &Policy,
    manifest: Option<&Value>,
    path_of_kind: Option<&str>,
) -> (Verdict, Option<u64>) {
    let with_paths = manifest.filter(|_| !policy.replicas_paths.is_empty());
    let declared =
        with_paths.map(|manifest| replicas_path::sum(manifest, &policy.replicas_paths)).transpose();
    let wrong = validation::check_patches(&policy.subsets, manifest);
    let ready = match &declared {
        _ if !wrong.is_empty() => Verdict::no("InvalidPatch", wrong.to_string()),
        Err(why) => {
            Verdict::no("InvalidReplicasPath", format!("spec.targetFilter.replicasPathList: {why}"))
        }
        Ok(None)
            if let Some(Err(why)) = manifest
                .zip(path_of_kind)
                .map(|(manifest, path)| replicas_path::read(manifest, path)) =>
        {
            Verdict::no("InvalidReplicasPath", format!("The allow-list's replicasPath: {why}"))
        }
        Ok(_) => Verdict::yes(
            "Placing",
            validation::patch_warnings(&policy.subsets, manifest).to_string(),
        ),
    };
    (ready, declared.ok().flatten().map(|size| size.min(Workload::UNBOUNDED)))
}
