//! Writing the generated spreads and Rebalancers of one namespace.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    api::WorkloadSpread,
    clock::Clock,
    fleet::{self, Change, RebalancerChange, RebalancerFailure, WriteFailures},
    objects::Id,
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::pacing::Planned;
use crate::{
    context::{CONCURRENT_POLICY_WRITES, Context},
    runtime::Request,
};

const REBALANCER_RETRY: Duration = Duration::from_secs(2);

/// Carries out the plan of one reconcile.
pub struct Writer<'a> {
    pub context: &'a Context,
    pub request: &'a Request,
    pub planned: Planned<'a>,
}

/// What came of a change that the API server did not fail.
enum Written {
    /// The spread was created or updated, and is stored as this.
    Stored(Box<Spread>),
    /// The spread was deleted or disowned.
    Dropped,
    /// Nothing was written, because the plan is out of date.
    Outdated,
}

impl Writer<'_> {
    pub async fn spreads(&self, changes: &[Change<'_>], failures: &mut WriteFailures) {
        let changes = failures.begin(changes);
        let sends = Vec::from_iter(changes.iter().map(|change| self.send(change)));
        let results: Vec<_> =
            stream::iter(sends).buffered(CONCURRENT_POLICY_WRITES).collect().await;
        for (change, result) in changes.into_iter().zip(results) {
            self.note(change, result, failures);
        }
    }

    /// Returns the workloads whose Rebalancer cannot be written.
    pub async fn rebalancers<'r>(
        &self,
        changes: Vec<RebalancerChange<'r>>,
    ) -> Vec<RebalancerFailure<'r>> {
        let name_of =
            |manifest: &Value| manifest["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let mut failures = Vec::new();
        for change in changes {
            let Some(_turn) = self.planned.turn(&self.context.policy_writes).await else {
                self.request.requeue_now();
                break;
            };
            let (ruling, action, name, write) = match change {
                RebalancerChange::Create { ruling, manifest } => {
                    (Some(ruling), "generate", name_of(&manifest), Write::Create(manifest))
                }
                RebalancerChange::Update { ruling, manifest } => {
                    (Some(ruling), "generate", name_of(&manifest), Write::Replace(manifest))
                }
                RebalancerChange::Disown { manifest } => {
                    (None, "generate", name_of(&manifest), Write::Replace(manifest))
                }
                RebalancerChange::Delete { name, uid } => {
                    (None, "retract", name.to_owned(), Write::Delete(Some(uid.into())))
                }
            };
            let query = Query::all::<Rebalancer>(&self.request.id.name).named(&name);
            match (self.context.write(action, &query, write).await, ruling) {
                (Ok(_), _) => {}
                (Err(error @ (Error::Refused(_) | Error::Unavailable(_))), Some(ruling)) => {
                    failures.push(RebalancerFailure { ruling, answer: error.to_string() });
                }
                (Err(_), _) => self.request.requeue_in(REBALANCER_RETRY),
            }
        }
        failures
    }

    fn note(&self, change: &Change<'_>, result: Result<Written>, failures: &mut WriteFailures) {
        match result {
            Ok(Written::Stored(stored)) => failures.note_stored(change, &stored),
            Ok(Written::Dropped) => {}
            Ok(Written::Outdated) | Err(Error::Conflict | Error::NotFound) => {
                self.request.requeue_now()
            }
            Err(error) => {
                tracing::warn!(spread = change.name(), %error, "cannot write a generated spread");
                failures.note_refused(change, error.to_string());
            }
        }
    }

    async fn send(&self, change: &Change<'_>) -> Result<Written> {
        let Some(_turn) = self.planned.turn(&self.context.policy_writes).await else {
            return Ok(Written::Outdated);
        };
        write(self.context, &Id::new(&self.request.id.name, change.name()), change).await
    }
}

async fn write(context: &Context, id: &Id, change: &Change<'_>) -> Result<Written> {
    let query = Query::one::<WorkloadSpread>(id);
    let mut existing = None;
    if let Some(known) = change.spread() {
        let Some(manifest) = context.cluster().get::<Value>(&query).await? else {
            return Ok(Written::Outdated);
        };
        let present = Spread::deserialize(&manifest).map_err(Error::unreadable)?;
        let is_as_planned = (&present.uid, present.origin(), present.is_dependent)
            == (&known.uid, known.origin(), known.is_dependent);
        if !is_as_planned {
            return Ok(Written::Outdated);
        }
        // A spread that a team has taken over is disowned, whatever the plan wanted for it.
        if fleet::is_taken_over(&manifest) {
            return disown(context, &query, manifest).await;
        }
        existing = Some(manifest);
    }
    let write = match change {
        Change::Create(policy, target) => {
            Write::Create(policy.manifest(&id.namespace, target, None))
        }
        Change::Update(policy, target, _) => {
            Write::Replace(policy.manifest(&id.namespace, target, existing))
        }
        Change::Delete(spread) => {
            context.write("retract", &query, Write::Delete(Some(spread.uid.clone()))).await?;
            return Ok(Written::Dropped);
        }
        Change::Disown(_) => return disown(context, &query, existing.unwrap_or_default()).await,
    };
    let learn = context.spreads().learner();
    let stored = Spread::deserialize(context.write("generate", &query, write).await?)
        .map_err(Error::unreadable)?;
    learn(stored.clone());
    Ok(Written::Stored(Box::new(stored)))
}

async fn disown(context: &Context, query: &Query, manifest: Value) -> Result<Written> {
    context.write("release", query, Write::Replace(fleet::disown(manifest))).await?;
    Ok(Written::Dropped)
}
