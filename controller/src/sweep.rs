//! Cleaning up after an uninstall, when nothing else is left to look after pods.

use anyhow::Context as _;
use serde::de::IgnoredAny;
use spread_core::{
    api::marks,
    objects::{Kind, Pod},
    placement::PodChange,
    rescheduling::Abandonment,
    timers::LEASE_POLL,
};
use spread_shared::cluster::{Client, Error, Query, Result, Write};

use crate::{rebalancer::farewell, settings::Feature, unserved};

pub async fn run(client: &Client, kinds: &[Feature]) -> anyhow::Result<()> {
    farewell::remove_replacements(client).await.context("cannot delete replacements")?;
    loop {
        match free_pending(client).await {
            // The scheduler has just bound a pod, or turned it down.
            Err(Error::Conflict) => tokio::time::sleep(LEASE_POLL).await,
            ended => break ended.context("cannot delete pending pods")?,
        }
    }
    unserved::mark(client, kinds).await.context("cannot mark our objects")
}

/// Deletes the pods that wait under a spread's rules, so that their owners make them again without.
async fn free_pending(client: &Client) -> Result {
    let unbound = Query::pods("").labelled(marks::CHECKED).with_fields("spec.nodeName=");
    for pod in client.list::<Pod>(&unbound).await?.into_iter().filter(Abandonment::by_uninstall) {
        Error::optional(delete(client, pod).await)?;
    }
    Ok(())
}

async fn delete(client: &Client, mut pod: Pod) -> Result {
    let query = Query::pod(&pod.id);
    if pod.owner_kind() == Some(&Kind::Job) && !pod.moving {
        pod = client.write(&query, Write::Patch(PodChange::Untrack.patch(&pod))).await?;
    }
    let unchanged = Write::DeleteUnchanged { uid: pod.uid, version: pod.version };
    client.write::<IgnoredAny>(&query, unchanged).await?;
    tracing::info!(pod = %pod.id, "deleted a pod that waited under a spread's rules");
    Ok(())
}
