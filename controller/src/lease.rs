//! Leader election on a Lease, by compare-and-swap.
//!
//! No wall clock is trusted. A candidate takes over when it has itself seen the Lease unchanged
//! for [`LEASE_DURATION`]. The leader stops writing [`LEASE_TERM`] after its last renewal began.
//! kube has no leader election, and the crates that add one compare wall clocks.

use std::sync::Arc;

use k8s_openapi::{
    api::{authentication::v1::SelfSubjectReview, coordination::v1::Lease as Object},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::{
    objects::Id,
    timers::{LEASE_DURATION, LEASE_POLL, LEASE_RENEWAL, LEASE_TERM},
};
use spread_shared::cluster::{Client, Error, Query, Result, Write};
use tokio::time::{Instant, sleep, timeout_at};

/// The annotation in which the holder of a Lease lists the kinds that it serves beside spreads.
const KINDS: &str = "workloadspread.io/kinds";

/// Until when this process may write. The end is a time on the monotonic clock, so a process that
/// was frozen finds on waking that its term is over.
#[derive(Clone, Default)]
pub struct Term(Arc<Mutex<Option<Instant>>>);

impl Term {
    pub fn is_running(&self) -> bool {
        self.end().is_some_and(|end| Instant::now() < end)
    }

    fn end(&self) -> Option<Instant> {
        *self.0.lock()
    }
}

pub struct Lease {
    client: Client,
    id: Id,
    holder: String,
    /// The kinds that this process serves beside spreads.
    kinds: Vec<&'static str>,
    term: Term,
    /// The Lease as we last read or wrote it, and when we first saw that version.
    seen: Option<Seen>,
}

struct Seen {
    lease: Value,
    since: Instant,
}

impl Lease {
    pub fn new(client: Client, id: Id, holder: String, kinds: Vec<&'static str>) -> Self {
        Self { client, id, holder, kinds, term: Term::default(), seen: None }
    }

    pub fn term(&self) -> Term {
        self.term.clone()
    }

    /// Returns once we lead. `standing_by` is called each time that another process is found to lead.
    pub async fn acquire(&mut self, standing_by: impl Fn()) {
        loop {
            match self.campaign().await {
                Ok(true) => return tracing::info!(lease = %self.id, "leading"),
                Ok(false) | Err(Error::Conflict) => standing_by(),
                Err(error) => tracing::warn!(lease = %self.id, %error, "cannot take the Lease"),
            }
            sleep(LEASE_POLL).await;
        }
    }

    /// Renews the Lease, and returns when it is lost.
    pub async fn keep(&mut self) {
        while let Some(end) = self.term.end() {
            let renew = async {
                sleep(LEASE_RENEWAL).await;
                loop {
                    match self.campaign().await {
                        Ok(is_ours) => return is_ours,
                        Err(error) => {
                            tracing::warn!(lease = %self.id, %error, "cannot renew the Lease")
                        }
                    }
                    sleep(LEASE_POLL).await;
                }
            };
            // A renewal that comes after the end of the term counts as a loss, even if it succeeds.
            // Another process may have led in between, and our caches may be behind its writes.
            if timeout_at(end, renew).await != Ok(true) || end <= Instant::now() {
                *self.term.0.lock() = None;
            }
        }
    }

    /// Returns once the Lease is abandoned, or held by a process that serves none of our kinds.
    pub(crate) async fn await_no_rival(&mut self) {
        loop {
            match self.read().await {
                Ok(_) if self.is_abandoned() => return,
                Ok(lease) if !holder(&lease).is_empty() && !self.is_rival(&lease) => return,
                Ok(_) => {}
                Err(error) => tracing::warn!(lease = %self.id, %error, "cannot read the Lease"),
            }
            sleep(LEASE_POLL).await;
        }
    }

    /// Returns once the Lease is held by a process that serves any of our kinds.
    pub(crate) async fn await_rival(&mut self) {
        loop {
            sleep(LEASE_RENEWAL).await;
            if self.read().await.is_ok_and(|lease| self.is_rival(&lease)) && !self.is_abandoned() {
                return;
            }
        }
    }

    fn is_rival(&self, lease: &Value) -> bool {
        let served = lease["metadata"]["annotations"][KINDS].as_str().unwrap_or_default();
        !holder(lease).is_empty() && served.split(',').any(|kind| self.kinds.contains(&kind))
    }

    fn is_abandoned(&self) -> bool {
        self.seen.as_ref().is_some_and(|seen| seen.since.elapsed() >= LEASE_DURATION)
    }

    /// Gives the Lease up, so that a standby can take over without waiting.
    pub async fn resign(mut self) -> Result {
        *self.term.0.lock() = None;
        let mut lease = self.read().await?;
        if holder(&lease) == self.holder {
            lease["spec"]["holderIdentity"] = Value::Null;
            self.write(&lease).await?;
        }
        Ok(())
    }

    /// Takes or renews the Lease if we may, and returns whether we did.
    async fn campaign(&mut self) -> Result<bool> {
        let started = Instant::now();
        let mut lease = self.read().await?;
        let is_ours = holder(&lease) == self.holder;
        if !(is_ours || self.is_abandoned() || holder(&lease).is_empty()) {
            return Ok(false);
        }
        if !is_ours || lease["metadata"]["resourceVersion"].is_null() {
            let owners = Vec::from_iter(self.account().await);
            lease["metadata"]["ownerReferences"] = owners.into();
        }
        lease["metadata"]["annotations"][KINDS] = self.kinds.join(",").into();
        let (previous, now) = (&lease["spec"], json!(MicroTime(self.client.now())));
        let transitions = previous["leaseTransitions"].as_i64().unwrap_or(0) + i64::from(!is_ours);
        lease["spec"] = json!({
            "holderIdentity": self.holder,
            "leaseDurationSeconds": LEASE_DURATION.as_secs(),
            "acquireTime": if is_ours { &previous["acquireTime"] } else { &now },
            "renewTime": now,
            "leaseTransitions": transitions.min(i32::MAX.into()),
        });
        self.write(&lease).await?;
        *self.term.0.lock() = Some(started + LEASE_TERM);
        Ok(true)
    }

    async fn read(&mut self) -> Result<Value> {
        let lease = read(&self.client, &self.id).await?.unwrap_or_else(|| {
            // Deleting the Lease does not stop its holder, so it still counts as held.
            let spec = self.seen.as_ref().map(|seen| &seen.lease["spec"]);
            json!({"metadata": {"name": self.id.name}, "spec": spec})
        });
        if self.seen.as_ref().is_none_or(|seen| seen.lease != lease) {
            self.seen = Some(Seen { lease: lease.clone(), since: Instant::now() });
        }
        Ok(lease)
    }

    async fn write(&mut self, lease: &Value) -> Result {
        let (query, write) = (Query::one::<Object>(&self.id), Write::store(lease.clone()));
        let lease = self.client.write(&query, write).await?;
        self.seen = Some(Seen { lease, since: Instant::now() });
        Ok(())
    }

    /// An owner reference to our service account. An uninstall takes the account away before we can
    /// resign, so the garbage collector must delete the Lease.
    async fn account(&self) -> Option<Value> {
        let reviews = Query::all::<SelfSubjectReview>("");
        let review: Value = self.client.write(&reviews, Write::Create(json!({}))).await.ok()?;
        let user = &review["status"]["userInfo"];
        let prefix = format!("system:serviceaccount:{}:", self.id.namespace);
        let (name, uid) =
            (user["username"].as_str()?.strip_prefix(&prefix)?, user["uid"].as_str()?);
        Some(json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": uid}))
    }
}

/// A name for this process that no other process has.
///
/// An operator of version 0.1.0 reads the kinds that a holder serves from after the last slash. If
/// the name had no slash, that operator would stand by throughout an upgrade or a rollback.
pub(crate) fn identity() -> String {
    format!("{}/{}", std::env::var("HOSTNAME").unwrap_or_default(), uuid::Uuid::new_v4())
}

/// Reads a Lease as plain JSON, so that no time in it can make it unreadable.
pub(crate) async fn read(client: &Client, id: &Id) -> Result<Option<Value>> {
    client.get(&Query::one::<Object>(id)).await
}

pub(crate) fn holder(lease: &Value) -> &str {
    lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
}
