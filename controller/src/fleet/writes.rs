//! Writing generated spreads, at one pace for the whole cluster.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    api::WorkloadSpread,
    clock::Clock,
    condition::Verdict,
    fleet::{self, Change, RebalancerChange, Ruling},
    objects::Id,
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::cluster::{Error, Query, Result, Write};

use crate::{
    context::Context,
    runtime::{Request, now},
};

/// 50 a second.
const SPACING: Duration = Duration::from_millis(20);
/// A pause or a closure is for an incident, and changes no running pod.
const URGENT_SPACING: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_secs(2);
/// The rest waits for fresh lists, unless it is urgent.
const WRITES_PER_RECONCILE: usize = 100;
/// In an incident the API server is slow, and one write at a time would not keep up with the pace.
const URGENT_WRITES_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Pace {
    next: Mutex<Option<Instant>>,
    /// Counts the changes to policies.
    turn: AtomicU64,
}

/// The time until a policy next changes, after which the writes that were planned are out of date.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pace: &'a Pace,
    number: u64,
}

impl Turn<'_> {
    fn is_over(self) -> bool {
        self.pace.turn.load(Ordering::Relaxed) != self.number
    }
}

impl Pace {
    pub fn turn(&self) -> Turn<'_> {
        Turn { pace: self, number: self.turn.load(Ordering::Relaxed) }
    }

    /// Stops the writes that were planned so far.
    pub fn interrupt(&self) {
        self.turn.fetch_add(1, Ordering::Relaxed);
    }

    async fn wait(&self, spacing: Duration) {
        let at = {
            let mut next = self.next.lock();
            let at = next.map_or(now(), |next| next.max(now()));
            *next = Some(at + spacing);
            at
        };
        tokio::time::sleep_until(at.into()).await;
    }
}

/// The writes of one namespace.
#[derive(Default)]
pub struct Writer {
    /// By the spread's name.
    refused: HashMap<String, Verdict>,
    /// The spreads that were not stored as they were written. Writing them again would never end.
    altered: HashMap<String, Attempt>,
}

/// The UID and generation of the policy, and those of the spread.
type Attempt = [(String, i64); 2];

impl Writer {
    pub async fn run(
        &mut self,
        context: &Context,
        request: &Request,
        turn: Turn<'_>,
        changes: &[Change<'_>],
    ) {
        let altered = std::mem::take(&mut self.altered);
        self.refused.clear();
        let (mut urgent, mut others) = (Vec::new(), Vec::new());
        for change in changes {
            let known = altered.get(&change.name());
            match change {
                _ if known.is_some() && attempt(change, change.spread()).as_ref() == known => {
                    self.altered.extend(known.map(|known| (change.name(), known.clone())));
                }
                Change::Update(policy, _, spread) if policy.has_given(spread) => {
                    urgent.push(change)
                }
                _ => others.push(change),
            }
        }
        let send = |change, spacing| paced(context, request, turn, change, spacing);
        let sends = Vec::from_iter(urgent.iter().map(|&change| send(change, URGENT_SPACING)));
        let results: Vec<_> = stream::iter(sends).buffered(URGENT_WRITES_AT_ONCE).collect().await;
        for (change, result) in urgent.iter().zip(results) {
            self.note(request, change, result);
        }
        let mut written = 0;
        for change in others {
            if written == WRITES_PER_RECONCILE {
                return request.requeue_now();
            }
            written += usize::from(self.note(request, change, send(change, SPACING).await));
        }
    }

    /// Returns whether the write did what it was meant to.
    fn note(
        &mut self,
        request: &Request,
        change: &Change<'_>,
        result: Result<Option<Spread>>,
    ) -> bool {
        let name = change.name();
        match (result, change) {
            (Ok(Some(stored)), Change::Create(policy, _) | Change::Update(policy, ..))
                if !policy.is_kept_by(&stored) =>
            {
                self.altered.extend(attempt(change, Some(&stored)).map(|attempt| (name, attempt)));
            }
            (Ok(_), _) => return true,
            (Err(Error::Conflict | Error::NotFound), _) => request.requeue_now(),
            (Err(error), _) => {
                tracing::warn!(spread = name, %error, "cannot write a generated spread");
                self.refused.insert(name, Verdict::no("WriteFailed", error.to_string()));
            }
        }
        false
    }

    pub fn has_failed(&self) -> bool {
        !self.refused.is_empty()
    }

    pub fn failure(&self, spread: &str) -> Option<Verdict> {
        let why = "Its spread was stored with another spec. Kruise's CRD drops our fields; install the chart's";
        let altered = self.altered.contains_key(spread).then(|| Verdict::no("SpecAltered", why));
        self.refused.get(spread).cloned().or(altered)
    }
}

/// Returns the workloads whose Rebalancer cannot be written.
pub async fn rebalancers<'a>(
    context: &Context,
    request: &Request,
    turn: Turn<'_>,
    changes: Vec<RebalancerChange<'a>>,
) -> Vec<(&'a Ruling<'a>, Verdict)> {
    let (pace, all, mut refused) =
        (turn.pace, Query::all::<Rebalancer>(&request.id.name), Vec::new());
    for change in changes.into_iter().take_while(|_| !turn.is_over()) {
        pace.wait(SPACING).await;
        let (ruling, action, name, write) = match change {
            RebalancerChange::Delete { name, uid } => {
                (None, "retract", name.to_owned(), Write::Delete(Some(uid.into())))
            }
            RebalancerChange::Put(ruling, manifest) => {
                let name = manifest["metadata"]["name"].as_str().unwrap_or_default().to_owned();
                let write = if manifest["metadata"]["resourceVersion"].is_null() {
                    Write::Create
                } else {
                    Write::Replace
                };
                (ruling, "generate", name, write(manifest))
            }
        };
        match (context.write(action, &all.clone().named(&name), write).await, ruling) {
            (Ok(_), _) => {}
            (Err(error @ (Error::Refused(_) | Error::Unavailable(_))), Some(ruling)) => refused
                .push((ruling, Verdict::no("WriteFailed", format!("Its Rebalancer: {error}")))),
            (Err(_), _) => request.requeue_in(RETRY),
        }
    }
    refused
}

fn attempt(change: &Change<'_>, spread: Option<&Spread>) -> Option<Attempt> {
    let (Change::Create(policy, _) | Change::Update(policy, ..)) = change else { return None };
    spread.map(|spread| {
        [(policy.uid.clone(), policy.generation), (spread.uid.clone(), spread.generation)]
    })
}

/// A change that was planned before the last edit of a policy is a conflict.
async fn paced(
    context: &Context,
    request: &Request,
    turn: Turn<'_>,
    change: &Change<'_>,
    spacing: Duration,
) -> Result<Option<Spread>> {
    let pace = turn.pace;
    if turn.is_over() {
        return Err(Error::Conflict);
    }
    pace.wait(spacing).await;
    write(context, &Id::new(&request.id.name, change.name()), change).await
}

/// Returns the spread, if it is stored and the policy's.
async fn write(context: &Context, id: &Id, change: &Change<'_>) -> Result<Option<Spread>> {
    let query = Query::one::<WorkloadSpread>(id);
    let mut existing = None;
    if let Some(known) = change.spread() {
        let manifest: Value = context.cluster().get(&query).await?.ok_or(Error::NotFound)?;
        let present = Spread::deserialize(&manifest).map_err(Error::unreadable)?;
        let is_as_planned = (&present.uid, present.origin(), present.is_dependent)
            == (&known.uid, known.origin(), known.is_dependent);
        if !is_as_planned {
            return Err(Error::Conflict);
        }
        existing = Some(manifest);
    }
    let release =
        |manifest| context.write("release", &query, Write::Replace(fleet::release(manifest)));
    let write = match change {
        Change::Release(_) => return release(existing.unwrap_or_default()).await.map(|_| None),
        _ if let Some(taken) = existing.take_if(|one| fleet::is_taken_over(one)) => {
            return release(taken).await.map(|_| None);
        }
        Change::Create(policy, target) => {
            Write::Create(policy.manifest(&id.namespace, target, None))
        }
        Change::Update(policy, target, _) => {
            Write::Replace(policy.manifest(&id.namespace, target, existing))
        }
        Change::Delete(spread) => {
            return context
                .write("retract", &query, Write::Delete(Some(spread.uid.clone())))
                .await
                .map(|_| None);
        }
    };
    let learn = context.spreads().learner();
    let stored = Spread::deserialize(context.write("generate", &query, write).await?)
        .map_err(Error::unreadable)?;
    learn(stored.clone());
    Ok(Some(stored))
}
