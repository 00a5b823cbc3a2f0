//! Ending all surges when the last controller stops. Their replacements would otherwise stay for good.

use serde::{Deserialize, de::IgnoredAny};
use spread_core::{
    api::marks::{self, is_domain},
    objects::{Id, Pod},
    timers::LEASE_POLL,
};
use spread_shared::cluster::{Client, Error, Query, Result, Write};

use crate::lease::{self, holder};

/// A standby has taken a free Lease after this many polls.
const POLLS: usize = 3;

/// A listed pod, if it is a replacement that has not joined. Other pods are dropped as they are read,
/// so that the list of a large cluster takes little memory.
#[derive(Deserialize)]
#[serde(from = "Pod")]
struct Waiting(Option<Box<Pod>>);

impl From<Pod> for Waiting {
    fn from(pod: Pod) -> Self {
        Self((pod.replaces().is_some() && !pod.terminating).then(|| Box::new(pod)))
    }
}

/// Removes the replacements after this leader has resigned, unless a standby takes the Lease and so
/// carries on with the moves.
pub async fn unless_succeeded(client: &Client, lease: &Id) -> Result {
    for _ in 0..POLLS {
        tokio::time::sleep(LEASE_POLL).await;
        if lease::read(client, lease).await?.is_some_and(|lease| !holder(&lease).is_empty()) {
            return Ok(());
        }
    }
    remove_replacements(client).await
}

/// Deletes each replacement that has not joined, or has it join if its old pod has gone. Both writes
/// name the pod's version. A pod that is starting changes often, so they may have to be repeated.
pub async fn remove_replacements(client: &Client) -> Result {
    loop {
        match remove_listed(client).await {
            Err(Error::Conflict) => tokio::time::sleep(LEASE_POLL).await,
            ended => return ended,
        }
    }
}

async fn remove_listed(client: &Client) -> Result {
    let admitted = Query::pods("").labelled(marks::CHECKED).metadata();
    for pod in client.list::<Waiting>(&admitted).await?.into_iter().filter_map(|one| one.0) {
        // A disruption budget that counted the replacement may have let the old pod go. The workload
        // then needs the replacement.
        let mark = pod.replaces().cloned().unwrap_or_default();
        let old = Id::new(&pod.id.namespace, &mark.pod);
        let old =
            if is_domain(&mark.pod) { client.get::<Pod>(&Query::pod(&old)).await? } else { None };
        if old.is_none_or(|old| !old.is_active())
            && let Some(patch) = mark.join(&pod)
        {
            Error::optional(
                client.write::<IgnoredAny>(&Query::pod(&pod.id), Write::Patch(patch)).await,
            )?;
            continue;
        }
        // The version keeps this from deleting a replacement that has joined since the list.
        let unchanged = Write::DeleteUnchanged { uid: pod.uid, version: pod.version };
        Error::optional(client.write::<IgnoredAny>(&Query::pod(&pod.id), unchanged).await)?;
        tracing::info!(pod = %pod.id, "deleted a replacement");
    }
    Ok(())
}
