//! Writing the generated spreads and Rebalancers of one namespace.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    api::WorkloadSpread,
    clock::Clock,
    fleet::{self, Change, RebalancerChange, RebalancerFailure, WriteFailures, Writes},
    objects::Id,
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::Shared;
use crate::{context::Context, runtime::Request};

/// 50 writes a second, in the whole cluster.
const SPACING: Duration = Duration::from_millis(20);
/// A pause or a closure may go faster, because it answers an incident and changes no running pod.
const URGENT_SPACING: Duration = Duration::from_millis(5);
const REBALANCER_RETRY: Duration = Duration::from_secs(2);
/// After this many writes that are not urgent, the others wait for a reconcile with fresh lists.
const WRITES_PER_RECONCILE: usize = 100;
/// In an incident the API server is slow, and one write at a time would fall behind the urgent rate.
const URGENT_WRITES_AT_ONCE: usize = 8;

/// Carries out the plan of one reconcile.
pub struct Writer<'a> {
    context: &'a Context,
    request: &'a Request,
    shared: &'a Shared,
    /// How many changes to policies there had been before the plan was made.
    edits: u64,
}

/// What came of a change that the API server did not fail.
enum Written {
    /// The spread was created or updated, and is stored as this.
    Stored(Box<Spread>),
    /// The spread was deleted or disowned.
    Dropped,
    /// Nothing was written, because a policy or the spread has changed since the plan was made.
    Outdated,
}

impl<'a> Writer<'a> {
    /// Call this before the policies are listed, so that no later edit goes unnoticed.
    pub fn new(context: &'a Context, request: &'a Request, shared: &'a Shared) -> Self {
        Self { context, request, shared, edits: shared.edits.count() }
    }

    pub async fn spreads(&self, changes: &[Change<'_>], failures: &mut WriteFailures) {
        let Writes { urgent, others } = failures.begin(changes);
        let sends = Vec::from_iter(urgent.iter().map(|&change| self.send(change, URGENT_SPACING)));
        let results: Vec<_> = stream::iter(sends).buffered(URGENT_WRITES_AT_ONCE).collect().await;
        for (change, result) in urgent.iter().zip(results) {
            self.note(change, result, failures);
        }
        let mut written = 0;
        for change in others {
            if written == WRITES_PER_RECONCILE {
                return self.request.requeue_now();
            }
            let result = self.send(change, SPACING).await;
            if self.note(change, result, failures) {
                written += 1;
            }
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
            if self.is_outdated() {
                break;
            }
            self.shared.limiter.wait(SPACING).await;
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

    fn is_outdated(&self) -> bool {
        self.shared.edits.count() != self.edits
    }

    /// Returns whether the write did what it was meant to.
    fn note(
        &self,
        change: &Change<'_>,
        result: Result<Written>,
        failures: &mut WriteFailures,
    ) -> bool {
        match result {
            Ok(Written::Stored(stored)) => failures.note_stored(change, &stored),
            Ok(Written::Dropped) => true,
            Ok(Written::Outdated) | Err(Error::Conflict | Error::NotFound) => {
                self.request.requeue_now();
                false
            }
            Err(error) => {
                tracing::warn!(spread = change.name(), %error, "cannot write a generated spread");
                failures.note_refused(change, error.to_string());
                false
            }
        }
    }

    async fn send(&self, change: &Change<'_>, spacing: Duration) -> Result<Written> {
        if self.is_outdated() {
            return Ok(Written::Outdated);
        }
        self.shared.limiter.wait(spacing).await;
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
