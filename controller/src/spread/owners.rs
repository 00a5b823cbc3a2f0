//! The owners that stay short of pods: reading what refuses those, and making them try again.

use spread_core::{
    condition::Verdict,
    objects::{Target, Workload},
    outage::Retry,
    placement::TargetView,
    status::{Shortage, refusal},
};
use spread_shared::cluster::{Error, Result};

use super::scope::Scope;
use crate::cluster::Actions;

#[derive(Default)]
pub struct Owners {
    pub shortage: Shortage,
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
            let nudged = cluster.nudge(kind, owner).await;
            context.metrics.wrote("nudge", &nudged);
            if let Err(error) = nudged {
                tracing::warn!(owner = %owner.id, %error, "cannot make the owner retry");
            }
        }
    }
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
