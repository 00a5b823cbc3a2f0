//! The owners that stay short of pods: reading why their pods are refused, and making them try again.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Event;
use serde_json::json;
use spread_core::{
    api::marks,
    condition::Verdict,
    objects::{Kind, Target, Workload},
    outage::Retry,
    placement::{TargetView, inject::trial, openings},
    status::{Shortage, SpreadReason, refusal},
};
use spread_shared::cluster::{Client, Error, Query, Result, Write};

use super::scope::Scope;

#[derive(Default)]
pub struct Owners {
    pub shortage: Shortage,
    /// The subsets whose pods are refused, each with the refusal. They are kept until a status that
    /// closes them is written.
    pub refused: BTreeMap<usize, String>,
    retry: Retry,
}

impl Owners {
    pub async fn check(&mut self, scope: &Scope<'_>, view: &TargetView) {
        // During an outage the status already names the cause. Hundreds of owners are short of pods
        // then, and each read of their events would scan the namespace.
        if scope.context.coverage.read().outage().is_some() {
            self.shortage = Shortage::default();
            return;
        }
        let target = &scope.layout.target;
        let short = self.shortage.due(target, scope.spread.generation, view, scope.request);
        if short.is_empty() {
            return;
        }
        match present_refusal(scope, view, &short).await {
            Ok(found) => self.shortage.note_events(target, found),
            Err(error) => {
                tracing::warn!(spread = %scope.id, %error, "cannot read why pods are missing")
            }
        }
        if self.shortage.needs_dry_runs(scope.layout, view) {
            match dry_runs(scope).await {
                Ok(answers) => self.refused = trial::blame(answers),
                Err(error) => {
                    tracing::warn!(spread = %scope.id, %error, "cannot tell which subsets are refused")
                }
            }
        }
    }

    /// Has the owners try again once the subsets that were to blame are closed.
    pub async fn retry_refused(&mut self, scope: &Scope<'_>, view: &TargetView) {
        let target = &scope.layout.target.kind;
        if std::mem::take(&mut self.refused).is_empty() || target.is_custom() {
            return;
        }
        let kind = &target.delegate().unwrap_or_else(|| target.clone());
        for owner in view.owners().filter(|owner| owner.counted < owner.wants) {
            nudge(scope, kind, owner).await;
        }
    }

    pub async fn nudge(&mut self, scope: &Scope<'_>, view: &TargetView) {
        let context = scope.context;
        let Some(probe) = &context.recoveries else { return };
        let target = &scope.layout.target.kind;
        // The controller has no right to patch a custom kind.
        if target.is_custom() {
            return;
        }
        let kind = &target.delegate().unwrap_or_else(|| target.clone());
        let stalled = self.retry.stalled(kind, view, scope.request);
        if stalled.is_empty() {
            return;
        }
        if let Some(is_up) = *context.is_webhook_reached.lock() {
            probe.lock().note_reachable(is_up);
        }
        if !self.retry.nudges(&probe.lock(), scope.spread) {
            return;
        }
        for owner in stalled {
            nudge(scope, kind, owner).await;
        }
    }
}

/// Makes an owner's controller try again now, however long it meant to back off.
async fn nudge(scope: &Scope<'_>, kind: &Kind, owner: &Workload) {
    let cluster = scope.context.cluster();
    let patch = json!({"metadata": {"annotations": {marks::RETRY: cluster.now().to_string()}}});
    let nudged = async {
        let served = cluster.served(kind).await?.ok_or(Error::NotFound)?;
        scope
            .context
            .write("nudge", &Query::at(served.resource, &owner.id), Write::Patch(patch))
            .await
    }
    .await;
    if let Err(error) = nudged {
        tracing::warn!(owner = %owner.id, %error, "cannot make the owner retry");
    }
}

/// Creates a pod in each open subset and one in no subset, as dry runs, and returns the answers.
async fn dry_runs(scope: &Scope<'_>) -> Result<Vec<(Option<usize>, Result<(), String>)>> {
    let (spread, layout, cluster) = (scope.spread, scope.layout, scope.context.cluster());
    let target = cluster.manifest(&spread.id.namespace, &layout.target).await?.unwrap_or_default();
    let closures = openings::closures(layout, &spread.status);
    let mut answers = Vec::new();
    for place in (0..closures.len()).filter(|&i| !closures[i]).map(Some).chain([None]) {
        let answer = match trial::pod(spread, layout, &target, place) {
            None => continue,
            Some(Err(why)) => Err(why),
            Some(Ok(pod)) => match cluster.try_pod(&spread.id.namespace, &pod).await {
                Err(Error::Refused(why)) => Err(why),
                answer => Ok(answer?),
            },
        };
        answers.push((place, answer));
    }
    Ok(answers)
}

/// The refusal that the owners report. If that is out of date, the API server is asked instead.
async fn present_refusal(
    scope: &Scope<'_>,
    view: &TargetView,
    short: &[(Target, &Workload)],
) -> Result<Option<Verdict<SpreadReason>>> {
    let reported = refusal(scope.context.cluster(), view, short).await?;
    if !reported.as_ref().is_some_and(refusal::predates_spread) {
        return Ok(reported);
    }
    let words = dry_runs(scope).await?.into_iter().find_map(|(_, answer)| answer.err());
    Ok(words.map(|words| refusal::of(&scope.layout.target, &words)))
}

async fn refusal(
    cluster: &Client,
    view: &TargetView,
    short: &[(Target, &Workload)],
) -> Result<Option<Verdict<SpreadReason>>> {
    for (target, owner) in short {
        let fields = format!("involvedObject.uid={},reason=FailedCreate", owner.uid);
        let failed_creates = Query::all::<Event>(&owner.id.namespace).with_fields(fields);
        let events = match cluster.list(&failed_creates).await {
            Err(Error::Refused(_)) if owner.failing => Vec::new(),
            events => events?,
        };
        let mut manifest = None;
        if owner.failing {
            manifest = cluster.manifest(&owner.id.namespace, target).await?;
        }
        let found = refusal::verdict(target, owner, &manifest.unwrap_or_default(), &events, view);
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}
