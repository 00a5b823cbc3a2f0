//! Ending the surges whose replacements would stay for good, since no controller is left.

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

/// A pod, if it waits outside its ReplicaSet. The others of a large cluster take no memory.
#[derive(Deserialize)]
#[serde(from = "Pod")]
struct Waiting(Option<Box<Pod>>);

impl From<Pod> for Waiting {
    fn from(pod: Pod) -> Self {
        Self((pod.replaces().is_some() && !pod.terminating).then(|| Box::new(pod)))
    }
}

/// For a leader that has given up its Lease. A successor carries on with the moves instead.
pub async fn unless_succeeded(client: &Client, lease: &Id) -> Result {
    for _ in 0..POLLS {
        tokio::time::sleep(LEASE_POLL).await;
        if lease::read(client, lease).await?.is_some_and(|lease| !holder(&lease).is_empty()) {
            return Ok(());
        }
    }
    remove_replacements(client).await
}

/// A pod that is starting changes often, so a deletion may have to be repeated.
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
        // A budget that counted it may have let the old pod go, and then it is needed.
        let mark = pod.replaces().cloned().unwrap_or_default();
        let old = Id::new(&pod.id.namespace, &mark.pod);
        let old =
            if is_domain(&mark.pod) { client.get::<Pod>(&Query::pod(&old)).await? } else { None };
        if let Some(patch) = mark.join(&pod).filter(|_| old.is_none_or(|old| !old.is_active())) {
            Error::optional(
                client.write::<IgnoredAny>(&Query::pod(&pod.id), Write::Patch(patch)).await,
            )?;
            continue;
        }
        // As of this version, in which it has not joined.
        let unchanged = Write::DeleteUnchanged { uid: pod.uid, version: pod.version };
        Error::optional(client.write::<IgnoredAny>(&Query::pod(&pod.id), unchanged).await)?;
        tracing::info!(pod = %pod.id, "deleted a replacement");
    }
    Ok(())
}
