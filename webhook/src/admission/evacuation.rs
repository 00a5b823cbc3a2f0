//! Deferring an eviction while a Rebalancer starts the pod's replacement.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::de::IgnoredAny;
use serde_json::Value;
use spread_core::{
    objects::{Id, Pod},
    rebalancer::{
        Rebalancer,
        evacuation::{self, Deferral},
    },
    timers::{LEASE_POLL, LEASE_RENEWAL},
};
use spread_shared::cluster::{Query, Result, Write};
use tokio::time::{Instant, sleep};

use super::Admission;

/// A controller that has not renewed its Lease for this long is taken to be down.
const LEASE_SILENCE: Duration = LEASE_RENEWAL.saturating_mul(3);

impl Admission {
    /// Why the eviction of this pod must wait, if it must. `lease` is the controller's.
    pub(super) async fn defer_eviction(&self, pod: &Pod, lease: &Id) -> Result<Option<String>> {
        let (cluster, namespace) = (&self.cached.cluster, &pod.id.namespace);
        let Some(owner) = pod.owner.as_ref().filter(|_| evacuation::is_candidate(pod)) else {
            return Ok(None);
        };
        let spread = self.targets.spread_of(namespace, owner, pod.revision()).await?;
        let spread = spread.filter(|one| {
            one.in_force().is_some_and(|layout| !layout.is_paused && layout.covers(pod))
        });
        let Some(spread) = spread else { return Ok(None) };
        let all = Query::all::<Rebalancer>(namespace);
        let of_spread = all.clone().with_fields(format!("spec.workloadSpread={}", spread.id.name));
        for rebalancer in cluster.list::<Rebalancer>(&of_spread).await? {
            let Deferral { note, refusal } = evacuation::defer(&rebalancer, pod, cluster.now());
            if (note.is_some() || refusal.is_some()) && self.has_leader(lease).await? {
                if let Some(note) = note {
                    let query = all.named(&rebalancer.name_any());
                    cluster.write::<IgnoredAny>(&query, Write::MergeStatus(note)).await?;
                }
                return Ok(refusal);
            }
        }
        Ok(None)
    }

    /// The evictions of one drain arrive together. Those that wait for a read under way share its result.
    async fn read_lease(&self, id: &Id) -> Result<Value> {
        let asked = Instant::now();
        let mut last = self.last_lease.lock().await;
        if let Some((_, lease)) = last.as_ref().filter(|(read, _)| *read >= asked) {
            return Ok(lease.clone());
        }
        let lease = self.cached.cluster.get(&Query::one::<Lease>(id)).await?.unwrap_or_default();
        Ok(last.insert((Instant::now(), lease)).1.clone())
    }

    /// A drain often evicts the leader too, so if the leader has just resigned, a standby gets a moment
    /// to take the Lease.
    async fn has_leader(&self, id: &Id) -> Result<bool> {
        let cluster = &self.cached.cluster;
        for _ in 0..4 {
            let lease = self.read_lease(id).await?;
            if !is_recent(&lease, cluster.now()) {
                break;
            } else if lease["spec"]["holderIdentity"].as_str().is_some_and(|name| !name.is_empty())
            {
                return Ok(true);
            }
            sleep(LEASE_POLL / 2).await;
        }
        Ok(false)
    }
}

/// This compares two machines' clocks. If they differ, an eviction is admitted too early, or is
/// deferred until its timeout.
fn is_recent(lease: &Value, now: Timestamp) -> bool {
    let renewed = lease["spec"]["renewTime"].as_str().and_then(|time| time.parse().ok());
    renewed.is_some_and(|renewed| now.duration_since(renewed).unsigned_abs() < LEASE_SILENCE)
}
