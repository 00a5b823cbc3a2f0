//! Leader election on a Lease, by compare-and-swap.
//!
//! No wall clock is trusted. A candidate takes over when it has itself seen the Lease unchanged
//! for [`LEASE_DURATION`]. The leader stops writing [`LEASE_TERM`] after its last renewal began.
//! kube has no leader election, and the crates that add one compare wall clocks.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::{
    api::{authentication::v1::SelfSubjectReview, coordination::v1::Lease as Object},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{api::PostParams, core::ApiResource};
use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::{
    objects::Id,
    timers::{LEASE_DURATION, LEASE_POLL, LEASE_RENEWAL, LEASE_TERM},
};
use spread_shared::cluster::{Client, Error, Result, request};
use tokio::time::{Instant, sleep, timeout_at};

/// Where Leases are kept. They are plain JSON, so that no time in one can make it unreadable.
pub trait Leases: Send + Sync {
    fn read(&self, id: &Id) -> impl Future<Output = Result<Option<Value>>> + Send;

    /// Replaces a Lease as of its `resourceVersion`, or creates it if it has none.
    fn write(&self, id: &Id, lease: &Value) -> impl Future<Output = Result<Value>> + Send;

    /// A reference to the object that the Lease should be deleted with, if one is known.
    fn owner(&self, _: &Id) -> impl Future<Output = Option<Value>> + Send {
        std::future::ready(None)
    }
}

impl Leases for Client {
    async fn read(&self, id: &Id) -> Result<Option<Value>> {
        self.get(&ApiResource::erase::<Object>(&()), id).await
    }

    async fn write(&self, id: &Id, lease: &Value) -> Result<Value> {
        self.store(&ApiResource::erase::<Object>(&()), id, lease).await
    }

    /// Our service account. An uninstall takes that away before we can give up the Lease.
    async fn owner(&self, id: &Id) -> Option<Value> {
        let reviews = request(&ApiResource::erase::<SelfSubjectReview>(&()), "");
        let review: Value =
            self.send(reviews.create(&PostParams::default(), b"{}".into())).await.ok()?;
        let user = &review["status"]["userInfo"];
        let prefix = format!("system:serviceaccount:{}:", id.namespace);
        let (name, uid) =
            (user["username"].as_str()?.strip_prefix(&prefix)?, user["uid"].as_str()?);
        Some(json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": uid}))
    }
}

/// Until when this process may write. A process that was frozen finds that it may not.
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

pub struct Lease<L> {
    leases: L,
    id: Id,
    holder: String,
    term: Term,
    /// The Lease as we last read or wrote it, and since when it has been so.
    seen: Option<(Value, Instant)>,
}

impl<L: Leases> Lease<L> {
    pub fn new(leases: L, id: Id, holder: String) -> Self {
        Self { leases, id, holder, term: Term::default(), seen: None }
    }

    pub fn term(&self) -> Term {
        self.term.clone()
    }

    /// Returns once we lead. `standing_by` is called each time that another process does.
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
    pub async fn hold(&mut self) {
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
            // Too late is lost even if nobody took over: someone may have come and gone.
            if timeout_at(end, renew).await != Ok(true) || end <= Instant::now() {
                *self.term.0.lock() = None;
            }
        }
    }

    /// Returns once its holder is known to serve none of these kinds, or it is abandoned.
    pub(crate) async fn await_free_of(&mut self, kinds: &[&str]) {
        loop {
            match self.read().await {
                Ok(_) if self.is_abandoned() => return,
                Ok(lease) if !holder(&lease).is_empty() && !may_serve(holder(&lease), kinds) => {
                    return;
                }
                Ok(_) => {}
                Err(error) => tracing::warn!(lease = %self.id, %error, "cannot read the Lease"),
            }
            sleep(LEASE_POLL).await;
        }
    }

    /// Returns once a process holds it that may serve any of these kinds.
    pub(crate) async fn await_rival(&mut self, kinds: &[&str]) {
        loop {
            sleep(LEASE_RENEWAL).await;
            let is_rival =
                |lease: Value| !holder(&lease).is_empty() && may_serve(holder(&lease), kinds);
            if self.read().await.is_ok_and(is_rival) && !self.is_abandoned() {
                return;
            }
        }
    }

    fn is_abandoned(&self) -> bool {
        self.seen.as_ref().is_some_and(|(_, since)| since.elapsed() >= LEASE_DURATION)
    }

    /// Lets a standby take over without waiting.
    pub async fn release(mut self) -> Result {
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
            let owners = Vec::from_iter(self.leases.owner(&self.id).await);
            lease["metadata"]["ownerReferences"] = owners.into();
        }
        let (previous, now) = (&lease["spec"], json!(MicroTime(Timestamp::now())));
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
        let lease = self.leases.read(&self.id).await?.unwrap_or_else(|| {
            // Deleting the Lease does not stop its holder, so it still counts as held.
            let spec = self.seen.as_ref().map(|(lease, _)| &lease["spec"]);
            json!({"metadata": {"name": self.id.name}, "spec": spec})
        });
        if self.seen.as_ref().is_none_or(|(seen, _)| *seen != lease) {
            self.seen = Some((lease.clone(), Instant::now()));
        }
        Ok(lease)
    }

    async fn write(&mut self, lease: &Value) -> Result {
        self.seen = Some((self.leases.write(&self.id, lease).await?, Instant::now()));
        Ok(())
    }
}

/// A name for this process, which ends with the further kinds that it serves.
pub(crate) fn identity(kinds: &[&str]) -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_default();
    format!("{host}_{}/{}", uuid::Uuid::new_v4(), kinds.join(","))
}

/// The first release does not say which kinds it serves.
fn may_serve(holder: &str, kinds: &[&str]) -> bool {
    let Some((_, served)) = holder.rsplit_once('/') else { return true };
    served.split(',').any(|one| kinds.contains(&one))
}

pub(crate) fn holder(lease: &Value) -> &str {
    lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
}
