//! The owners that stay short of pods: reading what refuses those, and making them try again.

use std::collections::BTreeMap;

use spread_core::{
    condition::Verdict,
    objects::{Kind, Pod, Target, Workload},
    outage::Retry,
    placement::{TargetView, inject::trial, openings},
    status::{Shortage, refusal},
};
use spread_shared::cluster::{Error, Result};

use super::scope::Scope;
use crate::cluster::Actions;

#[derive(Default)]
pub struct Owners {
    pub shortage: Shortage,
    /// The subsets that are to blame for the refusal, until a status has closed them.
    pub refused: BTreeMap<usize, String>,
    retry: Retry,
}

impl Owners {
    pub async fn check<C: Actions>(&mut self, scope: &Scope<'_, C>, view: &TargetView) {
        // The status names the outage. Hundreds of owners are short then, and each read of their
        // events scans the namespace.
        if scope.context.coverage.read().outage().is_some() {
            self.shortage = Shortage::default();
            return;
        }
        let target = &scope.policy.target;
        let short = self.shortage.due(target, scope.spread.generation, view, scope.request);
        match refusal(scope.context.cluster(), view, &short).await {
            Ok(None) if short.is_empty() || target.kind.is_custom() => {}
            Ok(found) => self.shortage.refusal = found,
            Err(error) => {
                tracing::warn!(spread = %scope.id, %error, "cannot read why pods are missing")
            }
        }
        let may_close = scope.policy.strategy.moves(view.pods().any(Pod::is_ready));
        if !short.is_empty() && self.shortage.refusal.is_some() && may_close {
            match blame(scope).await {
                Ok(refused) => self.refused = refused,
                Err(error) => {
                    tracing::warn!(spread = %scope.id, %error, "cannot tell which subsets are refused")
                }
            }
        }
    }

    /// Has the owners try again once the subsets that were to blame are closed.
    pub async fn retry_refused<C: Actions>(&mut self, scope: &Scope<'_, C>, view: &TargetView) {
        let target = &scope.policy.target.kind;
        if std::mem::take(&mut self.refused).is_empty() || target.is_custom() {
            return;
        }
        let kind = &target.delegate().unwrap_or_else(|| target.clone());
        for owner in view.owners().filter(|owner| owner.counted < owner.wants) {
            nudge(scope, kind, owner).await;
        }
    }

    pub async fn nudge<C: Actions>(&mut self, scope: &Scope<'_, C>, view: &TargetView) {
        let (context, cluster) = (scope.context, scope.context.cluster());
        let Some(probe) = &context.webhook else { return };
        let target = &scope.policy.target.kind;
        // We have no right to change these.
        if target.is_custom() {
            return;
        }
        let kind = &target.delegate().unwrap_or_else(|| target.clone());
        let stalled = self.retry.stalled(kind, view, scope.request);
        if stalled.is_empty() {
            return;
        }
        if let Some(is_up) = cluster.probe_webhook(scope.spread).await {
            probe.lock().answer(is_up);
        }
        if !self.retry.nudges(&probe.lock(), scope.spread) {
            return;
        }
        for owner in stalled {
            nudge(scope, kind, owner).await;
        }
    }
}

async fn nudge<C: Actions>(scope: &Scope<'_, C>, kind: &Kind, owner: &Workload) {
    let nudged = scope.context.cluster().nudge(kind, owner).await;
    scope.context.metrics.wrote("nudge", &nudged);
    if let Err(error) = nudged {
        tracing::warn!(owner = %owner.id, %error, "cannot make the owner retry");
    }
}

/// Tries a pod in no subset, and one in each open subset, as dry runs.
async fn blame<C: Actions>(scope: &Scope<'_, C>) -> Result<BTreeMap<usize, String>> {
    let (spread, policy, cluster) = (scope.spread, scope.policy, scope.context.cluster());
    let target = cluster.manifest(&spread.id.namespace, &policy.target).await?.unwrap_or_default();
    let closures = openings::closures(policy, &spread.status);
    let mut answers = Vec::new();
    for place in (0..closures.len()).filter(|&i| !closures[i]).map(Some).chain([None]) {
        let answer = match trial::pod(spread, policy, &target, place) {
            None => continue,
            Some(Err(why)) => Err(why),
            Some(Ok(pod)) => match cluster.try_pod(&spread.id.namespace, &pod).await {
                Err(Error::Refused(why)) => Err(why),
                answer => Ok(answer?),
            },
        };
        answers.push((place, answer));
    }
    Ok(trial::blame(answers))
}

async fn refusal(
    cluster: &impl Actions,
    view: &TargetView,
    short: &[(Target, &Workload)],
) -> Result<Option<Verdict>> {
    for (target, owner) in short {
        let events = match cluster.failed_creates(owner).await {
            Err(Error::Refused(_)) if owner.failing => Vec::new(),
            events => events?,
        };
        let mut manifest = None;
        if owner.failing {
            manifest = cluster.manifest(&owner.id.namespace, target).await?;
        }
        let pods = view.pods.iter().filter(|pod| pod.is_owned_by(&owner.uid));
        let newest = pods.map(|pod| pod.created).max();
        let manifest = manifest.unwrap_or_default();
        if let Some(words) = refusal::words(owner, &manifest, &events, newest) {
            let why = format!("{target} cannot create pods: {words}");
            return Ok(Some(Verdict::no("PodsRefused", why)));
        }
    }
    Ok(None)
}
